"""H. Han, J. Yuan, C. Wei and Z. Yu, "RegMixMatch: optimizing mixup utilization in semi-supervised learning",
AAAI 2025.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from semibreve import Batch, Positive, Share, Task, Weight, freeze_running_statistics, mixup

from .freematch import FreeMatch


class RegMixMatch(FreeMatch):
    """FreeMatch, plus cross-entropy on mixtures of labelled clips and very confident strong views.

    There is no class-aware mixup of the other clips, as in the authors' code for USB. Mixup in decibels replaces
    ResizeMix, which would rescale frequency. `mix_threshold` is below their 0.999, because of label smoothing.
    """

    title = "RegMixMatch"

    def __init__(
        self,
        task: Task,
        *,
        mix_threshold: Share = 0.9,
        alpha: Positive = 1.0,
        mix_weight: Weight = 1.0,
        **settings: Any,
    ) -> None:
        super().__init__(task, **settings)
        self.mix_threshold = mix_threshold
        self.alpha = alpha
        self.mix_weight = mix_weight

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        (labelled,) = batch.labelled
        weak, strong = batch.unlabelled
        # `FreeMatch.loss` makes this pass too, and updates the running statistics.
        with torch.no_grad(), freeze_running_statistics(self.network):
            confidence, pseudo_labels = self.network(weak).softmax(1).max(1)
        mask = torch.cat([torch.ones_like(batch.labels, dtype=torch.bool), confidence >= self.mix_threshold])
        targets = torch.cat([self.task.one_hot(batch.targets), self.task.one_hot(pseudo_labels)])
        mixed_inputs, mixed_targets = mixup(torch.cat([labelled, strong]), targets, self.alpha, mask)
        mixed_losses = functional.cross_entropy(self.network(mixed_inputs), mixed_targets, reduction="none")
        mixed_loss = (mixed_losses * mask).sum() / len(strong)
        return super().loss(batch, progress) | {"mixed": self.mix_weight * mixed_loss}
