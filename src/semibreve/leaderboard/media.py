"""Audio examples and spectrograms for the speech tracks' pages."""

import io
import wave
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

from semibreve.core.paths import EXAMPLES
from semibreve.features.speech_store import SAMPLE_RATE
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.tables import Table
from semibreve.records.example_models import read_example_models
from semibreve.records.schema import DatasetInfo, Record
from semibreve.tracks.evaluation import Picture

N_FFT = 512
HOP_LENGTH = 128
DYNAMIC_RANGE_DB = 70
PEAK_AMPLITUDE = 0.9


@dataclass(frozen=True)
class AudioExample:
    title: str
    #: Relative to the site's root, without a suffix.
    path: str
    wav: bytes
    spectrogram_png: bytes
    #: The source and licence of the audio, and the model if the page does not name it.
    credit: str


def _encode_png(levels: np.ndarray) -> bytes:
    """Grayscale image of uint8 `levels`, shape `(height, width)`. A higher level is darker."""
    Image.fromarray(255 - levels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def _encode_wav(samples: np.ndarray) -> bytes:
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, len(samples), "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return buffer.getvalue()


def _render_spectrogram(samples: np.ndarray) -> bytes:
    """A PNG with a fixed dB scale, so that signals can be compared."""
    frames = sliding_window_view(np.pad(samples, N_FFT // 2), N_FFT)[::HOP_LENGTH] * np.hanning(N_FFT)
    decibels = 20 * np.log10(np.abs(np.fft.rfft(frames)) / (N_FFT / 16) + 1e-9)
    return _encode_png((255 * (1 + decibels.T[::-1] / DYNAMIC_RANGE_DB).clip(0, 1)).astype(np.uint8))


def _read_examples(path: Path, stem: str, credit: str) -> list[AudioExample]:
    """The signals in the archive `path`, or none if it is missing or invalid. One clip's signals share a gain."""
    try:
        with np.load(path) as arrays:
            signals = {name: arrays[name].astype(np.float32) for name in arrays}
    except OSError, ValueError, EOFError, zipfile.BadZipFile:
        return []
    examples = []
    for index, (name, samples) in enumerate(signals.items()):
        clip_id, signal_type = name.split()
        scaled = samples * PEAK_AMPLITUDE / (np.abs(signals[f"{clip_id} noisy"]).max() + 1e-9)
        files = _encode_wav(scaled), _render_spectrogram(scaled)
        examples.append(AudioExample(f"Clip {clip_id}, {signal_type}", f"examples/{stem}-{index}", *files, credit))
    return examples


def _format_credit(data: DatasetInfo) -> str:
    licence = f", under {data.licence}" if data.licence else ""
    return f"The audio is adapted from {data.title}{licence}. {data.citation}".rstrip()


def load_examples(cell: Cell, published_keys: set[str], *, include_user_audio: bool) -> list[AudioExample]:
    """The examples of the first local run in `cell`, if the licence allows it or `include_user_audio` applies."""
    if not cell.first_record.track_spec.leaderboard.has_audio_examples:
        return []
    run = next((run for run in cell.scored_runs.values() if run.key not in published_keys), None)
    data = cell.first_record.data
    if not run or not (data.shareable or (include_user_audio and data.is_user_data)):
        return []
    return _read_examples(Path(run.path, EXAMPLES), cell.slug, _format_credit(data))


def _describe_model(record: Record, table: Table) -> str:
    title = table.method_titles.get(record.method) or record.method_title or record.method
    metric = table.primary_metric
    text = f"The first test clips, enhanced by a {title} model that trained for {record.steps:,} steps"
    if metric.name in record.metrics:
        text += f" and scores {metric.title} {metric.format_with_unit(record.metrics[metric.name])}"
    if not any(record.key == other.key for other in table.records):
        return f"{text}. It is a demonstration, and not the model of any row in this table."
    return f"{text}."


def load_table_examples(table: Table) -> list[AudioExample]:
    """The clips that `semibreve board --audio` made with a published model of the table's corpus and recipe."""
    record = table.first_record
    if record.track_spec.leaderboard.has_audio_examples and record.data.shareable:
        for model in read_example_models():
            if (model.record.data.origin, model.record.recipe) == (record.data.origin, record.recipe):
                credit = f"{_describe_model(model.record, table)} {_format_credit(record.data)}"
                return _read_examples(model.examples_path, table.slug, credit)
    return []


def encode_picture(picture: Picture) -> bytes:
    """The spectrogram of `picture` as a PNG."""
    return _encode_png(np.frombuffer(picture.levels, np.uint8).reshape(picture.bands, -1))
