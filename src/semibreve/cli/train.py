"""`semibreve train`."""

import argparse
import json
import logging
import sys
from collections.abc import Collection
from contextlib import redirect_stdout, suppress

from semibreve import pipeline
from semibreve.cli.run_arguments import add_run_arguments, plan_run_from_arguments
from semibreve.core.formatting import format_count
from semibreve.core.paths import LATEST, RUNS
from semibreve.data.splits.budgets import ALL_LABELS
from semibreve.planning.run_config import Run

log = logging.getLogger(__name__)


def _update_latest_symlink(run: Run) -> None:
    # Some file systems do not support symlinks, and another process may create this one concurrently.
    with suppress(OSError):
        LATEST.unlink(missing_ok=True)
        LATEST.symlink_to(run.directory.relative_to(RUNS))


def _describe_thresholds(thresholds: Collection[float], held_out_count: int) -> str:
    values = " to ".join(f"{value:g}" for value in sorted({min(thresholds), max(thresholds)}))
    if not held_out_count:
        return f"Thresholds: {values}, the default. Too few groups or recordings are labelled to hold any out."
    return f"Thresholds: {values}, chosen on {format_count(held_out_count, 'held-out training clip')}."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print only the JSON record on stdout")


def main(arguments: argparse.Namespace) -> None:
    # A plugin's output on stdout would corrupt the JSON.
    with redirect_stdout(sys.stderr):
        run = plan_run_from_arguments(arguments)
        if run.is_finished:
            log.info("This run has already finished. Delete its directory to train it again.")
        record = pipeline.prepare_and_train(run)
    _update_latest_symlink(run)
    if arguments.json:
        print(json.dumps(record))
        return
    track = run.config.track.select_variant(is_multi_label=run.config.dataset.is_multi_label)
    metrics_text = ", ".join(
        f"{name} {track.get_metric(name).format_with_unit(value)}" for name, value in record["metrics"].items()
    )
    is_collapsed = record["status"] == "collapsed"
    warning = " The model collapsed: its prediction is the same for every test clip." if is_collapsed else ""
    print(f"{run}: {metrics_text or 'no score'}.{warning}")
    if "held_out" in record["clips"]:
        print(_describe_thresholds(record["thresholds"].values(), record["clips"]["held_out"]))
    print(f"{record['steps']:,} steps took {record['train_seconds']:.1f} s on {record['device']}.")
    if arguments.labels is None and run.labels != ALL_LABELS:
        print(f"The run used {record['clips']['labelled']:,} labelled clips. Pass --labels 100% to use all labels.")
    print(f"Saved in {run.directory}")
