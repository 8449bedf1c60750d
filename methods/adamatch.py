"""D. Berthelot, R. Roelofs, K. Sohn, N. Carlini and A. Kurakin, "AdaMatch: a unified approach to semi-supervised
learning and domain adaptation", ICLR 2022.
"""

import torch
from torch import Tensor

from semibreve import (
    Batch,
    DistributionAlignment,
    Method,
    Share,
    Task,
    Weight,
    freeze_running_statistics,
    ramp_up,
    together,
)


class AdaMatch(Method):
    """FixMatch with a relative confidence threshold: a fraction of the mean confidence on labelled clips.

    Random logit interpolation: labelled clips get two forward passes, with and without unlabelled clips in the batch
    norm statistics. Distribution alignment targets the labelled set's class prior, which one batch is too small to
    estimate.
    """

    title = "AdaMatch"
    views = {"labelled": ["weak", "strong"], "unlabelled": ["weak", "strong"]}

    def __init__(self, task: Task, *, threshold: Share = 0.9, weight: Weight = 1.0, ramp: Share = 0.5) -> None:
        super().__init__(task)
        self.align = DistributionAlignment(task.class_shares)
        self.threshold = threshold
        self.weight = weight
        self.ramp = ramp

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        with freeze_running_statistics(self.network):
            logits_separate = self.network(torch.cat(batch.labelled))
        *logits_joint, logits_weak, logits_strong = together(self.network, *batch.labelled, *batch.unlabelled)
        logits_interpolated = logits_separate.lerp(torch.cat(logits_joint), torch.rand_like(logits_separate))
        logits_labelled_weak, _ = logits_interpolated.chunk(2)
        confidence, pseudo_labels = self.align(logits_weak.softmax(1)).max(1)
        mask = confidence >= self.threshold * logits_labelled_weak.detach().softmax(1).amax(1).mean()
        weight = self.weight * ramp_up(progress, self.ramp)
        return {
            "supervised": self.task.supervised_loss(logits_interpolated, torch.cat([batch.targets, batch.targets])),
            "pseudo_label": weight * self.task.pseudo_label_loss(logits_strong, pseudo_labels, mask),
        }
