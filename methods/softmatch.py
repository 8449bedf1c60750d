"""H. Chen et al., "SoftMatch: addressing the quantity-quality trade-off in semi-supervised learning", ICLR 2023."""

import torch
from torch import Tensor

from semibreve import Batch, DistributionAlignment, Positive, RunningMean, Share, Task, Weight

from .fixmatch import FixMatch


class SoftMatch(FixMatch):
    """FixMatch with a soft mask: below the mean confidence, a clip's loss weight follows a truncated Gaussian.

    Weights come from predictions aligned to the uniform distribution, and pseudo-labels from the unaligned ones.
    The Gaussian's standard deviation is that of the confidence, divided by `narrowing`.
    """

    title = "SoftMatch"

    def __init__(
        self, task: Task, *, decay: Share = 0.99, narrowing: Positive = 2.0, weight: Weight = 1.0, ramp: Share = 0.2
    ) -> None:
        super().__init__(task, weight=weight, ramp=ramp, align=False)
        # Uniform alignment.
        self.to_even = DistributionAlignment(torch.full((task.classes,), 1 / task.classes), decay)
        # EMAs of the aligned confidence's mean and variance.
        self.mean = RunningMean(1 / task.classes, decay)
        self.variance = RunningMean(1.0, decay)
        self.narrowing = narrowing

    def guess(self, probabilities: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        confidence = self.to_even(probabilities).amax(1)
        mean = self.mean(confidence.mean())
        variance = self.variance(confidence.var(correction=1 if len(confidence) > 1 else 0)) / self.narrowing**2
        distance_below_mean = (mean - confidence).relu()
        mask = torch.exp(-(distance_below_mean**2) / (2 * variance).clamp(min=1e-12))
        return probabilities.argmax(1), mask
