"""The training cost of each cell: its time on one machine, and its floating-point operations."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from statistics import fmean

from semibreve.core.formatting import format_count
from semibreve.core.grouping import group_by
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.tables import Table
from semibreve.records.costs import RunCost, read_costs
from semibreve.records.schema import Record

#: Each unit's size, and the value above which a column takes the next one.
TIME_UNITS = {"s": (1, 900), "min": (60, 600 * 60), "h": (3600, math.inf)}
FLOP_UNITS = {"GFLOP": (1e9, 2e12), "TFLOP": (1e12, 2e15), "PFLOP": (1e15, math.inf)}
MAX_DECIMALS = 2
FLOPS_DESCRIPTION = "Compute is the floating-point operations of convolutions, matrix products and attention."


@dataclass(frozen=True)
class Unit:
    """One unit and one number of decimals for a set of values."""

    symbol: str
    size: float
    decimals: int

    @classmethod
    def select(cls, units: Mapping[str, tuple[float, float]], values: Iterable[float]) -> Unit:
        """The smallest positive of `values` gets two significant digits, within `MAX_DECIMALS`."""
        positive = [value for value in values if value > 0] or [1]
        symbol, size = next((symbol, size) for symbol, (size, limit) in units.items() if max(positive) <= limit)
        decimals = 1 - math.floor(math.log10(min(positive)) - math.log10(size))
        return cls(symbol, size, min(max(decimals, 0), MAX_DECIMALS))

    def format(self, value: float) -> str:
        return f"{value / self.size:,.{self.decimals}f}"


@dataclass(frozen=True)
class CostColumn:
    """The cost of one run of each cell, with its teachers and the candidates that it was selected from."""

    name: str
    unit: Unit
    #: In seconds or FLOPs. A cell whose cost is unknown is absent.
    values: Mapping[Cell, float]
    #: The machine of a time column.
    hardware: str = ""
    #: The measurements that `values` come from. Empty if all are from the runs' own records.
    measurements: Sequence[RunCost] = ()
    #: The times at the fastest and the slowest trial.
    ranges: Mapping[Cell, tuple[float, float]] = field(default_factory=dict)

    @property
    def heading(self) -> str:
        return f"{self.name}, {self.unit.symbol}"

    def format(self, value: float) -> str:
        return self.unit.format(value)

    @property
    def description(self) -> str:
        if not self.hardware:
            return " ".join([FLOPS_DESCRIPTION, *_describe_outdated(self.measurements, "count")])
        if self.measurements:
            return describe_measurements(self.measurements)
        return f"Times are the runs' own, on {self.hardware}."


def _describe_outdated(measurements: Sequence[RunCost], noun: str) -> list[str]:
    titles = sorted({cost.row_title for cost in measurements if cost.is_outdated})
    return [f"The {noun} is of newer code than the score for {', '.join(titles)}."] if titles else []


def describe_measurements(measurements: Sequence[RunCost]) -> str:
    """Name the machine of `measurements`, and state what limits their comparison."""
    session_count = len({cost.started for cost in measurements})
    manner = "side by side" if session_count == 1 else f"in {session_count} separate measurements"
    text = f"Times are extrapolated from steps that were timed {manner} on {measurements[0].hardware}."
    return " ".join([text, *_describe_outdated(measurements, "time")])


def _compute_cell_cost(cell: Cell, get_cost: Callable[[Record], float | None]) -> float | None:
    """The mean cost of a run of `cell`. Selection on validation costs the training of every candidate."""
    runs = [run for run in cell.candidates or cell.records if run.is_scored]
    costs_by_setting = [
        [cost for cost in map(get_cost, setting_runs) if cost is not None]
        for setting_runs in group_by(runs, attrgetter("entry")).values()
    ]
    return sum(map(fmean, costs_by_setting)) if runs and all(costs_by_setting) else None


def _compute_costs(table: Table, get_cost: Callable[[Record], float | None]) -> dict[Cell, float]:
    costs = ((cell, _compute_cell_cost(cell, get_cost)) for _, cell in table.cells)
    return {cell: cost for cell, cost in costs if cost is not None}


class Costs:
    """Joins tables with the measurements of `semibreve measure`."""

    def __init__(self, measurements: Sequence[RunCost] = (), problems: Sequence[str] = ()) -> None:
        self.measurements = sorted(measurements, key=attrgetter("started"))
        self.problems = list(problems)
        self._by_cell = group_by(self.measurements, attrgetter("cell_key"))
        self._columns: dict[int, tuple[Table, list[CostColumn]]] = {}

    def _find_measurements(self, record: Record) -> list[RunCost]:
        """Oldest first."""
        return self._by_cell.get((record.entry, record.method, record.labels), [])

    def _make_measured_column(self, table: Table, measurements: Sequence[RunCost]) -> CostColumn:
        latest = {cost.cell_key: cost for cost in sorted(measurements, key=attrgetter("started"))}

        def compute_times(name: str) -> dict[Cell, float]:
            return _compute_costs(
                table, lambda run: getattr(latest.get((run.entry, run.method, run.labels)), name, None)
            )

        seconds, lows, highs = map(compute_times, ("seconds", "min_seconds", "max_seconds"))
        ranges = {cell: (lows[cell], highs[cell]) for cell in seconds}
        unit = Unit.select(TIME_UNITS, seconds.values())
        return CostColumn("Time", unit, seconds, measurements[0].hardware, list(latest.values()), ranges)

    def _make_time_column(self, table: Table) -> CostColumn:
        """From the one source that covers most cells. A tie goes to a measurement, and then to the latest."""
        records = {(record.entry, record.method, record.labels): record for record in table.records}.values()
        measurements = [cost for record in records for cost in self._find_measurements(record)]
        by_hardware = group_by(sorted(measurements, key=attrgetter("started"), reverse=True), attrgetter("hardware"))
        columns = [self._make_measured_column(table, costs) for costs in by_hardware.values()]
        seconds = {cell: cell.train_seconds for _, cell in table.cells if cell.train_seconds is not None}
        columns.append(CostColumn("Time", Unit.select(TIME_UNITS, seconds.values()), seconds, table.hardware or ""))
        return max(columns, key=lambda column: len(column.values))

    def _make_flop_column(self, table: Table) -> CostColumn:
        """From the records, or for those that have no count, from a measurement on any machine."""
        used_measurements = set()

        def get_flops(record: Record) -> float | None:
            if record.total_train_flops is None and (measurements := self._find_measurements(record)):
                used_measurements.add(cost := min(reversed(measurements), key=attrgetter("is_outdated")))
                return cost.flops
            return record.total_train_flops

        flops = _compute_costs(table, get_flops)
        return CostColumn("Compute", Unit.select(FLOP_UNITS, flops.values()), flops, "", list(used_measurements))

    def get_columns(self, table: Table) -> list[CostColumn]:
        """The time column and then the FLOP column of `table`, each if any cell has a value."""
        if id(table) not in self._columns:
            columns = [
                column for column in (self._make_time_column(table), self._make_flop_column(table)) if column.values
            ]
            # Holding the table keeps its `id` unique.
            self._columns[id(table)] = table, columns
        return self._columns[id(table)][1]

    def describe(self, table: Table) -> str:
        """Sentences that define the cost columns of `table`, and name the machine."""
        columns = self.get_columns(table)
        if not columns:
            return ""
        has_teachers = any(record.teachers for record in table.records)
        sentences = [f"A cost is that of training one run{', with its teachers' if has_teachers else ''}."]
        sentences += [column.description for column in columns]
        if untimed_count := sum(bool(cell.scored_runs) and cell not in columns[0].values for _, cell in table.cells):
            sentences.append(f"Run “semibreve measure” to time the other {format_count(untimed_count, 'cell')}.")
        return " ".join(sentences)


def load_costs() -> Costs:
    stored = read_costs()
    return Costs(stored.costs, stored.problems)
