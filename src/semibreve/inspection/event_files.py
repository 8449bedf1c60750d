"""TensorBoard event files, from the curves in finished runs' records and in unfinished runs' checkpoints."""

import importlib.util
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
import torch

from semibreve.core.config import format_with_settings
from semibreve.core.errors import SemibreveError
from semibreve.core.fs import hash_json, slugify
from semibreve.core.paths import CHECKPOINT, FAILURE, RESULT
from semibreve.records.io import read_run_record
from semibreve.records.schema import CurvePoint, Record

# It marks the event files that a later export may replace.
FILE_SUFFIX = ".semibreve-"

#: A tag, a value and a step.
type Scalar = tuple[str, float, int]


def _find_record_files(directories: Sequence[Path]) -> list[Path]:
    """Return the result, or else the failure record, of each run in or below `directories`."""
    paths: dict[Path, Path] = {}
    for directory in directories:
        if not directory.is_dir():
            raise SemibreveError(f"There is no directory {directory}. Pass a run's directory, or one that has runs.")
        for name in (FAILURE, RESULT):
            paths |= {path.parent.resolve(): path for path in directory.rglob(name)}
    return sorted(paths.values())


def _read_checkpoint_curve(path: Path) -> list[CurvePoint]:
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)
        return msgspec.convert(state["curve"], list[CurvePoint])
    except FileNotFoundError:
        return []
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, ValueError, LookupError, TypeError):
        raise SemibreveError(f"{path} cannot be read as a checkpoint.") from None


def _iterate_scalars(record: Record, curve: Sequence[CurvePoint]) -> Iterator[Scalar]:
    for point in curve:
        for group, values in {"loss": point.losses, "diagnostics": point.diagnostics, "logged": point.logged}.items():
            yield from ((f"{group}/{name}", value, point.step) for name, value in values.items())
    # A record's diagnostics repeat those of its last curve point.
    curve_names = curve[-1].diagnostics if curve else {}
    final_diagnostics = {name: value for name, value in record.diagnostics.items() if name not in curve_names}
    for group, values in {"final": final_diagnostics, "test": record.metrics}.items():
        yield from ((f"{group}/{name}", value, record.steps) for name, value in values.items())


def _write_event_file(scalars: Sequence[Scalar], directory: Path) -> None:
    """Replace the earlier export in `directory`, unless it has the same `scalars`."""
    from torch.utils.tensorboard import SummaryWriter

    suffix = FILE_SUFFIX + hash_json(scalars)
    earlier_paths = list(directory.glob(f"events.out.tfevents.*{FILE_SUFFIX}*"))
    if any(path.name.endswith(suffix) for path in earlier_paths):
        return
    directory.mkdir(parents=True, exist_ok=True)
    # The file gets its hash only when it is complete.
    with SummaryWriter(str(directory.absolute()), filename_suffix=FILE_SUFFIX) as writer:
        for scalar in scalars:
            writer.add_scalar(*scalar)
    for path in earlier_paths:
        path.unlink()
    for path in directory.glob(f"events.out.tfevents.*{FILE_SUFFIX}"):
        path.rename(path.with_suffix(suffix))


def export_event_files(directories: Sequence[Path], output_directory: Path) -> tuple[int, list[str]]:
    """Write one event file for each run in or below `directories`, into a subdirectory of `output_directory`.

    Returns:
        The number of runs that have an event file, and an error message for each run that could not be read.
    """
    if not importlib.util.find_spec("tensorboard"):
        raise SemibreveError("Event files need the `tensorboard` extra: pip install tensorboard")
    run_count = 0
    problems = []
    for path in _find_record_files(directories):
        try:
            record = read_run_record(path)
            curve = record.curve if path.name == RESULT else _read_checkpoint_curve(path.with_name(CHECKPOINT))
        except SemibreveError as error:
            problems.append(str(error))
            continue
        if scalars := list(_iterate_scalars(record, curve)):
            method_name = format_with_settings(record.method, record.recipe_changes | record.method_changes)
            names = map(slugify, (record.dataset, record.recipe, method_name))
            _write_event_file(scalars, output_directory.joinpath(*names, path.parent.resolve().name))
            run_count += 1
    return run_count, problems
