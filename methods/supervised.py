"""The supervised baseline (the control), trained on the labelled clips only."""

from torch import Tensor

from semibreve import Batch, Method


class Supervised(Method):
    """Cross-entropy on the labelled clips, with the same augmentation as every other method."""

    title = "Supervised"
    multi_label = True
    views = {"labelled": ["strong"]}

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        (labelled,) = batch.labelled
        return {"supervised": self.task.supervised_loss(self.network(labelled), batch.targets)}
