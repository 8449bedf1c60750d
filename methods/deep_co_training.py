"""S. Qiao, W. Shen, Z. Zhang, B. Wang and A. Yuille, "Deep co-training for semi-supervised image recognition",
ECCV 2018.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from semibreve import Batch, Method, Positive, Share, Task, Weight, fgsm, ramp_up


def compute_js_divergence(task: Task, p: Tensor, q: Tensor) -> Tensor:
    """The Jensen-Shannon divergence, shape `(batch,)`, of probabilities `p` and `q`, shape `(batch, num_classes)`."""
    return task.compute_entropy((p + q) / 2) - (task.compute_entropy(p) + task.compute_entropy(q)) / 2


def compute_logits(network: nn.Module, inputs: Tensor, labelled_count: int) -> Tensor:
    """One forward pass on the first `labelled_count` clips of `inputs`, and another on the rest."""
    return torch.cat([network(inputs[:labelled_count]), network(inputs[labelled_count:])])


def subtract_value(loss: Tensor) -> Tensor:
    """A zero with the gradient of `loss`, so that a term that is backpropagated in two parts is logged once."""
    return loss - loss.detach()


class DeepCoTraining(Method):
    """Two networks are trained to agree on unlabelled clips, and each on the other's adversarial examples.

    The targets are not detached, and labelled and unlabelled clips have separate batch norm statistics.
    Only the first network is evaluated: an ensemble would bias the comparison with single-network methods.
    """

    title = "Deep Co-Training"
    multi_label = True
    views = {"labelled": ["strong"], "unlabelled": ["strong"]}
    labelled_batches = 2

    def __init__(
        self,
        task: Task,
        *,
        agreement_weight: Weight = 1.0,
        difference_weight: Weight = 0.5,
        ramp: Share = 0.5,
        attack_db: Positive = 1.0,
    ) -> None:
        super().__init__(task)
        self.partner = task.network()
        self.agreement_weight = agreement_weight
        self.difference_weight = difference_weight
        self.ramp = ramp
        self.attack_db = attack_db

    def loss(self, batch: Batch, progress: Tensor) -> Iterator[dict[str, Tensor]]:
        # Suffix 1 is `self.network`, and 2 is `self.partner`. Each gets its own labelled batch.
        (labelled,) = batch.labelled
        (unlabelled,) = batch.unlabelled
        inputs_1, inputs_2 = (torch.cat([half, unlabelled]) for half in labelled.chunk(2))
        labels_1, labels_2 = batch.labels.chunk(2)
        targets_1, targets_2 = batch.targets.chunk(2)
        labelled_count = len(labels_1)

        adversarial_1 = fgsm(self.network, inputs_1, labels_1, self.attack_db)
        adversarial_2 = fgsm(self.partner, inputs_2, labels_2, self.attack_db)
        ramp_factor = ramp_up(progress, self.ramp)

        def compute_agreement(p: Tensor, q: Tensor) -> Tensor:
            js_divergence = compute_js_divergence(self.task, p[labelled_count:], q[labelled_count:])
            return self.agreement_weight * ramp_factor * js_divergence.mean()

        def compute_difference(logits_adversarial: Tensor, targets: Tensor) -> Tensor:
            cross_entropy: Tensor = self.task.compute_cross_entropy(logits_adversarial, targets)
            return self.difference_weight * ramp_factor * cross_entropy

        # The gradient is that of one summed loss. This order keeps at most two of the four autograd graphs in memory.
        logits_1 = compute_logits(self.network, inputs_1, labelled_count)
        probabilities_1 = self.task.compute_probabilities(logits_1)
        logits_adversarial_1 = compute_logits(self.partner, adversarial_1, labelled_count)
        yield {"difference": compute_difference(logits_adversarial_1, probabilities_1.detach())}

        logits_2 = compute_logits(self.partner, inputs_2, labelled_count)
        probabilities_2 = self.task.compute_probabilities(logits_2)
        self.task.note_guesses(probabilities_2[labelled_count:])
        yield {
            "supervised": self.task.supervised_loss(logits_1[:labelled_count], targets_1),
            "agreement": compute_agreement(probabilities_1, probabilities_2.detach()),
            "difference": subtract_value(compute_difference(logits_adversarial_1.detach(), probabilities_1)),
        }

        logits_adversarial_2 = compute_logits(self.network, adversarial_2, labelled_count)
        yield {
            "supervised": self.task.supervised_loss(logits_2[:labelled_count], targets_2),
            "agreement": subtract_value(compute_agreement(probabilities_1.detach(), probabilities_2)),
            "difference": compute_difference(logits_adversarial_2, probabilities_2),
        }
