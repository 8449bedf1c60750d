"""Leaderboard tables: the runs that are comparable, by method and label budget."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean

from semibreve.core.config import format_with_settings
from semibreve.core.fs import slugify
from semibreve.core.grouping import group_by
from semibreve.data.splits.budgets import ALL_LABELS, Budget
from semibreve.leaderboard.cells import NOT_COMPUTED, Cell
from semibreve.leaderboard.comparison import compare_column, rebase_gains
from semibreve.leaderboard.rows import Row, merge_provenances
from semibreve.leaderboard.sweeps import add_selected_rows, move_tuned_settings
from semibreve.leaderboard.titles import read_plugins, resolve_titles
from semibreve.planning.method_spec import MethodSpec
from semibreve.planning.recipes import DEFAULT_RECIPE
from semibreve.records.schema import Record
from semibreve.records.selection import Selection
from semibreve.tracks.metrics import MetricSpec
from semibreve.tracks.registry import TRACKS

# Above this ratio of the largest class's test clips to the smallest's, accuracy can hide a neglected class.
MAX_BALANCED_CLASS_RATIO = 1.5


@dataclass(frozen=True)
class Table:
    title: str
    #: Sorted by their scores at `main_budget`.
    rows: list[Row]
    #: The settings of sweeps that `rows` were selected from on validation. They are unranked.
    candidate_rows: list[Row]
    #: The one of `rows` that gains are measured from.
    control: Row | None
    budgets: list[str]
    #: The budget that has the most scored cells.
    main_budget: str
    records: list[Record]
    #: The primary metric first.
    metrics: list[MetricSpec]
    #: The hardware that the cells' `train_seconds` were measured on.
    hardware: str | None
    #: The display name of each method on the site, by its name.
    method_titles: Mapping[str, str]

    @property
    def first_record(self) -> Record:
        return self.records[0]

    @property
    def has_budget_columns(self) -> bool:
        return self.first_record.track_spec.leaderboard.columns == "budgets"

    @property
    def detail_metrics(self) -> list[MetricSpec]:
        """The metrics on a cell's page."""
        track = self.first_record.track_spec
        return list(dict.fromkeys([*self.metrics, *map(track.get_metric, track.leaderboard.detail_metrics)]))

    @property
    def primary_metric(self) -> MetricSpec:
        return self.metrics[0]

    @cached_property
    def slug(self) -> str:
        record = self.first_record
        return f"{slugify(record.dataset)}-{slugify(record.recipe)}-{record.table_key}"

    @property
    def filled_budgets(self) -> list[str]:
        """The budgets that have a cell."""
        return [budget for budget in self.budgets if _get_column(self.rows, budget)]

    @property
    def all_labels_cell(self) -> Cell | None:
        """The control's cell on all labels, unless that is the main budget."""
        budget = str(ALL_LABELS)
        return self.control.cells.get(budget) if self.control and budget != self.main_budget else None

    @property
    def provenance(self) -> str:
        return merge_provenances(row.provenance for row in self.rows)

    @cached_property
    def notes(self) -> list[str]:
        return sorted({note for record in self.records for note in record.notes})

    @cached_property
    def cells(self) -> list[tuple[Row, Cell]]:
        return [(row, row.cells[budget]) for row in self.rows for budget in self.budgets if budget in row.cells]

    def get_caveats(self, cell: Cell) -> list[str]:
        """The caveats to display. Those that apply to every metric are shown under the primary one only."""
        return [caveat for caveat in cell.caveats if cell.metric == self.primary_metric or NOT_COMPUTED in caveat]

    def sort_column(self, budget: str) -> list[tuple[Row, Cell]]:
        """The cells at `budget`, sorted by their scores at that budget."""
        rows = sorted(self.rows, key=lambda row: row.get_sort_key(budget))
        return [(row, row.cells[budget]) for row in rows if budget in row.cells]

    def with_reference(self, reference: Row) -> Table:
        """Return a copy whose gains are measured from the row `reference`. Scores and ranks are unchanged."""
        rows = [
            row.map_cells(lambda cell: rebase_gains(cell, reference.cells.get(cell.first_record.labels)))
            for row in self.rows
        ]
        return replace(self, rows=rows, control=rows[self.rows.index(reference)])


def _get_column(rows: Sequence[Row], budget: str) -> list[Cell]:
    return [row.cells[budget] for row in rows if budget in row.cells]


def _disambiguate_names(names: Sequence[str], keys: Sequence[str]) -> list[str]:
    counts = Counter(names)
    return [name if counts[name] == 1 else f"{name} [{key[:6]}]" for name, key in zip(names, keys, strict=True)]


def _disambiguate_rows(rows: Sequence[Row]) -> list[Row]:
    """Two versions of a method have the same name."""
    keys = [row.record.entry for row in rows]
    names = _disambiguate_names([row.name for row in rows], keys)
    titles = _disambiguate_names([row.title for row in rows], keys)
    return [replace(row, name=name, title=title) for row, name, title in zip(rows, names, titles, strict=True)]


def _make_row(records: list[Record], published_keys: set[str], metric: MetricSpec, titles: Mapping[str, str]) -> Row:
    latest = max(records, key=lambda record: record.ended)
    return Row(
        name=latest.row_name,
        title=format_with_settings(titles[latest.method], latest.method_changes),
        record=latest,
        cells={budget: Cell(runs, metric) for budget, runs in group_by(records, lambda record: record.labels).items()},
        provenance=merge_provenances("published" if record.key in published_keys else "local" for record in records),
    )


def _find_control(rows: Sequence[Row]) -> Row | None:
    """Of several versions of the control, the latest that has a score."""
    controls = (row for row in rows if row.is_control)
    return max(controls, key=lambda row: (row.has_score, row.record.ended), default=None)


def _compare_rows(rows: Sequence[Row], budgets: Sequence[str], metrics: Sequence[MetricSpec]) -> list[Row]:
    """Return `rows` with each cell compared within its column."""
    control = _find_control(rows)
    compared: dict[Cell, Cell] = {}
    for budget in budgets:
        column = _get_column(rows, budget)
        control_cell = control.cells.get(budget) if control else None
        compared.update(zip(column, compare_column(column, control_cell, metrics), strict=True))
    return [row.map_cells(compared.__getitem__) for row in rows]


def _select_hardware(rows: Sequence[Row]) -> str | None:
    """The hardware that most cells have runs on."""
    cells = (cell for row in rows for cell in row.cells.values())
    counts = Counter(hardware for cell in cells for hardware in {run.hardware for run in cell.scored_runs.values()})
    return max(sorted(counts), key=counts.__getitem__, default=None)


def _compute_train_seconds(cell: Cell, hardware: str | None) -> float | None:
    runs = [run for run in cell.candidates or cell.records if run.is_scored and run.hardware == hardware]
    costs = [run.total_train_seconds for run in runs if run.total_train_seconds is not None]
    # Selection on validation costs the training of every candidate.
    return fmean(costs) * max(1, len(cell.candidates) / len(cell.records)) if costs else None


def _has_uneven_classes(records: Sequence[Record]) -> bool:
    """Whether the test clips of all folds together are unevenly distributed over the classes."""
    clip_counts = Counter[str]()
    for record in {record.fold: record for record in records if record.per_class}.values():
        clip_counts.update({name: scores.clips for name, scores in record.per_class.items()})
    counts = [count for count in clip_counts.values() if count]
    return bool(counts) and max(counts) > MAX_BALANCED_CLASS_RATIO * min(counts)


def _select_metrics(records: list[Record]) -> list[MetricSpec]:
    """The track's primary metric, then those of its secondary metrics that any run has."""
    track = records[0].track_spec
    primary, *secondary = track.leaderboard.table_metrics
    if "macro_f1" in track.leaderboard.detail_metrics and _has_uneven_classes(records):
        secondary.append("macro_f1")
    recorded = {name for record in records if record.is_scored for name in record.metrics}
    return [track.get_metric(primary), *(track.get_metric(name) for name in secondary if name in recorded)]


def _select_main_budget(rows: Sequence[Row], budgets: Sequence[str]) -> str:
    """The budget with the most scored cells. A tie goes to the track's default budget, then to the smallest."""

    def get_fullness(budget: str) -> tuple[int, int, bool]:
        column = _get_column(rows, budget)
        is_default = budget == rows[0].record.track_spec.default_labels
        return sum(bool(cell.scored_runs) for cell in column), len(column), is_default

    return max(budgets, key=get_fullness)


def _make_table(
    records: list[Record], published_keys: set[str], plugins: Mapping[str, MethodSpec | None], titles: Mapping[str, str]
) -> Table:
    records = move_tuned_settings(records)
    records.sort(key=lambda record: (record.method, record.entry, record.fold, record.seed))
    budgets = list(map(str, sorted({ALL_LABELS, *map(Budget.parse, {record.labels for record in records})})))
    metrics = _select_metrics(records)
    groups = group_by(records, lambda record: (record.entry, record.method)).values()
    rows = [_make_row(group, published_keys, metrics[0], titles) for group in groups]
    if records[0].track_spec.leaderboard.columns == "budgets":
        rows = add_selected_rows(rows, titles)
    hardware = _select_hardware(rows)

    def annotate_cell(cell: Cell) -> Cell:
        plugin = plugins[cell.first_record.method]
        is_outdated = plugin is not None and plugin.key != cell.first_record.source
        return replace(cell, train_seconds=_compute_train_seconds(cell, hardware), is_outdated=is_outdated)

    rows = [row.map_cells(annotate_cell) for row in _compare_rows(_disambiguate_rows(rows), budgets, metrics)]
    shown_rows = [row for row in rows if not row.is_candidate]
    main_budget = _select_main_budget(shown_rows, budgets)
    return Table(
        title=records[0].table_name,
        rows=sorted(shown_rows, key=lambda row: row.get_sort_key(main_budget)),
        candidate_rows=sorted((row for row in rows if row.is_candidate), key=lambda row: row.name),
        control=_find_control(shown_rows),
        budgets=budgets,
        main_budget=main_budget,
        records=records,
        metrics=metrics,
        hardware=hardware,
        method_titles=titles,
    )


def _get_table_sort_key(table: Table) -> tuple[object, ...]:
    record = table.first_record
    group = record.data.synthetic, bool(record.recipe_changes), list(TRACKS).index(record.track)
    corpus = record.data.multi_label, record.data.title.casefold()
    return *group, *corpus, record.recipe != DEFAULT_RECIPE, table.title.casefold()


def make_tables(selection: Selection) -> list[Table]:
    """One table per `Record.table_key` in `selection`.

    Real data comes before synthetic, an unmodified recipe before its variants, and the default recipe first.
    """
    plugins = read_plugins(selection.records)
    groups = group_by(selection.records, lambda record: record.table_key)
    method_titles = resolve_titles(selection.records, plugins)
    tables = [_make_table(records, selection.published, plugins, method_titles) for records in groups.values()]
    titles = _disambiguate_names([table.title for table in tables], list(groups))
    return sorted(
        (replace(table, title=title) for table, title in zip(tables, titles, strict=True)), key=_get_table_sort_key
    )
