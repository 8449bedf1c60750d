"""The recognisers' log-mel front end. It is causal, so it also works on a stream."""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from semibreve.features.speech_store import SAMPLE_RATE

N_MELS = 40
WIN_LENGTH = 400
HOP_LENGTH = 160
N_FFT = 512
#: The number of samples before its hop that a frame depends on.
LEFT_CONTEXT_SAMPLES = WIN_LENGTH - HOP_LENGTH
MIN_POWER = 1e-5
#: Log power is standardised with these, to a mean near 0 and a standard deviation near 1 at a typical speech level.
MEAN = -4.0
STD = 4.0
SILENCE_VALUE = (torch.tensor(MIN_POWER).log().item() - MEAN) / STD


@cache
def _get_window_and_filterbank(device: torch.device) -> tuple[Tensor, Tensor]:
    # Imported here, because tagging must train without torchaudio on a Python that has no lazy imports.
    import torchaudio

    filterbank = torchaudio.functional.melscale_fbanks(N_FFT // 2 + 1, 60.0, 7600.0, N_MELS, SAMPLE_RATE)
    return torch.hann_window(WIN_LENGTH, device=device), filterbank.to(device)


def compute_log_mel(samples: Tensor, *, has_context: bool = False) -> Tensor:
    """Map `samples` `(..., samples)` to features `(..., time, n_mels)`, with one frame per complete hop.

    With `has_context`, the first `LEFT_CONTEXT_SAMPLES` samples are context. Otherwise the input is zero-padded on the
    left.
    """
    window, filterbank = _get_window_and_filterbank(samples.device)
    padded = samples if has_context else functional.pad(samples, (LEFT_CONTEXT_SAMPLES, 0))
    squares = torch.view_as_real(torch.fft.rfft(padded.unfold(-1, WIN_LENGTH, HOP_LENGTH) * window, N_FFT)).square()
    power: Tensor = (squares[..., 0] + squares[..., 1]) @ filterbank
    return ((power + MIN_POWER).log() - MEAN) / STD
