"""`semibreve views`."""

import argparse
from pathlib import Path

from semibreve.cli.run_arguments import add_run_arguments, plan_run_from_arguments
from semibreve.core.errors import SemibreveError
from semibreve.data.manifests.writers import raise_if_exists

IMAGE_SUFFIXES = (".png", ".pdf", ".svg")
MAX_CLIP_COUNT = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("--step", type=int, default=0, help="the training step, counted from 0 (default: 0)")
    parser.add_argument(
        "--count", "-n", type=int, default=8, help="the maximum number of clips of each kind to draw (default: 8)"
    )
    parser.add_argument(
        "--output", "-o", type=Path, default=Path("views.png"), help="a new .png, .pdf or .svg (default: views.png)"
    )


def main(arguments: argparse.Namespace) -> None:
    if arguments.output.suffix.lower() not in IMAGE_SUFFIXES:
        raise SemibreveError(f"--output must end in one of {', '.join(IMAGE_SUFFIXES)}, not {arguments.output}.")
    if not 1 <= arguments.count <= MAX_CLIP_COUNT:
        raise SemibreveError(f"--count must be from 1 to {MAX_CLIP_COUNT}, not {arguments.count}.")
    raise_if_exists(arguments.output)
    run = plan_run_from_arguments(arguments)
    # Imported after validation: torch and matplotlib take seconds to load.
    from semibreve.inspection.views import compute_views, draw_views

    draw_views(compute_views(run, arguments.step), arguments.output, arguments.count)
    print(f"Saved in {arguments.output}")
