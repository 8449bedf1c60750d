"""`semibreve predict`."""

import argparse
from dataclasses import fields
from pathlib import Path

from semibreve.cli.arguments import RUN_HELP
from semibreve.core.config import parse_setting
from semibreve.core.errors import SemibreveError, raise_if_errors
from semibreve.core.paths import MODEL
from semibreve.inference.loading import load_model
from semibreve.tracks.prediction import PredictRequest
from semibreve.training.hardware import disable_malloc_trim


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help=f"{RUN_HELP}, or a copy of its model.npz")
    parser.add_argument(
        "files",
        nargs="+",
        metavar="file",
        help="an audio file, or a directory of them; a reading run also takes a manifest",
    )
    parser.add_argument("--output", "-o", type=Path, help="a file, or a directory for label files or enhanced audio")
    parser.add_argument("--format", choices=["csv", "audacity", "raven"], type=str.lower, help="default: csv")
    parser.add_argument("--merge", action="store_true", help="merge adjacent windows that have the same label")
    parser.add_argument(
        "--per",
        choices=["auto", "file", "window", "speaker"],
        help="rows per file or per window (default: auto, which gives detections, or chooses by duration); "
        "a reading run takes file or speaker",
    )
    parser.add_argument(
        "--threshold",
        type=float,
        help="the minimum probability of a row (default: a multi-label model's own, by class)",
    )
    parser.add_argument("--scores", action="store_true", help="write every class's probability instead of labels")
    parser.add_argument("--channel", type=int, help="read only this channel, counted from 1 (default: as trained)")
    parser.add_argument("--prompt", help="for a reading run: the text that was to be read")
    parser.add_argument("--lexicon", type=Path, help="for a reading run: a file of words and their phones")


def main(arguments: argparse.Namespace) -> None:
    if arguments.channel is not None:
        parse_setting("--channel", "Count", arguments.channel)
    disable_malloc_trim()
    model, predictor = load_model(arguments.run)
    options = {field.name: getattr(arguments, field.name) for field in fields(PredictRequest)}
    given_options = {name for name, value in options.items() if value is not None and value is not False}
    for flag in sorted(given_options - {"files", "output", *predictor.options}):
        raise SemibreveError(f"--{flag} does not apply to this run's model, which is a {type(model).__name__.lower()}.")
    for name in (name for name in arguments.files if Path(name, MODEL).exists()):
        raise SemibreveError(f"{arguments.run} and {name} are both runs. Pass one run, followed by the audio files.")
    problems: list[str] = []
    if predictor.predict_files(model, PredictRequest(**options), problems):
        raise_if_errors(problems, f"The other files are done, but these could not be {predictor.participle}:")
    raise_if_errors(problems, f"Nothing could be {predictor.participle}:")
