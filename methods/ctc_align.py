"""After P. Plantinga, "Interpretable Knowledge Transfer for Machine Learning of Speech Tasks"."""

from typing import Literal

from torch import Tensor

from semibreve import Method, ReadingTask, Utterances, Weight


class AlignedCTC(Method):
    """CTC plus an alignment loss that targets phones in high-energy frames and blanks in low-energy frames.

    It aligns the spikes with the speech, which reduces a streaming network's emission delay. `alignment` is its weight.
    """

    title = "CTC with alignment loss"
    track = "reading"

    def __init__(
        self, task: ReadingTask, *, network: Literal["unigru", "bigru"] = "unigru", alignment: Weight = 1.0
    ) -> None:
        super().__init__(task, network)
        self.alignment = alignment

    def loss(self, batch: Utterances, progress: Tensor) -> dict[str, Tensor]:
        log_probs = self.network(batch.features, batch.lengths)
        return {
            "ctc": self.task.supervised_loss(log_probs, batch),
            "alignment": self.alignment * self.task.alignment_loss(log_probs, batch),
        }
