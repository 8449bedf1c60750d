"""Exports tables as a data frame, CSV, Markdown, LaTeX and terminal text. User-supplied names are escaped."""

__lazy_modules__ = ["pandas"]

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import pandas as pd

from semibreve.core.config import format_settings
from semibreve.core.formatting import FORMULA_PATTERN, format_table
from semibreve.leaderboard import formatting
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.costs import Costs
from semibreve.leaderboard.latex import LatexTable, join_floats, make_document
from semibreve.leaderboard.markup import MARKDOWN, Footnotes, escape_markdown
from semibreve.leaderboard.rows import Row
from semibreve.leaderboard.tables import Table
from semibreve.records.selection import Selection

RUN_COLUMNS = ["track", "dataset", "recipe", "method", "labels", "fold", "seed"]
RESULT_COLUMNS = [*RUN_COLUMNS, "metric", "value", "train_seconds", "device"]
METADATA_COLUMNS = ["settings", "status", "provenance", "terms", "entry", "key"]

#: A path relative to the site's root, and the file's content.
type File = tuple[str, str | bytes]


def make_results_frame(selection: Selection, *, scored: bool = True) -> pd.DataFrame:
    """One row per run and metric. With `scored=False`, one row per run that has no score."""
    rows = [
        (
            *(getattr(record, name) for name in RUN_COLUMNS),
            *(metric, value, record.train_seconds if scored else None, record.device),
            *(format_settings(record.recipe_changes | record.method_changes), record.status),
            *(
                "published" if record.key in selection.published else "local",
                record.table_key,
                record.entry,
                record.key,
            ),
        )
        for record in selection.records
        if record.is_scored == scored
        for metric, value in (record.metrics.items() if scored else [(None, None)])
    ]
    frame = pd.DataFrame(rows, columns=RESULT_COLUMNS + METADATA_COLUMNS).sort_values(
        [*RUN_COLUMNS, "settings", "key", "metric"]
    )
    return frame.reset_index(drop=True) if scored else frame[RUN_COLUMNS + METADATA_COLUMNS]


def to_csv(frame: pd.DataFrame) -> str:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula (CSV injection)."""
    text_columns = frame.select_dtypes(exclude="number").columns
    escaped = {name: frame[name].replace(FORMULA_PATTERN, "'", regex=True) for name in text_columns}
    return frame.assign(**escaped).to_csv(index=False, lineterminator="\n")


def _summarize_cell(cell: Cell) -> dict[str, object]:
    gain_low, gain_high = (cell.gain and cell.gain.confidence_interval) or (None, None)
    all_runs = cell.all_runs or cell
    return {
        "labels": cell.first_record.labels,
        "metric": cell.metric.name,
        "mean": cell.mean,
        "deviation": cell.std,
        "gain": cell.gain.mean if cell.gain else None,
        "gain_low": gain_low,
        "gain_high": gain_high,
        "tied_with_best": cell.is_tied,
        "folds": len(cell.fold_means),
        "runs": len(cell.compared_runs),
        "train_seconds": cell.train_seconds,
        "caveats": "; ".join(cell.caveats),
        "mean_all_runs": all_runs.mean,
        "gain_all_runs": all_runs.gain.mean if all_runs.gain else None,
    }


def make_table_frame(table: Table, costs: Costs | None = None) -> pd.DataFrame:
    """One row per cell and metric. `train_seconds` and `train_flops` are the costs that the table's page shows."""
    columns = {column.name: column for column in (costs or Costs()).get_columns(table)}
    times = columns.get("Time")
    flops = columns.get("Compute")
    return pd.DataFrame(
        [
            {"method": row.name}
            | _summarize_cell(metric_cell)
            | {
                "train_seconds": times.values.get(cell) if times else None,
                "hardware": times.hardware if times and cell in times.values else None,
                "train_flops": flops.values.get(cell) if flops else None,
                "title": row.title,
                "gain_over": table.control.name if table.control and metric_cell.gain else None,
            }
            for row, cell in chain.from_iterable(map(table.sort_column, table.budgets))
            for metric_cell in cell.by_metric.values()
        ]
    )


def make_corpus_frame(tables: Sequence[Table], costs: Costs) -> pd.DataFrame:
    """The frames of `tables`, after a column that names each one's dataset."""
    rows = [
        {"dataset": table.first_record.dataset} | row
        for table in tables
        for row in make_table_frame(table, costs).to_dict("records")
    ]
    return pd.DataFrame(rows)


def to_markdown(table: Table) -> str:
    footnotes = Footnotes(MARKDOWN)

    def format_row(row: Row, cell: Cell) -> list[str]:
        secondary_scores = [
            MARKDOWN.format_score(secondary) + footnotes.add_marks(table, secondary)
            for secondary in cell.secondary_cells
        ]
        name = escape_markdown(row.title) + footnotes.add_marks(table, cell)
        gain = escape_markdown(formatting.format_gain(cell))
        return [name, escape_markdown(cell.first_record.labels), MARKDOWN.format_score(cell), gain, *secondary_scores]

    primary_heading, *secondary_headings = (metric.heading for metric in table.metrics)
    header = list(
        map(escape_markdown, ["Method", "Labels", primary_heading, "Gain [95% interval]", *secondary_headings])
    )
    rows = [header, ["---", *["---:"] * (len(header) - 1)]]
    rows += [format_row(row, cell) for budget in table.budgets for row, cell in table.sort_column(budget)]
    sentences = [
        formatting.format_caption(table),
        *formatting.describe_shared_pairs(table),
        *formatting.format_legend(table),
        *formatting.get_warnings(table).values(),
        *table.notes,
        *footnotes.sentences,
    ]
    lines = [f"| {' | '.join(cells)} |" for cells in rows]
    return "\n".join([f"### {escape_markdown(table.title)}", "", *lines, "", escape_markdown(" ".join(sentences)), ""])


def to_latex(table: Table) -> str:
    """For `\\input`."""
    return join_floats(LatexTable([table], ["score", "gain"], table.title, table.slug).format_floats())


def export_table(table: Table, stem: str, costs: Costs | None = None) -> Iterator[File]:
    """Yield the whole of `table` in each format, under the path `stem`."""
    latex = to_latex(table)
    yield f"{stem}.csv", to_csv(make_table_frame(table, costs))
    yield f"{stem}.md", to_markdown(table)
    yield f"{stem}.tex", make_document(latex)
    yield f"{stem}-input.tex", latex


def to_text(table: Table, latex_path: Path, costs: Costs | None = None) -> str:
    cost_columns = (costs or Costs()).get_columns(table)[:1]
    secondary_metrics = [metric for metric in table.metrics[1:] if not metric.is_reference]
    rows = [
        [
            row.name,
            cell.first_record.labels,
            formatting.format_score(cell),
            "best" if cell.is_best else "tied" if cell.is_tied else "",
            formatting.format_gain(cell),
            *(formatting.format_score(cell.by_metric[metric]) for metric in secondary_metrics),
            *(column.format(column.values[cell]) if cell in column.values else "" for column in cost_columns),
            ", ".join(filter(None, [*cell.caveats, formatting.format_all_runs(cell)])),
        ]
        for budget in table.budgets
        for row, cell in table.sort_column(budget)
    ]
    header = ["Method", "Labels", table.primary_metric.heading, "", "Gain [95% interval]"]
    header += [*(metric.heading for metric in secondary_metrics), *(column.heading for column in cost_columns), ""]
    title = format_table([[table.title + "".join(f"; {label}" for label in formatting.get_warnings(table))]])
    return "\n".join(
        [title, format_table([header, *rows]), *formatting.describe_shared_pairs(table), f"In LaTeX: {latex_path}"]
    )
