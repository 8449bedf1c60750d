"""The paper to cite goes here."""

from torch import Tensor

from semibreve import Batch, Method, Share, Task, Weight, entropy, ramp_up, together


class NewMethod(Method):
    """Entropy minimisation on the predictions for unlabelled clips."""

    # The augmented views in each batch, in order: "plain" (not augmented), "weak" or "strong".
    views = {"labelled": ["strong"], "unlabelled": ["weak"]}

    # Keyword-only arguments are the settings (hyperparameters) that `--set` and suites can override.
    def __init__(self, task: Task, *, weight: Weight = 0.1, ramp: Share = 0.5) -> None:
        super().__init__(task)
        self.weight = weight
        self.ramp = ramp

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        """Return weighted scalar loss terms, whose sum is minimised. `progress` rises from 0 towards 1."""
        # Each view has shape (batch, time, n_mels).
        (labelled,) = batch.labelled
        (unlabelled,) = batch.unlabelled
        # One forward pass over both. Each result has shape (batch, num_classes).
        logits_labelled, logits_unlabelled = together(self.network, labelled, unlabelled)
        return {
            "supervised": self.task.supervised_loss(logits_labelled, batch.targets),
            "entropy": self.weight * ramp_up(progress, self.ramp) * entropy(logits_unlabelled.softmax(1)).mean(),
        }
