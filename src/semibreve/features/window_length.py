"""The default window length of a dataset, from the durations of its labelled sounds."""

import statistics
from collections.abc import Callable, Iterable, Sequence

from semibreve.core.grouping import group_by
from semibreve.data.corpus import Clip
from semibreve.data.segments import is_background
from semibreve.features.config import find_typical_duration

MIN_EVENT_WINDOW_SECONDS, MAX_EVENT_WINDOW_SECONDS = 0.5, 4.0


def _find_median_over_classes(
    sounds: Iterable[tuple[str, float]], statistic: Callable[[Sequence[float]], float]
) -> float:
    """Apply `statistic` to each class's durations, given `(class name, duration)` pairs, and return the median."""
    sounds_by_class = group_by(sounds, lambda sound: sound[0])
    names = [name for name in sounds_by_class if not is_background([name])] or list(sounds_by_class)
    return statistics.median_low(statistic([duration for _, duration in sounds_by_class[name]]) for name in names)


def find_sound_duration(clips: Sequence[Clip], probes: Sequence[tuple[Clip, float]]) -> tuple[float, bool]:
    """Return the duration in seconds that a window should cover, and whether it is that of timed labels.

    Args:
        clips: All clips of the dataset.
        probes: A sample of its labelled clips, with their durations in seconds.
    """
    if events := [(event.label, event.end - event.start) for clip in clips for event in clip.events or ()]:
        duration = _find_median_over_classes(events, statistics.median_low)
        return min(max(duration, MIN_EVENT_WINDOW_SECONDS), MAX_EVENT_WINDOW_SECONDS), True
    foreground = [(clip, seconds) for clip, seconds in probes if not is_background(clip.class_names)] or probes
    segments = [(name, seconds) for clip, seconds in foreground if clip.end for name in clip.class_names]
    if 2 * len(segments) > len(foreground):
        # A class of long segments, such as a background under any name, is cut into several windows.
        return _find_median_over_classes(segments, find_typical_duration), True
    return find_typical_duration([seconds for _, seconds in foreground]), False
