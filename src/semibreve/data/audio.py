"""Block-wise audio decoding, with memory use independent of the file's duration."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Literal

import numpy as np
import soxr
from tqdm import tqdm

from semibreve.core.errors import MAX_ERRORS_SHOWN, SemibreveError, raise_if_errors
from semibreve.core.parallel import map_in_parallel
from semibreve.data.audio_reader import UnreadableAudioError
from semibreve.data.audio_reader import open_clip as open_clip
from semibreve.data.bandwidth import ANALYSIS_FRAMES, estimate_bandwidth
from semibreve.data.channels import Downmixer, average_channels, select_channel
from semibreve.data.clip_index import ClipIndex
from semibreve.data.corpus import Clip
from semibreve.data.fingerprint import NO_ANCHORS, Fingerprinter

DECODER_THREADS = min(8, os.cpu_count() or 1)
BLOCK_SAMPLES = 1 << 20
# Decoding many short clips is bound by the GIL. For fewer than this, forking costs more than it saves.
MIN_CLIPS_FOR_PROCESSES = 1_000

#: "mono" is `Downmixer`'s waveform, "mean" the plain mean even if it cancels, and "separate" keeps the channels.
type ChannelMode = Literal["mono", "mean", "separate"]
type BatchDecoder = Callable[[int, Sequence[Clip]], list[AudioInfo | SemibreveError]]

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class AudioInfo:
    """Metadata from decoding a clip. `digest` is the hash of its mono samples, and empty for silence."""

    digest: str
    seconds: float
    #: 0 for a file that was skipped.
    sample_rate: int
    #: The highest usable frequency in Hz, or 0 if it was not measured.
    bandwidth: float = 0.0
    #: The file's defects, or why it was skipped.
    note: str = ""
    #: `ANCHOR` records, if a fingerprint was requested.
    fingerprint: np.ndarray = field(default_factory=lambda: NO_ANCHORS, compare=False, repr=False)

    @property
    def is_skipped(self) -> bool:
        return not self.sample_rate


def probe_clip(clip: Clip, channel: int | None = None, *, measure_bandwidth: bool) -> AudioInfo:
    """Return a clip's duration, rate and optionally bandwidth, decoding at most one short block. It has no digest."""
    with open_clip(clip) as (reader, frame_count):
        bandwidth = 0.0
        if measure_bandwidth:
            block = select_channel(next(reader.read_blocks(ANALYSIS_FRAMES)), channel)
            bandwidth = estimate_bandwidth(block, reader.samplerate)
        return AudioInfo("", frame_count / reader.samplerate, reader.samplerate, bandwidth)


def decode_clip(
    clip: Clip,
    sample_rate: int | None = None,
    on_block: Callable[[np.ndarray], None] | None = None,
    *,
    channel: int | None = None,
    channel_mode: ChannelMode = "mono",
    measure_bandwidth: bool = False,
    with_fingerprint: bool = False,
    with_digest: bool = True,
) -> AudioInfo:
    """Decode a whole clip in blocks, and return its metadata.

    Args:
        clip: The file, and the time range in it.
        sample_rate: The output rate in Hz. None keeps the file's rate.
        on_block: Called with each float32 block of shape `(frames,)`, or `(frames, channels)` in mode "separate".
        channel: The 1-based channel to select. None uses all channels.
        channel_mode: How channels are combined: see `ChannelMode`.
        measure_bandwidth: Whether to estimate `AudioInfo.bandwidth` from the first block.
        with_fingerprint: Whether to compute `AudioInfo.fingerprint`.
        with_digest: Whether to compute `AudioInfo.digest`, which is otherwise empty.
    """
    with open_clip(clip) as (reader, _):
        rate = reader.samplerate
        hasher = hashlib.sha256()
        is_audible = False
        frame_count = 0
        bandwidth = 0.0
        fingerprinter = Fingerprinter(rate) if with_fingerprint else None
        mix_block = average_channels if channel_mode == "mean" else Downmixer().mix_block
        output_channels = reader.channels if channel_mode == "separate" and channel is None else 1
        resampler = soxr.ResampleStream(rate, sample_rate, output_channels) if sample_rate not in {None, rate} else None
        # Upsampling must not make a block large.
        block_frames = max(1, BLOCK_SAMPLES // reader.channels // max(1, (sample_rate or rate) // rate))
        for all_channels in reader.read_blocks(block_frames):
            block = select_channel(all_channels, channel)
            if measure_bandwidth and not frame_count:
                bandwidth = estimate_bandwidth(block, rate)
            frame_count += len(block)
            mono = mix_block(block) if with_digest or fingerprinter or channel_mode != "separate" else block
            if with_digest:
                is_audible = is_audible or bool(mono.any())
                hasher.update(mono.data)
            if fingerprinter:
                fingerprinter.update(mono)
            output = block if channel_mode == "separate" else mono
            if on_block:
                on_block(resampler.resample_chunk(output) if resampler else output)
        if on_block and resampler:
            on_block(resampler.resample_chunk(output[:0], last=True))
    digest = hasher.hexdigest()[:32] if is_audible else ""
    fingerprint = fingerprinter.compute() if fingerprinter else NO_ANCHORS
    return AudioInfo(digest, frame_count / rate, rate, bandwidth, reader.note, fingerprint)


def _pad_numbers(text: str) -> str:
    """Return a natural sort key, so that line 9 precedes line 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(9), text)


def _decode_batches(
    clip_index: ClipIndex,
    decode_batch: BatchDecoder,
    worker_count: int,
    *,
    skip_unlabelled: bool,
    allow_processes: bool,
) -> list[AudioInfo]:
    results: list[AudioInfo | SemibreveError] = []
    batches = list(batched(clip_index.clips, min(256, len(clip_index.clips) // (8 * worker_count) + 1)))
    with (
        map_in_parallel(
            lambda index: decode_batch(index, batches[index]),
            len(batches),
            worker_count,
            prefer_processes=allow_processes and len(clip_index.clips) >= MIN_CLIPS_FOR_PROCESSES,
        ) as batch_results,
        tqdm(total=len(clip_index.clips), unit="clip", desc="Reading audio", disable=None, leave=False) as progress_bar,
    ):
        for batch in batch_results:
            results += batch
            progress_bar.update(len(batch))
    for index, (clip, result) in enumerate(zip(clip_index.clips, results, strict=True)):
        if skip_unlabelled and not clip.is_labelled and isinstance(result, UnreadableAudioError):
            results[index] = AudioInfo("", 0.0, 0, note=f"skipped: {result}")
    decode_errors = [
        f"{clip}: {result}"
        for clip, result in zip(clip_index.clips, results, strict=True)
        if isinstance(result, SemibreveError)
    ]
    problems = sorted([*clip_index.missing, *decode_errors], key=_pad_numbers)
    hint = " (a manifest's paths are relative to its directory)" if clip_index.missing else ""
    raise_if_errors(problems, f"{len(problems):,} of the clips cannot be read{hint}. Repair or remove them:")
    return [result for result in results if isinstance(result, AudioInfo)]


def format_file_notes(clips: Sequence[Clip], audio_infos: Sequence[AudioInfo]) -> list[str]:
    """Return one line for each damaged or skipped file, up to `MAX_ERRORS_SHOWN`."""
    notes = {
        clip.path: f"{clip}: {audio_info.note}"
        for clip, audio_info in zip(clips, audio_infos, strict=True)
        if audio_info.note
    }
    lines = [notes[path] for path in sorted(notes)[:MAX_ERRORS_SHOWN]]
    if len(notes) > len(lines):
        lines.append(f"... and {len(notes) - len(lines):,} more damaged files")
    return lines


def decode_all(
    clip_index: ClipIndex,
    decode_batch: BatchDecoder,
    worker_count: int = DECODER_THREADS,
    *,
    skip_unlabelled: bool = False,
    allow_processes: bool = False,
) -> list[AudioInfo]:
    """Call `decode_batch(batch_index, clips)` in `worker_count` threads, and return one `AudioInfo` per clip.

    Each damaged file is logged. Every missing or unreadable file is reported in one error, except unreadable
    unlabelled ones if `skip_unlabelled`. With `allow_processes`, `decode_batch` may run in forked processes instead.
    """
    audio_infos = _decode_batches(
        clip_index, decode_batch, worker_count, skip_unlabelled=skip_unlabelled, allow_processes=allow_processes
    )
    for line in format_file_notes(clip_index.clips, audio_infos):
        log.warning("%s", line)
    return audio_infos


def try_read_clips(clips: Sequence[Clip], read_clip: Callable[[Clip], AudioInfo]) -> list[AudioInfo | SemibreveError]:
    """Return the result of `read_clip` for each clip, or the `SemibreveError` that it raised."""
    results: list[AudioInfo | SemibreveError] = []
    for clip in clips:
        try:
            results.append(read_clip(clip))
        except SemibreveError as error:
            results.append(error)
    return results


def scan_audio(clip_index: ClipIndex, channel: int | None = None) -> list[AudioInfo]:
    """Decode every clip, and return only its metadata. Unreadable unlabelled files are skipped."""
    read_clip = partial(decode_clip, channel=channel, measure_bandwidth=True, with_fingerprint=True)
    return _decode_batches(
        clip_index,
        lambda _, clips: try_read_clips(clips, read_clip),
        DECODER_THREADS,
        skip_unlabelled=True,
        allow_processes=True,
    )
