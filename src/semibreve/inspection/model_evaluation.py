"""Scoring a stored tagger on a labelled dataset."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from semibreve.core.errors import SemibreveError, raise_if_errors
from semibreve.core.formatting import format_count
from semibreve.core.paths import MODEL, RESULT
from semibreve.data.corpus import Clip
from semibreve.data.dataset import Dataset
from semibreve.data.segments import widen_segments
from semibreve.data.splits.folds import Folds, Partition, find_labelled_clips
from semibreve.features.store import FeatureStore
from semibreve.features.targets import check_event_times, list_classes, make_targets
from semibreve.inference.loading import RunReference, load_tagging_model
from semibreve.inspection.leakage import find_training_audio, list_hashed_clips
from semibreve.inspection.run_data import IrreproducibleRunError, open_clips, restore_data
from semibreve.pipeline import prepare_features
from semibreve.planning.resolution import plan_run
from semibreve.records.io import read_run_record
from semibreve.records.schema import Record
from semibreve.tracks.evaluation import Evaluation
from semibreve.tracks.prediction import track_progress
from semibreve.tracks.tagging.dataset_scoring import list_scored_classes, score_multi_label, score_single_label
from semibreve.tracks.tagging.detections import WindowScores
from semibreve.tracks.tagging.predictor import Tagger
from semibreve.tracks.tagging.spans import validate_threshold
from semibreve.tracks.tagging.windows import WindowLoader

MAX_NAMES_SHOWN = 20

log = logging.getLogger(__name__)


def _format_names(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:MAX_NAMES_SHOWN])) + (", ..." if len(names) > MAX_NAMES_SHOWN else "")


def _evaluate_test_set(model: Tagger, record: Record, dataset: Dataset, threshold: float | None) -> Evaluation:
    """Score the run's own test set, from the features that it was scored on."""
    run, store, split = restore_data(model, record, dataset.origin)
    frontend = store.frontend
    chunks = WindowLoader(store, torch.device("cpu")).iterate_chunks(store.get_windows(split.test)[0])
    probabilities = torch.cat([model.stored.compute_probabilities(chunk) for chunk in chunks])
    durations = store.targets.durations if store.targets else np.diff(store.offsets) * frontend.seconds
    scores = {
        index: WindowScores(rows.numpy(), frontend.seconds, frontend.window_hop_seconds, float(durations[index]))
        for index, rows in zip(
            split.test.tolist(), probabilities.split(np.diff(store.offsets)[split.test].tolist()), strict=True
        )
    }
    if store.targets:
        evaluation = score_multi_label(model.stored, store.targets, scores, model.classes, threshold)
    else:
        clips = run.config.dataset.load_clip_index().clips
        evaluation = score_single_label([clips[index] for index in scores], list(scores.values()), model.classes)
    note = f"This is the run's own dataset, so only its test set is scored: fold {record.fold}."
    return replace(evaluation, clips={"scored": len(scores), "seen_in_training": 0}, notes=[note, *store.folds.notes])


def _load_folds(dataset: Dataset, fold: int) -> Folds:
    """Return the folds that training on `dataset` would use. Raise unless `fold` is one of them."""
    config = plan_run(dataset.origin, "supervised", fold=str(fold)).config
    prepare_features(config)
    return FeatureStore.load(config.features_directory).folds


def _compute_scores(model: Tagger, clips: Sequence[Clip]) -> list[WindowScores]:
    """Apply the model to each clip, as `predict` does."""
    problems: list[str] = []
    recordings = model.scan_clips(((str(clip), clip) for clip in clips), "auto", problems)
    raise_if_errors(problems, "These clips cannot be read:")
    with track_progress(sum(recording.seconds for recording in recordings)) as on_progress:
        scores = [scored.scores for scored in model.score_recordings(recordings, problems, on_progress)]
    raise_if_errors(problems, "These clips cannot be read:")
    return scores


def _evaluate_clips(
    model: Tagger, dataset: Dataset, indices: Sequence[int], folds: Folds | None, threshold: float | None
) -> Evaluation:
    """Score the labelled clips of `dataset` at `indices`."""
    stored = model.stored
    all_clips = dataset.load_clip_index().clips
    clips = [all_clips[index] for index in indices]
    is_multi_label = stored.is_multi_label or dataset.is_multi_label
    classes = list_scored_classes(stored, clips, is_multi_label=is_multi_label)
    unknown_classes = [name for name in classes if name not in model.classes]
    if unknown_classes and set(model.classes).isdisjoint(list_classes(all_clips)):
        raise SemibreveError(
            f"The model and {dataset.origin} have no class in common. The model has {_format_names(model.classes)}, "
            f"and the dataset has {_format_names(unknown_classes)}."
        )
    notes = []
    if unknown_classes:
        notes.append(
            f"The model lacks these classes, so each of them counts as missed: {_format_names(unknown_classes)}."
        )
    decoded_clips = widen_segments(all_clips, stored.frontend.seconds, folds) if dataset.source == "user" else all_clips
    decoded_clips = [decoded_clips[index] for index in indices]
    scores = _compute_scores(model, decoded_clips)
    if not is_multi_label:
        return replace(score_single_label(clips, scores, classes), notes=notes)
    if not stored.is_multi_label:
        notes.append(
            "The model is single-label, so a class counts as detected where its probability reaches a threshold."
        )
    if not any(clip.class_names for clip in clips):
        # Only false alarms can be scored, and they need no times.
        clips = [replace(clip, events=()) for clip in clips]
    durations = [clip_scores.duration for clip_scores in scores]
    check_event_times(clips, durations)
    window_counts = [len(clip_scores.probabilities) for clip_scores in scores]
    starts = [clip.start for clip in decoded_clips]
    targets = make_targets(clips, classes, durations, window_counts, stored.frontend, starts)
    return replace(score_multi_label(stored, targets, dict(enumerate(scores)), classes, threshold), notes=notes)


def _evaluate_dataset(
    model: Tagger,
    record: Record | None,
    dataset: Dataset,
    fold: int | None,
    threshold: float | None,
    *,
    include_training: bool,
) -> Evaluation:
    clip_index = dataset.load_clip_index()
    indices = np.array(find_labelled_clips(clip_index))
    if not len(indices):
        raise SemibreveError(f"{dataset.origin} has no labelled clip.")
    folds = None
    if fold is not None:
        folds = _load_folds(dataset, fold)
        indices = np.flatnonzero(folds.partitions[folds.numbers.index(fold)] == Partition.TEST)
    hashed_clips = list_hashed_clips(clip_index)
    is_seen, notes = find_training_audio(model, record, [hashed_clips[index] for index in indices])
    if seen_count := int(is_seen.sum()):
        summary = (
            f"The model trained on the audio of {seen_count:,} of the {format_count(len(indices), 'labelled clip')}"
        )
        if include_training:
            notes.insert(0, f"{summary}. They are included, so these scores do not estimate those on new audio.")
        elif is_seen.all():
            raise SemibreveError(
                f"{summary} in {dataset.origin}, so none is left to test on. Use other recordings, or a run with a "
                "test fold. --include-training scores them anyway, which overestimates the model."
            )
        else:
            notes.insert(0, f"{summary}. They are left out.")
            indices = indices[~is_seen]
    evaluation = _evaluate_clips(model, replace(dataset, clip_index=clip_index), indices.tolist(), folds, threshold)
    clip_counts = {"scored": len(indices), "seen_in_training": seen_count}
    return replace(evaluation, clips=clip_counts, notes=[*notes, *evaluation.notes])


def evaluate_model(
    run: RunReference, dataset_name: str, *, fold: int | None, threshold: float | None, include_training: bool
) -> dict[str, Any]:
    """Implement `semibreve.evaluate`."""
    validate_threshold(threshold)
    model = load_tagging_model(run, "evaluate")
    record_path = model.path.with_name(RESULT)
    record = read_run_record(record_path) if model.path.name == MODEL and record_path.exists() else None
    dataset = open_clips(dataset_name)
    if threshold is not None and not (model.stored.is_multi_label or dataset.is_multi_label):
        raise SemibreveError("threshold does not apply to a single-label model on a single-label dataset.")
    evaluation = None
    is_own_fold = record and record.fold is not None and record.data.key == dataset.key and fold in {None, record.fold}
    if record and is_own_fold and (fold is not None or not include_training):
        fold = record.fold
        try:
            evaluation = _evaluate_test_set(model, record, dataset, threshold)
        except IrreproducibleRunError as error:
            log.warning("%s The scores may differ from its record's.", error)
    evaluation = evaluation or _evaluate_dataset(
        model, record, dataset, fold, threshold, include_training=include_training
    )
    for note in evaluation.notes:
        log.warning("%s", note)
    values = asdict(evaluation)
    return {
        "model": str(model.path),
        "dataset": dataset.origin,
        "fold": fold,
        **{name: values[name] for name in ("metrics", "per_class", "confusion", "thresholds", "clips", "notes")},
        "unknown_classes": [name for name in evaluation.per_class if name not in model.classes],
    }
