"""K. Sohn et al., "FixMatch: simplifying semi-supervised learning with consistency and confidence", NeurIPS 2020."""

import torch
from torch import Tensor

from semibreve import Batch, DistributionAlignment, Method, Share, Task, Weight, ramp_up, together


class FixMatch(Method):
    """Confident predictions on a weak view become pseudo-labels for a strong view.

    With `align`, distribution alignment first scales predictions towards the labelled class prior. `threshold` is
    below the paper's 0.95, which a network trained with label smoothing seldom reaches.
    """

    title = "FixMatch"
    multi_label = True
    views = {"labelled": ["strong"], "unlabelled": ["weak", "strong"]}

    def __init__(
        self, task: Task, *, threshold: Share = 0.7, weight: Weight = 1.0, ramp: Share = 0.2, align: bool = True
    ) -> None:
        super().__init__(task)
        alignment = DistributionAlignment(task.class_shares, multi_label=task.is_multi_label)
        self.align = alignment if align else torch.nn.Identity()
        self.threshold = threshold
        self.weight = weight
        self.ramp = ramp

    def guess(self, probabilities: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The pseudo-labelling and masking hook, which subclasses override. Returns `(pseudo_labels, mask)`.

        `probabilities` are the weak view's, shape `(batch, num_classes)`. `pseudo_labels` are hard, shape `(batch,)`,
        or soft, shape `(batch, num_classes)`. `mask` is boolean or holds loss weights, shape `(batch,)`.
        On multi-label data both have shape `(batch, num_classes)`.
        """
        pseudo_labels, confidence = self.task.make_pseudo_labels(probabilities)
        return pseudo_labels, confidence >= self.threshold

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        (labelled,) = batch.labelled
        weak, strong = batch.unlabelled
        with torch.no_grad():
            probabilities_weak = self.task.compute_probabilities(self.network(weak))
            pseudo_labels, mask = self.guess(self.align(probabilities_weak), batch)
        logits_labelled, logits_strong = together(self.network, labelled, strong)
        weight = self.weight * ramp_up(progress, self.ramp)
        return {
            "supervised": self.task.supervised_loss(logits_labelled, batch.targets),
            "pseudo_label": weight * self.task.pseudo_label_loss(logits_strong, pseudo_labels, mask),
        }
