"""`semibreve measure`: time the leaderboard's methods side by side."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache

from tqdm import tqdm

from semibreve.cli.arguments import SUITE_HELP
from semibreve.core.config import format_with_settings, parse_assignments
from semibreve.core.errors import SemibreveError, raise_if_errors
from semibreve.core.formatting import format_count, format_duration, format_hardware, format_table
from semibreve.core.grouping import group_by
from semibreve.data.dataset import open_dataset
from semibreve.execution.step_costs import StepCost, measure_step_costs
from semibreve.pipeline import prepare_data
from semibreve.planning.run_config import UNHASHED_SETTINGS, Run
from semibreve.planning.suites import plan_suite
from semibreve.records.costs import RunCost, save_costs
from semibreve.records.publishing import filter_released
from semibreve.records.replanning import plan_record
from semibreve.records.schema import Record
from semibreve.records.selection import select_records

DEFAULT_TRIAL_COUNT = 3


@dataclass(frozen=True)
class Target:
    """A leaderboard cell: one of its records, and the run that is timed for it."""

    record: Record
    run: Run

    @property
    def trained_runs(self) -> list[Run]:
        return [*self.run.get_dependencies(with_evaluation_runs=False), self.run]


def _get_cell_key(record: Record) -> tuple[str, str, str]:
    return record.entry, record.method, record.labels


def _find_targets(arguments: argparse.Namespace, problems: list[str]) -> Iterator[Target]:
    """Yield one target per cell. A record that cannot be planned is reported in `problems`."""
    overrides = parse_assignments(arguments.set)
    if names := sorted(overrides.keys() - UNHASHED_SETTINGS):
        raise SemibreveError(f"--set takes only device and threads, since {names[0]} would change the runs' keys.")
    planned = [Target(Record.from_run(run), run) for suite in arguments.suites for run in plan_suite(suite, overrides)]
    planned_by_cell = group_by(planned, lambda target: _get_cell_key(target.record))
    yield from (targets[0] for targets in planned_by_cell.values())
    if arguments.suites and not arguments.published:
        return
    records = select_records(scope="published" if arguments.published else "all").records
    opener = cache(open_dataset)
    for key, cell_records in group_by((record for record in records if record.is_scored), _get_cell_key).items():
        record = min(cell_records, key=lambda record: (record.fold, record.seed))
        try:
            if key not in planned_by_cell:
                yield Target(record, plan_record(record, overrides, opener))
        except SemibreveError as error:
            problems.append(f"{record.table_name}: {record.row_name}: {error}")


def _make_run_cost(target: Target, step_costs: Mapping[str, StepCost], started: str) -> RunCost:
    record = target.record
    costs = [step_costs[run.key] for run in target.trained_runs]
    own_cost = costs[-1]
    hardware = own_cost.hardware
    return RunCost(
        entry=record.entry,
        method=record.method,
        labels=record.labels,
        track=record.track,
        recipe=record.recipe,
        table_title=record.table_name if filter_released([record], ()) else "",
        row_title=format_with_settings(target.run.config.method.title or record.method, record.method_changes),
        is_control=record.method == record.control and not record.method_changes,
        is_outdated=target.run.config.key != record.entry,
        hardware=format_hardware(hardware.name, hardware.threads, hardware.precision),
        started=started,
        steps=own_cost.steps,
        trial_count=len(own_cost.trial_seconds),
        step_seconds=round(own_cost.step_seconds, 6),
        step_flops=round(own_cost.step_flops),
        seconds=round(sum(cost.get_run_seconds(cost.step_seconds) for cost in costs), 3),
        min_seconds=round(sum(cost.get_run_seconds(min(cost.trial_seconds)) for cost in costs), 3),
        max_seconds=round(sum(cost.get_run_seconds(max(cost.trial_seconds)) for cost in costs), 3),
        flops=round(sum(cost.flops for cost in costs)),
    )


def _measure_table(targets: Sequence[Target], trial_count: int) -> dict[str, StepCost]:
    """Measure the runs of `targets` and their teachers."""
    runs = {run.key: run for target in targets for run in target.trained_runs}
    for run in runs.values():
        for required_run in [*run.get_dependencies(), run]:
            prepare_data(required_run)
    return measure_step_costs(list(runs.values()), trial_count)


def _format_costs(title: str, costs: Sequence[RunCost]) -> str:
    header = ["Method", "Labels", "Step, ms", "Step, GFLOP", "Steps", "Run, with teachers"]
    rows = [
        [
            cost.row_title,
            cost.labels,
            f"{cost.step_seconds * 1e3:,.1f}",
            f"{cost.step_flops / 1e9:,.2f}",
            f"{cost.steps:,}",
            format_duration(cost.seconds),
        ]
        for cost in sorted(costs, key=lambda cost: cost.seconds)
    ]
    return f"{format_table([[f'{title}, on {costs[0].hardware}']])}\n{format_table([header, *rows])}\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"{SUITE_HELP} (default: the leaderboard's rows)")
    parser.add_argument("--published", action="store_true", help="time the rows of results/, besides any suite's")
    parser.add_argument(
        "--trials", type=int, default=DEFAULT_TRIAL_COUNT, help="the timed trials of each method (default: %(default)s)"
    )
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="device or threads")


def main(arguments: argparse.Namespace) -> None:
    if arguments.trials < 1:
        raise SemibreveError(f"--trials must be at least 1, not {arguments.trials}.")
    started = datetime.now(UTC).isoformat(timespec="seconds")
    problems: list[str] = []
    tables = group_by(_find_targets(arguments, problems), lambda target: target.record.table_key)
    if not tables and not problems:
        raise SemibreveError("There are no records to measure. Name a suite, as in `semibreve measure demo`.")
    for targets in tqdm(tables.values(), desc="Timing", unit="table", disable=None, leave=False):
        title = targets[0].record.table_name
        try:
            step_costs = _measure_table(targets, arguments.trials)
        except SemibreveError as error:
            problems.append(f"{title}: {error}")
            continue
        costs = [_make_run_cost(target, step_costs, started) for target in targets]
        path = save_costs(costs, step_costs[targets[0].run.key].hardware.name)
        tqdm.write(f"{_format_costs(title, costs)}Saved {format_count(len(costs), 'cost')} in {path}.\n")
    raise_if_errors(problems, "These rows and tables were not measured:")
