"""Grouped, stratified cross-validation folds, without leakage between the training and test sets."""

from __future__ import annotations

__lazy_modules__ = ["numpy"]

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from semibreve.core.errors import SemibreveError, raise_if_errors
from semibreve.core.formatting import format_count
from semibreve.data.clip_index import ClipIndex
from semibreve.data.corpus import Clip
from semibreve.data.splits.links import Link, find_connected_components, link_equal_keys, link_overlapping_segments
from semibreve.data.splits.relations import Relations, Span, encode_components, encode_keys, encode_spans

DEFAULT_FOLD_COUNT = 5
# Folds have equal weight in a score, so fewer are generated if one would be below this fraction of the mean size.
MIN_RELATIVE_FOLD_SIZE = 1 / 3
MAX_FOLDS = 200


class Partition(IntEnum):
    TRAIN = 0
    VALIDATION = 1
    TEST = 2
    #: Excluded from training, since it shares its audio, recording or group with a test clip.
    WITHHELD = 3


@dataclass(frozen=True)
class Folds:
    """`partitions` has shape `(fold_count, clip_count)`: each clip's `Partition` in each fold of `numbers`.

    `notes` are caveats that are reported with the scores.
    """

    numbers: tuple[int, ...]
    partitions: np.ndarray
    notes: list[str]
    relations: Relations


@dataclass(frozen=True, slots=True)
class Excerpt:
    """The audio of `clip` overlaps that of `source`, from `start` to `end` seconds in the file of `source`."""

    clip: int
    source: int
    start: float
    end: float


@dataclass(frozen=True)
class SharedAudio:
    """The result of duplicate detection on the decoded clips."""

    #: Per clip, the digest of its samples. Empty for silence.
    digests: Sequence[str]
    #: Per clip, the key of its recording. Copies of a recording in other formats have one key.
    recordings: Sequence[str]
    excerpts: Sequence[Excerpt] = ()


def find_labelled_clips(clip_index: ClipIndex) -> list[int]:
    return [index for index, clip in enumerate(clip_index.clips) if clip.is_labelled]


def _get_strata(clip: Clip) -> tuple[str, ...]:
    """Return the classes of a labelled clip. Those without any are one more stratum."""
    return clip.class_names or ("",)


def _count_positive_components(clips: Sequence[Clip], components: Iterable[list[int]]) -> int:
    """Count the components with a class. A test fold without one has no precision or recall."""
    return sum(any(clips[index].class_names for index in component) for component in components)


def _has_events(clips: Sequence[Clip], component: list[int]) -> bool:
    return any(clips[index].events for index in component)


def _get_max_fold_count(clips: Sequence[Clip], components: list[list[int]]) -> int:
    """If fully annotated recordings can fill the folds, each fold gets one: a few short segments are no test set."""
    event_component_count = sum(_has_events(clips, component) for component in components)
    count = event_component_count if event_component_count > 1 else _count_positive_components(clips, components)
    return min(DEFAULT_FOLD_COUNT, count)


def _find_components(
    clip_index: ClipIndex, shared_audio: SharedAudio, duplicates: Sequence[Link], min_fold_count: int = 2
) -> tuple[list[list[int]], bool]:
    """Return the sets of labelled clips to hold out together, and whether they can fill `min_fold_count` folds.

    Clips of one recording are separated only if the folds cannot be filled otherwise.
    """
    clips = clip_index.clips
    labelled_indices = find_labelled_clips(clip_index)
    links = [*duplicates, *link_equal_keys((index, clips[index].group) for index in labelled_indices)]
    sources = [(index, shared_audio.recordings[index]) for index in labelled_indices if clips[index].end]
    sources += [(excerpt.clip, shared_audio.recordings[excerpt.source]) for excerpt in shared_audio.excerpts]
    same_recording = link_equal_keys((index, recording) for index, recording in sources if not clips[index].group)
    min_class_count = 1 if any(clip.labels is not None for clip in clips) else 2
    for optional_links in (same_recording, ()):
        components = find_connected_components(labelled_indices, [*links, *optional_links])
        components_per_class = Counter(
            label
            for component in components
            for label in {name for index in component for name in clips[index].class_names}
        )
        if (
            _count_positive_components(clips, components) >= min_fold_count
            and sum(count > 1 for count in components_per_class.values()) >= min_class_count
        ):
            return components, True
    return components, False


def _get_predefined_folds(clip_index: ClipIndex) -> tuple[int, ...]:
    """Return the fold numbers that the clips declare: none, `(1,)` for a fixed split, or several."""
    labelled_clips = [clip_index.clips[index] for index in find_labelled_clips(clip_index)]
    fold_numbers = sorted({clip.fold for clip in labelled_clips if clip.fold is not None})
    splits = {clip.split for clip in labelled_clips if clip.split}
    if fold_numbers and splits:
        raise SemibreveError(f"{labelled_clips[0]}: Clips have both a fold and a split. Keep one of the two columns.")
    if fold_numbers or splits:
        raise_if_errors(
            [str(clip) for clip in labelled_clips if clip.fold is None and not clip.split],
            f"These labelled clips have no {'fold' if fold_numbers else 'split'}, though others have:",
        )
    if splits and not {"train", "test"} <= splits:
        raise SemibreveError(f"{labelled_clips[0]}: The `split` column needs labelled clips in both train and test.")
    if len(fold_numbers) == 1 or len(fold_numbers) > MAX_FOLDS:
        raise SemibreveError(f"{labelled_clips[0]}: There must be 2 to {MAX_FOLDS} folds, not {len(fold_numbers)}.")
    return (1,) if splits else tuple(fold_numbers)


def get_fold_numbers(clip_index: ClipIndex) -> tuple[int, ...]:
    """Return the predefined or generated fold numbers of a user's dataset, without decoding its audio."""
    if predefined_folds := _get_predefined_folds(clip_index):
        return predefined_folds
    overlaps = list(
        link_overlapping_segments(clip_index.clips, clip_index.file_digests, find_labelled_clips(clip_index))
    )
    components, is_divisible = _find_components(clip_index, SharedAudio((), clip_index.file_digests), overlaps)
    if not is_divisible and any(clip.labels is not None for clip in clip_index.clips):
        raise SemibreveError(
            "No folds can be made: a class needs labels in two or more groups (or, without groups, two clips), so that "
            "the training and test sets are disjoint. To divide one annotated recording, replace its `none` row by "
            "several with `start` and `end`. If the group column (`group`, `site`) means something else, rename it."
        )
    if not is_divisible:
        raise SemibreveError(
            "No folds can be made: at least two classes need labelled clips in two or more groups (or, without "
            "groups, two different recordings), so that the training and test sets are disjoint. If the group "
            "column (`group`, `site`, `speaker`) means something else, rename it."
        )
    for fold_count in range(_get_max_fold_count(clip_index.clips, components), 2, -1):
        fold_numbers = tuple(range(1, fold_count + 1))
        fold_sizes = Counter(assign_stratified_folds(clip_index.clips, components, fold_numbers).values())
        if min(fold_sizes[fold] for fold in fold_numbers) >= MIN_RELATIVE_FOLD_SIZE * fold_sizes.total() / fold_count:
            return fold_numbers
    return 1, 2


def assign_stratified_folds(
    clips: Sequence[Clip], components: list[list[int]], fold_numbers: Sequence[int]
) -> dict[int, int]:
    """Map clip index to fold. Greedy: largest first, each component joins the fold with the least of its classes."""
    class_totals = Counter(name for clip in clips if clip.is_labelled for name in _get_strata(clip))
    class_counts_by_fold = {fold: Counter[str]() for fold in fold_numbers}
    fold_sizes = dict.fromkeys(fold_numbers, 0)
    fold_by_clip = {}

    def get_priority(component: list[int]) -> tuple[bool, bool, int, int]:
        """Multi-label components with events go first, and those without a class last. Rare classes break ties."""
        totals = [class_totals[name] for index in component for name in clips[index].labels or ()]
        return not _has_events(clips, component), not totals, -len(component), min(totals, default=0)

    for component in sorted(components, key=get_priority):
        component_counts = Counter(name for index in component for name in _get_strata(clips[index]))
        _, _, fold = min(
            (
                sum(fold_counts[label] * count / class_totals[label] ** 2 for label, count in component_counts.items()),
                fold_sizes[candidate],
                candidate,
            )
            for candidate, fold_counts in class_counts_by_fold.items()
        )
        class_counts_by_fold[fold].update(component_counts)
        fold_sizes[fold] += len(component)
        fold_by_clip.update(dict.fromkeys(component, fold))
    return fold_by_clip


def _list_spans(clips: Sequence[Clip], shared_audio: SharedAudio) -> list[Span]:
    spans: list[Span] = [
        (index, shared_audio.recordings[index], clip.start, clip.end or math.inf) for index, clip in enumerate(clips)
    ]
    spans += [
        (excerpt.clip, shared_audio.recordings[excerpt.source], excerpt.start, excerpt.end)
        for excerpt in shared_audio.excerpts
    ]
    # Equal samples count as one recording, even in a clip that is too short for a fingerprint.
    digest_counts = Counter(filter(None, shared_audio.digests))
    return spans + [
        (index, ("samples", key), 0, math.inf)
        for index, key in enumerate(shared_audio.digests)
        if digest_counts[key] > 1
    ]


def _count_crossing_keys(keys: Iterable[tuple[Hashable, Hashable]]) -> int:
    """Count the keys that occur with more than one assignment, given `(key, assignment)` pairs."""
    return sum(count > 1 for count in Counter(key for key, _ in set(keys) if key).values())


def _count_conflicting_segments(clips: Sequence[Clip], overlaps: Iterable[Link]) -> int:
    return len({index for pair in overlaps if clips[pair[0]].label != clips[pair[1]].label for index in pair})


def _raise_if_duplicates_cross(
    clips: Sequence[Clip], duplicate_sets: list[list[int]], assignments: Sequence[Hashable]
) -> None:
    problems = [
        " = ".join(sorted(str(clips[index]) for index in duplicate_set))
        for duplicate_set in duplicate_sets
        if len({assignments[index] for index in duplicate_set}) > 1
    ]
    raise_if_errors(
        problems,
        f"Data leakage: found {format_count(len(problems), 'set')} of duplicate clips spanning more than one `fold` "
        "or `split`. Assign each set to one fold or split:",
    )


def assign_partitions(
    clip_index: ClipIndex, fold_numbers: tuple[int, ...], shared_audio: SharedAudio, *, is_official: bool
) -> Folds:
    """Assign each clip a `Partition` in each of `fold_numbers`.

    Exact duplicates in two of a user's folds are an error. If `is_official`, and for near duplicates that only a
    fingerprint detects, the training copy is withheld.
    """
    clips = clip_index.clips
    labelled_indices = find_labelled_clips(clip_index)
    audible_indices = [index for index in labelled_indices if shared_audio.digests[index]]
    exact_links = list(link_equal_keys((index, shared_audio.digests[index]) for index in audible_indices))
    exact_links += link_overlapping_segments(clips, shared_audio.recordings, audible_indices)
    near_links = [
        (excerpt.clip, excerpt.source) for excerpt in shared_audio.excerpts if clips[excerpt.source].is_labelled
    ]
    # Per clip: its split name, its fold number, or None.
    assignments: list[Hashable] = [clip.split or clip.fold for clip in clips]
    # One near duplicate must not merge two groups.
    merging_links = [*exact_links, *(link for link in near_links if not clips[link[0]].group)]
    components, is_divisible = _find_components(clip_index, shared_audio, merging_links, len(fold_numbers))
    if all(assignments[index] is None for index in labelled_indices):
        if not is_divisible:
            raise_if_errors(
                [f"{clips[first]} = {clips[second]}" for first, second in merging_links],
                f"Too many clips are duplicates to fill {len(fold_numbers)} folds with two classes: "
                f"{len(labelled_indices):,} labelled clips, {len(components):,} independent. "
                "Remove duplicates, or add recordings:",
            )
        for index, fold in assign_stratified_folds(clips, components, fold_numbers).items():
            assignments[index] = fold
    elif not is_official:
        _raise_if_duplicates_cross(clips, find_connected_components(labelled_indices, exact_links), assignments)
    relations = Relations(
        is_labelled=np.array([clip.is_labelled for clip in clips]),
        groups=encode_keys(clip.group or None for clip in clips),
        duplicates=encode_components(
            find_connected_components(labelled_indices, [*exact_links, *near_links]), len(clips)
        ),
        components=encode_components(components, len(clips)),
        spans=encode_spans(_list_spans(clips, shared_audio)),
    )
    partitions = np.zeros((len(fold_numbers), len(clips)), np.uint8)
    for fold_partitions, fold in zip(partitions, fold_numbers, strict=True):
        partition_by_assignment: dict[Hashable, Partition] = {
            fold: Partition.TEST,
            "test": Partition.TEST,
            "validation": Partition.VALIDATION,
        }
        fold_partitions[:] = [partition_by_assignment.get(assignment, Partition.TRAIN) for assignment in assignments]
        fold_partitions[relations.find_leaks(fold_partitions != Partition.TRAIN)] = Partition.WITHHELD
        fold_partitions[~relations.is_labelled & (fold_partitions != Partition.TRAIN)] = Partition.WITHHELD
        if (
            not (fold_partitions == Partition.TEST).any()
            or not (relations.is_labelled & (fold_partitions == Partition.TRAIN)).any()
        ):
            raise SemibreveError(f"Fold {fold} would be empty: too many clips are duplicates.")
    segments = [
        (shared_audio.recordings[index], assignments[index])
        for index in audible_indices
        if clips[index].end or clips[index].start
    ]
    segments += [
        (shared_audio.recordings[excerpt.source], assignments[excerpt.clip]) for excerpt in shared_audio.excerpts
    ]
    counts = {
        "Groups with clips in more than one fold or split": _count_crossing_keys(
            (clips[index].group, assignments[index]) for index in labelled_indices
        ),
        "Recordings with segments in more than one fold or split": _count_crossing_keys(segments),
        "Segments that overlap one of another class": _count_conflicting_segments(
            clips, link_overlapping_segments(clips, shared_audio.recordings, labelled_indices)
        ),
        "Clips left out of a fold's training, for sharing audio, a recording or a group with its test clips": int(
            (partitions == Partition.WITHHELD).any(0).sum()
        ),
    }
    notes = [f"{text}: {count:,}." for text, count in counts.items() if count]
    return Folds(fold_numbers, partitions, notes, relations)
