"""Run identity: a hash of every input that can change a run's results, and the directories derived from it."""

from __future__ import annotations

import json
import math
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from semibreve.core.config import Settings, format_with_settings
from semibreve.core.fs import hash_json, is_valid_zip, slugify
from semibreve.core.paths import MODEL, NO_FOLD, RESULT, SPLITS, Workspace
from semibreve.core.plugins import Sources
from semibreve.core.version import get_package_versions
from semibreve.data.dataset import Dataset
from semibreve.data.splits.budgets import ALL_LABELS, Budget
from semibreve.planning.input_files import InputFiles
from semibreve.planning.method_spec import MethodSpec
from semibreve.planning.recipes import Recipe
from semibreve.tracks.base import RunContext, TrackSpec
from semibreve.tracks.registry import TRACKS

# Execution settings, which are recorded but not hashed.
UNHASHED_SETTINGS = {"device", "threads", "checkpoint_seconds"}
# Settings that are omitted from a key at these values, which runs had before the setting existed.
UNHASHED_DEFAULTS: Settings = {
    "optimizer": "adamw",
    "crop_frames": 64,
    "crop_position": "uniform",
    "fine_tune": False,
    "mask_fill": "dataset_mean",
    "peak_normalise": False,
    "weak_fraction": 0,
}
# Many clusters reject longer jobs.
MAX_MINUTES = 12 * 60
REQUIRED_RESULT_FIELDS = {"key", "status", "metrics"}
# Increment when the features, folds or splits of user datasets change. Corpora keep their keys.
USER_DATA_VERSION = 2
# Increment when the clips that `validation` holds out change.
VALIDATION_SPLIT_VERSION = 1


def get_hashed_settings(settings: Settings) -> Settings:
    """Return the settings in a key. Those at their `UNHASHED_DEFAULTS` value, or else None, are omitted."""
    return {
        name: value
        for name, value in settings.items()
        if name not in UNHASHED_SETTINGS and value != UNHASHED_DEFAULTS.get(name)
    }


def get_data_versions(dataset: Dataset, settings: Settings) -> list[str]:
    """The versions of the data preparation that apply to `dataset` under `settings`, for run and cache keys."""
    versions = []
    if dataset.source == "user":
        # These labels are hashed, so changing their text changes keys.
        versions.append(f"own data {USER_DATA_VERSION}")
    if settings.get("validation"):
        versions.append(f"validation split {VALIDATION_SPLIT_VERSION}")
    return versions


@dataclass(frozen=True)
class RunDependency:
    """A configuration that another depends on. If `seed` is None, it inherits the dependent run's seed."""

    config: RunConfig
    seed: int | None

    @property
    def key(self) -> tuple[str, str, int | None]:
        return self.config.key, self.config.method.name, self.seed


@dataclass(frozen=True)
class RunConfig:
    """A method with its settings, on one dataset under one recipe: a leaderboard row."""

    dataset: Dataset
    recipe: Recipe
    method: MethodSpec
    settings: Settings
    method_settings: Settings
    #: The user's overrides that differ from the defaults.
    recipe_changes: Settings
    method_changes: Settings
    #: The sources of the network and augmentation plugins, by kind.
    plugins: dict[str, Sources]
    #: Equal for configurations with the same dataset and recipe settings, which share a leaderboard table.
    comparison_key: str
    #: The `comparison_key` that it would have with its tunable settings at their defaults. It identifies its table.
    table_key: str
    #: The settings of `plugins` that differ from the defaults in their code, by kind.
    plugin_settings: dict[str, Settings] = field(default_factory=dict)
    #: The files that `plugins` declare, and those that the method declares.
    plugin_files: InputFiles = field(default_factory=dict)
    method_files: InputFiles = field(default_factory=dict)
    teachers: dict[str, RunDependency] = field(default_factory=dict)
    evaluation_runs: dict[str, RunDependency] = field(default_factory=dict)
    workspace: Workspace = field(default_factory=Workspace)
    #: Read at planning, because a job in a container sees neither git nor the package's metadata.
    package_versions: dict[str, str] = field(default_factory=get_package_versions)

    @property
    def sources(self) -> dict[str, Sources]:
        """The sources of every plugin that it uses, by kind."""
        return {"methods": self.method.sources, "datasets": self.dataset.sources, **self.plugins}

    @property
    def input_files(self) -> InputFiles:
        return self.plugin_files | self.method_files

    @property
    def recorded_settings(self) -> Settings:
        """The recipe's and the method's settings, and those of its other plugins that differ from their defaults."""
        plugin_settings = {name: value for values in self.plugin_settings.values() for name, value in values.items()}
        return plugin_settings | self.settings | self.method_settings

    def with_workspace(self, workspace: Workspace) -> RunConfig:
        """Return a copy that writes to `workspace`, as do its dependencies. Its key is unchanged."""

        def relocate_dependencies(dependencies: dict[str, RunDependency]) -> dict[str, RunDependency]:
            return {
                name: replace(dependency, config=dependency.config.with_workspace(workspace))
                for name, dependency in dependencies.items()
            }

        teachers = relocate_dependencies(self.teachers)
        evaluation_runs = relocate_dependencies(self.evaluation_runs)
        return replace(self, workspace=workspace, teachers=teachers, evaluation_runs=evaluation_runs)

    @cached_property
    def key(self) -> str:
        teacher_keys = (teacher.key for teacher in self.teachers.values())
        return hash_json(
            self.comparison_key,
            get_hashed_settings(self.settings),
            self.method.key,
            self.method_settings,
            *teacher_keys,
            *self.method_files.values(),
        )

    @cached_property
    def minutes(self) -> int:
        """The job's time limit: the recipe's, scaled up in proportion to the steps or the epochs."""
        compared_settings = self.settings, self.recipe.settings
        durations = (
            [settings["steps"] or settings.get("max_steps") for settings in compared_settings],
            [settings["epochs"] for settings in compared_settings],
        )
        scale = max(
            (int(duration) / int(default) for duration, default in durations if duration and default), default=1
        )
        return min(math.ceil(self.recipe.resources.minutes * max(scale, 1)), MAX_MINUTES)

    @property
    def track(self) -> TrackSpec:
        return TRACKS[self.recipe.track]

    @cached_property
    def features_directory(self) -> Path:
        feature_key = self.track.data.get_feature_key(self.settings, self.recipe.protocol)
        key = hash_json(self.dataset.key, *feature_key, *get_data_versions(self.dataset, {}))
        return self.workspace.cache_directory / "features" / key

    @cached_property
    def directory(self) -> Path:
        """The parent of its run directories. It is looked up by dataset key, so renaming a dataset reruns nothing."""
        suffix = self.dataset.key[:10]
        root = self.workspace.runs_directory
        dataset_directory = min(root.glob(f"*-{suffix}"), default=root / f"{slugify(self.dataset.name)}-{suffix}")
        return dataset_directory / self.recipe.name / slugify(self.method.name)


def compute_run_key(config_key: str, method: str, labels: str, fold: int | None, seed: int) -> str:
    return hash_json(config_key, method, labels, fold, seed)


@dataclass(frozen=True)
class Run:
    """One training run: a configuration at a label budget, test fold (None trains on all clips) and seed."""

    config: RunConfig
    labels: Budget
    fold: int | None
    seed: int

    @cached_property
    def key(self) -> str:
        return compute_run_key(self.config.key, self.config.method.name, str(self.labels), self.fold, self.seed)

    @property
    def grid_point_name(self) -> str:
        fold_infix = NO_FOLD if self.fold is None else f"-fold{self.fold}-"
        return f"{self.labels.slug}{fold_infix}seed{self.seed}"

    @cached_property
    def directory(self) -> Path:
        return self.config.directory / f"{self.grid_point_name}-{self.key}"

    @property
    def split_path(self) -> Path:
        split_settings = self.config.track.data.get_split_key(self.config.settings)
        split_key = hash_json(split_settings, *get_data_versions(self.config.dataset, self.config.settings))
        return self.config.features_directory / SPLITS / f"{self.grid_point_name}-{split_key}.npz"

    def _make_dependency_run(self, dependency: RunDependency, labels: Budget) -> Run:
        """A dependency on the same dataset uses this run's fold, which prevents test data leakage."""
        dataset = dependency.config.dataset
        seed = self.seed if dependency.seed is None else dependency.seed
        if dataset.key == self.config.dataset.key:
            return Run(dependency.config, labels, self.fold, seed)
        return Run(dependency.config, ALL_LABELS, dataset.folds[0], seed)

    @cached_property
    def teachers(self) -> dict[str, Run]:
        """The teacher runs, by name. On the student's dataset, a teacher has the student's label budget."""
        return {name: self._make_dependency_run(teacher, self.labels) for name, teacher in self.config.teachers.items()}

    @cached_property
    def evaluation_runs(self) -> dict[str, Run]:
        return {
            name: self._make_dependency_run(dependency, ALL_LABELS)
            for name, dependency in self.config.evaluation_runs.items()
        }

    def get_dependencies(self, *, with_evaluation_runs: bool = True) -> list[Run]:
        """Return the transitive dependencies in topological order, optionally without the evaluation runs."""
        direct_dependencies = list(self.teachers.values())
        if with_evaluation_runs:
            direct_dependencies += self.evaluation_runs.values()
        runs: list[Run] = []
        for dependency in direct_dependencies:
            runs += [*dependency.get_dependencies(with_evaluation_runs=with_evaluation_runs), dependency]
        return list({run.key: run for run in runs}.values())

    @property
    def is_finished(self) -> bool:
        """Whether `result.json` exists and holds a complete record."""
        try:
            record = json.loads((self.directory / RESULT).read_bytes())
        except (FileNotFoundError, ValueError):
            return False
        return isinstance(record, dict) and record.keys() >= REQUIRED_RESULT_FIELDS

    def is_complete(self, *, requires_model: bool = False) -> bool:
        """Whether the run is finished and its model passes its checksums. Unless `requires_model`, it may have none."""
        if not self.is_finished:
            return False
        try:
            return is_valid_zip((self.directory / MODEL).read_bytes())
        except FileNotFoundError:
            return not requires_model

    def format_grid_point(self) -> str:
        """Return the dataset, label budget, fold and seed, such as `esc10, 10%, fold 1, seed 0`."""
        fold = "no test fold" if self.fold is None else f"fold {self.fold}"
        return f"{self.config.dataset.name}, {self.labels}, {fold}, seed {self.seed}"

    def __str__(self) -> str:
        config = self.config
        name = format_with_settings(config.method.name, config.method_changes)
        return f"{name} on {self.format_grid_point()}"

    def make_context(self) -> RunContext:
        return RunContext(
            settings=self.config.settings,
            dataset=self.config.dataset,
            features_directory=self.config.features_directory,
            split_path=self.split_path,
            output_directory=self.directory,
            plugins=self.config.plugins,
            plugin_settings=self.config.plugin_settings,
            teachers={name: run.make_context() for name, run in self.teachers.items()},
            evaluation_runs={name: run.make_context() for name, run in self.evaluation_runs.items()},
        )


def get_runs_to_train(runs: Iterable[Run], skipped_keys: Container[str] = ()) -> list[Run]:
    """Return the unfinished `runs`, preceded by their incomplete dependencies.

    A run whose key is in `skipped_keys` is included only if another run needs its model.
    """
    pending_runs = [run for run in runs if run.key not in skipped_keys and not run.is_finished]
    dependencies = {dependency.key: dependency for run in pending_runs for dependency in run.get_dependencies()}
    missing_dependencies = (run for run in dependencies.values() if not run.is_complete(requires_model=True))
    return list({run.key: run for run in [*missing_dependencies, *pending_runs]}.values())
