"""One run's partition of a dataset's clips."""

from __future__ import annotations

import hashlib
import logging
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from semibreve.core.fs import atomic_write

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Split:
    """Arrays of clip indices. Each is in content-hash order, which is independent of the clips' classes."""

    labelled: np.ndarray
    unlabelled: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    #: Class indices: the dataset's classes that are in the task.
    classes: np.ndarray

    def save(self, path: Path) -> None:
        with atomic_write(path) as file:
            np.savez(file, **vars(self))

    @classmethod
    def load(cls, path: Path) -> Split:
        with np.load(path) as arrays:
            return cls(**arrays)


def has_split(path: Path) -> bool:
    """Return whether `path` exists and passes the checksums of its zip archive."""
    try:
        Split.load(path)
    except FileNotFoundError:
        return False
    except (zipfile.BadZipFile, EOFError, OSError, ValueError, TypeError, NotImplementedError):
        log.warning("%s is truncated or damaged. Regenerating the split.", path)
        return False
    return True


def shuffle_by_content(clip_ids: np.ndarray, clip_indices: np.ndarray, salt: str) -> np.ndarray:
    """Sort `clip_indices` by a hash of `salt` and the clip's ID, so that adding a clip keeps the others' order."""
    keys = [hashlib.sha256(f"{salt} {clip_id}".encode()).digest() for clip_id in clip_ids[clip_indices].tolist()]
    return clip_indices[sorted(range(len(clip_indices)), key=keys.__getitem__)]
