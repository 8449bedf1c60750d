"""Sampling and scoring for data with any number of classes per clip."""

import importlib.util
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from semibreve.core.errors import SemibreveError
from semibreve.data.splits.split import Split
from semibreve.features.store import ABSENT, PRESENT, UNKNOWN, UNLABELLED, FeatureStore
from semibreve.tracks.evaluation import Evaluation
from semibreve.tracks.tagging.detections import WindowScores
from semibreve.tracks.tagging.diagnostics import MultiLabelDiagnostics
from semibreve.tracks.tagging.mixing import WindowMixer
from semibreve.tracks.tagging.multi_label_scoring import ScoredClip, make_scored_clip, score_clips
from semibreve.tracks.tagging.supervision import (
    MAX_DIAGNOSTIC_CLIPS,
    compute_diagnostics,
    predict_windows,
    subsample_evenly,
)
from semibreve.tracks.tagging.task import MultiLabelTask, Task
from semibreve.tracks.tagging.thresholds import DEFAULT_THRESHOLD, select_held_out_clips, select_thresholds
from semibreve.tracks.tagging.windows import WindowLoader
from semibreve.training.method import Method
from semibreve.training.rng import RandomStreams

#: The fraction of a labelled batch that is drawn evenly from the classes and the background.
BALANCED_FRACTION = 0.5
MAX_DIAGNOSTIC_WINDOWS = 50_000
# Its sigmoid is 0 in fp32.
SILENCE_LOGIT = -120.0
# It covers the rounding of `floor_db` in fp16.
SILENCE_MARGIN_DB = 0.25
NO_HELD_OUT_NOTE = (
    f"Too few groups or recordings are labelled to hold any out, so every threshold is {DEFAULT_THRESHOLD}."
)


def compute_sampling_weights(targets: np.ndarray, base_weights: np.ndarray) -> np.ndarray:
    """Return each window's sampling probability, shape `(windows,)`, from `targets`, shape `(windows, num_classes)`.

    `BALANCED_FRACTION` is divided equally among the classes that occur and the background, however rare they are.
    The rest follows `base_weights`. A window without any known target is never sampled.
    """
    weights = base_weights * (targets != UNKNOWN).any(1)
    balanced = np.zeros_like(weights)
    for is_member in [*(targets == PRESENT).T, (targets == ABSENT).all(1)]:
        balanced[is_member] += weights[is_member] / weights[is_member].sum()
    # With no stratum, every window has an unknown target and no class.
    weights = (1 - BALANCED_FRACTION) * weights / weights.sum() + BALANCED_FRACTION * balanced / max(balanced.sum(), 1)
    return np.asarray(weights / weights.sum())


class MultiLabelSupervision:
    """A `Supervision` whose labels have shape `(windows, num_classes)`: 1 present, 0 absent and -1 unknown."""

    task_class: type[Task] = MultiLabelTask

    def __init__(
        self, store: FeatureStore, split: Split, windows: WindowLoader, streams: RandomStreams, *, mixes_windows: bool
    ) -> None:
        assert store.targets
        if not importlib.util.find_spec("sklearn"):
            raise SemibreveError("Multi-label metrics need scikit-learn. Install it with `pip install scikit-learn`.")
        self.store = store
        self.targets = store.targets
        self.windows = windows
        self.streams = streams
        self.window_counts = np.diff(store.offsets)
        self.held_out = select_held_out_clips(store, split.labelled, f"thresholds {streams.get_seed('thresholds')}")
        self.split = replace(split, labelled=np.setdiff1d(split.labelled, self.held_out))
        self.labelled_windows, clip_positions = store.get_windows(self.split.labelled)
        self.labelled_count = len(self.labelled_windows)
        targets = self.targets.window_targets[self.labelled_windows]
        if (targets == UNKNOWN).all():
            raise SemibreveError("No labelled window has a known target. Label more clips, or lower clip_seconds.")
        self.class_prior = (targets == PRESENT).sum(0) / (targets != UNKNOWN).sum(0).clip(min=1)
        # A clip without timed labels is one example, however many windows it has.
        clip_weights = np.where(self.targets.has_events, 1, 1 / self.window_counts.clip(min=1))[self.split.labelled]
        self.cumulative_weights = compute_sampling_weights(targets, clip_weights[clip_positions]).cumsum()
        self.mixer = WindowMixer(store, windows, self.labelled_windows) if mixes_windows else None

    def _get_window_targets(self, clip_indices: np.ndarray, revealed_clips: np.ndarray) -> np.ndarray:
        window_indices, clip_positions = self.store.get_windows(clip_indices)
        targets = self.targets.window_targets[window_indices]
        targets[~np.isin(clip_indices, revealed_clips)[clip_positions]] = UNKNOWN
        return np.asarray(targets)

    def get_visible_labels(self, clip_indices: np.ndarray) -> np.ndarray:
        return self._get_window_targets(clip_indices, self.split.labelled)

    def _sample_windows(self, generator: np.random.Generator, count: int) -> np.ndarray:
        draws = generator.random(count) * self.cumulative_weights[-1]
        return np.asarray(self.labelled_windows[self.cumulative_weights.searchsorted(draws, "right")])

    def sample_labelled(self, block_index: int, steps: range, batch_size: int, count: int) -> tuple[Tensor, Tensor]:
        """Each of a step's batches has its own random stream, so a method's other batches never change the first."""
        parts = [
            self._sample_batches(self.streams.make_generator("labelled", index, block_index), len(steps) * batch_size)
            for index in range(count)
        ]
        windows, targets = (
            torch.stack([part.unflatten(0, (len(steps), -1)) for part in tensors], 1).flatten(0, 2)
            for tensors in zip(*parts, strict=True)
        )
        return windows, targets

    def _sample_batches(self, generator: np.random.Generator, row_count: int) -> tuple[Tensor, Tensor]:
        window_indices = self._sample_windows(generator, row_count)
        if self.mixer:
            windows, targets = self.mixer.mix_windows(window_indices, self._sample_windows, generator)
        else:
            windows = self.windows[window_indices]
            targets = self.targets.window_targets[window_indices]
        return windows, self.windows.to_device(targets).float()

    def make_diagnostics_callback(self, task: Task, pool_clips: np.ndarray) -> MultiLabelDiagnostics:
        hidden_targets = self._get_window_targets(pool_clips, self.split.unlabelled)
        return MultiLabelDiagnostics(task, self.windows.to_device(hidden_targets))

    def make_best_epoch_callback(self, steps: int, steps_per_epoch: float) -> None:
        """The paper's protocol is defined for accuracy only."""

    def make_logit_function(self, method: Method) -> Callable[[Tensor], Tensor]:
        """A log-mel window that is everywhere at the floor, such as digital silence, has no class."""
        frontend = self.store.frontend
        if frontend.encoder:
            return method

        def compute_logits(inputs: Tensor) -> Tensor:
            is_silent = inputs.amax((1, 2)).unsqueeze(1) <= frontend.floor_db + SILENCE_MARGIN_DB
            logits: Tensor = method(inputs)
            return logits.masked_fill(is_silent, SILENCE_LOGIT)

        return compute_logits

    def _predict_clips(self, method: Method, clip_indices: np.ndarray) -> list[ScoredClip]:
        frontend = self.store.frontend
        window_indices, _ = self.store.get_windows(clip_indices)
        probabilities = predict_windows(self.make_logit_function(method), self.windows, window_indices).sigmoid()
        clips = []
        for index, rows in zip(
            clip_indices, probabilities.split(self.window_counts[clip_indices].tolist()), strict=True
        ):
            duration = float(self.targets.durations[index])
            scores = WindowScores(rows.numpy(), frontend.seconds, frontend.window_hop_seconds, duration)
            clips.append(make_scored_clip(self.targets, index, scores))
        return clips

    def _select_pool_clips(self) -> np.ndarray:
        """A subsample of the clips whose labels the budget hides."""
        clips = self.split.unlabelled[self.store.labels[self.split.unlabelled] != UNLABELLED]
        max_count = len(clips) * MAX_DIAGNOSTIC_WINDOWS // max(1, int(self.window_counts[clips].sum()))
        return subsample_evenly(clips, max(1, min(MAX_DIAGNOSTIC_CLIPS, max_count)))

    def evaluate(self, method: Method) -> Evaluation:
        class_names = self.store.classes
        thresholds = np.full(len(class_names), DEFAULT_THRESHOLD)
        if len(self.held_out):
            thresholds = select_thresholds(self._predict_clips(method, self.held_out))

        def score(clip_indices: np.ndarray) -> Evaluation:
            return score_clips(self._predict_clips(method, clip_indices), thresholds, class_names)

        diagnostics = compute_diagnostics(score, pool=self._select_pool_clips(), validation=self.split.validation)
        return replace(
            score(self.split.test) if len(self.split.test) else Evaluation(status="finished"),
            diagnostics=diagnostics,
            thresholds=dict(zip(class_names, thresholds.tolist(), strict=True)),
            clips={"held_out": len(self.held_out)},
            notes=[] if len(self.held_out) else [NO_HELD_OUT_NOTE],
        )

    def list_thresholds(self, thresholds: Mapping[str, float]) -> list[float]:
        return [thresholds.get(name, DEFAULT_THRESHOLD) for name in self.store.classes]
