"""A. Tarvainen and H. Valpola, "Mean teachers are better role models", NeurIPS 2017."""

from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from semibreve import Batch, Method, Share, Task, Teacher, Weight, add_noise, ramp_up


class MeanTeacher(Method):
    """Consistency regularisation between a student on the strong view and its EMA teacher on the weak view.

    The consistency loss is a mean over clips and classes. It covers the unlabelled clips, and with
    `labelled_consistency` the labelled ones too. `scored_network` selects the network that is evaluated.
    `weight` is far below the authors' 100, which lowers accuracy on ESC-10's pool.
    """

    title = "Mean Teacher (low weight)"
    multi_label = True
    views = {"labelled": ["strong", "weak"], "unlabelled": ["strong", "weak"]}

    def __init__(
        self,
        task: Task,
        *,
        weight: Weight = 3.0,
        ramp: Share = 0.2,
        decay: Share = 0.99,
        snr_db: float | None = None,
        labelled_consistency: bool = True,
        scored_network: Literal["teacher", "student"] = "teacher",
    ) -> None:
        super().__init__(task)
        self.teacher = Teacher(self.network, decay)
        self.weight = weight
        self.ramp = ramp
        self.snr_db = snr_db
        self.labelled_consistency = labelled_consistency
        self.scored_network = scored_network

    def loss(self, batch: Batch, progress: Tensor) -> dict[str, Tensor]:
        strong, weak = (torch.cat(views) for views in zip(batch.labelled, batch.unlabelled, strict=True))
        labelled_count = len(batch.labels)
        first_index = 0 if self.labelled_consistency else labelled_count
        weak = weak[first_index:]
        if self.snr_db is not None:
            weak = add_noise(weak, self.snr_db)
        teacher_probabilities = self.task.compute_probabilities(self.teacher(weak))
        self.task.note_guesses(teacher_probabilities[labelled_count - first_index :])
        student_logits = self.network(strong)
        student_probabilities = self.task.compute_probabilities(student_logits[first_index:])
        consistency_loss = functional.mse_loss(student_probabilities, teacher_probabilities)
        return {
            "supervised": self.task.supervised_loss(student_logits[:labelled_count], batch.targets),
            "consistency": self.weight * ramp_up(progress, self.ramp) * consistency_loss,
        }

    def after_step(self) -> None:
        self.teacher.follow(self.network)

    def forward(self, inputs: Tensor) -> Tensor:
        network = self.teacher.network if self.scored_network == "teacher" else self.network
        logits: Tensor = network(inputs)
        return logits
