"""Choosing a multi-label model's thresholds, on labelled training clips that are held out for it."""

from collections.abc import Sequence

import numpy as np

from semibreve.core.grouping import group_by
from semibreve.data.splits.split import shuffle_by_content
from semibreve.features.store import PRESENT, FeatureStore
from semibreve.tracks.classification import compute_precision_recall_f1
from semibreve.tracks.tagging.multi_label_scoring import ScoredClip, compute_segment_scores, count_events

DEFAULT_THRESHOLD = 0.5
CANDIDATE_THRESHOLDS = np.arange(2, 20) / 20
#: The largest fraction of the labelled clips' duration that is held out.
HELD_OUT_FRACTION = 0.2
# A class with fewer held-out events or clips takes the threshold that all classes share.
MIN_CLASS_COUNT = 20
TOLERANCE = 1e-9


def select_held_out_clips(store: FeatureStore, labelled: np.ndarray, salt: str) -> np.ndarray:
    """Return a sorted subset of `labelled`, in whole groups and recordings. It is empty if none can be spared.

    Each class keeps more than half of its clips for training, and so do the clips without a class. The selection
    depends only on `salt` and the labelled clips.
    """
    assert store.targets
    is_present = store.targets.clip_targets == PRESENT
    strata = np.column_stack([is_present, ~is_present.any(1)])
    spare_counts = (strata[labelled].sum(0) - 1).clip(min=0) // 2
    spare_seconds = HELD_OUT_FRACTION * store.targets.durations[labelled].sum() * (1 + TOLERANCE)
    component_codes = store.folds.relations.components.tolist()
    selected: list[int] = []
    for component in group_by(
        shuffle_by_content(store.clip_ids, labelled, salt).tolist(), component_codes.__getitem__
    ).values():
        counts = strata[component].sum(0)
        seconds = store.targets.durations[component].sum()
        if seconds <= spare_seconds and (counts <= spare_counts).all():
            selected += component
            spare_counts -= counts
            spare_seconds -= seconds
    # Without a positive example, every threshold has an F1 of 0.
    return np.sort(np.array(selected if is_present[selected].any() else [], np.int64))


def _count_decisions(clips: Sequence[ScoredClip]) -> np.ndarray:
    """Count true, predicted and actual positives at each candidate: shape `(3, candidates, num_classes)`.

    They are events in clips with timed labels, and whole clips otherwise.
    """
    counts = np.zeros((3, len(CANDIDATE_THRESHOLDS), len(clips[0].is_present)))
    if timed_clips := [clip for clip in clips if clip.events is not None]:
        counts += np.stack([count_events(timed_clips, threshold)[:3] for threshold in CANDIDATE_THRESHOLDS], 1)
    for targets, probabilities in (compute_segment_scores(clip) for clip in clips if clip.events is None):
        predictions = probabilities >= CANDIDATE_THRESHOLDS[:, np.newaxis]
        counts += np.broadcast_arrays(predictions & targets, predictions, targets)
    return counts


def _select_threshold(counts: np.ndarray, prior: float) -> float:
    """Return the candidate nearest to `prior` whose F1 is within one standard error of the best.

    `counts` has shape `(3, candidates)`. The F1 of a few events is noisy, and its maximum alone would overfit.
    """
    f1 = compute_precision_recall_f1(*counts)["f1"]
    actual_count = counts[2, 0]
    # The Agresti-Coull estimate, which is not 0 for a perfect score.
    proportion = (f1.max() * actual_count + 2) / (actual_count + 4)
    standard_error = np.sqrt(proportion * (1 - proportion) / (actual_count + 4))
    candidates = CANDIDATE_THRESHOLDS[f1 >= f1.max() - standard_error]
    # A tie goes to the higher threshold.
    return float(candidates[np.abs(candidates - prior - TOLERANCE).argmin()])


def select_thresholds(clips: Sequence[ScoredClip]) -> np.ndarray:
    """Return each class's threshold, shape `(num_classes,)`, for a high F1 on the held-out `clips`."""
    counts = _count_decisions(clips)
    shared_threshold = _select_threshold(counts.sum(2), DEFAULT_THRESHOLD)
    return np.array(
        [
            _select_threshold(class_counts, shared_threshold)
            if class_counts[2, 0] >= MIN_CLASS_COUNT
            else shared_threshold
            for class_counts in np.moveaxis(counts, 2, 0)
        ]
    )
