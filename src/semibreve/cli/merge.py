"""`semibreve merge`."""

import argparse
from pathlib import Path

from semibreve.core.errors import error_context
from semibreve.core.formatting import format_count
from semibreve.offline.merging import merge_runs_archive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("archives", nargs="+", type=Path, metavar="ARCHIVE", help="a job's output: job-runs.zip")


def main(arguments: argparse.Namespace) -> None:
    for path in arguments.archives:
        with error_context(str(path)):
            counts = merge_runs_archive(path)
        print(
            f"{path}: merged {format_count(counts['finished'], 'finished run')}, and the logs and checkpoints of "
            f"{counts['unfinished']:,} unfinished. {counts['kept']:,} had already finished here."
        )
    print("`semibreve run SUITE` trains any runs that are left, and builds the leaderboard.")
