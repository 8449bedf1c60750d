"""The worker process: it trains a shard's runs, and reports each to the shard's event file."""

import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

from semibreve.core.errors import StoppedError, format_os_error
from semibreve.core.paths import LOG, RESULT
from semibreve.core.watchdog import ATTEMPT_MARKER
from semibreve.execution.events import Event, append_event
from semibreve.execution.options import WorkerOptions
from semibreve.execution.runner import RunError, complete_run
from semibreve.planning.run_config import Run
from semibreve.training.checkpoint import defer_stop_signals
from semibreve.training.hardware import is_out_of_memory, read_global_settings, release_gpu_memory, select_gpu
from semibreve.training.interleaving import Interleaver
from semibreve.training.trainer import Trainer

EVENT_INTERVAL_SECONDS = 0.25
OUTPUT_DESCRIPTORS = (1, 2)


class EventHandler(logging.Handler):
    """Forwards log records to the event file."""

    def __init__(self, events_path: Path) -> None:
        super().__init__(logging.INFO)
        self.events_path = events_path

    def emit(self, record: logging.LogRecord) -> None:
        append_event(self.events_path, Event("message", text=record.getMessage()))


def _redirect_output(descriptor: int) -> None:
    """Point standard output and standard error at `descriptor`, for native code too."""
    sys.stdout.flush()
    sys.stderr.flush()
    for output_descriptor in OUTPUT_DESCRIPTORS:
        os.dup2(descriptor, output_descriptor)


def _format_score(run: Run) -> str:
    record = json.loads((run.directory / RESULT).read_bytes())
    track = run.config.track.select_variant(is_multi_label=run.config.dataset.is_multi_label)
    name = next((name for name in track.leaderboard.table_metrics if record["metrics"].get(name) is not None), None)
    if not name:
        return "trained"
    metric = track.get_metric(name)
    prefix = "" if name == "accuracy" else f"{metric.title} "
    suffix = " (collapsed)" if record["status"] == "collapsed" else ""
    return f"{prefix}{metric.format_with_unit(record['metrics'][name])}{suffix}"


class Worker:
    """It takes over its process: `train_runs` redirects the output, and exits."""

    def __init__(self, events_path: Path, options: WorkerOptions, supervisor_pid: int) -> None:
        self.events_path = events_path
        self.options = options
        self.supervisor_pid = supervisor_pid
        self.interleaver = Interleaver()
        self.received_signals: list[int] = []
        self.job_descriptor = os.dup(2)
        self.initial_settings = read_global_settings()

    def emit(self, event: Event) -> None:
        append_event(self.events_path, event)

    def get_stop_signal(self) -> int | None:
        """An orphaned worker stops as on SIGTERM."""
        if os.getppid() != self.supervisor_pid:
            return signal.SIGTERM
        return next(iter(self.received_signals), None)

    def train_runs(self, runs: Sequence[Run]) -> NoReturn:
        self._configure_process()
        queue = deque(runs)
        self.options = replace(self.options, streams=min(self.options.streams, len(runs)))

        def train_queued_runs() -> None:
            while queue and not self.get_stop_signal():
                self._train_run(queue.popleft(), gpu_index)

        with select_gpu(str(runs[0].config.settings["device"])) as gpu_index:
            if self.options.streams == 1:
                train_queued_runs()
            else:
                # Only the main thread receives signals. A sequential run defers them itself, while it trains.
                with defer_stop_signals() as self.received_signals:
                    self.interleaver.run(train_queued_runs, self.options.streams, gpu_index)
        # Interpreter shutdown would take 0.5 s, and all outputs are on disk.
        os._exit(0)

    def exit_if_global_settings_changed(self) -> None:
        """Exit if a plugin has changed a process-wide setting. The supervisor starts a new worker."""
        if read_global_settings() != self.initial_settings:
            os._exit(1)

    def _configure_process(self) -> None:
        # Line buffering keeps the prints that precede a crash.
        sys.stdout = open(1, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        faulthandler.enable(2)
        # tqdm's default lock is a system semaphore, which `os._exit` would leak with a warning.
        tqdm.set_lock(threading.RLock())
        logger = logging.getLogger("semibreve")
        logger.handlers = [EventHandler(self.events_path)]
        logger.setLevel(logging.INFO)
        logger.propagate = False

    def _train_run(self, run: Run, gpu_index: int | None) -> None:
        missing_dependencies = [other for other in run.get_dependencies() if not other.is_complete(requires_model=True)]
        if missing_dependencies:
            self.emit(Event("fail", run.key, f"It needs {missing_dependencies[0]}, which did not finish."))
            return
        monitor = ShardMonitor(self, run)
        has_exhausted_memory = False
        try:
            complete_run(run, monitor, self.options, gpu_index)
            event = Event("finish", run.key, _format_score(run), time.monotonic() - monitor.start_time)
        except StoppedError as stop:
            self.received_signals.append(stop.signal_number)
            return
        except RunError as error:
            has_exhausted_memory = is_out_of_memory(error.__cause__ or error)
            event = Event("fail", run.key, error.reason)
        except OSError as error:
            event = Event("fail", run.key, format_os_error(error))
        is_gpu_usable = gpu_index is None or release_gpu_memory(gpu_index)
        if event.kind == "fail" and self.options.streams > 1 and (has_exhausted_memory or not is_gpu_usable):
            # Another run may be the cause. The supervisor retries each of the interleaved runs alone.
            os._exit(1)
        self.emit(event)
        if not is_gpu_usable:
            os._exit(1)
        self.exit_if_global_settings_changed()


class ShardMonitor:
    """The `RunMonitor` of one of a worker's runs."""

    def __init__(self, worker: Worker, run: Run) -> None:
        self.worker = worker
        self.run = run
        self.start_time = time.monotonic()
        self.next_event_time = 0.0
        self.output_descriptor = worker.job_descriptor

    @contextmanager
    def watch_run(self) -> Iterator[None]:
        self.start_time = time.monotonic()
        with (self.run.directory / LOG).open("ab", buffering=0) as log_file:
            log_file.write(ATTEMPT_MARKER.encode())
            self.worker.emit(Event("start", self.run.key))
            self.output_descriptor = log_file.fileno()
            _redirect_output(self.output_descriptor)
            try:
                yield
            finally:
                _redirect_output(self.worker.job_descriptor)

    def _switch_run(self) -> None:
        if self.worker.interleaver.should_switch():
            self.worker.exit_if_global_settings_changed()
            self.worker.interleaver.switch()
            _redirect_output(self.output_descriptor)

    def report_waiting(self) -> None:
        self._switch_run()
        if signal_number := self.worker.get_stop_signal():
            raise StoppedError(signal_number)

    def report_activity(self, trainer: Trainer) -> None:
        if time.monotonic() >= self.next_event_time:
            self.next_event_time = time.monotonic() + EVENT_INTERVAL_SECONDS
            self.worker.emit(
                Event(
                    "step", self.run.key, step=trainer.step, step_count=trainer.schedule.steps, loss=trainer.latest_loss
                )
            )

    def report_step(self, trainer: Trainer) -> int | None:
        self.report_activity(trainer)
        self._switch_run()
        return self.worker.get_stop_signal()
