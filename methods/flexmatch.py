"""B. Zhang et al., "FlexMatch: boosting semi-supervised learning with curriculum pseudo labeling", NeurIPS 2021."""

import torch
from torch import Tensor

from semibreve import Bank, Batch, Share, Task, Weight

from .fixmatch import FixMatch


class FlexMatch(FixMatch):
    """FixMatch with curriculum pseudo-labelling: a class with few confident pseudo-labels has a lower threshold."""

    title = "FlexMatch"

    def __init__(self, task: Task, *, threshold: Share = 0.8, weight: Weight = 1.0, ramp: Share = 0.2) -> None:
        super().__init__(task, threshold=threshold, weight=weight, ramp=ramp, align=False)
        # Each pool clip's last confident pseudo-label. The value `task.classes` means that it has had none.
        self.learned = Bank(task.pool_size, torch.tensor(task.classes))

    def guess(self, probabilities: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        confidence, pseudo_labels = probabilities.max(1)
        selected_labels = self.learned.rows
        class_counts = selected_labels.new_zeros(self.task.classes + 1)
        class_counts.index_add_(0, selected_labels, torch.ones_like(selected_labels))
        learning_effect = class_counts[:-1] / class_counts.max()
        thresholds = self.threshold * learning_effect / (2 - learning_effect)
        updated_labels = torch.where(confidence >= self.threshold, pseudo_labels, selected_labels[batch.pool_index])
        self.learned.write(batch.pool_index, updated_labels)
        return pseudo_labels, confidence >= thresholds[pseudo_labels]
