"""Parsing and validation of raw setting values against their type annotations."""

import ast
import math
from collections.abc import Callable
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from semibreve.core.errors import SemibreveError, resolve_name

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

#: The track of a method or model file that does not declare one.
DEFAULT_TRACK = "tagging"

type Value = bool | int | float | str | None
type Settings = dict[str, Value]

# Planning validates the range of a setting that is annotated with one of these aliases.
#: An integer in [1, 1e9].
type Count = int
#: A finite float above 0.
type Positive = float
#: A fraction or probability in [0, 1].
type Share = float
#: A finite, non-negative float, such as a loss coefficient.
type Weight = float
#: The path of a file or directory that a plugin reads. Its content is part of the run's key.
type InputPath = str
CONSTRAINED_TYPES = ("Count", "Positive", "Share", "Weight", "InputPath")

#: Maps an annotation to its type, its description in error messages and its validator.
NUMERIC_TYPES: dict[str, tuple[type[int | float], str, Callable[[float], bool]]] = {
    "int": (int, "an integer", float.is_integer),
    "float": (float, "a number", math.isfinite),
    "Count": (int, "an integer from 1 to 1e9", lambda x: x.is_integer() and 1 <= x <= 10**9),
    "Positive": (float, "a number above 0", lambda x: 0 < x < math.inf),
    "Share": (float, "a number from 0 to 1", lambda x: 0 <= x <= 1),
    "Weight": (float, "a number of at least 0", lambda x: 0 <= x < math.inf),
}
BOOLEAN_LITERALS = {
    "true": True,
    "yes": True,
    "on": True,
    "1": True,
    "false": False,
    "no": False,
    "off": False,
    "0": False,
}
NULL_LITERALS = {"none", "null", "~"}


def parse_setting(name: str, annotation: str, raw_value: object) -> Value:
    """Convert `raw_value` to the type `annotation`, such as `Count | None`. An error names the setting `name`."""
    text = str(raw_value).strip()
    type_name = annotation.removesuffix(" | None")
    if type_name != annotation and text.lower() in NULL_LITERALS:
        return None
    if type_name.startswith("Literal["):
        choices: dict[str, Value] = {
            str(choice): choice for choice in ast.literal_eval(type_name.removeprefix("Literal"))
        }
        return choices[resolve_name(name, text, choices)]
    if type_name == "bool":
        if text.lower() not in BOOLEAN_LITERALS:
            raise SemibreveError(f"{name} must be true or false, not {text!r}.")
        return BOOLEAN_LITERALS[text.lower()]
    if type_name in NUMERIC_TYPES:
        convert, description, is_valid = NUMERIC_TYPES[type_name]
        try:
            number = float(text)
        except ValueError:
            number = math.nan
        if not is_valid(number):
            raise SemibreveError(f"{name} must be {description}, not {text!r}.")
        return convert(number)
    return text


def parse_assignments(assignments: list[str]) -> dict[str, str]:
    """Convert the `KEY=VALUE` arguments of `--set` to raw values by setting name."""
    for assignment in assignments:
        if "=" not in assignment:
            raise SemibreveError(f"--set takes KEY=VALUE, such as steps=500, not {assignment!r}.")
    return {name.strip(): value for name, _, value in (assignment.partition("=") for assignment in assignments)}


def is_supported_annotation(annotation: str) -> bool:
    type_name = annotation.removesuffix(" | None")
    return type_name in {"bool", "str", "InputPath", *NUMERIC_TYPES} or type_name.startswith("Literal[")


def format_settings(settings: Settings) -> str:
    """Format `settings` as the `KEY=VALUE` arguments of `--set`, sorted by name."""
    return " ".join(
        f"{name}={value if isinstance(value, str) else str(value).lower()}" for name, value in sorted(settings.items())
    )


def format_with_settings(name: str, overrides: Settings) -> str:
    return f"{name} ({format_settings(overrides)})" if overrides else name


def build_dataclass[Instance: "DataclassInstance"](dataclass_type: type[Instance], settings: Settings) -> Instance:
    """Instantiate `dataclass_type` from `settings`, ignoring the keys that are not its fields."""
    values: dict[str, Any] = {
        field.name: settings[field.name] for field in fields(dataclass_type) if field.name in settings
    }
    return dataclass_type(**values)
