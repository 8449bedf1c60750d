"""Metrics shared by the speech tracks: edit distance, binary classification scores and jackknife uncertainty."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from semibreve.core.fs import hash_json
from semibreve.data.splits.split import Split
from semibreve.features.speech_store import SpeechStore, Utterance
from semibreve.tracks.classification import compute_precision_recall_f1
from semibreve.tracks.evaluation import Evaluation

MAX_JACKKNIFE_GROUPS = 25
MIN_SPEAKERS = 10

type Scores = dict[str, float]


def compute_edit_distance(reference: Sequence[Hashable], hypothesis: Sequence[Hashable]) -> int:
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.distance(reference, hypothesis)


def compute_binary_metrics(predictions: np.ndarray, targets: np.ndarray) -> Scores:
    """Return the precision, recall and F1 of boolean `predictions` against boolean `targets`."""
    scores = compute_precision_recall_f1((predictions & targets).sum(), predictions.sum(), targets.sum())
    return {name: float(value) for name, value in scores.items()}


def compute_roc_auc(scores: np.ndarray, targets: np.ndarray) -> float:
    """Return the ROC AUC of `scores` for boolean `targets`, or NaN if only one class is present."""
    negative_scores = np.sort(scores[~targets])
    ranks = sum(np.searchsorted(negative_scores, scores[targets], side) for side in ("left", "right"))
    return float(np.mean(ranks) / 2 / len(negative_scores)) if targets.any() and len(negative_scores) else math.nan


def drop_non_finite(scores: Scores) -> Scores:
    return {name: float(value) for name, value in scores.items() if math.isfinite(value)}


def evaluate_with_jackknife(
    compute_metrics: Callable[[np.ndarray], Scores], utterances: Sequence[Utterance]
) -> Evaluation:
    """Return an `Evaluation` with `metrics`, and with each metric's jackknife pseudo-values as `parts`.

    `compute_metrics` takes a boolean mask over `utterances`. One speaker's utterances are correlated, so they are left
    out together, unless there are fewer than `MIN_SPEAKERS` speakers.
    """
    units: Sequence[Any] = [utterance.speaker for utterance in utterances]
    if len(set(units)) < MIN_SPEAKERS:
        units = [utterance.clip_id for utterance in utterances]
    groups = np.unique(units, return_inverse=True)[1] % MAX_JACKKNIFE_GROUPS
    metrics = drop_non_finite(compute_metrics(groups >= 0))
    group_count = int(groups.max()) + 1
    leave_one_out = (
        [drop_non_finite(compute_metrics(groups != group)) for group in range(group_count)] if group_count > 1 else []
    )
    pseudo_values = {
        name: [
            float(f"{group_count * estimate - (group_count - 1) * replicate[name]:.5g}") for replicate in leave_one_out
        ]
        for name, estimate in metrics.items()
        if leave_one_out and all(name in replicate for replicate in leave_one_out)
    }
    return Evaluation(status="finished", metrics=metrics, parts=pseudo_values)


def complete_evaluation(test: Evaluation, validation_scores: Scores, store: SpeechStore, split: Split) -> Evaluation:
    """Return `test` with the validation scores as diagnostics, and with a description of the split."""
    return replace(
        test,
        diagnostics={f"validation_{name}": value for name, value in drop_non_finite(validation_scores).items()},
        clips={partition: len(getattr(split, partition)) for partition in ("labelled", "validation", "test")},
        labelled_key=hash_json(store.clip_ids[split.labelled].tolist()),
        notes=store.notes,
    )
