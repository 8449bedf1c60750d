"""Dynamic mixing of clean speech with recorded noise, coloured noise and babble, within one dataset partition."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from semibreve.data.splits.folds import Partition
from semibreve.features.speech_store import SAMPLE_RATE, SpeechStore, Utterance

RECORDED_NOISE, COLOURED_NOISE, BABBLE = range(3)
#: Indexed by noise type.
NOISE_TYPE_PROBABILITIES = (0.45, 0.3, 0.25)
BABBLE_TALKER_RANGE = (3, 8)
#: Each noise is the sum of two sources, the second attenuated by up to this.
MAX_ATTENUATION_DB = 25
#: The random equaliser's knot frequencies, and the standard deviation of its gain at each knot.
KNOTS_HZ = (20, 50, 100, 200, 400, 700, 1200, 2000, 3200, 5000, 8000)
NOISE_GAIN_STD_DB = 4.0
SPEECH_GAIN_STD_DB = 2.5
#: The range of the equaliser's spectral tilt in dB per octave, indexed by noise type.
TILT_RANGES_DB = ((-4, 1), (-8, 1), (-3, 1))
# Microphone responses differ most at low frequencies.
MAX_BASS_BOOST_DB = 12
BASS_KNOT_WEIGHTS = (1, 1, 1, 0.3)
WHITE_NOISE_LENGTH = 1 << 20


def crop_circular(samples: np.ndarray, start: int, length: int) -> np.ndarray:
    """Return `length` samples from index `start`, wrapping around to the beginning as often as needed."""
    segment = samples[start : start + length]
    return segment if len(segment) == length else np.concatenate([segment, np.resize(samples, length - len(segment))])


def stack_signals(signals: Sequence[np.ndarray]) -> Tensor:
    return torch.from_numpy(np.stack(signals)).float()


def _equalise_and_resample(samples: Tensor, gains_db: np.ndarray, length: int) -> Tensor:
    """Apply `gains_db` `(batch, knots)` and resample to `length` samples, which changes both pitch and tempo."""
    knot_positions = np.interp(
        np.log(np.linspace(1, SAMPLE_RATE / 2, length // 2 + 1)), np.log(KNOTS_HZ), np.arange(len(KNOTS_HZ))
    )
    weights = torch.from_numpy(
        1 - np.abs(knot_positions.astype(np.float32) - np.arange(len(KNOTS_HZ), dtype=np.float32)[:, None])
    )
    gains = (torch.from_numpy(gains_db * np.log(10) / 20).float() @ weights.relu()).exp()
    spectra = torch.view_as_real(torch.fft.rfft(samples, norm="ortho"))[:, : length // 2 + 1]
    filtered = torch.view_as_complex(spectra * gains[:, : spectra.shape[1], None])
    equalised: Tensor = torch.fft.irfft(filtered, length, norm="ortho")
    return equalised


def augment_speech(samples: Tensor, length: int, generator: np.random.Generator) -> Tensor:
    """Randomly equalise `samples` `(batch, samples)`, and resample them to `(batch, length)`."""
    gains_db = generator.normal(0, SPEECH_GAIN_STD_DB, (len(samples), len(KNOTS_HZ)))
    gains_db[:, : len(BASS_KNOT_WEIGHTS)] += (
        generator.uniform(0, MAX_BASS_BOOST_DB, (len(samples), 1)) * BASS_KNOT_WEIGHTS
    )
    return _equalise_and_resample(samples, gains_db, length)


def _normalise_rms(samples: Tensor) -> Tensor:
    return samples / (samples.square().mean(-1, keepdim=True) + 1e-12).sqrt()


@cache
def _get_white_noise(partition: Partition) -> np.ndarray:
    """Return a cached white-noise buffer. Generating new noise would cost more than the rest of a mixture."""
    return np.random.default_rng(int(partition)).standard_normal(WHITE_NOISE_LENGTH, np.float32)


class NoiseSampler:
    """Samples noise from one partition: its noise recordings, babble made of `speech`, and coloured noise."""

    def __init__(self, store: SpeechStore, partition: Partition, speech: Sequence[Utterance]) -> None:
        self.store = store
        self.speech = speech
        self.noise_recordings = store.get_utterances(store.get_partition_indices(partition, noise=True))
        self.white_noise = _get_white_noise(partition)

    def _sample_segment(self, clips: Sequence[Utterance], length: int, generator: np.random.Generator) -> Tensor:
        clip = clips[int(generator.integers(len(clips)))]
        start = int(generator.integers(clip.sample_count))
        return stack_signals([crop_circular(self.store.get_audio(clip), start, length)])[0] / clip.rms

    def _sample_source(self, noise_type: int, length: int, generator: np.random.Generator) -> Tensor:
        if noise_type == RECORDED_NOISE and self.noise_recordings:
            return self._sample_segment(self.noise_recordings, length, generator)
        if noise_type == BABBLE:
            talkers = range(generator.integers(*BABBLE_TALKER_RANGE, endpoint=True))
            return torch.stack([self._sample_segment(self.speech, length, generator) for _ in talkers]).sum(0)
        log_envelope = generator.normal(0, generator.uniform(0, 0.5), (1, 1, 2 + 3 * length // SAMPLE_RATE))
        envelope = torch.from_numpy(log_envelope).float().exp()
        start = int(generator.integers(WHITE_NOISE_LENGTH))
        white_noise = torch.from_numpy(crop_circular(self.white_noise, start, length))
        return white_noise * torch.nn.functional.interpolate(envelope, length, mode="linear")[0, 0]

    def sample_noise(self, count: int, length: int, generator: np.random.Generator) -> Tensor:
        """Return `count` noise signals with unit RMS, of shape `(count, length)`."""
        noise_types = generator.choice(len(NOISE_TYPE_PROBABILITIES), 2 * count, p=NOISE_TYPE_PROBABILITIES)
        sources = torch.stack(
            [self._sample_source(noise_type, length, generator) for noise_type in noise_types.tolist()]
        )
        min_tilts, max_tilts = np.array(TILT_RANGES_DB)[noise_types].T
        tilts = generator.uniform(min_tilts, max_tilts)[:, None] * np.log2(np.maximum(KNOTS_HZ, 60) / 1000)
        gains_db = tilts + generator.normal(0, NOISE_GAIN_STD_DB, tilts.shape)
        first, second = _normalise_rms(_equalise_and_resample(sources, gains_db, length)).chunk(2)
        attenuation = torch.from_numpy(10 ** (-generator.uniform(0, MAX_ATTENUATION_DB, (count, 1)) / 20)).float()
        return _normalise_rms(first + attenuation * second)
