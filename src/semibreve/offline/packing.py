"""Writing a job archive: a Python zip application with the runs' plan, their features and this package."""

import importlib.util
import json
import pickle
import secrets
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from semibreve.core.errors import SemibreveError
from semibreve.core.fs import atomic_write
from semibreve.core.paths import CHECKSUMS, INDEX, PACKAGE, VALUES
from semibreve.data.path_hash import list_input_files
from semibreve.offline.job import METADATA_PATH, PLAN_PATH, list_run_files
from semibreve.planning.run_config import Run

#: The pure-Python packages that training imports, besides torch and NumPy.
PACKED_PACKAGES = ("semibreve", "charset_normalizer", "filelock", "tqdm", "yaml")
# The latest that Python 3.12 reads.
PICKLE_PROTOCOL = 5


def _iterate_package_files(name: str) -> Iterator[tuple[Path, Path]]:
    """Yield the path and the member name of each module of the package `name`."""
    spec = importlib.util.find_spec(name)
    assert spec
    assert spec.origin
    root = Path(spec.origin).parent
    for path in sorted(root.rglob("*.py")):
        yield path, Path("lib", name, path.relative_to(root))


def include_dependencies(runs: Sequence[Run]) -> list[Run]:
    return list({other.key: other for run in runs for other in [*run.get_dependencies(), run]}.values())


def _list_data_files(runs: Sequence[Run]) -> list[Path]:
    """Return the features, splits, input files and checkpoints of `runs`, and their dependencies' outputs."""
    paths: set[Path] = set()
    for run in include_dependencies(runs):
        paths |= {run.config.features_directory / name for name in (INDEX, VALUES, CHECKSUMS)}
        paths |= {run.split_path, *list_run_files(run)}
        for name in run.config.input_files:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise SemibreveError(f"{run} declares {name}, which is outside the working directory. Copy it inside.")
            paths.update(list_input_files(Path(name)).values())
    return sorted(filter(Path.exists, paths))


def write_job_archive(runs: Sequence[Run], output_path: Path) -> None:
    """Pack `runs`, whose features and splits must be prepared."""
    # This also caches each run's directory, so that the worker uses the same names as this machine.
    data_paths = _list_data_files(runs)
    metadata = {"content": "job", "id": secrets.token_hex(4)}
    with (
        atomic_write(output_path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive,
    ):
        archive.write(PACKAGE / "offline" / "bootstrap.py", "__main__.py")
        archive.writestr(str(METADATA_PATH), json.dumps(metadata))
        archive.writestr(str(PLAN_PATH), pickle.dumps(list(runs), PICKLE_PROTOCOL))
        for name in PACKED_PACKAGES:
            for path, member_name in _iterate_package_files(name):
                archive.write(path, member_name)
        for path in data_paths:
            # Deflating floating-point features is slow, and saves little.
            archive.write(path, compress_type=zipfile.ZIP_STORED)
