"""Precision, recall and F1, for every track that reports them."""

import numpy as np
from numpy.typing import ArrayLike


def compute_precision_recall_f1(
    true_positives: ArrayLike, predicted_counts: ArrayLike, actual_counts: ArrayLike
) -> dict[str, np.ndarray]:
    """Return `f1`, `precision` and `recall`, elementwise over the counts. An undefined ratio is 0."""
    hits = np.asarray(true_positives)
    return {
        "f1": 2 * hits / np.maximum(np.add(predicted_counts, actual_counts), 1),
        "precision": hits / np.maximum(predicted_counts, 1),
        "recall": hits / np.maximum(actual_counts, 1),
    }
