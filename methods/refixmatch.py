"""K.-B. Nguyen and J.-S. Yang, "Boosting semi-supervised learning by bridging high and low-confidence predictions",
ICCV Workshops 2023.
"""

from typing import Any

import torch
from torch import Tensor

from semibreve import Batch, Positive, Task, kl_divergence, ramp_up, sharpen, together

from .fixmatch import FixMatch


class ReFixMatch(FixMatch):
    """FixMatch, plus a KL divergence from the sharpened prediction of each clip that is below the threshold."""

    title = "ReFixMatch"

    def __init__(self, task: Task, *, temperature: Positive = 0.5, **settings: Any) -> None:
        super().__init__(task, **settings)
        self.temperature = temperature

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        (labelled,) = batch.labelled
        weak, strong = batch.unlabelled
        with torch.no_grad():
            probabilities = self.align(self.network(weak).softmax(1))
            pseudo_labels, mask = self.guess(probabilities, batch)
        logits_labelled, logits_strong = together(self.network, labelled, strong)
        divergences = kl_divergence(sharpen(probabilities, self.temperature), logits_strong)
        weight = self.weight * ramp_up(progress, self.ramp)
        return {
            "supervised": self.task.supervised_loss(logits_labelled, batch.targets),
            "pseudo_label": weight * self.task.pseudo_label_loss(logits_strong, pseudo_labels, mask),
            "low_confidence": weight * (divergences * ~mask).mean(),
        }
