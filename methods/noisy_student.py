"""Q. Xie, M.-T. Luong, E. Hovy and Q. V. Le, "Self-training with Noisy Student improves ImageNet classification",
CVPR 2020.
"""

import torch
from torch import Tensor

from semibreve import Batch, Method, PoolPass, Share, Task, Weight, together


class NoisyStudent(Method):
    """A trained teacher labels the unaugmented pool once, and a new student learns those labels from strong views.

    `teacher` is any tagging method, so `teacher=noisy_student` trains a second generation.
    """

    title = "Noisy Student"
    multi_label = True
    views = {"labelled": ["strong"], "unlabelled": ["strong"]}
    teachers = {"teacher": {"method": "{teacher}"}}

    pseudo_labels: Tensor

    def __init__(
        self, task: Task, *, teacher: str = "supervised", threshold: Share = 0.3, weight: Weight = 1.0
    ) -> None:
        super().__init__(task)
        self.teacher = task.teacher("teacher")
        self.register_buffer("pseudo_labels", torch.zeros(task.pool_size, task.classes))
        self.threshold = threshold
        self.weight = weight

    def predict_pool(self, inputs: Tensor) -> Tensor:
        probabilities: Tensor = self.task.compute_probabilities(self.teacher(inputs))
        return probabilities

    def before_round(self, pool: PoolPass, progress: Tensor) -> None:
        is_labelled = pool.labels >= 0
        pool.outputs[is_labelled] = self.task.one_hot(pool.labels[is_labelled])
        self.pseudo_labels.copy_(pool.outputs[: self.task.pool_size])

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        logits_labelled, logits_strong = together(self.network, *batch.labelled, *batch.unlabelled)
        pseudo_labels = self.pseudo_labels[batch.pool_index]
        _, confidence = self.task.make_pseudo_labels(pseudo_labels)
        mask = confidence >= self.threshold
        return {
            "supervised": self.task.supervised_loss(logits_labelled, batch.targets),
            "pseudo_label": self.weight * self.task.pseudo_label_loss(logits_strong, pseudo_labels, mask),
        }
