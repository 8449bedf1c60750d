"""Supervising a shard's worker process, so that a run that crashes or hangs it costs only that run.

The supervisor never imports torch. It forks a worker, and after a crash forks another for the remaining runs.
"""

import gc
import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from semibreve.core.errors import SemibreveError, StoppedError
from semibreve.core.formatting import format_duration
from semibreve.core.paths import FAILURE, LOG
from semibreve.core.watchdog import (
    DUPLICATE_SIGNAL_SECONDS,
    KILL_TIMEOUT_SECONDS,
    STOP_SIGNALS,
    describe_crash,
    record_failure,
)
from semibreve.execution.events import Event, EventReader, append_event
from semibreve.execution.options import WorkerOptions
from semibreve.planning.run_config import Run

POLL_SECONDS = 0.2


def _run_worker(runs: Sequence[Run], events_path: Path, options: WorkerOptions, supervisor_pid: int) -> None:
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_DFL)
    # Collections during the import of torch take 0.3 s. Freezing then excludes its objects from later ones.
    gc.disable()
    from semibreve.execution.worker import Worker

    gc.freeze()
    gc.enable()
    Worker(events_path, options, supervisor_pid).train_runs(runs)


class Supervisor:
    """Trains one shard in worker processes, and appends its progress to `events_path`."""

    def __init__(self, events_path: Path, options: WorkerOptions) -> None:
        events_path.parent.mkdir(parents=True, exist_ok=True)
        events_path.touch()
        self.events_path = events_path.absolute()
        self.options = options
        self.reader = EventReader(events_path, events_path.stat().st_size)
        #: The runs that the current worker has started and not ended.
        self.active_keys: set[str] = set()
        self.ended_keys: set[str] = set()
        self.stop_signal: int | None = None
        self.first_signal_time = 0.0
        #: When the worker gets SIGKILL, if it is still alive.
        self.kill_time: float | None = None
        self.worker: multiprocessing.process.BaseProcess | None = None

    def train_shard(self, runs: Sequence[Run]) -> None:
        """Attempt each of `runs`. A stop signal is forwarded to the worker, and then raises `StoppedError`."""
        previous_handlers = {number: signal.signal(number, self._forward_signal) for number in STOP_SIGNALS}
        try:
            queue = deque([list(runs)])
            while queue and not self.stop_signal:
                queue.extendleft(reversed(self._train_in_worker(queue.popleft())))
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)
        if self.stop_signal:
            raise StoppedError(self.stop_signal, is_saved=self.kill_time is None)

    def _forward_signal(self, signal_number: int, _frame: object) -> None:
        if not self.stop_signal:
            self.stop_signal = signal_number
            self.first_signal_time = time.monotonic()
        elif time.monotonic() - self.first_signal_time > DUPLICATE_SIGNAL_SECONDS:
            self.kill_time = self.kill_time or time.monotonic() + KILL_TIMEOUT_SECONDS
        if self.worker and self.worker.pid and self.worker.is_alive():
            os.kill(self.worker.pid, signal_number)

    def _read_events(self) -> bool:
        """Update the active and ended runs, and return whether there was any new event."""
        events = self.reader.read_events()
        for event in events:
            if event.kind == "start":
                self.active_keys.add(event.key)
            elif event.kind in {"finish", "fail"}:
                self.active_keys.discard(event.key)
                self.ended_keys.add(event.key)
        return bool(events)

    def _wait_for_worker(self, worker: multiprocessing.process.BaseProcess, timeout: float) -> bool:
        """Wait until `worker` exits, and return whether it was aborted after `timeout` seconds without progress."""
        assert worker.pid
        idle_seconds = 0.0
        has_timed_out = False
        while worker.is_alive():
            worker.join(POLL_SECONDS)
            # Counting polls excludes the time for which a job was suspended.
            idle_seconds = 0 if self._read_events() or not self.active_keys else idle_seconds + POLL_SECONDS
            if self.kill_time and time.monotonic() > self.kill_time:
                worker.kill()
            elif idle_seconds > timeout and not has_timed_out and worker.is_alive():
                has_timed_out = True
                # faulthandler then writes the stack to the run's log.
                os.kill(worker.pid, signal.SIGABRT)
                self.kill_time = time.monotonic() + KILL_TIMEOUT_SECONDS
        self._read_events()
        return has_timed_out

    def _train_in_worker(self, runs: list[Run]) -> list[list[Run]]:
        """Train `runs` in one worker process, and return those that remain: one list for each further worker."""
        self.active_keys = set()
        self.kill_time = None
        arguments = runs, self.events_path, self.options, os.getpid()
        self.worker = worker = multiprocessing.get_context("fork").Process(target=_run_worker, args=arguments)
        worker.start()
        timeout = self.options.timeout or 60 * max(run.config.minutes for run in runs)
        has_timed_out = self._wait_for_worker(worker, timeout)
        if self.stop_signal:
            return []
        active_runs = [run for run in runs if run.key in self.active_keys]
        queued_runs = [run for run in runs if run.key not in self.active_keys | self.ended_keys]
        if len(queued_runs) == len(runs):
            raise SemibreveError(f"The worker process ended with status {worker.exitcode} before its first run.")
        if len(active_runs) == 1 and min(self.options.streams, len(runs)) == 1:
            self._record_worker_exit(active_runs.pop(), worker.exitcode or 0, timeout if has_timed_out else None)
        # Any of several interleaved runs may be the cause, so each resumes in a process of its own.
        return [run_list for run_list in [*([run] for run in active_runs), queued_runs] if run_list]

    def _record_worker_exit(self, run: Run, exit_code: int, timeout: float | None) -> None:
        """Record why the worker ended during `run`. `timeout` is None unless the supervisor aborted it."""
        if run.is_finished:
            append_event(self.events_path, Event("finish", run.key, "finished"))
            return
        crash = describe_crash(run.directory / LOG)
        location = crash.location if crash else ""
        if timeout:
            message = (
                f"{location}The run made no progress for {format_duration(timeout)}, and was killed. "
                "If it is only slow, raise `timeout`."
            )
        elif crash:
            message = crash.message
        elif exit_code < 0:
            message = (
                f"The process was killed by {signal.Signals(-exit_code).name}: "
                "by a user, a time limit or the out-of-memory killer."
            )
        else:
            message = f"The process exited with status {exit_code} during the run."
        is_external = exit_code < 0 and not timeout and not crash
        record_failure(run.directory / FAILURE, "unfinished" if is_external else "failed", message)
        append_event(self.events_path, Event("fail", run.key, message))
