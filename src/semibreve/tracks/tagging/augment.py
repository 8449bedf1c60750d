"""Weak and strong augmentation of a batch of log-mel spectrograms, on the device.

A view is a pure function of its clips and a row of uniform random numbers for each, so it is the same on any device.
"""

import math

import numpy as np
import torch
from torch import Tensor

# Scales the weak view's time stretch, frequency shift, gain and equalisation.
WEAK_STRENGTH = 0.3
MAX_TIME_STRETCH = 0.2
MAX_SHIFT_BANDS = 3
EQUALISER_KNOT_COUNT = 5
MAX_EQUALISER_DB = 6.0
MAX_GAIN_DB = 8.0
JITTER_STD_DB = 1.5
JITTER_PATTERN_COUNT = 1 << 16
# How far the background's peak is below the view's.
MIN_BACKGROUND_ATTENUATION_DB = 15.0
MAX_BACKGROUND_ATTENUATION_DB = 55.0
# A crop around a loud frame keeps that frame at least this fraction of its length from either end.
CROP_MARGIN_FRACTION = 0.15
# The fractional part of a uniform number times this is a second, nearly independent one.
DRAW_RESOLUTION = 4096
# SpecAugment: the masks on each axis, and their maximum widths as fractions of the axis.
MASK_COUNT = 2
MAX_FREQUENCY_MASK_FRACTION = 10 / 64
MAX_TIME_MASK_FRACTION = 0.15
NEPERS_PER_DB = math.log(10) / 10
MAX_NEPERS = 80

# The uniform random numbers that each transform consumes, in the order that `Augmenter.__call__` unpacks them.
DRAW_COUNTS = (1, 1, 1, 1, EQUALISER_KNOT_COUNT, 1, 1, 1, 2 * MASK_COUNT, 2 * MASK_COUNT)


def make_keep_mask(draws: Tensor, size: int, max_fraction: float) -> Tensor:
    """From `draws`, shape `(batch, 2 * MASK_COUNT)`, to shape `(batch, size)`: 0 where masked, and 1 elsewhere."""
    width, start = draws.unsqueeze(-1).chunk(2, dim=1)
    width = (width * (max_fraction * size + 1)).floor()
    start = (start * (size - width + 1)).floor()
    positions = torch.arange(size, device=draws.device)
    return ((positions < start) | (positions >= start + width)).all(1).float()


def sample_rows(rows: Tensor, draws: Tensor) -> Tensor:
    return rows.index_select(0, (draws.squeeze(1) * len(rows)).long().clamp(max=len(rows) - 1))


class Augmenter:
    """Random crop, time stretch, frequency shift, gain and equalisation; if strong, also noise and SpecAugment."""

    def __init__(
        self,
        frame_count: int,
        backgrounds: Tensor,
        mask_db: float | None,
        generator: np.random.Generator,
        crop_frames: int | None,
        *,
        prefers_loud_frames: bool = False,
    ) -> None:
        """`backgrounds` holds each training window's mean spectrum, shape `(windows, n_mels)`.

        Input clips have `frame_count` frames. Masks are filled with `mask_db`, or with None the view's mean.
        `generator` draws the jitter noise. A view has at most `crop_frames` frames. With `prefers_loud_frames`, it
        contains a frame that is sampled by its amplitude.
        """
        device = backgrounds.device
        self.frame_count = frame_count
        self.band_count = backgrounds.shape[1]
        self.mask_db = mask_db
        self.prefers_loud_frames = prefers_loud_frames
        #: The number of uniform random numbers for one view of one clip.
        self.draw_count = sum(DRAW_COUNTS)
        self.backgrounds = backgrounds - backgrounds.amax(1, keepdim=True)
        self.frame_indices = torch.arange(min(frame_count, crop_frames or frame_count), device=device)
        self.band_indices = torch.arange(self.band_count, device=device)
        knot_indices = torch.arange(EQUALISER_KNOT_COUNT, device=device).unsqueeze(1)
        band_positions = torch.linspace(0, EQUALISER_KNOT_COUNT - 1, self.band_count, device=device)
        self.equaliser_basis = (1 - (band_positions - knot_indices).abs()).relu()
        # Slices of one precomputed vector replace fresh noise, which would cost more than the rest of a view.
        view_size = len(self.frame_indices) * self.band_count
        noise = torch.from_numpy(generator.standard_normal(JITTER_PATTERN_COUNT + view_size, np.float32)).to(device)
        self.jitters = (JITTER_STD_DB * noise).unfold(0, view_size, 1)

    def __call__(self, clips: Tensor, draws: Tensor, *, strong: bool) -> Tensor:
        """Map `clips`, shape `(batch, time, n_mels)`, to a view, shape `(batch, min(time, crop_frames), n_mels)`.

        `draws` are uniform in [0, 1), shape `(batch, self.draw_count)`.
        """
        start, stretch, shift, gain, knots, *background_draws, frequency_draws, time_draws = draws.split(
            DRAW_COUNTS, dim=1
        )
        strength = 1.0 if strong else WEAK_STRENGTH
        stretch_rate = 1 + strength * MAX_TIME_STRETCH * (2 * stretch - 1)
        first_frames = self._sample_crop_starts(clips, start) if self.prefers_loud_frames else start * self.frame_count
        view = self._interpolate_frames(clips, first_frames + stretch_rate * self.frame_indices)
        shifted_bands = self.band_indices + (strength * MAX_SHIFT_BANDS * (2 * shift - 1)).round().long()
        view = view.gather(2, shifted_bands.clamp(0, self.band_count - 1).unsqueeze(1).expand_as(view))
        band_gains_db = MAX_GAIN_DB * (2 * gain - 1) + MAX_EQUALISER_DB * (2 * knots - 1) @ self.equaliser_basis
        view += strength * band_gains_db.unsqueeze(1)
        if not strong:
            return view
        view = self._add_background(view, *background_draws)
        return self._apply_spec_augment(view, frequency_draws, time_draws)

    def _sample_crop_starts(self, clips: Tensor, draws: Tensor) -> Tensor:
        """Return the first frame of a crop around a frame that is sampled by its amplitude, shape `(batch, 1)`."""
        levels_db = clips.amax(2).float()
        amplitudes = ((levels_db - levels_db.amax(1, keepdim=True)) * (NEPERS_PER_DB / 2)).exp()
        # A cumulative sum of floats is not deterministic on CUDA.
        cumulative_weights = (amplitudes * DRAW_RESOLUTION).long().cumsum(1)
        thresholds = (draws * DRAW_RESOLUTION).frac() * cumulative_weights[:, -1:]
        anchor_frames = (cumulative_weights <= thresholds).sum(1, keepdim=True)
        offsets = (CROP_MARGIN_FRACTION + (1 - 2 * CROP_MARGIN_FRACTION) * draws) * len(self.frame_indices)
        return (anchor_frames - offsets) % self.frame_count

    def _interpolate_frames(self, clips: Tensor, positions: Tensor) -> Tensor:
        """Linear interpolation at fractional frame `positions`, shape `(batch, time)`, wrapping at each clip's end."""
        frames = clips.flatten(0, 1)
        clip_offsets = torch.arange(0, len(frames), self.frame_count, device=clips.device).unsqueeze(1)
        floors = positions.long()
        neighbour_indices = ((clip_offsets + (floors + offset) % self.frame_count).flatten() for offset in (0, 1))
        left, right = (frames.index_select(0, indices).float() for indices in neighbour_indices)
        return left.lerp_(right, positions.frac().view(-1, 1)).view(len(clips), -1, self.band_count)

    def _add_background(
        self, view: Tensor, spectrum_draws: Tensor, level_draws: Tensor, jitter_draws: Tensor
    ) -> Tensor:
        """Add a random training window's mean spectrum to `view`, in place and in the power domain."""
        spectra = sample_rows(self.backgrounds, spectrum_draws)
        attenuation_range_db = MAX_BACKGROUND_ATTENUATION_DB - MIN_BACKGROUND_ATTENUATION_DB
        attenuation_db = MIN_BACKGROUND_ATTENUATION_DB + level_draws * attenuation_range_db
        background = (spectra + view.amax((1, 2)).unsqueeze(1) - attenuation_db).unsqueeze(1)
        jitter = sample_rows(self.jitters, jitter_draws).view_as(view)
        log_ratio = jitter.add_(background).sub_(view).mul_(NEPERS_PER_DB)
        # Several times as fast as torch.logaddexp.
        return view.add_(log_ratio.clamp_(-MAX_NEPERS, MAX_NEPERS).exp_().add_(1).log_(), alpha=1 / NEPERS_PER_DB)

    def _apply_spec_augment(self, view: Tensor, frequency_draws: Tensor, time_draws: Tensor) -> Tensor:
        """Frequency and time masking, in place."""
        frequency_mask = make_keep_mask(frequency_draws, self.band_count, MAX_FREQUENCY_MASK_FRACTION)
        time_mask = make_keep_mask(time_draws, len(self.frame_indices), MAX_TIME_MASK_FRACTION)
        fill_db = view.mean((1, 2), keepdim=True) if self.mask_db is None else self.mask_db
        return view.sub_(fill_db).mul_(frequency_mask.unsqueeze(1)).mul_(time_mask.unsqueeze(2)).add_(fill_db)
