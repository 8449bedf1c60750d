"""The `semibreve` entry point. Each command's module holds its arguments and handler, and is imported on use."""

import argparse
import importlib
import sys

from semibreve.core.errors import report_errors
from semibreve.core.version import __version__

COMMANDS = {
    "run": "train a suite in the current directory, and build its leaderboard",
    "estimate": "time a few steps of a suite, and estimate its remaining training time",
    "pack": "write a suite's remaining runs into an archive, for a machine without Snakemake or a network",
    "merge": "copy the runs that such a machine trained into runs/",
    "measure": "time every method's training step side by side, for the leaderboard's costs",
    "candidates": "compare the settings that a suite sweeps, by their scores on the unlabelled pool",
    "train": "train one run, without Snakemake",
    "predict": "detect sounds in recordings, or label, enhance or verify them, with a run's model",
    "evaluate": "score a run's model on a labelled dataset",
    "suggest": "select the unlabelled clips to label next (active learning)",
    "views": "draw the weak and strong views of a training batch",
    "export": "write a tagging run's splits, logits, embeddings and pseudo-labels by clip, or its model as ONNX",
    "tensorboard": "write the runs' curves as TensorBoard event files",
    "list": "show the methods, networks and augmentations with their settings, and the datasets, recipes and suites",
    "new-method": "create a method in methods/ from a template",
    "check": "validate a method with short test runs",
    "inspect": "show a dataset's classes, durations, folds and problems",
    "collect": "build a manifest from recordings and their Audacity or Raven labels",
    "board": "build the leaderboard from the records, without training",
    "publish": "merge the records in runs/ into results/",
    "doctor": "check versions, devices, containers, data and free space",
}


def main() -> None:
    argv = sys.argv[1:]
    parser = argparse.ArgumentParser(prog="semibreve", description="Compare ways to learn from audio with few labels.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    with report_errors():
        for command, summary in COMMANDS.items():
            subparser = subparsers.add_parser(command, help=summary)
            if argv[:1] == [command]:
                module = importlib.import_module(f"semibreve.cli.{command.replace('-', '_')}")
                module.add_arguments(subparser)
                subparser.set_defaults(handler=module.main)
        # `run` forwards its arguments to Snakemake unparsed.
        is_forwarded = argv[:1] == ["run"] and not {"-h", "--help"} & set(argv)
        arguments = parser.parse_args(argv[:1] if is_forwarded else argv)
        arguments.raw_arguments = argv[1:]
        arguments.handler(arguments)
