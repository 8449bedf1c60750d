"""The content hash of a file or a directory that a run reads, such as a checkpoint."""

from pathlib import Path

from semibreve.core.errors import SemibreveError
from semibreve.core.fs import hash_json
from semibreve.core.paths import CACHE
from semibreve.data.clip_index import hash_files_cached


def is_hashed_name(name: str) -> bool:
    """Whether a directory's entry `name` counts as its content. Hidden entries and bytecode caches do not."""
    return not name.startswith(".") and name != "__pycache__"


def list_input_files(root: Path) -> dict[str, Path]:
    """Return the file `root`, or the files under it, by relative path. Symlinks are followed, except in a cycle."""
    if not root.is_dir():
        return {"": root}
    files = {}
    for parent, directory_names, file_names in root.walk(follow_symlinks=True):
        ancestors = {path.resolve() for path in (parent, *parent.parents) if path.is_relative_to(root)}
        directory_names[:] = [
            name for name in directory_names if is_hashed_name(name) and (parent / name).resolve() not in ancestors
        ]
        for name in filter(is_hashed_name, file_names):
            files[(parent / name).relative_to(root).as_posix()] = parent / name
    return files


def hash_path(path: Path) -> str:
    """Hash a file's content, or the relative names and contents of a directory's files."""
    files = list_input_files(path)
    digests, errors = hash_files_cached(files, CACHE / "digests" / f"{hash_json('input', str(path.absolute()))}.json")
    for name, reason in errors.items():
        raise SemibreveError(f"{files[name]} cannot be read: {reason}.")
    return hash_json(digests)
