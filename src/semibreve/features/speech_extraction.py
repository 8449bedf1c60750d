"""Preparing a speech dataset: its samples, its time-aligned pairs, and a speaker-disjoint split."""

import logging
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from scipy import fft

from semibreve.core.config import Settings
from semibreve.core.errors import SemibreveError, error_context, raise_if_errors
from semibreve.core.fs import atomic_write, hash_json
from semibreve.core.paths import VALUES
from semibreve.data.audio import AudioInfo, decode_all, decode_clip, open_clip, try_read_clips
from semibreve.data.clip_index import ClipIndex, compute_clip_id
from semibreve.data.corpus import Clip, Speech
from semibreve.data.dataset import Dataset
from semibreve.data.fingerprint import Fingerprinter
from semibreve.data.pronunciation import PHONE_IDS
from semibreve.data.splits.duplicates import find_shared_audio
from semibreve.data.splits.folds import Partition, SharedAudio
from semibreve.data.splits.links import Link, find_connected_components, link_equal_keys, link_overlapping_segments
from semibreve.features.speech_store import SAMPLE_RATE, SpeechStore, Utterance

MIN_SECONDS, MAX_SECONDS, MAX_TRANSCRIBED_SECONDS = 0.1, 600, 120
# A CTC recogniser emits at most 25 phones per second, and needs a blank between repeated phones.
MAX_PHONES_PER_SECOND = 22
MAX_LAG_SECONDS = 2
ALIGNMENT_WINDOW_SECONDS = 30
# The cross-correlation's peak over its RMS. Real pairs exceed 90, and mismatched pairs stay below 20.
MIN_PEAK_RATIO = 25
HOLDOUT_FRACTIONS = {Partition.TEST: 0.15, Partition.VALIDATION: 0.1}
PARTITION_BY_SPLIT = {"train": Partition.TRAIN, "validation": Partition.VALIDATION, "test": Partition.TEST}

log = logging.getLogger(__name__)


def _read_samples(clip: Clip, max_seconds: int) -> tuple[AudioInfo, np.ndarray]:
    with open_clip(clip) as (reader, frame_count):
        if not MIN_SECONDS <= (seconds := frame_count / reader.samplerate) <= max_seconds:
            raise SemibreveError(
                f"its duration is {seconds:,.2f} s, outside {MIN_SECONDS} to {max_seconds} s. "
                "Segment a long recording with `start` and `end`"
            )
    blocks: list[np.ndarray] = []
    audio_info = decode_clip(clip, SAMPLE_RATE, blocks.append)
    samples = np.concatenate(blocks)
    if not audio_info.digest:
        raise SemibreveError("it is silent")
    # Some programs write floats on the scale of 16-bit integers.
    return audio_info, samples / 2**15 if 2**6 < np.abs(samples).max() <= 2**15 else samples


def _estimate_lag(noisy: np.ndarray, clean: np.ndarray) -> tuple[int, float]:
    """Return the delay of `noisy` in samples, and the cross-correlation's ratio of peak to RMS.

    Spectral whitening (GCC-PHAT with exponent 0.8) sharpens the peak, and suppresses mains hum.
    """
    max_lag = MAX_LAG_SECONDS * SAMPLE_RATE
    fft_size = fft.next_fast_len(max(len(noisy), len(clean)) + max_lag, real=True)
    cross_spectrum = fft.rfft(noisy, fft_size) * fft.rfft(clean, fft_size).conj()
    lags = np.arange(-min(max_lag, len(clean) // 2), min(max_lag, len(noisy) // 2))
    correlation = np.abs(fft.irfft(cross_spectrum / (np.abs(cross_spectrum) + 1e-12) ** 0.8, fft_size)[lags])
    return int(lags[correlation.argmax()]), float(correlation.max() / (np.sqrt(np.mean(correlation**2)) + 1e-30))


def align_pair(noisy: np.ndarray, clean: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
    """Time-align two waveforms of shape `(samples,)` at `SAMPLE_RATE`.

    Return both, trimmed to their overlap, and the delay of `noisy` in samples. Raise if they do not match, or drift.
    """
    window_length = ALIGNMENT_WINDOW_SECONDS * SAMPLE_RATE
    common_length = min(len(noisy), len(clean))
    starts = {0, max(0, common_length - window_length)}
    (lag, peak_ratio), *later_estimates = [
        _estimate_lag(noisy[start : start + window_length], clean[start : start + window_length])
        for start in sorted(starts)
    ]
    if peak_ratio < MIN_PEAK_RATIO:
        raise SemibreveError(f"it does not match its clean file at any offset up to {MAX_LAG_SECONDS} s")
    if any(
        abs(later_lag - lag) > 1 and later_peak_ratio >= MIN_PEAK_RATIO
        for later_lag, later_peak_ratio in later_estimates
    ):
        raise SemibreveError("it drifts against its clean file: their offset differs between start and end")
    noisy, clean = noisy[max(lag, 0) :], clean[max(-lag, 0) :]
    return noisy[: len(clean)], clean[: len(noisy)], lag


def _read_signals(clip: Clip) -> tuple[AudioInfo, list[np.ndarray], bool]:
    """Return the clip's metadata, its waveform and any clean one, and whether the pair was shifted or trimmed."""
    speech = clip.speech or Speech()
    max_seconds = MAX_TRANSCRIBED_SECONDS if speech.words else MAX_SECONDS
    audio_info, samples = _read_samples(clip, max_seconds)
    if (phone_count := sum(map(len, speech.phones))) > MAX_PHONES_PER_SECOND * audio_info.seconds:
        raise SemibreveError(f"its text has {phone_count} phones, too many for {audio_info.seconds:.1f} s")
    if not speech.clean:
        return audio_info, [samples], False
    with error_context(f"its clean file {speech.clean}"):
        _, clean = _read_samples(replace(clip, path=speech.clean), max_seconds)
    *pair, lag = align_pair(samples, clean)
    return audio_info, pair, bool(lag) or abs(len(samples) - len(clean)) > 1


def _hold_out_components(
    components: list[list[int]],
    partitions: list[Partition],
    missing_partitions: Sequence[Partition],
    clip_index: ClipIndex,
) -> None:
    """Move whole training `components` to each missing partition, in place, until it has its `HOLDOUT_FRACTIONS`."""
    available_components = [
        component for component in components if all(partitions[index] == Partition.TRAIN for index in component)
    ]
    available_components.sort(
        key=lambda component: hash_json(
            min(clip_index.clips[index].group or clip_index.file_digests[index] for index in component)
        )
    )
    if len(available_components) <= len(missing_partitions):
        raise SemibreveError(
            "There are too few speakers (or, without speakers, recordings) for disjoint training, validation and "
            "test sets. Add speakers, or set `split` in each row."
        )
    clip_count = sum(map(len, available_components))
    for remaining_count, partition in reversed(list(enumerate(reversed(missing_partitions)))):
        held_out_count = 0
        while (
            held_out_count < HOLDOUT_FRACTIONS[partition] * clip_count
            and len(available_components) > 1 + remaining_count
        ):
            for index in available_components.pop():
                partitions[index] = partition
                held_out_count += 1


def assign_speech_partitions(
    clip_index: ClipIndex, audio_infos: Sequence[AudioInfo], *, is_official: bool
) -> tuple[list[Partition], list[str]]:
    """Return each clip's partition, and caveats to report with the scores.

    Declared splits are kept, and a missing test or validation split is held out of training. Duplicates in different
    splits are an error, unless `is_official`.
    """
    clips = clip_index.clips
    all_indices = range(len(clips))
    if any(clip.split for clip in clips):
        raise_if_errors(
            [str(clip) for clip in clips if not clip.split], "These rows have no split, though others have:"
        )
    partitions = [PARTITION_BY_SPLIT[clip.split or "train"] for clip in clips]
    if Partition.TRAIN not in partitions:
        raise SemibreveError("No row is in the train split.")
    if is_official:
        shared_audio = SharedAudio([audio_info.digest for audio_info in audio_infos], clip_index.file_digests)
    else:
        shared_audio = find_shared_audio(clip_index, audio_infos, references=all_indices)
    clean_keys = (
        (index, (digest, clips[index].start)) for index, digest in enumerate(clip_index.clean_file_digests) if digest
    )
    duplicate_links: list[Link] = [
        *link_equal_keys(enumerate(shared_audio.digests)),
        *link_equal_keys(clean_keys),
        *link_overlapping_segments(clips, shared_audio.recordings, all_indices),
        *((excerpt.clip, excerpt.source) for excerpt in shared_audio.excerpts),
    ]
    if not is_official:
        raise_if_errors(
            [
                f"{clips[first]} = {clips[second]}"
                for first, second in sorted({(min(link), max(link)) for link in duplicate_links})
                if partitions[first] != partitions[second]
            ],
            "Data leakage: these duplicate utterances have different values of `split`. Assign each pair to one split:",
        )
    speaker_links = list(
        link_equal_keys((index, clips[index].group or shared_audio.recordings[index]) for index in all_indices)
    )
    if missing_partitions := [partition for partition in HOLDOUT_FRACTIONS if partition not in partitions]:
        _hold_out_components(
            find_connected_components(all_indices, [*duplicate_links, *speaker_links]),
            partitions,
            missing_partitions,
            clip_index,
        )
    crossing_count = len({first for first, second in speaker_links if partitions[first] != partitions[second]})
    notes = []
    if crossing_count:
        notes.append(f"Speakers or recordings with clips in more than one split: {crossing_count:,}.")
    if not any(clip.group for clip in clips):
        notes.append("The manifest names no speakers, so the test speakers may also be in the training set.")
    return partitions, notes


def write_samples(dataset: Dataset, directory: Path) -> SpeechStore:
    """Decode every clip once into `directory`, and return the store, which is incomplete until it is saved."""
    clip_index = dataset.load_clip_index()
    lock = threading.Lock()
    # By `id(clip)`: the offset in samples, the sample count and the RMS.
    signal_infos: dict[int, tuple[int, int, float]] = {}
    adjusted_clips: list[Clip] = []
    with atomic_write(directory / VALUES) as file, error_context(dataset.origin):

        def write_clip(clip: Clip) -> AudioInfo:
            audio_info, signals, was_adjusted = _read_signals(clip)
            if dataset.source == "user":
                # Fingerprint the clean signal if there is one: pairs may share their noise.
                fingerprinter = Fingerprinter(SAMPLE_RATE)
                fingerprinter.update(signals[-1])
                audio_info = replace(audio_info, fingerprint=fingerprinter.compute())
            if was_adjusted:
                adjusted_clips.append(clip)
            values = np.concatenate(signals).astype(np.float16)
            with lock:
                signal_infos[id(clip)] = file.tell() // 2, len(signals[0]), float(np.sqrt(np.mean(signals[0] ** 2)))
                file.write(values.data)
            return audio_info

        audio_infos = decode_all(clip_index, lambda _, clips: try_read_clips(clips, write_clip))
        partitions, notes = assign_speech_partitions(clip_index, audio_infos, is_official=dataset.source == "corpus")
    if adjusted_clips:
        notes.append(f"Pairs that were time-aligned, or trimmed to their common length: {len(adjusted_clips):,}.")
        log.info("Time-aligned or trimmed to match its clean file, for example: %s", adjusted_clips[0])
    utterances = []
    for clip, file_digest, partition in zip(clip_index.clips, clip_index.file_digests, partitions, strict=True):
        speech = clip.speech or Speech()
        offset, sample_count, rms = signal_infos[id(clip)]
        utterances.append(
            Utterance(
                clip_id=compute_clip_id(clip, file_digest),
                partition=partition,
                speaker=clip.group or "",
                offset=offset,
                sample_count=sample_count,
                has_clean=bool(speech.clean),
                rms=rms,
                words=list(speech.words),
                phones=[[PHONE_IDS[phone] for phone in word] for word in speech.phones],
                ratings=list(speech.ratings),
                is_misread=speech.is_misread,
                is_child=speech.is_child,
                is_noise=speech.is_noise,
            )
        )
    for note in notes:
        log.info("%s: %s", dataset.name, note)
    return SpeechStore(directory, utterances, notes)


def prepare_speech(dataset: Dataset, _settings: Settings, directory: Path) -> None:
    write_samples(dataset, directory).save()
