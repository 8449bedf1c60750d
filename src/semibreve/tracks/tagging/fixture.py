"""Synthetic features, for checks and benchmarks that must run without audio or its decoders."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from semibreve.core.config import Settings, build_dataclass
from semibreve.core.fs import atomic_write, hash_json
from semibreve.core.paths import VALUES
from semibreve.data.dataset import Dataset
from semibreve.data.splits.folds import Folds, Partition
from semibreve.data.splits.relations import Relations
from semibreve.features.config import FeatureSettings
from semibreve.features.store import EVENT, MULTI_LABEL, FeatureStore, MultiLabelTargets

HOP_LENGTH = 160
SAMPLE_RATE = 16_000
MEAN_DB = -20
TONE_AMPLITUDE = 25
# One in this many clips of each class is a test clip.
TEST_CLIP_INTERVAL = 5


@dataclass(frozen=True, kw_only=True)
class TaggingFixture:
    """Each clip is its class's random mean spectrum plus Gaussian noise. A waveform also has its class's tone.

    With `is_multi_label`, some clips have a second class or none, and a class adds its spectrum above the mean.
    """

    labels: str = "10%"
    clip_count: int = 400
    frame_count: int = 64
    class_count: int = 10
    is_multi_label: bool = False

    def describe_dataset(self, recipe_name: str) -> Dataset:
        seconds = (self.frame_count - 1) * HOP_LENGTH / SAMPLE_RATE
        settings: Settings = {
            "sample_rate": SAMPLE_RATE,
            "clip_seconds": seconds,
            "fft": 512,
            "hop": HOP_LENGTH,
            "pooling": 1,
        }
        key = hash_json(self.clip_count, self.frame_count, self.class_count)
        dataset = Dataset(
            "generated",
            "generated",
            key,
            (1,),
            "Generated features",
            "user",
            synthetic=True,
            recipes={recipe_name: settings},
        )
        if self.is_multi_label:
            return replace(dataset, key=hash_json(key, "multi_label"), capabilities=("classes", "multi_label"))
        return dataset

    def _make_targets(self, labels: np.ndarray, seconds: float) -> MultiLabelTargets:
        """One in three clips of each class also has the next class, and one in seven has no class."""
        positions = np.arange(self.clip_count) // self.class_count
        targets = np.eye(self.class_count, dtype=np.int8)[labels]
        targets |= np.roll(targets, 1, 1) * (positions % 3 == 1)[:, np.newaxis]
        targets[positions % 7 == 2] = 0
        has_events = np.zeros(self.clip_count, bool)
        return MultiLabelTargets(targets, targets, np.empty(0, EVENT), has_events, np.full(self.clip_count, seconds))

    def write_features(self, settings: Settings, directory: Path) -> None:
        frontend = build_dataclass(FeatureSettings, settings).resolve([], [])
        generator = np.random.default_rng(0)
        indices = np.arange(self.clip_count)
        labels = indices % self.class_count
        class_spectra = generator.normal(MEAN_DB, 12, (self.class_count, frontend.bands))
        spectra = class_spectra[labels]
        targets = self._make_targets(labels, frontend.seconds) if self.is_multi_label else None
        if targets:
            spectra = MEAN_DB + (targets.clip_targets[..., np.newaxis] * (class_spectra - MEAN_DB)).clip(min=0).max(1)
        with atomic_write(directory / VALUES) as file:
            for label, spectrum in zip(labels, spectra, strict=True):
                features = generator.normal(spectrum, 6, (frontend.frames, frontend.bands))
                if frontend.is_waveform:
                    frequency = np.pi * (label + 1) / (self.class_count + 1)
                    features[:, 0] += TONE_AMPLITUDE * np.sin(frequency * np.arange(frontend.frames))
                file.write(features.astype(np.float16).data)
        is_test = indices // self.class_count % TEST_CLIP_INTERVAL == 0
        partitions = np.where(is_test, Partition.TEST, Partition.TRAIN).astype(np.uint8)
        class_names = [f"class {label}" for label in range(self.class_count)]
        folds = Folds((1,), partitions[np.newaxis], [], Relations.from_independent_clips(labels >= 0))
        stored_labels = np.full_like(labels, MULTI_LABEL) if targets else labels
        offsets = np.arange(self.clip_count + 1)
        FeatureStore(directory, frontend, class_names, stored_labels, indices, offsets, folds, targets=targets).save()
