"""Writing, locking, naming and hashing files."""

__lazy_modules__ = ["filelock", "zipfile"]

import hashlib
import io
import json
import logging
import os
import re
import secrets
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

LOCK_POLL_SECONDS = 0.05

log = logging.getLogger(__name__)


@contextmanager
def atomic_write(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary file that is renamed to `path` on success. With `durable`, fsync it first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial_path.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial_path.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial_path.unlink(missing_ok=True)


def write_text(path: Path, text: str, *, durable: bool = True) -> None:
    with atomic_write(path, durable=durable) as file:
        file.write(text.encode(errors="replace"))


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, allow_nan=False) + "\n")


@contextmanager
def lock_directory(directory: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, and delete the temporary files that a killed process left in it.

    `on_wait` is called repeatedly while another process holds the lock.
    """
    directory.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(directory / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        log.info("Waiting for another process to release the lock on %s", directory)
        while not lock.is_locked:
            on_wait()
            with suppress(filelock.Timeout):
                lock.acquire(timeout=LOCK_POLL_SECONDS)
    try:
        for partial_path in directory.glob(".*.partial"):
            partial_path.unlink()
        yield
    finally:
        lock.release()


def hash_json(*values: object) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `values`, serialized as JSON with sorted keys."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def hash_file(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def is_valid_zip(content: bytes) -> bool:
    """Whether `content` is a complete zip archive in which every member matches its CRC-32."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            return bool(archive.namelist()) and archive.testzip() is None
    # The content is in memory, so an OSError comes from a decompressor and not from I/O.
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, OverflowError, RuntimeError, ValueError):
        return False


def slugify(text: str) -> str:
    """Sanitize `text` into one path component of at most 60 ASCII characters."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:60] or "unnamed"
