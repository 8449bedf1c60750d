"""Recipes: the feature, network and training settings that all compared methods share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cache
from itertools import filterfalse
from pathlib import Path
from typing import Any

from semibreve.core.config import DEFAULT_TRACK, Settings, parse_setting
from semibreve.core.documents import LocatedText, get_location, is_null, read_document
from semibreve.core.errors import SemibreveError, error_context, make_unknown_name_error, resolve_name
from semibreve.core.paths import RECIPES, list_documents
from semibreve.core.synonyms import suggest_settings
from semibreve.planning.limits import check_size_limits
from semibreve.planning.plugin_spec import assign_plugin_settings, get_plugin_annotations, select_plugins
from semibreve.tracks.registry import TRACKS

DEFAULT_RECIPE = "quick"
DERIVED_KEYS = {"based_on", "settings"}
BUNDLED_KEYS = {*DERIVED_KEYS, "protocol", "control", "needs", "methods"}
#: The mutually exclusive settings for the length of training.
DURATION_SETTINGS = {"steps", "epochs", "max_steps"}


@dataclass(frozen=True)
class ResourceRequest:
    """The memory, time limit and fraction of a GPU that one run requests from the scheduler."""

    megabytes: int
    minutes: int
    gpu_percent: int


@dataclass(frozen=True)
class Recipe:
    name: str
    track: str
    #: Incremented, in the recipe's file, with any change to the engine that changes its results.
    protocol: int
    #: The baseline method, trained both at each label budget and on all labels.
    control: str
    resources: ResourceRequest
    annotations: dict[str, str]
    settings: Settings
    #: Raw per-method overrides of recipe and method settings, by method name.
    methods: dict[str, dict[str, str]]
    #: Its values for the settings of the plugins that it selects, by the plugin's file name.
    plugin_settings: dict[str, Settings] = field(default_factory=dict)


def parse_settings(raw_settings: Mapping[str, object], annotations: Mapping[str, str]) -> Settings:
    """Validate `raw_settings` and convert them to the types in `annotations`.

    `DURATION_SETTINGS` are mutually exclusive, so setting one sets the others to None.
    """
    for name in raw_settings:
        if name not in annotations:
            raise make_unknown_name_error("setting", name, annotations, suggest_settings(name, annotations))
    settings = {str(name): parse_setting(name, annotations[name], value) for name, value in raw_settings.items()}
    if duration_names := settings.keys() & DURATION_SETTINGS:
        if sum(settings[name] is not None for name in duration_names) != 1:
            choices = "steps, epochs and max_steps" if "max_steps" in duration_names else "steps and epochs"
            raise SemibreveError(f"Set exactly one of {choices}.")
        return {name: None for name in sorted(DURATION_SETTINGS, reverse=True) if name in annotations} | settings
    return settings


def _derive_recipe(name: str, track: str, path: Path, document: Any, derived_names: tuple[str, ...]) -> Recipe:
    """Apply the `settings` of `document` to its `based_on` recipe."""
    if not isinstance(document, dict) or not isinstance(document.get("based_on"), str):
        raise SemibreveError(f"{path}:1: A recipe must name its base recipe, as in `based_on: quick`.")
    for key in document.keys() - DERIVED_KEYS:
        raise SemibreveError(f"{key.location}: {make_unknown_name_error('key', key, DERIVED_KEYS)}")
    with error_context(document["based_on"].location):
        base = read_recipe(document["based_on"], track, (*derived_names, name))
    raw_settings = {} if is_null(document.get("settings", "")) else document["settings"]
    if not isinstance(raw_settings, dict) or not all(isinstance(value, str) for value in raw_settings.values()):
        raise SemibreveError(
            f"{get_location(raw_settings, str(path))}: settings must be a mapping of names to scalars."
        )
    settings = dict(base.settings)
    # The recipe's own settings come first, because they select the plugins that the other keys belong to.
    for key in filter(base.annotations.__contains__, raw_settings):
        with error_context(key.location):
            settings |= parse_settings({key: raw_settings[key]}, base.annotations)
            check_size_limits(track, settings)
    plugin_settings = dict(base.plugin_settings)
    for key in filterfalse(base.annotations.__contains__, raw_settings):
        with error_context(key.location):
            owners = assign_plugin_settings(select_plugins(track, settings), base.annotations)
            values = parse_settings({key: raw_settings[key]}, base.annotations | get_plugin_annotations(owners))
        filename = owners[key].filename
        plugin_settings[filename] = plugin_settings.get(filename, {}) | values
    # The derived recipe's settings take precedence over the base recipe's per-method overrides.
    overridden_names = set(raw_settings)
    if overridden_names & DURATION_SETTINGS:
        overridden_names |= DURATION_SETTINGS
    methods = {
        method: {key: overrides[key] for key in overrides.keys() - overridden_names}
        for method, overrides in base.methods.items()
    }
    return replace(base, name=name, settings=settings, methods=methods, plugin_settings=plugin_settings)


def _parse_resources(needs: Mapping[str, str]) -> ResourceRequest:
    return ResourceRequest(**{name: int(amount) for name, amount in needs.items()})


def _override_protocol(recipe: Recipe, protocol: LocatedText) -> Recipe:
    """A derived recipe's own protocol must exceed its base's, so that it cannot hide an increment of the base's."""
    if int(protocol) <= recipe.protocol:
        raise SemibreveError(
            f"{protocol.location}: protocol must exceed the base recipe's {recipe.protocol}, not {protocol}."
        )
    return replace(recipe, protocol=int(protocol))


def read_recipe(name: str, track: str = DEFAULT_TRACK, derived_names: tuple[str, ...] = ()) -> Recipe:
    """Read the recipe `name` of `track`. `derived_names` are the recipes based on it, for cycle detection."""
    bundled_paths = list_documents(TRACKS[track].recipe_directory)
    # A user's recipe cannot shadow a bundled one, whose name identifies comparable results.
    paths = list_documents(RECIPES) | bundled_paths
    name = str(resolve_name("recipe", name, paths))
    if name in derived_names:
        raise SemibreveError(f"Cyclic based_on: the recipe {name} is based on itself.")
    is_bundled = name in bundled_paths
    document = read_document(paths[name], BUNDLED_KEYS if is_bundled else DERIVED_KEYS)
    if not is_bundled:
        return _derive_recipe(name, track, paths[name], document, derived_names)
    if "based_on" in document:
        protocol = document.pop("protocol", None)
        needs = document.pop("needs", None)
        recipe = _derive_recipe(name, track, paths[name], document, derived_names)
        if needs:
            recipe = replace(recipe, resources=_parse_resources(needs))
        return recipe if protocol is None else _override_protocol(recipe, protocol)
    annotations = {setting.name: str(setting.type) for setting in fields(TRACKS[track].settings_class)}
    return Recipe(
        name=name,
        track=track,
        protocol=int(document["protocol"]),
        control=str(document["control"]),
        resources=_parse_resources(document["needs"]),
        annotations=annotations,
        settings=parse_settings(document["settings"], annotations),
        methods=document.get("methods", {}),
    )


@cache
def get_bundled_protocol(name: str, track: str) -> int | None:
    """Return the current protocol of the bundled recipe `name`, or None if `track` has no such recipe."""
    is_bundled = track in TRACKS and name in list_documents(TRACKS[track].recipe_directory)
    return read_recipe(name, track).protocol if is_bundled else None
