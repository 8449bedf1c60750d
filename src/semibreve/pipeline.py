"""The pipeline stages of a run. The workflow's jobs and `semibreve train` both call these.

Each stage is idempotent, and safe to call from several processes concurrently.
Each imports its dependencies lazily: planning must not import torch, and training needs no audio decoder.
"""

import json
import logging
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from semibreve.core.errors import error_context
from semibreve.core.fs import lock_directory
from semibreve.core.paths import RESULT, SPLITS, Workspace
from semibreve.data.splits.budgets import Budget
from semibreve.execution.options import WorkerOptions
from semibreve.features.integrity import find_damaged_files
from semibreve.planning.method_spec import MethodSpec
from semibreve.planning.recipes import DEFAULT_RECIPE, read_recipe
from semibreve.planning.resolution import make_run_config
from semibreve.planning.run_config import Run, RunConfig
from semibreve.tracks.base import Fixture

log = logging.getLogger(__name__)


def has_features(config: RunConfig) -> bool:
    return not find_damaged_files(config.features_directory)


def prepare_features(config: RunConfig) -> None:
    with lock_directory(config.features_directory):
        if not (corrupt_paths := find_damaged_files(config.features_directory)):
            return
        for path in filter(Path.exists, corrupt_paths):
            log.warning("%s is truncated or damaged. Extracting the features again.", path)
        shutil.rmtree(config.features_directory / SPLITS, ignore_errors=True)
        config.track.data.prepare_features(config.dataset, config.settings, config.features_directory)


def prepare_splits(runs: Sequence[Run]) -> None:
    """Write the missing splits of `runs`, which must share one features directory."""
    from semibreve.data.splits.split import has_split

    config = runs[0].config
    make_split = config.track.data.load_splitter(config.features_directory)
    for run in runs:
        if not has_split(run.split_path):
            with error_context(config.dataset.name):
                make_split(run.labels, run.fold, run.seed, run.config.settings).save(run.split_path)


def prepare_data(run: Run) -> None:
    """Prepare one run's features and split."""
    prepare_features(run.config)
    prepare_splits([run])


def train_run(run: Run, *, show_progress: bool = False, requires_model: bool = False) -> dict[str, Any]:
    """Train `run` unless it is complete, and return its record. With `requires_model`, a missing model is rebuilt."""
    if not run.is_complete(requires_model=requires_model):
        from semibreve.execution.monitors import ConsoleMonitor
        from semibreve.execution.runner import complete_run

        options = WorkerOptions(dependency_keys=frozenset([run.key] if requires_model else []))
        complete_run(run, ConsoleMonitor(run, show_progress=show_progress), options)
    record: dict[str, Any] = json.loads((run.directory / RESULT).read_bytes())
    return record


def prepare_and_train(run: Run, *, requires_model: bool = False) -> dict[str, Any]:
    """Run every stage of `run` and of its incomplete dependencies in this process, and return its record."""
    if not run.is_complete(requires_model=requires_model):
        for dependency in run.get_dependencies():
            if not dependency.is_complete(requires_model=True):
                log.info("Training a dependency first: %s.", dependency)
                prepare_and_train(dependency, requires_model=True)
        prepare_data(run)
    return train_run(run, show_progress=True, requires_model=requires_model)


def prepare_fixture_run(
    method: MethodSpec,
    settings: Mapping[str, object],
    fixture: Fixture,
    *,
    recipe: str = DEFAULT_RECIPE,
    workspace: Workspace | None = None,
) -> Run:
    """Return a run on generated features that is ready to train, with its teachers trained."""
    dataset = fixture.describe_dataset(recipe)
    config = make_run_config(dataset, read_recipe(recipe, method.track), method, settings, lambda *_: dataset)
    run = Run(config.with_workspace(workspace or Workspace()), Budget.parse(fixture.labels), 1, 0)
    if not has_features(run.config):
        fixture.write_features(run.config.settings, run.config.features_directory)
    prepare_splits([*run.get_dependencies(), run])
    for dependency in run.get_dependencies():
        train_run(dependency)
    return run
