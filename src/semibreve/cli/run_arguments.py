"""The arguments that identify one run."""

import argparse

from semibreve.cli.arguments import DATASET_HELP
from semibreve.core.config import parse_assignments
from semibreve.planning.resolution import plan_run
from semibreve.planning.run_config import Run


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", required=True, help=DATASET_HELP)
    parser.add_argument("--method", required=True, help="the name of a file in methods/")
    parser.add_argument(
        "--labels",
        help="the label budget, such as 4/class (default: 100%%; 10%% on a tagging corpus with a test fold)",
    )
    parser.add_argument("--fold", help="the test fold (default: the first), or none to train on all clips")
    parser.add_argument("--seed", default="0", help="the random seed (default: 0)")
    parser.add_argument("--recipe", help="quick (default), paper, pretrained, fine_tuned, or a file in recipes/")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="a recipe or method setting")


def plan_run_from_arguments(arguments: argparse.Namespace) -> Run:
    return plan_run(
        arguments.dataset,
        arguments.method,
        labels=arguments.labels,
        fold=arguments.fold,
        seed=arguments.seed,
        recipe=arguments.recipe,
        settings=parse_assignments(arguments.set),
    )
