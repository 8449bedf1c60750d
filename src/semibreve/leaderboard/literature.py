"""Results reported in the literature, from `site/literature.yaml`, paired with the leaderboard's own."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean

import msgspec

from semibreve.core.paths import BUNDLED
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.rows import Row
from semibreve.leaderboard.statistics import compute_fold_means
from semibreve.leaderboard.tables import Table

SCORING_RULES = "over_clips", "over_batches"


@dataclass(frozen=True)
class Source:
    track: str
    citation: str
    #: How its setup differs from a table's: network, pretraining, scoring or corpus.
    difference: str
    #: The bundled recipe that reproduces it, if any.
    recipe: str | None = None
    #: Accuracy in %, by corpus, method and label budget.
    accuracies: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)
    #: Further differences, by corpus.
    remarks: dict[str, str] = field(default_factory=dict)
    training_time: str = ""
    #: Scores as printed, by system and metric, on a corpus that is not the table's.
    scores: dict[str, dict[str, str]] = field(default_factory=dict)

    @property
    def metric_headings(self) -> list[str]:
        return list(dict.fromkeys(heading for scores in self.scores.values() for heading in scores))


@dataclass(frozen=True)
class Literature:
    #: The display names of the methods and corpora in `sources`.
    titles: dict[str, str]
    sources: list[Source]


@cache
def load_literature() -> Literature:
    return msgspec.yaml.decode((BUNDLED / "site" / "literature.yaml").read_bytes(), type=Literature)


def get_reproduced_source() -> Source:
    """The tagging paper, which a bundled recipe reproduces."""
    return next(source for source in load_literature().sources if source.recipe)


def _get_accuracies(source: Source, table: Table) -> dict[str, dict[str, float]]:
    """The accuracies that `source` reports on the corpus of `table`, if that is an unaltered copy."""
    record = table.first_record
    is_same_corpus = record.track == source.track and record.data.copy in {"official", "unverified"}
    return source.accuracies.get(record.data.origin, {}) if is_same_corpus else {}


def is_reproduction(table: Table) -> bool:
    """Whether `table` has the unchanged recipe of the reproduced paper, on one of its corpora."""
    source = get_reproduced_source()
    record = table.first_record
    return record.recipe == source.recipe and not record.recipe_changes and bool(_get_accuracies(source, table))


def has_paper_corpus(table: Table) -> bool:
    return bool(_get_accuracies(get_reproduced_source(), table))


@dataclass(frozen=True)
class BestEpochRow:
    """A cell's best-epoch test accuracy, averaged over clips and over batches."""

    row: Row
    cell: Cell
    over_clips: float
    over_batches: float
    #: The paper's accuracy, in %.
    reported: float | None


def _compute_best_epoch_mean(cell: Cell, rule: str) -> float:
    return fmean(compute_fold_means({pair: run.best_epoch[rule] for pair, run in cell.compared_runs.items()}).values())


def compute_best_epoch_rows(table: Table) -> Iterator[BestEpochRow]:
    """One row for each cell whose runs all recorded `best_epoch`."""
    accuracies = _get_accuracies(get_reproduced_source(), table) if is_reproduction(table) else {}
    for row, cell in table.cells:
        if cell.compared_runs and all({*SCORING_RULES} <= run.best_epoch.keys() for run in cell.scored_runs.values()):
            over_clips, over_batches = (_compute_best_epoch_mean(cell, rule) for rule in SCORING_RULES)
            reported = accuracies.get(row.record.row_name, {}).get(cell.first_record.labels)
            yield BestEpochRow(row, cell, over_clips, over_batches, reported)


@dataclass(frozen=True)
class ReportedRow:
    title: str
    budget: str
    #: In %.
    reported: float
    #: The same method at the same budget on the leaderboard, with its default settings.
    cell: Cell | None
    best_epoch: BestEpochRow | None = None


def _pair_reported_rows(accuracies: dict[str, dict[str, float]], tables: Sequence[Table]) -> Iterator[ReportedRow]:
    """Of several versions of a method in `tables`, the latest that has a score is used."""
    cells = sorted(
        (cell for table in tables for row, cell in table.cells if not (row.is_selected or row.record.method_changes)),
        key=lambda cell: (bool(cell.scored_runs), max(record.ended for record in cell.records)),
    )
    latest_cells = {(cell.first_record.method, cell.first_record.labels): cell for cell in cells}
    best_epochs = {result.cell: result for table in tables for result in compute_best_epoch_rows(table)}
    for method, by_budget in accuracies.items():
        for budget, accuracy in by_budget.items():
            cell = latest_cells.get((method, budget))
            best_epoch = best_epochs.get(cell) if cell else None
            yield ReportedRow(load_literature().titles[method], budget, accuracy, cell, best_epoch)


@dataclass(frozen=True)
class Comparison:
    """One source's accuracies on one corpus, beside the leaderboard's."""

    source: Source
    corpus: str
    rows: list[ReportedRow]
    tables: list[Table]

    @property
    def corpus_title(self) -> str:
        return load_literature().titles[self.corpus]

    @property
    def remark(self) -> str:
        return self.source.remarks.get(self.corpus, "")


def compare_with_other_setups(table: Table) -> list[Comparison]:
    """The reported accuracies at the budgets of `table`, from the sources whose recipe it does not follow."""
    comparisons = []
    for source in load_literature().sources:
        if (accuracies := _get_accuracies(source, table)) and not (source.recipe and is_reproduction(table)):
            rows = [row for row in _pair_reported_rows(accuracies, [table]) if row.budget in table.budgets]
            if rows:
                comparisons.append(Comparison(source, table.first_record.data.origin, rows, [table]))
    return comparisons


def compare_with_reproduced_paper(tables: Sequence[Table]) -> list[Comparison]:
    """The whole table of the reproduced paper, by corpus, with the cells of `tables` that follow its recipe."""
    source = get_reproduced_source()
    comparisons = []
    for corpus, accuracies in source.accuracies.items():
        matching = [table for table in tables if is_reproduction(table) and table.first_record.data.origin == corpus]
        comparisons.append(Comparison(source, corpus, list(_pair_reported_rows(accuracies, matching)), matching))
    return comparisons


def find_other_corpus_sources(track: str) -> list[Source]:
    """The sources of `track` whose corpora few users have. They are shown apart from the leaderboard's tables."""
    return [source for source in load_literature().sources if source.track == track and source.scores]
