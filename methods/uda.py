"""Q. Xie, Z. Dai, E. Hovy, M.-T. Luong and Q. V. Le, "Unsupervised data augmentation for consistency training",
NeurIPS 2020.
"""

from torch import Tensor

from semibreve import Batch, Positive, Share, Task, Weight, sharpen

from .fixmatch import FixMatch


class UnsupervisedDataAugmentation(FixMatch):
    """A confident prediction on a weak view is sharpened into a soft pseudo-label for a strong view.

    Training signal annealing, which is optional in the paper, is not implemented.
    """

    title = "UDA"

    def __init__(
        self,
        task: Task,
        *,
        threshold: Share = 0.7,
        temperature: Positive = 0.4,
        weight: Weight = 1.0,
        ramp: Share = 0.2,
    ) -> None:
        super().__init__(task, threshold=threshold, weight=weight, ramp=ramp, align=False)
        self.temperature = temperature

    def guess(self, probabilities: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        pseudo_labels = sharpen(probabilities, self.temperature)
        mask = probabilities.amax(1) >= self.threshold
        return pseudo_labels, mask
