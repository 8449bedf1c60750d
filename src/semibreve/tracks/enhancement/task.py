"""The interface of an enhancement method: its task and its batch type."""

import re
from dataclasses import dataclass
from itertools import islice

from torch import Tensor
from torch.nn import functional

from semibreve.core.config import build_dataclass
from semibreve.core.errors import SemibreveError
from semibreve.tracks.base import RunContext
from semibreve.tracks.enhancement.networks import Enhancer
from semibreve.tracks.enhancement.spectra import compress_spectra, compute_magnitudes, compute_stft
from semibreve.tracks.speech.logmel import HOP_LENGTH, compute_log_mel
from semibreve.tracks.speech.recogniser import Recogniser, count_output_frames
from semibreve.tracks.speech.settings import EnhancementSettings
from semibreve.tracks.speech.task import SpeechTask, ctc_loss
from semibreve.training.rng import RandomStreams


@dataclass(frozen=True)
class Mixtures:
    """A batch of 16 kHz waveforms. A field that the method's `needs` do not request is an empty tensor."""

    #: The input, of shape `(batch, samples)`.
    noisy: Tensor
    #: With `clean`: the reference, of shape `(batch, samples)`.
    clean: Tensor
    #: With `text`, clips are whole utterances. This is the number of valid samples, of shape `(batch,)`.
    lengths: Tensor
    #: With `text`: phone IDs, zero-padded, of shape `(batch, max_phones)`.
    phones: Tensor
    #: With `text`: the number of phones (CTC's target lengths), of shape `(batch,)`.
    counts: Tensor


def distance(one: Tensor, other: Tensor, kind: str) -> Tensor:
    """Return the L1 loss between `one` and `other` if `kind` is `l1`, and the MSE loss if it is `l2`."""
    return (functional.l1_loss if kind == "l1" else functional.mse_loss)(one, other)


class EnhancementTask(SpeechTask):
    """The networks, features and losses that are available to an enhancement method."""

    def __init__(self, context: RunContext, streams: RandomStreams) -> None:
        super().__init__(context, streams)
        self._settings = build_dataclass(EnhancementSettings, context.settings)

    def network(self) -> Enhancer:
        """Return a new enhancer, of the architecture that the `network` setting names."""
        return self._build_seeded(lambda: Enhancer(self._settings.network))

    def spectrum(self, samples: Tensor) -> Tensor:
        """Return the spectrogram of `samples` `(batch, samples)` that the `spectrum` setting selects.

        Its shape is `(batch, frames, bins)` for `log`, and `(batch, frames, 3 * bins)` for `compressed`.
        """
        spectra = compute_stft(samples)
        return compute_magnitudes(spectra).log1p() if self._settings.spectrum == "log" else compress_spectra(spectra)

    def percepts(self, recogniser: Recogniser, samples: Tensor, layers: str) -> list[Tensor]:
        """Return the activations `(batch, frames, features)` of `recogniser` on `samples`, for a perceptual loss.

        `samples` has shape `(batch, samples)`. `layers` lists 1-based layer numbers, such as `4` or `1+3`. Later layers
        are not computed.
        """
        layer_numbers = {int(layer_number) for layer_number in re.findall(r"\d+", layers)}
        if not re.fullmatch(r"\d+([+, ]+\d+)*", layers) or not layer_numbers <= {*range(1, recogniser.layer_count + 1)}:
            raise SemibreveError(
                f"layers must be from 1 to {recogniser.layer_count}, such as 4 or 1+3, not {layers!r}."
            )
        outputs = islice(recogniser.iterate_activations(compute_log_mel(samples)), max(layer_numbers))
        return [output for layer_number, output in enumerate(outputs, 1) if layer_number in layer_numbers]

    def recognition_loss(self, recogniser: Recogniser, samples: Tensor, batch: Mixtures) -> Tensor:
        """Return the CTC loss per phone of `recogniser` on `samples` `(batch, samples)` against `batch.phones`."""
        lengths = batch.lengths // HOP_LENGTH
        return ctc_loss(
            recogniser(compute_log_mel(samples), lengths), count_output_frames(lengths), batch.phones, batch.counts
        )
