"""Mixing labelled log-mel windows in the power domain, for multi-label training.

A few annotated recordings hold few events and fewer backgrounds. Mixtures put each event before other backgrounds.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from semibreve.features.store import ABSENT, PRESENT, FeatureStore
from semibreve.tracks.tagging.augment import NEPERS_PER_DB
from semibreve.tracks.tagging.windows import WindowLoader

#: The probability of adding a second labelled window, whose classes join the first one's.
OVERLAY_PROBABILITY = 0.25
MAX_OVERLAY_DB = 6.0
#: The probability of adding a window without any class, and the part of it that first subtracts the original one.
BACKGROUND_PROBABILITY = 0.8
SUBTRACTION_PROBABILITY = 0.56
#: The added background's mean level, relative to the loudest frame of a window without a class, and of any other.
EMPTY_BACKGROUND_DB = (-15.0, 15.0)
EVENT_BACKGROUND_DB = (-20.0, -3.0)
#: Spectral subtraction: the factor on the noise estimate, and the fraction of the power that always remains.
OVERSUBTRACTION_FACTOR = 3.0
SPECTRAL_FLOOR = 0.02
#: A band's noise estimate is at most this multiple of the nearest background's.
MAX_NOISE_RATIO = 2.0
MAX_LOG_STRETCH = 0.4
MAX_BACKGROUND_SHIFT_FRACTION = 10 / 64
EQUALISER_KNOT_COUNT = 8
#: An equaliser's largest gain at a knot, and largest tilt at either end, in dB.
FOREGROUND_EQUALISER_DB = (8.0, 8.0)
BACKGROUND_EQUALISER_DB = (10.0, 15.0)

#: Draws a number of labelled windows' indices.
type WindowSampler = Callable[[np.random.Generator, int], np.ndarray]


def merge_targets(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The targets of a mixture: present in either, else unknown in either, else absent."""
    return np.where(np.maximum(first, second) == PRESENT, PRESENT, np.minimum(first, second))


def _compute_lower_tercile(values: Tensor, dim: int) -> Tensor:
    return values.sort(dim).values.narrow(dim, values.shape[dim] // 3, 1)


def subtract_background(power: Tensor, background: Tensor) -> Tensor:
    """Spectral subtraction of stationary noise from `power`. Both have shape `(batch, time, n_mels)`.

    The noise estimate is bounded by the spectrum of `background`, at any level, so that a steady event is kept.
    """
    steady_power = _compute_lower_tercile(power, 1)
    spectrum = background.mean(1, keepdim=True)
    spectrum *= _compute_lower_tercile(steady_power / spectrum, 2)
    noise = torch.minimum(steady_power, MAX_NOISE_RATIO * spectrum)
    return torch.maximum(power - OVERSUBTRACTION_FACTOR * noise, SPECTRAL_FLOOR * power)


class WindowMixer:
    """Reads only `labelled_windows`, which are sorted. Every `power` has shape `(batch, time, n_mels)`."""

    def __init__(self, store: FeatureStore, windows: WindowLoader, labelled_windows: np.ndarray) -> None:
        assert store.targets
        self.windows = windows
        self.frontend = store.frontend
        self.offsets = store.offsets
        self.window_targets = store.targets.window_targets
        self.background_windows = labelled_windows[(self.window_targets[labelled_windows] == ABSENT).all(1)]
        knot_positions = np.linspace(0, EQUALISER_KNOT_COUNT - 1, self.frontend.bands)
        self.equaliser_basis = (1 - np.abs(knot_positions - np.arange(EQUALISER_KNOT_COUNT)[:, np.newaxis])).clip(min=0)

    def _load_power(self, window_indices: np.ndarray) -> Tensor:
        return self.windows[window_indices].float().mul_(NEPERS_PER_DB).exp_()

    def _to_gains(self, decibels: np.ndarray) -> Tensor:
        return self.windows.to_device(np.exp(NEPERS_PER_DB * decibels).astype(np.float32))

    def _stretch_time(self, power: Tensor, generator: np.random.Generator) -> Tensor:
        """Resample the frames about the window's centre, reflecting at its ends."""
        last_frame = power.shape[1] - 1
        rates = np.exp(generator.uniform(-MAX_LOG_STRETCH, MAX_LOG_STRETCH, (len(power), 1)))
        frames = np.round((np.arange(last_frame + 1) - last_frame / 2) * rates + last_frame / 2).astype(np.int64)
        frames = last_frame - np.abs(last_frame - np.abs(frames))
        return power.gather(1, self.windows.to_device(frames).unsqueeze(2).expand_as(power))

    def _shift_bands(self, power: Tensor, generator: np.random.Generator) -> Tensor:
        band_count = power.shape[2]
        max_shift = round(MAX_BACKGROUND_SHIFT_FRACTION * band_count)
        bands = np.arange(band_count) + generator.integers(-max_shift, max_shift + 1, (len(power), 1))
        return power.gather(2, self.windows.to_device(bands.clip(0, band_count - 1)).unsqueeze(1).expand_as(power))

    def _equalise(self, power: Tensor, limits_db: tuple[float, float], generator: np.random.Generator) -> Tensor:
        max_gain_db, max_tilt_db = limits_db
        knots = generator.uniform(-max_gain_db, max_gain_db, (len(power), EQUALISER_KNOT_COUNT))
        knots += generator.uniform(-max_tilt_db, max_tilt_db, (len(power), 1)) * np.linspace(-1, 1, knots.shape[1])
        return power * self._to_gains(knots @ self.equaliser_basis).unsqueeze(1)

    def _subtract_backgrounds(self, power: Tensor, window_indices: np.ndarray, is_selected: np.ndarray) -> None:
        """In place, for each selected row whose nearest window without a class is in its own clip."""
        positions = self.background_windows.searchsorted(window_indices)
        before, after = (self.background_windows.take(positions + offset, mode="clip") for offset in (-1, 0))
        nearest = np.where(np.abs(window_indices - before) < np.abs(after - window_indices), before, after)
        own_clips, nearest_clips = (
            self.offsets.searchsorted(indices, "right") for indices in (window_indices, nearest)
        )
        rows = np.flatnonzero(is_selected & (own_clips == nearest_clips))
        row_indices = self.windows.to_device(rows)
        power[row_indices] = subtract_background(power[row_indices], self._load_power(nearest[rows]))

    def _add_power(self, power: Tensor, rows: np.ndarray, added: Tensor, decibels: np.ndarray) -> None:
        """In place. A frame of `added` with a power of 1 is placed `decibels` above its row's loudest frame."""
        row_indices = self.windows.to_device(rows)
        scales = power[row_indices].sum(2).amax(1) * self._to_gains(decibels)
        power[row_indices] += added * scales.view(-1, 1, 1)

    def _add_backgrounds(
        self, power: Tensor, rows: np.ndarray, targets: np.ndarray, generator: np.random.Generator
    ) -> None:
        added = self._load_power(generator.choice(self.background_windows, len(rows)))
        added = self._stretch_time(self._shift_bands(added, generator), generator)
        added = self._equalise(added, BACKGROUND_EQUALISER_DB, generator)
        is_empty = (targets[rows] == ABSENT).all(1, keepdims=True)
        min_db, max_db = np.where(is_empty, EMPTY_BACKGROUND_DB, EVENT_BACKGROUND_DB).T
        levels_db = generator.uniform(min_db, max_db, len(rows))
        self._add_power(power, rows, added / added.sum(2).mean(1).view(-1, 1, 1), levels_db)

    def mix_windows(
        self, window_indices: np.ndarray, sample_windows: WindowSampler, generator: np.random.Generator
    ) -> tuple[Tensor, np.ndarray]:
        """Return a mixture in decibels for each of `window_indices`, and its targets, shape `(batch, num_classes)`."""
        power = self._load_power(window_indices)
        targets = self.window_targets[window_indices]
        background_draws = generator.random(len(power))
        if has_backgrounds := bool(len(self.background_windows)):
            self._subtract_backgrounds(power, window_indices, background_draws < SUBTRACTION_PROBABILITY)
        power = self._equalise(self._stretch_time(power, generator), FOREGROUND_EQUALISER_DB, generator)

        rows = np.flatnonzero(generator.random(len(power)) < OVERLAY_PROBABILITY)
        partners = sample_windows(generator, len(rows))
        added = self._load_power(partners)
        overlay_db = generator.uniform(-MAX_OVERLAY_DB, MAX_OVERLAY_DB, len(rows))
        self._add_power(power, rows, added / added.sum(2).amax(1).view(-1, 1, 1), overlay_db)
        targets[rows] = merge_targets(targets[rows], self.window_targets[partners])

        if has_backgrounds:
            self._add_backgrounds(power, np.flatnonzero(background_draws < BACKGROUND_PROBABILITY), targets, generator)
        if self.frontend.peak_normalise:
            power /= power.amax((1, 2), keepdim=True)
        return power.log_().div_(NEPERS_PER_DB).clamp_(min=self.frontend.floor_db), targets
