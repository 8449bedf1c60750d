"""Inference with a saved enhancer, on recordings of any length, sample rate and channel count."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from torch import Tensor

from semibreve.core.errors import SemibreveError
from semibreve.core.fs import atomic_write
from semibreve.data.audio_reader import AudioReader, open_clip
from semibreve.data.corpus import Clip
from semibreve.data.inputs import AudioSource, open_source
from semibreve.export.tracing import TracedGraph
from semibreve.export.validation import infer_output_shape
from semibreve.features.speech_store import SAMPLE_RATE
from semibreve.tracks.enhancement.windows import OverlapAddProcessor

BLOCK_SECONDS = 10
# libsndfile's Vorbis encoder copies its input to the stack, so each write must be short.
MAX_FRAMES_PER_WRITE = 1 << 15
# The output format of a source that libsndfile has no encoder for, such as AAC.
DEFAULT_ENCODING = ("FLAC", "PCM_24")
DEFAULT_SUFFIX = ".flac"
MAX_WAV_BYTES = 2**32 - 1

log = logging.getLogger(__name__)


class Denoiser:
    """A trained enhancement model, as `semibreve.load` returns it."""

    def __init__(self, graph: TracedGraph, window_length: int) -> None:
        self.graph = graph
        self.window_length = window_length

    def _enhance_blocks(self, blocks: Iterable[np.ndarray], rate: int, channel_count: int) -> Iterator[np.ndarray]:
        """Enhance `blocks` of shape `(frames, channels)`. The total output length equals the total input length."""
        input_resampler = soxr.ResampleStream(rate, SAMPLE_RATE, channel_count)
        output_resampler = soxr.ResampleStream(SAMPLE_RATE, rate, channel_count)
        processors = [OverlapAddProcessor(self.graph, self.window_length) for _ in range(channel_count)]
        pending_frames = 0
        for block in chain(blocks, [sentinel := np.zeros((0, channel_count), np.float32)]):
            is_last = block is sentinel
            pending_frames += len(block)
            samples = block if rate == SAMPLE_RATE else input_resampler.resample_chunk(block, last=is_last)
            process = OverlapAddProcessor.process_final if is_last else OverlapAddProcessor.feed
            enhanced = np.stack(list(map(process, processors, samples.T)), 1)
            enhanced = (enhanced if rate == SAMPLE_RATE else output_resampler.resample_chunk(enhanced, last=is_last))[
                :pending_frames
            ]
            pending_frames -= len(enhanced)
            yield enhanced
        yield np.zeros((pending_frames, channel_count), np.float32)

    def _enhance_reader(self, reader: AudioReader) -> Iterator[np.ndarray]:
        blocks = reader.read_blocks(BLOCK_SECONDS * min(reader.samplerate, 48_000) // reader.channels)
        yield from self._enhance_blocks(blocks, reader.samplerate, reader.channels)
        if reader.note:
            log.warning("%s: %s", reader.path, reader.note)

    def enhance_file(self, source: Path, target: Path, on_progress: Callable[[float], object] = float) -> None:
        """Write the enhanced `source` to `target`, in the source's format or else `DEFAULT_ENCODING`.

        `on_progress` is called with the duration in seconds of each block that is written.
        """
        with open_clip(Clip(source, None)) as (file, _), atomic_write(target) as output_file:
            container, subtype = file.encoding or DEFAULT_ENCODING
            if container in {"WAV", "WAVEX"} and source.stat().st_size > MAX_WAV_BYTES:
                container = "RF64"
            try:
                output = soundfile.SoundFile(
                    os.dup(output_file.fileno()), "w", file.samplerate, file.channels, subtype, format=container
                )
            except (soundfile.LibsndfileError, ValueError):
                raise SemibreveError(f"its format, {container} {subtype}, can be read but not written") from None
            with output:
                for block in self._enhance_reader(file):
                    for start in range(0, len(block), MAX_FRAMES_PER_WRITE):
                        try:
                            output.write(block[start : start + MAX_FRAMES_PER_WRITE])
                        except (soundfile.LibsndfileError, AssertionError):
                            raise SemibreveError(f"{target} cannot be written. Is the disk full?") from None
                    on_progress(len(block) / file.samplerate)

    def predict(self, source: AudioSource, rate: int | None = None) -> np.ndarray:
        """Return the enhanced samples, at the input's sample rate and in the input's shape.

        `source` is a file path, or an array of samples at `rate` Hz.
        """
        with open_source(source, rate) as path, open_clip(Clip(Path(path), None)) as (file, _):
            enhanced = np.concatenate(list(self._enhance_reader(file)))
        if isinstance(source, np.ndarray | Tensor) and source.ndim == 2:
            return enhanced if enhanced.shape == source.shape else enhanced.T
        return enhanced[:, 0] if enhanced.shape[1] == 1 else enhanced


def load_denoiser(path: Path, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> Denoiser:
    graph = TracedGraph(metadata["program"], tensors)
    window_length = int(metadata["window"])
    if (shape := infer_output_shape(graph, (1, window_length))) != (1, window_length):
        raise SemibreveError(f"its output has shape {shape}, expected (1, window) = {(1, window_length)}")
    return Denoiser(graph, window_length)
