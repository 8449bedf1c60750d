"""From a recording's window probabilities to the rows that `predict` gives: labelled spans, or scores."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from statistics import fmean
from typing import Literal

import numpy as np
import torch

from semibreve.core.errors import SemibreveError, make_unknown_name_error
from semibreve.data.audio import AudioInfo
from semibreve.data.corpus import Clip
from semibreve.tracks.tagging.detections import WindowScores, decode_detections
from semibreve.tracks.tagging.model_file import StoredModel

type Granularity = Literal["auto", "file", "window"]


def validate_threshold(threshold: float | None) -> None:
    if threshold is not None and not (isinstance(threshold, int | float | np.floating) and 0 < threshold <= 1):
        raise SemibreveError(f"threshold must be a number above 0 and at most 1, not {threshold!r}.")


@dataclass(frozen=True)
class OutputOptions:
    """The arguments of `Tagger.predict` that select its rows."""

    per: Granularity = "auto"
    merge: bool = False
    threshold: float | None = None
    scores: bool = False

    def __post_init__(self) -> None:
        if self.per not in (choices := ("auto", "file", "window")):
            raise make_unknown_name_error("per", str(self.per), choices)
        validate_threshold(self.threshold)
        if self.scores and (self.merge or self.threshold is not None):
            raise SemibreveError("scores gives every class's probability, so it takes neither merge nor threshold.")


@dataclass(frozen=True)
class Recording:
    #: The path as it was given.
    name: str
    clip: Clip
    seconds: float
    #: Whether its rows have times of their own, instead of covering the file.
    is_long: bool
    #: The number of the model's mel bands within its bandwidth.
    band_count: int
    #: The only channel to read, counted from 1.
    channel: int | None


@dataclass(frozen=True)
class ScoredRecording:
    recording: Recording
    audio_info: AudioInfo
    scores: WindowScores


@dataclass(frozen=True, slots=True)
class Span:
    path: str
    label: str
    #: The model's probability for the label.
    confidence: float
    #: In seconds, as is `end`.
    start: float
    end: float


def compute_score_rows(model: StoredModel, scored: ScoredRecording) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return starts and ends of shape `(rows,)`, and probabilities of shape `(rows, num_classes)`.

    A long recording has a row per window. Any other has one: its windows' mean, or their maximum if multi-label.
    """
    scores = scored.scores
    if not scored.recording.is_long:
        probabilities = torch.from_numpy(scores.probabilities)
        pooled = probabilities.amax(0, True) if model.is_multi_label else probabilities.mean(0, True)
        return np.zeros(1), np.array([scores.duration]), pooled.numpy()
    indices = np.arange(len(scores.probabilities))
    ends = (indices + scores.window_seconds / scores.hop_seconds) * scores.hop_seconds
    return indices * scores.hop_seconds, ends.clip(max=scores.duration), scores.probabilities


def _merge_spans(spans: Sequence[Span], row_indices: Sequence[int]) -> Iterator[Span]:
    """Merge the spans of consecutive rows that have the same label into one, with their mean confidence."""
    for _, neighbours in groupby(range(len(spans)), lambda index: (spans[index].label, row_indices[index] - index)):
        group = [spans[index] for index in neighbours]
        yield replace(group[0], end=group[-1].end, confidence=fmean(span.confidence for span in group))


def make_spans(model: StoredModel, scored: ScoredRecording, options: OutputOptions) -> list[Span]:
    """Return a recording's labelled spans, sorted by start."""
    name = scored.recording.name
    thresholds = np.asarray(options.threshold or model.thresholds or 0, np.float64)
    if model.is_multi_label and scored.recording.is_long and (options.per == "auto" or options.merge):
        return [
            Span(name, model.classes[label], confidence, start, end)
            for label, start, end, confidence in decode_detections(scored.scores, thresholds).tolist()
        ]
    starts, ends, probabilities = compute_score_rows(model, scored)
    is_selected = probabilities >= thresholds
    if not model.is_multi_label:
        is_selected &= probabilities.argmax(1, keepdims=True) == np.arange(len(model.classes))
    rows, labels = np.nonzero(is_selected)
    columns = labels, probabilities[rows, labels], starts[rows], ends[rows]
    spans = [
        Span(name, model.classes[label], *values)
        for label, *values in zip(*(column.tolist() for column in columns), strict=True)
    ]
    return list(_merge_spans(spans, rows.tolist())) if options.merge else spans
