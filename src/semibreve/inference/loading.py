"""Loading a run's model with its track's predictor."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from semibreve.core.errors import SemibreveError
from semibreve.core.paths import MODEL
from semibreve.export.model_file import open_model
from semibreve.tracks.base import PredictorSpec
from semibreve.tracks.registry import TRACKS
from semibreve.tracks.tagging.predictor import Tagger

#: A run's directory, a file in it, its record, or a `model.npz`.
type RunReference = str | os.PathLike[str] | Mapping[str, Any]


def _find_model_path(run: RunReference) -> Path:
    path = Path(run["path"] if isinstance(run, Mapping) else run)
    if path.suffix == ".npz":
        return path
    return path.with_name(MODEL) if path.is_file() else path / MODEL


def load_model(run: RunReference) -> tuple[Any, PredictorSpec]:
    """Return the model of `run`, and its track's predictor."""
    if not (path := _find_model_path(run)).is_file():
        raise SemibreveError(
            f"There is no model at {path}. Pass a finished run's directory: `semibreve train` prints it, "
            "and the leaderboard shows it on the cell's page. Word detection saves no model."
        )
    with open_model(path) as (track, metadata, tensors):
        if track not in TRACKS or not (predictor := TRACKS[track].predictor):
            raise SemibreveError(f"its track {track!r} is unknown. Upgrade Semibreve")
        return predictor.load(path, metadata, tensors), predictor


def load_tagging_model(run: RunReference, command: str) -> Tagger:
    """Return the model of `run`, or raise if it is not a tagger. `command` names the caller in that error."""
    model, _ = load_model(run)
    if not isinstance(model, Tagger):
        raise SemibreveError(
            f"`{command}` requires a tagging run, but {_find_model_path(run)} holds a {type(model).__name__.lower()}."
        )
    return model
