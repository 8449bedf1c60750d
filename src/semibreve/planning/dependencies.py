"""Evaluation of the run dependencies that a method (`teachers`) or a track (`evaluation_runs`) declares."""

from dataclasses import fields
from typing import Any

from semibreve.core.config import Settings
from semibreve.core.errors import SemibreveError
from semibreve.data.splits.budgets import SplitSettings
from semibreve.features.config import FeatureSettings
from semibreve.tracks.base import Declaration, Declarations

#: What determines a run's clips, labels and features. The seed is among them, because it selects the labelled clips.
DATA_KEYS = frozenset(
    {"dataset", "recipe", "labels", "fold", "seed"}
    | {field.name for settings_class in (SplitSettings, FeatureSettings) for field in fields(settings_class)}
)


def is_valid_declaration(declaration: object) -> bool:
    """Whether `declaration` names a method, and its `when`, if any, maps settings to lists of values."""
    if not isinstance(declaration, dict) or not isinstance(declaration.get("method"), str):
        return False
    conditions = declaration.get("when", {})
    return isinstance(conditions, dict) and all(isinstance(values, list | tuple) for values in conditions.values())


def check_teachers_share_data(declarations: Declarations) -> None:
    """Raise if a teacher could have labels that its student lacks, or could train on its student's test clips."""
    for name, declaration in declarations.items():
        if keys := sorted(declaration.keys() & DATA_KEYS):
            raise SemibreveError(
                f"The teacher {name!r} cannot set {', '.join(keys)}: a teacher has its student's dataset, recipe, "
                "features, fold, seed and labelled clips."
            )


def _find_placeholders(declaration: Declaration) -> dict[str, str]:
    """Return the setting name in each `"{setting}"` value of `declaration`, by key."""
    string_values = {name: value for name, value in declaration.items() if isinstance(value, str)}
    return {name: text[1:-1] for name, text in string_values.items() if text.startswith("{") and text.endswith("}")}


def get_referenced_settings(declaration: Declaration) -> list[str]:
    """Return the names of the student's settings that `declaration` uses, in `when` or in a placeholder."""
    return [*declaration.get("when", ()), *_find_placeholders(declaration).values()]


def is_dependency_required(declaration: Declaration, settings: Settings) -> bool:
    """Whether the student's `settings` satisfy the `when` condition of `declaration`."""
    return all(settings.get(setting) in values for setting, values in declaration.get("when", {}).items())


def substitute_settings(declaration: Declaration, settings: Settings) -> dict[str, Any]:
    """Replace the placeholders in `declaration` with the student's `settings`, and drop the None values."""
    substituted = dict(declaration)
    for name, setting in _find_placeholders(declaration).items():
        if setting not in settings:
            raise SemibreveError(f"The placeholder {declaration[name]} in {name} is not a setting of the student.")
        substituted[name] = settings[setting]
    return {name: value for name, value in substituted.items() if value is not None}
