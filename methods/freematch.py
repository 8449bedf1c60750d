"""Y. Wang et al., "FreeMatch: self-adaptive thresholding for semi-supervised learning", ICLR 2023."""

import torch
from torch import Tensor

from semibreve import Batch, Method, RunningMean, Share, Task, Weight, normalise, ramp_up, together


def normalise_by_histogram(mean_probabilities: Tensor, histogram: Tensor) -> Tensor:
    """The paper's SumNorm(`mean_probabilities` / `histogram`), shape `(num_classes,)`. It is 0 where `histogram` is."""
    return normalise(mean_probabilities * (histogram > 0) / histogram.clamp(min=1e-12))


class FreeMatch(Method):
    """Self-adaptive thresholding: an EMA of the confidence, lowered for classes with a low mean probability.

    A fairness loss keeps the predictions diverse. Its sign is that of the paper's equation. The EMA `decay` is lower
    than the paper's, whose schedule is a thousand times as long.
    """

    title = "FreeMatch"
    views = {"labelled": ["strong"], "unlabelled": ["weak", "strong"]}

    def __init__(
        self,
        task: Task,
        *,
        decay: Share = 0.99,
        weight: Weight = 1.0,
        fairness_weight: Weight = 0.01,
        ramp: Share = 0.2,
    ) -> None:
        super().__init__(task)
        uniform = torch.full((task.classes,), 1 / task.classes)
        # EMAs of the weak view's mean confidence, mean probabilities and pseudo-label histogram.
        self.confidence = RunningMean(uniform[0], decay)
        self.probability = RunningMean(uniform, decay)
        self.histogram = RunningMean(uniform, decay)
        self.weight = weight
        self.fairness_weight = fairness_weight
        self.ramp = ramp

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        (labelled,) = batch.labelled
        weak, strong = batch.unlabelled
        with torch.no_grad():
            probabilities = self.network(weak).softmax(1)
            confidence, pseudo_labels = probabilities.max(1)
            ema_probabilities = self.probability(probabilities.mean(0))
            ema_histogram = self.histogram(self.task.one_hot(pseudo_labels).mean(0))
            thresholds = self.confidence(confidence.mean()) * ema_probabilities / ema_probabilities.max()
            mask = (confidence >= thresholds[pseudo_labels]).float()
        logits_labelled, logits_strong = together(self.network, labelled, strong)
        batch_distribution = normalise_by_histogram(
            mask @ logits_strong.softmax(1), mask @ self.task.one_hot(logits_strong.argmax(1))
        )
        ema_distribution = normalise_by_histogram(ema_probabilities, ema_histogram)
        fairness_loss = (ema_distribution * (batch_distribution + (batch_distribution == 0)).log()).sum()
        ramp_factor = ramp_up(progress, self.ramp)
        return {
            "supervised": self.task.supervised_loss(logits_labelled, batch.targets),
            "pseudo_label": self.weight * ramp_factor * self.task.pseudo_label_loss(logits_strong, pseudo_labels, mask),
            "fairness": self.fairness_weight * ramp_factor * fairness_loss,
        }
