"""After P. Plantinga, "Interpretable Knowledge Transfer for Machine Learning of Speech Tasks"."""

from typing import Literal

from torch import Tensor

from semibreve import DetectionTask, Method, Questions, Weight


class WordDetection(Method):
    """Keyword spotting: a small attention network predicts whether a word occurs in a window.

    `form` selects the encoder: a pretrained UniGRU (`frozen` or `fine_tuned`), a randomly initialised one (`scratch`),
    or `no_encoder`. `guidance` is the weight of the attention loss.
    """

    title = "Word detection"
    track = "detection"
    teachers = {"encoder": {"method": "ctc", "when": {"form": ["frozen", "fine_tuned"]}}}

    def __init__(
        self,
        task: DetectionTask,
        *,
        form: Literal["no_encoder", "frozen", "scratch", "fine_tuned"] = "no_encoder",
        guidance: Weight = 1.0,
    ) -> None:
        if form in {"frozen", "fine_tuned"}:
            super().__init__(task, task.teacher("encoder", frozen=form == "frozen"))
        else:
            super().__init__(task, task.untrained_encoder() if form == "scratch" else None)
        self.guidance = guidance

    def loss(self, batch: Questions, progress: Tensor) -> dict[str, Tensor]:
        logits, attention = self.network.forward_with_attention(batch.features, batch.words)
        return {
            "detection": self.task.supervised_loss(logits, batch.answers),
            "attention": self.guidance * self.task.attention_loss(attention, batch),
        }
