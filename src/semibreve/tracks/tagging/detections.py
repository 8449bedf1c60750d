"""From a clip's window probabilities to timed detections. Training, `predict` and `evaluate` share it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

#: A class index, the times in seconds from the start of the clip, and the highest probability of its windows.
DETECTION = np.dtype([("label", np.int64), ("start", np.float64), ("end", np.float64), ("confidence", np.float64)])


@dataclass(frozen=True)
class WindowScores:
    """A model's output for one clip. Window k starts at `k * hop_seconds`, and the last may end after `duration`."""

    #: Shape `(window_count, num_classes)`.
    probabilities: np.ndarray
    window_seconds: float
    hop_seconds: float
    duration: float

    def compute_boundaries(self) -> np.ndarray:
        """Divide the clip among its windows, each moment to the nearest centre: shape `(window_count + 1,)`."""
        margin = (self.window_seconds - self.hop_seconds) / 2
        boundaries = np.arange(len(self.probabilities) + 1) * self.hop_seconds + margin
        boundaries[0] = 0
        boundaries[-1] = self.duration
        return boundaries.clip(max=self.duration)


def decode_detections(scores: WindowScores, thresholds: ArrayLike) -> np.ndarray:
    """Return `DETECTION` records, sorted by start and class. `thresholds` is a scalar, or has shape `(num_classes,)`.

    A detection is a run of consecutive windows at or above the class's threshold. It covers their part of the clip
    (see `compute_boundaries`), but at least one window's length, since a window does not locate a sound within itself.
    """
    is_active = np.zeros((scores.probabilities.shape[1], len(scores.probabilities) + 2), np.int8)
    is_active[:, 1:-1] = (scores.probabilities.astype(np.float64) >= np.asarray(thresholds, np.float64)).T
    edges = np.diff(is_active)
    labels, first_windows = np.nonzero(edges == 1)
    _, stop_windows = np.nonzero(edges == -1)
    boundaries = scores.compute_boundaries()
    centres = ((first_windows + stop_windows - 1) * scores.hop_seconds + scores.window_seconds) / 2
    detections = np.empty(len(labels), DETECTION)
    detections["label"] = labels
    detections["start"] = np.minimum(boundaries[first_windows], centres - scores.window_seconds / 2).clip(min=0)
    ends = np.maximum(boundaries[stop_windows], centres + scores.window_seconds / 2)
    detections["end"] = ends.clip(max=scores.duration)
    detections["confidence"] = [
        scores.probabilities[first:stop, label].max()
        for label, first, stop in zip(labels, first_windows, stop_windows, strict=True)
    ]
    return detections[np.lexsort((labels, detections["start"]))]
