"""Widening segments that are shorter than a window with context from their recording, instead of zero padding."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from pathlib import Path

from semibreve.core.grouping import group_by
from semibreve.data.audio import probe_clip
from semibreve.data.corpus import Clip
from semibreve.data.splits.folds import Folds

#: Class names that mean the absence of a target sound, in lower case.
BACKGROUND_NAMES = {"background", "background noise", "background_noise", "noise", "silence", "negative", "nocall"}
NO_BACKGROUND_NOTE = (
    "No segment is labelled `none` or `background`, so a model cannot reject background. To detect sounds in long "
    "recordings, add `none` rows."
)
TOLERANCE_SECONDS = 1e-5


def is_background(class_names: Sequence[str]) -> bool:
    """Return whether a labelled clip with `class_names` contains no target sound."""
    return all(name.strip("_").casefold() in BACKGROUND_NAMES for name in class_names)


def lacks_background(clips: Sequence[Clip]) -> bool:
    """Return whether `clips` has timed labels, but no negative example: neither `none` nor a background class."""
    labelled_clips = [clip for clip in clips if clip.is_labelled]
    return any(clip.end for clip in labelled_clips) and not any(
        clip.events or is_background(clip.class_names) for clip in labelled_clips
    )


def is_short_segment(clip: Clip, window_seconds: float) -> bool:
    return clip.end is not None and not clip.events and clip.end - clip.start < window_seconds - TOLERANCE_SECONDS


@dataclass(frozen=True, slots=True)
class _Span:
    clip_index: int
    start: float
    end: float


class _Timeline:
    """The spans that clips occupy in one recording."""

    def __init__(self, spans: Sequence[_Span]) -> None:
        self.by_start = sorted(spans, key=attrgetter("start"))
        self.by_end = sorted(spans, key=attrgetter("end"))

    def find_gap(self, span: _Span, max_distance: float, is_barrier: Callable[[int], bool]) -> tuple[float, float]:
        """Return the end of the nearest barrier before `span`, and the start of the nearest after it, or infinities."""
        first = bisect_left(self.by_end, span.start - max_distance, key=attrgetter("end"))
        last = bisect_right(self.by_end, span.start + TOLERANCE_SECONDS, key=attrgetter("end"))
        ends = (other.end for other in reversed(self.by_end[first:last]) if is_barrier(other.clip_index))
        first = bisect_left(self.by_start, span.end - TOLERANCE_SECONDS, key=attrgetter("start"))
        last = bisect_right(self.by_start, span.end + max_distance, key=attrgetter("start"))
        starts = (other.start for other in self.by_start[first:last] if is_barrier(other.clip_index))
        return next(ends, -math.inf), next(starts, math.inf)


def _shift_into(start: float, length: float, lower: float, upper: float) -> float:
    """Return the nearest start at which `length` fits in `[lower, upper]`, or is centred on a shorter interval."""
    return min(max(start, lower), upper - length) if upper - lower >= length else (lower + upper - length) / 2


def _list_spans(clips: Sequence[Clip], folds: Folds | None) -> list[tuple[Hashable, _Span]]:
    """Return `(recording, span)` pairs. The first are those of `clips`, in order."""
    if not folds:
        return [(clip.path, _Span(index, clip.start, clip.end or math.inf)) for index, clip in enumerate(clips)]
    return [
        (recording, _Span(index, start / 1e6, end / 1e6))
        for index, recording, start, end in folds.relations.spans.T.tolist()
    ]


def widen_segments(clips: Sequence[Clip], window_seconds: float, folds: Folds | None = None) -> list[Clip]:
    """Return `clips`, with each short segment widened to `window_seconds` as far as its recording allows.

    The window is centred, then shifted away from segments of other classes. A background segment never includes those.
    With `folds`, two clips that can be on different sides of a split each get at most half of the gap between them.
    """
    spans = _list_spans(clips, folds)
    sides: Sequence[Hashable] = [None] * len(clips)
    if folds:
        sides = list(zip(folds.relations.components.tolist(), ((clip.fold, clip.split) for clip in clips), strict=True))

    spans_by_recording = group_by(spans, lambda pair: pair[0])

    @cache
    def get_timeline(recording: Hashable) -> tuple[_Timeline, bool]:
        """Also return whether a split can divide the recording. If not, it is held out with its unlabelled clips."""
        recording_spans = [span for _, span in spans_by_recording[recording]]
        labelled_sides = {sides[span.clip_index] for span in recording_spans if clips[span.clip_index].is_labelled}
        return _Timeline(recording_spans), len(labelled_sides) > 1

    @cache
    def get_duration(path: Path) -> float:
        return probe_clip(Clip(path, None), measure_bandwidth=False).seconds

    def widen_clip(index: int) -> Clip:
        clip = clips[index]
        recording, span = spans[index]
        timeline, is_divided = get_timeline(recording)
        leak_end, leak_start = timeline.find_gap(
            span, 2 * window_seconds, lambda other: is_divided and sides[other] != sides[index]
        )
        lower = max(0.0, (leak_end + span.start) / 2)
        upper = min(get_duration(clip.path), (leak_start + span.end) / 2)
        class_end, class_start = timeline.find_gap(
            span,
            window_seconds,
            lambda other: not is_background(names := clips[other].class_names) and names != clip.class_names,
        )
        if clip.is_labelled and is_background(clip.class_names):
            lower, upper = max(lower, class_end), min(upper, class_start)
        start = (span.start + span.end - window_seconds) / 2
        if clip.is_labelled:
            start = _shift_into(start, window_seconds, max(lower, class_end), min(upper, class_start))
        start = _shift_into(start, window_seconds, lower, upper)
        return replace(clip, start=max(start, lower), end=min(start + window_seconds, upper))

    return [widen_clip(index) if is_short_segment(clip, window_seconds) else clip for index, clip in enumerate(clips)]
