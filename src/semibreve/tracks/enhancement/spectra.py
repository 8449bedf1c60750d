"""The enhancers' STFT: `n_fft=512`, a 32 ms Hamming window and a 16 ms hop."""

import torch
from torch import Tensor
from torch.nn import functional

N_FFT = 512
HOP_LENGTH = 256
N_BINS = 257
#: Inputs are normalised to this RMS, so that results are independent of a recording's gain.
TARGET_RMS = 0.08
COMPRESSION_EXPONENT = 0.3
COMPLEX_WEIGHT = 0.65


def _make_window(like: Tensor) -> Tensor:
    return torch.hamming_window(N_FFT, device=like.device)


def compute_stft(samples: Tensor) -> Tensor:
    """Map `(batch, samples)` to complex `(batch, frames, bins)`. The length must be a multiple of `HOP_LENGTH`."""
    spectra: Tensor = torch.fft.rfft(
        functional.pad(samples, (HOP_LENGTH, HOP_LENGTH)).unfold(1, N_FFT, HOP_LENGTH) * _make_window(samples)
    )
    return spectra


def compute_istft(spectra: Tensor) -> Tensor:
    """Map complex `(batch, frames, bins)` to `(batch, samples)` by overlap-add."""
    window = _make_window(spectra)
    first_halves, second_halves = (torch.fft.irfft(spectra, N_FFT) * window).chunk(2, 2)
    samples: Tensor = (first_halves[:, 1:] + second_halves[:, :-1]) / window.square().view(2, HOP_LENGTH).sum(0)
    return samples.flatten(1)


def compute_magnitudes(spectra: Tensor) -> Tensor:
    """Equivalent to `spectra.abs()`, but several times faster and differentiable at zero."""
    squares = torch.view_as_real(spectra).square()
    return (squares[..., 0] + squares[..., 1] + 1e-12).sqrt()


def compress_spectra(spectra: Tensor) -> Tensor:
    """Power-law compression: concatenate magnitudes, real and imaginary parts into `(batch, frames, 3 * bins)`."""
    magnitude = compute_magnitudes(spectra) + 1e-4
    compressed_magnitude = 2 * magnitude**COMPRESSION_EXPONENT
    return torch.cat(
        [
            compressed_magnitude,
            *(part * (COMPLEX_WEIGHT * compressed_magnitude / magnitude) for part in (spectra.real, spectra.imag)),
        ],
        2,
    )


def compute_rms_scale(samples: Tensor) -> Tensor:
    """Return the divisor `(batch, 1)` that normalises each waveform of `samples` to `TARGET_RMS`."""
    return (samples.square().mean(1, keepdim=True) + 1e-14).sqrt() / TARGET_RMS
