"""The spans of a recording that count as fully annotated, which a manifest lists as `none` rows."""

from collections.abc import Sequence
from itertools import accumulate

from semibreve.data.splits.folds import DEFAULT_FOLD_COUNT

#: A start and an end in seconds.
type Interval = tuple[float, float]

MIN_SPAN_SECONDS = 0.5


def find_gaps(intervals: Sequence[Interval], duration: float) -> list[Interval]:
    """Return the parts of a recording of `duration` seconds outside `intervals`, of at least `MIN_SPAN_SECONDS`."""
    intervals = sorted(intervals)
    starts = accumulate((end for _, end in intervals), max, initial=0.0)
    ends = [*(start for start, _ in intervals), duration]
    return [(start, end) for start, end in zip(starts, ends, strict=True) if end - start >= MIN_SPAN_SECONDS]


def find_cut_points(events: Sequence[Interval], duration: float) -> list[float]:
    """Return times between `events` that cut a recording into up to `DEFAULT_FOLD_COUNT` spans with equally many."""
    midpoints = [round((start + end) / 2, 3) for start, end in find_gaps(events, duration) if start and end < duration]
    event_count = len(midpoints) + 1
    span_count = min(DEFAULT_FOLD_COUNT, event_count)
    return [midpoints[index * event_count // span_count - 1] for index in range(1, span_count)]
