"""The metrics of a multi-label model. Training and `evaluate` share them.

scikit-learn and SciPy are imported on use, so that single-label training runs without them.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from semibreve.features.store import PRESENT, MultiLabelTargets
from semibreve.tracks.classification import compute_precision_recall_f1
from semibreve.tracks.evaluation import ClassScores, Evaluation
from semibreve.tracks.tagging.detections import WindowScores, decode_detections

#: A clip with timed labels is scored in segments of this length, whatever the model's window.
SEGMENT_SECONDS = 1.0
#: A detection matches an event from this intersection over union.
MIN_IOU = 0.3
#: For the intersection over union, a shorter event or detection is widened to this length about its centre.
MIN_MATCH_SECONDS = 1.0
#: An unmatched detection is one false alarm for each started period of this length.
FALSE_ALARM_SECONDS = 10.0
# Times that differ by less are equal.
TOLERANCE_SECONDS = 1e-6


@dataclass(frozen=True)
class ScoredClip:
    """A labelled clip's annotations, and a model's output for it."""

    scores: WindowScores
    #: Whether each class is in the clip, shape `(num_classes,)`.
    is_present: np.ndarray
    #: Records with `label`, `start` and `end`: every event of the clip. None if its labels have no times.
    events: np.ndarray | None


def make_scored_clip(targets: MultiLabelTargets, clip_index: int, scores: WindowScores) -> ScoredClip:
    """Pair `scores` with the annotations of the labelled clip `clip_index`."""
    events = None
    if targets.has_events[clip_index]:
        first, stop = np.searchsorted(targets.events["clip"], [clip_index, clip_index + 1])
        events = targets.events[first:stop]
    return ScoredClip(scores, targets.clip_targets[clip_index] == PRESENT, events)


def _find_segments(start: float, end: float) -> slice:
    """The segments that the interval overlaps. An interval without length is in one."""
    first = int((start + TOLERANCE_SECONDS) // SEGMENT_SECONDS)
    return slice(first, max(first, int((end - TOLERANCE_SECONDS) // SEGMENT_SECONDS)) + 1)


def compute_segment_scores(clip: ScoredClip) -> tuple[np.ndarray, np.ndarray]:
    """Return boolean targets and probabilities, both of shape `(segments, num_classes)`.

    A clip without timed labels is one segment. A segment has the highest probability of the windows whose part of the
    clip overlaps it, and the classes of the events that overlap it.
    """
    scores = clip.scores
    if clip.events is None:
        return clip.is_present[np.newaxis], scores.probabilities.max(0, keepdims=True).astype(np.float64)
    shape = _find_segments(0, scores.duration).stop, len(clip.is_present)
    targets = np.zeros(shape, bool)
    for label, start, end in clip.events[["label", "start", "end"]].tolist():
        targets[_find_segments(start, end), label] = True
    probabilities = np.zeros(shape)
    boundaries = scores.compute_boundaries().tolist()
    for start, end, row in zip(boundaries, boundaries[1:], scores.probabilities, strict=False):
        segments = _find_segments(start, end)
        probabilities[segments] = np.maximum(probabilities[segments], row)
    return targets, probabilities


def _compute_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """From intervals of shapes `(2, m)` and `(2, n)` to shape `(m, n)`. A gap is negative."""
    return np.asarray(np.minimum.outer(first[1], second[1]) - np.maximum.outer(first[0], second[0]))


def _widen_intervals(intervals: np.ndarray) -> np.ndarray:
    margins = (MIN_MATCH_SECONDS - (intervals[1] - intervals[0])).clip(min=0) / 2
    return np.stack([intervals[0] - margins, intervals[1] + margins])


def match_detections(detections: np.ndarray, events: np.ndarray) -> np.ndarray:
    """Return whether each of one clip's `detections` is in a maximum one-to-one matching with its `events`.

    A pair can match if it has one class, overlaps, and reaches `MIN_IOU`.
    """
    from scipy.optimize import linear_sum_assignment

    is_matched = np.zeros(len(detections), bool)
    for label in np.intersect1d(detections["label"], events["label"]):
        indices = np.flatnonzero(detections["label"] == label)
        detected, actual = (
            np.stack([records["start"], records["end"]])
            for records in (detections[indices], events[events["label"] == label])
        )
        has_overlap = _compute_overlaps(detected, actual) >= 0
        detected, actual = _widen_intervals(detected), _widen_intervals(actual)
        intersections = _compute_overlaps(detected, actual)
        unions = np.add.outer(detected[1] - detected[0], actual[1] - actual[0]) - intersections
        can_match = has_overlap & (intersections + TOLERANCE_SECONDS >= MIN_IOU * unions)
        rows, columns = linear_sum_assignment(can_match, maximize=True)
        is_matched[indices[rows[can_match[rows, columns]]]] = True
    return is_matched


def count_events(clips: Sequence[ScoredClip], thresholds: ArrayLike) -> np.ndarray:
    """Count matches, detections, events and false alarms in `clips` with timed labels: shape `(4, num_classes)`."""
    class_count = len(clips[0].is_present)
    counts = np.zeros((4, class_count))
    for clip in clips:
        if clip.events is None:
            continue
        detections = decode_detections(clip.scores, thresholds)
        is_matched = match_detections(detections, clip.events)
        periods = np.ceil((detections["end"] - detections["start"] - TOLERANCE_SECONDS) / FALSE_ALARM_SECONDS)
        counts += [
            np.bincount(detections["label"], is_matched, class_count),
            np.bincount(detections["label"], None, class_count),
            np.bincount(clip.events["label"], None, class_count),
            np.bincount(detections["label"], periods.clip(min=1) * ~is_matched, class_count),
        ]
    return counts


def _score_events(clips: Sequence[ScoredClip], thresholds: ArrayLike) -> dict[str, float]:
    hours = sum(clip.scores.duration for clip in clips if clip.events is not None) / 3600
    if not hours:
        return {}
    match_counts, detection_counts, event_counts, false_alarm_counts = count_events(clips, thresholds)
    metrics = {}
    if event_counts.any():
        f1 = compute_precision_recall_f1(match_counts, detection_counts, event_counts)["f1"]
        metrics["event_f1"] = float(f1[event_counts + detection_counts > 0].mean())
    return metrics | {"false_alarms_per_hour": float(false_alarm_counts.sum() / hours)}


def score_clips(clips: Sequence[ScoredClip], thresholds: ArrayLike, class_names: Sequence[str]) -> Evaluation:
    """Return `map`, `macro_f1` and per-class scores; for timed labels also `event_f1` and `false_alarms_per_hour`.

    `map` averages over the classes that occur in `clips`, and each F1 over those that occur or are predicted. If no
    class occurs, all three are omitted. `thresholds` is a scalar, or has shape `(num_classes,)`.
    """
    from sklearn.metrics import average_precision_score, precision_recall_fscore_support

    targets, probabilities = map(np.concatenate, zip(*map(compute_segment_scores, clips), strict=True))
    predictions = probabilities >= np.asarray(thresholds, np.float64)
    per_class = {}
    for name, actual, predicted in zip(class_names, targets.T, predictions.T, strict=True):
        *ratios, _ = precision_recall_fscore_support(actual, predicted, average="binary", zero_division=0)
        precision, recall, f1 = map(float, ratios)
        per_class[name] = ClassScores(precision, recall, f1, int(actual.sum()))
    metrics = {}
    if len(occurring := np.flatnonzero(targets.any(0))):
        precisions = [average_precision_score(targets[:, label], probabilities[:, label]) for label in occurring]
        f1_scores = np.array([scores.f1 for scores in per_class.values()])
        metrics["map"] = min(float(np.mean(precisions)), 1.0)
        metrics["macro_f1"] = float(f1_scores[(targets | predictions).any(0)].mean())
    has_collapsed = (predictions == predictions[0]).all() and not (targets == targets[0]).all()
    return Evaluation(
        status="collapsed" if has_collapsed else "finished",
        metrics=metrics | _score_events(clips, thresholds),
        per_class=per_class,
    )
