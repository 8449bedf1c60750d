"""Size-limited YAML parsing, with each scalar kept as a string that carries its source location."""

import difflib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from semibreve.core.errors import SemibreveError

MAX_BYTES = 200_000
MAX_NESTING_DEPTH = 10
MAX_SCALAR_LENGTH = 4096
# Limits on the document after its aliases are expanded.
MAX_VALUES = 50_000
MAX_EXPANDED_CHARACTERS = 1_000_000
MAX_EXPANDED_DEPTH = 50
NULL_SCALARS = {"", "~", "null", "none"}


class LocatedText(str):
    """A raw scalar with its `path:line`. The setting's annotation decides its type, so `1e-3` and `no` are safe."""

    __slots__ = ("location",)
    location: str


class _DepthLimitedLoader(yaml.BaseLoader):
    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self.depth = 0
        #: The character offset of each node that an alias refers to.
        self.alias_target_offsets: set[int] = set()

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.depth += 1
        if self.depth > MAX_NESTING_DEPTH:
            problem = f"nesting depth exceeds {MAX_NESTING_DEPTH}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.get_mark())
        is_alias = self.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        if is_alias:
            self.alias_target_offsets.add(node.start_mark.index)
        self.depth -= 1
        return node


class _NodeConverter:
    """Converts nodes to dicts, lists and `LocatedText`, expanding aliases and merge keys within the limits."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.value_count = 0
        self.character_count = 0

    def convert_node(self, node: yaml.Node, depth: int = 0) -> Any:
        location = f"{self.path}:{node.start_mark.line + 1}"
        self.value_count += 1
        if self.value_count > MAX_VALUES or depth > MAX_EXPANDED_DEPTH:
            raise SemibreveError(
                f"{location}: Aliases expand past {MAX_VALUES:,} values or {MAX_EXPANDED_DEPTH} levels."
            )
        if isinstance(node, yaml.ScalarNode):
            return self._convert_scalar(node.value, location)
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(item, depth + 1) for item in node.value]
        return self._convert_mapping(node, location, depth)

    def _convert_scalar(self, value: str, location: str) -> LocatedText:
        self.character_count += len(value)
        if len(value) > MAX_SCALAR_LENGTH:
            raise SemibreveError(f"{location}: A scalar exceeds the limit of {MAX_SCALAR_LENGTH:,} characters.")
        if self.character_count > MAX_EXPANDED_CHARACTERS:
            raise SemibreveError(f"{location}: Aliases expand past {MAX_EXPANDED_CHARACTERS:,} characters.")
        text = LocatedText(value.strip())
        text.location = location
        return text

    def _convert_mapping(self, node: yaml.Node, location: str, depth: int) -> dict[LocatedText, Any]:
        """Under `<<`, the mapping's own keys take precedence, then those of the earliest merged mapping."""
        mapping: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            key = self.convert_node(key_node, depth + 1)
            if not isinstance(key, LocatedText):
                raise SemibreveError(f"{location}: A mapping key must be a scalar.")
            if key in mapping:
                raise SemibreveError(f"{key.location}: Duplicate key {key!r}.")
            mapping[key] = value = self.convert_node(value_node, depth + 1)
            if key == "<<":
                mapping[key] = value if isinstance(value, list) else [value]
                if not all(isinstance(merged, dict) for merged in mapping[key]):
                    raise SemibreveError(
                        f"{key.location}: `<<` takes a mapping or a list of mappings, as in `<<: *base`."
                    )
        for merged in mapping.pop("<<", []):
            mapping |= {key: value for key, value in merged.items() if key not in mapping}
        return mapping


def _is_anchor_definition(key: yaml.Node, value: yaml.Node, offsets: set[int], known_keys: Collection[str]) -> bool:
    """Whether a top-level key exists only for aliases to refer to. A misspelling of a known key does not count."""
    if not isinstance(key, yaml.ScalarNode) or value.start_mark.index < key.start_mark.index:
        return False
    is_referenced = not offsets.isdisjoint(range(value.start_mark.index, value.end_mark.index))
    return is_referenced and not difflib.get_close_matches(key.value.lower(), [*known_keys, "<<"], cutoff=0.8)


def read_document(path: Path, known_keys: Collection[str]) -> Any:
    """Parse the YAML file at `path` into nested dicts and lists of `LocatedText`.

    A top-level key that is not in `known_keys` is dropped if it defines a referenced anchor.
    """
    if path.stat().st_size > MAX_BYTES:
        raise SemibreveError(f"{path} exceeds the limit of {MAX_BYTES:,} bytes.")
    try:
        loader = _DepthLimitedLoader(path.read_bytes())
        root = loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        text = (error.problem_mark and error.problem_mark.buffer) or ""
        hint = " The file has no-break spaces (U+00A0): replace them with spaces." if "\xa0" in text else ""
        raise SemibreveError(f"{path}:{line}: This is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise SemibreveError(f"{path} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    if root is None:
        raise SemibreveError(f"{path} is empty.")
    if isinstance(root, yaml.MappingNode):
        offsets = loader.alias_target_offsets
        root.value = [
            (key, value) for key, value in root.value if not _is_anchor_definition(key, value, offsets, known_keys)
        ]
    return _NodeConverter(path).convert_node(root)


def is_null(value: object) -> bool:
    """Whether `value` is YAML's null, as under a key with nothing after it."""
    return isinstance(value, str) and value.lower() in NULL_SCALARS


def get_location(value: object, default: str) -> str:
    """Return the `path:line` of `value` or of its first element, or `default` if it has no source location."""
    while isinstance(value, dict | list) and value:
        value = next(iter(value))
    return value.location if isinstance(value, LocatedText) else default
