"""Timing the training steps of several runs side by side, and counting their FLOPs."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

import torch

from semibreve.core.errors import error_context
from semibreve.core.paths import Workspace
from semibreve.execution.time_estimate import LONG_STEP_SECONDS, build_trial_trainer, estimate_round_seconds
from semibreve.execution.trials import open_trial_workspace
from semibreve.planning.run_config import Run
from semibreve.training.cuda_graphs import WARMUP_STEP_COUNT
from semibreve.training.flops import get_batch_numel, get_tensor_numels
from semibreve.training.hardware import Hardware, isolate_torch_state
from semibreve.training.trainer import Trainer

MIN_TRIAL_SECONDS = 0.05
# A run gets no further trials once its trials have taken this long.
TRIALS_TIMEOUT_SECONDS = 4
# Where batches vary in size, the mean size is estimated from this many.
SAMPLED_BATCH_COUNT = 32


@dataclass(frozen=True)
class StepCost:
    """The cost of one run without its teachers. Steps are scaled to the run's mean batch size."""

    hardware: Hardware
    steps: int
    #: The seconds per step in each trial.
    trial_seconds: list[float]
    step_flops: float
    #: Of all the run's `before_round` calls.
    round_seconds: float
    round_flops: float

    @property
    def step_seconds(self) -> float:
        return median(self.trial_seconds)

    @property
    def flops(self) -> float:
        return self.step_flops * self.steps + self.round_flops

    def get_run_seconds(self, step_seconds: float) -> float:
        return step_seconds * self.steps + self.round_seconds


@dataclass
class StepTimer:
    """Runs the trials of one trainer. A rate is in seconds per batch element, since batches can vary in size."""

    trainer: Trainer
    warmup_rate: float = 0.0
    trial_rates: list[float] = field(default_factory=list)
    trial_step_count: int = 1
    elapsed_seconds: float = 0.0

    def _time_steps(self, step_count: int) -> tuple[float, float]:
        """Take up to `step_count` steps. Return their seconds, and their rate."""
        trainer = self.trainer
        torch.set_num_threads(trainer.hardware.threads)
        end_step = trainer.step + step_count
        start_seconds = trainer.step_seconds
        start_numel = trainer.flop_meter.total_numel
        trainer.train_until(lambda: trainer.step >= end_step)
        seconds = trainer.step_seconds - start_seconds
        return seconds, seconds / max(1, trainer.flop_meter.total_numel - start_numel)

    def warm_up(self) -> None:
        """Take the steps that allocate memory, count FLOPs and capture the CUDA graph, and size the trials."""
        seconds, self.warmup_rate = self._time_steps(1)
        if seconds >= LONG_STEP_SECONDS:
            self.elapsed_seconds = seconds
            return
        if self.trainer.graph_runner:
            self._time_steps(WARMUP_STEP_COUNT)
        if self.trainer.graph_runner or seconds < 10 * MIN_TRIAL_SECONDS:
            seconds = self._time_steps(1)[0] or seconds
        # Batches are augmented a block at a time, so a trial covers whole blocks.
        block_size: int = getattr(self.trainer.batch_source, "steps_per_block", 1)
        self.trial_step_count = block_size * math.ceil(MIN_TRIAL_SECONDS / max(block_size * seconds, 1e-4))

    def run_trial(self) -> None:
        if not self.trainer.is_done and self.elapsed_seconds < TRIALS_TIMEOUT_SECONDS:
            seconds, rate = self._time_steps(self.trial_step_count)
            self.trial_rates.append(rate)
            self.elapsed_seconds += seconds

    def _estimate_mean_batch_numel(self) -> float:
        trainer = self.trainer
        meter = trainer.flop_meter
        if meter.total_numel == meter.batch_numel * trainer.step:
            return meter.batch_numel
        steps = range(0, trainer.schedule.steps, math.ceil(trainer.schedule.steps / SAMPLED_BATCH_COUNT))
        return fmean(get_batch_numel(trainer.batch_source.get_batch(step)) for step in steps)

    def compute_cost(self) -> StepCost:
        trainer = self.trainer
        meter = trainer.flop_meter
        batch_numel = self._estimate_mean_batch_numel()
        return StepCost(
            hardware=trainer.hardware,
            steps=trainer.schedule.steps,
            trial_seconds=[rate * batch_numel for rate in self.trial_rates or [self.warmup_rate]],
            step_flops=meter.step_flops * batch_numel / meter.batch_numel,
            round_seconds=estimate_round_seconds(trainer),
            round_flops=meter.round_flops * len(trainer.round_start_steps),
        )


def _get_workload_key(run: Run, trainer: Trainer) -> Hashable:
    """Equal for runs that do the same work, as one method's runs at several label budgets often do."""
    if not trainer.schedule.steps:
        return run.key
    sizes = tuple(get_tensor_numels(trainer.batch_source.get_batch(0)))
    return run.config.key, run.config.method.name, trainer.schedule.steps, sizes


def _measure_in_workspace(runs: Sequence[Run], trial_count: int, workspace: Workspace) -> dict[str, StepCost]:
    timers: dict[Hashable, tuple[Run, StepTimer]] = {}
    workload_keys = {}
    for run in runs:
        with error_context(str(run)):
            trainer = build_trial_trainer(run, workspace)
            workload_keys[run.key] = key = _get_workload_key(run, trainer)
            if key not in timers:
                timers[key] = run, StepTimer(trainer)
                timers[key][1].warm_up()
    for _ in range(trial_count):
        for run, timer in timers.values():
            with error_context(str(run)):
                timer.run_trial()
    costs = {key: timer.compute_cost() for key, (_, timer) in timers.items()}
    return {run_key: costs[key] for run_key, key in workload_keys.items()}


def measure_step_costs(runs: Sequence[Run], trial_count: int) -> dict[str, StepCost]:
    """Return the cost of each of `runs`, by run key. Their features and splits must be prepared.

    The runs take turns for `trial_count` trials, so that background load affects them equally. Nothing is written
    into `runs/`.
    """
    with open_trial_workspace() as workspace, isolate_torch_state(str(runs[0].config.settings["device"])):
        return _measure_in_workspace(runs, trial_count, workspace)
