"""Standard paths and file names. Output paths are relative to the working directory, so that it is relocatable."""

import os
from dataclasses import dataclass
from pathlib import Path

from semibreve.core.errors import SemibreveError

PACKAGE = Path(__file__).resolve().parents[1]
# A wheel bundles the checkout's top-level directories inside the package.
BUNDLED = PACKAGE / "bundled" if (PACKAGE / "bundled").is_dir() else PACKAGE.parents[1]

BUNDLED_SUITES = BUNDLED / "workflow" / "suites"
BUNDLED_RECIPES = BUNDLED / "workflow" / "recipes"
BUNDLED_RESULTS = BUNDLED / "results"

RECIPES = Path("recipes")
CACHE = Path("cache")
DATA = Path("data")
PUBLIC = Path("public")
RESULTS = Path("results")
PENDING = RESULTS / "pending"
COSTS = RESULTS / "costs"
# Enhancement models that make the audio examples of a published leaderboard.
EXAMPLE_MODELS = RESULTS / "models"
RUNS = Path("runs")
# A symlink to the last run of `semibreve train`.
LATEST = RUNS / "latest"
# The files in a feature directory.
INDEX = "index.npz"
VALUES = "features.f16"
CHECKSUMS = "checksums.json"
SPLITS = "splits"
# The files in a run directory.
RESULT = "result.json"
FAILURE = "failure.json"
LOG = "log.txt"
MODEL = "model.npz"
CHECKPOINT = "checkpoint.pt"
WEIGHTS = "weights.pt"
EXAMPLES = "examples.npz"
SOURCES = "sources"
# In the directory name of a run that trained on all clips, and so has no test metrics.
NO_FOLD = "-nofold-"


@dataclass(frozen=True)
class Workspace:
    """The directories that a run writes to. Its inputs are always relative to the working directory."""

    runs_directory: Path = RUNS
    cache_directory: Path = CACHE


def get_corpus_directories() -> list[Path]:
    """Return the search path for corpora: `$SEMIBREVE_DATA`, if it is set, then `data/`."""
    configured_path = os.environ.get("SEMIBREVE_DATA")
    if not configured_path:
        return [DATA]
    directory = Path(configured_path).expanduser()
    if not directory.is_dir():
        raise SemibreveError(f"SEMIBREVE_DATA={configured_path} is not a directory.")
    return [directory, DATA]


def list_documents(directory: Path) -> dict[str, Path]:
    """Return the paths of the YAML files in `directory`, by stem."""
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}
