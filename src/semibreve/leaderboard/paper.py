"""The files for a paper, under stable names: LaTeX tables and their references in `paper/`, and PDFs in `figures/`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from semibreve.core.config import format_settings, format_with_settings
from semibreve.core.errors import make_unknown_name_error
from semibreve.core.fs import hash_json, slugify
from semibreve.core.grouping import group_by
from semibreve.leaderboard import charts, exports
from semibreve.leaderboard.bibliography import Bibliography
from semibreve.leaderboard.costs import Costs
from semibreve.leaderboard.exports import File
from semibreve.leaderboard.figures import WIDE_WIDTH
from semibreve.leaderboard.latex import LatexTable, join_floats, make_document
from semibreve.leaderboard.markup import escape_latex
from semibreve.leaderboard.plots import Plot, SpikePlot
from semibreve.leaderboard.ranking import make_overviews
from semibreve.leaderboard.tables import Table

FIGURES_PER_FLUSH = 6


def _make_stems(names: Mapping[str, str]) -> dict[str, str]:
    """File names for the values of `names`. Those that would be equal end in a hash of their keys."""
    stems = {key: slugify(name).lower() for key, name in names.items()}
    counts = Counter(stems.values())
    return {key: stem if counts[stem] == 1 else f"{stem}-{hash_json(key)[:6]}" for key, stem in stems.items()}


def _get_recipe_name(table: Table) -> str:
    record = table.first_record
    return " ".join(filter(None, [record.track, record.recipe, format_settings(record.recipe_changes)]))


def rebase_tables(tables: Sequence[Table], reference_name: str) -> list[Table]:
    """Those of `tables` that have the row of this name or title, with their gains measured from it."""
    rebased = [
        table.with_reference(reference)
        for table in tables
        if (reference := next((row for row in table.rows if reference_name in {row.name, row.title}), None))
    ]
    if not rebased:
        raise make_unknown_name_error("row", reference_name, {row.name for table in tables for row in table.rows})
    return rebased


def _get_corpus_titles(tables: Sequence[Table]) -> dict[str, str]:
    """By table slug. Two versions of one corpus differ by the start of their table keys."""
    counts = Counter(table.first_record.data.title for table in tables)
    return {
        table.slug: title if counts[title] == 1 else f"{title} [{table.first_record.table_key[:6]}]"
        for table in tables
        for title in [table.first_record.data.title]
    }


def _export_recipe(
    stem: str, tables: Sequence[Table], gain_tables: Sequence[Table], costs: Costs, bibliography: Bibliography
) -> Iterator[File]:
    """The scores and the gains of one recipe's `tables`."""
    record = tables[0].first_record
    title = format_with_settings(f"{record.track.capitalize()}, {record.recipe} recipe", record.recipe_changes)
    corpus_titles = _get_corpus_titles(tables)
    citation_keys = bibliography.add_methods(row for table in tables for row in table.rows)
    corpus_keys = {table.slug: bibliography.add_corpus(table.first_record.data.citation) for table in tables}
    scores = LatexTable(tables, ["score"], title, stem, corpus_titles, citation_keys, corpus_keys)
    yield f"paper/{stem}.tex", join_floats(scores.format_floats())
    gain_slugs = {table.slug for table in gain_tables}
    omitted = ", ".join(title for slug, title in corpus_titles.items() if slug not in gain_slugs)
    notes = [f"Not shown, for lack of the reference row: {omitted}."] if omitted else []
    gains = LatexTable(gain_tables, ["gain"], title, f"{stem}-gains", corpus_titles, citation_keys, corpus_keys, notes)
    if floats := gains.format_floats():
        yield f"paper/{stem}-gains.tex", join_floats(floats)
        yield f"paper/{stem}-gains.csv", exports.to_csv(exports.make_corpus_frame(gain_tables, costs))


def _make_plots(tables: Sequence[Table], gain_tables: Sequence[Table], costs: Costs) -> Iterator[tuple[str, str, Plot]]:
    """Yield the file stem, the subject and the plot of each figure."""
    for overview in make_overviews(tables):
        if len(overview.groups[0].tables) > 1 and (plot := charts.plot_overview(overview, costs)):
            yield f"{overview.slug}-overview", overview.title.capitalize(), plot
    stems = _make_stems({table.slug: f"{table.first_record.dataset} {_get_recipe_name(table)}" for table in tables})
    gain_plots = {table.slug: charts.plot_gains(table) for table in gain_tables}
    for table in tables:
        # Spikes need more than a page's width.
        plots = [p for p in charts.make_table_plots(table, costs) if p.kind != "gains" and not isinstance(p, SpikePlot)]
        for plot in filter(None, [*plots, gain_plots.get(table.slug)]):
            yield f"{stems[table.slug]}-{plot.kind}", table.title, plot
    measured = {group[0].table_title: group for group in charts.select_paper_measurements(costs)}
    for title, stem in _make_stems({title: title for title in measured}).items():
        yield f"{stem}-training-time", "", charts.plot_paper_training_time(measured[title])


def _format_figure(stem: str, subject: str, plot: Plot) -> str:
    caption = escape_latex(f"{subject}. {plot.caption}" if subject else plot.caption)
    return rf"""\begin{{figure}}[htbp]
\centering
\resizebox{{!}}{{\ifdim\height>0.8\textheight 0.8\textheight\else\height\fi}}{{%
\includegraphics{{../figures/{stem}.pdf}}}}
\caption{{{caption}}}
\label{{fig:{stem}}}
\end{{figure}}
"""


def export_paper(
    tables: Sequence[Table], costs: Costs, *, against: str | None = None, with_pdf: bool = False
) -> Iterator[File]:
    """Yield the files for a paper. `paper/main.tex` is a document that includes all the others.

    Gains are measured from the row named `against`, by default each table's control. `with_pdf` adds the figures.
    """
    tables = [table for table in tables if any(row.has_score for row in table.rows)]
    gain_tables = tables if against is None else rebase_tables(tables, against)
    if not tables:
        return
    bibliography = Bibliography()
    body = []
    groups = group_by(tables, _get_recipe_name)
    gain_groups = group_by(gain_tables, _get_recipe_name)
    for name, stem in _make_stems({name: name for name in groups}).items():
        for path, content in _export_recipe(stem, groups[name], gain_groups.get(name, []), costs, bibliography):
            yield path, content
            if path.endswith(".tex"):
                body.append(rf"\input{{{path.removeprefix('paper/')}}}")
        body.append(r"\clearpage")
    if with_pdf:
        from semibreve.leaderboard.pdf import to_pdf

        for index, (stem, subject, plot) in enumerate(_make_plots(tables, gain_tables, costs), 1):
            yield f"figures/{stem}.pdf", to_pdf(plot.draw(WIDE_WIDTH), plot.title)
            body.append(_format_figure(stem, subject, plot))
            if index % FIGURES_PER_FLUSH == 0:
                body.append(r"\clearpage")
    yield "paper/references.bib", bibliography.to_bibtex()
    references = [r"\clearpage", r"\bibliographystyle{unsrt}", r"\bibliography{references}"]
    yield "paper/main.tex", make_document("\n".join(chain(body, references if bibliography.entries else [])))
