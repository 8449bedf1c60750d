"""Intrusive (full-reference) speech quality metrics, at 16 kHz.

A metric is NaN only if the reference cannot be scored, or `pesq` is not installed. An output that is silent, or that
makes a metric fail, scores that metric's floor, so that muting a hard clip cannot raise a mean.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

import numpy as np

from semibreve.core.errors import SemibreveError
from semibreve.features.speech_store import SAMPLE_RATE
from semibreve.tracks.enhancement.composites import (
    FRAME_LENGTH,
    MIN_FRAME_SNR_DB,
    MIN_RATING,
    compute_composite_measures,
    compute_frame_snrs,
    split_into_frames,
)

# The ITU's implementation overflows a buffer on recordings with many pauses, so long ones are scored in segments.
PESQ_SEGMENT_SECONDS = 15
MAX_DB = 100
FLOORS = {
    "pesq": 1.0,
    "stoi": 0.0,
    "estoi": 0.0,
    "si_sdr": -float(MAX_DB),
    "segmental_snr": MIN_FRAME_SNR_DB,
    "csig": MIN_RATING,
    "cbak": MIN_RATING,
    "covl": MIN_RATING,
}
QUALITY_METRICS = tuple(FLOORS)


def has_signal(samples: np.ndarray) -> bool:
    """Whether `samples` are finite and not constant: a DC offset is silence too."""
    return bool(samples.size and np.isfinite(samples).all() and np.ptp(samples) > 0)


def _score_with_floor(
    compute_score: Callable[[np.ndarray, np.ndarray], float], clean: np.ndarray, estimate: np.ndarray, floor: float
) -> float:
    """Return `compute_score(clean, estimate)`. On failure: `floor`, or NaN if `clean` also fails against itself."""
    if not has_signal(clean):
        return math.nan
    if has_signal(estimate) and math.isfinite(score := compute_score(clean, estimate)):
        return score
    return floor if math.isfinite(compute_score(clean, clean)) else math.nan


def _run_pesq(clean: np.ndarray, estimate: np.ndarray) -> float:
    import pesq

    # Error codes are negative.
    score = float(pesq.pesq(SAMPLE_RATE, clean, estimate, "wb", pesq.PesqError.RETURN_VALUES))
    return score if score > 0 else math.nan


def compute_pesq(clean: np.ndarray, estimate: np.ndarray) -> float:
    if not find_spec("pesq") or not has_signal(clean):
        return math.nan
    segment_count = math.ceil(len(clean) / SAMPLE_RATE / PESQ_SEGMENT_SECONDS)
    segments = zip(np.array_split(clean, segment_count), np.array_split(estimate, segment_count), strict=True)
    results = [_score_with_floor(_run_pesq, *pair, FLOORS["pesq"]) for pair in segments]
    scores = [result for result in results if not math.isnan(result)]
    return float(np.mean(scores)) if scores else math.nan


def _run_pystoi(clean: np.ndarray, estimate: np.ndarray, *, extended: bool) -> float:
    import pystoi

    # With too few speech frames, pystoi warns and still returns a score.
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        try:
            # Rounding removes the effect of pystoi's random dither.
            return round(float(pystoi.stoi(clean, estimate, SAMPLE_RATE, extended)), 9)
        except (RuntimeWarning, ValueError):
            return math.nan


def compute_stoi(clean: np.ndarray, estimate: np.ndarray, *, extended: bool) -> float:
    floor = FLOORS["estoi" if extended else "stoi"]
    return _score_with_floor(partial(_run_pystoi, extended=extended), clean, estimate, floor)


def compute_si_sdr(clean: np.ndarray, estimate: np.ndarray) -> float:
    clean = clean - clean.mean()
    estimate = estimate - estimate.mean()
    target = clean * (clean @ estimate) / (clean @ clean + 1e-30)
    ratio = (target @ target) / (((estimate - target) ** 2).sum() + 1e-30)
    return float(np.clip(10 * np.log10(ratio + 1e-30), -MAX_DB, MAX_DB))


def speech_quality(clean: np.ndarray, other: np.ndarray) -> dict[str, float]:
    """Return PESQ, STOI, eSTOI, SI-SDR, segmental SNR, CSIG, CBAK and COVL, by metric name.

    `clean` is the reference and `other` the estimate: time-aligned 16 kHz waveforms of the same shape `(samples,)`. A
    metric is NaN if it cannot be computed on the reference.
    """
    clean = np.asarray(clean, np.float64)
    other = np.asarray(other, np.float64)
    if clean.ndim != 1 or clean.shape != other.shape:
        raise SemibreveError(
            f"clean and other must be 1-D arrays of equal length, but have shapes {clean.shape} and {other.shape}."
        )
    scores = dict.fromkeys(QUALITY_METRICS, math.nan)
    if len(clean) < 2 * FRAME_LENGTH or not has_signal(clean):
        return scores
    pesq = compute_pesq(clean, other)
    scores |= {
        "pesq": pesq,
        "stoi": compute_stoi(clean, other, extended=False),
        "estoi": compute_stoi(clean, other, extended=True),
    }
    names = ["si_sdr", "segmental_snr"]
    if not math.isnan(pesq):
        names += ["csig", "cbak", "covl"]
    computed = {}
    if has_signal(other):
        frames = split_into_frames(clean), split_into_frames(other)
        computed = {"si_sdr": compute_si_sdr(clean, other), "segmental_snr": float(compute_frame_snrs(*frames).mean())}
        computed |= {} if math.isnan(pesq) else compute_composite_measures(*frames, pesq)
    return scores | {
        name: computed[name] if math.isfinite(computed.get(name, math.nan)) else FLOORS[name] for name in names
    }
