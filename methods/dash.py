"""Y. Xu et al., "Dash: semi-supervised learning with dynamic thresholding", ICML 2021."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from semibreve import Batch, Count, Method, Positive, RunningMean, Share, Task, Weight, sharpen, together

LABELLED_LOSS_DECAY = 0.9


class Dash(Method):
    """A clip is used if its pseudo-label loss is below a threshold that decays geometrically from the labelled loss.

    The first `supervised_fraction` of the run is the warm-up, which measures that loss. The rest has `intervals` equal
    parts, and the threshold is divided by `gamma` between them. Pseudo-labels are soft until it reaches `min_loss`,
    and then hard. The default `min_loss` is a confidence of 0.7, where the paper's 0.05 is one of 0.95.
    """

    title = "Dash"
    views = {"labelled": ["strong"], "unlabelled": ["weak", "strong"]}

    def __init__(
        self,
        task: Task,
        *,
        supervised_fraction: Share = 0.1,
        gamma: Positive = 1.27,
        intervals: Count = 10,
        min_loss: Weight = 0.357,
        temperature: Positive = 0.5,
        weight: Weight = 1.0,
    ) -> None:
        super().__init__(task)
        self.labelled_loss = RunningMean(math.log(task.classes), LABELLED_LOSS_DECAY)
        self.supervised_fraction = supervised_fraction
        self.gamma = gamma
        self.intervals = intervals
        self.min_loss = min_loss
        self.temperature = temperature
        self.weight = weight

    def update_threshold(self, labelled_loss: Tensor, progress: Tensor) -> Tensor:
        """Return the scalar threshold, before the `min_loss` bound. `labelled_loss` counts only during the warm-up."""
        is_warm_up = progress < self.supervised_fraction
        initial_threshold: Tensor = self.labelled_loss(labelled_loss.where(is_warm_up, self.labelled_loss.value))
        elapsed_fraction = (progress - self.supervised_fraction).relu() / max(1 - self.supervised_fraction, 1e-9)
        return initial_threshold * torch.exp(-math.log(self.gamma) * (elapsed_fraction * self.intervals).floor())

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        (labelled,) = batch.labelled
        weak, strong = batch.unlabelled
        logits_labelled, logits_strong = together(self.network, labelled, strong)
        with torch.no_grad():
            # Without label smoothing, like the pseudo-label losses that it is compared with.
            threshold = self.update_threshold(functional.cross_entropy(logits_labelled, batch.targets), progress)
            logits_weak = self.network(weak)
            soft_labels = sharpen(logits_weak.softmax(1), self.temperature)
            pseudo_labels = soft_labels.where(threshold > self.min_loss, self.task.one_hot(logits_weak.argmax(1)))
            weak_losses = functional.cross_entropy(logits_weak, pseudo_labels, reduction="none")
            mask = (weak_losses <= threshold.clamp(min=self.min_loss)) & (progress >= self.supervised_fraction)
        return {
            "supervised": self.task.supervised_loss(logits_labelled, batch.targets),
            "pseudo_label": self.weight * self.task.pseudo_label_loss(logits_strong, pseudo_labels, mask),
        }
