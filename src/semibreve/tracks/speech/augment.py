"""Data augmentation of log-mel batches: time stretching, frequency warping, equalisation and SpecAugment."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from semibreve.tracks.speech.logmel import N_MELS, SILENCE_VALUE

MAX_STRETCH = 0.15
MAX_WARP_BINS = 2.0
WARP_KNOT_COUNT = 3
# Both gains are in feature units. One unit is 17 dB.
MAX_GAIN = 0.4
MAX_EQUALIZER_GAIN = 0.25
EQUALIZER_KNOT_COUNT = 6
FREQUENCY_MASK_COUNT = 2
MAX_FREQUENCY_MASK_WIDTH = 6
FRAMES_PER_TIME_MASK = 100
MAX_TIME_MASK_WIDTH = 8


def _sample_uniform(generator: np.random.Generator, *shape: int, like: Tensor) -> Tensor:
    return torch.from_numpy(generator.uniform(-1, 1, shape).astype(np.float32)).to(like.device)


def _sample_curves(generator: np.random.Generator, knot_count: int, like: Tensor) -> Tensor:
    """Return random piecewise-linear curves in [-1, 1], of shape `(batch, 1, n_mels)`."""
    knots = _sample_uniform(generator, len(like), 1, knot_count, like=like)
    return functional.interpolate(knots, N_MELS, mode="linear", align_corners=True)


def time_stretch(features: Tensor, lengths: Tensor, generator: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Return `features` `(batch, time, n_mels)` resampled in time, and the new `lengths` `(batch,)`.

    The whole batch uses one random factor, so that its lengths stay similar.
    """
    old_length = features.shape[1]
    new_length = round(old_length * generator.uniform(1 - MAX_STRETCH, 1 + MAX_STRETCH))
    stretched = functional.interpolate(features.unsqueeze(1), (new_length, N_MELS), mode="bilinear").squeeze(1)
    return stretched, lengths * new_length // old_length


def random_equalize(features: Tensor, generator: np.random.Generator) -> Tensor:
    """Apply a random frequency warp, gain and equaliser curve to each item of `features` `(batch, time, n_mels)`."""
    bins = torch.arange(N_MELS, device=features.device)
    positions = (bins + MAX_WARP_BINS * _sample_curves(generator, WARP_KNOT_COUNT, features)).clamp(0, N_MELS - 1)
    warp_matrix = (1 - (positions - bins.unsqueeze(1)).abs()).relu()
    gain = MAX_GAIN * _sample_uniform(generator, len(features), 1, 1, like=features)
    offsets = gain + MAX_EQUALIZER_GAIN * _sample_curves(generator, EQUALIZER_KNOT_COUNT, features)
    return (features @ warp_matrix + offsets).clamp(min=SILENCE_VALUE)


def _sample_mask(generator: np.random.Generator, batch_size: int, mask_count: int, size: int, max_width: int) -> Tensor:
    """Return a boolean mask `(batch_size, size)`. Each row is the union of `mask_count` random intervals."""
    starts = generator.integers(0, size, (batch_size, mask_count, 1))
    ends = starts + generator.integers(0, max_width + 1, starts.shape)
    positions = np.arange(size)
    return torch.from_numpy(((starts <= positions) & (positions < ends)).any(1))


def spec_augment(features: Tensor, generator: np.random.Generator) -> Tensor:
    """Fill random frequency and time intervals of `features` `(batch, time, n_mels)` with the mean over time."""
    batch_size, frame_count, _ = features.shape
    frequency_mask = _sample_mask(generator, batch_size, FREQUENCY_MASK_COUNT, N_MELS, MAX_FREQUENCY_MASK_WIDTH)
    time_mask_count = frame_count // FRAMES_PER_TIME_MASK
    time_mask = _sample_mask(generator, batch_size, time_mask_count, frame_count, MAX_TIME_MASK_WIDTH)
    mask = frequency_mask.unsqueeze(1) | time_mask.unsqueeze(2)
    return features.where(~mask.to(features.device), features.mean(1, keepdim=True))
