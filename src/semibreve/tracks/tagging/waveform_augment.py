"""Weak and strong augmentation of a batch of waveforms, on the device: the counterpart of `augment.py`."""

import numpy as np
import torch
from torch import Tensor

from semibreve.features.config import MEL_BREAK_HERTZ
from semibreve.features.encoders import ENCODER_RATE
from semibreve.tracks.tagging.augment import (
    EQUALISER_KNOT_COUNT,
    MASK_COUNT,
    MAX_EQUALISER_DB,
    MAX_FREQUENCY_MASK_FRACTION,
    MAX_GAIN_DB,
    MAX_TIME_MASK_FRACTION,
    WEAK_STRENGTH,
    make_keep_mask,
    sample_rows,
)

# Resampling changes the tempo and the pitch together.
MAX_SPEED_CHANGE = 0.1
MIN_SNR_DB = 10.0
MAX_SNR_DB = 40.0
NOISE_PATTERN_COUNT = 1 << 16
# The frequency masks cover whole bands of equal width on the mel scale.
MEL_BAND_COUNT = 64

# The uniform random numbers that each transform consumes, in the order that `WaveformAugmenter.__call__` unpacks them.
DRAW_COUNTS = (1, 1, 1, EQUALISER_KNOT_COUNT, 1, 1, 2 * MASK_COUNT, 2 * MASK_COUNT)


class WaveformAugmenter:
    """Random circular crop, speed, gain and equalisation; if strong, also noise, band-stop filters and time masks."""

    def __init__(
        self, sample_count: int, crop_samples: int | None, generator: np.random.Generator, device: torch.device
    ) -> None:
        """Input clips have `sample_count` samples, and a view at most `crop_samples`. `generator` draws the noise."""
        self.sample_count = sample_count
        self.view_length = min(sample_count, crop_samples or sample_count)
        #: The number of uniform random numbers for one view of one clip.
        self.draw_count = sum(DRAW_COUNTS)
        self.sample_indices = torch.arange(self.view_length, dtype=torch.float64, device=device)
        mels = (torch.fft.rfftfreq(self.view_length, 1 / ENCODER_RATE, device=device) / MEL_BREAK_HERTZ).log1p()
        mel_fractions = mels / mels[-1]
        knot_indices = torch.arange(EQUALISER_KNOT_COUNT, device=device).unsqueeze(1)
        self.equaliser_basis = (1 - (mel_fractions * (EQUALISER_KNOT_COUNT - 1) - knot_indices).abs()).relu()
        self.band_indices = (mel_fractions * MEL_BAND_COUNT).long().clamp(max=MEL_BAND_COUNT - 1)
        noise = torch.from_numpy(generator.standard_normal(NOISE_PATTERN_COUNT + self.view_length, np.float32))
        self.noises = noise.to(device).unfold(0, self.view_length, 1)

    def __call__(self, clips: Tensor, draws: Tensor, *, strong: bool) -> Tensor:
        """Map `clips`, shape `(batch, samples, 1)`, to a view, shape `(batch, view_length, 1)`.

        `draws` are uniform in [0, 1), shape `(batch, self.draw_count)`.
        """
        start, speed, gain, knots, noise_draws, level_draws, frequency_draws, time_draws = draws.split(DRAW_COUNTS, 1)
        strength = 1.0 if strong else WEAK_STRENGTH
        rates = 1 + strength * MAX_SPEED_CHANGE * (2 * speed - 1)
        view = self._resample(clips.flatten(1), start * self.sample_count + rates * self.sample_indices)
        gains_db = MAX_GAIN_DB * (2 * gain - 1) + MAX_EQUALISER_DB * (2 * knots - 1) @ self.equaliser_basis
        response = 10 ** (strength * gains_db / 20)
        if strong:
            snr_db = MIN_SNR_DB + level_draws * (MAX_SNR_DB - MIN_SNR_DB)
            view += view.std(1, keepdim=True) * 10 ** (-snr_db / 20) * sample_rows(self.noises, noise_draws)
            band_mask = make_keep_mask(frequency_draws, MEL_BAND_COUNT, MAX_FREQUENCY_MASK_FRACTION)
            response *= band_mask.index_select(1, self.band_indices)
        filtered: Tensor = torch.fft.irfft(torch.fft.rfft(view) * response, self.view_length)
        if strong:
            filtered *= make_keep_mask(time_draws, self.view_length, MAX_TIME_MASK_FRACTION)
        return filtered.unsqueeze(2)

    def _resample(self, waveforms: Tensor, positions: Tensor) -> Tensor:
        """Linear interpolation at fractional `positions`, shape `(batch, view_length)`, wrapping at each clip's end."""
        floors = positions.long()
        left, right = (waveforms.gather(1, (floors + offset) % self.sample_count).float() for offset in (0, 1))
        return left.lerp_(right, positions.frac().float())
