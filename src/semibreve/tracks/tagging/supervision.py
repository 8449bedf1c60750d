"""The part of a tagging experiment that depends on whether its data is single-label or multi-label."""

import math
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from semibreve.data.splits.split import Split
from semibreve.tracks.evaluation import Evaluation
from semibreve.tracks.tagging.networks import Network
from semibreve.tracks.tagging.task import Task
from semibreve.tracks.tagging.windows import WindowLoader
from semibreve.training.callbacks import DiagnosticsCallback, EvaluationCallback
from semibreve.training.method import Method
from semibreve.training.trainer import DivergedError

# Pool metrics are computed on a subsample, so their cost is bounded on any corpus.
MAX_DIAGNOSTIC_CLIPS = 2_000


class Supervision(Protocol):
    """Samples labelled batches and scores a model. It holds the hidden labels, and no method is given it."""

    task_class: type[Task]
    #: The clips that train. They are the run's, except any that are held out for choosing thresholds.
    split: Split
    #: The size of the labelled set, in the unit that is sampled: clips or windows.
    labelled_count: int
    #: Shape `(num_classes,)`.
    class_prior: np.ndarray

    def get_visible_labels(self, clip_indices: np.ndarray) -> np.ndarray:
        """The labels of each window of the clips. They are -1 unless the clip is in `split.labelled`."""

    def sample_labelled(self, block_index: int, steps: range, batch_size: int, count: int) -> tuple[Tensor, Tensor]:
        """Return the windows and labels of `count` batches of `batch_size` for each of `steps`, concatenated."""

    def make_diagnostics_callback(self, task: Task, pool_clips: np.ndarray) -> DiagnosticsCallback: ...

    def make_best_epoch_callback(self, steps: int, steps_per_epoch: float) -> EvaluationCallback | None: ...

    def evaluate(self, method: Method) -> Evaluation:
        """Score the test clips. The diagnostics are the same metrics on the pool and the validation clips."""

    def make_logit_function(self, method: Method) -> Callable[[Tensor], Tensor]:
        """The function that is scored and exported."""

    def list_thresholds(self, thresholds: Mapping[str, float]) -> list[float] | None:
        """`StoredModel.thresholds`, from `Evaluation.thresholds`."""


def subsample_evenly(indices: np.ndarray, max_count: int) -> np.ndarray:
    return indices[:: math.ceil(len(indices) / max_count) or 1]


def use_fp32(method: Method) -> None:
    """Evaluation is in fp32, so that predictions do not depend on the machine's bf16 support."""
    for module in method.modules():
        if isinstance(module, Network):
            module.precision = torch.float32


def predict_windows(predict: Callable[[Tensor], Tensor], windows: WindowLoader, window_indices: np.ndarray) -> Tensor:
    """Return the outputs of `predict` on the CPU, shape `(len(window_indices), num_classes)`. All must be finite."""
    outputs = torch.cat([predict(chunk).cpu() for chunk in windows.iterate_chunks(window_indices)])
    if non_finite_count := int((~outputs.isfinite().all(1)).sum()):
        raise DivergedError(
            f"Model outputs are NaN or Inf for {non_finite_count} of {len(outputs)} windows. Try a lower learning_rate."
        )
    return outputs


def compute_diagnostics(score: Callable[[np.ndarray], Evaluation], **clips_by_subset: np.ndarray) -> dict[str, float]:
    """Return the metrics of each subset that has clips, with its name as a prefix."""
    return {
        f"{subset}_{name}": value
        for subset, clip_indices in clips_by_subset.items()
        if len(clip_indices)
        for name, value in score(clip_indices).metrics.items()
    }
