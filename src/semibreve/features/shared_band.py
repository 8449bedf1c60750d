"""The frequency band that a user's labelled clips share, so that a clip's bandwidth cannot reveal its class."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from semibreve.core.errors import SemibreveError
from semibreve.core.grouping import group_by
from semibreve.data.audio import AudioInfo, probe_clip, scan_audio
from semibreve.data.bandwidth import USABLE_BANDWIDTH_FRACTION
from semibreve.data.clip_index import ClipIndex
from semibreve.data.corpus import Clip
from semibreve.data.splits.folds import Folds, Partition
from semibreve.features.config import FeatureSettings, Frontend
from semibreve.features.window_length import find_sound_duration

PROBED_CLIPS = 1_000
MIN_PROBED_CLIPS_PER_CLASS = 20
# Outliers are at most these fractions of the labelled clips, and of any class.
MAX_OUTLIER_FRACTION = 0.05
MAX_CLASS_OUTLIER_FRACTION = 0.2
# A cutoff estimate varies between clips of one source, so it must be below this fraction of the band to count.
CUTOFF_TOLERANCE = 0.85


def find_shared_minimum(values: Sequence[float], labels: Sequence[str | None]) -> float:
    """Return the highest value that all clips reach, except outliers that are rare overall and in each class."""
    classes = group_by(range(len(values)), labels.__getitem__).values()
    class_minima = (
        sorted(values[index] for index in indices)[int(MAX_CLASS_OUTLIER_FRACTION * len(indices))]
        for indices in classes
    )
    return min(sorted(values)[int(MAX_OUTLIER_FRACTION * len(values))], *class_minima)


def _probe_labelled_clips(
    clip_index: ClipIndex, channel: int | None, *, is_corpus: bool
) -> list[tuple[Clip, AudioInfo]]:
    """Return a sample of clips with their metadata. Clips are in digest order, so the first are a random sample."""
    probes = []
    class_counts = Counter[str]()
    for index, clip in enumerate(clip for clip in clip_index.clips if clip.is_labelled):
        names = clip.class_names or ("",)
        if index < PROBED_CLIPS or (
            not is_corpus and min(class_counts[name] for name in names) < MIN_PROBED_CLIPS_PER_CLASS
        ):
            class_counts.update(names)
            with suppress(SemibreveError):
                probes.append((clip, probe_clip(clip, channel, measure_bandwidth=not is_corpus)))
    if not probes:
        scan_audio(clip_index, channel)
    return probes


def resolve_frontend(settings: FeatureSettings, clip_index: ClipIndex, *, is_corpus: bool) -> Frontend:
    """Complete `settings` from the labelled clips. A corpus keeps its median rate and the whole band."""
    is_multi_label = any(clip.labels is not None for clip in clip_index.clips)
    if is_corpus and not is_multi_label and settings.sample_rate and settings.clip_seconds:
        return settings.resolve([], [])
    probes = _probe_labelled_clips(clip_index, settings.channel, is_corpus=is_corpus)
    labels, audio_infos = zip(
        *((name, audio_info) for clip, audio_info in probes for name in clip.class_names or ("",)), strict=True
    )
    rates = [audio_info.sample_rate for audio_info in audio_infos]
    if is_corpus and not is_multi_label:
        return settings.resolve(rates, [audio_info.seconds for audio_info in audio_infos])
    duration, is_timed = find_sound_duration(
        clip_index.clips, [(clip, audio_info.seconds) for clip, audio_info in probes]
    )
    shared_rate = int(find_shared_minimum(rates, labels))
    frontend = settings.resolve(rates if is_corpus else [shared_rate], [duration], detects=is_multi_label and is_timed)
    if is_multi_label:
        frontend = replace(frontend, window_hop=frontend.samples // 2)
    if is_corpus:
        return frontend
    if not settings.encoder and frontend.sample_rate > shared_rate:
        return frontend  # An explicit `sample_rate` above the shared one asks for the wider band.
    usable_hertz = USABLE_BANDWIDTH_FRACTION * frontend.sample_rate
    bandwidth = min(usable_hertz, find_shared_minimum([audio_info.bandwidth for audio_info in audio_infos], labels))
    # The resampler's roll-off would distinguish the clips that it filters from those that it does not.
    is_partly_resampled = frontend.sample_rate in rates and max(rates) > frontend.sample_rate
    max_frequency = bandwidth if is_partly_resampled or bandwidth < usable_hertz else None
    return replace(frontend, max_frequency=max_frequency, fills_bands=True)


def is_narrowband(frontend: Frontend, audio_info: AudioInfo) -> bool:
    """Return whether the clip lacks the top of the frontend's band."""
    if not frontend.fills_bands or not audio_info.sample_rate:
        return False
    required_hertz = frontend.max_frequency or USABLE_BANDWIDTH_FRACTION * frontend.sample_rate
    return (
        USABLE_BANDWIDTH_FRACTION * audio_info.sample_rate < required_hertz
        or audio_info.bandwidth < CUTOFF_TOLERANCE * required_hertz
    )


def withhold_narrowband_clips(
    folds: Folds, clip_index: ClipIndex, audio_infos: Sequence[AudioInfo], frontend: Frontend
) -> Folds:
    """Remove labelled outliers from each fold's training set, so that no model can learn their class from their band.

    They are still scored. An encoder's features have no bands to fill, so its unlabelled outliers are removed too.
    """
    is_outlier = np.array([is_narrowband(frontend, audio_info) for audio_info in audio_infos])
    is_withheld = is_outlier & np.array([bool(frontend.encoder) or clip.is_labelled for clip in clip_index.clips])
    partitions = np.where(
        is_withheld & (folds.partitions == Partition.TRAIN), np.uint8(Partition.WITHHELD), folds.partitions
    )
    counts = {
        "Clips below the shared bandwidth, left out of each fold's training": is_withheld.sum(),
        "Unlabelled clips below the shared bandwidth, with extrapolated upper bands": (is_outlier & ~is_withheld).sum(),
    }
    notes = [f"{text}: {count:,}." for text, count in counts.items() if count]
    return replace(folds, partitions=partitions, notes=folds.notes + notes)
