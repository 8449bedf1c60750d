"""`semibreve pack`."""

import argparse
import shlex
import zipfile
from pathlib import Path

from semibreve import pipeline
from semibreve.cli.arguments import SUITE_HELP
from semibreve.core.errors import SemibreveError
from semibreve.core.formatting import format_count
from semibreve.core.grouping import group_by
from semibreve.offline.job import PLAN_PATH
from semibreve.offline.packing import include_dependencies, write_job_archive
from semibreve.planning.run_config import get_runs_to_train
from semibreve.planning.suites import plan_suite
from semibreve.records.io import read_published_keys


def _is_job_archive(path: Path) -> bool:
    return zipfile.is_zipfile(path) and zipfile.Path(path, str(PLAN_PATH)).exists()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", help=SUITE_HELP)
    parser.add_argument("--output", type=Path, default=Path("job.zip"), help="the archive to write (default: job.zip)")
    parser.add_argument("--skip-published", action="store_true", help="exclude the published runs")


def main(arguments: argparse.Namespace) -> None:
    output_path = arguments.output
    if output_path.exists() and not _is_job_archive(output_path):
        raise SemibreveError(f"{output_path} exists, and is not a job archive. Choose another --output.")
    runs = get_runs_to_train(plan_suite(arguments.suite), read_published_keys() if arguments.skip_published else ())
    if not runs:
        raise SemibreveError(f"{arguments.suite} has no runs left to train.")
    for group in group_by(include_dependencies(runs), lambda run: run.config.features_directory).values():
        pipeline.prepare_features(group[0].config)
        pipeline.prepare_splits(group)
    write_job_archive(runs, output_path)
    print(f"Packed {format_count(len(runs), 'run')} into {output_path} ({output_path.stat().st_size / 1e6:,.1f} MB).")
    print(f"Copy it to the other machine, and run: python {shlex.quote(output_path.name)} --minutes 60")
