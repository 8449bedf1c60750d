"""Feature settings, and the defaults that are derived from the data."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from semibreve.core.config import Count, Positive
from semibreve.core.errors import SemibreveError
from semibreve.features.encoders import (
    ENCODER_HOP,
    ENCODER_RATE,
    ENCODER_WINDOW,
    ENCODERS,
    FILTER_BANK_HOP,
    MAX_ENCODER_SECONDS,
    WAVEFORM_KINDS,
    InputKind,
    read_encoder_spec,
)

STANDARD_CLIP_SECONDS = (0.25, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 5.0, 6.0, 8.0, 10.0)
MAX_FFT_WINDOW_SECONDS = 0.05
# Short clips get a shorter FFT, of at most this fraction of a clip, but never a shorter one than `MIN_REDUCED_FFT`.
MAX_FFT_CLIP_FRACTION = 0.05
MIN_REDUCED_FFT = 256
TARGET_FRAMES = 64
MAX_POOLING = 4
SETTING_RANGES = {"sample_rate": (1_000, 768_000), "clip_seconds": (0.05, 60), "bands": (8, 512), "fft": (16, 65_536)}
MIN_FRAMES, MAX_FRAMES = 8, 20_000
# The break frequency of the mel scale.
MEL_BREAK_HERTZ = 700
# A labelled clip is an outlier if it is this many times as long as `find_typical_duration` of its dataset.
OUTLIER_DURATION_RATIO = 2


def find_typical_duration(durations: Sequence[float]) -> float:
    """Return the 90th percentile, but never the single longest of three or more durations."""
    index = int(0.9 * len(durations))
    return sorted(durations)[min(index, len(durations) - 2) if len(durations) > 2 else index]


def find_longest_duration(durations: Sequence[float]) -> float:
    """Return the longest duration that is not an outlier."""
    limit = OUTLIER_DURATION_RATIO * find_typical_duration(durations)
    return max(duration for duration in durations if duration <= limit)


def choose_fft_size(sample_rate: int, clip_seconds: float) -> int:
    """Return the default FFT size in samples, a power of two."""
    reduced_samples = max(MIN_REDUCED_FFT, MAX_FFT_CLIP_FRACTION * clip_seconds * sample_rate)
    return 1 << math.floor(math.log2(min(MAX_FFT_WINDOW_SECONDS * sample_rate, reduced_samples)))


@dataclass(frozen=True)
class FeatureSettings:
    """The recipe's feature settings. A value of None is derived from the data."""

    sample_rate: Count | None
    clip_seconds: Positive | None
    #: The number of mel bands (`n_mels`).
    bands: Count
    #: The FFT size in samples (`n_fft`).
    fft: Count | None
    #: The STFT stride in samples (`hop_length`).
    hop: Count | None
    #: The number of STFT frames that are averaged into one feature frame.
    pooling: Count | None
    #: The lower clamp of the log-mel values.
    floor_db: float
    #: Whether log-mel values, and `floor_db`, are relative to each window's peak. An `encoder` ignores it.
    peak_normalise: bool
    #: A pretrained encoder to use instead of log-mel features. It overrides `sample_rate`, `bands`, `fft` and `hop`.
    #: It is one of `ENCODERS`, a Hugging Face name or a directory. Planning pins the last two to a revision.
    encoder: str | None
    #: Whether `encoder` trains. The features are then its inputs, and not its embeddings.
    fine_tune: bool
    #: The only channel to read, counted from 1. None averages the power of all channels.
    channel: Count | None

    def __post_init__(self) -> None:
        if self.fine_tune and not self.encoder:
            raise SemibreveError("fine_tune=true needs an encoder. Use the fine_tuned recipe.")
        if self.encoder and (self.clip_seconds or 0) > MAX_ENCODER_SECONDS:
            raise SemibreveError(
                f"With encoder={self.encoder}, clip_seconds must be at most {MAX_ENCODER_SECONDS}, "
                f"not {self.clip_seconds:g}."
            )
        for name, (minimum, maximum) in SETTING_RANGES.items():
            if (value := getattr(self, name)) is not None and not minimum <= value <= maximum:
                raise SemibreveError(f"{name} must be from {minimum:,} to {maximum:,}, not {value:,}.")
        if not -300 <= self.floor_db <= 100:
            raise SemibreveError(f"floor_db must be from -300 to 100, not {self.floor_db:g}.")
        if self.peak_normalise and self.floor_db >= 0:
            raise SemibreveError(f"With peak_normalise=true, floor_db must be negative, not {self.floor_db:g}.")

    def resolve(self, sample_rates: Sequence[int], durations: Sequence[float], *, detects: bool = False) -> Frontend:
        """Return the `Frontend`, deriving unset values from labelled clips' `sample_rates` and `durations` (s).

        With `detects`, a window has at most `TARGET_FRAMES` frames, so that no crop of that length loses its event.
        """
        rate = ENCODER_RATE if self.encoder else self.sample_rate or statistics.median_low(sample_rates)
        seconds = self.clip_seconds
        if seconds is None:
            typical_duration = find_typical_duration(durations)
            seconds = next(
                (candidate for candidate in STANDARD_CLIP_SECONDS if typical_duration <= 1.05 * candidate),
                STANDARD_CLIP_SECONDS[-1],
            )
        samples = round(seconds * rate)
        fft = ENCODER_WINDOW if self.encoder else self.fft or choose_fft_size(rate, seconds)
        hop = ENCODER_HOP if self.encoder else self.hop or fft // 4
        pooling = self.pooling or max(1, min(MAX_POOLING, round(samples / hop / TARGET_FRAMES)))
        if detects and not self.pooling:
            pooling = (1 + samples // hop) // (TARGET_FRAMES + 1) + 1
            if not (self.hop or self.encoder or pooling % 2):
                # Hann frames at half overlap still cover every sample, with half the FFTs.
                hop *= 2
                pooling //= 2
        frontend = Frontend(rate, samples, self.bands, fft, hop, pooling, self.floor_db, channel=self.channel)
        if self.encoder:
            frontend = self._apply_encoder(frontend, self.encoder)
        else:
            frontend = replace(frontend, peak_normalise=self.peak_normalise)
        if samples <= fft // 2 or frontend.frames < MIN_FRAMES or samples // hop > MAX_FRAMES:
            raise SemibreveError(
                f"Clips of {seconds:g} s at {rate:,} Hz give {frontend.frames:,} frames with fft={fft} and hop={hop}; "
                f"{MIN_FRAMES} to {MAX_FRAMES:,} are needed. Set clip_seconds, fft or hop."
            )
        return frontend

    def _apply_encoder(self, frontend: Frontend, pinned_name: str) -> Frontend:
        spec = read_encoder_spec(pinned_name)
        # Each filter bank frame needs a whole window, and the samples are rounded down to a whole embedding.
        min_samples = ENCODER_WINDOW + (spec.min_frames - 1) * FILTER_BANK_HOP
        min_seconds = max(MIN_FRAMES, math.ceil(min_samples / ENCODER_HOP)) * ENCODER_HOP / ENCODER_RATE
        if not min_seconds <= frontend.seconds <= spec.max_seconds:
            raise SemibreveError(
                f"With encoder={spec.source}, clip_seconds must be from {min_seconds:g} to {spec.max_seconds:g}, "
                f"not {frontend.seconds:g}."
            )
        name = pinned_name if pinned_name in ENCODERS else spec.source
        frontend = replace(frontend, bands=spec.width, encoder=name, revision=spec.revision)
        if not self.fine_tune:
            return frontend
        hop = ENCODER_HOP if spec.input_kind in WAVEFORM_KINDS else FILTER_BANK_HOP
        return replace(frontend, bands=spec.input_bands, hop=hop, pooling=1, encoder_input=spec.input_kind)


@dataclass(frozen=True)
class Frontend:
    """Resolved `FeatureSettings`: a window of `samples` samples gives features of shape `(frames, bands)`."""

    sample_rate: int
    samples: int
    bands: int
    fft: int
    hop: int
    pooling: int
    floor_db: float
    encoder: str | None = None
    revision: str | None = None
    channel: int | None = None
    #: The upper edge of the features' band in Hz. None is the Nyquist frequency.
    max_frequency: float | None = None
    #: Whether the bands above a narrowband clip's bandwidth are extrapolated. Other clips' features do not change.
    fills_bands: bool = field(default=False, compare=False)
    #: If `encoder` is fine-tuned, the kind of its input. A waveform has one frame per sample, and one band.
    encoder_input: InputKind | None = None
    #: Whether the features and `floor_db` are relative to each window's peak, which is then 0 dB.
    peak_normalise: bool = False
    #: The stride in samples of a multi-label dataset's overlapping windows. None means that windows do not overlap.
    window_hop: int | None = None

    @property
    def is_waveform(self) -> bool:
        return self.encoder_input in WAVEFORM_KINDS

    @property
    def seconds(self) -> float:
        return self.samples / self.sample_rate

    @property
    def window_hop_seconds(self) -> float:
        """A clip's window k starts at k times this."""
        return (self.window_hop or self.samples) / self.sample_rate

    @property
    def frames(self) -> int:
        if self.is_waveform:
            return self.samples
        if self.encoder_input == "kaldi_filter_bank":
            return 1 + (self.samples - self.fft) // self.hop
        frame_count = self.samples // self.hop if self.encoder else 1 + (self.samples - self.fft % 2) // self.hop
        return frame_count // self.pooling

    def count_bands_below(self, frequency: float) -> int:
        """Return how many mel bands, from the lowest, lie below `frequency` in Hz."""
        upper_edge = self.max_frequency or self.sample_rate / 2
        frequency_mel, upper_edge_mel = (math.log1p(hertz / MEL_BREAK_HERTZ) for hertz in (frequency, upper_edge))
        return max(1, min(self.bands, int((self.bands + 1) * frequency_mel / upper_edge_mel)))
