"""Semibreve's public API, for plugins and notebooks.

Names are imported lazily, so that planning and the leaderboard never import torch.
"""

__lazy_modules__ = [
    "semibreve.data.corpus",
    "semibreve.data.pronunciation",
    "semibreve.tracks.detection.task",
    "semibreve.training.method",
    "semibreve.tracks.enhancement.quality",
    "semibreve.tracks.enhancement.task",
    "semibreve.tracks.reading.task",
    "semibreve.tracks.reading.verdicts",
    "semibreve.tracks.tagging.task",
    "semibreve.ssl.functional",
    "semibreve.ssl.modules",
]

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from semibreve.core.config import Count, InputPath, Positive, Share, Weight
from semibreve.core.errors import SemibreveError
from semibreve.core.version import __version__
from semibreve.data.corpus import Archive, Clip, Corpus, Event, Part, Speech
from semibreve.data.pronunciation import Lexicon, without_stress, words_of
from semibreve.ssl.functional import (
    add_noise,
    entropy,
    fgsm,
    freeze_running_statistics,
    input_gradient,
    kl_divergence,
    mixup,
    normalise,
    ramp_up,
    sharpen,
    together,
)
from semibreve.ssl.modules import Bank, DistributionAlignment, ProjectionHead, RunningMean, Teacher
from semibreve.tracks.detection.task import DetectionTask, Questions
from semibreve.tracks.enhancement.quality import speech_quality
from semibreve.tracks.enhancement.task import EnhancementTask, Mixtures, distance
from semibreve.tracks.reading.task import ReadingTask, Utterances
from semibreve.tracks.reading.verdicts import summarise_readings
from semibreve.tracks.tagging.task import Batch, Task
from semibreve.training.method import Method, PoolPass

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

__all__ = [
    "Archive",
    "Bank",
    "Batch",
    "Clip",
    "Corpus",
    "Count",
    "DetectionTask",
    "DistributionAlignment",
    "EnhancementTask",
    "Event",
    "InputPath",
    "Lexicon",
    "Method",
    "Mixtures",
    "Part",
    "PoolPass",
    "Positive",
    "ProjectionHead",
    "Questions",
    "ReadingTask",
    "RunningMean",
    "SemibreveError",
    "Share",
    "Speech",
    "Task",
    "Teacher",
    "Utterances",
    "Weight",
    "__version__",
    "add_noise",
    "distance",
    "entropy",
    "evaluate",
    "export_clips",
    "fgsm",
    "freeze_running_statistics",
    "input_gradient",
    "kl_divergence",
    "load",
    "load_results",
    "mixup",
    "normalise",
    "ramp_up",
    "sharpen",
    "speech_quality",
    "summarise_readings",
    "together",
    "train",
    "without_stress",
    "words_of",
]


def train(
    dataset: str | os.PathLike[str],
    method: str,
    *,
    labels: str | None = None,
    fold: int | str | None = None,
    seed: int = 0,
    recipe: str | None = None,
    **settings: object,
) -> dict[str, Any]:
    """Train and evaluate one run, as `semibreve train` does.

    Args:
        dataset: A corpus name, a directory with one subdirectory per class, or a manifest.
        method: The name of a method plugin, such as `"fixmatch"`.
        labels: The label budget, such as `"10%"` or `"4/class"`. The default is the track's for a corpus, and all
            labels for any other dataset.
        fold: The test fold; by default, the first. `"none"` trains on all clips, without a test set.
        seed: The random seed of the split and of training.
        recipe: The name of a recipe. The default is `"quick"`.
        **settings: Overrides of recipe and method settings, such as `learning_rate=0.001`.

    Returns:
        The run's record, as stored in its `result.json`.
    """
    from semibreve.pipeline import prepare_and_train
    from semibreve.planning.resolution import plan_run

    run = plan_run(
        os.fspath(dataset),
        method,
        labels=None if labels is None else str(labels),
        fold=None if fold is None else str(fold),
        seed=str(seed),
        recipe=recipe,
        settings=settings,
    )
    return prepare_and_train(run)


def load(run: str | os.PathLike[str] | Mapping[str, Any]) -> Any:
    """Load a trained model for inference.

    Args:
        run: A run directory, a record as `train` returns it, or the path of a `model.npz`.

    Returns:
        The track's predictor, which has a `predict` method.
    """
    from semibreve.inference.loading import load_model

    return load_model(run)[0]


def evaluate(
    run: str | os.PathLike[str] | Mapping[str, Any],
    dataset: str | os.PathLike[str],
    *,
    fold: int | None = None,
    threshold: float | None = None,
    include_training: bool = False,
) -> dict[str, Any]:
    """Score a stored tagging model on a labelled dataset, as `semibreve evaluate` does.

    Args:
        run: A run directory, a record as `train` returns it, or the path of a `model.npz`.
        dataset: A corpus name, a directory with one subdirectory per class, or a manifest.
        fold: Score only this fold's test set. By default, the run's own dataset is scored on the run's test set, and
            any other on all its labelled clips.
        threshold: A detection threshold that overrides the model's.
        include_training: Whether to also score the clips whose audio the model trained on.

    Returns:
        `metrics`, `per_class`, `confusion`, `thresholds`, `unknown_classes`, `clips` (the counts `scored` and
        `seen_in_training`) and `notes`, with the `model`, `dataset` and `fold` that they refer to.
    """
    from semibreve.inspection.model_evaluation import evaluate_model

    return evaluate_model(run, os.fspath(dataset), fold=fold, threshold=threshold, include_training=include_training)


def export_clips(
    run: str | os.PathLike[str] | Mapping[str, Any], *outputs: str | os.PathLike[str]
) -> "dict[str, np.ndarray]":
    """Return a tagging run's splits, logits, embeddings and pseudo-labels by clip, as `semibreve export` does.

    Args:
        run: A run directory, or a record as `train` returns it.
        *outputs: New `.csv` or `.npz` files to write them to.

    Returns:
        Arrays by name, each with one row per clip, and `classes`.
    """
    from semibreve.inspection import clip_export

    return clip_export.export_clips(run, *outputs)


def load_results() -> "pd.DataFrame":
    """Return the metrics in the working directory's `runs/` and `results/`, as in `public/results.csv`."""
    from semibreve.leaderboard.exports import make_results_frame
    from semibreve.records.selection import select_records

    return make_results_frame(select_records())
