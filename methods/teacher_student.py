"""After P. Plantinga, "Interpretable Knowledge Transfer for Machine Learning of Speech Tasks"."""

from typing import Literal

from torch import Tensor
from torch.nn import functional

from semibreve import Method, ReadingTask, Utterances, Weight


class TeacherStudent(Method):
    """CTC plus knowledge distillation: the per-frame KL divergence from a trained teacher's outputs.

    A bidirectional teacher emits a phone before a causal student can identify it, so this can increase the error rate.
    """

    title = "Teacher-student"
    track = "reading"
    teachers = {"teacher": {"method": "{teacher}", "network": "{teacher_network}"}}

    def __init__(
        self,
        task: ReadingTask,
        *,
        network: Literal["unigru", "bigru"] = "unigru",
        teacher: Literal["ctc", "ctc_align"] = "ctc",
        teacher_network: Literal["unigru", "bigru"] = "bigru",
        weight: Weight = 2.0,
        alignment: Weight = 0.0,
    ) -> None:
        super().__init__(task, network)
        self.teacher = task.teacher("teacher")
        self.weight = weight
        self.alignment = alignment

    def loss(self, batch: Utterances, progress: Tensor) -> dict[str, Tensor]:
        log_probs, targets = (network(batch.features, batch.lengths) for network in (self.network, self.teacher))
        divergences = functional.kl_div(log_probs, targets, reduction="none", log_target=True).sum(2)
        losses = {"ctc": self.task.supervised_loss(log_probs, batch), "teacher": self.weight * batch.mean(divergences)}
        if self.alignment:
            losses["alignment"] = self.alignment * self.task.alignment_loss(log_probs, batch)
        return losses
