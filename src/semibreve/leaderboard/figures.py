"""The site's figures: each plot as inline SVG for narrow and wide screens, and as a file to download."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from markupsafe import Markup

from semibreve.core.fs import hash_json, slugify
from semibreve.leaderboard import charts
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.costs import Costs
from semibreve.leaderboard.drawing import to_inline_svg, to_svg_file
from semibreve.leaderboard.plots import Plot, SpikePlot
from semibreve.leaderboard.ranking import Overview
from semibreve.leaderboard.tables import Table

# In pixels. The narrow layout fits a figure on a 390-pixel screen.
NARROW_WIDTH = 330
WIDE_WIDTH = 560


@dataclass(frozen=True)
class Figure:
    name: str
    caption: str
    html: Markup
    #: The path of each download, relative to the site's root, and its content.
    files: list[tuple[str, str | bytes]]


def _make_figure(stem: str, plot: Plot, *, is_responsive: bool = True) -> Figure:
    """With `is_responsive`, the figure has a narrow and a wide layout, and the style sheet shows one."""
    name = f"{stem}-{plot.kind}"
    drawing = plot.draw(NARROW_WIDTH)
    if is_responsive and not isinstance(plot, SpikePlot):
        html = to_inline_svg(drawing, plot.title, "plot narrow")
        drawing = plot.draw(WIDE_WIDTH)
        html += to_inline_svg(drawing, plot.title, "plot wide")
    else:
        html = to_inline_svg(drawing, plot.title, "plot")
    return Figure(name, plot.caption, Markup(html), [(f"plots/{name}.svg", to_svg_file(drawing, plot.caption))])


def make_table_figures(table: Table, costs: Costs) -> list[Figure]:
    return [_make_figure(table.slug, plot) for plot in charts.make_table_plots(table, costs)]


def make_cell_figures(cell: Cell) -> list[Figure]:
    return [_make_figure(cell.slug, plot, is_responsive=False) for plot in charts.plot_learning_curves(cell)]


def make_overview_figures(overview: Overview, costs: Costs) -> list[Figure]:
    plot = charts.plot_overview(overview, costs)
    return [_make_figure(f"overview-{hash_json(overview.slug)}", plot)] if plot else []


def make_paper_figures(tables: Sequence[Table], costs: Costs) -> list[Figure]:
    """The tagging paper's training-time figure for each corpus: measured, or else from the runs in `tables`."""
    plots = {
        measurements[0].table_title: charts.plot_paper_training_time(measurements)
        for measurements in charts.select_paper_measurements(costs)
    }
    for table in tables:
        if table.title not in plots and (plot := charts.plot_training_time(table, costs)):
            plots[table.title] = replace(plot, title=f"{table.title}. {plot.title}")
    return [_make_figure(f"{slugify(title).lower()}-{hash_json(title)}", plot) for title, plot in plots.items()]
