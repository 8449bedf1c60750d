"""References to pretrained models: `OWNER/NAME[@REVISION]` on Hugging Face, or a local directory.

A pinned reference ends in its commit hash, or in the hash of the directory's content. Planning imports this module.
"""

import json
import os
import re
from pathlib import Path
from typing import Any

from semibreve.core.errors import SemibreveError
from semibreve.data.path_hash import hash_path

REPOSITORY_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
DIRECTORY_HASH = re.compile(r"[0-9a-f]{16}")
INSTALL_ADVICE = "A pretrained model needs transformers: pip install transformers"


def split_reference(reference: str) -> tuple[str, str]:
    """Return the source and the revision of `reference`. The revision is empty if it has none."""
    source, separator, revision = reference.rpartition("@")
    return (source, revision) if separator else (reference, "")


def is_directory_revision(revision: str | None) -> bool:
    return bool(DIRECTORY_HASH.fullmatch(revision or ""))


def is_pinned(source: str, revision: str | None) -> bool:
    """Whether the pair is a repository with a commit hash, or a directory with a content hash."""
    return is_directory_revision(revision) or bool(
        REPOSITORY_NAME.fullmatch(source) and COMMIT_HASH.fullmatch(revision or "")
    )


def _download_file(source: str, revision: str, filename: str) -> Path | None:
    """Return the path of a repository's file, or None if it has none. A cached file needs no network."""
    try:
        import huggingface_hub
        from huggingface_hub import errors
    except ImportError:
        raise SemibreveError(INSTALL_ADVICE) from None
    try:
        if cached_path := huggingface_hub.try_to_load_from_cache(source, filename, revision=revision):
            return Path(cached_path) if isinstance(cached_path, str) else None
        return Path(huggingface_hub.hf_hub_download(source, filename, revision=revision))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        # An HTTP status or a connection error is wrapped in a generic "not in the local cache".
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise SemibreveError(
            f"{source}@{revision} is not a local directory, and cannot be loaded from Hugging Face: {reason}"
        ) from None


def read_json_file(source: str, revision: str, filename: str) -> dict[str, Any]:
    """Return the object in a model's JSON file, or an empty one if the model has no such file."""
    path = Path(source, filename) if is_directory_revision(revision) else _download_file(source, revision, filename)
    if not path or not path.is_file():
        return {}
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise SemibreveError(f"{path}:{getattr(error, 'lineno', 1)}: It is not valid JSON.") from None
    if not isinstance(document, dict):
        raise SemibreveError(f"{path}:1: It must hold a JSON object.")
    return document


def verify_directory(source: str, revision: str) -> None:
    """Raise unless the directory `source` has the content that `revision` is the hash of."""
    if not os.path.isdir(source):
        raise SemibreveError(f"The encoder's directory {source} does not exist.")
    if (current_revision := hash_path(Path(source))) != revision:
        raise SemibreveError(f"The encoder in {source} has changed: its hash is {current_revision}, not {revision}.")


def pin_reference(reference: str) -> str | None:
    """Return `reference` as `SOURCE@HASH`, or None if it is neither a directory nor a repository's name.

    A branch resolves to the commit in the local Hugging Face cache, if it has one, so that keys are stable.
    """
    if reference and os.path.isdir(directory := os.path.expanduser(reference)):
        if not Path(directory, "config.json").is_file():
            raise SemibreveError(f"The encoder's directory {reference} has no config.json.")
        return f"{os.path.normpath(directory)}@{hash_path(Path(directory))}"
    source, revision = split_reference(reference)
    if is_directory_revision(revision):
        verify_directory(source, revision)
        return reference
    if not REPOSITORY_NAME.fullmatch(source):
        return None
    if not (path := _download_file(source, revision or "main", "config.json")):
        raise SemibreveError(f"{reference} has no config.json, so it is not a transformers model.")
    # The cache stores a file as `snapshots/COMMIT/FILENAME`.
    return f"{source}@{path.parent.name}"
