"""The CTC phone recognisers. In evaluation mode, outputs are independent of padding and of other batch items."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from semibreve.data.pronunciation import PHONES
from semibreve.export.model_file import open_model
from semibreve.features.speech_store import SAMPLE_RATE
from semibreve.nn.gru import make_reversal_indices, run_bidirectional, run_grus
from semibreve.nn.layers import ConvBatchNorm2d
from semibreve.tracks.speech.logmel import HOP_LENGTH, N_MELS, SILENCE_VALUE

type RecogniserKind = Literal["unigru", "bigru", "perceptual"]

#: The subsampling factor: input frames per output frame.
STRIDE = 4
FRAME_SECONDS = STRIDE * HOP_LENGTH / SAMPLE_RATE
#: The number of earlier input frames in an output frame's receptive field.
LEFT_CONTEXT_FRAMES = 9
#: Output frames of silence appended to every utterance, so that a delayed spike can still be emitted.
TRAILING_PADDING_FRAMES = 4
PERCEPTUAL_CONVOLUTION_COUNT = 4


@dataclass(frozen=True)
class RecogniserConfig:
    kind: RecogniserKind
    layers: int
    #: The GRU hidden size per direction.
    width: int
    channels: int
    dropout: float


def count_output_frames[Count: (int, Tensor)](feature_frames: Count) -> Count:
    """Return the number of output frames, including trailing padding, for `feature_frames` input frames."""
    return (feature_frames + STRIDE - 1) // STRIDE + TRAILING_PADDING_FRAMES


def make_length_mask(lengths: Tensor, size: int) -> Tensor:
    """Return a boolean mask `(batch, size)` that is true at the first `lengths[i]` positions of row `i`."""
    return torch.arange(size, device=lengths.device) < lengths.unsqueeze(1)


def _to_feature_maps(features: Tensor) -> Tensor:
    return features.unsqueeze(-1).permute(0, 3, 1, 2)


class Downsampling(nn.Sequential):
    """Two causal convolutions, each with stride 2 in time and frequency."""

    width = 64 * N_MELS // 4

    def __init__(self) -> None:
        super().__init__(
            *(nn.Conv2d(1, 32, 5, 2, (0, 2), bias=False), nn.BatchNorm2d(32), nn.ReLU(inplace=True)),
            *(nn.Conv2d(32, 64, (5, 3), 2, (0, 1), bias=False), nn.BatchNorm2d(64), nn.ReLU(inplace=True)),
        )

    def forward(self, features: Tensor) -> Tensor:
        feature_maps: Tensor = super().forward(_to_feature_maps(features))  # type: ignore[no-untyped-call]
        return feature_maps.permute(0, 2, 3, 1).flatten(2)


class PerceptualBlocks(nn.ModuleList):
    """Two blocks of two 3x3 convolutions over 20 ms frames, with pooling along frequency only."""

    def __init__(self, channels: int) -> None:
        sizes = [1, channels, channels, 2 * channels, 2 * channels]
        super().__init__(map(ConvBatchNorm2d, sizes, sizes[1:]))
        self.width = channels * N_MELS

    def forward(self, features: Tensor, output_lengths: Tensor | None) -> Iterator[Tensor]:
        feature_maps = _to_feature_maps(features.unflatten(1, (-1, 2)).mean(2))
        mask = None
        if output_lengths is not None:
            mask = make_length_mask(2 * output_lengths, feature_maps.shape[2])[:, None, :, None]
        for layer_number, convolution in enumerate(self, 1):
            feature_maps = convolution(feature_maps if mask is None else feature_maps * mask)
            feature_maps = (feature_maps if layer_number % 2 else functional.max_pool2d(feature_maps, (1, 2))).relu()
            yield feature_maps.permute(0, 2, 3, 1).flatten(2)


class ResidualGRU(nn.Module):
    """A pre-norm residual GRU layer. Inputs and outputs have shape `(time, batch, features)`."""

    def __init__(self, width: int, directions: int, dropout: float) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(directions * width)
        self.dropout = nn.Dropout(dropout)
        self.directions = nn.ModuleList(nn.GRU(directions * width, width) for _ in range(directions))

    def forward(self, inputs: Tensor, reversal_indices: Tensor | None) -> Tensor:
        grus = list(self.directions)
        normalised = self.norm(inputs)
        outputs = (
            run_grus(grus, [normalised])[0]
            if reversal_indices is None
            else run_bidirectional(grus, normalised, reversal_indices)
        )
        summed: Tensor = inputs + self.dropout(outputs)
        return summed

    def step(self, inputs: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        outputs, next_state = self.directions[0](self.norm(inputs), state)
        return inputs + outputs, next_state


class Recogniser(nn.Module):
    """Maps log-mel features `(batch, time, n_mels)` to log-probabilities `(batch, frames, n_phones)`.

    Input frames are 10 ms and output frames 40 ms. The optional `lengths` `(batch,)` counts the valid input frames.
    """

    def __init__(self, config: RecogniserConfig) -> None:
        super().__init__()
        self.config = config
        self.is_frozen = False
        self.is_streaming = config.kind == "unigru"
        directions = 1 if self.is_streaming else 2
        self.width = directions * config.width
        self.front = PerceptualBlocks(config.channels) if config.kind == "perceptual" else Downsampling()
        self.front.to(memory_format=torch.channels_last)
        self.projection = nn.Linear(self.front.width, self.width)
        self.recurrent: Any = nn.ModuleList(
            ResidualGRU(config.width, directions, config.dropout) for _ in range(config.layers)
        )
        self.classifier = nn.Sequential(nn.LayerNorm(self.width), nn.Linear(self.width, len(PHONES)), nn.LogSoftmax(2))
        convolution_count = PERCEPTUAL_CONVOLUTION_COUNT if config.kind == "perceptual" else 0
        #: The number of tensors that `iterate_activations` yields.
        self.layer_count = convolution_count + config.layers + 1

    def freeze(self) -> Self:
        """Freeze the parameters and batch-norm statistics permanently. Gradients still flow to the inputs."""
        self.is_frozen = True
        return self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(mode and not self.is_frozen)

    def _pad_and_normalise(self, features: Tensor, lengths: Tensor | None) -> Tensor:
        """Pad with silence beyond `lengths` to a whole number of output frames, and mean-normalise for a BiGRU."""
        frame_count = features.shape[1]
        if lengths is not None:
            features = features.where(make_length_mask(lengths, frame_count).unsqueeze(2), SILENCE_VALUE)
        if self.config.kind == "bigru":
            # Per-utterance mean normalisation is non-causal, so the streaming network cannot use it.
            totals = (features - SILENCE_VALUE).sum(1, keepdim=True)
            mean = totals / (frame_count if lengths is None else lengths.view(-1, 1, 1)) + SILENCE_VALUE
        else:
            mean = features.new_zeros(())
        left_padding = 0 if self.config.kind == "perceptual" else LEFT_CONTEXT_FRAMES
        right_padding = STRIDE * count_output_frames(frame_count) - frame_count
        return functional.pad(features, (0, 0, left_padding, right_padding), value=SILENCE_VALUE) - mean

    def iterate_activations(self, features: Tensor, lengths: Tensor | None = None) -> Iterator[Tensor]:
        """Lazily yield each layer's output, of shape `(batch, frames, features)`.

        The order is: the perceptual model's four convolutions, each GRU layer, and the log-probabilities.
        """
        padded = self._pad_and_normalise(features, lengths)
        output_lengths = None if lengths is None else count_output_frames(lengths)
        if isinstance(self.front, PerceptualBlocks):
            for hidden in self.front(padded, output_lengths):
                yield hidden
            hidden = hidden.unflatten(1, (-1, 2)).flatten(2)
        else:
            hidden = self.front(padded)
        hidden = self.projection(hidden).transpose(0, 1)
        if output_lengths is None:
            output_lengths = torch.full((len(features),), len(hidden), device=features.device)
        reversal_indices = None if self.is_streaming else make_reversal_indices(output_lengths, len(hidden))
        for layer in self.recurrent:
            hidden = layer(hidden, reversal_indices)
            yield hidden.transpose(0, 1)
        yield self.classifier(hidden.transpose(0, 1))

    def forward(self, features: Tensor, lengths: Tensor | None = None) -> Tensor:
        *_, log_probs = self.iterate_activations(features, lengths)
        return log_probs

    def step(self, features: Tensor, states: list[Any]) -> Tensor:
        """Run one streaming step of a UniGRU, and return log-probabilities `(batch, frames, n_phones)`.

        `features` has shape `(batch, LEFT_CONTEXT_FRAMES + STRIDE * frames, n_mels)`. `states` holds each GRU layer's
        hidden state, and is updated in place.
        """
        hidden = self.projection(self.front(features)).transpose(0, 1)
        for index, layer in enumerate(self.recurrent):
            hidden, states[index] = layer.step(hidden, states[index])
        log_probs: Tensor = self.classifier(hidden.transpose(0, 1))
        return log_probs


def restore_recogniser(metadata: dict[str, Any], tensors: dict[str, Tensor]) -> Recogniser:
    """Build a recogniser in evaluation mode from a model file's `metadata` and `tensors`."""
    # The meta device allocates nothing, whatever sizes `metadata` declares, and leaves the RNG state unchanged.
    with torch.device("meta"):
        network = Recogniser(RecogniserConfig(**metadata["shape"]))
    network.load_state_dict(tensors, assign=True)
    network.front.to(memory_format=torch.channels_last)
    return network.eval()


def load_recogniser(path: Path) -> Recogniser:
    with open_model(path) as (_, metadata, tensors):
        return restore_recogniser(metadata, tensors)
