"""After P. Plantinga, "Interpretable Knowledge Transfer for Machine Learning of Speech Tasks"."""

from typing import Any, Literal

import torch
from torch import Tensor

from methods.spectral import Spectral
from semibreve import EnhancementTask, Weight, distance


class Mimic(Spectral):
    """Spectral loss plus a perceptual loss: the distance between a frozen recogniser's activations.

    The activations on the enhanced and the clean speech are compared at `layers`. Layers 1 to 4 are the convolutions,
    followed by the GRU layers and the output. `1+4` averages the distances at two layers.
    """

    title = "Mimic loss"
    teachers = {"recogniser": {"method": "ctc", "network": "perceptual"}}

    def __init__(
        self,
        task: EnhancementTask,
        *,
        layers: str = "4",
        mimic_distance: Literal["l1", "l2"] = "l1",
        weight: Weight = 0.1,
        **settings: Any,
    ) -> None:
        super().__init__(task, **settings)
        # `recogniser` runs on the clean speech and `listener` on the enhanced speech.
        self.recogniser = self.listener = task.teacher("recogniser")
        self.layers = layers
        self.mimic_distance = mimic_distance
        self.weight = weight

    def terms(self, enhanced: Tensor, clean: Tensor) -> dict[str, Tensor]:
        activations = self.task.percepts(self.listener, enhanced, self.layers)
        targets = self.task.percepts(self.recogniser, clean, self.layers)
        distances = [
            distance(activation, target, self.mimic_distance)
            for activation, target in zip(activations, targets, strict=True)
        ]
        return super().terms(enhanced, clean) | {"mimic": self.weight * torch.stack(distances).mean()}
