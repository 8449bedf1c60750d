"""`semibreve inspect`."""

import argparse
from collections.abc import Container

from semibreve.cli.arguments import DATASET_HELP
from semibreve.core.errors import SemibreveError
from semibreve.data.dataset import open_dataset
from semibreve.planning.recipes import DEFAULT_RECIPE, read_recipe
from semibreve.planning.resolution import get_shared_settings
from semibreve.tracks.base import TrackSpec
from semibreve.tracks.registry import TRACKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("dataset", help=DATASET_HELP)
    parser.add_argument("--speech", action="store_true", help="parse the manifest as a speech manifest")


def _find_track(capabilities: Container[str]) -> TrackSpec:
    """Return the first track whose requirement is among `capabilities`."""
    for track in TRACKS.values():
        if track.requires in capabilities:
            return track
    raise SemibreveError(f"No track can use a dataset with the capabilities {capabilities}.")


def main(arguments: argparse.Namespace) -> None:
    reader = _find_track(["text" if arguments.speech else "classes"]).data.reader
    dataset = open_dataset(arguments.dataset, reader)
    role = "development" if dataset.development else "evaluation" if dataset.evaluation else None
    metadata = {"Licence": dataset.licence, "Citation": dataset.citation, "Role": role, "Key": dataset.key}
    print(dataset.title, *(f"{name}: {value}" for name, value in metadata.items() if value), sep="\n")
    track = _find_track(dataset.capabilities)
    if not dataset.clip_index:
        print("There is no local copy yet. The first run downloads one into data/.")
    elif track.data.print_report:
        track.data.print_report(dataset, get_shared_settings(dataset, read_recipe(DEFAULT_RECIPE, track.name)))
