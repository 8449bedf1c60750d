"""`semibreve collect`."""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

from semibreve.core.formatting import format_count
from semibreve.data.manifests.label_files import collect_annotations
from semibreve.data.manifests.writers import make_manifest_cells, make_manifest_rows, raise_if_exists, write_csv

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, help="a directory of recordings and annotation files")
    parser.add_argument(
        "--label-column",
        action="append",
        default=[],
        metavar="NAME",
        help="the name of the label column; if repeated, the first one that a table has",
    )
    parser.add_argument(
        "--include-predictions", action="store_true", help="also collect labels from `predict` and BirdNET"
    )
    parser.add_argument(
        "--partial", action="store_true", help="not every sound is marked, so unmarked audio is not a negative example"
    )
    parser.add_argument("--output", "-o", type=Path, help="a new .csv file (default: standard output)")


def main(arguments: argparse.Namespace) -> None:
    root = arguments.directory
    output = arguments.output
    raise_if_exists(output)
    collection = collect_annotations(
        root, arguments.label_column, include_predictions=arguments.include_predictions, is_partial=arguments.partial
    )
    clips = collection.clips
    groups = [clip.path.relative_to(root).parts[0] if clip.path.parent != root else "." for clip in clips]
    # With all labels in one group, no folds could be made.
    if len({group for clip, group in zip(clips, groups, strict=True) if clip.class_names}) > 1:
        clips = [replace(clip, group=group) for clip, group in zip(clips, groups, strict=True)]
        log.info(
            "Each of the %d subdirectories is a `group`, whose clips stay in one fold. "
            "Delete that column if they are not sites or speakers.",
            len(set(groups)),
        )
    write_csv(output, [make_manifest_rows([make_manifest_cells(clip, output and output.parent) for clip in clips])])
    for note in collection.notes:
        log.warning("%s", note)
    label_count = sum(len(clip.class_names) for clip in clips)
    recording_count = len({clip.path for clip in clips})
    log.info("Found %s in %s.", format_count(label_count, "label"), format_count(recording_count, "recording"))
    if collection.annotated_count:
        log.info(
            "Fully annotated: %s with an annotation file. Their unmarked audio is a negative example of every class "
            "(the `none` rows). If some sounds are not marked, pass --partial.",
            format_count(collection.annotated_count, "recording"),
        )
