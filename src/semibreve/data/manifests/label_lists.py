"""Label cells that list several classes, or none."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from semibreve.core.errors import raise_if_errors
from semibreve.core.grouping import group_by
from semibreve.data.corpus import Clip
from semibreve.data.manifests.label_names import parse_label

#: The label of a clip without any class, in any letter case.
NO_CLASS = "none"
STRONG_SEPARATOR = re.compile(r"[;|]")
# A class name puts a space after its comma, as in `Bee, wasp, etc.`, except within a number.
LIST_SYNTAX = re.compile(r"\S\s*[;|]\s*\S|\D,\S|\S,[^\s\d]")
# As pandas writes a list.
BRACKETED_LIST = re.compile(r"""\[(|.*,.*|'.*'|".*")\]""")
QUOTED_NAME = re.compile(r"""(?:^|,)\s*(['"])(.*?)\1\s*(?=,|$)""")
CONJUNCTION = re.compile(r"[+&/]| and ")


def needs_escape(name: str) -> bool:
    """Return whether a cell with only the class `name` could be parsed as a list or as `NO_CLASS`."""
    return name.casefold() == NO_CLASS or bool(re.search(r"[;|]|,(?! )", name) or BRACKETED_LIST.fullmatch(name))


def _clean_names(parts: Iterable[str]) -> tuple[str, ...]:
    return tuple(filter(None, map(parse_label, parts)))


def _split_cell(cell: str) -> tuple[str, ...]:
    """Split at semicolons and bars, or in a cell without those at commas."""
    if match := BRACKETED_LIST.fullmatch(cell):
        return _clean_names([name for _, name in QUOTED_NAME.findall(match[1])] or match[1].split(","))
    return _clean_names(STRONG_SEPARATOR.split(cell) if STRONG_SEPARATOR.search(cell) else cell.split(","))


def _fold_case(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name.strip().casefold() for name in names)


def _remove_escape(name: str) -> str:
    return name[1:] if name.startswith("'") and (needs_escape(name[1:]) or re.search("[,+&/]| and ", name)) else name


def _find_lists(locations: Mapping[str, str]) -> set[str]:
    """Return the cells that are lists. `locations` maps each distinct cell to its first `file:line`.

    A comma before a space may be part of a name, so the other cells decide. Raises if they do not.
    """
    parts = {cell: _fold_case(_split_cell(cell)) for cell in locations if _remove_escape(cell) == cell}
    lists = {cell for cell in parts if LIST_SYNTAX.search(cell) or BRACKETED_LIST.fullmatch(cell)}
    if lists:
        lists.update(cell for cell in parts if STRONG_SEPARATOR.search(cell))
    known_names = {name for cell, names in parts.items() if cell in lists or len(names) == 1 for name in names}
    undecided = [cell for cell, names in parts.items() if cell not in lists and len(names) > 1]
    permutations = group_by(undecided, parts.__getitem__)
    has_spaced_lists = any(
        parts[cell] <= known_names or len(set(map(str.casefold, permutations[parts[cell]]))) > 1 for cell in undecided
    )
    # In `Chirp, tweet,Dog` only the second comma may be a separator.
    ambiguous = [cell for cell in lists if ", " in cell and not re.search(r"[;|]|^\[.*\]$", cell)]
    for cell in undecided:
        has_evidence = bool(parts[cell] & known_names) or len(permutations[parts[cell]]) > 1
        if has_evidence and has_spaced_lists:
            lists.add(cell)
        elif has_evidence or has_spaced_lists:
            ambiguous.append(cell)
    ambiguous += [
        cell
        for cell in parts.keys() - lists
        if len(operands := _fold_case(CONJUNCTION.split(cell))) > 1 and operands <= known_names
    ]
    raise_if_errors(
        [f"{locations[cell]}: {cell!r}" for cell in sorted(set(ambiguous))],
        "These cells could be one class or several labels. Separate labels with a semicolon (owl;wren), "
        "or put an apostrophe before the name of one class ('Chirp, tweet):",
    )
    return lists


def parse_label_lists(rows: Sequence[Clip]) -> list[Clip]:
    """Return `rows`, with `labels` instead of `label` where the cell is a list or `NO_CLASS`."""
    locations = {row.label: row.location for row in reversed(rows) if row.label is not None}
    lists = _find_lists(locations)
    names_by_cell = {cell: _split_cell(cell) if cell in lists else (cell,) for cell in locations}
    raise_if_errors(
        [
            f"{locations[cell]}: {cell!r}"
            for cell, names in sorted(names_by_cell.items())
            if NO_CLASS in (folded_names := _fold_case(names)) and len(folded_names) > 1
        ],
        f"`{NO_CLASS}` means that a clip has no class, so it cannot be listed with one:",
    )

    def parse_row(row: Clip) -> Clip:
        if row.label is None:
            return row
        names = tuple(_remove_escape(name) for name in names_by_cell[row.label] if name.casefold() != NO_CLASS)
        if names and row.label not in lists:
            return row if names[0] == row.label else replace(row, label=names[0])
        return replace(row, label=None, labels=names)

    return list(map(parse_row, rows))
