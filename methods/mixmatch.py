"""D. Berthelot, N. Carlini, I. Goodfellow, N. Papernot, A. Oliver and C. Raffel, "MixMatch: a holistic approach to
semi-supervised learning", NeurIPS 2019.
"""

import torch
from torch import Tensor
from torch.nn import functional

from semibreve import (
    Batch,
    Method,
    Positive,
    Share,
    Task,
    Weight,
    freeze_running_statistics,
    mixup,
    ramp_up,
    sharpen,
    together,
)


class MixMatch(Method):
    """The sharpened mean prediction of two weak views is the pseudo-label of both. Mixup is then applied to all clips.

    Clips are mixed in decibels. `weight` has the other methods' sigmoid ramp-up, not the paper's linear one.
    """

    title = "MixMatch"
    views = {"labelled": ["strong"], "unlabelled": ["weak", "weak"]}

    def __init__(
        self,
        task: Task,
        *,
        temperature: Positive = 0.5,
        alpha: Positive = 0.75,
        weight: Weight = 10.0,
        ramp: Share = 0.5,
    ) -> None:
        super().__init__(task)
        self.temperature = temperature
        self.alpha = alpha
        self.weight = weight
        self.ramp = ramp

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        with torch.no_grad(), freeze_running_statistics(self.network):
            probabilities = torch.stack(together(self.network, *batch.unlabelled)).softmax(2)
            pseudo_labels = sharpen(probabilities.mean(0), self.temperature)
        self.task.note_guesses(pseudo_labels)
        mixed_inputs, mixed_targets = mixup(
            torch.cat([*batch.labelled, *batch.unlabelled]),
            torch.cat([self.task.one_hot(batch.targets), pseudo_labels, pseudo_labels]),
            self.alpha,
        )
        logits_mixed = self.network(mixed_inputs)
        labelled_count = len(batch.labels)
        consistency_loss = functional.mse_loss(logits_mixed[labelled_count:].softmax(1), mixed_targets[labelled_count:])
        return {
            "supervised": self.task.supervised_loss(logits_mixed[:labelled_count], mixed_targets[:labelled_count]),
            "consistency": self.weight * ramp_up(progress, self.ramp) * consistency_loss,
        }
