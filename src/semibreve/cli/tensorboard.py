"""`semibreve tensorboard`."""

import argparse
import shlex
from pathlib import Path

from semibreve.core.errors import SemibreveError, raise_if_errors
from semibreve.core.formatting import format_count
from semibreve.core.paths import RUNS
from semibreve.inspection.event_files import export_event_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="*",
        type=Path,
        default=[RUNS],
        metavar="run",
        help="a run's directory, or a directory that has runs below it (default: runs/)",
    )
    parser.add_argument(
        "--output", "-o", type=Path, default=Path("events"), help="TensorBoard's log directory (default: events/)"
    )


def main(arguments: argparse.Namespace) -> None:
    run_count, problems = export_event_files(arguments.runs, arguments.output)
    if run_count:
        command = shlex.join(["tensorboard", f"--logdir={arguments.output}"])
        print(f"{arguments.output} has the curves of {format_count(run_count, 'run')}. To see them: {command}")
    raise_if_errors(problems, "These runs could not be exported:")
    if not run_count:
        raise SemibreveError(f"No run in {', '.join(map(str, arguments.runs))} has finished or saved a checkpoint.")
