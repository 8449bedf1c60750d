"""Six kinds of synthetic signal in noise, so that a fresh clone can run without a download."""

import wave
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import numpy as np

from semibreve import Clip, Corpus

CLASSES = ["beeps", "clicks", "falling", "hum", "rising", "siren"]
FOLDS = (1, 2, 3)
TAKES = 20
RATE = 8_000


def sound(label: str, random: np.random.Generator) -> np.ndarray:
    """Synthesise one second of class `label`, shape `(RATE,)`, with random pitch, modulation rate, gain and SNR."""
    time = np.arange(RATE) / RATE
    cycle = (random.uniform(2, 6) * time + random.random()) % 1
    octaves = {"rising": cycle - 0.5, "falling": 0.5 - cycle, "siren": np.sin(2 * np.pi * cycle) / 3}.get(
        label, 0 * time
    )
    phase = 2 * np.pi * np.cumsum(random.uniform(200, 900) * 2**octaves) / RATE
    signal = np.sum([random.random() ** harmonic * np.sin((harmonic + 1) * phase) for harmonic in range(3)], 0)
    if label == "beeps":
        signal = signal * (cycle < random.uniform(0.3, 0.7))
    if label == "clicks":
        signal = (signal + random.standard_normal(RATE)) * np.exp(-cycle * random.uniform(8, 25))
    noise = np.convolve(random.standard_normal(RATE), np.ones(random.integers(1, 6)), "same")
    mixture = signal / np.std(signal) + noise / noise.std() * 10 ** (random.uniform(-25, -5) / 20)
    return np.asarray(mixture / np.abs(mixture).max() * random.uniform(0.1, 0.9))


class Synthetic(Corpus):
    title = "Generated sounds"
    licence = "MIT"
    folders = ["synthetic"]
    sizes = dict.fromkeys(FOLDS, len(CLASSES) * TAKES)
    sample_rate = RATE
    clip_seconds = 1.0
    recipes = {"paper": {"fft": 1024, "hop": 256}}
    synthetic = True

    def clips(self, root: Path) -> Iterator[Clip]:
        for label, fold, take in product(CLASSES, FOLDS, range(TAKES)):
            yield Clip(root / f"{label}-{fold}-{take}.wav", label, fold=fold)

    def generate(self, root: Path) -> None:
        random = np.random.default_rng(0)
        for clip in self.clips(root):
            with wave.open(str(clip.path), "wb") as file:
                file.setparams((1, 2, RATE, RATE, "NONE", ""))
                file.writeframes((sound(str(clip.label), random) * 32767).astype(np.int16).tobytes())
