"""Log-mel spectrograms for tagging."""

import warnings

import torch
import torchaudio

from semibreve.features.config import Frontend

# A window with a lower peak power, such as digital silence, is scaled as if it had this one.
MIN_PEAK_POWER = 1e-20


class LogMel:
    """torchaudio's default mel spectrogram in decibels, without its redundant square root and squaring."""

    def __init__(self, frontend: Frontend) -> None:
        self.frontend = frontend
        self.window = torch.hann_window(frontend.fft)
        max_frequency = frontend.max_frequency or frontend.sample_rate // 2
        with warnings.catch_warnings(action="ignore"):  # Bands narrower than a bin stay at the floor.
            self.filters = torchaudio.functional.melscale_fbanks(
                frontend.fft // 2 + 1, 0.0, max_frequency, frontend.bands, frontend.sample_rate
            )

    def _compute_power(self, windows: torch.Tensor) -> torch.Tensor:
        """Map shape `(batch, samples)` to a power spectrogram of shape `(batch, time, n_fft // 2 + 1)`."""
        n_fft = self.frontend.fft
        pooling = self.frontend.pooling
        frames = self.frontend.frames
        padded = torch.nn.functional.pad(windows, (n_fft // 2, n_fft // 2), mode="reflect")
        spectra = torch.fft.rfft(padded.unfold(1, n_fft, self.frontend.hop)[:, : frames * pooling] * self.window)
        squares = torch.view_as_real(spectra).square_()
        if pooling > 1:
            squares = squares.unflatten(1, (frames, pooling)).mean(2)
        return squares[..., 0] + squares[..., 1]

    def __call__(self, windows: torch.Tensor) -> torch.Tensor:
        """Map shape `(batch, [channels,] samples)` to the channels' mean power in dB: `(batch, time, n_mels)`."""
        windows = windows.reshape(len(windows), -1, windows.shape[-1])
        first_channel, *other_channels = windows.unbind(1)
        power = self._compute_power(first_channel)
        for channel in other_channels:
            power += self._compute_power(channel)
        if other_channels:
            power /= windows.shape[1]
        # One product per window, so that a clip's features do not depend on its neighbours in the batch.
        mel = torch.bmm(power, self.filters.expand(len(power), -1, -1))
        if self.frontend.peak_normalise:
            mel /= mel.amax((1, 2), keepdim=True).clamp_(min=MIN_PEAK_POWER)
        return mel.clamp_(min=10 ** (self.frontend.floor_db / 10)).log10_().mul_(10)
