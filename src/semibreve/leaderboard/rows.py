"""A table row: one version of a method with one combination of settings, at each label budget."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from semibreve.leaderboard.cells import Cell
from semibreve.records.schema import Record


@dataclass(frozen=True)
class Row:
    #: The method's name and its changed settings, as typed in a suite.
    name: str
    #: `name`, with the method's display name.
    title: str
    #: A representative record, for the fields that the row's runs share.
    record: Record
    #: By label budget.
    cells: dict[str, Cell]
    #: `local`, `published` or `published and local`.
    provenance: str

    @property
    def has_score(self) -> bool:
        return any(cell.scored_runs for cell in self.cells.values())

    @property
    def is_candidate(self) -> bool:
        """Whether it is one setting of a sweep that another row selects from."""
        return any(cell.is_candidate for cell in self.cells.values())

    @property
    def is_selected(self) -> bool:
        """Whether its runs were selected on validation."""
        return any(cell.candidates for cell in self.cells.values())

    @property
    def is_control(self) -> bool:
        return self.record.method == self.record.control and not self.record.method_changes and not self.is_candidate

    def get_sort_key(self, budget: str) -> tuple[bool, bool, float, str]:
        """The control, then the rows that are ranked at `budget` from best to worst, then the others by name."""
        cell = self.cells.get(budget)
        return not self.is_control, not cell, -cell.signed_mean if cell and cell.is_ranked else math.inf, self.name

    def map_cells(self, transform: Callable[[Cell], Cell]) -> Row:
        return replace(self, cells={budget: transform(cell) for budget, cell in self.cells.items()})


def merge_provenances(provenances: Iterable[str]) -> str:
    distinct = set(provenances)
    return distinct.pop() if len(distinct) == 1 else "published and local"
