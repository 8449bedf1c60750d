"""A dataset's clips, identified and sorted by content hash, so that file names and row order never matter."""

import hashlib
import json
import stat
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import batched, chain
from operator import itemgetter
from pathlib import Path

from semibreve.core.fs import atomic_write, hash_json
from semibreve.core.paths import CACHE
from semibreve.data.corpus import Clip, Speech

MAX_CLIPS = 1_000_000
# A newer file could change again without its timestamps changing.
MIN_CACHEABLE_AGE_NANOSECONDS = 2 * 10**9


@dataclass(frozen=True)
class ClipIndex:
    """`clips` sorted by content, with the digest of each clip's file.

    `missing` has an error message for each clip with a missing or unreadable file. `key` hashes all of `clips`.
    """

    clips: list[Clip]
    file_digests: list[str]
    missing: list[str]
    key: str
    #: The digest of each clip's clean reference file, or an empty string if it has none.
    clean_file_digests: list[str]


def compute_clip_id(clip: Clip, file_digest: str) -> int:
    """Return a 64-bit identifier of the clip's audio, from its file's digest and its start and end times."""
    return int.from_bytes(hashlib.sha256(f"{file_digest} {clip.start} {clip.end}".encode()).digest()[:8])


def _hash_files(paths: Sequence[Path]) -> list[str | OSError]:
    results: list[str | OSError] = []
    for path in paths:
        try:
            with open(path, "rb", buffering=0) as file:
                hasher = hashlib.sha256()
                while block := file.read(1 << 16):
                    hasher.update(block)
            results.append(hasher.hexdigest()[:32])
        except OSError as error:
            results.append(error)
    return results


def hash_files_cached(paths: dict[str, Path], cache_path: Path) -> tuple[dict[str, str], dict[str, str]]:
    """Return `(digests, error messages)`, both keyed like `paths`.

    Digests are cached in `cache_path`. A file is hashed again only if its size, mtime or ctime changed.
    """
    cache: dict[str, list[str]] = {}
    with suppress(OSError, ValueError):
        cache = json.loads(cache_path.read_bytes())
    cacheable_before = time.time_ns() - MIN_CACHEABLE_AGE_NANOSECONDS
    digests = {}
    errors = {}
    stat_signatures = {}
    for name, path in paths.items():
        try:
            file_stat = path.stat()
        except (OSError, ValueError) as error:
            errors[name] = getattr(error, "strerror", str(error)).lower()
            continue
        signature = f"{file_stat.st_size} {file_stat.st_mtime_ns} {file_stat.st_ctime_ns}"
        if not stat.S_ISREG(file_stat.st_mode):
            errors[name] = "not a file"
        elif name in cache and cache[name][0] == signature:
            digests[name] = cache[name][1]
        else:
            stat_signatures[name] = signature if file_stat.st_ctime_ns < cacheable_before else ""
    with ThreadPoolExecutor(4) as pool:
        results = chain.from_iterable(pool.map(_hash_files, batched(map(paths.__getitem__, stat_signatures), 256)))
        for (name, signature), result in zip(stat_signatures.items(), results, strict=True):
            if isinstance(result, OSError):
                errors[name] = str(result.strerror).lower()
            else:
                digests[name] = result
                cache[name] = [signature, result]
    if stat_signatures:
        # The cache only saves time, so a write error, as in a read-only directory, is ignored.
        with suppress(OSError), atomic_write(cache_path, durable=False) as file:
            file.write(json.dumps({name: cache[name] for name in digests}).encode())
    return digests, errors


def _get_clean_path(clip: Clip) -> Path | None:
    return clip.speech.clean if clip.speech else None


def _serialize_speech(speech: Speech) -> str:
    """This text is hashed into dataset keys, so it must not follow a rename of `Speech` or its fields."""
    return (
        f"Speech(clean=None, words={speech.words!a}, phones={speech.phones!a}, ratings={speech.ratings!a}, "
        f"is_misread={speech.is_misread!a}, is_child={speech.is_child!a}, is_noise={speech.is_noise!a})"
    )


def _serialize_clip(clip: Clip, digests: dict[str, str]) -> str:
    text = f"{digests[str(clip.path)]} {clip.start} {clip.end} {(clip.label, clip.fold, clip.split, clip.group)!a}"
    if clip.events is not None:
        text += f" events {[(event.label, event.start, event.end) for event in clip.events]!a}"
    elif clip.labels is not None:
        text += f" labels {clip.labels!a}"
    if not clip.speech:
        return text
    return f"{text} {digests.get(str(clip.speech.clean))} {_serialize_speech(clip.speech)}"


def hash_clips(clips: Sequence[Clip], location: Path) -> ClipIndex:
    """Build the index of `clips`. `location` is the dataset's path, which selects its digest cache."""
    digests, errors = hash_files_cached(
        {str(path): path for clip in clips for path in (clip.path, _get_clean_path(clip)) if path},
        CACHE / "digests" / f"{hash_json(str(location.absolute()))}.json",
    )
    serialized_clips = []
    missing = []
    for clip in clips:
        if error := errors.get(str(clip.path)):
            missing.append(f"{clip}: {error}")
        elif (clean_path := _get_clean_path(clip)) and (error := errors.get(str(clean_path))):
            missing.append(f"{replace(clip, path=clean_path)}: {error}")
        else:
            serialized_clips.append((_serialize_clip(clip, digests), clip))
    serialized_clips.sort(key=itemgetter(0))
    return ClipIndex(
        clips=[clip for _, clip in serialized_clips],
        file_digests=[digests[str(clip.path)] for _, clip in serialized_clips],
        missing=missing,
        key=hash_json([text for text, _ in serialized_clips]),
        clean_file_digests=[
            digests[str(clean_path)] if (clean_path := _get_clean_path(clip)) else "" for _, clip in serialized_clips
        ],
    )
