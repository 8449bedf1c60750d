"""Prepared features on disk. Reading them needs no audio decoder, and parallel runs share one copy."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np

from semibreve.core.fs import atomic_write
from semibreve.core.paths import INDEX, VALUES
from semibreve.data.splits.folds import Folds
from semibreve.data.splits.relations import Relations
from semibreve.features.config import Frontend
from semibreve.features.integrity import write_checksums

UNLABELLED = -1
#: The value in `FeatureStore.labels` of every labelled clip of a multi-label dataset.
MULTI_LABEL = -2
#: The values of a multi-label target.
PRESENT, ABSENT, UNKNOWN = 1, 0, -1
#: An event's clip index and class index, and its times in seconds from the start of that clip.
EVENT = np.dtype([("clip", np.int64), ("label", np.int64), ("start", np.float64), ("end", np.float64)])


@dataclass(frozen=True)
class MultiLabelTargets:
    """A multi-label dataset's annotations. A target is `PRESENT`, `ABSENT` or `UNKNOWN`, as int8."""

    #: Shape `(window_count, num_classes)`. Unknown in an unlabelled clip, and where a window barely overlaps an event.
    #: Each window of a clip without timed events has the clip's targets.
    window_targets: np.ndarray
    #: Shape `(clip_count, num_classes)`. Unknown in an unlabelled clip.
    clip_targets: np.ndarray
    #: `EVENT` records, sorted by clip.
    events: np.ndarray
    #: Shape `(clip_count,)`: whether `events` lists every event of the clip, even if there is none.
    has_events: np.ndarray
    #: Shape `(clip_count,)`, in seconds.
    durations: np.ndarray


@dataclass(frozen=True)
class FeatureStore:
    """A tagging dataset's features. Clip c has the windows `offsets[c]` to `offsets[c + 1]`, exclusive.

    `labels` (indices into `classes`, or `UNLABELLED`) and `clip_ids` (content hashes) have shape `(clip_count,)`.
    """

    directory: Path
    frontend: Frontend
    classes: list[str]
    labels: np.ndarray
    clip_ids: np.ndarray
    offsets: np.ndarray
    folds: Folds
    #: The maximum duration and the minimum sample rate of the labelled clips.
    longest_seconds: float = 0.0
    lowest_rate: int = 0
    #: None for a single-label dataset.
    targets: MultiLabelTargets | None = None

    @property
    def window_starts(self) -> np.ndarray:
        """Each window's start in seconds from the start of its clip, with shape `(window_count,)`."""
        first_windows = np.repeat(self.offsets[:-1], np.diff(self.offsets))
        return np.asarray((np.arange(len(first_windows)) - first_windows) * self.frontend.window_hop_seconds)

    def save(self) -> None:
        """Call this after writing the features: the checksums, written last, mark the store as complete."""
        metadata = {
            "frontend": asdict(self.frontend),
            "classes": self.classes,
            "folds": self.folds.numbers,
            "notes": self.folds.notes,
            "extremes": [self.longest_seconds, self.lowest_rate],
        }
        with atomic_write(self.directory / INDEX) as file:
            np.savez(
                file,
                about=json.dumps(metadata),
                labels=self.labels,
                identities=self.clip_ids,
                offsets=self.offsets,
                roles=self.folds.partitions,
                **vars(self.folds.relations),
                **(vars(self.targets) if self.targets else {}),
            )
        write_checksums(self.directory)

    @classmethod
    def load(cls, directory: Path) -> FeatureStore:
        with np.load(directory / INDEX) as archive:
            metadata = json.loads(archive["about"].item())
            relations = Relations(**{field.name: archive[field.name] for field in fields(Relations)})
            folds = Folds(tuple(metadata["folds"]), archive["roles"], metadata["notes"], relations)
            arrays = archive["labels"], archive["identities"], archive["offsets"]
            targets = None
            if "window_targets" in archive:
                targets = MultiLabelTargets(**{field.name: archive[field.name] for field in fields(MultiLabelTargets)})
        longest_seconds, lowest_rate = metadata["extremes"]
        frontend = Frontend(**metadata["frontend"])
        return cls(directory, frontend, metadata["classes"], *arrays, folds, longest_seconds, lowest_rate, targets)

    def map_features(self) -> np.ndarray:
        """Return the read-only, memory-mapped float16 features, with shape `(window_count, time, n_mels)`."""
        shape = (int(self.offsets[-1]), self.frontend.frames, self.frontend.bands)
        return np.memmap(self.directory / VALUES, np.float16, "r", shape=shape)

    def get_windows(self, clip_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the window indices of the clips, and for each window the index of its clip in `clip_indices`."""
        window_counts = np.diff(self.offsets)[clip_indices]
        clip_positions = np.repeat(np.arange(len(clip_indices)), window_counts)
        return np.arange(len(clip_positions)) + (self.offsets[clip_indices] - (window_counts.cumsum() - window_counts))[
            clip_positions
        ], clip_positions
