"""`semibreve publish`."""

import argparse
from collections import Counter
from textwrap import indent

from semibreve.core.formatting import format_count, format_table
from semibreve.records.io import read_published_records
from semibreve.records.locations import require_results
from semibreve.records.pending import MissingRuns
from semibreve.records.publishing import check_published, filter_released, publish_backlog, publish_records
from semibreve.records.redaction import redact_record
from semibreve.records.schema import Record


def _publish_pending_runs(suite: str, datasets: list[str], *, dry_run: bool) -> None:
    # Imported lazily: these have dependencies that the leaderboard does not.
    from semibreve.cli.estimate import estimate_runs
    from semibreve.planning.suites import plan_suite

    published = read_published_records().by_key
    missing_runs = [run for run in plan_suite(suite) if run.key not in published]
    released_keys = {record.key for record in filter_released(map(Record.from_run, missing_runs), datasets)}
    released_runs = [run for run in missing_runs if run.key in released_keys]
    if dry_run:
        print(f"Would list {format_count(len(released_runs), 'run')} as not run")
    else:
        gaps = [
            MissingRuns(
                redact_record(Record.from_run(estimate.runs[0])),
                [(run.fold or 0, run.seed) for run in estimate.runs],
                round(estimate.seconds, 1),
                estimate.hardware,
            )
            for estimate in estimate_runs(released_runs)
        ]
        path = publish_backlog(suite, gaps)
        if released_runs:
            print(f"Listed {format_count(len(released_runs), 'run')} as not run in {path}")
    if held_back_count := len(missing_runs) - len(released_runs):
        print(
            f"Held back {format_count(held_back_count, 'missing run')}. Pass their dataset as --dataset to list them."
        )
    if not missing_runs:
        print(f"Every run of {suite} is published.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dataset",
        action="append",
        default=[],
        help="publish this dataset; repeatable (default: the corpora whose plugins declare is_public)",
    )
    parser.add_argument("--suite", help="publish this suite's runs only")
    parser.add_argument("--dry-run", action="store_true", help="print what would be published, and write nothing")
    parser.add_argument(
        "--pending", metavar="SUITE", help="also list this suite's missing runs, with their estimated cost"
    )
    parser.add_argument("--check", action="store_true", help="only validate the records in results/")


def main(arguments: argparse.Namespace) -> None:
    if arguments.check:
        require_results()
        print(f"{format_count(check_published(), 'published record')}, all valid.")
        return
    planned = None
    if arguments.suite is not None:
        # Imported lazily: this has dependencies that the leaderboard does not.
        from semibreve.planning.suites import plan_suite

        planned = plan_suite(arguments.suite)
    result = publish_records(arguments.dataset, planned, dry_run=arguments.dry_run)
    for path, records in sorted(result.added.items()):
        print(f"{'Would add' if arguments.dry_run else 'Added'} {format_count(len(records), 'record')} to {path}")
        if arguments.dry_run:
            run_counts = Counter((record.table_name, record.row_name) for record in records)
            rows = [[*names, format_count(count, "run")] for names, count in sorted(run_counts.items())]
            print(indent(format_table(rows), "  "))
    for dataset, record_count in sorted(result.held_back.items()):
        print(f"Held back {format_count(record_count, 'record')} of {dataset!r}. Pass it as --dataset to publish them.")
    if not result.added:
        print("There is no new record to publish." if arguments.dry_run else "No new record was published.")
    if arguments.pending:
        _publish_pending_runs(arguments.pending, arguments.dataset, dry_run=arguments.dry_run)
