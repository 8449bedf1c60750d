"""The training loop."""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from semibreve.core.errors import SemibreveError
from semibreve.training.callbacks import BatchSource, EvaluationCallback, PoolSource
from semibreve.training.cuda_graphs import CudaGraphRunner, has_host_state_changed, snapshot_host_state
from semibreve.training.flops import FlopMeter
from semibreve.training.hardware import Hardware
from semibreve.training.method import Method, accumulate_gradients, is_overridden, locate_function
from semibreve.training.method_optimizers import (
    find_optimizers,
    get_optimized_parameters,
    get_optimizer_states,
    load_optimizer_states,
)
from semibreve.training.modes import pin_frozen_modules, use_eval_mode
from semibreve.training.optimizer import OPTIMIZERS, make_parameter_groups
from semibreve.training.scalar_logger import ScalarLogger

CURVE_POINT_COUNT = 50
# In steps. Reading a loss synchronises with the device, so divergence is checked only when a curve point is logged.
MAX_LOGGING_INTERVAL = 500
WARMUP_START_FACTOR = 0.04
#: The significant digits of each group of values in a curve point.
CURVE_DIGITS = {"losses": 3, "diagnostics": 3, "logged": 5}


class DivergedError(SemibreveError):
    """A loss or a model output is NaN or Inf."""


@dataclass(frozen=True)
class Schedule:
    """Optimisation hyperparameters. The fields are named and documented as in `TrainingSettings`."""

    steps: int
    learning_rate: float
    warm_up: float
    weight_decay: float
    averaging: float
    gradient_limit: float | None = None
    optimizer: str = "adamw"

    def get_learning_rate(self, progress: float) -> float:
        """Cosine warmup until `progress` reaches `warm_up`, then cosine annealing to 0 at `progress` = 1."""
        if progress < self.warm_up:
            warmup_factor = (1 - math.cos(math.pi * progress / self.warm_up)) / 2
            return self.learning_rate * (WARMUP_START_FACTOR + (1 - WARMUP_START_FACTOR) * warmup_factor)
        return self.learning_rate * (1 + math.cos(math.pi * (progress - self.warm_up) / (1 - self.warm_up))) / 2


def _get_trainable_tensors(method: Method) -> list[Tensor]:
    """Return the trainable parameters, then the running statistics of the trainable batch-norm layers."""
    running_statistics = [
        buffer
        for module in method.modules()
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False))
        for name, buffer in module.named_buffers(recurse=False)
        if name in {"running_mean", "running_var"}
    ]
    return [parameter.detach() for parameter in method.parameters() if parameter.requires_grad] + running_statistics


def _get_round_start_steps(method: Method, step_count: int) -> range:
    """Return the steps before which `method.before_round` is called."""
    if not is_overridden(method, "before_round"):
        return range(0)
    round_steps = max(1, step_count) if method.round_steps is None else method.round_steps
    if not isinstance(round_steps, int) or round_steps < 1:
        raise SemibreveError(
            f"{locate_function(method.before_round)}: "
            f"round_steps must be an integer of at least 1, or None, not {round_steps!r}."
        )
    return range(0, step_count, round_steps)


class Trainer:
    """The training loop of one run. `train_seconds` excludes set-up, checkpointing and evaluation."""

    def __init__(self, method: Method, batch_source: BatchSource, schedule: Schedule, hardware: Hardware) -> None:
        self.method = method
        self.batch_source = batch_source
        self.schedule = schedule
        self.hardware = hardware
        pin_frozen_modules(method)
        #: The parameters that the method steps with optimizers of its own.
        self.method_stepped_parameters = {
            parameter
            for optimizer in find_optimizers(method).values()
            for parameter in get_optimized_parameters(optimizer)
        }
        # This moves any state that those optimizers created before the method was moved to the device.
        load_optimizer_states(method, get_optimizer_states(method))
        parameters: list[Tensor] = [
            parameter
            for parameter in method.parameters()
            if parameter.requires_grad and parameter not in self.method_stepped_parameters
        ]
        groups = make_parameter_groups(method, parameters, schedule.weight_decay)
        self.optimizer = OPTIMIZERS[schedule.optimizer](groups)
        self.round_start_steps = _get_round_start_steps(method, schedule.steps)
        #: The part of `train_seconds` that this object spent on `before_round` and its passes. Not checkpointed.
        self.round_seconds = 0.0
        self.trainable_tensors = _get_trainable_tensors(method) if schedule.averaging else []
        self.ema_parameters = [tensor.clone() for tensor in self.trainable_tensors]
        self.progress = torch.zeros((), device=hardware.device)
        self.step = 0
        self.train_seconds = 0.0
        self.flop_meter = FlopMeter(schedule.steps)
        self.loss_sums: dict[str, Tensor] = {}
        self.curve: list[dict[str, Any]] = []
        self.logging_interval = min(MAX_LOGGING_INTERVAL, math.ceil(schedule.steps / CURVE_POINT_COUNT))
        self.graph_runner = CudaGraphRunner(method, hardware.device) if hardware.use_cuda_graphs else None
        # Evaluate a deep copy, so that test data cannot update the training model's buffers.
        self.evaluation_model = (
            copy.deepcopy(method, {id(method.task): method.task}).eval() if batch_source.evaluation_callback else method
        )
        self.best_metrics: dict[str, float] = {}
        # Attached after the copy, so that nothing is logged from test data.
        self.scalar_logger = ScalarLogger(hardware.device)
        method.scalar_logger = self.scalar_logger

    @property
    def latest_loss(self) -> float | None:
        """The total loss at the last curve point, or None before the first."""
        return sum(self.curve[-1]["losses"].values()) if self.curve else None

    @property
    def is_done(self) -> bool:
        return self.step >= self.schedule.steps

    @property
    def step_seconds(self) -> float:
        """`train_seconds` without `round_seconds`, for timing the steps alone."""
        return self.train_seconds - self.round_seconds

    def train_until(self, should_pause: Callable[[], bool]) -> None:
        """Train until the schedule ends or `should_pause`, which is called after each step, returns true."""
        self.method.train()
        self.hardware.synchronize()
        start_time = time.perf_counter()
        while not self.is_done:
            self.take_step()
            if self.is_done or self.step % self.logging_interval == 0:
                self._log_curve_point()
            if (callback := self.batch_source.evaluation_callback) and callback.should_evaluate(self.step):
                start_time += self._run_evaluation(callback)
            if should_pause():
                break
        self.hardware.synchronize()
        self.train_seconds += time.perf_counter() - start_time

    def take_step(self) -> None:
        progress = self.step / self.schedule.steps
        batch = self.batch_source.get_batch(self.step)
        self.progress.fill_(progress)
        if self.step in self.round_start_steps:
            with self.flop_meter.count_round(self.step):
                self._start_round()
        self.optimizer.learning_rate.fill_(self.schedule.get_learning_rate(progress))
        if self.graph_runner:
            self.graph_runner(self._train_on_batch, batch)
        else:
            self._train_on_batch(batch)
        self.flop_meter.add_step(batch)
        self.step += 1
        if self.ema_parameters:
            # EMA decay warmup, so that a short run is not evaluated on its initial weights.
            weight = max(1 - self.schedule.averaging, 10 / (self.step + 9))
            torch._foreach_lerp_(self.ema_parameters, self.trainable_tensors, weight)

    @torch.no_grad()
    def _start_round(self) -> None:
        """Run the pass over the pool, if the method defines one, and then `before_round`."""
        self.hardware.synchronize()
        start_time = time.perf_counter()
        has_graph = bool(self.graph_runner and self.graph_runner.graph)
        state_before = snapshot_host_state(self.method, self.hardware.device) if has_graph else None
        pool = None
        if is_overridden(self.method, "predict_pool"):
            if not isinstance(self.batch_source, PoolSource):
                location = locate_function(self.method.predict_pool)
                raise SemibreveError(f"{location}: The {self.method.track} track has no pool for predict_pool().")
            with use_eval_mode(self.method):
                pool = self.batch_source.run_pool_pass(self.method)
        self.method.before_round(pool, self.progress)
        if has_graph:
            state_after = snapshot_host_state(self.method, self.hardware.device)
            if has_host_state_changed(state_before, state_after):
                # The captured graph would keep using the tensors and Python values that the hook replaced.
                self._reset_graph()
        self.hardware.synchronize()
        self.round_seconds += time.perf_counter() - start_time

    def _reset_graph(self) -> None:
        self.graph_runner = CudaGraphRunner(self.method, self.hardware.device)

    def _train_on_batch(self, batch: Any) -> None:
        with self.flop_meter.count_step(self.step, batch):
            self._update_method(batch)

    def _update_method(self, batch: Any) -> None:
        """Forward, backward and optimizer step. It only updates tensors in place, so a CUDA graph can capture it."""
        loss_terms = accumulate_gradients(self.method, batch, self.progress)
        if self.schedule.gradient_limit:
            torch.nn.utils.clip_grad_norm_(self.optimizer.parameters, self.schedule.gradient_limit)
        self.optimizer.step()
        with torch.no_grad():
            self.method.after_step()
            # A checkpoint holds no gradients, so none may outlive its step.
            for parameter in self.method_stepped_parameters:
                parameter.grad = None
            self.batch_source.diagnostics_callback.update(batch)
            self.loss_sums |= {
                name: torch.zeros_like(loss_terms[name]) for name in loss_terms if name not in self.loss_sums
            }
            torch._foreach_add_([self.loss_sums[name] for name in loss_terms], list(loss_terms.values()))

    def _log_curve_point(self) -> None:
        step_count = self.step - (self.curve[-1]["step"] if self.curve else 0)
        losses = {name: loss_sum.item() / step_count for name, loss_sum in self.loss_sums.items()}
        for name, loss in losses.items():
            if not math.isfinite(loss):
                raise DivergedError(f"The {name} loss reached {loss} by step {self.step}. Try a lower learning_rate.")
        groups = {
            "losses": losses,
            "diagnostics": self.batch_source.diagnostics_callback.compute(),
            "logged": self.scalar_logger.compute(),
        }
        rounded_groups = {
            group_name: {name: float(f"{value:.{CURVE_DIGITS[group_name]}g}") for name, value in values.items()}
            for group_name, values in groups.items()
            if values
        }
        self.curve.append({"step": self.step} | rounded_groups)
        torch._foreach_zero_(list(self.loss_sums.values()))

    @torch.no_grad()
    def _run_evaluation(self, callback: EvaluationCallback) -> float:
        """Update `best_metrics` from the EMA weights, if any. Return the elapsed seconds."""
        self.hardware.synchronize()
        start_time = time.perf_counter()
        self.evaluation_model.load_state_dict(self.method.state_dict())
        if self.ema_parameters:
            torch._foreach_copy_(_get_trainable_tensors(self.evaluation_model), self.ema_parameters)
        with torch.random.fork_rng(devices=[self.progress.device] if self.progress.is_cuda else []):
            metrics = callback.evaluate(self.evaluation_model, self.step)
        self.best_metrics = {name: max(value, self.best_metrics.get(name, value)) for name, value in metrics.items()}
        return time.perf_counter() - start_time

    def finalize_model(self) -> None:
        """Copy the EMA weights, if any, into `method`, and switch it to evaluation mode."""
        for tensor, ema_tensor in zip(self.trainable_tensors, self.ema_parameters, strict=True):
            tensor.copy_(ema_tensor)
        self.method.scalar_logger = None
        self.method.eval()

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint state. Sampling and augmentation have none: their RNG streams derive from `step`."""
        is_cuda = self.hardware.device.type == "cuda"
        return {
            "step": self.step,
            "seconds": self.train_seconds,
            "flops": asdict(self.flop_meter),
            "curve": self.curve,
            "peaks": self.best_metrics,
            "sums": self.loss_sums,
            "averages": self.ema_parameters,
            "tally": self.batch_source.diagnostics_callback.metric_state,
            "method": self.method.state_dict(),
            "optimiser": self.optimizer.state_dict(),
            "method_optimizers": get_optimizer_states(self.method),
            "logged": self.scalar_logger.totals,
            "cpu_random": torch.get_rng_state(),
            "gpu_random": torch.cuda.get_rng_state() if is_cuda else None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = self.hardware.device
        self.step = state["step"]
        self.train_seconds = state["seconds"]
        self.flop_meter = FlopMeter(**state["flops"])
        self.curve = list(state["curve"])
        self.best_metrics = dict(state["peaks"])
        self.loss_sums = {name: loss_sum.to(device, copy=True) for name, loss_sum in state["sums"].items()}
        self.ema_parameters = [ema_tensor.to(device, copy=True) for ema_tensor in state["averages"]]
        if self.graph_runner:
            self._reset_graph()
        self.batch_source.diagnostics_callback.metric_state.copy_(state["tally"])
        self.method.load_state_dict(state["method"])
        self.optimizer.load_state_dict(state["optimiser"])
        load_optimizer_states(self.method, state["method_optimizers"])
        self.scalar_logger.totals = {name: totals.to(device, copy=True) for name, totals in state["logged"].items()}
        torch.set_rng_state(state["cpu_random"])
        if device.type == "cuda" and state["gpu_random"] is not None:
            torch.cuda.set_rng_state(state["gpu_random"])
