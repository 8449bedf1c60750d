"""A tagger's predictions as CSV rows, Audacity label tracks and Raven selection tables."""

import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from semibreve.core.errors import SemibreveError
from semibreve.core.formatting import escape_formula
from semibreve.data.audio import AudioInfo
from semibreve.data.manifests.annotations import AUDACITY_SUFFIX, PREDICTION_COLUMN, PREDICTION_MARKER
from semibreve.data.manifests.writers import escape_path
from semibreve.tracks.tagging.spans import Span

CSV_HEADER = ["path", "label", "confidence"]
#: The classes follow.
SCORES_HEADER = ["path", "start", "end"]
RAVEN_HEADER = [
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)"),
    *("Annotation", "Confidence", PREDICTION_COLUMN, "Begin Path", "File Offset (s)"),
]
SUFFIX_BY_FORMAT = {"audacity": AUDACITY_SUFFIX, "raven": ".Table.1.selections.txt"}
SCORES_PER_CHUNK = 1 << 16


def format_csv_rows(spans: Sequence[Span], *, with_times: bool) -> Iterator[list[str]]:
    for span in spans:
        times = [f"{span.start:.3f}", f"{span.end:.3f}"] if with_times else []
        yield [escape_path(span.path), escape_formula(span.label), f"{span.confidence:.4f}", *times]


def format_score_chunks(
    path: str, starts: np.ndarray, ends: np.ndarray, probabilities: np.ndarray
) -> Iterator[list[list[str]]]:
    """Yield the CSV rows of `compute_score_rows` in chunks, to bound the memory that their text takes."""
    path = escape_path(path)
    row_count = max(1, SCORES_PER_CHUNK // probabilities.shape[1])
    for first in range(0, len(starts), row_count):
        columns = (array[first : first + row_count].tolist() for array in (starts, ends, probabilities))
        yield [
            [path, f"{start:.3f}", f"{end:.3f}", *(f"{value:.4f}" for value in values)]
            for start, end, values in zip(*columns, strict=True)
        ]


def _encode_rows(rows: Iterable[Sequence[object]]) -> bytes:
    return "".join("\t".join(map(str, row)) + "\n" for row in rows).encode(errors="surrogateescape")


def _collapse_whitespace(label: str) -> str:
    """Neither Audacity's format nor Raven's has quoting."""
    return " ".join(label.split())


def format_label_track(spans: Sequence[Span]) -> bytes:
    """Encode one recording's spans as an Audacity label track, marked as predictions."""
    return _encode_rows(
        [f"{span.start:.6f}", f"{span.end:.6f}", f"{_collapse_whitespace(span.label)} {PREDICTION_MARKER}"]
        for span in spans
    )


class RavenTable:
    """Encodes a selection table over a sequence of recordings, marked as predictions.

    Raven locates a selection by `Begin Path` and `File Offset (s)` if the table is opened as a sound selection table.
    Otherwise it uses `Begin Time (s)`, which counts from the start of the sequence's first recording.
    """

    header = _encode_rows([RAVEN_HEADER])

    def __init__(self, sample_rate: int) -> None:
        """`sample_rate` is the model's."""
        self._sample_rate = sample_rate
        self._selection_count = 0
        self._elapsed_seconds = 0.0

    def format_rows(self, path: str, audio_info: AudioInfo, spans: Sequence[Span]) -> bytes:
        """Append a recording to the sequence, even if it has no `spans`, and return their rows."""
        path = os.path.abspath(path)
        if "\t" in path or len(path.splitlines()) > 1:
            raise SemibreveError("a Raven table cannot hold a path with a tab or a line break")
        max_frequency = min(self._sample_rate, audio_info.sample_rate) / 2
        rows = []
        for span in spans:
            self._selection_count += 1
            times = (f"{self._elapsed_seconds + time:.6f}" for time in (span.start, span.end))
            label = escape_formula(_collapse_whitespace(span.label))
            annotations = label, f"{span.confidence:.4f}", label, path, f"{span.start:.6f}"
            rows.append([self._selection_count, "Spectrogram 1", 1, *times, 0, max_frequency, *annotations])
        self._elapsed_seconds += audio_info.seconds
        return _encode_rows(rows)
