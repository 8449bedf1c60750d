"""The inputs of every predictor: files, directories and arrays."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import soundfile

from semibreve.core.errors import SemibreveError, error_context, format_os_error
from semibreve.data.audio_reader import MAX_RATE, MIN_RATE
from semibreve.data.class_directories import find_recordings

if TYPE_CHECKING:
    from torch import Tensor

type AudioSource = str | os.PathLike[str] | np.ndarray | Tensor

MAX_CHANNELS = 16


def validate_sample_rate(rate: int | None) -> int:
    """Return `rate` rounded to whole Hz. Raise if it is None or out of range."""
    if rate is None or not MIN_RATE <= rate <= MAX_RATE:
        raise SemibreveError(f"An array needs its rate as `rate=`, from {MIN_RATE:,} to {MAX_RATE:,} Hz, not {rate}.")
    return round(rate)


def convert_to_frames(array: np.ndarray | Tensor) -> np.ndarray:
    """Convert shape `(frames,)`, `(frames, channels)` or `(channels, frames)` to float32 `(frames, channels)`."""
    samples = np.asarray(array)
    if samples.ndim not in {1, 2} or (samples.ndim == 2 and min(samples.shape) > MAX_CHANNELS):
        raise SemibreveError(f"An array of shape {samples.shape} is not one recording. Pass several as a list.")
    if samples.dtype.kind != "f" and samples.dtype not in (np.int16, np.int32):
        raise SemibreveError(f"Samples must be floats from -1 to 1, int16 or int32, not {samples.dtype}.")
    if samples.dtype.kind == "i":
        samples = samples / np.float32(-np.iinfo(samples.dtype).min)
    if samples.ndim == 1:
        samples = samples[:, None]
    elif samples.shape[0] < samples.shape[1]:
        samples = samples.T
    return samples.astype(np.float32, copy=False)


@contextmanager
def open_sources(sources: Iterable[AudioSource], rate: int | None) -> Iterator[tuple[list[str], str]]:
    """Yield a path for each source, and the path prefix of the temporary files.

    An array is written at `rate` Hz to a temporary file, whose path is the prefix plus its index in `sources`.
    """
    with tempfile.TemporaryDirectory() as directory:
        paths = []
        for index, source in enumerate(sources):
            if isinstance(source, str | os.PathLike):
                paths.append(os.fspath(source))
            else:
                paths.append(os.path.join(directory, str(index)))
                soundfile.write(paths[-1], convert_to_frames(source), validate_sample_rate(rate), "FLOAT", format="W64")
        yield paths, directory + os.sep


@contextmanager
def open_source(source: AudioSource, rate: int | None) -> Iterator[str]:
    """Yield the path of one source. Errors in the block are prefixed with that path, or with "The array"."""
    with (
        open_sources([source], rate) as ((path,), prefix),
        error_context("The array" if path.startswith(prefix) else path),
    ):
        yield path


def find_files(paths: Iterable[str], problems: list[str]) -> Iterator[str]:
    """Yield the files in `paths`, expanding directories recursively. Append error messages to `problems`."""
    for path in paths:
        if os.path.isfile(path):
            yield path
        elif not os.path.isdir(path):
            problems.append(f"{path}: there is no such file or directory")
        elif recordings := list(find_recordings(Path(path), lambda error: problems.append(format_os_error(error)))):
            yield from find_files([os.path.join(path, file.relative_to(path)) for file in recordings], problems)
        else:
            problems.append(f"{path}: contains no recordings")
