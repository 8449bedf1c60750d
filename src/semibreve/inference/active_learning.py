"""Active learning: a run's dataset as a manifest whose first rows are the clips to label next."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, cycle
from pathlib import Path

import numpy as np

from semibreve.core.errors import SemibreveError
from semibreve.core.formatting import escape_formula
from semibreve.core.grouping import group_by
from semibreve.data.audio import open_clip
from semibreve.data.corpus import Clip
from semibreve.data.manifests.reader import read_extra_columns, read_manifest
from semibreve.data.manifests.writers import make_manifest_cells, make_manifest_rows
from semibreve.data.segments import is_background
from semibreve.data.splits.split import Split
from semibreve.features.config import Frontend
from semibreve.features.store import UNLABELLED, FeatureStore
from semibreve.inference.sampling import select_likely_events, select_uncertain_windows
from semibreve.planning.run_config import Run
from semibreve.tracks.tagging.predictor import Tagger

MAX_SUGGESTIONS = 2_000
PREDICTED_LABEL_COLUMN = "guess"


def _get_window_clip(clip: Clip, window_index: int, frontend: Frontend) -> Clip:
    start = clip.start + window_index * frontend.window_hop_seconds
    with open_clip(clip) as (file, frame_count):
        clip_end = clip.start + frame_count / file.samplerate
    return replace(clip, start=start, end=min(start + frontend.seconds, clip_end))


def _find_unlabelled_windows(store: FeatureStore, clips: Sequence[Clip], pool: Sequence[int]) -> np.ndarray:
    """Return the window indices of the clips in `pool`, except those that overlap a labelled segment."""
    segments_by_path = group_by((clip for clip in clips if clip.is_labelled), lambda clip: clip.path)
    unlabelled_windows = []
    for clip_index in pool:
        clip = clips[clip_index]
        windows = np.arange(*store.offsets[clip_index : clip_index + 2])
        starts = clip.start + store.frontend.window_hop_seconds * np.arange(len(windows))
        ends = np.minimum(starts + store.frontend.seconds, clip.end or np.inf)
        is_unlabelled = np.ones(len(windows), bool)
        for segment in segments_by_path.get(clip.path, []):
            is_unlabelled &= (ends <= segment.start + 1e-6) | (starts >= (segment.end or np.inf) - 1e-6)
        unlabelled_windows.append(windows[is_unlabelled])
    return np.concatenate(unlabelled_windows) if unlabelled_windows else np.zeros(0, int)


def _assign_partitions(suggested: Sequence[Clip], dataset_clips: Sequence[Clip]) -> Iterator[Clip]:
    """If the dataset defines folds or a split, assign each `suggested` clip one: its group's or recording's, if any."""
    labelled = [clip for clip in dataset_clips if clip.is_labelled]
    partitions = {key: (clip.fold, clip.split) for clip in labelled for key in (clip.path, clip.group) if key}
    folds = cycle(sorted({clip.fold for clip in labelled if clip.fold is not None}) or [None])
    for clip in suggested:
        default = clip.fold or next(folds), clip.split or ("train" if labelled[0].split else None)
        fold, split = partitions.setdefault(clip.group or clip.path, partitions.get(clip.path, default))
        yield replace(clip, fold=fold, split=split)


def _split_into_rows(clip: Clip) -> list[Clip]:
    """Return a manifest's rows for `clip`. A fully annotated one has a `none` row, and a row for each event."""
    if clip.events is None:
        return [clip]
    row = replace(clip, events=None, labels=())
    return [row, *(replace(row, labels=(event.label,), start=event.start, end=event.end) for event in clip.events)]


def _make_rows_with_extra_columns(
    cells: list[dict[str, object]], clips: Sequence[Clip], manifest: Path
) -> list[list[object]]:
    """Return rows with `manifest`'s extra columns, such as dates and notes, since the new manifest replaces it.

    An older model's `guess` column is dropped.
    """
    parsed_columns, header, cells_by_line = read_extra_columns(manifest)
    # Match by line number only: the path in `clip.location` is as it was opened, possibly through a symlink.
    line_numbers = (int(clip.location.rpartition(":")[2]) for clip in clips)
    # Keep parsed columns even if empty: without its `group` column, a manifest's `Site` would be parsed as the group.
    rows = make_manifest_rows(cells, required_columns=parsed_columns)
    for row, extra_cells in zip(rows, [header, *(cells_by_line[line] for line in line_numbers)], strict=True):
        row += [
            escape_formula(cell)
            for name, cell in zip(header, extra_cells, strict=True)
            if name != PREDICTED_LABEL_COLUMN
        ]
    return rows


def suggest_clips(model: Tagger, run: Run, count: int, output_directory: Path | None) -> tuple[list[list[object]], int]:
    """Return a manifest's rows, header first, and the number of suggestions (at most `count`) that follow the header.

    Paths are relative to `output_directory`, or absolute if it is None. `run` comes from `plan_control_run`, and its
    features and split must be prepared.
    """
    store = FeatureStore.load(run.config.features_directory)
    clips = list(run.config.dataset.load_clip_index().clips)
    if store.frontend != model.stored.frontend:
        raise SemibreveError(
            f"{run.config.dataset.origin} has changed since this run: its frontend differs from the model's. Retrain."
        )
    pool = np.flatnonzero(store.labels == UNLABELLED)
    is_fully_labelled = not len(pool) and not model.stored.is_multi_label
    if is_fully_labelled:
        # The candidates are the clips whose labels the run masked. They keep those labels in the output.
        pool = Split.load(run.split_path).unlabelled
    masked_clips = list(clips)
    for index in pool.tolist():
        masked_clips[index] = replace(clips[index], label=None)
    if not len(candidates := _find_unlabelled_windows(store, masked_clips, pool.tolist())):
        raise SemibreveError(
            f"{run.config.dataset.origin} has no unlabelled audio. Add recordings to unlabelled/, or to a manifest "
            "as rows without a label, and train again."
        )

    window_counts = np.diff(store.offsets)
    detects_events = model.stored.is_multi_label or (
        (window_counts[pool] > 1).any() and len({is_background([name]) for name in model.classes}) > 1
    )
    select_windows = select_likely_events if detects_events else select_uncertain_windows
    windows, class_indices = select_windows(model.stored, store, candidates, count)
    clip_indices = (np.searchsorted(store.offsets, windows, "right") - 1).tolist()
    predicted_classes = class_indices.tolist()
    if is_fully_labelled:
        # A label covers its whole clip, so a clip is listed once, however many of its windows were selected.
        predicted_class_by_clip = dict(zip(clip_indices, predicted_classes, strict=True))
        suggested = [clips[clip_index] for clip_index in predicted_class_by_clip]
        predicted_classes = list(predicted_class_by_clip.values())
        moved_indices = set(clip_indices)
    else:
        unassigned = [
            _get_window_clip(clips[clip_index], window - int(store.offsets[clip_index]), store.frontend)
            if window_counts[clip_index] > 1
            else clips[clip_index]
            for clip_index, window in zip(clip_indices, windows.tolist(), strict=True)
        ]
        suggested = list(_assign_partitions(unassigned, clips))
        moved_indices = {clip_index for clip_index in clip_indices if window_counts[clip_index] == 1}
    remaining = [clip for index, clip in enumerate(clips) if index not in moved_indices]
    dataset = run.config.dataset
    manifest = Path(dataset.origin) if dataset.source == "user" and Path(dataset.origin).is_file() else None
    if dataset.is_multi_label:
        labelled_rows = read_manifest(manifest) if manifest else chain.from_iterable(map(_split_into_rows, clips))
        remaining = [
            *(row for row in labelled_rows if row.is_labelled),
            *(clip for clip in remaining if not clip.is_labelled),
        ]
    remaining.sort(key=lambda clip: (not clip.is_labelled, clip.path, clip.start))
    output_clips = [*suggested, *remaining]
    cells = [make_manifest_cells(clip, output_directory) for clip in output_clips]
    for row, class_index in zip(cells, predicted_classes, strict=False):
        row[PREDICTED_LABEL_COLUMN] = escape_formula(model.classes[class_index])
    if manifest:
        return _make_rows_with_extra_columns(cells, output_clips, manifest), len(suggested)
    return make_manifest_rows(cells), len(suggested)
