"""What observes a run from outside: its output, progress and crashes."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stderr, redirect_stdout
from typing import TYPE_CHECKING, Any, Never, Protocol, TextIO, cast

from tqdm import tqdm

from semibreve.core.paths import FAILURE, LOG
from semibreve.core.watchdog import monitor_process
from semibreve.planning.run_config import Run

if TYPE_CHECKING:
    from semibreve.training.trainer import Trainer


class RunMonitor(Protocol):
    def watch_run(self) -> AbstractContextManager[None]:
        """Enclose an attempt at the run. Its prints must reach its log."""

    def report_waiting(self) -> None:
        """Called repeatedly while another process holds the run's lock."""

    def report_step(self, trainer: Trainer) -> int | None:
        """Called after each step. Return a signal number to stop the run as that signal would."""

    def report_activity(self, trainer: Trainer) -> None:
        """Called for each forward pass during evaluation."""


class TeeStream:
    """A text stream that also writes to `log_file`."""

    def __init__(self, stream: TextIO, log_file: TextIO) -> None:
        self.stream = stream
        self.log_file = log_file

    def write(self, text: str) -> int:
        # A plugin's logging handler can hold this stream after the run.
        if not self.log_file.closed:
            self.log_file.write(text)
        return self.stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)


class ConsoleMonitor:
    """The `RunMonitor` of a run in the user's own process. With `show_progress`, a terminal shows a bar."""

    def __init__(self, run: Run, *, show_progress: bool) -> None:
        self.run = run
        self.show_progress = show_progress
        self.terminal = sys.stderr
        self.bar: tqdm[Never] | None = None

    @contextmanager
    def watch_run(self) -> Iterator[None]:
        log_path = self.run.directory / LOG
        with ExitStack() as stack:
            stack.enter_context(monitor_process(log_path, self.run.directory / FAILURE))
            log_file = stack.enter_context(log_path.open("a", buffering=1, encoding="utf-8", errors="backslashreplace"))
            stack.enter_context(redirect_stdout(cast(TextIO, TeeStream(sys.stdout, log_file))))
            stack.enter_context(redirect_stderr(cast(TextIO, TeeStream(sys.stderr, log_file))))
            stack.callback(self._close_bar)
            yield

    def _close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()

    def report_waiting(self) -> None: ...
    def report_activity(self, trainer: Trainer) -> None: ...

    def report_step(self, trainer: Trainer) -> None:
        if self.bar is None:
            self.bar = tqdm(
                initial=trainer.step - 1,
                total=trainer.schedule.steps,
                unit="step",
                file=self.terminal,
                disable=None if self.show_progress else True,
            )
        if (loss := trainer.latest_loss) is not None:
            self.bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        self.bar.update()
        if trainer.is_done:
            self.bar.close()
