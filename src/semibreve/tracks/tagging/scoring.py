"""Tagging metrics, computed over clips."""

import numpy as np

from semibreve.tracks.classification import compute_precision_recall_f1
from semibreve.tracks.evaluation import ClassScores, Evaluation


def compute_confusion_matrix(labels: np.ndarray, predictions: np.ndarray, class_count: int) -> np.ndarray:
    """Counts of shape `(class_count, class_count)`. Rows are true classes, and columns are predicted classes."""
    return np.bincount(labels * class_count + predictions, minlength=class_count**2).reshape(class_count, class_count)


def score_predictions(labels: np.ndarray, predictions: np.ndarray, class_names: list[str]) -> Evaluation:
    """Accuracy, macro F1 and per-class scores. `labels` and `predictions` index `class_names`, shape `(clips,)`.

    Macro F1 averages over the classes that occur in `labels` or `predictions`.
    """
    confusion = compute_confusion_matrix(labels, predictions, len(class_names))
    true_positives = confusion.diagonal()
    actual_counts = confusion.sum(1)
    predicted_counts = confusion.sum(0)
    scores = compute_precision_recall_f1(true_positives, predicted_counts, actual_counts)
    has_collapsed = np.count_nonzero(predicted_counts) == 1 < np.count_nonzero(actual_counts)
    return Evaluation(
        status="collapsed" if has_collapsed else "finished",
        metrics={
            "accuracy": float(true_positives.sum() / actual_counts.sum()),
            "macro_f1": float(scores["f1"][actual_counts + predicted_counts > 0].mean()),
        },
        per_class={
            name: ClassScores(clips=int(actual_counts[index]), **{key: float(scores[key][index]) for key in scores})
            for index, name in enumerate(class_names)
        },
        confusion=confusion.tolist(),
        correct=np.packbits(labels == predictions).tobytes().hex(),
    )
