"""Executing one run, and writing its record on success and on failure."""

import json
import logging
import math
import platform
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from semibreve.core.config import build_dataclass
from semibreve.core.errors import INTERRUPTS, SemibreveError
from semibreve.core.fs import lock_directory, write_text
from semibreve.core.paths import CHECKPOINT, FAILURE, LOG, MODEL, RESULT, SOURCES, WEIGHTS
from semibreve.core.plugins import load_plugin
from semibreve.execution.failures import describe_failure
from semibreve.execution.monitors import RunMonitor
from semibreve.execution.options import WorkerOptions
from semibreve.planning.input_files import verify_input_files
from semibreve.planning.run_config import Run
from semibreve.records.schema import CurvePoint, Record, TeacherCost
from semibreve.tracks.base import Experiment
from semibreve.tracks.evaluation import Evaluation, Status
from semibreve.training.checkpoint import save_tensors, train_with_checkpoints
from semibreve.training.compilation import compile_encoders, run_eagerly
from semibreve.training.hardware import Hardware, choose_hardware, isolate_torch_state
from semibreve.training.rng import RandomStreams
from semibreve.training.trainer import DivergedError, Schedule, Trainer

UNFINISHED_MESSAGE = "The process is still running, or was killed by a user, a time limit or the out-of-memory killer."

log = logging.getLogger(__name__)


class RunError(SemibreveError):
    """A run failed. `reason` is the error that its failure record holds."""

    def __init__(self, run: Run, reason: str) -> None:
        super().__init__(f"{run}: {reason}\nLog: {run.directory / LOG}")
        self.reason = reason


def build_trainer(run: Run, hardware: Hardware | None = None) -> tuple[Experiment, Trainer]:
    """Return the experiment and trainer of `run` at step 0. `hardware` defaults to what its settings select."""
    config = run.config
    streams = RandomStreams(run.fold, run.seed)
    settings: dict[str, Any] = config.settings
    hardware = hardware or choose_hardware(settings["device"], settings.get("precision", "fp32"), settings["threads"])
    method_class = getattr(load_plugin("methods", config.method.sources), config.method.class_name)
    hardware = replace(hardware, use_cuda_graphs=hardware.use_cuda_graphs and config.track.supports_cuda_graphs)
    experiment = config.track.make_experiment(run.make_context(), method_class, streams, hardware)
    torch.manual_seed(streams.get_seed("method"))
    method = method_class(experiment.task, **config.method_settings).to(hardware.device)
    config.track.check_model(experiment, method)
    is_trainable = any(parameter.requires_grad for parameter in method.parameters())
    schedule = build_dataclass(Schedule, settings | {"steps": experiment.steps if is_trainable else 0})
    return experiment, Trainer(method, experiment, schedule, hardware)


def _get_timestamp() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def _get_versions(run: Run) -> dict[str, str]:
    runtime_versions = {"python": platform.python_version(), "torch": str(torch.__version__), "numpy": np.__version__}
    return run.config.package_versions | runtime_versions


def _save_sources(run: Run) -> None:
    """Copy the plugins' text, as read at planning, into the run directory. Every attempt rewrites it."""
    for kind, sources in run.config.sources.items():
        for name, text in sources.items():
            path = run.directory / SOURCES / kind / f"{name}.py"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")


def _read_teacher_costs(run: Run) -> list[TeacherCost]:
    """Return the training cost of each direct and transitive teacher."""
    records = (
        json.loads((dependency.directory / RESULT).read_bytes())
        for dependency in run.get_dependencies(with_evaluation_runs=False)
    )
    return [build_dataclass(TeacherCost, {"train_flops": 0.0} | record) for record in records]


def _save_model(run: Run, experiment: Experiment, trainer: Trainer, evaluation: Evaluation) -> str | None:
    """Write the model file. If the method cannot be exported, return the reason."""
    try:
        experiment.save_model(trainer.method, run.directory / MODEL, evaluation.thresholds)
    except (SemibreveError, RuntimeError, TypeError, AttributeError) as error:
        reason = f"its forward() cannot be exported: {str(error).rstrip('.')}."
        if run.fold is None:
            raise SemibreveError(f"A run without a test fold produces only a model, but {reason}") from error
        return reason
    return None


def _format_device(hardware: Hardware, options: WorkerOptions, *, is_compiled: bool) -> str:
    """Training times are compared only between equal device names, so the name includes what changes a GPU's speed."""
    parts = [hardware.name]
    if is_compiled:
        parts.append("compiled")
    if options.streams > 1 and hardware.device.type == "cuda":
        parts.append(f"{options.streams} streams")
    return ", ".join(parts)


def _train_and_evaluate(
    run: Run, initial_record: Record, monitor: RunMonitor, options: WorkerOptions, run_log: logging.Logger
) -> Record:
    verify_input_files(run.config.input_files)
    experiment, trainer = build_trainer(run)
    hardware = trainer.hardware
    if is_compiled := options.compile and hardware.use_cuda_graphs and not run.config.settings.get("fine_tune"):
        compile_encoders(trainer.method)
    interval_seconds = float(run.config.settings["checkpoint_seconds"] or 0)
    run_log.debug("Training %s on %s.", run, hardware.name)
    train_with_checkpoints(trainer, run.directory / CHECKPOINT, interval_seconds, run_log, monitor.report_step)
    if trainer.graph_runner and trainer.graph_runner.fallback_reason:
        run_log.debug("Steps ran eagerly, without a CUDA graph, because %s.", trainer.graph_runner.fallback_reason)
    trainer.finalize_model()
    # Saved before evaluation: a student loads these, and a forward() could keep something of the test clips.
    save_tensors({name: value.cpu() for name, value in trainer.method.state_dict().items()}, run.directory / WEIGHTS)
    with run_eagerly(is_compiled=is_compiled):
        with torch.no_grad(), register_module_forward_pre_hook(lambda *_: monitor.report_activity(trainer)):
            evaluation = experiment.evaluate(trainer.method)
        if reason := _save_model(run, experiment, trainer, evaluation):
            run_log.warning("%s: No model is kept, because %s", run, reason)
    verify_input_files(run.config.input_files)
    curve = [CurvePoint(**point) for point in trainer.curve]
    if curve:
        evaluation = replace(evaluation, diagnostics=evaluation.diagnostics | curve[-1].diagnostics)
    return replace(
        initial_record,
        **vars(evaluation),
        best_epoch=trainer.best_metrics,
        train_seconds=trainer.train_seconds,
        train_flops=trainer.flop_meter.total if math.isfinite(trainer.flop_meter.total) else 0.0,
        teachers=_read_teacher_costs(run),
        steps=trainer.step,
        parameters=sum(parameter.numel() for parameter in trainer.method.network.parameters()),
        device=_format_device(hardware, options, is_compiled=is_compiled),
        threads=hardware.threads,
        precision=hardware.precision,
        ended=_get_timestamp(),
        curve=curve,
    )


@contextmanager
def _open_run_log(run: Run) -> Iterator[logging.Logger]:
    """Yield a logger that writes to the run's log file from level DEBUG, and propagates to the package's."""
    handler = logging.FileHandler(run.directory / LOG, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    # It is not registered by name, because runs can be interleaved.
    run_log = logging.Logger(__name__, logging.DEBUG)
    run_log.parent = log
    run_log.addHandler(handler)
    with closing(handler):
        yield run_log


def _execute_run(run: Run, monitor: RunMonitor, options: WorkerOptions, gpu_index: int | None) -> None:
    initial_record = replace(
        Record.from_run(run),
        image=None if run.config.settings.get("fine_tune") else options.image,
        versions=_get_versions(run),
    )

    def write_failure_record(status: Status, error: str) -> None:
        write_text(
            run.directory / FAILURE,
            replace(initial_record, status=status, error=error, ended=_get_timestamp()).to_json(),
        )

    # Written first, because a process cannot write a record after SIGKILL.
    write_failure_record("unfinished", UNFINISHED_MESSAGE)
    _save_sources(run)
    with _open_run_log(run) as run_log, monitor.watch_run():
        try:
            with isolate_torch_state(str(run.config.settings["device"]), gpu_index):
                record = _train_and_evaluate(run, initial_record, monitor, options, run_log)
            write_text(run.directory / RESULT, record.to_json())
        except INTERRUPTS as interrupt:
            write_failure_record("unfinished", str(interrupt) or "Interrupted.")
            raise
        except BaseException as error:
            message = describe_failure(error, {"methods": run.config.method.sources, **run.config.plugins})
            with suppress(OSError):
                run_log.debug("%s", message, exc_info=True)
                write_failure_record("diverged" if isinstance(error, DivergedError) else "failed", message)
            raise RunError(run, message) from error
        run_log.debug("Finished.")
    (run.directory / FAILURE).unlink()
    (run.directory / CHECKPOINT).unlink(missing_ok=True)


def _report_corrupt_output(run: Run) -> None:
    """For an incomplete run. A corrupt `result.json` is removed, because it would hide the next `failure.json`."""
    result_path = run.directory / RESULT
    if run.is_finished:
        log.warning("%s is missing or damaged. Training the run again.", run.directory / MODEL)
    elif result_path.exists():
        log.warning("%s is truncated or damaged. Training the run again.", result_path)
        result_path.unlink()


def complete_run(run: Run, monitor: RunMonitor, options: WorkerOptions, gpu_index: int | None = None) -> None:
    """Train and evaluate `run` under its lock, unless it is complete. By default it selects its own GPU."""
    with lock_directory(run.directory, monitor.report_waiting):
        if not run.is_complete(requires_model=run.key in options.dependency_keys):
            _report_corrupt_output(run)
            _execute_run(run, monitor, options, gpu_index)
