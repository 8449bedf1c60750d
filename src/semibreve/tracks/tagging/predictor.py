"""Inference with a stored tagging model, on recordings of any length."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import astuple, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from semibreve.core.errors import SemibreveError, raise_if_errors
from semibreve.data.audio import AudioInfo, probe_clip
from semibreve.data.bandwidth import USABLE_BANDWIDTH_FRACTION
from semibreve.data.corpus import Clip
from semibreve.data.inputs import AudioSource, find_files, open_sources
from semibreve.features.config import Frontend
from semibreve.features.shared_band import is_narrowband
from semibreve.features.windowing import Extractor, make_extractor
from semibreve.tracks.tagging.detections import WindowScores
from semibreve.tracks.tagging.model_file import StoredModel, validate_tagger
from semibreve.tracks.tagging.onnx_export import write_onnx
from semibreve.tracks.tagging.output_formats import SCORES_HEADER
from semibreve.tracks.tagging.spans import (
    Granularity,
    OutputOptions,
    Recording,
    ScoredRecording,
    Span,
    compute_score_rows,
    make_spans,
)
from semibreve.tracks.tagging.streaming import classify_windows

if TYPE_CHECKING:
    import pandas as pd

# A file counts as one clip up to `MAX_CLIP_WINDOWS` windows, or up to `CLIP_DURATION_MARGIN` times the duration of the
# dataset's longest clip, excluding outliers.
MAX_CLIP_WINDOWS = 1.5
CLIP_DURATION_MARGIN = 1.05
# The probabilities of a group of recordings are in memory together.
MAX_FILES_PER_GROUP = 256
MAX_SECONDS_PER_GROUP = 3600

log = logging.getLogger(__name__)


def _group_recordings(recordings: Iterable[Recording]) -> Iterator[list[Recording]]:
    """Yield consecutive recordings that can share batches."""
    group: list[Recording] = []
    seconds = 0.0
    for recording in recordings:
        seconds += recording.seconds
        is_full = len(group) == MAX_FILES_PER_GROUP or seconds > MAX_SECONDS_PER_GROUP
        if group and (is_full or recording.band_count != group[0].band_count):
            yield group
            group = []
            seconds = recording.seconds
        group.append(recording)
    if group:
        yield group


class Tagger:
    """A trained audio classifier or detector, as returned by `semibreve.load`.

    `classes` lists its labels. `thresholds` maps each to its detection threshold, or is None for a single-label model.
    """

    def __init__(self, path: Path, stored: StoredModel) -> None:
        self.path = path
        self.stored = stored
        self.classes = stored.classes
        self.thresholds = dict(zip(stored.classes, stored.thresholds, strict=True)) if stored.thresholds else None
        self._extractors: dict[Frontend, Extractor] = {}

    def _get_extractor(self, channel: int | None) -> Extractor:
        if (frontend := replace(self.stored.frontend, channel=channel)) not in self._extractors:
            self._extractors[frontend] = make_extractor(frontend)
        return self._extractors[frontend]

    def _lacks_bands(self, audio_info: AudioInfo) -> bool:
        frontend = self.stored.frontend
        if frontend.fills_bands:
            return is_narrowband(frontend, audio_info)
        if frontend.encoder:
            # An encoder's rate is fixed, so its training clips may have had a lower one.
            return audio_info.sample_rate < min(frontend.sample_rate, self.stored.lowest_rate)
        return audio_info.sample_rate < frontend.sample_rate

    def _count_usable_bands(self, audio_info: AudioInfo) -> int:
        frontend = self.stored.frontend
        if frontend.encoder or not self._lacks_bands(audio_info):
            return frontend.bands
        if frontend.fills_bands:
            return frontend.count_bands_below(audio_info.bandwidth)
        # The model was trained and scored on such rates with their upper bands empty.
        if audio_info.sample_rate >= self.stored.lowest_rate:
            return frontend.bands
        return frontend.count_bands_below(USABLE_BANDWIDTH_FRACTION * audio_info.sample_rate)

    def scan_files(
        self, paths: Iterable[str], per: Granularity, problems: list[str], *, needs_times: bool, channel: int | None
    ) -> list[Recording]:
        """Apply `scan_clips` to the audio files under `paths`."""
        named_clips = ((name, Clip(Path(name), None)) for name in find_files(paths, problems))
        return self.scan_clips(named_clips, per, problems, needs_times=needs_times, channel=channel)

    def scan_clips(
        self,
        named_clips: Iterable[tuple[str, Clip]],
        per: Granularity,
        problems: list[str],
        *,
        needs_times: bool = False,
        channel: int | None = None,
    ) -> list[Recording]:
        """Return a recording for each readable clip, and append errors to `problems`.

        With `needs_times`, `per="auto"` gives windows for every recording. `channel` overrides the model's setting.
        """
        if channel is not None and (not isinstance(channel, int) or channel < 1):
            raise SemibreveError(f"channel must be an integer of at least 1, not {channel!r}.")
        frontend = self.stored.frontend
        channel = channel or frontend.channel
        clip_seconds = max(MAX_CLIP_WINDOWS * frontend.seconds, CLIP_DURATION_MARGIN * self.stored.longest_seconds)
        recordings = []
        narrow_bandwidths = []
        needs_times = needs_times or self.stored.is_multi_label
        for name, clip in named_clips:
            try:
                audio_info = probe_clip(clip, channel, measure_bandwidth=frontend.fills_bands)
            except SemibreveError as error:
                problems.append(f"{name}: {error}")
                continue
            is_long = per == "window" or (per == "auto" and (needs_times or audio_info.seconds > clip_seconds))
            recordings.append(
                Recording(name, clip, audio_info.seconds, is_long, self._count_usable_bands(audio_info), channel)
            )
            if self._lacks_bands(audio_info):
                narrow_bandwidths.append(audio_info.bandwidth or USABLE_BANDWIDTH_FRACTION * audio_info.sample_rate)
        if narrow_bandwidths:
            sample_rate = round(min(narrow_bandwidths) / USABLE_BANDWIDTH_FRACTION)
            log.warning(
                "%d of the recordings lack the model's highest bands, which can change a label: the narrowest ends "
                "at %d Hz.%s",
                len(narrow_bandwidths),
                min(narrow_bandwidths),
                "" if frontend.encoder else f" Train with sample_rate={sample_rate} to use only that band.",
            )
        return recordings

    def score_recordings(
        self, recordings: Iterable[Recording], problems: list[str], on_progress: Callable[[float], object] = float
    ) -> Iterator[ScoredRecording]:
        """Yield the window probabilities of each decodable recording, and append decoding errors to `problems`.

        `on_progress` receives each batch's duration in seconds.
        """
        stored = self.stored
        frontend = stored.frontend
        for group in _group_recordings(recordings):
            extractor = self._get_extractor(group[0].channel)
            clips = [recording.clip for recording in group]
            crop_flags = [stored.crops and not recording.is_long for recording in group]
            results = classify_windows(stored, extractor, clips, crop_flags, group[0].band_count, on_progress)
            for recording, (audio_info, probabilities) in zip(group, results, strict=True):
                if isinstance(audio_info, SemibreveError):
                    problems.append(f"{recording.name}: {audio_info}")
                    continue
                if audio_info.note:
                    log.warning("%s: %s", recording.name, audio_info.note)
                scores = WindowScores(probabilities, frontend.seconds, frontend.window_hop_seconds, audio_info.seconds)
                yield ScoredRecording(recording, audio_info, scores)

    def _make_frame(self, results: Iterable[ScoredRecording], options: OutputOptions) -> "pd.DataFrame":
        import pandas as pd

        if not options.scores:
            rows = [astuple(span) for scored in results for span in make_spans(self.stored, scored, options)]
            frame = pd.DataFrame(rows, columns=[field.name for field in fields(Span)])
            return frame.astype({field.name: field.type for field in fields(Span)})
        paths = []
        tables = [np.empty((0, 2 + len(self.classes)))]
        for scored in results:
            tables.append(np.column_stack(compute_score_rows(self.stored, scored)))
            paths += [scored.recording.name] * len(tables[-1])
        frame = pd.DataFrame(np.concatenate(tables), columns=[*SCORES_HEADER[1:], *self.classes])
        return pd.concat([pd.Series(paths, name="path", dtype=str), frame], axis=1)

    def predict(
        self,
        sources: AudioSource | Iterable[AudioSource],
        rate: int | None = None,
        *,
        per: Granularity = "auto",
        merge: bool = False,
        channel: int | None = None,
        threshold: float | None = None,
        scores: bool = False,
    ) -> "pd.DataFrame":
        """Return a row per detection, or for a single-label model per clip or per window of a long recording.

        Args:
            sources: Files, directories, or waveform arrays of shape `(samples,)`, `(samples, channels)` or
                `(channels, samples)`.
            rate: The sample rate of the arrays, in Hz.
            per: Rows for each "file" or each "window". "auto" gives detections, or for a single-label model chooses by
                the recording's duration.
            merge: Whether to join adjacent windows that have the same label.
            channel: The only channel to read, counted from 1. It overrides the model's setting.
            threshold: The minimum probability of a row. It overrides a multi-label model's `thresholds`.
            scores: Whether to return every class's probability instead of labels.

        Returns:
            The columns `path`, `label`, `confidence`, `start` and `end` (seconds). With `scores`: `path`, `start`,
            `end` and one per class. An array's `path` is its index in `sources`.
        """
        options = OutputOptions(per, merge, threshold, scores)
        source_list = [sources] if isinstance(sources, str | os.PathLike | np.ndarray | Tensor) else list(sources)
        problems: list[str] = []
        with open_sources(source_list, rate) as (paths, prefix):
            recordings = [
                replace(recording, name=recording.name.removeprefix(prefix))
                for recording in self.scan_files(paths, per, problems, needs_times=merge, channel=channel)
            ]
            frame = self._make_frame(self.score_recordings(recordings, problems), options)
        raise_if_errors([problem.removeprefix(prefix) for problem in problems], "These sources cannot be labelled:")
        return frame

    def export_onnx(self, path: str | os.PathLike[str]) -> None:
        """Write the model with its front end to the new ONNX file `path`. It needs the `onnx` extra."""
        write_onnx(self.stored, Path(path))


def load_tagger(path: Path, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> Tagger:
    stored = StoredModel.from_metadata(metadata, tensors)
    validate_tagger(stored)
    return Tagger(path, stored)
