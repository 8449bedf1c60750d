"""The kinds of plot, and their layout at a given width. Text is wrapped, and never shortened or scaled."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

from semibreve.leaderboard.axes import Axis, make_linear_axis, make_log_axis
from semibreve.leaderboard.drawing import (
    COLORS,
    GREY,
    LINE_HEIGHT,
    Bitmap,
    Drawing,
    Line,
    Marker,
    Point,
    Rectangle,
    Shape,
    Text,
    estimate_text_width,
    wrap_text,
)
from semibreve.leaderboard.point_labels import Box, place_labels

GRID_OPACITY = 0.14
ZERO_LINE_OPACITY = 0.55
MARGIN = 4
CAP_LENGTH = 3
MAX_NAME_LINES = 3
#: The colour and dash pattern of each series, which also differ in greyscale. The first is the control's.
SERIES_STYLES = (
    (GREY, ()),
    *zip(COLORS, [(), (7, 3), (2, 3), (12, 3), (9, 3, 2, 3), (4, 4)], strict=True),
)
SPIKE_PIXELS_PER_SECOND = 320
MAX_SPIKE_PLOT_WIDTH = 4000


class Value(NamedTuple):
    mean: float
    #: The ends of its error bar.
    interval: tuple[float, float] | None = None


class Item(NamedTuple):
    """A named mark. `x` is used by scatter plots only, and `text` by row plots only."""

    name: str
    value: Value
    color: str
    x: float = 0
    text: str = ""


class Series(NamedTuple):
    name: str
    #: An index into `SERIES_STYLES`.
    style_index: int
    xs: Sequence[float]
    ys: Sequence[float]
    #: Parallel to `xs`. A series without them has no markers.
    intervals: Sequence[tuple[float, float] | None] = ()


@dataclass(frozen=True, kw_only=True)
class Plot(ABC):
    #: The suffix of its file name.
    kind: str
    title: str
    #: Sentences on its notation, and on the rows that it omits.
    notes: Sequence[str] = ()

    @property
    def caption(self) -> str:
        return " ".join([f"{self.title}.", *filter(None, self.notes)])

    @abstractmethod
    def draw(self, width: int) -> Drawing: ...


def get_visible_range(values: Sequence[Value]) -> list[float]:
    """A scatter plot's y range. Intervals far wider than the spread of the means are clipped, to keep them apart."""
    means = [value.mean for value in values]
    bounds = [bound for value in values for bound in value.interval or ()]
    spread = max(means) - min(means)
    # Many points need more of the height for their labels.
    reach = spread * max(0.3, 6 / len(means)) if len(means) > 2 and spread else math.inf
    return [max(min(means + bounds), min(means) - reach), min(max(means + bounds), max(means) + reach)]


def _draw_error_bar(
    axis: Axis, interval: tuple[float, float], position: float, style: Line, direction: Literal["x", "y"]
) -> Iterator[Shape]:
    """A bar along `axis`, at the pixel `position` across it. An end beyond the axis is an arrowhead, not a cap."""

    def make_line(*points: Point) -> Line:
        return style._replace(points=points if direction == "x" else [(across, along) for along, across in points])

    start, end = axis.to_pixels(interval)
    yield make_line((start, position), (end, position))
    for bound, pixel, other in ((interval[0], start, end), (interval[1], end, start)):
        is_clipped = not axis.low <= bound <= axis.high
        base = pixel + (5 if other > pixel else -5) if is_clipped else pixel
        yield make_line((base, position - CAP_LENGTH), (pixel, position), (base, position + CAP_LENGTH))


def _make_grid_line(value: float, start: Point, end: Point) -> Line:
    return Line([start, end], opacity=ZERO_LINE_OPACITY if value == 0 else GRID_OPACITY)


def _add_x_ticks(drawing: Drawing, axis: Axis, title: str) -> None:
    """Append the texts of `axis` below the drawing."""
    drawing.height += LINE_HEIGHT + MARGIN
    for value, text in axis.ticks:
        half_width = estimate_text_width(text) / 2
        x = min(max(axis.to_pixel(value), half_width), drawing.width - half_width)
        drawing.shapes.append(Text(x, drawing.height - 3, text, "middle"))
    drawing.height += 2
    half_width = min(estimate_text_width(title), drawing.width) / 2
    drawing.add_paragraph(title, min((axis.start + axis.end) / 2, drawing.width - half_width), "middle")
    drawing.height += MARGIN


def _draw_frame(
    width: int, height: float, x_axis: Axis, y_axis: Axis, x_title: str, y_title: str
) -> tuple[Drawing, Axis, Axis]:
    """Draw the grid, ticks and titles around a data area of `height` pixels. Return the axes in pixels too."""
    drawing = Drawing(width)
    drawing.add_paragraph(y_title, MARGIN)
    top = drawing.height + 12
    left = max(estimate_text_width(text) for _, text in y_axis.ticks) + 6 + MARGIN
    x_axis = x_axis.place_horizontally(left, width - 12)
    y_axis = replace(y_axis, start=top + height, end=top)
    for value, text in y_axis.ticks:
        y = y_axis.to_pixel(value)
        drawing.shapes += [_make_grid_line(value, (left, y), (x_axis.end, y)), Text(left - 6, y + 4, text, "end")]
    for x in x_axis.to_pixels(value for value, _ in x_axis.ticks):
        drawing.shapes.append(Line([(x, y_axis.start), (x, y_axis.start + 4)], opacity=ZERO_LINE_OPACITY))
    drawing.height = y_axis.start
    _add_x_ticks(drawing, x_axis, x_title)
    return drawing, x_axis, y_axis


def _add_key(drawing: Drawing, entries: Sequence[tuple[str, Line | None]]) -> None:
    """Append `entries` below the drawing, each a text and its sample line, in as many columns as fit."""
    indent = 34 if any(line for _, line in entries) else 0
    column_width = max((estimate_text_width(text) for text, _ in entries), default=0) + indent + 14
    column_count = max(1, min(len(entries), int((drawing.width - MARGIN) // column_width)))
    row_count = -(-len(entries) // column_count)
    top = drawing.height
    bottom = top
    for index, (text, line) in enumerate(entries):
        if index % row_count == 0:
            drawing.height = top
        x = MARGIN + index // row_count * column_width
        if line:
            y = drawing.height + LINE_HEIGHT / 2
            drawing.shapes.append(line._replace(points=[(x, y), (x + indent - 6, y)]))
        drawing.add_paragraph(text, x + indent, hanging_indent=0 if line else 16)
        bottom = max(bottom, drawing.height)
    drawing.height = bottom + MARGIN


@dataclass(frozen=True, kw_only=True)
class RowPlot(Plot):
    """One row per item, with its name on the left, and a bar or a marker with its error bar."""

    items: Sequence[Item]
    x_title: str
    has_bars: bool = False

    def draw(self, width: int) -> Drawing:
        name_width = min(max(estimate_text_width(item.name) for item in self.items), 0.39 * width)
        text_width = max(estimate_text_width(item.text) for item in self.items)
        # Long names on a narrow screen go above their marks, instead of in a column of many short lines.
        is_stacked = any(len(wrap_text(item.name, name_width)) > MAX_NAME_LINES for item in self.items)
        left = MARGIN if is_stacked else MARGIN + name_width + 10
        bounds = (bound for item in self.items for bound in (item.value.mean, *(item.value.interval or ())))
        axis = make_linear_axis([0, *bounds])
        axis = axis.place_horizontally(left, max(left + 40, width - MARGIN - text_width - 10))
        shapes: list[Shape] = []
        top: float = MARGIN
        for item in self.items:
            lines = wrap_text(item.name, width - 2 * MARGIN if is_stacked else name_width)
            row_height = LINE_HEIGHT * len(lines) + (24 if is_stacked else 6)
            y = top + (row_height - 12 if is_stacked else row_height / 2)
            name = Text(left + 2, top + 14, "") if is_stacked else Text(left - 10, top + 14, "", "end")
            shapes += [name._replace(y=name.y + LINE_HEIGHT * i, content=line) for i, line in enumerate(lines)]
            x = axis.to_pixel(item.value.mean)
            if self.has_bars:
                shapes.append(Rectangle(left, y - 7, max(x - left, 1), 14, item.color))
            else:
                shapes.append(Marker(x, y, item.color))
            if item.value.interval:
                style = Line([]) if self.has_bars else Line([], item.color, 1.5)
                shapes += _draw_error_bar(axis, item.value.interval, y, style, "x")
            shapes.append(Text(width - MARGIN, y + 4, item.text, "end"))
            top += row_height
        ticks = ((value, axis.to_pixel(value)) for value, _ in axis.ticks)
        drawing = Drawing(width, top, [*(_make_grid_line(value, (x, MARGIN), (x, top)) for value, x in ticks), *shapes])
        _add_x_ticks(drawing, axis, self.x_title)
        return drawing


@dataclass(frozen=True, kw_only=True)
class ScatterPlot(Plot):
    #: In order of priority for a label.
    items: Sequence[Item]
    x_title: str
    y_title: str
    has_log_x: bool = False
    #: The corners of a staircase, such as a Pareto front.
    steps: Sequence[Point] = ()

    def draw(self, width: int) -> Drawing:
        xs = [item.x for item in self.items]
        margin = (max(xs) - min(xs)) / 20
        drawing, x_axis, y_axis = _draw_frame(
            width,
            min(200 + 10 * len(self.items), 400),
            make_log_axis(xs) if self.has_log_x else make_linear_axis([min(xs) - margin, max(xs) + margin]),
            make_linear_axis(get_visible_range([item.value for item in self.items])),
            self.x_title,
            self.y_title,
        )
        corners = [(x_axis.to_pixel(x), y_axis.to_pixel(y)) for x, y in self.steps]
        if len(corners) > 1:
            drawing.shapes.append(Line(corners, COLORS[0], 1.5, dashes=(5, 3)))
        obstacles = [Box(x1, min(y1, y2), x2, max(y1, y2)) for (x1, y1), (x2, y2) in pairwise(corners)]
        if y_axis.low <= 0 <= y_axis.high:
            obstacles.append(Box(x_axis.start, y_axis.to_pixel(0), x_axis.end, y_axis.to_pixel(0)))
        points = [(x_axis.to_pixel(item.x), y_axis.to_pixel(item.value.mean)) for item in self.items]
        for item, (x, _) in zip(self.items, points, strict=True):
            if item.value.interval:
                drawing.shapes += _draw_error_bar(y_axis, item.value.interval, x, Line([], item.color, 1, 0.5), "y")
        drawing.shapes += [Marker(x, y, item.color) for item, (x, y) in zip(self.items, points, strict=True)]
        bounds = Box(x_axis.start, y_axis.end - 8, width - 1, y_axis.start + 4)
        labels, key_lines = place_labels(points, [item.name for item in self.items], bounds, obstacles)
        drawing.shapes += labels
        _add_key(drawing, [(line, None) for line in key_lines])
        return drawing


@dataclass(frozen=True, kw_only=True)
class LinePlot(Plot):
    series: Sequence[Series]
    x_axis: Axis
    x_title: str
    y_title: str
    height: int = 170

    def draw(self, width: int) -> Drawing:
        values = [function(series.ys) for series in self.series for function in (min, max)]
        values += [bound for series in self.series for interval in series.intervals for bound in interval or ()]
        drawing, x_axis, y_axis = _draw_frame(
            width, self.height, self.x_axis, make_linear_axis(values), self.x_title, self.y_title
        )
        key = []
        for index, series in enumerate(self.series):
            color, dashes = SERIES_STYLES[series.style_index]
            xs = x_axis.to_pixels(series.xs)
            if series.intervals:
                # Error bars at one x would hide each other.
                xs = [x + 4 * (index - (len(self.series) - 1) / 2) for x in xs]
            points = list(zip(xs, y_axis.to_pixels(series.ys), strict=True))
            line = Line(points, color, 2, dashes=dashes)
            drawing.shapes.append(line)
            key.append((series.name, line))
            for x, interval in zip(xs, series.intervals, strict=False):
                if interval:
                    drawing.shapes += _draw_error_bar(y_axis, interval, x, Line([], color, 1, 0.6), "y")
            if series.intervals or len(points) == 1:
                drawing.shapes += [Marker(x, y, color, 3) for x, y in points]
        _add_key(drawing, key)
        return drawing


@dataclass(frozen=True, kw_only=True)
class SpikePlot(Plot):
    """Emission times under a spectrogram. Its width follows from `seconds`, so that the phones stay legible."""

    seconds: float
    spectrogram_png: bytes
    #: Each row's name, and the time and phone of each of its spikes.
    rows: Sequence[tuple[str, Sequence[tuple[float, str]]]]

    def draw(self, width: int) -> Drawing:
        drawing = Drawing(min(max(width, round(self.seconds * SPIKE_PIXELS_PER_SECOND)), MAX_SPIKE_PLOT_WIDTH), 120)
        ticks = [(index / 2, f"{index / 2:g}") for index in range(int(2 * self.seconds) + 1)]
        axis = Axis(ticks, 0, self.seconds).place_horizontally(12, drawing.width - 12)
        drawing.shapes.append(Bitmap(axis.start, 0, axis.end - axis.start, drawing.height, self.spectrogram_png))
        for name, spikes in self.rows:
            drawing.height += 6
            drawing.add_paragraph(name, axis.start)
            # A phone that would overlap the previous one goes on a lower line.
            line_ends: list[float] = []
            for seconds, phone in sorted(spikes):
                x = axis.to_pixel(seconds)
                half_width = estimate_text_width(phone) / 2
                line_index = next((i for i, end in enumerate(line_ends) if end < x - half_width), len(line_ends))
                line_ends[line_index : line_index + 1] = [x + half_width + 1]
                drawing.shapes.append(Rectangle(x - 1, drawing.height + 2, 2, 12, COLORS[0]))
                drawing.shapes.append(Text(x, drawing.height + 27 + 13 * line_index, phone, "middle"))
            drawing.height += 17 + 13 * len(line_ends)
        for x in axis.to_pixels(value for value, _ in axis.ticks):
            drawing.shapes.append(Line([(x, 120), (x, drawing.height)], opacity=GRID_OPACITY))
        _add_x_ticks(drawing, axis, "Time, s")
        return drawing
