"""Multi-label targets for clips and for their windows."""

import math
import os
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np

from semibreve.core.errors import raise_if_errors
from semibreve.core.grouping import group_by
from semibreve.data.corpus import Clip, Event
from semibreve.features.config import Frontend
from semibreve.features.store import ABSENT, EVENT, PRESENT, UNKNOWN, MultiLabelTargets

#: A window contains an event if they share this fraction of the shorter one. A smaller overlap is unknown.
MIN_OVERLAP_FRACTION = 0.5
#: An event may end this long after its recording: times are rounded, and lossy formats trim a little.
END_TOLERANCE_SECONDS = 0.1
TOLERANCE_SECONDS = 1e-6


def list_classes(clips: Iterable[Clip]) -> list[str]:
    """Return the class names of `clips`, in the order of a model's outputs."""
    return sorted({name for clip in clips for name in clip.class_names}, key=lambda name: (name.casefold(), name))


def check_event_times(clips: Sequence[Clip], durations: Sequence[float]) -> None:
    """Raise if an event is not within its clip. `durations` are those of the decoded clips, in seconds."""
    raise_if_errors(
        [
            f"{event.location or clip.location or 'an event'}: {clip.path}: {event.label!r} is from {event.start:g} "
            f"to {event.end:g} s, but the audio is from {clip.start:g} to {clip.start + duration:.2f} s"
            for clip, duration in zip(clips, durations, strict=True)
            for event in clip.events or ()
            if not clip.start <= event.start < event.end <= clip.start + duration + END_TOLERANCE_SECONDS
            or event.start >= clip.start + duration
        ],
        "These events are not within their recording:",
    )


def _mark_event(targets: np.ndarray, start: float, end: float, frontend: Frontend) -> None:
    """Update one class's `targets`, shape `(window_count,)`, for an event in seconds from the first window's start."""
    hop = frontend.window_hop_seconds
    first = max(0, math.floor((start - frontend.seconds) / hop))
    nearby_targets = targets[first : max(first, math.ceil(end / hop))]
    window_starts = hop * np.arange(first, first + len(nearby_targets))
    overlaps = np.minimum(window_starts + frontend.seconds, end) - np.maximum(window_starts, start)
    nearby_targets[(overlaps > TOLERANCE_SECONDS) & (nearby_targets == ABSENT)] = UNKNOWN
    min_overlap = MIN_OVERLAP_FRACTION * min(end - start, frontend.seconds)
    nearby_targets[overlaps >= max(min_overlap - TOLERANCE_SECONDS, min_overlap / 2)] = PRESENT


class _SegmentIndex:
    """The labelled segments of one file that are not events of a clip."""

    def __init__(self, segments: Sequence[Clip]) -> None:
        self.events = sorted(
            (Event(name, clip.start, clip.end) for clip in segments if clip.end for name in clip.class_names),
            key=lambda event: event.start,
        )
        self.latest_ends = list(accumulate((event.end for event in self.events), max))

    def find_overlapping(self, start: float, end: float) -> Iterator[Event]:
        last = bisect_left(self.events, end, key=lambda event: event.start)
        return (event for event in self.events[bisect_right(self.latest_ends, start) : last] if event.end > start)


def make_targets(
    clips: Sequence[Clip],
    classes: Sequence[str],
    durations: Sequence[float],
    window_counts: Sequence[int],
    frontend: Frontend,
    starts: Sequence[float] | None = None,
) -> MultiLabelTargets:
    """Return the targets of `clips`. A class that is not in `classes` is ignored.

    Args:
        clips: The clips as they are annotated, before `widen_segments`.
        classes: The class names, in the order of the targets' columns.
        durations: Each decoded clip's duration in seconds.
        window_counts: Each clip's number of windows.
        frontend: The windows' length and hop.
        starts: Each decoded clip's start in its file, in seconds, if segments were widened.
    """
    class_indices = {name: index for index, name in enumerate(classes)}
    offsets = [0, *accumulate(window_counts)]
    window_targets = np.full((offsets[-1], len(classes)), UNKNOWN, np.int8)
    clip_targets = np.full((len(clips), len(classes)), UNKNOWN, np.int8)
    segments = (clip for clip in clips if clip.end and clip.events is None)
    segments_by_file = group_by(segments, lambda clip: os.path.abspath(clip.path))
    segment_indices = {path: _SegmentIndex(file_segments) for path, file_segments in segments_by_file.items()}
    records = []
    for index, (clip, duration) in enumerate(zip(clips, durations, strict=True)):
        if not clip.is_labelled:
            continue
        origin = starts[index] if starts else clip.start
        targets = window_targets[offsets[index] : offsets[index + 1]]
        targets[:] = ABSENT
        own_classes = [class_indices[name] for name in clip.class_names if name in class_indices]
        events = list(clip.events or ())
        if clip.events is None:
            targets[:, own_classes] = PRESENT
            if clip.end:
                events += segment_indices[os.path.abspath(clip.path)].find_overlapping(origin, origin + duration)
        for event in filter(lambda event: event.label in class_indices, events):
            class_index = class_indices[event.label]
            start, end = event.start - origin, event.end - origin
            if clip.events:
                end = min(end, duration)
                records.append((index, class_index, start, end))
            _mark_event(targets[:, class_index], start, end, frontend)
        clip_targets[index] = np.where((targets == PRESENT).any(0), PRESENT, targets.min(0, initial=ABSENT))
        clip_targets[index, own_classes] = PRESENT
    return MultiLabelTargets(
        window_targets,
        clip_targets,
        events=np.array(records, EVENT),
        has_events=np.array([clip.events is not None for clip in clips]),
        durations=np.array(durations, np.float64),
    )
