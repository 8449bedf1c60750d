"""H. Schmutz, O. Humbert and P.-A. Mattei, "Don't fear the unlabelled: safe semi-supervised learning via debiasing",
ICLR 2023.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from semibreve import Batch, Task, Weight, ramp_up, together

from .fixmatch import FixMatch


class DeFixMatch(FixMatch):
    """FixMatch, minus the same pseudo-label loss on the labelled clips, which removes that loss's bias.

    The estimate is unbiased only if the labelled clips are a random sample of the pool. The supervised loss is the mean
    over both views, so a `weight` above 0.5 rewards errors on the labelled strong views.
    """

    title = "DeFixMatch"
    views = {"labelled": ["weak", "strong"], "unlabelled": ["weak", "strong"]}

    def __init__(self, task: Task, *, weight: Weight = 0.5, **settings: Any) -> None:
        super().__init__(task, weight=weight, **settings)

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        logits_labelled_weak, logits_labelled_strong, logits_weak, logits_strong = together(
            self.network, *batch.labelled, *batch.unlabelled
        )
        with torch.no_grad():
            probabilities = self.align(torch.cat([logits_labelled_weak, logits_weak]).softmax(1))
            labelled_pseudo_labels, labelled_mask = self.guess(probabilities[: len(batch.labels)], batch)
            pseudo_labels, mask = self.guess(probabilities[len(batch.labels) :], batch)
        labelled_losses = functional.cross_entropy(logits_labelled_strong, labelled_pseudo_labels, reduction="none")
        logits_labelled = torch.cat([logits_labelled_weak, logits_labelled_strong])
        weight = self.weight * ramp_up(progress, self.ramp)
        return {
            "supervised": self.task.supervised_loss(logits_labelled, torch.cat([batch.targets, batch.targets])),
            "pseudo_label": weight * self.task.pseudo_label_loss(logits_strong, pseudo_labels, mask),
            "debiasing": -weight * (labelled_losses * labelled_mask).mean(),
        }
