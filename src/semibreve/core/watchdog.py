"""A child process that records a native crash of its parent, or kills a parent that hangs after two stop signals.

It runs as a script under `python -I -S`, so this file imports only the standard library. Its standard input is the
parent's signal wakeup descriptor: each byte is a signal number, and end of file means that the parent has died.
"""

import faulthandler
import json
import os
import re
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
# Wrappers such as `timeout` and Apptainer forward a signal that the whole process group has also received.
DUPLICATE_SIGNAL_SECONDS = 0.1
# How long the parent has to handle a second signal before it gets SIGKILL.
KILL_TIMEOUT_SECONDS = 2.0
# Separates the attempts in a log, so that an earlier attempt's trace is not read again.
ATTEMPT_MARKER = "--- New attempt ---\n"
CRASH_TRACE = re.compile(r"Fatal Python error: (.+)\n\n?(?:.+\n|\n(?=Thread |Current thread 0x))*", re.MULTILINE)
PLUGIN_FRAME = re.compile(r'File "((?:methods|networks|augmentations)/[^"]+)", line (\d+)')

# faulthandler has one output descriptor and no getter, and `monitor_process` can be nested.
_trace_descriptors: list[int] = []


class Crash(NamedTuple):
    #: The innermost plugin frame as a message prefix, such as `methods/mine.py:4: `, or empty.
    location: str
    reason: str
    trace: str

    @property
    def message(self) -> str:
        return f"{self.location}The process crashed in native code: {self.reason}."


def describe_crash(log_path: Path) -> Crash | None:
    """Parse faulthandler's trace, if the last attempt in `log_path` crashed."""
    attempt_log = log_path.read_text("utf-8", "replace").rpartition(ATTEMPT_MARKER)[2] if log_path.exists() else ""
    if not (trace := CRASH_TRACE.search(attempt_log)):
        return None
    frame = PLUGIN_FRAME.search(trace[0])
    return Crash(f"{frame[1]}:{frame[2]}: " if frame else "", trace[1], trace[0])


def record_failure(failure_path: Path, status: str, message: str) -> None:
    """Set the status and error of the failure record at `failure_path`, unless the run has recorded its own error."""
    if failure_path.exists() and (failure := json.loads(failure_path.read_bytes()))["status"] == "unfinished":
        partial_path = failure_path.with_name(f".{failure_path.name}.{os.getpid()}.partial")
        partial_path.write_text(json.dumps(failure | {"status": status, "error": message}) + "\n", "utf-8")
        partial_path.replace(failure_path)


def _restore_faulthandler() -> None:
    _trace_descriptors.pop()
    if _trace_descriptors:
        faulthandler.enable(_trace_descriptors[-1])
    else:
        faulthandler.disable()


@contextmanager
def monitor_process(log_path: Path, failure_path: Path | None = None) -> Iterator[None]:
    """Run the watchdog for the duration of the block. A crash appends faulthandler's trace to `log_path`."""
    with ExitStack() as stack:
        log_file = stack.enter_context(log_path.open("ab", buffering=0))
        log_file.write(ATTEMPT_MARKER.encode())
        if faulthandler.is_enabled() and not _trace_descriptors:
            stack.callback(faulthandler.enable, 2)
        _trace_descriptors.append(log_file.fileno())
        faulthandler.enable(log_file)
        stack.callback(_restore_faulthandler)

        paths = [path for path in (log_path, failure_path) if path]
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), *map(str, paths)]
        watchdog = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        stack.callback(watchdog.kill)
        if watchdog.stdin and threading.current_thread() is threading.main_thread():
            os.set_blocking(watchdog.stdin.fileno(), False)
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(watchdog.stdin.fileno()))
        yield


def _print_message(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _watch_signals(parent_pid: int) -> None:
    """Read the signals of `parent_pid` until it exits. Send SIGKILL if it outlives a second stop signal's timeout."""
    first_signal_time = None
    kill_time = None
    while True:
        timeout = None if kill_time is None else max(0, kill_time - time.monotonic())
        if not select.select([0], [], [], timeout)[0]:
            if os.getppid() == parent_pid:
                os.kill(parent_pid, signal.SIGKILL)
                _print_message("The step did not return, so the process was killed. Any checkpoint is kept.")
            return
        if not (received := os.read(0, 1)):
            return
        if received[0] not in STOP_SIGNALS:
            continue
        if first_signal_time is None:
            first_signal_time = time.monotonic()
            name = signal.Signals(received[0]).name
            _print_message(f"Received {name}: stopping after the current step. Send it again to stop immediately.")
        elif kill_time is None and time.monotonic() - first_signal_time > DUPLICATE_SIGNAL_SECONDS:
            kill_time = time.monotonic() + KILL_TIMEOUT_SECONDS


def main() -> None:
    parent_pid, log_path, *failure_path = sys.argv[1:]
    # Slurm signals every process of a job, whatever its session.
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    _watch_signals(int(parent_pid))
    if crash := describe_crash(Path(log_path)):
        if failure_path:
            record_failure(Path(*failure_path), "failed", crash.message)
        _print_message(f"Error: {crash.message}\n{crash.trace}")


if __name__ == "__main__":
    main()
