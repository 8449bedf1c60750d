"""Resolves raw names and settings into a `RunConfig` and a `Run`."""

import logging
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache

from semibreve.core.config import Settings, build_dataclass
from semibreve.core.errors import SemibreveError, error_context
from semibreve.core.fs import hash_json
from semibreve.core.source_hash import hash_sources
from semibreve.data.dataset import Dataset, DatasetReader, open_dataset
from semibreve.data.splits.budgets import ALL_LABELS, Budget
from semibreve.planning.dependencies import is_dependency_required, substitute_settings
from semibreve.planning.input_files import InputFiles, hash_input_files
from semibreve.planning.limits import check_size_limits
from semibreve.planning.method_spec import MethodSpec, list_multi_label_methods, read_method
from semibreve.planning.plugin_spec import PluginSpec, assign_plugin_settings, get_plugin_annotations, select_plugins
from semibreve.planning.recipes import DEFAULT_RECIPE, DURATION_SETTINGS, Recipe, parse_settings, read_recipe
from semibreve.planning.run_config import (
    UNHASHED_DEFAULTS,
    UNHASHED_SETTINGS,
    Run,
    RunConfig,
    RunDependency,
    get_data_versions,
    get_hashed_settings,
)
from semibreve.planning.tuning import get_table_changes
from semibreve.tracks.base import Declarations
from semibreve.tracks.registry import TRACKS

MAX_DEPENDENCY_DEPTH = 8
CAPABILITY_DESCRIPTIONS = {
    "classes": "clips with classes",
    "noise": "noisy speech",
    "clean": "the clean signal of its noisy speech",
    "text": "speech with its text",
}

log = logging.getLogger(__name__)

#: Opens a dataset by name. Opening one hashes it, so a plan opens each once.
type DatasetOpener = Callable[[str, DatasetReader], Dataset]


def get_shared_settings(dataset: Dataset, recipe: Recipe) -> Settings:
    """Return the settings of `recipe`, with the dataset's defaults for None values and its per-recipe overrides."""
    dataset_defaults = {name: value for name, value in dataset.settings.items() if recipe.settings[name] is None}
    return recipe.settings | parse_settings(dataset_defaults | dataset.recipes.get(recipe.name, {}), recipe.annotations)


def _select_plugins(recipe: Recipe, defaults: Settings, raw_settings: Mapping[str, object]) -> list[PluginSpec]:
    selecting_names = {kind.setting for kind in TRACKS[recipe.track].plugin_kinds}
    selections = {name: value for name, value in raw_settings.items() if name in selecting_names}
    return select_plugins(recipe.track, defaults | parse_settings(selections, recipe.annotations))


def find_plugin_annotations(recipe: Recipe, method: MethodSpec, raw_settings: Mapping[str, object]) -> dict[str, str]:
    """Return the annotations of the settings that the plugins, such as the network, add to a run of `method`."""
    plugins = _select_plugins(recipe, recipe.settings, recipe.methods.get(method.name, {}) | dict(raw_settings))
    return get_plugin_annotations(assign_plugin_settings(plugins, recipe.annotations | method.annotations))


def _resolve_plugin_settings(
    plugin: PluginSpec, recipe: Recipe, overrides: Settings, owners: Mapping[str, PluginSpec]
) -> tuple[Settings, Settings]:
    """Return all the settings of `plugin`, and those of `overrides` that change its values under `recipe`."""
    defaults = plugin.defaults | recipe.plugin_settings.get(plugin.filename, {})
    changes = {}
    for name in filter(overrides.__contains__, defaults):
        if owners.get(name) is not plugin:
            log.warning(
                "%s: %s keeps its default, because the recipe or another plugin has a setting of that name. Rename it.",
                *(plugin.settings[name].location, name),
            )
        elif overrides[name] != defaults[name]:
            changes[name] = overrides[name]
    return defaults | changes, changes


def _resolve_dependencies(
    declarations: Declarations,
    dataset: Dataset,
    recipe: Recipe,
    student_overrides: Settings,
    student_settings: Settings,
    student_owners: Mapping[str, PluginSpec],
    opener: DatasetOpener,
    depth: int,
) -> dict[str, RunDependency]:
    """Resolve the `declarations` whose `when` condition `student_settings` satisfy.

    A dependency in the student's track inherits all of `student_overrides`. One in another track inherits only the
    duration and hardware settings. `student_owners` gives the plugin of each plugin setting, which a dependency
    inherits only with that plugin.
    """
    dependencies = {}
    for name, declaration in declarations.items():
        if not is_dependency_required(declaration, student_settings):
            continue
        method = read_method(str(substitute_settings(declaration, student_settings)["method"]))
        is_cross_track = method.track != recipe.track
        defaults = TRACKS[recipe.track].dependency_defaults if is_cross_track else {}
        declared_settings = substitute_settings({**defaults, **declaration}, student_settings)
        dataset_name, recipe_name, seed, *_ = (
            declared_settings.pop(key, None) for key in ("dataset", "recipe", "seed", "method", "when")
        )
        inherited_names = UNHASHED_SETTINGS | {"steps", "epochs"} if is_cross_track else set(recipe.annotations)
        if not is_cross_track:
            inherited_names |= {
                key
                for key, plugin in student_owners.items()
                if declared_settings.get(plugin.kind.setting, plugin.name) == plugin.name
                and recipe_name in {None, recipe.name}
                and key not in method.annotations
            }
        if DURATION_SETTINGS & declared_settings.keys():
            inherited_names -= DURATION_SETTINGS
        inherited_settings = {
            key: value
            for key, value in student_overrides.items()
            if key in inherited_names and (value is not None or key in student_owners or key in UNHASHED_DEFAULTS)
        }
        config = make_run_config(
            opener(dataset_name, TRACKS[method.track].data.reader) if dataset_name else dataset,
            read_recipe(recipe_name or recipe.name, method.track),
            method,
            inherited_settings | declared_settings,
            opener,
            depth + 1,
        )
        dependencies[name] = RunDependency(config, None if seed is None else parse_seed(str(seed)))
    return dependencies


def _check_views_differ(method: MethodSpec, recipe: Recipe, settings: Settings) -> None:
    if method.requires_augmentation and not TRACKS[recipe.track].has_distinct_views(settings):
        raise SemibreveError(
            f"{method.name} compares augmented views of each unlabelled clip, but they are identical with "
            f"augment=false (recipe {recipe.name}). Set augment=true, or set augmentation to a file in augmentations/."
        )


def _check_label_type(method: MethodSpec, dataset: Dataset) -> None:
    if dataset.is_multi_label and not method.multi_label:
        raise SemibreveError(
            f"{dataset.name} is multi-label, but methods/{method.name}.py does not declare `multi_label = True`. "
            f"These methods do: {', '.join(list_multi_label_methods())}."
        )


def make_run_config(
    dataset: Dataset,
    recipe: Recipe,
    method: MethodSpec,
    raw_settings: Mapping[str, object],
    opener: DatasetOpener = open_dataset,
    depth: int = 0,
) -> RunConfig:
    """Resolve and validate the settings and dependencies of `method` on `dataset` under `recipe`.

    Precedence, lowest first: the recipe, the dataset, the recipe's per-method overrides, the user's `raw_settings`.
    `opener` opens the datasets of dependencies, and `depth` is the recursion depth in the dependency graph.
    """
    track = TRACKS[recipe.track]
    if conflicts := sorted(recipe.annotations.keys() & method.annotations.keys()):
        raise SemibreveError(
            f"methods/{method.name}.py: Rename {', '.join(conflicts)}: the recipe has a setting of the same name."
        )
    if depth > MAX_DEPENDENCY_DEPTH:
        raise SemibreveError(f"methods/{method.name}.py: Dependency cycle: its teachers lead back to itself.")
    for capability in (track.requires, *method.needs):
        if capability not in dataset.capabilities:
            description = CAPABILITY_DESCRIPTIONS[capability]
            raise SemibreveError(f"{method.name} ({recipe.track}) needs {description}, which {dataset.name} lacks.")
    _check_label_type(method, dataset)
    annotations = recipe.annotations | method.annotations
    shared_settings = get_shared_settings(dataset, recipe)
    defaults = shared_settings | method.defaults | parse_settings(recipe.methods.get(method.name, {}), annotations)
    plugins = _select_plugins(recipe, defaults, raw_settings)
    owners = assign_plugin_settings(plugins, annotations)
    overrides = parse_settings(raw_settings, annotations | get_plugin_annotations(owners))
    resolved_settings = defaults | overrides
    check_size_limits(recipe.track, resolved_settings)
    # The constructor validates combinations of settings.
    build_dataclass(track.settings_class, resolved_settings)
    track.check_plugins(resolved_settings, [plugin.kind.directory for plugin in plugins])
    _check_views_differ(method, recipe, resolved_settings)
    resolved_settings = track.pin_settings(resolved_settings)
    per_method_names = {name for section in recipe.methods.values() for name in section}
    recipe_changes = {
        name: value
        for name, value in overrides.items()
        if name in shared_settings.keys() - UNHASHED_SETTINGS
        and name in raw_settings
        and (value != shared_settings[name] or name in per_method_names)
    }
    plugin_settings: dict[str, Settings] = {}
    plugin_files: InputFiles = {}
    for plugin in plugins:
        values, changes = _resolve_plugin_settings(plugin, recipe, overrides, owners)
        recipe_changes |= changes
        plugin_files |= hash_input_files(plugin.kind.directory, plugin.sources, plugin.annotations, values)
        # The defaults are hashed with the code.
        if changed_values := {name: value for name, value in values.items() if value != plugin.defaults[name]}:
            plugin_settings[plugin.kind.directory] = changed_values
    # An override that equals the default must not change a dependency either.
    inherited_settings = recipe_changes | {name: overrides[name] for name in UNHASHED_SETTINGS & overrides.keys()}
    student_arguments = dataset, recipe, inherited_settings, resolved_settings, owners, opener, depth
    evaluation_declarations = track.evaluation_runs if "text" in dataset.capabilities else {}
    with error_context(f"A teacher of {method.name}") if depth == 0 else nullcontext():
        teachers = _resolve_dependencies(method.teachers, *student_arguments)
        evaluation_runs = _resolve_dependencies(evaluation_declarations, *student_arguments)
    sources_by_kind = {plugin.kind.directory: plugin.sources for plugin in plugins}
    revision = track.get_revision(resolved_settings)
    plugin_keys = {kind: hash_sources(sources, kind) for kind, sources in sources_by_kind.items()}
    evaluation_keys = [dependency.key for dependency in evaluation_runs.values()]
    optional_key_inputs: list[object] = [
        plugin_keys,
        revision,
        *evaluation_keys,
        *get_data_versions(dataset, resolved_settings),
    ]
    optional_key_inputs += [plugin_settings, list(plugin_files.values())]

    def compute_comparison_key(changes: Settings) -> str:
        required_inputs = recipe.track, recipe.protocol, dataset.key, recipe.name, get_hashed_settings(shared_settings)
        return hash_json(*required_inputs, changes, *filter(None, optional_key_inputs))

    return RunConfig(
        dataset=dataset,
        recipe=recipe,
        method=method,
        settings={name: resolved_settings[name] for name in shared_settings},
        method_settings={name: resolved_settings[name] for name in method.defaults},
        recipe_changes=recipe_changes,
        method_changes={
            name: resolved_settings[name] for name in method.defaults if resolved_settings[name] != defaults[name]
        },
        plugins=sources_by_kind,
        plugin_settings=plugin_settings,
        plugin_files=plugin_files,
        method_files=hash_input_files("methods", method.sources, method.annotations, resolved_settings),
        comparison_key=compute_comparison_key(recipe_changes),
        table_key=compute_comparison_key(get_table_changes(recipe_changes, resolved_settings)),
        teachers=teachers,
        evaluation_runs=evaluation_runs,
    )


def parse_budget(raw_value: str, track: str) -> Budget:
    """Parse a label budget such as `10%` or `4/class`. A `track` without classes accepts only a percentage."""
    budget = Budget.parse(raw_value)
    if TRACKS[track].requires != "classes" and not budget.is_percentage:
        raise SemibreveError(f"The {track} track has no classes, so labels must be a percentage, not {raw_value!r}.")
    return budget


def get_default_budget(dataset: Dataset, track: str) -> Budget:
    """Return 100% for a user's dataset, and the default label budget of `track` for a benchmark corpus."""
    return ALL_LABELS if dataset.source == "user" else Budget.parse(TRACKS[track].default_labels)


def parse_fold(raw_value: str, dataset: Dataset) -> int:
    if not (raw_value.isdecimal() and len(raw_value) < 10 and int(raw_value) in dataset.folds):
        choices = ", ".join(map(str, dataset.folds))
        raise SemibreveError(f"{dataset.name} has no fold {raw_value!r}. Choose from: {choices}.")
    return int(raw_value)


def parse_seed(raw_value: str) -> int:
    if not (raw_value.isdecimal() and len(raw_value) <= 18):
        raise SemibreveError(f"seed must be an integer of at least 0, with up to 18 digits, not {raw_value!r}.")
    return int(raw_value)


def plan_run(
    dataset: str,
    method: str,
    *,
    labels: str | None = None,
    fold: str | None = None,
    seed: str = "0",
    recipe: str | None = None,
    settings: Mapping[str, object] | None = None,
) -> Run:
    """Resolve the raw arguments of `semibreve train` into a run.

    `fold` defaults to the dataset's first; `"none"` trains on all clips. Opening a dataset hashes its files, so the
    other arguments are validated first.
    """
    method_spec = read_method(method)
    track = method_spec.track
    parsed_seed = parse_seed(seed)
    parsed_recipe = read_recipe(recipe or DEFAULT_RECIPE, track)
    budget = None if labels is None else parse_budget(labels, track)
    annotations = parsed_recipe.annotations | method_spec.annotations
    annotations |= find_plugin_annotations(parsed_recipe, method_spec, settings or {})
    check_size_limits(track, parse_settings(settings or {}, annotations))
    opener = cache(open_dataset)
    opened_dataset = opener(dataset, TRACKS[track].data.reader)
    config = make_run_config(opened_dataset, parsed_recipe, method_spec, settings or {}, opener)
    if fold is not None and fold.lower() == "none":
        return Run(config, budget or ALL_LABELS, None, parsed_seed)
    budget = budget or get_default_budget(opened_dataset, track)
    test_fold = opened_dataset.folds[0] if fold is None else parse_fold(fold, opened_dataset)
    return Run(config, budget, test_fold, parsed_seed)
