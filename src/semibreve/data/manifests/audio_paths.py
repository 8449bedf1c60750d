"""Resolving a manifest's path cells to audio files."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import islice
from pathlib import Path

from semibreve.core.errors import SemibreveError, raise_if_errors
from semibreve.data.class_directories import find_recordings
from semibreve.data.clip_index import MAX_CLIPS
from semibreve.data.manifests.group_names import get_group_key
from semibreve.data.manifests.times import Cells

MAX_REPORTED_CANDIDATES = 3


def resolve_audio_path(directory: Path, text: str) -> Path:
    """Resolve the cell `text` against `directory`, allowing for Windows separators and NFC or NFD file names."""
    path = directory / os.path.expanduser(text.replace("\\", "/"))
    if text.isascii() or os.path.exists(path):
        return path
    variants = (Path(unicodedata.normalize(form, str(path))) for form in ("NFC", "NFD"))
    return next((variant for variant in variants if os.path.exists(variant)), path)


def _are_unresolved_bare_names(directory: Path, names: Iterable[str]) -> bool:
    """Whether every name is a bare file name that does not exist in `directory`.

    If some do exist there, the others are missing, and must not resolve to a same-named file in a subdirectory.
    """
    return not any("/" in name or "\\" in name or os.path.exists(resolve_audio_path(directory, name)) for name in names)


def normalize_file_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _index_by_name_and_directory(
    paths: Iterable[Path], get_directory_key: Callable[[str], str]
) -> dict[tuple[str, str], list[Path]]:
    """Index each path by `(file name, ancestor directory key)`. The empty key matches any directory."""
    index = defaultdict(list)
    for path in paths:
        for directory in {"", *map(get_directory_key, path.parts[:-1])}:
            index[normalize_file_name(path.name), directory].append(path)
    return index


def resolve_bare_file_names(directory: Path, rows: list[tuple[str, Cells]]) -> list[tuple[str, Cells]]:
    """Return the `(location, cells)` rows with bare file names replaced by paths found under `directory`.

    Recorders reuse file names, so a directory named after the row's group disambiguates.
    """
    names = {row["path"] for _, row in rows if "path" in row}
    if not names or not _are_unresolved_bare_names(directory, names):
        return rows
    paths = [path.relative_to(directory) for path in islice(find_recordings(directory, lambda _: None), MAX_CLIPS + 1)]
    if len(paths) > MAX_CLIPS:
        raise SemibreveError(
            f"{directory} contains more than {MAX_CLIPS:,} files, too many to search. Give paths, not file names."
        )
    get_key = cache(get_group_key)
    paths_by_name = _index_by_name_and_directory(paths, get_key)
    groups = [get_key(row.get("group", "")) for _, row in rows]
    groups_are_directories = not {directory for _, directory in paths_by_name if directory}.isdisjoint(groups)
    resolved_rows = []
    errors = []
    for (location, row), group in zip(rows, groups, strict=True):
        file_name = normalize_file_name(row.get("path", ""))
        candidates = paths_by_name.get((file_name, group if groups_are_directories else ""), [])
        if len(candidates) > 1:
            errors.append(f"{location}: {' or '.join(map(str, candidates[:MAX_REPORTED_CANDIDATES]))}")
        resolved_rows.append((location, {**row, "path": f"./{candidates[0]}"} if candidates else row))
    raise_if_errors(errors, "These file names each match several files. Include the directory in `path`:")
    return resolved_rows
