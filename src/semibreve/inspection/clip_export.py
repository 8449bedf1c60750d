"""Exporting a stored tagging run's splits, logits, embeddings and pseudo-labels, with one row per clip."""

import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from semibreve.core.errors import SemibreveError
from semibreve.core.formatting import escape_formula
from semibreve.core.fs import atomic_write
from semibreve.core.paths import RESULT
from semibreve.data.corpus import Clip
from semibreve.data.manifests.writers import escape_label, escape_path, format_label_cell, raise_if_exists, write_csv
from semibreve.features.store import PRESENT, UNKNOWN, FeatureStore, MultiLabelTargets
from semibreve.inference.loading import load_model
from semibreve.inspection.run_data import SPLIT_NAMES, restore_data
from semibreve.records.io import read_run_record
from semibreve.records.schema import Record
from semibreve.tracks.tagging.model_file import StoredModel
from semibreve.tracks.tagging.predictor import Tagger
from semibreve.tracks.tagging.windows import WindowLoader

BATCHES_PER_CHUNK = 8

type Arrays = dict[str, np.ndarray]

log = logging.getLogger(__name__)


@torch.no_grad()
def _compute_outputs(model: StoredModel, store: FeatureStore) -> tuple[np.ndarray, np.ndarray]:
    """Return logits, shape `(clips, num_classes)`, and embeddings, `(clips, dim)`. Both are NaN without windows.

    For a clip of several windows, they are the logarithm of the mean probabilities, and the mean embedding. A
    multi-label model's logits are instead each class's maximum.
    """
    window_counts = torch.from_numpy(np.diff(store.offsets))
    window_indices, clip_indices = store.get_windows(np.arange(len(window_counts)))
    windows = WindowLoader(store, torch.device("cpu"))
    chunk_size = BATCHES_PER_CHUNK * model.batch_size
    sums: list[torch.Tensor] = []
    max_logits = np.full((len(window_counts), len(model.classes)), np.nan, np.float32)
    for start in range(0, len(window_indices), chunk_size):
        features = windows[window_indices[start : start + chunk_size]]
        logits = model.run_graph("logits", features)
        np.fmax.at(max_logits, clip_indices[start : start + chunk_size], logits.numpy())
        outputs = logits, logits.double().softmax(1), model.run_graph("embeddings", features).reshape(len(logits), -1)
        sums = sums or [output.new_zeros(len(window_counts), output.shape[1]) for output in outputs]
        for total, output in zip(sums, outputs, strict=True):
            total.index_add_(0, torch.from_numpy(clip_indices[start : start + chunk_size]), output)
    logits, probabilities, embeddings = (total / window_counts[:, None] for total in sums)
    logits = torch.where(window_counts[:, None] > 1, probabilities.log().float(), logits)
    return max_logits if model.is_multi_label else logits.numpy(), embeddings.float().numpy()


def _make_single_label_arrays(clips: Sequence[Clip], logits: np.ndarray, class_names: list[str]) -> Arrays:
    confidences = torch.from_numpy(logits).softmax(1).amax(1).numpy()
    return {
        "label": np.array([clip.label or "" for clip in clips]),
        "prediction": np.where(np.isnan(confidences), "", np.array(class_names)[logits.argmax(1)]),
        "confidence": confidences,
    }


def _make_multi_label_arrays(targets: MultiLabelTargets, logits: np.ndarray, model: StoredModel) -> Arrays:
    """`label` and `prediction` are manifest cells: lists of classes, or `none`."""

    def format_cells(is_present: np.ndarray, has_cell: np.ndarray) -> np.ndarray:
        return np.where(has_cell, [format_label_cell(list(compress(model.classes, row))) for row in is_present], "")

    probabilities = torch.from_numpy(logits).sigmoid().numpy()
    confidences = probabilities.max(1)
    thresholds = np.array(model.thresholds)
    return {
        "label": format_cells(targets.clip_targets == PRESENT, (targets.clip_targets != UNKNOWN).any(1)),
        "prediction": format_cells(probabilities >= thresholds, ~np.isnan(confidences)),
        "confidence": confidences,
        "targets": targets.clip_targets,
    }


def _compute_arrays(model: Tagger, record: Record) -> Arrays:
    run, store, split = restore_data(model, record)
    clips = run.config.dataset.load_clip_index().clips
    logits, embeddings = _compute_outputs(model.stored, store)
    if store.targets:
        label_arrays = _make_multi_label_arrays(store.targets, logits, model.stored)
    else:
        label_arrays = _make_single_label_arrays(clips, logits, model.classes)
    predictions = label_arrays["prediction"]
    splits = np.full(len(clips), "unused", dtype=object)
    for name in SPLIT_NAMES:
        splits[getattr(split, name)] = name
    arrays = {
        "path": np.array([str(clip.path) for clip in clips]),
        "start": np.array([clip.start for clip in clips], float),
        "end": np.array([math.nan if clip.end is None else clip.end for clip in clips]),
        "group": np.array([clip.group or "" for clip in clips]),
        "split": splits.astype(str),
        **label_arrays,
        "pseudo_label": np.where(splits == "unlabelled", predictions, ""),
        "logits": logits,
        "embeddings": embeddings,
    }
    if len(split.test) and not store.targets:
        accuracy = (predictions == arrays["label"])[split.test].mean()
        if not math.isclose(accuracy, record.metrics["accuracy"]):
            log.warning(
                "The exported test predictions have accuracy %.4f, but the record has %.4f. It was scored on %s, "
                "where rounding may differ.",
                accuracy,
                record.metrics["accuracy"],
                record.device,
            )
    order = np.lexsort((arrays["start"], arrays["path"]))
    class_arrays = {"classes": np.array(model.classes)}
    if model.stored.is_multi_label:
        class_arrays["thresholds"] = np.array(model.stored.thresholds)
    return {name: array[order] for name, array in arrays.items()} | class_arrays


def _format_number(value: np.floating[Any]) -> str:
    """Return the shortest decimal that reads back as `value`, or an empty cell for NaN."""
    return "" if math.isnan(value) else np.format_float_positional(value, trim="-")


def _iterate_csv_rows(arrays: Arrays) -> Iterator[list[str]]:
    # A multi-label run's cells are already escaped.
    format_label = str if "targets" in arrays else escape_label
    formatters: dict[str, Any] = {
        "path": escape_path,
        "start": _format_number,
        "end": _format_number,
        "group": escape_formula,
        "split": str,
        "label": format_label,
        "prediction": format_label,
        "confidence": _format_number,
        "pseudo_label": format_label,
    }
    yield [
        *formatters,
        *(f"logit_{name}" for name in arrays["classes"]),
        *(f"embedding_{index}" for index in range(arrays["embeddings"].shape[1])),
    ]
    for index, outputs in enumerate(np.hstack([arrays["logits"], arrays["embeddings"]])):
        cells = [format_cell(arrays[name][index]) for name, format_cell in formatters.items()]
        yield [*cells, *map(_format_number, outputs)]


def write_clip_csv(arrays: Arrays, path: Path | None) -> None:
    """Write the result of `export_clips` to the new file `path`, or to standard output if it is None."""
    write_csv(path, ([row] for row in _iterate_csv_rows(arrays)))


def export_clips(run: str | os.PathLike[str] | Mapping[str, Any], *outputs: str | os.PathLike[str]) -> Arrays:
    """Return the arrays of the stored tagging run `run`, and write them to each new .csv or .npz file in `outputs`."""
    paths = list(dict.fromkeys(map(Path, outputs)))
    for path in paths:
        if path.suffix.lower() not in {".csv", ".npz"}:
            raise SemibreveError(f"An output must end in .csv or .npz, not {path}.")
        raise_if_exists(path)
    model, _ = load_model(run)
    record = read_run_record(model.path.with_name(RESULT))
    if not isinstance(model, Tagger):
        raise SemibreveError(
            f"`export` requires a tagging run, but the track of {model.path.parent} is {record.track}."
        )
    arrays = _compute_arrays(model, record)
    for path in paths:
        if path.suffix.lower() == ".csv":
            write_clip_csv(arrays, path)
        else:
            with atomic_write(path) as file:
                np.savez(file, allow_pickle=False, **arrays)
    return arrays
