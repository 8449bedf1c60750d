"""Plots: their labels, the rows that they omit, and their SVG files."""

import html
import re
import shutil
import xml.etree.ElementTree as ET
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from helpers import make_record, run_command, save_record
from semibreve.leaderboard import charts, figures
from semibreve.leaderboard.costs import Costs
from semibreve.leaderboard.drawing import COLORS, FONT_SIZE, GREY, Line, Marker, Text, estimate_text_width
from semibreve.leaderboard.point_labels import Box
from semibreve.leaderboard.tables import make_tables
from semibreve.records.selection import select_records

NAMES = ["supervised", "a_method_with_a_very_long_name_that_no_column_can_hold", *(f"m{i}_match" for i in range(23))]


def make_table(names=NAMES, budgets=("10%",), **changes):
    generator = np.random.default_rng(0)
    for name in names:
        mean = generator.uniform(0.6, 0.8)
        seconds = generator.uniform(20, 200)
        for fold, labels in ((fold, labels) for fold in (1, 2, 3) for labels in budgets):
            accuracy = round(mean + generator.normal(0, 0.03), 2)
            save_record(make_record(name, accuracy, fold, labels=labels, folds=3, train_seconds=seconds, **changes))
    (table,) = make_tables(select_records())
    return table


def get_text_box(text):
    width = estimate_text_width(text.content)
    left = text.x - {"start": 0, "middle": width / 2, "end": width}[text.anchor]
    return Box(left, text.y - FONT_SIZE + 3, left + width, text.y + 2)


@pytest.mark.parametrize("width", [figures.NARROW_WIDTH, figures.WIDE_WIDTH])
def test_25_methods_have_whole_labels_that_neither_overlap_nor_leave_the_plot(width):
    table = make_table()
    plots = charts.make_table_plots(table, Costs())
    assert [plot.kind for plot in plots] == ["cost", "gains", "time"]
    for plot in plots:
        drawing = plot.draw(width)
        texts = [shape for shape in drawing.shapes if isinstance(shape, Text)]
        all_text = "".join(text.content for text in texts).replace(" ", "")
        assert all(row.title in all_text for row in table.rows if not (plot.kind == "gains" and row.is_control))
        boxes = list(map(get_text_box, texts))
        assert all(Box(-0.1, 0, width + 0.1, drawing.height).contains(box) for box in boxes)
        assert not any(one.intersects(other) for one, other in combinations(boxes, 2))


def test_a_scatter_plots_names_are_nearest_to_their_own_points():
    plot = charts.plot_score_vs_cost(make_table(), Costs())
    shapes = plot.draw(figures.WIDE_WIDTH).shapes
    markers = [shape[:2] for shape in shapes if isinstance(shape, Marker)]
    points = dict(zip((item.name for item in plot.items), markers, strict=True))
    labels = [shape for shape in shapes if isinstance(shape, Text) and shape.content in points]
    assert len(labels) > 10
    for label in labels:
        assert min(points, key=lambda name: get_text_box(label).get_distance(points[name])) == label.content


def test_error_bars_span_the_tables_intervals():
    table = make_table(NAMES[:2])
    gain = table.rows[1].cells["10%"].gain
    shapes = charts.plot_gains(table).draw(figures.WIDE_WIDTH).shapes
    ticks = [s for s in shapes if isinstance(s, Text) and s.anchor == "middle" and re.fullmatch(r"−?[\d.]+", s.content)]
    to_value = np.poly1d(np.polyfit([t.x for t in ticks], [float(t.content.replace("−", "-")) for t in ticks], 1))
    bar = next(shape for shape in shapes if isinstance(shape, Line) and shape.color == COLORS[0])
    assert [to_value(x) / 100 for x, _ in bar.points] == pytest.approx(gain.confidence_interval, abs=1e-3)


def test_every_row_is_in_each_plot_or_named_in_its_caption():
    save_record(make_record("one_fold", folds=3))
    save_record(make_record("crashed", folds=3, status="failed"))
    save_record(make_record("other_budget", folds=3, labels="50%"))
    for fold in (1, 2, 3):
        save_record(make_record("elsewhere", fold=fold, folds=3, device="Other CPU"))
    table = make_table(NAMES[:10], budgets=("10%", "25%"))
    plots = charts.make_table_plots(table, Costs())
    assert len(plots) == 4
    for plot in plots:
        shown = {mark.name for mark in getattr(plot, "items", None) or plot.series}
        omitted = " ".join(note for note in plot.notes if note.startswith("Not shown"))
        for row in table.rows:
            assert (row.title in shown) != (row.title in omitted) or (plot.kind == "gains" and row.is_control)


@pytest.mark.parametrize("scale", [1e-12, 1, -1e9, 1e307])
def test_each_logged_scalar_has_a_plot_on_its_own_scale(scale):
    name = "<b>&\x01$x$"
    curve = [
        {"step": step, "losses": {"loss": 1.0}, "logged": {name: scale * step} | ({"late": 2.0} if step > 2 else {})}
        for step in (1, 2, 3)
    ]
    (row,) = make_table(NAMES[:1], curve=curve).rows
    _, scalar, late = figures.make_cell_figures(row.cells["10%"])
    root = ET.fromstring(scalar.files[0][1])
    assert name.replace("\x01", "\N{REPLACEMENT CHARACTER}") in root.itertext()
    assert "<b>" not in scalar.html
    assert "<b>" in html.unescape(scalar.html)
    line = next(element for element in root if element.get("stroke") == COLORS[0])
    ys = [float(point.split(",")[1]) for point in line.get("points").split()]
    assert np.isfinite(ys).all()
    assert abs(ys[0] - ys[-1]) > 100 or scale == 1e307
    assert "<circle" in late.html


@pytest.mark.skipif(not shutil.which("rsvg-convert"), reason="needs rsvg-convert")
def test_converted_svg_files_show_their_lines_in_colour_on_white():
    table = make_table(NAMES[:3], budgets=("10%", "25%"))
    all_figures = [*figures.make_table_figures(table, Costs()), *figures.make_cell_figures(table.cells[0][1])]
    expected_colors = {"labels": [GREY, *COLORS[:2]], "time": [GREY, COLORS[0]]}
    assert len(all_figures) == 5
    for figure in all_figures:
        ((_, svg),) = figure.files
        assert not re.search(r"var\(|<style|currentColor|class=", svg)
        Path("plot.svg").write_text(svg)
        run_command("rsvg-convert", "--zoom=2", "--output=plot.png", "plot.svg")
        pixels = np.asarray(Image.open("plot.png").convert("RGBA")).reshape(-1, 4)
        assert (pixels == 255).all(1).mean() > 0.6
        assert 0.002 < (pixels[:, :3].max(1) < 80).mean() < 0.04
        for color in expected_colors.get(figure.name.rpartition("-")[2], COLORS[:1]):
            assert (pixels[:, :3] == list(bytes.fromhex(color[1:]))).all(1).sum() > 400


def test_a_clipped_error_bar_is_explained_and_a_gain_plot_never_clips():
    for index, name in enumerate(NAMES[:4]):
        for fold, accuracy in enumerate((0.1, 0.5, 0.9), 1):
            save_record(make_record(name, accuracy + index * fold / 100, fold, folds=3))
    (table,) = make_tables(select_records())
    assert "arrowhead" in charts.plot_score_vs_cost(table, Costs()).caption
    shapes = charts.plot_gains(table).draw(figures.WIDE_WIDTH).shapes
    caps = [shape for shape in shapes if isinstance(shape, Line) and len(shape.points) == 3]
    assert len(caps) == 6
    assert all(len({x for x, _ in cap.points}) == 1 for cap in caps)
