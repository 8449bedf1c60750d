"""`semibreve export`."""

import argparse
from pathlib import Path

from semibreve.cli.arguments import RUN_HELP
from semibreve.core.errors import SemibreveError
from semibreve.core.formatting import format_count
from semibreve.data.manifests.writers import raise_if_exists
from semibreve.inference.loading import load_tagging_model
from semibreve.inspection.clip_export import export_clips, write_clip_csv


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", help=RUN_HELP)
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        action="append",
        default=[],
        help="a new .csv or .npz file of the clips, or an .onnx file of the model; repeatable "
        "(default: CSV on standard output)",
    )


def main(arguments: argparse.Namespace) -> None:
    if not arguments.output:
        write_clip_csv(export_clips(arguments.run), None)
        return
    paths = list(dict.fromkeys(arguments.output))
    for path in paths:
        if path.suffix.lower() not in {".csv", ".npz", ".onnx"}:
            raise SemibreveError(f"An output must end in .csv or .npz, or .onnx for the model, not {path}.")
        raise_if_exists(path)
    onnx_paths = [path for path in paths if path.suffix.lower() == ".onnx"]
    if clip_paths := [path for path in paths if path not in onnx_paths]:
        arrays = export_clips(arguments.run, *clip_paths)
        for path in clip_paths:
            print(f"Saved {format_count(len(arrays['path']), 'clip')} in {path}")
    for path in onnx_paths:
        load_tagging_model(arguments.run, "export").export_onnx(path)
        print(f"Saved the model in {path}")
