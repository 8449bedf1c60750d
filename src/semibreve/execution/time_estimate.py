"""Estimating training time on the local hardware, by timing a few real steps."""

import time
from dataclasses import dataclass, replace

from semibreve.core.errors import error_context
from semibreve.core.formatting import format_hardware
from semibreve.core.paths import MODEL, WEIGHTS, Workspace
from semibreve.execution.runner import build_trainer
from semibreve.execution.trials import open_trial_workspace
from semibreve.planning.run_config import Run
from semibreve.training.checkpoint import save_tensors
from semibreve.training.hardware import isolate_torch_state
from semibreve.training.trainer import Trainer

# The warmup and the measurement each end after `MAX_STEPS` steps or at their timeout.
MAX_STEPS = 16
WARMUP_TIMEOUT_SECONDS = 0.5
MEASUREMENT_TIMEOUT_SECONDS = 2.0
# A warmup step this long serves as the measurement: its one-time overhead is negligible.
LONG_STEP_SECONDS = 15


@dataclass(frozen=True)
class Estimate:
    """The estimated training time of runs that differ only in fold and seed."""

    runs: list[Run]
    #: Per run.
    seconds: float
    hardware: str


def _measure_step_seconds(trainer: Trainer, timeout: float) -> float:
    """Train for `MAX_STEPS` steps or `timeout` seconds. Return the seconds per step, without `before_round`."""
    start_step = trainer.step
    start_seconds = trainer.step_seconds
    deadline = time.monotonic() + timeout
    trainer.train_until(lambda: trainer.step >= start_step + MAX_STEPS or time.monotonic() > deadline)
    return (trainer.step_seconds - start_seconds) / max(1, trainer.step - start_step)


def estimate_round_seconds(trainer: Trainer) -> float:
    """The time of all the run's `before_round` calls, from those so far."""
    finished_count = sum(step < trainer.step for step in trainer.round_start_steps)
    return trainer.round_seconds / max(1, finished_count) * len(trainer.round_start_steps)


def build_trial_trainer(run: Run, workspace: Workspace) -> Trainer:
    """Return the trainer of `run`, relocated to `workspace`, with untrained teachers. It keeps its features."""
    workspace = replace(workspace, cache_directory=run.config.workspace.cache_directory)
    run = replace(run, config=run.config.with_workspace(workspace))
    # An untrained teacher's forward pass takes as long as a trained one's.
    for dependency in run.get_dependencies():
        if (dependency.directory / MODEL).exists():
            continue
        experiment, trainer = build_trainer(dependency)
        save_tensors(trainer.method.state_dict(), dependency.directory / WEIGHTS)
        experiment.save_model(trainer.method, dependency.directory / MODEL, {})
    return build_trainer(run)[1]


def _estimate_in_workspace(runs: list[Run], workspace: Workspace) -> Estimate:
    trainer = build_trial_trainer(runs[0], workspace)
    hardware = trainer.hardware
    step_seconds = _measure_step_seconds(trainer, WARMUP_TIMEOUT_SECONDS)
    if step_seconds < LONG_STEP_SECONDS:
        step_seconds = _measure_step_seconds(trainer, MEASUREMENT_TIMEOUT_SECONDS)
    seconds = trainer.step_seconds + step_seconds * (trainer.schedule.steps - trainer.step)
    seconds += estimate_round_seconds(trainer)
    return Estimate(runs, seconds, format_hardware(hardware.name, hardware.threads, hardware.precision))


def estimate_time(runs: list[Run]) -> Estimate:
    """Time the first of `runs`, whose features and splits must be prepared. Nothing is written into `runs/`."""
    device = str(runs[0].config.settings["device"])
    with error_context(str(runs[0])), open_trial_workspace() as workspace, isolate_torch_state(device):
        return _estimate_in_workspace(runs, workspace)
