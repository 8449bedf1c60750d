"""The training costs that `semibreve measure` writes to `results/costs/`, in one file for each processor."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from semibreve.core.errors import raise_if_errors
from semibreve.core.fs import atomic_write, lock_directory, slugify
from semibreve.core.paths import CACHE, COSTS
from semibreve.records.locations import get_results_directories
from semibreve.records.schema import Key, Name
from semibreve.tracks.evaluation import Natural, Seconds, make_constraint

type Flops = Annotated[float, make_constraint(ge=0, le=1e30)]


@dataclass(frozen=True, kw_only=True)
class RunCost:
    """The cost of one run of a leaderboard cell, extrapolated from its first steps."""

    #: With `method` and `labels`, this identifies the cell's records.
    entry: Key
    method: Name
    labels: Name
    track: Name
    recipe: Name
    #: Empty unless the corpus is public.
    table_title: str
    row_title: Name
    is_control: bool
    #: Whether the code or defaults that were timed differ from those of the cell's records.
    is_outdated: bool
    hardware: Name
    #: When the command started. Costs that share it were measured side by side.
    started: str
    steps: Natural
    trial_count: Natural
    #: The median over the trials.
    step_seconds: Seconds
    step_flops: Flops
    #: Of the whole run, with its teachers: at the median, the fastest and the slowest trial.
    seconds: Seconds
    min_seconds: Seconds
    max_seconds: Seconds
    flops: Flops

    @property
    def cell_key(self) -> tuple[str, str, str]:
        return self.entry, self.method, self.labels


@dataclass
class CostFile:
    schema: Literal[1]
    costs: list[RunCost]


@dataclass
class StoredCosts:
    costs: list[RunCost] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def read_costs(paths: Sequence[Path] | None = None) -> StoredCosts:
    """Read `paths`, by default the local and the packaged cost files. An invalid file is reported in `problems`."""
    stored = StoredCosts()
    if paths is None:
        paths = [path for root in get_results_directories() for path in sorted((root / COSTS.name).glob("*.json"))]
    for path in paths:
        try:
            stored.costs += msgspec.json.decode(path.read_bytes(), type=CostFile).costs
        except (OSError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
            stored.problems.append(f"{path}:1: {str(error).rstrip('.')}.")
    return stored


def save_costs(costs: Sequence[RunCost], device_name: str) -> Path:
    """Merge `costs` into the file of `device_name`, replacing those of the same cells and hardware. Return its path."""
    path = COSTS / f"{slugify(device_name)}.json".lower()
    with lock_directory(CACHE / "publishing"):
        stored = read_costs([path] if path.exists() else [])
        raise_if_errors(stored.problems, "This cost file cannot be read. Repair or delete it:")
        merged = {(*cost.cell_key, cost.hardware): cost for cost in [*stored.costs, *costs]}
        lines = b",\n".join(msgspec.json.encode(merged[key]) for key in sorted(merged))
        with atomic_write(path) as file:
            # One cost a line keeps diffs readable.
            file.write(b'{"schema":1,"costs":[\n' + lines + b"\n]}\n")
    return path
