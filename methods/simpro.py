"""C. Du, Y. Han and G. Huang, "SimPro: a simple probabilistic framework towards realistic long-tailed semi-supervised
learning", ICML 2024.
"""

import torch
from torch import Tensor

from semibreve import Batch, Method, RunningMean, Share, Task, Weight, normalise, ramp_up, together

MIN_PRIOR = 1e-12


class SimPro(Method):
    """Expectation-maximisation for a pool of unknown class distribution, which is estimated from the pseudo-labels.

    Pseudo-labels are the posterior under that estimate. Both losses are logit-adjusted by the class distribution of
    all clips in use, so the unadjusted network, which is evaluated, assumes balanced classes. Both distributions are
    EMAs over steps, where the authors' are over epochs.
    """

    title = "SimPro"
    views = {"labelled": ["strong"], "unlabelled": ["weak", "strong"]}

    def __init__(
        self, task: Task, *, threshold: Share = 0.7, decay: Share = 0.99, weight: Weight = 1.0, ramp: Share = 0.2
    ) -> None:
        super().__init__(task)
        # The paper's pi_u and phi.
        self.pool_prior = RunningMean(torch.full((task.classes,), 1 / task.classes), decay)
        self.training_prior = RunningMean(task.class_shares, decay)
        self.threshold = threshold
        self.weight = weight
        self.ramp = ramp

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        (labelled,) = batch.labelled
        weak, strong = batch.unlabelled
        adjustment = self.training_prior.value.clamp(min=MIN_PRIOR).log()
        with torch.no_grad():
            pseudo_labels = (self.network(weak) + self.pool_prior.value.clamp(min=MIN_PRIOR).log()).softmax(1)
            mask = (pseudo_labels.amax(1) >= self.threshold).float()
            class_counts = mask @ pseudo_labels
            # The current estimate counts as one clip, so a batch without a confident clip leaves it unchanged.
            self.pool_prior(normalise(class_counts + self.pool_prior.value))
            self.training_prior(normalise(class_counts + self.task.one_hot(batch.targets).sum(0)))
        logits_labelled, logits_strong = together(self.network, labelled, strong)
        weight = self.weight * ramp_up(progress, self.ramp)
        return {
            "supervised": self.task.supervised_loss(logits_labelled + adjustment, batch.targets),
            "pseudo_label": weight * self.task.pseudo_label_loss(logits_strong + adjustment, pseudo_labels, mask),
        }
