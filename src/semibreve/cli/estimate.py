"""`semibreve estimate`."""

import argparse
from collections import Counter
from collections.abc import Sequence

from tqdm import tqdm

from semibreve.cli.arguments import SUITE_HELP
from semibreve.core.config import format_with_settings
from semibreve.core.formatting import format_count, format_duration, format_table
from semibreve.core.grouping import group_by
from semibreve.execution.time_estimate import Estimate, estimate_time
from semibreve.pipeline import prepare_data
from semibreve.planning.run_config import Run, get_runs_to_train
from semibreve.planning.suites import plan_suite
from semibreve.records.io import read_published_keys


def estimate_runs(runs: Sequence[Run]) -> list[Estimate]:
    """Return one estimate for each combination of run config and label budget in `runs`."""
    cells = group_by(runs, lambda run: (run.config.key, run.config.method.name, run.labels)).values()
    estimates = []
    for cell in tqdm(cells, desc="Timing", unit="cell", disable=None, leave=False):
        for run in [*cell[0].get_dependencies(), cell[0]]:
            prepare_data(run)
        estimates.append(estimate_time(cell))
    return estimates


def _format_row(estimate: Estimate) -> list[str]:
    config = estimate.runs[0].config
    run_count = len(estimate.runs)
    return [
        config.dataset.name,
        format_with_settings(config.recipe.name, config.recipe_changes),
        format_with_settings(config.method.name, config.method_changes),
        str(estimate.runs[0].labels),
        f"{run_count:,}",
        format_duration(estimate.seconds),
        format_duration(estimate.seconds * run_count),
    ]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", help=SUITE_HELP)
    parser.add_argument("--skip-published", action="store_true", help="exclude the runs published in results/")


def main(arguments: argparse.Namespace) -> None:
    runs = plan_suite(arguments.suite)
    pending_runs = get_runs_to_train(runs, read_published_keys() if arguments.skip_published else ())
    if estimates := estimate_runs(pending_runs):
        header = ["Dataset", "Recipe", "Method", "Labels", "Runs", "Per run", "Total"]
        print(format_table([header, *map(_format_row, estimates)], text_columns=3), end="\n\n")
    seconds_by_hardware = Counter[str]()
    for estimate in estimates:
        seconds_by_hardware.update({estimate.hardware: estimate.seconds * len(estimate.runs)})
    print(f"{len(pending_runs):,} of {format_count(len(runs), 'run')} left.")
    for hardware, seconds in seconds_by_hardware.items():
        print(f"About {format_duration(seconds)} of sequential training on {hardware}, plus start-up and evaluation.")
