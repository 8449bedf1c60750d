"""Pseudo-label quality metrics. They need the pool's hidden labels, which a method is never given."""

import numpy as np
import torch
from torch import Tensor

from semibreve.features.store import PRESENT, UNKNOWN, UNLABELLED
from semibreve.tracks.tagging.task import Batch, Task

#: The label of a clip whose class is not one of the task's.
OUT_OF_DISTRIBUTION = -2


def remap_labels(labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Map the dataset's `labels` to indices into the sorted subset `classes`.

    `UNLABELLED` is unchanged, and any other label becomes `OUT_OF_DISTRIBUTION`.
    """
    sentinels = np.where(labels == UNLABELLED, UNLABELLED, OUT_OF_DISTRIBUTION)
    return np.where(np.isin(labels, classes), np.searchsorted(classes, labels), sentinels)


def _pop_pseudo_labels(task: Task, batch: Batch) -> tuple[Tensor, Tensor | None] | None:
    """Return and clear what the method passed to `task.note_guesses`, if it covers the unlabelled `batch`."""
    recorded = task.guesses
    task.guesses = None
    return recorded if recorded and len(recorded[0]) == len(batch.pool_index) else None


def _compute_ratios(**ratios: tuple[float, float]) -> dict[str, float]:
    return {
        name: min(numerator / denominator, 1) for name, (numerator, denominator) in ratios.items() if denominator > 0
    }


class PseudoLabelDiagnostics:
    def __init__(self, task: Task, hidden_labels: Tensor) -> None:
        """`hidden_labels` has shape `(task.pool_size,)`, and is `UNLABELLED` where a window has none."""
        self.task = task
        self.hidden_labels = hidden_labels
        #: Shape `(4, num_classes)`, by predicted class. The rows are the summed mask of the correct pseudo-labels,
        #: of those with a hidden label and of all; and the pseudo-label count.
        self.metric_state = torch.zeros(4, task.classes, device=hidden_labels.device)

    def update(self, batch: Batch) -> None:
        """Accumulate the pseudo-labels that the method passed to `task.note_guesses` for `batch`, and clear them."""
        if not (recorded := _pop_pseudo_labels(self.task, batch)):
            return
        pseudo_labels, weights = recorded
        if pseudo_labels.ndim > 1:
            pseudo_labels = pseudo_labels.argmax(1)
        true_labels = self.hidden_labels[batch.pool_index]
        ones = torch.ones_like(pseudo_labels, dtype=torch.float32)
        mask = ones if weights is None else (ones * weights).clamp(0, 1)
        increments = [mask * (pseudo_labels == true_labels), mask * (true_labels != UNLABELLED), mask, ones]
        self.metric_state.index_add_(1, pseudo_labels, torch.stack(increments))

    def compute(self) -> dict[str, float]:
        """Return the metrics since the last call, and reset the state. `share_used` is the utilisation ratio."""
        correct_weight, verifiable_weight, total_weight, total_count = self.metric_state.sum(1).tolist()
        max_class_count = self.metric_state[3].max().item()
        self.metric_state.zero_()
        return _compute_ratios(
            pseudo_label_accuracy=(correct_weight, verifiable_weight),
            share_used=(total_weight, total_count),
            largest_class=(max_class_count, total_count),
        )


class MultiLabelDiagnostics:
    """Precision and recall of the positive pseudo-labels. Their accuracy would mostly count absent classes."""

    def __init__(self, task: Task, hidden_targets: Tensor) -> None:
        """`hidden_targets` has shape `(task.pool_size, num_classes)`, and is `UNKNOWN` where a window has none."""
        self.task = task
        self.hidden_targets = hidden_targets
        #: The sums that `compute` unpacks.
        self.metric_state = torch.zeros(5, device=hidden_targets.device)

    def update(self, batch: Batch) -> None:
        if not (recorded := _pop_pseudo_labels(self.task, batch)):
            return
        pseudo_labels, weights = recorded
        targets = self.hidden_targets[batch.pool_index]
        ones = torch.ones_like(targets, dtype=torch.float32)
        mask = ones if weights is None else (ones * weights.reshape(len(ones), -1)).clamp(0, 1)
        positives = mask * (pseudo_labels.reshape(len(ones), -1) >= 0.5)
        is_present = targets == PRESENT
        increments = [positives * is_present, positives * (targets != UNKNOWN), ones * is_present, mask, ones]
        self.metric_state += torch.stack(increments).sum((1, 2))

    def compute(self) -> dict[str, float]:
        """Return the metrics since the last call, and reset the state."""
        correct_weight, verifiable_weight, present_count, total_weight, total_count = self.metric_state.tolist()
        self.metric_state.zero_()
        return _compute_ratios(
            pseudo_label_precision=(correct_weight, verifiable_weight),
            pseudo_label_recall=(correct_weight, present_count),
            share_used=(total_weight, total_count),
        )
