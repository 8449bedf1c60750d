"""Audio fingerprints that are invariant to gain, trimming, resampling and moderate lossy coding.

Anchors are local maxima of the energy envelope, so two copies choose the same instants wherever each was cut. An
anchor's hash is the sign of the spectrum's difference along time and frequency (J. Haitsma and T. Kalker, "A Highly
Robust Audio Fingerprinting System", ISMIR 2002). It is taken on log power, so that it depends on the noise floor as
much as on the signal: two similar calls differ, and two copies of one do not.
"""

import numpy as np
import soxr
from numpy.lib.stride_tricks import as_strided

SAMPLE_RATE = 8_000
FRAME_LENGTH = 256
ENVELOPE_LENGTH, ENVELOPE_HOP = 128, 16
#: An anchor is the maximum of the envelope within this many hops on either side.
ANCHOR_RADIUS = 10
#: The envelope is divided by its values this many hops before and after.
TREND_DISTANCE = 4
WORD_COUNT = 3
#: Adjacent bins are correlated under a Hann window, so a bit compares bins that are BIN_DISTANCE apart.
FIRST_BIN, BIN_DISTANCE = 6, 3
#: The samples on either side of an anchor that determine it and its hash.
CONTEXT_LENGTH = FRAME_LENGTH + 2 * ENVELOPE_HOP

#: `position` counts samples at SAMPLE_RATE from the start of the clip. `peak_bin` is the strongest FFT bin.
ANCHOR = np.dtype(
    [("position", np.int32), ("amplitude", np.float32), ("peak_bin", np.int32), ("words", np.uint32, WORD_COUNT)]
)
NO_ANCHORS = np.zeros(0, ANCHOR)

_FRAME_WINDOW = np.hanning(FRAME_LENGTH).astype(np.float32)
_ENVELOPE_TAPS = np.hanning(ENVELOPE_LENGTH).astype(np.float32).reshape(-1, ENVELOPE_HOP)


def _compute_envelope(samples: np.ndarray) -> np.ndarray:
    """Hann-weighted energy per hop, as a polyphase filter. Value `i` starts at sample `i * ENVELOPE_HOP`."""
    power = np.square(samples[: len(samples) - len(samples) % ENVELOPE_HOP])
    phases = _ENVELOPE_TAPS @ power.reshape(-1, ENVELOPE_HOP).T
    tap_count, hop_count = phases.shape
    tap_stride, hop_stride = phases.strides
    diagonals = as_strided(phases, (tap_count, hop_count - tap_count + 1), (tap_stride + hop_stride, hop_stride))
    return np.asarray(diagonals.sum(0))


def _compute_sliding_maximum(values: np.ndarray) -> np.ndarray:
    """The maximum of non-negative `values` within ANCHOR_RADIUS of each. SciPy's takes longer to import than to run."""
    padded = np.zeros(len(values) + 2 * ANCHOR_RADIUS, np.float32)
    padded[ANCHOR_RADIUS:-ANCHOR_RADIUS] = values
    return np.asarray(np.ndarray((2 * ANCHOR_RADIUS + 1, len(values)), np.float32, padded, 0, (4, 4)).max(0))


def find_anchors(samples: np.ndarray) -> np.ndarray:
    """The `ANCHOR` records of mono float32 `samples` at SAMPLE_RATE. Silence has none."""
    if len(samples) <= 2 * CONTEXT_LENGTH:
        return NO_ANCHORS
    # Pre-emphasis keeps rumble and mains hum from choosing the anchors.
    samples = samples[1:] - samples[:-1]
    envelope = _compute_envelope(samples)
    # Dividing by the neighbours removes the trend: a decaying sound would otherwise have one maximum only.
    level = envelope + 1e-30
    contrast = np.zeros_like(level)
    centre = level[TREND_DISTANCE:-TREND_DISTANCE]
    contrast[TREND_DISTANCE:-TREND_DISTANCE] = centre / (level[: -2 * TREND_DISTANCE] + level[2 * TREND_DISTANCE :])
    margin = (CONTEXT_LENGTH - ENVELOPE_LENGTH // 2) // ENVELOPE_HOP
    is_peak = contrast == _compute_sliding_maximum(contrast)
    is_peak[1:] &= contrast[1:] > contrast[:-1]
    peaks = is_peak[margin:-margin].nonzero()[0] + margin
    rise, fall = contrast[peaks] - contrast[peaks - 1], contrast[peaks] - contrast[peaks + 1]
    # Parabolic interpolation locates a peak between two hops.
    positions = ((peaks + rise / (rise + fall) - 0.5) * ENVELOPE_HOP).astype(np.int32) + ENVELOPE_LENGTH // 2
    spans = np.ndarray((len(samples) - 2 * FRAME_LENGTH + 1, 2 * FRAME_LENGTH), np.float32, samples, 0, (4, 4))
    frames = spans[positions - FRAME_LENGTH].reshape(-1, 2, FRAME_LENGTH) * _FRAME_WINDOW
    magnitudes = np.abs(np.fft.rfft(frames)) + 1e-20
    change = (magnitudes[:, 1] / magnitudes[:, 0])[:, FIRST_BIN : FIRST_BIN + 32 * WORD_COUNT + BIN_DISTANCE]
    anchors = np.empty(len(peaks), ANCHOR)
    anchors["position"] = positions
    anchors["amplitude"] = np.sqrt(envelope[peaks])
    anchors["peak_bin"] = magnitudes.sum(1).argmax(1)
    anchors["words"] = np.packbits(change[:, BIN_DISTANCE:] > change[:, :-BIN_DISTANCE], axis=1).view(np.uint32)
    return anchors


class Fingerprinter:
    """Computes the anchors of one clip from consecutive mono blocks, in memory proportional to a block."""

    def __init__(self, sample_rate: int) -> None:
        is_resampled = sample_rate != SAMPLE_RATE
        self.resampler = soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1) if is_resampled else None
        self.pending: np.ndarray | None = None
        self.overlap = np.zeros(0, np.float32)
        self.offset = 0
        self.parts: list[np.ndarray] = []

    def update(self, block: np.ndarray) -> None:
        # One block is held back, so that a short clip takes a single pass.
        if self.pending is not None:
            self._process_block(self.pending, is_last=False)
        self.pending = block

    def compute(self) -> np.ndarray:
        """The clip's `ANCHOR` records, sorted by position."""
        if self.pending is None:
            return NO_ANCHORS
        self._process_block(self.pending, is_last=True)
        return self.parts[0] if len(self.parts) == 1 else np.concatenate(self.parts, dtype=ANCHOR)

    def _process_block(self, block: np.ndarray, *, is_last: bool) -> None:
        samples = self.resampler.resample_chunk(block, last=is_last) if self.resampler else block
        if len(self.overlap):
            samples = np.concatenate([self.overlap, samples])
        anchors = find_anchors(samples)
        anchors["position"] += self.offset
        self.parts.append(anchors)
        consumed = max(0, len(samples) - 2 * CONTEXT_LENGTH)
        self.overlap = samples[consumed:]
        self.offset += consumed
