"""Data for the detail pages: method sources, confusion matrices, logs and gains between rows."""

import ast
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from operator import itemgetter
from pathlib import Path
from statistics import fmean

import numpy as np
from markupsafe import Markup

from semibreve.core.config import format_settings
from semibreve.core.grouping import group_by
from semibreve.core.paths import LOG
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.comparison import compute_gain
from semibreve.leaderboard.formatting import GainParts, format_gain_parts
from semibreve.leaderboard.rows import Row
from semibreve.leaderboard.statistics import compute_fold_means
from semibreve.leaderboard.tables import Table
from semibreve.leaderboard.titles import try_read_method
from semibreve.planning.method_spec import MethodSpec
from semibreve.records.redaction import redact_paths, redact_settings
from semibreve.records.schema import Record
from semibreve.tracks.base import TrackSpec
from semibreve.tracks.metrics import MetricSpec

MAX_LOG_LINES = 40
MAX_CONFUSION_CLASSES = 60
# Gains between all pairs of rows are quadratic in a table's size. Beyond this count, the last rows are no references.
MAX_REFERENCE_PAIRS = 10_000


@dataclass(frozen=True)
class MethodPage:
    name: str
    rows: list[tuple[Table, Row]]
    plugin: MethodSpec | None = None
    citation: str = ""
    description: str = ""
    has_changed: bool = False

    @property
    def title(self) -> str:
        return self.rows[0][0].method_titles[self.name]


def make_method_page(name: str, rows: list[tuple[Table, Row]], *, is_public: bool = False) -> MethodPage:
    """A method's file gives its citation in the module's docstring, and its description in the class's.

    With `is_public`, the page shows only code that produced one of `rows`, and no local path.
    """
    plugin = try_read_method(name)
    source_keys = {row.record.source for _, row in rows}
    if not plugin or (is_public and plugin.key not in source_keys):
        return MethodPage(name, rows)
    module = ast.parse(plugin.sources[name])
    classes = (node for node in module.body if isinstance(node, ast.ClassDef) and node.name == plugin.class_name)
    citation, description = (ast.get_docstring(node) or "" for node in (module, next(classes)))
    has_changed = source_keys != {plugin.key}
    if is_public:
        sources = {file: redact_paths(source) for file, source in plugin.sources.items()}
        plugin = replace(plugin, sources=sources, defaults=redact_settings(plugin.defaults))
        citation, description = map(redact_paths, (citation, description))
    return MethodPage(name, rows, plugin, citation, description, has_changed)


@dataclass(frozen=True)
class ClassRow:
    name: str
    clip_count: int
    precision: float
    recall: float
    f1: float
    #: The class's row of the confusion matrix. Empty if there are more than `MAX_CONFUSION_CLASSES` classes.
    confusion: list[int]


def _average_class_scores(cell: Cell) -> list[ClassRow]:
    """Each class's mean scores over the runs in `cell` whose test clips have it. `clip_count` is their total."""
    items = (item for run in cell.scored_runs.values() for item in run.per_class.items() if item[1].clips)
    rows = []
    for name, group in sorted(group_by(items, itemgetter(0)).items()):
        precision, recall, f1 = np.mean([(item.precision, item.recall, item.f1) for _, item in group], 0).tolist()
        rows.append(ClassRow(name, sum(item.clips for _, item in group), precision, recall, f1, []))
    return rows


def compute_class_rows(cell: Cell) -> list[ClassRow]:
    """Per-class metrics, from the sum of the confusion matrices of the runs in `cell`, if they are single-label."""
    if cell.first_record.data.multi_label:
        return _average_class_scores(cell)
    runs = [run for run in cell.scored_runs.values() if run.confusion]
    runs = [run for run in runs if list(run.per_class) == list(runs[0].per_class)]
    if not runs:
        return []
    matrix = np.array([run.confusion for run in runs], np.float64).sum(0)
    support = matrix.sum(1)
    predicted_counts = matrix.sum(0)
    scores = matrix.diagonal() / np.maximum([predicted_counts, support, (support + predicted_counts) / 2], 0.5)
    counts = [[int(count) for count in row] if len(matrix) <= MAX_CONFUSION_CLASSES else [] for row in matrix.tolist()]
    columns = runs[0].per_class, map(int, support.tolist()), *scores.tolist(), counts
    return [ClassRow(*values) for values in zip(*columns, strict=True)]


def render_heatmap_cells(row: ClassRow) -> Markup:
    """A template is several times slower on a large matrix. The HTML holds integers only, so it needs no escaping."""
    cells = (
        f'<td style="--percent:{100 * count // row.clip_count}">{count}</td>' if count else "<td></td>"
        for count in row.confusion
    )
    return Markup("".join(cells))


def compute_metric_means(track: TrackSpec, rows: Iterable[Mapping[str, float]]) -> dict[MetricSpec, float]:
    """The mean of each metric over the `rows` that have it."""
    items_by_name = group_by((item for row in rows for item in row.items()), itemgetter(0))
    return {track.get_metric(name): fmean(value for _, value in items) for name, items in items_by_name.items()}


def compute_breakdowns(cell: Cell) -> dict[str, dict[str, dict[MetricSpec, float]]]:
    """Metric means over the runs in `cell`, by breakdown title and row name."""
    track = cell.first_record.track_spec
    items_by_title = group_by(
        (item for run in cell.scored_runs.values() for item in run.breakdowns.items()), itemgetter(0)
    )
    return {
        title: {
            name: compute_metric_means(track, (rows[name] for _, rows in items if name in rows)) for name in items[0][1]
        }
        for title, items in items_by_title.items()
    }


def read_log_tail(record: Record) -> str:
    """For a local run only: a published record's `path` is untrusted."""
    path = Path(record.path, LOG)
    lines: Sequence[str] = path.read_text("utf-8", "replace").splitlines() if path.is_file() else []
    return redact_paths("\n".join(lines[-MAX_LOG_LINES:]))


def _format_gains(table: Table, reference: Row | None) -> dict[str, GainParts]:
    """The gains that `table` displays, measured from `reference`, by `get_gain_id`."""
    return {
        get_gain_id(table, row_index, metric_cell): format_gain_parts(gain, metric_cell.metric)
        for row_index, row in enumerate(table.rows)
        for budget, cell in row.cells.items()
        for metric_cell in ([cell] if table.has_budget_columns else cell.by_metric.values())
        if (gain := compute_gain(metric_cell, reference.cells.get(budget) if reference else None))
    }


def make_reference_menu(table: Table) -> list[dict[str, object]]:
    """The options of the "Gains against" menu, the baseline first: each has a `title` and its `gains`."""
    other_rows = [row for row in table.rows if row is not table.control and row.has_score]
    references = [("the baseline", table.control), *((row.title, row) for row in other_rows)]
    max_count = max(1, MAX_REFERENCE_PAIRS // len(table.cells))
    return [{"title": title, "gains": _format_gains(table, row)} for title, row in references[:max_count]]


def get_row_indices(table: Table) -> dict[str, int]:
    return {row.name: index for index, row in enumerate(table.rows)}


def get_gain_id(table: Table, row_index: int, cell: Cell) -> str:
    return f"{row_index}.{table.budgets.index(cell.first_record.labels)}.{table.metrics.index(cell.metric)}"


def compute_validation_mean(cell: Cell) -> float | None:
    values = {pair: run.validation_score or 0 for pair, run in cell.scored_runs.items()}
    return fmean(compute_fold_means(values).values()) if values else None


def format_swept_settings(record: Record, cell: Cell) -> str:
    """The values in `record`, defaults included, of the settings that any candidate of `cell` changes."""
    names = {name for candidate in cell.candidates for name in candidate.method_changes}
    settings = record.settings | record.method_changes
    return format_settings({name: settings[name] for name in names & settings.keys()}) or "defaults"
