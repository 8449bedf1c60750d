"""Synthetic speech, for checks and benchmarks that run without audio files or decoders."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from semibreve.core.config import Settings
from semibreve.core.fs import atomic_write, hash_json
from semibreve.core.paths import VALUES
from semibreve.data.corpus import Capability
from semibreve.data.dataset import Dataset
from semibreve.data.splits.folds import Partition
from semibreve.features.speech_store import SAMPLE_RATE, SpeechStore, Utterance

PHONE_SECONDS = 0.12
PAUSE_SECONDS = 0.2
PHONES_PER_WORD = 2
DISTINCT_PHONE_COUNT = 6
PARTITIONS = [*[Partition.TRAIN] * 6, Partition.VALIDATION, Partition.TEST]


def _synthesize_speech(words: list[list[int]], generator: np.random.Generator) -> np.ndarray:
    """Return a waveform in which each phone is a sum of two sinusoids."""
    time = np.arange(round(PHONE_SECONDS * SAMPLE_RATE)) / SAMPLE_RATE
    pause = np.zeros(round(PAUSE_SECONDS * SAMPLE_RATE))
    phases = (2 * np.pi * (200 + 150 * phone) * time for word in words for phone in word)
    tones = (np.hanning(len(phase)) * (np.sin(phase) + np.sin(2.7 * phase)) / 10 for phase in phases)
    samples = np.concatenate([pause, *tones, pause])
    return np.asarray(samples + generator.normal(0, 0.001, len(samples)))


def _compute_synthetic_embeddings(samples: np.ndarray) -> np.ndarray:
    """Magnitude spectra of 40 ms frames replace a pretrained encoder, so that nothing is downloaded."""
    frame_samples = SAMPLE_RATE // 25
    return np.abs(np.fft.rfft(np.pad(samples, (0, -len(samples) % frame_samples)).reshape(-1, frame_samples)))


@dataclass(frozen=True, kw_only=True)
class SpeechFixture:
    """Synthetic noisy/clean pairs with transcripts, for every speech track."""

    labels: str = "100%"
    clip_count: int = 32
    word_count: int = 3

    def describe_dataset(self, recipe_name: str) -> Dataset:
        key = hash_json(self.clip_count, self.word_count)
        capabilities: list[Capability] = ["noise", "clean", "text"]
        return Dataset(
            "generated", "generated", key, (1,), "Generated speech", "user", capabilities=capabilities, synthetic=True
        )

    def write_features(self, settings: Settings, directory: Path) -> None:
        generator = np.random.default_rng(0)
        utterances = []
        with atomic_write(directory / VALUES) as file:
            for index in range(self.clip_count):
                phones = generator.integers(1, DISTINCT_PHONE_COUNT + 1, (self.word_count, PHONES_PER_WORD)).tolist()
                clean = _synthesize_speech(phones, generator)
                noisy = clean + generator.normal(0, 0.03, len(clean))
                audio_fields = file.tell() // 2, len(clean), True, float(noisy.std())
                file.write(np.concatenate([noisy, clean]).astype(np.float16).data)
                text_fields = list(map(str, phones)), phones
                partition = PARTITIONS[index % len(PARTITIONS)]
                utterances.append(Utterance(index, partition, "", *audio_fields, *text_fields, [], None, None, False))
        store = SpeechStore(directory, utterances, [])
        (store.append_embeddings(_compute_synthetic_embeddings) if settings.get("teacher_encoder") else store).save()
