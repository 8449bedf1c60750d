"""D. Berthelot, N. Carlini, E. D. Cubuk, A. Kurakin, K. Sohn, H. Zhang and C. Raffel, "ReMixMatch: semi-supervised
learning with distribution alignment and augmentation anchoring", ICLR 2020.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from semibreve import (
    Batch,
    DistributionAlignment,
    Method,
    Positive,
    Share,
    Task,
    Weight,
    freeze_running_statistics,
    mixup,
    ramp_up,
    sharpen,
)


class ReMixMatch(Method):
    """MixMatch with distribution alignment and augmentation anchoring: the weak view gives every view's pseudo-label.

    There is one strong view where the paper has eight, and it comes from the recipe, not from CTAugment. Only the mixed
    clips update the batch norm running statistics. The pretext task is off by default, as in USB's audio settings.
    With `reversal_weight`, it is to predict whether time, frequency, both or neither were reversed.
    """

    title = "ReMixMatch"
    views = {"labelled": ["strong"], "unlabelled": ["weak", "strong"]}

    def __init__(
        self,
        task: Task,
        *,
        temperature: Positive = 0.5,
        alpha: Positive = 0.75,
        weight: Weight = 1.5,
        unmixed_weight: Weight = 0.5,
        reversal_weight: Weight = 0.0,
        ramp: Share = 0.2,
    ) -> None:
        super().__init__(task)
        self.align = DistributionAlignment(task.class_shares)
        self.reversal_head = nn.Linear(self.network.width, 4) if reversal_weight else None
        self.temperature = temperature
        self.alpha = alpha
        self.weight = weight
        self.unmixed_weight = unmixed_weight
        self.reversal_weight = reversal_weight
        self.ramp = ramp

    def compute_reversal_loss(self, head: nn.Module, inputs: Tensor) -> Tensor:
        """The cross-entropy of the pretext task's `head` on `inputs`, shape `(batch, time, n_mels)`."""
        # Bit 0 of the label reverses time, and bit 1 reverses frequency.
        labels = torch.arange(len(inputs), device=inputs.device) % 4
        inputs = torch.where(labels.view(-1, 1, 1) % 2 == 1, inputs.flip(1), inputs)
        inputs = torch.where(labels.view(-1, 1, 1) >= 2, inputs.flip(2), inputs)
        return functional.cross_entropy(head(self.network.embed(inputs)), labels)

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        (labelled,) = batch.labelled
        weak, strong = batch.unlabelled
        labelled_count = len(labelled)
        with torch.no_grad(), freeze_running_statistics(self.network):
            pseudo_labels = sharpen(self.align(self.network(weak).softmax(1)), self.temperature)
        self.task.note_guesses(pseudo_labels)
        targets = torch.cat([self.task.one_hot(batch.targets), pseudo_labels, pseudo_labels])
        mixed_inputs, mixed_targets = mixup(torch.cat([labelled, strong, weak]), targets, self.alpha)
        logits_mixed = self.network(mixed_inputs)
        mixed_loss = functional.cross_entropy(logits_mixed[labelled_count:], mixed_targets[labelled_count:])
        ramp_factor = ramp_up(progress, self.ramp)
        losses = {
            "supervised": self.task.supervised_loss(logits_mixed[:labelled_count], mixed_targets[:labelled_count]),
            "mixed": self.weight * ramp_factor * mixed_loss,
        }
        with freeze_running_statistics(self.network):
            unmixed_loss = functional.cross_entropy(self.network(strong), pseudo_labels)
            losses["unmixed"] = self.unmixed_weight * ramp_factor * unmixed_loss
            if self.reversal_head:
                losses["reversal"] = self.reversal_weight * self.compute_reversal_loss(self.reversal_head, strong)
        return losses
