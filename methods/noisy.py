"""The unprocessed baseline for enhancement."""

from torch import nn

from semibreve import EnhancementTask, Method


class Noisy(Method):
    """Returns the noisy input unchanged. It has no parameters, so it trains for 0 steps."""

    title = "Noisy input"
    track = "enhancement"

    def __init__(self, task: EnhancementTask) -> None:
        super().__init__(task)
        self.network = nn.Identity()
