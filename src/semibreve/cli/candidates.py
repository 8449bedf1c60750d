"""`semibreve candidates`."""

import argparse

from semibreve.cli.arguments import SUITE_HELP
from semibreve.core.errors import SemibreveError
from semibreve.core.formatting import format_table
from semibreve.planning.suites import plan_suite
from semibreve.records.candidates import choose_candidate, collect_candidates
from semibreve.records.selection import select_records


def _format_percentage(score: float | None) -> str:
    return "-" if score is None else f"{100 * score:.1f}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", help=SUITE_HELP)


def main(arguments: argparse.Namespace) -> None:
    runs = plan_suite(arguments.suite)
    records = {record.key: record for record in select_records(runs, "planned").records}
    if not (sweeps := collect_candidates(runs, records)):
        raise SemibreveError(f"{arguments.suite} has no method with several candidate settings below 100% of labels.")
    datasets = list(dict.fromkeys(name for sweep in sweeps.values() for row in sweep for name in row.scores))
    rows = [["Method", "Settings", *datasets, "Mean", ""]]
    for method, sweep in sweeps.items():
        chosen = choose_candidate(sweep)
        for candidate in sweep:
            scores = [*map(candidate.scores.get, datasets), candidate.mean_score]
            mark = "best" if candidate is chosen else ""
            rows.append([method, candidate.changes or "defaults", *map(_format_percentage, scores), mark])
    tracks = (run.config.track.select_variant(is_multi_label=run.config.dataset.is_multi_label) for run in runs)
    metric_titles = " or ".join(dict.fromkeys(track.primary_metric.inline_title for track in tracks))
    print(f"Pool {metric_titles}, %. A dash marks runs without one, and their method has no best candidate.\n")
    print(format_table(rows, text_columns=2))
