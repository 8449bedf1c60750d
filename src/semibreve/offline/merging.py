"""Copying the runs that a job archive's worker returned into `runs/`."""

import json
import shutil
import zipfile
import zlib
from collections import Counter
from pathlib import Path, PurePosixPath

from semibreve.core.errors import SemibreveError
from semibreve.core.fs import atomic_write, is_valid_zip, lock_directory
from semibreve.core.grouping import group_by
from semibreve.core.paths import CHECKPOINT, FAILURE, MODEL, RESULT, RUNS
from semibreve.offline.job import METADATA_PATH

# runs/DATASET/RECIPE/METHOD/RUN
RUN_DIRECTORY_DEPTH = 5


def _validate_metadata(archive: zipfile.ZipFile) -> None:
    metadata = json.loads(archive.read(str(METADATA_PATH))) if str(METADATA_PATH) in archive.namelist() else None
    match metadata:
        case {"content": "runs"}:
            return
        case {"content": "job"}:
            raise SemibreveError("This is a job. Run it with python, and merge the NAME-runs.zip that it writes.")
    raise SemibreveError("This is not the output of a job from `semibreve pack`.")


def _get_run_directory(member_name: str) -> Path:
    parts = PurePosixPath(member_name).parts
    if len(parts) <= RUN_DIRECTORY_DEPTH or parts[0] != RUNS.name or any(part.startswith(".") for part in parts):
        raise SemibreveError(f"The member {member_name!r} is outside a run directory.")
    return Path(*parts[:RUN_DIRECTORY_DEPTH])


def _is_finished_with_model(directory: Path) -> bool:
    """A teacher whose model was missing is packed again, and its new result comes with the model."""
    try:
        json.loads((directory / RESULT).read_bytes())
        return is_valid_zip((directory / MODEL).read_bytes())
    except (FileNotFoundError, ValueError):
        return False


def _merge_run(archive: zipfile.ZipFile, directory: Path, member_names: list[str]) -> str:
    """Copy one run, unless it has finished in `directory`. Return the outcome."""
    result_name = (directory / RESULT).as_posix()
    is_finished = result_name in member_names
    with lock_directory(directory):
        if _is_finished_with_model(directory) or ((directory / RESULT).exists() and not is_finished):
            return "kept"
        # The result is written last, because it marks the run as finished.
        for name in sorted(member_names, key=result_name.__eq__):
            with archive.open(name) as source, atomic_write(Path(name)) as destination:
                shutil.copyfileobj(source, destination)
        if is_finished:
            (directory / FAILURE).unlink(missing_ok=True)
            (directory / CHECKPOINT).unlink(missing_ok=True)
    return "finished" if is_finished else "unfinished"


def merge_runs_archive(path: Path) -> Counter[str]:
    """Merge the archive at `path`, and count its runs as "finished", "unfinished" or "kept" (not copied)."""
    try:
        with zipfile.ZipFile(path) as archive:
            _validate_metadata(archive)
            member_names = [name for name in archive.namelist() if name != str(METADATA_PATH) and name[-1:] != "/"]
            names_by_directory = group_by(member_names, _get_run_directory)
            byte_count = sum(member.file_size for member in archive.infolist())
            if byte_count > shutil.disk_usage(RUNS if RUNS.exists() else ".").free:
                raise SemibreveError(f"Its {byte_count:,} bytes do not fit on the disk.")
            if damaged_name := archive.testzip():
                raise zipfile.BadZipFile(f"{damaged_name} fails its checksum")
            return Counter(_merge_run(archive, directory, names) for directory, names in names_by_directory.items())
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError) as error:
        raise SemibreveError(f"The archive is truncated or damaged ({error}). Copy it again.") from None
