"""Feature extraction for a tagging dataset."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch

from semibreve.core.config import Settings, build_dataclass
from semibreve.core.errors import SemibreveError, error_context
from semibreve.core.fs import atomic_write
from semibreve.core.paths import VALUES
from semibreve.data.audio import AudioInfo, decode_all, scan_audio, try_read_clips
from semibreve.data.clip_index import compute_clip_id
from semibreve.data.corpus import Clip
from semibreve.data.dataset import Dataset
from semibreve.data.segments import NO_BACKGROUND_NOTE, is_short_segment, lacks_background, widen_segments
from semibreve.data.splits.duplicates import make_folds
from semibreve.features.backbone import Backbone
from semibreve.features.config import FeatureSettings, Frontend, find_longest_duration
from semibreve.features.shared_band import is_narrowband, resolve_frontend, withhold_narrowband_clips
from semibreve.features.store import MULTI_LABEL, UNLABELLED, FeatureStore
from semibreve.features.targets import check_event_times, list_classes, make_targets
from semibreve.features.windowing import Windower, make_extractor

COPY_BLOCK_BYTES = 1 << 20

log = logging.getLogger(__name__)


def _copy_windows(
    source: BinaryIO, target: BinaryIO, window_count: int, frontend: Frontend, audio_info: AudioInfo
) -> None:
    """Copy one clip's features, or drop those of a skipped clip. Bands above its bandwidth are edge-padded."""
    row_bytes = frontend.bands * np.dtype(np.float16).itemsize
    byte_count = window_count * frontend.frames * row_bytes
    block_bytes = COPY_BLOCK_BYTES // row_bytes * row_bytes
    for offset in range(0, byte_count, block_bytes):
        block = source.read(min(block_bytes, byte_count - offset))
        if not frontend.encoder and is_narrowband(frontend, audio_info):
            band_count = frontend.count_bands_below(audio_info.bandwidth)
            features = np.frombuffer(block, np.float16).reshape(-1, frontend.bands)[:, :band_count]
            block = np.pad(features, [(0, 0), (0, frontend.bands - band_count)], mode="edge").tobytes()
        if not audio_info.is_skipped:
            target.write(block)


def extract_features(dataset: Dataset, settings: Settings, directory: Path) -> None:
    """Decode every clip, and write a complete `FeatureStore` into `directory`."""
    clip_index = dataset.load_clip_index()
    is_corpus = dataset.source == "corpus"
    parts_directory = directory / "parts"
    shutil.rmtree(parts_directory, ignore_errors=True)
    parts_directory.mkdir()

    def decode_batch(batch_index: int, clips: Sequence[Clip]) -> list[AudioInfo | SemibreveError]:
        with (parts_directory / str(batch_index)).open("wb") as file:
            # A corpus's protocol fixes its clip length. A user's longer clip is kept whole, as several windows.
            windower = Windower(
                extractor, lambda features: file.write(features.numpy().data), averages_power=not dataset.crop_clips
            )
            audio_infos = try_read_clips(
                clips,
                lambda clip: windower.add_clip(
                    clip,
                    crop=dataset.crop_clips,
                    measure_bandwidth=frontend.fills_bands,
                    with_fingerprint=not is_corpus and not folds,
                ),
            )
            windower.flush()
        np.save(parts_directory / f"{batch_index}.npy", windower.window_counts)
        return audio_infos

    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with error_context(dataset.origin):
            frontend = resolve_frontend(build_dataclass(FeatureSettings, settings), clip_index, is_corpus=is_corpus)
            extractor = make_extractor(frontend)
            if frontend.encoder_input:
                # The weights are downloaded and validated once, here, and not by each run.
                Backbone(str(frontend.encoder), frontend.revision)
            folds = None
            decoded_clips = clip_index.clips
            if not is_corpus and any(is_short_segment(clip, frontend.seconds) for clip in decoded_clips):
                # A segment's context must not reach another fold, so the folds are made first.
                folds = make_folds(clip_index, dataset.folds, scan_audio(clip_index, frontend.channel), is_corpus=False)
                decoded_clips = widen_segments(decoded_clips, frontend.seconds, folds)
            audio_infos = decode_all(
                replace(clip_index, clips=decoded_clips),
                decode_batch,
                thread_count,
                skip_unlabelled=not is_corpus,
                allow_processes=not frontend.encoder,
            )
            durations = [audio_info.seconds for audio_info in audio_infos]
            check_event_times(clip_index.clips, durations)
            folds = folds or make_folds(clip_index, dataset.folds, audio_infos, is_corpus=is_corpus)
        window_counts = []
        remaining_infos = iter(audio_infos)
        with atomic_write(directory / VALUES) as values_file:
            for batch_index in range(len(list(parts_directory.glob("*.npy")))):
                batch_window_counts = np.load(parts_directory / f"{batch_index}.npy").tolist()
                with (parts_directory / str(batch_index)).open("rb") as part_file:
                    for window_count, audio_info in zip(batch_window_counts, remaining_infos, strict=False):
                        _copy_windows(part_file, values_file, window_count, frontend, audio_info)
                        window_counts.append(0 if audio_info.is_skipped else window_count)
                (parts_directory / str(batch_index)).unlink()
    finally:
        torch.set_num_threads(thread_count)
        shutil.rmtree(parts_directory)
    folds = withhold_narrowband_clips(folds, clip_index, audio_infos, frontend)
    if skipped_count := sum(audio_info.is_skipped for audio_info in audio_infos):
        folds = replace(folds, notes=[*folds.notes, f"Unlabelled clips skipped as unreadable: {skipped_count:,}."])
    classes = list_classes(clip_index.clips)
    class_indices = {None: MULTI_LABEL} | {label: index for index, label in enumerate(classes)}
    labelled_infos = [
        audio_info for audio_info, clip in zip(audio_infos, clip_index.clips, strict=True) if clip.is_labelled
    ]
    labelled_durations = [audio_info.seconds for audio_info in labelled_infos]
    targets = None
    if dataset.is_multi_label:
        starts = [clip.start for clip in decoded_clips]
        targets = make_targets(clip_index.clips, classes, durations, window_counts, frontend, starts)
    FeatureStore(
        directory=directory,
        frontend=extractor.frontend,
        classes=classes,
        labels=np.array([class_indices[clip.label] if clip.is_labelled else UNLABELLED for clip in clip_index.clips]),
        clip_ids=np.array(list(map(compute_clip_id, clip_index.clips, clip_index.file_digests)), np.uint64),
        offsets=np.cumsum([0, *window_counts]),
        folds=folds,
        longest_seconds=max(labelled_durations) if is_corpus else find_longest_duration(labelled_durations),
        lowest_rate=min(audio_info.sample_rate for audio_info in labelled_infos),
        targets=targets,
    ).save()
    if lacks_background(clip_index.clips):
        log.warning("%s: %s", dataset.name, NO_BACKGROUND_NOTE)
    for note in folds.notes:
        log.info("%s: %s", dataset.name, note)
