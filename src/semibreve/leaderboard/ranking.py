"""Overviews: the methods of one recipe by corpus, ranked by their mean score across corpora."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

from semibreve.core.config import format_settings, format_with_settings
from semibreve.core.fs import hash_json, slugify
from semibreve.core.grouping import group_by
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.rows import Row
from semibreve.leaderboard.statistics import Difference, average_over_corpora
from semibreve.leaderboard.tables import Table
from semibreve.planning.recipes import DEFAULT_RECIPE, get_bundled_protocol
from semibreve.tracks.metrics import MetricSpec

type CorpusRole = Literal["evaluation", "development", "other", "user", "synthetic"]

GROUP_TITLES: dict[CorpusRole, str] = {
    "evaluation": "Evaluation corpora",
    "development": "Development corpora",
    "other": "Other corpora",
    "user": "User datasets",
    "synthetic": "Synthetic data",
}


@dataclass(frozen=True)
class CorpusGroup:
    """The corpora that one mean is over. Each table contributes its `main_budget`."""

    role: CorpusRole
    tables: list[Table]

    @property
    def title(self) -> str:
        return GROUP_TITLES[self.role]


@dataclass(frozen=True)
class OverviewEntry:
    """One version of a method, with one combination of settings."""

    method: str
    title: str
    is_control: bool
    #: By the slug of their table.
    cells: dict[str, Cell]
    #: The mean score over each group's corpora. None unless it is comparable on all of them.
    means: list[float | None]
    #: The mean paired gain over the control in each group, with its interval across corpora.
    gains: list[Difference | None]
    #: By `means[0]`, starting at 1. Equal means share a rank.
    rank: int | None = None

    @property
    def is_outdated(self) -> bool:
        return any(cell.is_outdated for cell in self.cells.values())


@dataclass(frozen=True)
class Overview:
    slug: str
    title: str
    metric: MetricSpec
    #: Evaluation corpora before development ones.
    groups: list[CorpusGroup]
    #: By rank.
    entries: list[OverviewEntry]
    #: Tables of the same recipe that have too few of the methods to be columns.
    omitted_tables: list[Table]

    @property
    def tables(self) -> list[Table]:
        return [table for group in self.groups for table in group.tables]


def get_corpus_role(table: Table) -> CorpusRole:
    data = table.first_record.data
    if data.synthetic:
        return "synthetic"
    if data.is_user_data:
        return "user"
    if data.development:
        return "development"
    return "evaluation" if data.evaluation else "other"


def _is_comparable(cell: Cell | None) -> bool:
    """Default settings are comparable even beside an ablation of them, since no test score chose them."""
    if cell is None or cell.shared_pairs is None or not cell.has_all_scores:
        return False
    return cell.is_ranked or not cell.first_record.method_changes


def _get_entry_key(row: Row) -> Hashable:
    return row.record.method, format_settings(row.record.method_changes), row.is_selected and not row.is_control


def _get_comparable_keys(table: Table) -> set[Hashable]:
    return {_get_entry_key(row) for row in table.rows if _is_comparable(row.cells.get(table.main_budget))}


def _select_tables(tables: Sequence[Table]) -> list[Table]:
    """Greedily select one table per corpus, fullest first, while half of the fullest one's methods are in all."""
    keys = {table.slug: _get_comparable_keys(table) for table in tables}
    by_fullness = sorted(tables, key=lambda table: -len(keys[table.slug]))
    shared_keys = keys[by_fullness[0].slug]
    min_method_count = max(math.ceil(len(shared_keys) / 2), min(len(shared_keys), 2))
    slugs_by_origin: dict[str, str] = {}
    for table in by_fullness:
        origin = table.first_record.data.origin
        if origin not in slugs_by_origin and len(shared_keys & keys[table.slug]) >= min_method_count:
            slugs_by_origin[origin] = table.slug
            shared_keys = shared_keys & keys[table.slug]
    return [table for table in tables if table.slug in slugs_by_origin.values()]


def _select_version(table_rows: Sequence[tuple[Table, Row]]) -> list[tuple[Table, Row]]:
    """The rows of one version of a method's code: the one on most corpora, then the current one, then the latest."""

    def get_precedence(version: list[tuple[Table, Row]]) -> tuple[int, bool, str]:
        cells = {table.slug: row.cells[table.main_budget] for table, row in version}
        is_current = not any(cell.is_outdated for cell in cells.values())
        return sum(map(_is_comparable, cells.values())), is_current, max(row.record.ended for _, row in version)

    version = max(group_by(table_rows, lambda pair: pair[1].record.source).values(), key=get_precedence)
    # If a table has two such rows, as after a change to a teacher, the last one is used.
    return sorted(version, key=lambda pair: (_is_comparable(pair[1].cells[pair[0].main_budget]), pair[1].record.ended))


def _summarize_group(group: CorpusGroup, cells: dict[str, Cell]) -> tuple[float | None, Difference | None]:
    """The mean score of `cells` over the corpora of `group`, and their mean gain."""
    if not all(_is_comparable(cells.get(table.slug)) for table in group.tables):
        return None, None
    group_cells = [cells[table.slug] for table in group.tables]
    gains = [cell.gain for cell in group_cells if cell.gain]
    has_gain = len(gains) == len(group_cells) and all(
        table.control and _is_comparable(table.control.cells.get(table.main_budget)) for table in group.tables
    )
    return fmean(cell.mean or 0 for cell in group_cells), average_over_corpora(gains) if has_gain else None


def _make_entry(table_rows: Sequence[tuple[Table, Row]], groups: Sequence[CorpusGroup]) -> OverviewEntry:
    first_table, first_row = table_rows[0]
    if first_row.is_control:
        # Gains are measured from each table's own control, whatever its version.
        version = [(table, row) for table, row in table_rows if row is table.control] or table_rows[:1]
    else:
        version = _select_version(table_rows)
    cells = {table.slug: row.cells[table.main_budget] for table, row in version}
    summaries = [_summarize_group(group, cells) for group in groups]
    title = format_with_settings(first_table.method_titles[first_row.record.method], first_row.record.method_changes)
    if sweep_sizes := sorted({cell.sweep_size for cell in cells.values()} - {0}):
        title += f" (best of {' or '.join(map(str, sweep_sizes))} on validation)"
    return OverviewEntry(
        method=first_row.record.method,
        title=title,
        is_control=first_row.is_control,
        cells=cells,
        means=[mean for mean, _ in summaries],
        gains=[gain for _, gain in summaries],
    )


def _rank_entries(entries: Sequence[OverviewEntry], metric: MetricSpec) -> list[OverviewEntry]:
    """A column's cells share their (fold, seed) pairs, so the order of the means is that of the paired gains."""

    def get_signed_means(entry: OverviewEntry) -> list[float]:
        return [-math.inf if mean is None else round(metric.sign * mean, 10) for mean in entry.means]

    scores = [get_signed_means(entry)[0] for entry in entries]
    ranked = [
        replace(entry, rank=1 + sum(other > score for other in scores)) if math.isfinite(score) else entry
        for entry, score in zip(entries, scores, strict=True)
    ]
    return sorted(ranked, key=lambda entry: ([-mean for mean in get_signed_means(entry)], entry.title.casefold()))


def _make_overview(tables: list[Table], slug: str) -> Overview:
    selected = _select_tables(tables)
    tables_by_role = group_by(selected, get_corpus_role)
    groups = [CorpusGroup(role, tables_by_role[role]) for role in GROUP_TITLES if role in tables_by_role]
    table_rows = [
        (table, row)
        for table in selected
        for row, cell in table.sort_column(table.main_budget)
        if not (cell.is_ablation and row.record.method_changes)
    ]
    entries = [
        _make_entry(rows, groups) for rows in group_by(table_rows, lambda pair: _get_entry_key(pair[1])).values()
    ]
    record = selected[0].first_record
    label_type = ", multi-label" if record.data.multi_label else ""
    return Overview(
        slug=slug,
        title=format_with_settings(f"{record.recipe} recipe{label_type}", record.recipe_changes),
        metric=selected[0].primary_metric,
        groups=groups,
        entries=_rank_entries(entries, selected[0].primary_metric),
        omitted_tables=[table for table in tables if not any(table is other for other in selected)],
    )


def _get_overview_key(table: Table) -> tuple[str, str, str, str, str, int]:
    record = table.first_record
    role = get_corpus_role(table)
    data_kind = role if role in {"user", "synthetic"} else ""
    label_type = "multi-label" if record.data.multi_label else ""
    return record.track, label_type, record.recipe, data_kind, format_settings(record.recipe_changes), record.protocol


def _get_overview_sort_key(overview: Overview) -> tuple[bool, bool, bool, bool, bool, int]:
    record = overview.tables[0].first_record
    cell_count = sum(len(entry.cells) for entry in overview.entries)
    group = record.data.synthetic, record.data.multi_label
    is_superseded = record.protocol < (get_bundled_protocol(record.recipe, record.track) or 0)
    return *group, bool(record.recipe_changes), record.recipe != DEFAULT_RECIPE, is_superseded, -cell_count


def make_overviews(tables: Sequence[Table]) -> list[Overview]:
    """One overview per recipe and set of recipe changes, over the `tables` that have budget columns and a score.

    Benchmark corpora, users' datasets and synthetic data never share one, nor do single-label and multi-label data.
    The default recipe's comes first, under its current protocol.
    """
    eligible = (table for table in tables if table.has_budget_columns and _get_comparable_keys(table))
    overviews: dict[str, Overview] = {}
    groups = group_by(eligible, _get_overview_key)
    for key in sorted(groups, key=lambda key: -key[-1]):
        # The latest protocol has the plain name.
        slug = slugify("-".join(filter(None, key[:-1]))).lower()
        if slug in overviews:
            slug += f"-{hash_json(key)[:8]}"
        overviews[slug] = _make_overview(groups[key], slug)
    return sorted(overviews.values(), key=_get_overview_sort_key)
