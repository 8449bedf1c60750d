"""A stored tagger's metrics on clips whose classes, and kind of labels, may differ from its own."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from semibreve.data.corpus import Clip
from semibreve.data.segments import is_background
from semibreve.features.store import MultiLabelTargets
from semibreve.features.targets import list_classes
from semibreve.tracks.evaluation import Evaluation
from semibreve.tracks.tagging.detections import WindowScores
from semibreve.tracks.tagging.model_file import StoredModel
from semibreve.tracks.tagging.multi_label_scoring import make_scored_clip, score_clips
from semibreve.tracks.tagging.scoring import score_predictions
from semibreve.tracks.tagging.thresholds import DEFAULT_THRESHOLD


def list_scored_classes(model: StoredModel, clips: Sequence[Clip], *, is_multi_label: bool) -> list[str]:
    """Return the model's classes, followed by those that only `clips` have.

    In multi-label scoring, a single-label side's `background` class means that there is no class.
    """
    model_classes = model.classes
    extra_classes = [name for name in list_classes(clips) if name not in model.classes]
    if not is_multi_label:
        return [*model_classes, *extra_classes]
    if not model.is_multi_label:
        dataset_classes = set(list_classes(clips))
        model_classes = [name for name in model_classes if name in dataset_classes or not is_background([name])]
    return [*model_classes, *(name for name in extra_classes if not is_background([name]))]


def score_single_label(clips: Sequence[Clip], scores: Sequence[WindowScores], classes: list[str]) -> Evaluation:
    """Score each clip by its windows' mean probabilities. `classes` is from `list_scored_classes`."""
    class_indices: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_indices[clip.label] for clip in clips])
    predictions = np.array([clip_scores.probabilities.sum(0).argmax() for clip_scores in scores])
    return score_predictions(labels, predictions, classes)


def score_multi_label(
    model: StoredModel,
    targets: MultiLabelTargets,
    scores_by_clip: dict[int, WindowScores],
    classes: list[str],
    threshold: float | None,
) -> Evaluation:
    """Score the clips of `targets` that `scores_by_clip` indexes. A class that the model lacks is never detected.

    `classes` names the columns of `targets`. `threshold` overrides the model's thresholds.
    """
    # Index -1 is an appended class with a probability of 0 and a threshold of 1.
    columns = [model.classes.index(name) if name in model.classes else -1 for name in classes]
    thresholds = np.full(len(model.classes) + 1, 1.0)
    thresholds[:-1] = threshold or model.thresholds or DEFAULT_THRESHOLD
    clips = [
        make_scored_clip(
            targets, index, replace(scores, probabilities=np.pad(scores.probabilities, [(0, 0), (0, 1)])[:, columns])
        )
        for index, scores in scores_by_clip.items()
    ]
    evaluation = score_clips(clips, thresholds[columns], classes)
    used_thresholds = {
        name: float(thresholds[index]) for name, index in zip(classes, columns, strict=True) if index >= 0
    }
    return replace(evaluation, thresholds=used_thresholds)
