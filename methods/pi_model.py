"""S. Laine and T. Aila, "Temporal ensembling for semi-supervised learning", ICLR 2017."""

from torch import Tensor
from torch.nn import functional

from semibreve import Batch, Method, Share, Task, Weight, ramp_up, together


class PiModel(Method):
    """Consistency regularisation: the mean squared error between the predictions for two views of a clip.

    The recipes' networks have no dropout, so only augmentation makes the two predictions differ.
    """

    title = "Pi-Model"
    multi_label = True
    views = {"labelled": ["strong"], "unlabelled": ["weak", "strong"]}

    def __init__(self, task: Task, *, weight: Weight = 3.0, ramp: Share = 0.5) -> None:
        super().__init__(task)
        self.weight = weight
        self.ramp = ramp

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        logits_labelled, logits_weak, logits_strong = together(self.network, *batch.labelled, *batch.unlabelled)
        probabilities_weak = self.task.compute_probabilities(logits_weak)
        self.task.note_guesses(probabilities_weak)
        consistency_loss = functional.mse_loss(probabilities_weak, self.task.compute_probabilities(logits_strong))
        return {
            "supervised": self.task.supervised_loss(logits_labelled, batch.targets),
            "consistency": self.weight * ramp_up(progress, self.ramp) * consistency_loss,
        }
