"""Prepared speech on disk: samples at 16 kHz, and each utterance's metadata. Reading it needs no decoder."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from semibreve.core.fs import atomic_write
from semibreve.core.paths import INDEX, VALUES
from semibreve.data.splits.folds import Partition
from semibreve.features.integrity import write_checksums

SAMPLE_RATE = 16_000


@dataclass(frozen=True, slots=True)
class Utterance:
    clip_id: int
    partition: int
    speaker: str
    #: The index of its first sample in the store. The clean signal's samples follow its last.
    offset: int
    sample_count: int
    has_clean: bool
    rms: float
    words: list[str]
    #: The phone IDs of each word.
    phones: list[list[int]]
    ratings: list[float]
    is_misread: bool | None
    is_child: bool | None
    is_noise: bool
    #: The index in the store of a pretrained encoder's embeddings, and their shape `(frames, width)`, if it has any.
    embedding_offset: int = 0
    embedding_shape: Sequence[int] = (0, 0)

    @property
    def prompt(self) -> list[int]:
        """The phone IDs of all words, concatenated."""
        return [phone for word in self.phones for phone in word]


@dataclass(frozen=True)
class SpeechStore:
    directory: Path
    utterances: list[Utterance]
    notes: list[str]

    def save(self) -> None:
        """Call this after writing the samples: the checksums, written last, mark the store as complete."""
        rows = [[getattr(utterance, name) for name in Utterance.__slots__] for utterance in self.utterances]
        with atomic_write(self.directory / INDEX) as file:
            np.savez(file, about=np.frombuffer(json.dumps([rows, self.notes]).encode(), np.uint8))
        write_checksums(self.directory)

    def append_embeddings(self, embed: Callable[[np.ndarray], np.ndarray]) -> SpeechStore:
        """Return an unsaved store that also has the embeddings of each transcribed training utterance.

        `embed` maps the clean samples, shape `(samples,)`, to `(frames, width)`.
        """
        utterances = list(self.utterances)
        with (self.directory / VALUES).open("ab") as file:
            for index, utterance in enumerate(self.utterances):
                if utterance.partition == Partition.TRAIN and utterance.phones:
                    embeddings = embed(self.get_audio(utterance, clean=True))
                    offset = file.tell() // 2
                    utterances[index] = replace(utterance, embedding_offset=offset, embedding_shape=embeddings.shape)
                    file.write(embeddings.astype(np.float16).tobytes())
        return replace(self, utterances=utterances)

    @classmethod
    def load(cls, directory: Path) -> SpeechStore:
        with np.load(directory / INDEX) as archive:
            rows, notes = json.loads(archive["about"].tobytes())
        return cls(directory, [Utterance(*row) for row in rows], notes)

    @cached_property
    def clip_ids(self) -> np.ndarray:
        return np.array([utterance.clip_id for utterance in self.utterances], np.uint64)

    @cached_property
    def _values(self) -> np.ndarray:
        return np.memmap(self.directory / VALUES, np.float16, "r").view(np.ndarray)

    def get_partition_indices(self, partition: Partition, *, noise: bool = False) -> np.ndarray:
        """Return the indices of the speech utterances in `partition`, or of its noise recordings if `noise`."""
        return np.flatnonzero(
            [utterance.partition == partition and utterance.is_noise == noise for utterance in self.utterances]
        )

    def get_utterances(self, indices: np.ndarray) -> list[Utterance]:
        return [self.utterances[index] for index in indices.tolist()]

    def get_audio(self, utterance: Utterance, *, clean: bool = False) -> np.ndarray:
        """Return the memory-mapped float16 waveform, with shape `(sample_count,)`.

        With `clean`, return the clean signal if the utterance has one.
        """
        start = utterance.offset
        if clean and utterance.has_clean:
            start += utterance.sample_count
        return self._values[start : start + utterance.sample_count]

    def get_embeddings(self, utterance: Utterance) -> np.ndarray:
        """Return the memory-mapped float16 embeddings, with shape `(frames, width)`."""
        values = self._values[utterance.embedding_offset :]
        return values[: math.prod(utterance.embedding_shape)].reshape(utterance.embedding_shape)
