"""Sampling and scoring for data with one class per clip."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from semibreve.data.splits.split import Split
from semibreve.features.store import UNLABELLED, FeatureStore
from semibreve.tracks.evaluation import Evaluation
from semibreve.tracks.tagging.best_epoch import BestEpochCallback
from semibreve.tracks.tagging.diagnostics import PseudoLabelDiagnostics, remap_labels
from semibreve.tracks.tagging.scoring import score_predictions
from semibreve.tracks.tagging.supervision import (
    MAX_DIAGNOSTIC_CLIPS,
    compute_diagnostics,
    predict_windows,
    subsample_evenly,
    use_fp32,
)
from semibreve.tracks.tagging.task import Task
from semibreve.tracks.tagging.windows import WindowLoader
from semibreve.training.method import Method
from semibreve.training.rng import RandomStreams
from semibreve.training.samplers import BatchSampler


class SingleLabelSupervision:
    """A `Supervision` whose labels are class indices."""

    task_class: type[Task] = Task

    def __init__(self, store: FeatureStore, split: Split, windows: WindowLoader, streams: RandomStreams) -> None:
        self.store = store
        self.split = split
        self.windows = windows
        self.streams = streams
        self.window_counts = np.diff(store.offsets)
        self.class_names = [store.classes[label] for label in split.classes]
        self.labels = remap_labels(store.labels, split.classes)
        self.labelled_count = len(split.labelled)
        self.class_prior = np.bincount(self.labels[split.labelled], minlength=len(split.classes)) / len(split.labelled)
        # A sampler keeps its epoch's permutation.
        self.get_sampler = cache(partial(BatchSampler, streams))

    def _get_window_labels(self, clip_indices: np.ndarray, revealed_clips: np.ndarray) -> np.ndarray:
        labels = np.where(np.isin(clip_indices, revealed_clips), self.labels[clip_indices], UNLABELLED)
        return np.repeat(labels, self.window_counts[clip_indices]).astype(np.int64)

    def get_visible_labels(self, clip_indices: np.ndarray) -> np.ndarray:
        return self._get_window_labels(clip_indices, self.split.labelled)

    def sample_labelled(self, block_index: int, steps: range, batch_size: int, count: int) -> tuple[Tensor, Tensor]:
        samplers = [self.get_sampler(f"labelled {index}", self.labelled_count, batch_size) for index in range(count)]
        clip_indices = self.split.labelled[np.concatenate([sampler(step) for step in steps for sampler in samplers])]
        # A long labelled clip is sampled as often as a short one, and contributes one random window.
        window_draws = self.streams.make_generator("window", block_index).random(len(clip_indices))
        window_offsets = (window_draws * self.window_counts[clip_indices]).astype(np.int64)
        window_indices = self.store.offsets[clip_indices] + window_offsets
        return self.windows[window_indices], self.windows.to_device(self.labels[clip_indices])

    def make_diagnostics_callback(self, task: Task, pool_clips: np.ndarray) -> PseudoLabelDiagnostics:
        hidden_labels = self._get_window_labels(pool_clips, self.split.unlabelled)
        return PseudoLabelDiagnostics(task, self.windows.to_device(hidden_labels))

    def make_best_epoch_callback(self, steps: int, steps_per_epoch: float) -> BestEpochCallback:
        return BestEpochCallback(steps, steps_per_epoch, self._compute_correct_mask, self.streams)

    def _predict_classes(self, method: Method, clip_indices: np.ndarray) -> np.ndarray:
        """Each clip's class index, from the mean of its windows' probabilities."""
        window_indices, output_indices = self.store.get_windows(clip_indices)
        probabilities = predict_windows(lambda chunk: method(chunk).softmax(1), self.windows, window_indices)
        probability_sums = torch.zeros(len(clip_indices), len(self.class_names))
        return probability_sums.index_add_(0, torch.from_numpy(output_indices), probabilities).argmax(1).numpy()

    def _compute_correct_mask(self, method: Method) -> np.ndarray:
        use_fp32(method)
        return np.asarray(self._predict_classes(method, self.split.test) == self.labels[self.split.test])

    def evaluate(self, method: Method) -> Evaluation:
        def score(clip_indices: np.ndarray) -> Evaluation:
            predictions = self._predict_classes(method, clip_indices)
            return score_predictions(self.labels[clip_indices], predictions, self.class_names)

        split = self.split
        pool_clips = subsample_evenly(split.unlabelled[self.labels[split.unlabelled] >= 0], MAX_DIAGNOSTIC_CLIPS)
        diagnostics = compute_diagnostics(score, pool=pool_clips, validation=split.validation)
        evaluation = score(split.test) if len(split.test) else Evaluation(status="finished")
        return replace(evaluation, diagnostics=diagnostics)

    def make_logit_function(self, method: Method) -> Callable[[Tensor], Tensor]:
        return method

    def list_thresholds(self, thresholds: Mapping[str, float]) -> None:
        return None
