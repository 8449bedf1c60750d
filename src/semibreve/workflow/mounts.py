"""Bind mounts for the directories outside the working directory that containerised jobs access."""

import os
import shlex
from collections.abc import Iterable, Iterator
from pathlib import Path

from semibreve.core.paths import BUNDLED, CACHE, DATA, PACKAGE, RUNS, get_corpus_directories
from semibreve.data.path_hash import list_input_files
from semibreve.pipeline import has_features
from semibreve.workflow.plans import Plan

MAX_MOUNTS = 40


def _iterate_symlink_directories(path: str) -> Iterator[str]:
    """Yield the parent directory of `path`, and of each target in its chain of symlinks."""
    yield os.path.dirname(path)
    if os.path.islink(path) and os.path.exists(path):
        yield from _iterate_symlink_directories(os.path.join(os.path.dirname(path), os.readlink(path)))


def _iterate_audio_directories(plan: Plan) -> Iterator[str]:
    for run, *_ in plan.runs_by_features_job.values():
        dataset = run.config.dataset
        if not has_features(run.config):
            yield from map(str, get_corpus_directories())
            if dataset.source == "user":
                yield dataset.origin if os.path.isdir(dataset.origin) else os.path.dirname(dataset.origin)
            for clip in dataset.clip_index.clips if dataset.clip_index else []:
                for path in filter(None, [clip.path, clip.speech and clip.speech.clean]):
                    yield from _iterate_symlink_directories(str(path))


def _iterate_input_directories(plan: Plan) -> Iterator[str]:
    """Yield the directories that hold the plugins' declared input files, and the targets of their symlinks."""
    for path in {path for run in plan.runs for path in run.config.input_files}:
        for file in list_input_files(Path(path)).values():
            yield from _iterate_symlink_directories(str(file))


def _remove_nested_directories(directories: Iterable[Path]) -> set[Path]:
    """Return the `directories` that are not inside another of them."""
    unique_directories = set(directories)
    return {directory for directory in unique_directories if unique_directories.isdisjoint(directory.parents)}


def _iterate_path_aliases(directory: str) -> Iterator[Path]:
    """Yield `directory` as absolute and resolved paths, and the target of each symlink among it and its parents.

    A path resolves in the container only if every such target is mounted.
    """
    path = Path(os.path.abspath(directory))
    yield from (path, Path(directory).resolve())
    yield from (
        Path(os.path.abspath(ancestor.parent / ancestor.readlink()))
        for ancestor in (path, *path.parents)
        if ancestor.is_symlink()
    )


def format_mount_arguments(plan: Plan) -> str:
    """Return Apptainer's shell-quoted `--mount` arguments. Beyond `MAX_MOUNTS`, parents replace the deepest paths."""
    output_directories = [DATA, RUNS, CACHE, CACHE / "features", *{run.config.directory for run in plan.runs}]
    required_directories = {
        *map(str, [PACKAGE, BUNDLED / "datasets", "datasets", *output_directories]),
        *_iterate_audio_directories(plan),
        *_iterate_input_directories(plan),
    }
    aliases = (path for directory in required_directories for path in _iterate_path_aliases(directory))
    directories = _remove_nested_directories(
        path for path in aliases if path.is_dir() and not path.is_relative_to(Path.cwd())
    )
    while len(directories) > MAX_MOUNTS and (depth := max(len(directory.parts) for directory in directories)) > 2:
        directories = _remove_nested_directories(
            directory.parent if len(directory.parts) == depth else directory for directory in directories
        )
    # `--mount` parses its fields as CSV, so a quoted path may contain commas and colons.
    names = sorted(str(directory).replace('"', '""') for directory in directories)
    return shlex.join(f'--mount=type=bind,"source={name}","destination={name}"' for name in names)
