"""The interface of a word-detection method: its task and its batch type."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import functional

from semibreve.core.config import build_dataclass
from semibreve.tracks.base import RunContext
from semibreve.tracks.detection.networks import Detector
from semibreve.tracks.speech.recogniser import Recogniser, RecogniserConfig
from semibreve.tracks.speech.settings import DetectionSettings
from semibreve.tracks.speech.task import SpeechTask
from semibreve.training.rng import RandomStreams


@dataclass(frozen=True)
class Questions:
    """A batch of keyword queries: several words for each window of speech."""

    #: Log-mel features, of shape `(batch, time, n_mels)`.
    features: Tensor
    #: The queries' phone IDs, zero-padded, of shape `(batch, queries, max_phones)`.
    words: Tensor
    #: Targets of shape `(batch, queries)`: 1 if the word occurs in the window, else 0.
    answers: Tensor
    #: A boolean mask of shape `(batch, queries, frames)`: the 40 ms frames that the word overlaps.
    spoken: Tensor


class DetectionTask(SpeechTask):
    """The networks and losses that are available to a word-detection method."""

    def __init__(self, context: RunContext, streams: RandomStreams) -> None:
        super().__init__(context, streams)
        self._settings = build_dataclass(DetectionSettings, context.settings)
        self._aligner_context = context.evaluation_runs["aligner"]

    def network(self, encoder: Recogniser | None = None) -> Detector:
        """Return a new detector on top of `encoder`, or directly on log-mel features if `encoder` is None."""
        return self._build_seeded(lambda: Detector(self._settings.width, encoder))

    def untrained_encoder(self) -> Recogniser:
        """Return a randomly initialised UniGRU, with the sizes of `recogniser_recipe`."""
        settings: dict[str, Any] = self._aligner_context.settings
        sizes = (settings[name] for name in ("gru_layers", "width", "channels", "dropout"))
        return self._build_seeded(lambda: Recogniser(RecogniserConfig("unigru", *sizes)))

    def supervised_loss(self, logits: Tensor, answers: Tensor) -> Tensor:
        """Return the mean binary cross-entropy of `logits` against `answers`, both of shape `(batch, queries)`."""
        return functional.binary_cross_entropy_with_logits(logits, answers)

    def attention_loss(self, attention: Tensor, batch: Questions) -> Tensor:
        """Return the mean negative log of the attention mass that a phone puts on its word's frames.

        `attention` has shape `(batch, queries, max_phones, frames)`. Only words that occur in the window contribute.
        """
        # An encoder appends padding frames to the window, which are excluded.
        attention_mass = (attention[..., : batch.spoken.shape[2]] * batch.spoken.unsqueeze(2)).sum(3)
        mask = (batch.words > 0) & batch.spoken.any(2, keepdim=True)
        return -((attention_mass + 1e-6).log() * mask).sum() / mask.sum().clamp(min=1)
