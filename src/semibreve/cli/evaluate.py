"""`semibreve evaluate`."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from typing import Any

from semibreve.cli.arguments import DATASET_HELP, RUN_HELP
from semibreve.core.formatting import format_count, format_table
from semibreve.inspection.model_evaluation import evaluate_model
from semibreve.tracks.metrics import ACCURACY
from semibreve.tracks.tagging.spec import TAGGING
from semibreve.training.hardware import disable_malloc_trim


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help=f"{RUN_HELP}, or a copy of its model.npz")
    parser.add_argument("dataset", help=DATASET_HELP)
    parser.add_argument(
        "--fold",
        type=int,
        help="score only this fold's test set (default: the run's on its own dataset, or else every labelled clip)",
    )
    parser.add_argument("--threshold", type=float, help="use this detection threshold instead of the model's own")
    parser.add_argument(
        "--include-training", action="store_true", help="also score the clips whose audio the model trained on"
    )
    parser.add_argument("--json", action="store_true", help="print only a JSON object on stdout")


def _print_result(result: dict[str, Any]) -> None:
    track = TAGGING.select_variant(is_multi_label=not result["confusion"])
    metrics = (f"{name} {track.get_metric(name).format_with_unit(value)}" for name, value in result["metrics"].items())
    print(f"{result['dataset']}, {format_count(result['clips']['scored'], 'clip')}: {', '.join(metrics)}.\n")
    rows = [
        [name, *(ACCURACY.format_value(scores[key]) for key in ("precision", "recall", "f1")), f"{scores['clips']:,}"]
        for name, scores in result["per_class"].items()
    ]
    print(format_table([["Class", "Precision, %", "Recall, %", "F1, %", "Support"], *rows]))


def main(arguments: argparse.Namespace) -> None:
    disable_malloc_trim()
    # A dataset plugin's output on stdout would corrupt the JSON.
    with redirect_stdout(sys.stderr):
        result = evaluate_model(
            arguments.run,
            arguments.dataset,
            fold=arguments.fold,
            threshold=arguments.threshold,
            include_training=arguments.include_training,
        )
    if arguments.json:
        print(json.dumps(result))
    else:
        _print_result(result)
