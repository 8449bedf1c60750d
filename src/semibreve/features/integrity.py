"""Checksums of a feature store, so that a truncated or overwritten file is rebuilt and never trained on."""

import json
from pathlib import Path

from semibreve.core.fs import write_json
from semibreve.core.paths import CHECKSUMS, INDEX, VALUES
from semibreve.data.clip_index import hash_files_cached

STORE_FILES = (INDEX, VALUES)


def _compute_checksums(directory: Path) -> dict[str, str]:
    checksums, _ = hash_files_cached({name: directory / name for name in STORE_FILES}, directory / ".digests.json")
    return checksums


def write_checksums(directory: Path) -> None:
    write_json(directory / CHECKSUMS, _compute_checksums(directory))


def find_damaged_files(directory: Path) -> list[Path]:
    """Return the store's files that are missing or fail their checksum. For an incomplete store, that is CHECKSUMS."""
    try:
        expected = dict(json.loads((directory / CHECKSUMS).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return [directory / CHECKSUMS]
    actual = _compute_checksums(directory)
    return [directory / name for name in STORE_FILES if name not in actual or actual[name] != expected.get(name)]
