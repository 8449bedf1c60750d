"""The protocols that `Trainer` calls during a run, besides the method."""

from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from semibreve.training.method import Method, PoolPass


class DiagnosticsCallback(Protocol):
    """Accumulates a track's training metrics. All its state is in `metric_state`, which is checkpointed."""

    metric_state: Tensor

    def update(self, batch: Any) -> None:
        """Update `metric_state` in place after the optimizer step on `batch`."""

    def compute(self) -> dict[str, float]:
        """Return the metrics since the previous call, and reset `metric_state`."""


class EvaluationCallback(Protocol):
    """Evaluates the model on the test set during training. `Trainer.best_metrics` keeps each metric's maximum."""

    def should_evaluate(self, step: int) -> bool: ...

    def evaluate(self, method: Method, step: int) -> dict[str, float]:
        """Return the metrics of `method`, a copy in evaluation mode, after `step` optimizer steps."""


class NoDiagnostics:
    """A no-op `DiagnosticsCallback`."""

    metric_state = torch.zeros(())

    def update(self, batch: Any) -> None: ...
    def compute(self) -> dict[str, float]:
        return {}


class BatchSource(Protocol):
    """Supplies a `Trainer` with batches and callbacks."""

    @property
    def diagnostics_callback(self) -> DiagnosticsCallback: ...
    @property
    def evaluation_callback(self) -> EvaluationCallback | None: ...

    def get_batch(self, step: int) -> Any:
        """Return the batch for `step`, on the training device. It must depend on `step` alone, for exact resumption."""


@runtime_checkable
class PoolSource(Protocol):
    """A `BatchSource` that has a pool of unlabelled clips."""

    def run_pool_pass(self, method: Method) -> PoolPass:
        """Apply `method.predict_pool` to the whole pool. The result must reference no other data."""
