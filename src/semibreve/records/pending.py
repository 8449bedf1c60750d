"""The missing runs of published suites, with their estimated cost. They are stored in `results/pending/`."""

import shlex
from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Literal

import msgspec

from semibreve.planning.run_config import compute_run_key
from semibreve.records.locations import find_pending_files
from semibreve.records.schema import Name, Record
from semibreve.tracks.evaluation import Natural, Seconds


@dataclass
class MissingRuns:
    """The missing runs of one leaderboard cell."""

    #: The record of one of the runs. The others differ in fold and seed only.
    record: Record
    #: Each run's (fold, seed).
    points: list[tuple[Natural, Natural]]
    #: The estimated training time per run, on `hardware`.
    seconds: Seconds
    hardware: str

    def get_run_key(self, point: tuple[int, int]) -> str:
        return compute_run_key(self.record.entry, self.record.method, self.record.labels, *point)

    def exclude_runs(self, excluded_keys: Container[str]) -> MissingRuns:
        return replace(self, points=[point for point in self.points if self.get_run_key(point) not in excluded_keys])

    @property
    def first(self) -> Record:
        fold, seed = self.points[0]
        return replace(self.record, fold=fold, seed=seed)

    @property
    def total_seconds(self) -> float:
        return self.seconds * len(self.points)


@dataclass
class Backlog:
    """The missing runs of one suite, by cell."""

    schema: Literal[1]
    suite: Name
    gaps: list[MissingRuns]

    @property
    def command(self) -> str:
        return shlex.join(["semibreve", "run", self.suite, "--config", "skip=published"])

    @property
    def run_count(self) -> int:
        return sum(len(gap.points) for gap in self.gaps)

    @property
    def seconds_by_hardware(self) -> dict[str, float]:
        """Estimated training seconds, by hardware."""
        hardware_names = sorted({gap.hardware for gap in self.gaps})
        return {name: sum(gap.total_seconds for gap in self.gaps if gap.hardware == name) for name in hardware_names}


@dataclass
class Pending:
    backlogs: list[Backlog] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def count_runs(self, table_key: str) -> int:
        """Count the distinct missing runs of the table with `table_key`. Suites can share runs."""
        table_gaps = (gap for backlog in self.backlogs for gap in backlog.gaps if gap.record.table_key == table_key)
        return len({gap.get_run_key(point) for gap in table_gaps for point in gap.points})


def read_pending(excluded_keys: Container[str] = ()) -> Pending:
    """Read every backlog, excluding the runs in `excluded_keys`."""
    pending = Pending()
    for path in find_pending_files():
        try:
            backlog = msgspec.json.decode(path.read_bytes(), type=Backlog)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            pending.problems.append(f"{path}:1: {error}.")
            continue
        backlog.gaps = [remaining for gap in backlog.gaps if (remaining := gap.exclude_runs(excluded_keys)).points]
        if backlog.gaps:
            pending.backlogs.append(backlog)
    return pending
