"""LaTeX tables with methods as rows, and corpora and budgets as columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched, groupby
from typing import Literal

from semibreve.core.grouping import group_by
from semibreve.leaderboard import formatting
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.markup import LATEX, Footnotes, escape_latex
from semibreve.leaderboard.rows import Row
from semibreve.leaderboard.tables import Table
from semibreve.tracks.metrics import MetricSpec

REQUIREMENTS_COMMENT = r"% Requires \usepackage{booktabs,graphicx}."
# A table that exceeds these limits continues in another float. Widths are in characters of \small type.
MAX_TABLE_WIDTH = 96
MAX_TABLE_LINES = 36
COLUMN_PADDING = 3
# A longer name is wrapped.
MAX_NAME_WIDTH = 34
NAME_COLUMN_EMS = 16

type Quantity = Literal["score", "gain"]


@dataclass(frozen=True)
class Column:
    table: Table
    budget: str
    metric: MetricSpec
    quantity: Quantity
    #: From the top. Adjacent columns merge equal headings, except the last.
    headings: Sequence[str]
    #: By row title.
    cells: Mapping[str, Cell]

    def format_plain(self, cell: Cell) -> str:
        return formatting.format_score(cell) if self.quantity == "score" else formatting.format_gain(cell)

    @property
    def width(self) -> int:
        return max(len(self.headings[-1]), *(len(self.format_plain(cell)) for cell in self.cells.values()))


def _make_columns(table: Table, quantities: Sequence[Quantity], corpus: Sequence[str]) -> Iterator[Column]:
    """For each budget that has cells: the primary metric's `quantities`, then the other metrics' scores."""
    primary, *secondary = table.metrics
    pairs: list[tuple[MetricSpec, Quantity]] = [(primary, quantity) for quantity in quantities]
    if "score" in quantities:
        pairs += [(metric, "score") for metric in secondary]
    for budget in table.budgets:
        for metric, quantity in pairs:
            cells = {row.title: cell.by_metric[metric] for row, cell in table.sort_column(budget)}
            heading = metric.heading if quantity == "score" else "Gain [95% interval]"
            headings = [budget] if table.has_budget_columns and len(pairs) == 1 else [budget, heading]
            if quantity == "gain":
                cells = {title: cell for title, cell in cells.items() if cell.gain}
            if cells:
                yield Column(table, budget, metric, quantity, [*corpus, *headings], cells)


def _compute_width(columns: Sequence[Column]) -> int:
    """A corpus's heading may be wider than its columns."""
    return sum(
        max(sum(column.width + COLUMN_PADDING for column in group), len(group[0].headings[0]) + COLUMN_PADDING)
        for group in group_by(columns, lambda column: column.table.slug).values()
    )


def _split_columns(columns: Sequence[Column], name_width: int) -> Iterator[list[Column]]:
    """Group `columns` into floats that fit the line. A corpus starts a new float, unless all its columns fit."""
    group: list[Column] = []

    def fits(added: Sequence[Column]) -> bool:
        return name_width + _compute_width([*group, *added]) <= MAX_TABLE_WIDTH

    for _, iterator in groupby(columns, lambda column: column.table.slug):
        table_columns = list(iterator)
        for index, column in enumerate(table_columns):
            if group and not fits([column] if index else table_columns):
                yield group
                group = []
            group.append(column)
    if group:
        yield group


def _format_header(columns: Sequence[Column]) -> Iterator[str]:
    depth = max(len(column.headings) for column in columns)
    paths = [(*column.headings[:-1], *[""] * (depth - len(column.headings))) for column in columns]
    for level in range(depth - 1):
        cells = []
        rules = []
        start = 2
        for path, group in groupby(path[: level + 1] for path in paths):
            count = len(list(group))
            cells.append(rf"\multicolumn{{{count}}}{{c}}{{{escape_latex(path[-1])}}}")
            if path[-1]:
                rules.append(rf"\cmidrule(lr){{{start}-{start + count - 1}}}")
            start += count
        yield " & ".join(["", *cells]) + r" \\"
        yield " ".join(rules)
    yield " & ".join(["Method", *(escape_latex(column.headings[-1]) for column in columns)]) + r" \\"


@dataclass(frozen=True)
class LatexTable:
    """One logical table, which becomes as many floats as it needs."""

    tables: Sequence[Table]
    quantities: Sequence[Quantity]
    title: str
    label: str
    #: Each table's heading, by its slug. Without them there is no row of corpora.
    corpus_titles: Mapping[str, str] = field(default_factory=dict)
    #: BibTeX keys by method name.
    citation_keys: Mapping[str, str] = field(default_factory=dict)
    #: BibTeX keys by table slug.
    corpus_keys: Mapping[str, Sequence[str]] = field(default_factory=dict)
    notes: Sequence[str] = ()

    def _get_rows(self) -> dict[str, Row]:
        """By title: in the order of the fullest table, and then of the others."""
        rows: dict[str, Row] = {}
        for table in sorted(self.tables, key=lambda table: -len(table.rows)):
            for row in table.rows:
                rows.setdefault(row.title, row)
        return rows

    def _format_name(self, row: Row) -> str:
        key = self.citation_keys.get(row.record.method)
        name = escape_latex(row.title) + (rf"~\cite{{{key}}}" if key else "")
        if len(row.title) <= MAX_NAME_WIDTH:
            return name
        return rf"\parbox[t]{{{NAME_COLUMN_EMS}em}}{{\raggedright\hangindent=1em {name}\strut}}"

    def _describe_notation(self, tables: Sequence[Table]) -> list[str]:
        if "score" not in self.quantities:
            metric = tables[0].primary_metric
            unit = {"%": " in percentage points", "": ""}.get(metric.unit, f" in {metric.unit}")
            references = " or ".join(dict.fromkeys(table.control.title for table in tables if table.control))
            return [
                f"Mean difference in test {metric.title}{unit} from {references} on the same labels, folds and seeds, "
                "with its 95% interval."
            ]
        sentences = [formatting.format_caption(table) for table in tables]
        sentences += [line for table in tables for line in formatting.format_legend(table)]
        return [line for line in dict.fromkeys(sentences) if "gain" in self.quantities or not line.startswith("A gain")]

    def _describe_limitations(self, tables: Sequence[Table]) -> list[str]:
        """Each distinct note once, after the corpora that it applies to."""
        corpora_by_note: dict[str, list[str]] = {}
        for table in tables:
            for note in [
                *formatting.describe_shared_pairs(table),
                *formatting.get_warnings(table).values(),
                *table.notes,
            ]:
                corpora_by_note.setdefault(note, []).append(self.corpus_titles.get(table.slug, ""))
        return [f"{', '.join(corpora)}: {note}" if any(corpora) else note for note, corpora in corpora_by_note.items()]

    def _format_float(self, columns: Sequence[Column], rows: Sequence[Row], index: int) -> str:
        footnotes = Footnotes(LATEX)

        def format_cell(column: Column, row: Row) -> str:
            if not (cell := column.cells.get(row.title)):
                return ""
            if column.quantity == "score":
                return LATEX.format_score(cell, footnotes.add_marks(column.table, cell))
            marks = "" if "score" in self.quantities else footnotes.add_marks(column.table, cell)
            return LATEX.append_marks(escape_latex(formatting.format_gain(cell)), marks)

        lines = (" & ".join([self._format_name(row), *(format_cell(c, row) for c in columns)]) + r" \\" for row in rows)
        body = "\n".join(lines)
        header = "\n".join(_format_header(columns))
        tables = list({column.table.slug: column.table for column in columns}.values())
        caption = " ".join([f"{self.title}{', continued' if index > 1 else ''}.", *self._describe_notation(tables)])
        notes = escape_latex(" ".join([*footnotes.sentences, *self._describe_limitations(tables), *self.notes]))
        sources = [
            rf"{escape_latex(self.corpus_titles[table.slug])}~\cite{{{','.join(keys)}}}"
            for table in tables
            if (keys := self.corpus_keys.get(table.slug))
        ]
        if sources:
            notes += f" Data: {'; '.join(sources)}."
        notes_line = (
            rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize\raggedright {notes}}}" + "\n" if notes else ""
        )
        return rf"""\begin{{table}}[htbp]
\centering\small
\setlength{{\tabcolsep}}{{7pt}}
\caption{{{escape_latex(caption)}}}
\label{{tab:{self.label}{f"-{index}" if index > 1 else ""}}}
\smallskip
\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{%
\begin{{tabular}}{{l{"r" * len(columns)}}}
\toprule
{header}
\midrule
{body}
\bottomrule
\end{{tabular}}}}
{notes_line}\end{{table}}
"""

    def format_floats(self) -> list[str]:
        """A float omits the rows that have no cell in its columns."""
        columns = [
            column
            for table in self.tables
            for column in _make_columns(
                table, self.quantities, [self.corpus_titles[table.slug]] if self.corpus_titles else []
            )
        ]
        rows = self._get_rows()
        longest_title = max(map(len, rows), default=0)
        rows_per_float = MAX_TABLE_LINES if longest_title <= MAX_NAME_WIDTH else MAX_TABLE_LINES // 2
        floats: list[str] = []
        for group in _split_columns(columns, min(longest_title + 4, MAX_NAME_WIDTH)):
            group_rows = [row for title, row in rows.items() if any(title in column.cells for column in group)]
            for batch in batched(group_rows, rows_per_float, strict=False):
                floats.append(self._format_float(group, batch, len(floats) + 1))
        return floats


def join_floats(floats: Sequence[str]) -> str:
    """A file for `\\input`. LaTeX can defer only so many floats, so a long series is flushed in batches."""
    batches = ("".join(batch) for batch in batched(floats, 12, strict=False))
    return f"{REQUIREMENTS_COMMENT}\n" + "\\clearpage\n".join(batches)


def make_document(body: str) -> str:
    return rf"""\documentclass{{article}}
\usepackage[T1]{{fontenc}}
\IfFileExists{{lmodern.sty}}{{\usepackage{{lmodern}}}}{{}}
\usepackage[margin=1in]{{geometry}}
\usepackage{{booktabs,graphicx}}
\begin{{document}}
{body.removeprefix(REQUIREMENTS_COMMENT).strip()}
\end{{document}}
"""
