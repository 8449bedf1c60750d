"""The supervised baseline for enhancement."""

from typing import Literal

from torch import Tensor

from semibreve import EnhancementTask, Method, Mixtures, distance


class Spectral(Method):
    """The L1 or L2 distance between the spectrograms of the enhanced and the clean speech."""

    title = "Spectral loss"
    track = "enhancement"
    needs = ["clean"]

    def __init__(self, task: EnhancementTask, *, spectral_distance: Literal["l1", "l2"] = "l2") -> None:
        super().__init__(task)
        self.spectral_distance = spectral_distance

    def terms(self, enhanced: Tensor, clean: Tensor) -> dict[str, Tensor]:
        """Return the weighted loss terms for two waveform batches of shape `(batch, samples)`."""
        return {"spectral": distance(self.task.spectrum(enhanced), self.task.spectrum(clean), self.spectral_distance)}

    def loss(self, batch: Mixtures, progress: Tensor) -> dict[str, Tensor]:
        return self.terms(self.network(batch.noisy), batch.clean)
