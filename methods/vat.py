"""T. Miyato, S. Maeda, M. Koyama and S. Ishii, "Virtual adversarial training: a regularization method for supervised
and semi-supervised learning", IEEE TPAMI 2019.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional

from semibreve import (
    Batch,
    Method,
    Positive,
    Share,
    Task,
    Weight,
    entropy,
    freeze_running_statistics,
    kl_divergence,
    ramp_up,
)


def normalise_rms(directions: Tensor) -> Tensor:
    """Scale each clip in `directions`, shape `(batch, time, n_mels)`, to a root mean square (RMS) of 1."""
    flattened = directions.flatten(1)
    return functional.normalize(flattened, eps=1e-30).view_as(directions) * math.sqrt(flattened.shape[1])


class VirtualAdversarialTraining(Method):
    """Consistency regularisation against the input perturbation that changes a prediction most.

    The supervised loss is the mean over both views, so that labels constrain the predictions on weak views too. Only
    the labelled weak views update the batch norm running statistics.

    `radius_db` (the paper's epsilon) and `probe_db` (its xi) are RMS values in decibels, so they do not depend on
    the clip length. Keep `probe_db` small: at 1 dB the perturbation's sign is biased, and the predictions drift.
    """

    title = "VAT"
    views = {"labelled": ["weak", "strong"], "unlabelled": ["weak"]}

    def __init__(
        self,
        task: Task,
        *,
        radius_db: Positive = 1.0,
        probe_db: Positive = 0.01,
        weight: Weight = 1.0,
        entropy_weight: Weight = 0.06,
        ramp: Share = 0.5,
    ) -> None:
        super().__init__(task)
        self.radius_db = radius_db
        self.probe_db = probe_db
        self.weight = weight
        self.entropy_weight = entropy_weight
        self.ramp = ramp

    def make_adversarial_examples(self, inputs: Tensor, probabilities: Tensor) -> Tensor:
        """Perturb `inputs`, shape `(batch, time, n_mels)`, by one step of power iteration from a random direction.

        `probabilities` are the predictions for `inputs`, shape `(batch, num_classes)`.
        """
        perturbed = (inputs + self.probe_db * normalise_rms(torch.randn_like(inputs))).requires_grad_()
        (gradient,) = torch.autograd.grad(kl_divergence(probabilities, self.network(perturbed)).sum(), perturbed)
        return inputs + self.radius_db * normalise_rms(gradient)

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        labelled_weak, labelled_strong = batch.labelled
        (unlabelled,) = batch.unlabelled
        logits_labelled_weak = self.network(labelled_weak)
        with freeze_running_statistics(self.network):
            logits_labelled = torch.cat([logits_labelled_weak, self.network(labelled_strong)])
            probabilities = self.network(unlabelled).softmax(1)
            targets = probabilities.detach()
            logits_adversarial = self.network(self.make_adversarial_examples(unlabelled, targets))
        self.task.note_guesses(targets)
        ramp_factor = ramp_up(progress, self.ramp)
        return {
            "supervised": self.task.supervised_loss(logits_labelled, torch.cat([batch.targets, batch.targets])),
            "smoothness": self.weight * ramp_factor * kl_divergence(targets, logits_adversarial).mean(),
            "entropy": self.entropy_weight * ramp_factor * entropy(probabilities).mean(),
        }
