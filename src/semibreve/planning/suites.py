"""Suites: validation of a parameter grid, and its expansion into runs, including the baseline (control) runs."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import jsonschema

from semibreve.core.documents import get_location, is_null, read_document
from semibreve.core.errors import SemibreveError, error_context, make_unknown_name_error, resolve_name
from semibreve.core.paths import BUNDLED, BUNDLED_SUITES, list_documents
from semibreve.data.dataset import Dataset, open_dataset
from semibreve.data.splits.budgets import ALL_LABELS, Budget
from semibreve.planning.limits import check_size_limits
from semibreve.planning.method_spec import MethodSpec, read_method
from semibreve.planning.recipes import DEFAULT_RECIPE, DURATION_SETTINGS, Recipe, parse_settings, read_recipe
from semibreve.planning.resolution import (
    DatasetOpener,
    find_plugin_annotations,
    get_default_budget,
    make_run_config,
    parse_budget,
    parse_fold,
    parse_seed,
)
from semibreve.planning.run_config import Run, RunConfig
from semibreve.tracks.registry import TRACKS

SUITE_DEFAULTS: dict[str, Any] = {"recipe": DEFAULT_RECIPE, "folds": "all", "seeds": "0", "set": {}}
MAX_RUNS = 200_000


@dataclass(frozen=True)
class Variant:
    """A method with one combination of raw setting values."""

    recipe: Recipe
    method: MethodSpec
    settings: dict[str, str]
    #: The file and line that name the method.
    location: str


@dataclass(frozen=True)
class Grid:
    """The runs of one track on one dataset, before expansion."""

    dataset: Dataset
    variants: list[Variant]
    budgets: list[Budget]
    folds: list[int]
    seeds: list[int]
    #: Including control runs, and excluding dependencies.
    run_count: int


def find_suite(name_or_path: str) -> Path:
    """Return the suite's file. An exact bundled name takes precedence over a path."""
    bundled_paths = list_documents(BUNDLED_SUITES)
    if name_or_path in bundled_paths:
        return bundled_paths[name_or_path]
    if (path := Path(name_or_path).expanduser()).is_file():
        return path
    if path.suffix or len(path.parts) > 1:
        raise SemibreveError(f"The suite file {name_or_path!r} does not exist.")
    return bundled_paths[resolve_name("suite", name_or_path, bundled_paths)]


def _read_suite(path: Path) -> dict[str, Any]:
    """The document at `path`, validated against the suite schema."""
    schema = json.loads((BUNDLED / "workflow" / "suite.schema.json").read_bytes())
    document = read_document(path, schema["properties"])
    keys = {key: key for key in document} if isinstance(document, dict) else {}
    if "set" in keys and is_null(document["set"]):
        document["set"] = {}
    for key in keys:
        if key not in schema["properties"]:
            raise SemibreveError(f"{key.location}: {make_unknown_name_error('key', key, schema['properties'])}")
    for error in jsonschema.Draft202012Validator(schema).iter_errors(document):
        if error.path:
            key = keys[error.path[0]]
            if error.instance == "" and len(error.path) > 1:
                raise SemibreveError(f"{error.instance.location}: {error.path[-1]} in {key} has no value.")
            raise SemibreveError(f"{key.location}: {key} must be {schema['properties'][key]['description']}.")
        raise SemibreveError(f"{path}:1: A suite must be {schema['description']}: {error.message[:200]}.")
    return dict(document)


def _ensure_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _parse_values[Parsed](values: Any, parse: Callable[[str], Parsed]) -> list[Parsed]:
    parsed = []
    for value in _ensure_list(values):
        with error_context(get_location(value, "suite")):
            parsed.append(parse(value))
    return parsed


def _check_settings(raw_settings: dict[str, Any], annotations: dict[str, str], track: str) -> None:
    for name, values in raw_settings.items():
        for value in _ensure_list(values):
            with error_context(get_location(value, "suite")):
                check_size_limits(track, parse_settings({name: value}, annotations))


def _expand_plugins(
    item: dict[str, Any], shared_settings: dict[str, Any], recipe: Recipe, method: MethodSpec
) -> Iterator[tuple[dict[str, Any], MethodSpec, dict[str, str]]]:
    """Yield `item` with each choice of plugins, such as its network, and the annotations of all its settings."""
    settings = shared_settings | item
    names = [kind.setting for kind in TRACKS[recipe.track].plugin_kinds if kind.setting in settings]
    for values in product(*(_ensure_list(settings[name]) for name in names)):
        selection = dict(zip(names, values, strict=True))
        with error_context(get_location(values[0] if values else item["method"], "suite")):
            plugin_annotations = find_plugin_annotations(recipe, method, selection)
        yield item | selection, method, recipe.annotations | method.annotations | plugin_annotations


def _expand_variants(suite: dict[str, Any]) -> list[Variant]:
    """Return each method with each combination of its settings, which override the applicable ones of `set`."""
    items = [item if isinstance(item, dict) else {"method": item} for item in _ensure_list(suite["methods"])]
    methods = _parse_values([item["method"] for item in items], cache(lambda name: read_method(str(name))))
    tracks = dict.fromkeys(method.track for method in methods)
    recipes = {track: _parse_values(suite["recipe"], partial(read_recipe, track=track))[0] for track in tracks}
    choices = [
        choice
        for item, method in zip(items, methods, strict=True)
        for choice in _expand_plugins(item, suite["set"], recipes[method.track], method)
    ]
    all_annotations = {name: annotation for *_, annotations in choices for name, annotation in annotations.items()}
    unknown_settings = {name: value for name, value in suite["set"].items() if name not in all_annotations}
    _check_settings(unknown_settings, all_annotations, methods[0].track)
    variants: list[Variant] = []
    for item, method, annotations in choices:
        recipe = recipes[method.track]
        method_settings = {name: _ensure_list(values) for name, values in item.items() if name != "method"}
        applicable_names = set(annotations)
        if method_settings.keys() & DURATION_SETTINGS:
            applicable_names -= DURATION_SETTINGS
        shared_settings = {
            name: _ensure_list(values) for name, values in suite["set"].items() if name in applicable_names
        }
        grid = shared_settings | method_settings
        _check_settings(grid, annotations, method.track)
        location = get_location(item["method"], "suite")
        with error_context(location):
            _check_run_count(len(variants) + math.prod(map(len, grid.values())))
        combinations = (dict(zip(grid, values, strict=True)) for values in product(*grid.values()))
        variants += [Variant(recipe, method, settings, location) for settings in combinations]
    return variants


def _check_run_count(run_count: int) -> None:
    if run_count > MAX_RUNS:
        raise SemibreveError(
            f"The suite exceeds the limit of {MAX_RUNS:,} runs, counting controls and teachers. Split it."
        )


def _get_control_settings(variant: Variant) -> dict[str, str]:
    return {name: value for name, value in variant.settings.items() if name not in variant.method.annotations}


def _make_run_configs(
    dataset: Dataset, variants: list[Variant], opener: DatasetOpener
) -> Iterator[tuple[RunConfig, bool]]:
    """Yield `(config, is_control)` pairs, with one control per comparison key if `dataset` supports the control."""
    seen_keys = set()
    control = read_method(variants[0].recipe.control)
    for variant in variants:
        with error_context(variant.location):
            config = make_run_config(dataset, variant.recipe, variant.method, variant.settings, opener)
            if config.comparison_key not in seen_keys and {*control.needs} <= {*dataset.capabilities}:
                seen_keys.add(config.comparison_key)
                yield make_run_config(dataset, variant.recipe, control, _get_control_settings(variant), opener), True
        yield config, False


def _read_grids(suite: dict[str, Any], variants: list[Variant], opener: DatasetOpener) -> Iterator[Grid]:
    """One grid per dataset, for `variants` of one track."""
    track = variants[0].recipe.track
    items = [
        suite | (item if isinstance(item, dict) else {"dataset": item}) for item in _ensure_list(suite["datasets"])
    ]
    method_rows = {(variant.method.name, frozenset(variant.settings.items())) for variant in variants}
    control_rows = {(variant.recipe.control, frozenset(_get_control_settings(variant).items())) for variant in variants}
    row_count = len(method_rows | control_rows)
    for item in items:
        # Opening a dataset hashes it, so the cheap checks come first.
        budgets = _parse_values(item.get("labels", []), partial(parse_budget, track=track))
        seeds = _parse_values(item["seeds"], parse_seed)
        (dataset,) = _parse_values(item["dataset"], lambda name: opener(str(name), TRACKS[track].data.reader))
        budgets = budgets or [get_default_budget(dataset, track)]
        folds = list(dataset.folds)
        if [fold.lower() for fold in _ensure_list(item["folds"])] != ["all"]:
            folds = _parse_values(item["folds"], partial(parse_fold, dataset=dataset))
        cell_count = row_count * len(budgets) + (0 if ALL_LABELS in budgets else len(control_rows))
        yield Grid(dataset, variants, budgets, folds, seeds, cell_count * len(folds) * len(seeds))


def _expand_grid(grid: Grid, opener: DatasetOpener) -> Iterator[Run]:
    """The grid's runs, each after its dependencies."""
    for config, is_control in _make_run_configs(grid.dataset, grid.variants, opener):
        for grid_point in product([*grid.budgets, ALL_LABELS] if is_control else grid.budgets, grid.folds, grid.seeds):
            run = Run(config, *grid_point)
            if config.teachers or config.evaluation_runs:
                yield from run.get_dependencies()
            yield run


def plan_suite(name_or_path: str, overrides: dict[str, str] | None = None) -> list[Run]:
    """Return every run of a suite, finished or not, each after its dependencies.

    `overrides` take precedence over the suite's `set`. Any invalid value rejects the whole suite.
    """
    path = find_suite(name_or_path)
    suite = SUITE_DEFAULTS | _read_suite(path)
    suite["set"] = suite["set"] | (overrides or {})
    variants = _expand_variants(suite)
    opener = cache(partial(open_dataset, base_directory=path.parent))
    grids = []
    run_count = 0
    for track in TRACKS:
        if track_variants := [variant for variant in variants if variant.recipe.track == track]:
            for grid in _read_grids(suite, track_variants, opener):
                grids.append(grid)
                run_count += grid.run_count
                with error_context(str(path)):
                    _check_run_count(run_count)
    runs: dict[str, Run] = {}
    for grid in grids:
        for run in _expand_grid(grid, opener):
            runs.setdefault(run.key, run)
            # Teachers can be shared between runs, so they are counted only here.
            if len(runs) > MAX_RUNS:
                with error_context(str(path)):
                    _check_run_count(len(runs))
    return list(runs.values())
