"""Opening a clip and reading its samples in blocks.

libsndfile reads what it can read completely: it opens a WAV file 25 times as fast as FFmpeg, and decodes Opus at the
recording's own rate. FFmpeg reads everything else.
"""

__lazy_modules__ = ["av", "semibreve.data.ffmpeg_reader"]

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import soundfile

from semibreve.core.errors import SemibreveError
from semibreve.data.audio_headers import find_undeclared_wav_data, inspect_ogg_pages, is_data_truncated
from semibreve.data.corpus import Clip
from semibreve.data.ffmpeg_reader import FfmpegDecoder, load_index

MIN_RATE, MAX_RATE = 1_000, 768_000
MAX_HOURS = 48
# Times in a manifest are rounded, and lossy formats trim a little.
END_TOLERANCE_SECONDS = 0.1
UNKNOWN_FRAMES = 2**63 - 1
# Subtypes that libsndfile can read without a header.
UNCOMPRESSED_SUBTYPES = ("PCM", "FLOAT", "DOUBLE", "ULAW", "ALAW")


class UnreadableAudioError(SemibreveError):
    """The file is not valid audio, whichever part of it is requested."""


class FileSlice(io.FileIO):
    """A read-only file whose positions and size are those of `byte_range`."""

    def __init__(self, path: Path, byte_range: range) -> None:
        super().__init__(path)
        self._byte_range = byte_range
        self.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = {os.SEEK_SET: self._byte_range.start, os.SEEK_CUR: super().tell(), os.SEEK_END: self._byte_range.stop}
        return super().seek(origins[whence] + offset) - self._byte_range.start

    def tell(self) -> int:
        return super().tell() - self._byte_range.start


@dataclass
class AudioReader:
    """An open recording. `read_blocks` reads the range that `select_range` set."""

    path: Path
    samplerate: int
    channels: int
    total_frames: int
    #: libsndfile's format and subtype, if it has them.
    encoding: tuple[str, str] | None
    #: None if FFmpeg decodes the file.
    sound_file: soundfile.SoundFile | None = None
    is_truncated: bool = False
    has_outdated_header: bool = False
    corrupt_frame_count: int = 0
    start_frame: int = 0
    frame_count: int = 0
    is_segment: bool = False

    @property
    def note(self) -> str:
        """The file's defects, or an empty string. Some are only known after reading."""
        seconds = self.total_frames / self.samplerate
        notes = []
        if self.is_truncated:
            notes.append(f"the file is truncated; its first {seconds:,.2f} s are readable")
        if self.has_outdated_header:
            notes.append(f"its header declares the wrong length; all {seconds:,.2f} s are readable")
        if self.corrupt_frame_count:
            notes.append(f"{self.corrupt_frame_count / self.samplerate:,.2f} s are corrupt and were read as silence")
        return ", and ".join(notes)

    def select_range(self, start: float, end: float | None) -> None:
        """Select the frames from `start` to `end`, in seconds."""
        rate = self.samplerate
        self.start_frame = round(start * rate)
        end_frame = self.total_frames if end is None else round(end * rate)
        if self.start_frame >= self.total_frames or end_frame > self.total_frames + END_TOLERANCE_SECONDS * rate:
            raise self._make_range_error()
        self.frame_count = max(1, min(end_frame, self.total_frames) - self.start_frame)
        self.is_segment = end is not None

    def _make_range_error(self) -> SemibreveError:
        cause = " (the file is truncated)" if self.is_truncated else ""
        seconds = self.total_frames / self.samplerate
        return SemibreveError(f"the segment runs past the recording's end, at {seconds:.2f} s{cause}")

    def _decode_blocks(self, block_frames: int) -> Iterator[np.ndarray]:
        position = self.start_frame
        end_frame = position + self.frame_count
        if self.sound_file is not None:
            try:
                if position:
                    self.sound_file.seek(position)
                while position < end_frame:
                    count = min(block_frames, end_frame - position)
                    if not len(block := self.sound_file.read(count, dtype="float32", always_2d=True)):
                        return
                    position += len(block)
                    yield block
                return
            except soundfile.LibsndfileError:
                pass  # A damaged FLAC frame is detected only here. FFmpeg resynchronises after it.
        with _translate_ffmpeg_errors():
            index = load_index(self.path, MAX_HOURS * 3600)
            if (index.sample_rate, index.channels) != (self.samplerate, self.channels):
                raise ValueError("inconsistent sample rate or channel count")
            if position < index.frame_count:
                decoder = FfmpegDecoder(self.path, index)
                yield from decoder.read_blocks(position, end_frame - position, block_frames)
                self.corrupt_frame_count = decoder.corrupt_frame_count
            else:
                self.total_frames = index.frame_count

    def read_blocks(self, block_frames: int) -> Iterator[np.ndarray]:
        """Yield float32 blocks of shape `(frames, channels)`, with at most `block_frames` frames each."""
        read_count = 0
        for block in self._decode_blocks(block_frames):
            read_count += len(block)
            if not np.abs(block).max() < 2**32:
                raise UnreadableAudioError("has samples that are not numbers (NaN), or of magnitude 2**32 or more")
            yield block
        if not read_count or self.frame_count - read_count > END_TOLERANCE_SECONDS * self.samplerate:
            self.is_truncated = True
            self.total_frames = min(self.total_frames, self.start_frame + read_count)
            if not self.total_frames:
                raise UnreadableAudioError("the file is truncated before its first sample")
            if self.is_segment or not read_count:
                raise self._make_range_error()


@contextmanager
def _translate_ffmpeg_errors() -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, ValueError, OSError) as error:
        reason = getattr(error, "strerror", None) or error
        raise UnreadableAudioError(f"cannot be decoded as audio ({reason})") from None


def _open_with_ffmpeg(path: Path, encoding: tuple[str, str] | None = None) -> AudioReader:
    with _translate_ffmpeg_errors():
        if not path.stat().st_size:
            raise ValueError("the file is empty")
        index = load_index(path, MAX_HOURS * 3600)
    if index.demuxer == "mp3":
        encoding = "MP3", "MPEG_LAYER_III"
    return AudioReader(
        path, index.sample_rate, index.channels, index.frame_count, encoding, is_truncated=index.is_truncated
    )


def _open_reader(path: Path, exit_stack: ExitStack) -> AudioReader:
    # libsndfile estimates the length of an MP3, stops there, and seeks in linear time.
    if path.suffix.lower() == ".mp3":
        return _open_with_ffmpeg(path)
    try:
        sound_file = exit_stack.enter_context(soundfile.SoundFile(os.fsencode(path)))
    except soundfile.LibsndfileError:
        return _open_with_ffmpeg(path)
    except TypeError:
        raise UnreadableAudioError("raw samples without a header cannot be decoded") from None
    container, subtype = encoding = sound_file.format, sound_file.subtype
    parser_log = sound_file.extra_info
    is_truncated, is_chained = inspect_ogg_pages(path) if container == "OGG" else (is_data_truncated(parser_log), False)
    data_range = find_undeclared_wav_data(path, parser_log)
    if data_range and subtype.startswith(UNCOMPRESSED_SUBTYPES):
        # FFmpeg would parse the undeclared samples as chunks, which takes minutes for gigabytes of silence.
        samples = exit_stack.enter_context(FileSlice(path, data_range))
        sound_file = soundfile.SoundFile(
            samples, "r", sound_file.samplerate, sound_file.channels, subtype, "LITTLE", "RAW"
        )
        reader = AudioReader(
            path,
            sound_file.samplerate,
            sound_file.channels,
            sound_file.frames,
            encoding,
            exit_stack.enter_context(sound_file),
        )
    elif data_range or is_chained or container == "MP3" or sound_file.frames == UNKNOWN_FRAMES:
        reader = _open_with_ffmpeg(path, encoding)
    else:
        reader = AudioReader(path, sound_file.samplerate, sound_file.channels, sound_file.frames, encoding, sound_file)
    reader.has_outdated_header = bool(data_range)
    reader.is_truncated |= is_truncated
    return reader


@contextmanager
def open_clip(clip: Clip) -> Iterator[tuple[AudioReader, int]]:
    """Yield a reader for the clip's range of its file, and the number of frames in that range."""
    with ExitStack() as exit_stack:
        reader = _open_reader(clip.path, exit_stack)
        if not MIN_RATE <= (rate := reader.samplerate) <= MAX_RATE:
            raise UnreadableAudioError(f"its sample rate, {rate:,} Hz, is outside {MIN_RATE:,} to {MAX_RATE:,} Hz")
        if not reader.total_frames:
            raise UnreadableAudioError("contains no samples")
        if reader.total_frames > MAX_HOURS * 3600 * rate:
            raise SemibreveError(f"is longer than the limit of {MAX_HOURS} hours")
        reader.select_range(clip.start, clip.end)
        yield reader, reader.frame_count
