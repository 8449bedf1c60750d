"""After P. Plantinga, "Interpretable Knowledge Transfer for Machine Learning of Speech Tasks"."""

from typing import Any

from methods.mimic import Mimic
from semibreve import EnhancementTask


class Joint(Mimic):
    """Mimic loss with joint training of the recogniser of the enhanced speech. A frozen copy computes the targets."""

    title = "Joint mimic loss"

    def __init__(self, task: EnhancementTask, **settings: Any) -> None:
        super().__init__(task, **settings)
        self.listener = task.teacher("recogniser", frozen=False)
