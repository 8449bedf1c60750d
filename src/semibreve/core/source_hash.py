"""Hashing a plugin's code, independently of its comments, formatting and the Python version."""

import ast
import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby

from semibreve.core.fs import hash_json
from semibreve.core.normalization import normalize_modules

#: Class attributes that cannot change a run's results. A corpus's `archive` is hashed by its checksums instead.
METADATA_ATTRIBUTES = frozenset({"title"})
METADATA_ATTRIBUTES_BY_KIND = {
    "datasets": METADATA_ATTRIBUTES
    | {"licence", "citation", "is_public", "shareable", "development", "evaluation", "archive"},
    "methods": METADATA_ATTRIBUTES | {"multi_label"},
}
#: The one comment that is hashed. Planning appends it to a plugin that imports editable code.
IMPORTED_CODE_COMMENT = "# Hash of imported editable code: "


def _serialize_fstring(node: ast.JoinedStr) -> object:
    """Python versions split an f-string's literal text differently, so adjacent segments are joined."""
    segments: list[ast.expr] = []
    for is_literal, values in groupby(node.values, lambda value: isinstance(value, ast.Constant)):
        if not is_literal:
            segments += values
        elif text := "".join(map(ast.literal_eval, values)):
            segments.append(ast.Constant(text))
    if all(isinstance(segment, ast.Constant) for segment in segments):
        return _serialize_node(segments[0] if segments else ast.Constant(""))
    return ["JoinedStr", _serialize_node(segments)]


def _serialize_node(node: object) -> object:
    """An AST as JSON values. Empty fields are omitted, because new Python versions add fields with empty defaults."""
    match node:
        case ast.Constant(value) | ast.MatchSingleton(value):
            # `ascii`, unlike `repr`, does not depend on the Unicode version. `hex` has no limit on digits.
            return ["Constant", hex(value) if type(value) is int else ascii(value)]
        case ast.JoinedStr():
            return _serialize_fstring(node)
        case ast.AST():
            fields = {name: _serialize_node(value) for name, value in ast.iter_fields(node) if value and name != "ctx"}
            return [type(node).__name__, fields]
        case list():
            return [_serialize_node(item) for item in node]
    return node


@lru_cache(maxsize=256)
def _hash_modules(modules: tuple[tuple[str, str], ...], kind: str) -> str:
    trees = {name: ast.parse(text) for name, text in modules}
    metadata_attributes = METADATA_ATTRIBUTES_BY_KIND.get(kind, METADATA_ATTRIBUTES)
    try:
        normalize_modules(list(trees.values()), metadata_attributes)
        return hash_json({name: _serialize_node(tree) for name, tree in trees.items()})
    except RecursionError:
        # An expression of several hundred operands is valid Python, but too deep for the recursive passes.
        return hash_json(modules)


def hash_code(sources: Mapping[str, str], kind: str) -> str:
    """Hash the normalized AST of each module in `sources`, for a plugin of `kind`."""
    return _hash_modules(tuple(sources.items()), kind)


def hash_sources(sources: Mapping[str, str], kind: str) -> str:
    """Return the key of a plugin of `kind`, such as `methods`, from the result of `read_sources`."""
    pattern = re.compile(f"^{IMPORTED_CODE_COMMENT}([0-9a-f]+)$", re.MULTILINE)
    imported_code_hashes = [code_hash for text in sources.values() for code_hash in pattern.findall(text)]
    return hash_json(hash_code(sources, kind), imported_code_hashes[-1:])
