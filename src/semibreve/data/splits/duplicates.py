"""Duplicate detection: which of a user's files are one recording, and which clips contain another's audio."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from semibreve.core.errors import SemibreveError
from semibreve.data.audio import DECODER_THREADS, AudioInfo, decode_clip, open_clip
from semibreve.data.clip_index import ClipIndex
from semibreve.data.corpus import Clip
from semibreve.data.fingerprint import NO_ANCHORS
from semibreve.data.matching import find_matches
from semibreve.data.splits.folds import Excerpt, Folds, SharedAudio, assign_partitions, find_labelled_clips
from semibreve.data.splits.links import find_connected_components, link_equal_keys

#: A segmented file is identified by a probe of this duration, at the first relative position that is not silent.
PROBE_SECONDS, PROBE_POSITIONS = 2.0, (0.5, 0.25, 0.75, 0.0, 1.0)
#: Lossy encoders delay and pad a recording by up to this much.
MAX_CODEC_DELAY_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class _Fragment:
    """A fingerprinted part of a file: a clip, or a probe."""

    file_digest: str
    start: float
    fingerprint: np.ndarray


def _probe_file(file_digest: str, clip: Clip) -> tuple[_Fragment, float]:
    """Return a fragment of the clip's file that is independent of its segments, and the file's duration."""
    with open_clip(Clip(clip.path, None)) as (reader, frame_count):
        duration = frame_count / reader.samplerate
    for position in PROBE_POSITIONS:
        start = position * max(0.0, duration - PROBE_SECONDS)
        # Damage outside the file's segments does not concern the dataset.
        with suppress(SemibreveError):
            probe = replace(clip, start=start, end=min(duration, start + PROBE_SECONDS))
            if len(fingerprint := decode_clip(probe, with_fingerprint=True).fingerprint):
                return _Fragment(file_digest, start, fingerprint), duration
    return _Fragment(file_digest, 0.0, NO_ANCHORS), duration


def find_shared_audio(
    clip_index: ClipIndex, audio_infos: Sequence[AudioInfo], *, references: Sequence[int]
) -> SharedAudio:
    """Match the clips by their decoded audio.

    Args:
        clip_index: The dataset's clips.
        audio_infos: Each clip's metadata, including its fingerprint.
        references: Indices of the clips that can be held out, in ascending order. Only their audio is searched for.
    """
    clips = clip_index.clips
    file_digests = clip_index.file_digests
    clip_count = len(clips)
    fragments = [
        _Fragment(file_digest, clip.start, audio_info.fingerprint)
        for file_digest, clip, audio_info in zip(file_digests, clips, audio_infos, strict=True)
    ]
    durations = {
        file_digest: audio_info.seconds for file_digest, audio_info in zip(file_digests, audio_infos, strict=True)
    }
    segmented_files = {
        file_digest: clip
        for file_digest, clip, audio_info in zip(file_digests, clips, audio_infos, strict=True)
        if (clip.start or clip.end) and not audio_info.is_skipped
    }
    with ThreadPoolExecutor(DECODER_THREADS) as executor:
        for probe, duration in executor.map(_probe_file, segmented_files, segmented_files.values()):
            fragments.append(probe)
            durations[probe.file_digest] = duration
    fingerprints = [fragment.fingerprint for fragment in fragments]
    links = list(link_equal_keys(enumerate(fragment.file_digest for fragment in fragments)))
    excerpts = []
    for match in find_matches(fingerprints, [*references, *range(clip_count, len(fragments))]):
        reference, query = fragments[match.reference], fragments[match.query]
        start = query.start + match.offset
        is_aligned = abs(start - reference.start) <= MAX_CODEC_DELAY_SECONDS
        is_equally_long = (
            abs(durations[reference.file_digest] - durations[query.file_digest]) <= MAX_CODEC_DELAY_SECONDS
        )
        if (
            is_aligned
            and is_equally_long
            and (reference.file_digest in segmented_files or query.file_digest in segmented_files)
        ):
            links.append((match.reference, match.query))
        elif max(match.reference, match.query) < clip_count:
            excerpts.append(Excerpt(match.reference, match.query, start, start + audio_infos[match.reference].seconds))
    recordings = list(file_digests)
    for component in find_connected_components(range(len(fragments)), links):
        for index in component:
            if index < clip_count:
                recordings[index] = fragments[component[0]].file_digest
    return SharedAudio([audio_info.digest for audio_info in audio_infos], recordings, excerpts)


def make_folds(
    clip_index: ClipIndex, fold_numbers: tuple[int, ...], audio_infos: Sequence[AudioInfo], *, is_corpus: bool
) -> Folds:
    """Detect duplicates, and assign each clip a partition in each of `fold_numbers`.

    A corpus's folds are fixed by its protocol, so only exact duplicates are withheld from them.
    """
    if is_corpus:
        shared_audio = SharedAudio([audio_info.digest for audio_info in audio_infos], clip_index.file_digests)
    else:
        shared_audio = find_shared_audio(clip_index, audio_infos, references=find_labelled_clips(clip_index))
    return assign_partitions(clip_index, fold_numbers, shared_audio, is_official=is_corpus)
