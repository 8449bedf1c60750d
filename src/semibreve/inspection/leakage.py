"""Finding the clips of an evaluation dataset whose audio a stored model was trained on."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate

import numpy as np

from semibreve.core.errors import SemibreveError
from semibreve.core.formatting import format_count
from semibreve.core.grouping import group_by
from semibreve.data.audio import scan_audio
from semibreve.data.clip_index import ClipIndex, compute_clip_id
from semibreve.data.corpus import Clip
from semibreve.data.splits.duplicates import find_shared_audio
from semibreve.data.splits.folds import find_labelled_clips
from semibreve.inspection.run_data import open_clips, restore_data
from semibreve.records.schema import Record
from semibreve.tracks.tagging.predictor import Tagger

#: A clip, and the digest of its file.
type HashedClip = tuple[Clip, str]


def list_hashed_clips(clip_index: ClipIndex) -> list[HashedClip]:
    return list(zip(clip_index.clips, clip_index.file_digests, strict=True))


def _find_training_clips(model: Tagger, record: Record | None) -> tuple[set[int], list[HashedClip]]:
    """Return the IDs of the model's training clips, and those of the clips that are still in the run's dataset."""
    clips: list[HashedClip] = []
    with suppress(SemibreveError, OSError):
        if record and (clip_index := open_clips(record.data.origin).clip_index):
            clips = list_hashed_clips(clip_index)
    clip_ids = [compute_clip_id(*clip) for clip in clips]
    # A model file without IDs may have trained on any clip of its dataset, unless its split can be restored.
    training_ids = set(clip_ids)
    if model.stored.training_clip_ids is not None:
        training_ids = set(model.stored.training_clip_ids.tolist())
    elif record and clips:
        with suppress(SemibreveError):
            _, store, split = restore_data(model, record)
            training_ids -= set(store.clip_ids[split.test].tolist())
    return training_ids, [clip for clip, clip_id in zip(clips, clip_ids, strict=True) if clip_id in training_ids]


def _match_audio(clips: Sequence[HashedClip], training: Sequence[HashedClip]) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks over `clips`: those that share audio with `training`, and those that share a recording."""
    all_clips, digests = map(list, zip(*clips, *training, strict=True))
    clip_index = ClipIndex(all_clips, digests, [], "", [])
    shared = find_shared_audio(clip_index, scan_audio(clip_index), references=find_labelled_clips(clip_index))
    training_indices = range(len(clips), len(all_clips))
    sample_digests = {shared.digests[index] for index in training_indices} - {""}
    shares_audio = np.array([digest in sample_digests for digest in shared.digests[: len(clips)]])
    for excerpt in shared.excerpts:
        first, second = sorted((excerpt.clip, excerpt.source))
        if first < len(clips) <= second:
            shares_audio[first] = True
    timelines = {}
    for recording, indices in group_by(training_indices, shared.recordings.__getitem__).items():
        starts, ends = zip(
            *sorted((all_clips[index].start, all_clips[index].end or math.inf) for index in indices), strict=True
        )
        timelines[recording] = starts, [0.0, *accumulate(ends, max)]
    shares_recording = np.array([recording in timelines for recording in shared.recordings[: len(clips)]])
    for index in np.flatnonzero(shares_recording).tolist():
        starts, latest_ends = timelines[shared.recordings[index]]
        clip = all_clips[index]
        shares_audio[index] |= latest_ends[bisect_left(starts, clip.end or math.inf)] > clip.start
    return shares_audio, shares_recording


def find_training_audio(
    model: Tagger, record: Record | None, clips: Sequence[HashedClip]
) -> tuple[np.ndarray, list[str]]:
    """Return a mask of the `clips` that hold audio of the model's training or validation clips, and caveats.

    The model file identifies a clip by its file's bytes and its times. While `record`'s dataset is available, copies
    in other formats and excerpts are matched too, by their decoded audio.
    """
    training_ids, training = _find_training_clips(model, record)
    is_seen = np.array(
        [
            not training_ids.isdisjoint(compute_clip_id(part, digest) for part in (clip, Clip(clip.path, None)))
            for clip, digest in clips
        ]
    )
    if not training_ids:
        return is_seen, [
            "The model file does not list its training clips, and its run's dataset is not available: "
            "if it trained on any of these clips, the scores are too high."
        ]
    notes = []
    if missing_count := len(training_ids - {compute_clip_id(*clip) for clip in training}):
        notes.append(
            f"The audio of {format_count(missing_count, 'training clip')} is not available, so copies in another "
            "format and excerpts of it were not searched for."
        )
    if training and (unseen := np.flatnonzero(~is_seen).tolist()):
        is_seen[unseen], shares_recording = _match_audio([clips[index] for index in unseen], training)
        groups = {clip.group for clip, _ in training if clip.group}
        is_related = shares_recording | [clips[index][0].group in groups for index in unseen]
        if related_count := int((is_related & ~is_seen[unseen]).sum()):
            notes.append(
                f"Clips that share a recording or a group with training clips, which can raise the scores: "
                f"{related_count:,}."
            )
    return is_seen, notes
