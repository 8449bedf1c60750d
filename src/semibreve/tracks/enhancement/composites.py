"""The composite measures CSIG, CBAK and COVL and their components, at 16 kHz.

They follow Y. Hu and P. C. Loizou, "Evaluation of Objective Quality Measures for Speech Enhancement", 2008.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from semibreve.features.speech_store import SAMPLE_RATE

FRAME_LENGTH = 480
HOP_LENGTH = 120
N_FFT = 1024
LPC_ORDER = 16
WINDOW = np.hanning(FRAME_LENGTH + 2)[1:-1]
EPSILON = np.finfo(np.float64).eps
TRIMMED_MEAN_FRACTION = 0.95
MIN_FRAME_SNR_DB = -10.0
MAX_FRAME_SNR_DB = 35.0
MIN_RATING = 1.0
MAX_RATING = 5.0
# Klatt's 25 critical bands, in Hz. Each is centred one width above the last.
BANDWIDTHS_HZ = np.array(
    [
        *[70] * 7,
        *(77.3724, 86.0056, 95.3398, 105.411, 116.256, 127.914, 140.423, 153.823, 168.154),
        *(183.457, 199.776, 217.153, 235.631, 255.255, 276.072, 298.126, 321.465, 346.136),
    ]
)
BAND_CENTRES_HZ = 50 + BANDWIDTHS_HZ.cumsum() - BANDWIDTHS_HZ
GLOBAL_PEAK_DB = 20
LOCAL_PEAK_DB = 1


def split_into_frames(samples: np.ndarray) -> np.ndarray:
    """Return Hann-windowed frames `(frames, FRAME_LENGTH)`, which are the input of every other function here."""
    return np.asarray(
        sliding_window_view(samples.astype(np.float64) + EPSILON, FRAME_LENGTH)[::HOP_LENGTH][:-1] * WINDOW
    )


def _compute_trimmed_mean(values: np.ndarray) -> float:
    return float(np.sort(values)[: round(TRIMMED_MEAN_FRACTION * len(values))].mean())


def compute_frame_snrs(reference: np.ndarray, estimate: np.ndarray) -> np.ndarray:
    """Return each frame's clipped SNR in dB, of shape `(frames,)`. Their mean is the segmental SNR."""
    ratios = (reference**2).sum(1) / (((reference - estimate) ** 2).sum(1) + EPSILON)
    return np.asarray((10 * np.log10(ratios + EPSILON)).clip(MIN_FRAME_SNR_DB, MAX_FRAME_SNR_DB))


def _compute_lpc(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each frame's autocorrelation matrix and LPC prediction-error filter."""
    lags = np.arange(LPC_ORDER + 1)
    correlations = np.stack(
        [np.einsum("ft,ft->f", frames[:, lag:], frames[:, : FRAME_LENGTH - lag]) for lag in lags], 1
    )
    correlations[:, 0] *= 1 + 1e-12
    matrices = correlations[:, np.abs(lags - lags[:, None])]
    coefficients = np.linalg.solve(matrices[:, 1:, 1:], matrices[:, 1:, :1])[..., 0]
    return matrices, np.column_stack([np.ones(len(frames)), -coefficients])


def compute_log_likelihood_ratio(reference: np.ndarray, estimate: np.ndarray) -> float:
    (matrices, reference_filters) = _compute_lpc(reference)
    (_, estimate_filters) = _compute_lpc(estimate)
    errors = [
        np.einsum("fi,fij,fj->f", filters, matrices, filters) for filters in (estimate_filters, reference_filters)
    ]
    return _compute_trimmed_mean(np.log(np.maximum(errors[0] / errors[1], 1)))


def _compute_spectral_slopes(frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the spectral slopes between adjacent bands, and their weights, which are highest near spectral peaks."""
    offsets = (np.arange(N_FFT // 2)[:, None] - np.floor(BAND_CENTRES_HZ * N_FFT / SAMPLE_RATE)) / (
        BANDWIDTHS_HZ * N_FFT / SAMPLE_RATE
    )
    filters = np.exp(-11 * offsets**2) * BANDWIDTHS_HZ[0] / BANDWIDTHS_HZ
    power = np.abs(np.fft.rfft(frames, N_FFT)[:, :-1]) ** 2
    decibels = 10 * np.log10((power @ (filters * (filters > np.exp(-30 / 4.606)))).clip(min=1e-10))
    slopes = np.diff(decibels)
    band_levels = decibels[:, :-1]
    band_indices = np.arange(slopes.shape[1])
    is_rising = slopes > 0
    # On a rising slope, the reference implementation stops one band before the peak. Reported scores use it.
    next_peak = np.minimum.accumulate(np.where(is_rising, len(band_indices), band_indices)[:, ::-1], 1)[:, ::-1] - 1
    previous_peak = np.maximum.accumulate(np.where(is_rising, band_indices, -1), 1) + 1
    peak_levels = np.take_along_axis(decibels, np.where(is_rising, next_peak, previous_peak), 1)
    global_weights = GLOBAL_PEAK_DB / (GLOBAL_PEAK_DB + decibels.max(1, keepdims=True) - band_levels)
    return slopes, global_weights * LOCAL_PEAK_DB / (LOCAL_PEAK_DB + peak_levels - band_levels)


def compute_weighted_spectral_slope(reference: np.ndarray, estimate: np.ndarray) -> float:
    (slopes, weights) = _compute_spectral_slopes(reference)
    (estimate_slopes, estimate_weights) = _compute_spectral_slopes(estimate)
    return _compute_trimmed_mean(np.average((slopes - estimate_slopes) ** 2, 1, weights + estimate_weights))


def compute_composite_measures(reference: np.ndarray, estimate: np.ndarray, pesq: float) -> dict[str, float]:
    """Return CSIG, CBAK and COVL, from the frames of both signals and their PESQ score."""
    llr = compute_log_likelihood_ratio(reference, estimate)
    wss = compute_weighted_spectral_slope(reference, estimate)
    ratings = {
        "csig": 3.093 - 1.029 * llr + 0.603 * pesq - 0.009 * wss,
        "cbak": 1.634 + 0.478 * pesq - 0.007 * wss + 0.063 * compute_frame_snrs(reference, estimate).mean(),
        "covl": 1.594 + 0.805 * pesq - 0.512 * llr - 0.007 * wss,
    }
    return {name: float(np.clip(rating, MIN_RATING, MAX_RATING)) for name, rating in ratings.items()}
