"""After P. Plantinga, "Interpretable Knowledge Transfer for Machine Learning of Speech Tasks"."""

from torch import Tensor

from semibreve import EnhancementTask, Method, Mixtures


class Unpaired(Method):
    """Trains the enhancer without clean references, on a frozen recogniser's CTC loss for the enhanced speech.

    CTC replaces the original's frame-level labels. With `joint`, the recogniser is trained too.
    """

    title = "Unpaired recognition loss"
    track = "enhancement"
    needs = ["text"]
    teachers = {"recogniser": {"method": "ctc", "network": "perceptual"}}

    def __init__(self, task: EnhancementTask, *, joint: bool = False) -> None:
        super().__init__(task)
        self.recogniser = task.teacher("recogniser", frozen=not joint)

    def loss(self, batch: Mixtures, progress: Tensor) -> dict[str, Tensor]:
        return {"recognition": self.task.recognition_loss(self.recogniser, self.network(batch.noisy), batch)}
