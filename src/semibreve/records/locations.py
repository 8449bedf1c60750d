"""Locating records, and checking whether the leaderboard is up to date. Both importing and calling this are fast."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from semibreve.core.errors import SemibreveError
from semibreve.core.fs import hash_file, hash_json
from semibreve.core.paths import (
    BUNDLED,
    BUNDLED_RESULTS,
    FAILURE,
    NO_FOLD,
    PACKAGE,
    PENDING,
    PUBLIC,
    RESULT,
    RESULTS,
    RUNS,
)
from semibreve.core.plugins import find_plugin_files
from semibreve.planning.run_config import Run

# Lists the generated files in the leaderboard's directory, and the fingerprint of their inputs.
INVENTORY = ".semibreve.json"
RUN_DIRECTORY_DEPTH = 4


def find_local_records(directory: str = str(RUNS), depth: int = RUN_DIRECTORY_DEPTH) -> Iterator[str]:
    """Yield the path of each run's result, or else of its failure record. Runs without a test fold are skipped."""
    if not depth:
        paths = (f"{directory}/{name}" for name in (RESULT, FAILURE))
        yield from filter(None, [next(filter(os.path.exists, paths), None)])
        return
    with suppress(FileNotFoundError, NotADirectoryError):
        for name in sorted(os.listdir(directory)):
            if depth > 1 or NO_FOLD not in name:
                yield from find_local_records(f"{directory}/{name}", depth - 1)


def find_published_files() -> list[Path]:
    return sorted(RESULTS.glob("*.jsonl"))


def get_results_directories() -> list[Path]:
    """Return `results/`, and then the package's published results, unless that is the same directory."""
    return [RESULTS] if RESULTS.resolve() == BUNDLED_RESULTS.resolve() else [RESULTS, BUNDLED_RESULTS]


def find_bundled_files() -> list[Path]:
    """Return the record files that ship with the package. In a checkout they are `results/`, so there are none."""
    return [path for directory in get_results_directories()[1:] for path in sorted(directory.glob("*.jsonl"))]


def require_results() -> None:
    if not RESULTS.is_dir():
        raise SemibreveError(
            f"The working directory has no {RESULTS}/. Create it with `semibreve publish`, or copy it from a checkout."
        )


def find_pending_files() -> list[Path]:
    return sorted(PENDING.glob("*.json"))


def hash_leaderboard_inputs(planned: Sequence[Run]) -> str:
    """Return a fingerprint of the records, code, templates and `planned` runs that the leaderboard is built from."""
    file_stats = []
    cost_files = [path for directory in get_results_directories() for path in sorted(directory.glob("costs/*.json"))]
    published_files = [*find_published_files(), *find_bundled_files(), *find_pending_files(), *cost_files]
    for path in [*find_local_records(), *map(str, published_files)]:
        with suppress(FileNotFoundError):
            stat_result = os.stat(path)
            file_stats.append((path, stat_result.st_size, stat_result.st_mtime_ns, stat_result.st_ctime_ns))
    module_paths = (path for directory in ("leaderboard", "records") for path in (PACKAGE / directory).glob("*.py"))
    source_paths = [*module_paths, *(BUNDLED / "site").rglob("*.*"), *find_plugin_files("methods").values()]
    datasets = {(run.config.dataset.name, run.config.dataset.origin) for run in planned}
    return hash_json(
        file_stats,
        [hash_file(path) for path in sorted(source_paths) if path.is_file()],
        [run.key for run in planned],
        sorted(datasets),
    )


def read_inventory(directory: Path = PUBLIC) -> dict[str, str | list[str]]:
    with suppress(FileNotFoundError, TypeError, ValueError):
        return dict(json.loads((directory / INVENTORY).read_bytes()))
    return {}


def is_leaderboard_current(planned: Sequence[Run]) -> bool:
    """Whether all the leaderboard's files exist, and were built from the current inputs."""
    inventory = read_inventory()
    has_all_files = all(os.path.exists(f"{PUBLIC}/{name}") for name in inventory.get("files", []))
    return has_all_files and inventory.get("fingerprint") == hash_leaderboard_inputs(planned)
