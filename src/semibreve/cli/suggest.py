"""`semibreve suggest`."""

import argparse
import logging
from pathlib import Path

from semibreve.cli.arguments import RUN_HELP
from semibreve.core.errors import SemibreveError
from semibreve.data.manifests.writers import raise_if_exists, write_csv
from semibreve.inference.active_learning import MAX_SUGGESTIONS, suggest_clips
from semibreve.inference.loading import load_tagging_model
from semibreve.inspection.run_data import plan_control_run
from semibreve.pipeline import prepare_data

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help=RUN_HELP)
    parser.add_argument("--count", "-n", type=int, default=20, help="the number of clips to suggest (default: 20)")
    parser.add_argument("--output", "-o", type=Path, help="a new .csv file (default: standard output)")


def main(arguments: argparse.Namespace) -> None:
    raise_if_exists(output := arguments.output)
    model = load_tagging_model(arguments.run, "suggest")
    if not 1 <= arguments.count <= MAX_SUGGESTIONS:
        raise SemibreveError(f"--count must be from 1 to {MAX_SUGGESTIONS:,}, not {arguments.count}.")
    run = plan_control_run(model)
    prepare_data(run)
    rows, suggestion_count = suggest_clips(model, run, arguments.count, output and output.parent)
    write_csv(output, [rows])
    header, first_row = rows[:2]
    if first_row[header.index("label")]:
        log.info(
            "Every clip has a label, and keeps it. The first %d rows are those most worth verifying.", suggestion_count
        )
    else:
        log.info(
            "Fill in the labels of the first %d rows%s. The rest is your dataset: train on this file next.",
            suggestion_count,
            ", with `none` where there is no class, and `;` between classes" if model.stored.is_multi_label else "",
        )
