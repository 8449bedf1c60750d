"""Showing a suite's progress: a line for each run that ends, and on a terminal a bar for each that trains."""

from __future__ import annotations

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Container, Iterable
from pathlib import Path
from statistics import fmean
from typing import Never

from tqdm import tqdm

from semibreve.core.config import format_with_settings
from semibreve.core.formatting import format_duration
from semibreve.execution.events import Event, EventReader
from semibreve.planning.run_config import Run
from semibreve.planning.shards import estimate_cost

POLL_SECONDS = 0.2
MAX_BAR_COUNT = 8
BAR_FORMAT = "{percentage:3.0f}% |{bar:12}| {desc}{postfix}"


def _escape_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def _find_varying_settings(runs: Iterable[Run]) -> set[str]:
    """Return the names of the overridden recipe settings that differ between `runs`."""
    changes = [set(run.config.recipe_changes.items()) for run in runs] or [set()]
    return {name for name, _ in set.union(*changes) - set.intersection(*changes)}


def _format_run(run: Run, varying_settings: Container[str]) -> str:
    config = run.config
    recipe_changes = {name: value for name, value in config.recipe_changes.items() if name in varying_settings}
    method = format_with_settings(config.method.name, recipe_changes | config.method_changes)
    return f"{method}, {run.format_grid_point()}"


class ProgressDisplay:
    """Follows the event files in `events_directory` on each `poll`, or from a thread between `start` and `stop`."""

    def __init__(self, runs: Iterable[Run], events_directory: Path) -> None:
        self.runs = {run.key: run for run in runs}
        varying_settings = _find_varying_settings(self.runs.values())
        self.names = {key: _format_run(run, varying_settings) for key, run in self.runs.items()}
        self.events_directory = events_directory
        self.readers: dict[Path, EventReader] = {}
        self.costs = {key: estimate_cost(run) for key, run in self.runs.items()}
        self.cells = {key: (run.config.key, run.config.method.name, run.labels) for key, run in self.runs.items()}
        #: The start time of each run that is training.
        self.start_times: dict[str, float] = {}
        #: The kind of each ended run's last event.
        self.outcomes: dict[str, str] = {}
        #: The wall time of each run that trained to its end.
        self.durations: dict[str, float] = {}
        self.bars: dict[str, tqdm[Never]] = {}
        self.stop_event = threading.Event()
        self.thread = threading.Thread(target=self._follow_events, daemon=True)

    def start(self) -> None:
        self.thread.start()

    def stop(self) -> None:
        self.stop_event.set()
        self.thread.join()
        self.close()

    def close(self) -> None:
        """Show the remaining events, and remove the bars."""
        self.poll()
        while self.bars:
            self.bars.popitem()[1].close()

    def _follow_events(self) -> None:
        while not self.stop_event.wait(POLL_SECONDS):
            self.poll()

    def poll(self) -> None:
        for path in sorted(self.events_directory.glob("*")):
            reader = self.readers.setdefault(path, EventReader(path))
            if path.stat().st_size > reader.offset:
                for event in reader.read_events():
                    self._handle_event(event)

    def _handle_event(self, event: Event) -> None:
        match event.kind:
            case "start":
                self.start_times[event.key] = time.monotonic()
            case "step":
                self._update_bar(event)
            case "message":
                self._print_line(event.text)
            # A cluster job's retry reports its finished runs again.
            case _ if self.outcomes.get(event.key) != "finish":
                self._show_ended_run(event)

    def _print_line(self, text: str) -> None:
        tqdm.write(_escape_control_characters(text), file=sys.stderr)

    def _update_bar(self, event: Event) -> None:
        if event.key not in self.bars and len(self.bars) < MAX_BAR_COUNT and sys.stderr.isatty():
            description = _escape_control_characters(self.names[event.key])
            self.bars[event.key] = tqdm(
                desc=description, total=max(1, event.step_count), bar_format=BAR_FORMAT, leave=False, dynamic_ncols=True
            )
        if (bar := self.bars.get(event.key)) is not None:
            bar.n = event.step
            bar.set_postfix_str("" if event.loss is None else f"loss {event.loss:.3f}")

    def _show_ended_run(self, event: Event) -> None:
        was_training = self.start_times.pop(event.key, None) is not None
        self.outcomes[event.key] = event.kind
        if (bar := self.bars.pop(event.key, None)) is not None:
            bar.close()
        if event.kind == "fail":
            outcome = f"failed: {event.text.partition('\n')[0]}"
        elif was_training and event.seconds:
            self.durations[event.key] = event.seconds
            outcome = f"{event.text} in {format_duration(event.seconds)}"
            if len(self.outcomes) < len(self.runs):
                outcome += f", about {format_duration(self._estimate_remaining_seconds())} left"
        else:
            outcome = event.text
        self._print_line(f"[{len(self.outcomes)}/{len(self.runs)}] {self.names[event.key]}: {outcome}")

    def _estimate_remaining_seconds(self) -> float:
        """A run takes as long as the finished runs of its cell, or else in proportion to its estimated cost."""
        seconds_per_cost = sum(self.durations.values()) / sum(self.costs[key] for key in self.durations)
        cell_durations = defaultdict(list)
        for key, seconds in self.durations.items():
            cell_durations[self.cells[key]].append(seconds)
        mean_durations = {cell: fmean(durations) for cell, durations in cell_durations.items()}
        now = time.monotonic()
        remaining_seconds = [
            max(0, mean_durations.get(cell, seconds_per_cost * self.costs[key]) - now + self.start_times.get(key, now))
            for key, cell in self.cells.items()
            if key not in self.outcomes
        ]
        # The process whose run has just ended starts another.
        concurrency = len(self.start_times) + 1
        return max(sum(remaining_seconds) / concurrency, *remaining_seconds)
