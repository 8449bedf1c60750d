"""A. Graves et al., "Connectionist Temporal Classification", ICML 2006."""

from typing import Literal

from torch import Tensor

from semibreve import Method, ReadingTask, Utterances


class CTC(Method):
    """A phone recogniser trained with the CTC loss on the prompts only, so spike timing is unconstrained.

    Only `unigru` supports streaming. `perceptual` is the teacher network of the enhancement methods.
    """

    title = "CTC"
    track = "reading"

    def __init__(self, task: ReadingTask, *, network: Literal["unigru", "bigru", "perceptual"] = "unigru") -> None:
        super().__init__(task, network)

    def loss(self, batch: Utterances, progress: Tensor) -> dict[str, Tensor]:
        return {"ctc": self.task.supervised_loss(self.network(batch.features, batch.lengths), batch)}
