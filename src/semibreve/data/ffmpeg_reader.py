"""Decoding with FFmpeg, through PyAV: MP3, AAC and other codecs, and files whose header has the wrong length."""

import os
import threading
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

# Playlist demuxers are excluded: they open the files and URLs that the input names.
DEMUXERS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,flac,matroska,mov,mp3,ogg,w64,wav,wv"
# These have no seek table, so FFmpeg would parse them from the first byte on every seek.
ELEMENTARY_STREAMS = {"aac", "ac3", "mp3"}
SEEK_POINT_PACKETS = 32
# Decoded and discarded before a segment, to restore the MP3 bit reservoir and the transform's overlap.
PREROLL_SECONDS = 1
TRUNCATION_TOLERANCE_SECONDS = 0.1
MAX_CACHED_INDEXES = 1 << 16

type AudioPacket = av.Packet[av.AudioStream]

_index_locks = [threading.Lock() for _ in range(64)]


@dataclass(frozen=True, slots=True)
class StreamIndex:
    """The measured length of an audio stream. Seek point i is frame `frame_offsets[i]`, at `byte_offsets[i]`."""

    demuxer: str
    sample_rate: int
    layout: str
    channels: int
    frame_count: int
    is_truncated: bool
    frame_offsets: Sequence[int]
    byte_offsets: Sequence[int]


def _open_container(path: Path, demuxer: str | None = None, byte_offset: int = 0) -> InputContainer:
    options = {"format_whitelist": DEMUXERS, "protocol_whitelist": "file", "skip_initial_bytes": str(byte_offset)}
    with path.open("rb") as file:
        if file.read(12)[8:] == b"WAVE":
            options["ignore_length"] = "1"  # Read to the end of the file, whatever size the data chunk declares.
    return av.open(f"file:{path}", format=demuxer, container_options=options)


def _demux_packets(container: InputContainer) -> Iterator[AudioPacket]:
    """Yield the first audio stream's packets, up to the end of the file or of its parsable part."""
    with suppress(av.InvalidDataError, av.EOFError):
        yield from (packet for packet in container.demux(audio=0) if packet.size)


def _count_trimmed_frames(packet: AudioPacket) -> int:
    """Return the encoder delay and padding, in frames, that the decoder removes because of this packet."""
    if not packet.has_sidedata("skip_samples"):
        return 0
    return int(np.frombuffer(bytes(packet.get_sidedata("skip_samples")), "<u4", 2).sum())


def _ends_with_partial_frame(packets: Sequence[AudioPacket]) -> bool:
    """MP3 frames whose first three header bytes are equal have the same size."""
    *previous_packets, last_packet = map(bytes, packets)
    sizes = [len(data) for data in previous_packets if data[:3] == last_packet[:3]]
    return bool(sizes) and len(last_packet) < min(sizes)


@lru_cache(MAX_CACHED_INDEXES)
def _build_index(path: Path, file_version: tuple[int, ...], max_seconds: int) -> StreamIndex:
    """Demux the file once, without decoding. `file_version` is only part of the cache key."""
    with _open_container(path) as container:
        if not container.streams.audio or not (stream := container.streams.audio[0]).cctx:
            raise ValueError("no audio stream with a known codec")
        demuxer, sample_rate, layout = container.format.name, stream.cctx.sample_rate, stream.cctx.layout
        if not sample_rate or not layout.nb_channels or not stream.time_base:
            raise ValueError("no sample rate or channel count")
        frames_per_tick = float(stream.time_base * sample_rate)
        declared_count = round((stream.duration or 0) * frames_per_tick)
        frame_offsets, byte_offsets = array("q"), array("q")
        ticks = 0
        trimmed_count = 0
        recent_packets = deque[AudioPacket](maxlen=SEEK_POINT_PACKETS)
        for packet_index, packet in enumerate(_demux_packets(container)):
            if packet_index % SEEK_POINT_PACKETS == 0:
                frame_offsets.append(round(ticks * frames_per_tick) - trimmed_count)
                byte_offsets.append(packet.pos or 0)
                if frame_offsets[-1] > max_seconds * sample_rate:
                    break
            ticks += packet.duration or 0
            trimmed_count += _count_trimmed_frames(packet)
            recent_packets.append(packet)
        frame_count = max(0, round(ticks * frames_per_tick) - trimmed_count)
        if demuxer not in {*ELEMENTARY_STREAMS, "ogg"} and recent_packets and (last_packet := recent_packets[-1]).pts:
            # Rounded packet durations, as in Matroska, drift when summed. Timestamps do not.
            frame_count = round(
                (last_packet.pts + (last_packet.duration or 0) - (stream.start_time or 0)) * frames_per_tick
            )
        # An elementary stream's duration is an estimate from its bit rate, unless a header also gave a start time.
        has_length_header = demuxer not in ELEMENTARY_STREAMS or bool(stream.start_time)
        missing_seconds = (declared_count - frame_count) / sample_rate
        is_truncated = has_length_header and missing_seconds > TRUNCATION_TOLERANCE_SECONDS
        if demuxer == "mp3" and recent_packets:
            # Concatenated files keep their first header, which FFmpeg then replaces with an estimate.
            is_truncated = is_truncated and _is_shorter_than_header(path, byte_offsets[0])
            is_truncated = is_truncated or _ends_with_partial_frame(recent_packets)
    return StreamIndex(
        demuxer, sample_rate, layout.name, layout.nb_channels, frame_count, is_truncated, frame_offsets, byte_offsets
    )


def _is_shorter_than_header(path: Path, audio_offset: int) -> bool:
    """Compare an MP3's size with the byte count in its Xing or Info header, which precedes `audio_offset`."""
    with path.open("rb") as file:
        file.seek(start := max(0, audio_offset - 1441))  # The largest MPEG layer III frame.
        header = file.read(audio_offset - start)
    tag_offset = max(header.rfind(b"Xing"), header.rfind(b"Info"))
    return tag_offset >= 0 and path.stat().st_size - start < int.from_bytes(header[tag_offset + 12 : tag_offset + 16])


def load_index(path: Path, max_seconds: int) -> StreamIndex:
    """Return the file's cached index. Indexing stops after `max_seconds`."""
    file_stat = path.stat()
    # Threads that read segments of one file wait for one index, instead of each building it.
    with _index_locks[file_stat.st_ino % len(_index_locks)]:
        file_version = file_stat.st_ino, file_stat.st_size, file_stat.st_mtime_ns, file_stat.st_ctime_ns
        return _build_index(Path(os.path.abspath(path)), file_version, max_seconds)


class FfmpegDecoder:
    """Decodes one range of an indexed file. A corrupt packet becomes silence, so that later times stay correct."""

    def __init__(self, path: Path, index: StreamIndex) -> None:
        self.path = path
        self.index = index
        self.corrupt_frame_count = 0

    def _decode_frames(self, container: InputContainer) -> Iterator[av.AudioFrame]:
        stream = container.streams.audio[0]
        has_decoded = False
        for packet in _demux_packets(container):
            try:
                frames = stream.decode(packet)
                has_decoded = True
            except av.FFmpegError:
                frame_count = round((packet.duration or 0) * (stream.time_base or 0) * self.index.sample_rate)
                if not frame_count:
                    continue
                self.corrupt_frame_count += frame_count
                silence = np.zeros((1, frame_count * self.index.channels), np.float32)
                frames = [av.AudioFrame.from_ndarray(silence, "flt", self.index.layout)]
                frames[0].sample_rate = self.index.sample_rate
                frames[0].pts = packet.pts
            yield from frames
        if not has_decoded:
            raise ValueError("no valid audio packet")
        yield from stream.decode(None)

    def _convert_frames(self, frames: Iterator[av.AudioFrame]) -> Iterator[tuple[int | None, np.ndarray]]:
        """Yield timestamps and float32 samples. Concatenated streams may change their rate or layout."""
        index = self.index
        resampler = None
        input_format = None
        timestamp = None
        for frame in frames:
            if input_format != (frame_format := (frame.format.name, frame.layout.name, frame.sample_rate)):
                if resampler:
                    yield from (
                        (timestamp, self._convert_to_array(resampled_frame))
                        for resampled_frame in resampler.resample(None)
                    )
                layout = frame.layout if frame.layout.nb_channels == index.channels else index.layout
                resampler = av.AudioResampler("flt", layout, index.sample_rate)
                input_format = frame_format
            assert resampler
            timestamp = frame.pts
            yield from (
                (timestamp, self._convert_to_array(resampled_frame)) for resampled_frame in resampler.resample(frame)
            )
        if resampler:
            yield from (
                (timestamp, self._convert_to_array(resampled_frame)) for resampled_frame in resampler.resample(None)
            )

    def _convert_to_array(self, frame: av.AudioFrame) -> np.ndarray:
        samples = np.frombuffer(frame.planes[0], np.float32, frame.samples * self.index.channels)
        return samples.reshape(-1, self.index.channels)

    def _read_samples_from(self, start_frame: int) -> Iterator[np.ndarray]:
        index = self.index
        seek_frame = start_frame - PREROLL_SECONDS * index.sample_rate
        position: int | None = 0
        byte_offset = 0
        if (
            index.demuxer in ELEMENTARY_STREAMS
            and (seek_point := bisect_right(index.frame_offsets, seek_frame) - 1) > 0
        ):
            position = index.frame_offsets[seek_point]
            byte_offset = index.byte_offsets[seek_point]
        with _open_container(self.path, index.demuxer.partition(",")[0], byte_offset) as container:
            stream = container.streams.audio[0]
            frames_per_tick = (stream.time_base or 1) * index.sample_rate
            start_time = stream.start_time or 0
            # Timestamps restart in each link of a chained Ogg file, so it is decoded from its beginning.
            if seek_frame > 0 and index.demuxer not in {*ELEMENTARY_STREAMS, "ogg"}:
                container.seek(start_time + int(seek_frame / frames_per_tick), stream=stream)
                position = None
            for timestamp, samples in self._convert_frames(self._decode_frames(container)):
                if position is None:
                    position = round(((timestamp or 0) - start_time) * frames_per_tick)
                if position + len(samples) > start_frame:
                    yield samples[max(0, start_frame - position) :]
                else:
                    self.corrupt_frame_count = 0
                position += len(samples)

    def read_blocks(self, start_frame: int, frame_count: int, block_frames: int) -> Iterator[np.ndarray]:
        """Yield up to `frame_count` frames from `start_frame`, in blocks of shape `(block_frames, channels)`."""
        block = np.empty((min(block_frames, frame_count), self.index.channels), np.float32)
        filled_count = 0
        for samples in self._read_samples_from(start_frame):
            while len(samples):
                count = min(len(samples), len(block) - filled_count)
                block[filled_count : filled_count + count] = samples[:count]
                samples = samples[count:]
                filled_count += count
                if filled_count == len(block):
                    yield block
                    if not (frame_count := frame_count - filled_count):
                        return
                    block = np.empty((min(block_frames, frame_count), self.index.channels), np.float32)
                    filled_count = 0
        if filled_count:
            yield block[:filled_count]
