"""Selects the data of each plot from the tables. A plot's notes name every row that it omits."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import batched, pairwise
from operator import attrgetter
from statistics import geometric_mean

from semibreve.core.formatting import format_count
from semibreve.core.grouping import group_by
from semibreve.data.splits.budgets import ALL_LABELS
from semibreve.leaderboard import media
from semibreve.leaderboard.axes import Axis, make_linear_axis
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.costs import TIME_UNITS, CostColumn, Costs, Unit, describe_measurements
from semibreve.leaderboard.drawing import COLORS, GREY, Point
from semibreve.leaderboard.formatting import format_budget
from semibreve.leaderboard.plots import (
    SERIES_STYLES,
    Item,
    LinePlot,
    Plot,
    RowPlot,
    ScatterPlot,
    Series,
    SpikePlot,
    Value,
    get_visible_range,
)
from semibreve.leaderboard.ranking import Overview, OverviewEntry
from semibreve.leaderboard.rows import Row
from semibreve.leaderboard.statistics import Difference
from semibreve.leaderboard.tables import Table
from semibreve.records.costs import RunCost
from semibreve.tracks.metrics import MetricSpec
from semibreve.tracks.registry import TRACKS

MAX_ITEMS = 40
MAX_SPIKE_ROWS = 16
MAX_NAMED_OMISSIONS = 25
MAX_LOGGED_PLOTS = 12
PERCENT_AXIS = make_linear_axis([0, 100])
PARETO_NOTE = "The dashed line is the Pareto front: no plotted method is both cheaper and better than one on it."
TRIAL_RANGE_NOTE = "Error bars span the fastest and the slowest trial."


def _describe_omitted(names: Iterable[str], reason: str) -> str:
    if not (names := list(names)):
        return ""
    remainder = f", and {len(names) - MAX_NAMED_OMISSIONS:,} more" if len(names) > MAX_NAMED_OMISSIONS else ""
    return f"Not shown, {reason}: {', '.join(names[:MAX_NAMED_OMISSIONS])}{remainder}."


def _limit_items(items: Sequence[Item]) -> tuple[Sequence[Item], str]:
    return items[:MAX_ITEMS], _describe_omitted((item.name for item in items[MAX_ITEMS:]), "for lack of space")


def _describe_clipping(values: Sequence[Value]) -> str:
    axis = make_linear_axis(get_visible_range(values))
    is_clipped = any(not axis.low <= bound <= axis.high for value in values for bound in value.interval or ())
    return "An arrowhead marks a bar that continues beyond the axis." if is_clipped else ""


def _get_color(*, is_control: bool) -> str:
    return GREY if is_control else COLORS[0]


def _get_score(cell: Cell) -> Value:
    mean = cell.metric.scale * (cell.mean or 0)
    if cell.std is None:
        return Value(mean)
    return Value(mean, (mean - cell.metric.scale * cell.std, mean + cell.metric.scale * cell.std))


def _describe_std(cells: Iterable[Cell]) -> str:
    if not (cells := [cell for cell in cells if cell.std is not None]):
        return "Each score is from one run, so it has no error bar."
    sampling_unit = "folds" if any(len(cell.fold_means) > 1 for cell in cells) else "seeds"
    return f"Error bars are ± one standard deviation over {sampling_unit}."


def _get_gain(gain: Difference, metric: MetricSpec) -> Value:
    interval = gain.confidence_interval
    return Value(metric.scale * gain.mean, interval and (metric.scale * interval[0], metric.scale * interval[1]))


def _format_gain_heading(metric: MetricSpec) -> str:
    unit = "percentage points" if metric.unit == "%" else metric.unit
    return f"{metric.title} difference{f', {unit}' if unit else ''}"


def _describe_budget(table: Table) -> str:
    return f" with {format_budget(table.main_budget)}" if len(table.budgets) > 1 else ""


def _get_scored_column(table: Table) -> tuple[list[tuple[Row, Cell]], str]:
    """The rows that have a score at the main budget, and a note on the others."""
    column = [(row, cell) for row, cell in table.sort_column(table.main_budget) if cell.mean is not None]
    names = {row.name for row, _ in column}
    omitted = (row.title for row in table.rows if row.name not in names)
    return column, _describe_omitted(omitted, f"for lack of a score{_describe_budget(table)}")


def _is_comparable(cell: Cell) -> bool:
    """Whether `cell` is on the same folds and seeds as the rest of its column. An ablation is, though unranked."""
    return cell.shared_pairs is not None and cell.has_all_scores


def _split_comparable(column: Sequence[tuple[Row, Cell]]) -> tuple[list[tuple[Row, Cell]], str]:
    omitted = (row.title for row, cell in column if not _is_comparable(cell))
    note = _describe_omitted(omitted, "for lack of some folds or seeds")
    return [(row, cell) for row, cell in column if _is_comparable(cell)], note


def plot_gains(table: Table) -> Plot | None:
    column, unscored_note = _get_scored_column(table)
    column, incomplete_note = _split_comparable([(row, cell) for row, cell in column if row is not table.control])
    metric = table.primary_metric
    items, limit_note = _limit_items(
        [
            Item(row.title, _get_gain(cell.gain, metric), COLORS[0], text=metric.format_value(cell.gain.mean, "+"))
            for row, cell in column
            if cell.gain
        ]
    )
    if not items or not table.control:
        return None
    values = [item.value for item in items]
    return RowPlot(
        kind="gains",
        title=f"{metric.title} relative to {table.control.title}{_describe_budget(table)}",
        notes=[
            "Error bars are 95% intervals of the paired difference." if any(v.interval for v in values) else "",
            "" if metric.higher_is_better else "Lower is better.",
            _describe_omitted((row.title for row, cell in column if not cell.gain), "for lack of paired runs"),
            *(unscored_note, incomplete_note, limit_note),
        ],
        items=items,
        x_title=_format_gain_heading(metric),
    )


def _make_time_items(
    timings: Iterable[tuple[str, Value, bool]], unit: Unit, reference_seconds: float | None
) -> list[Item]:
    """Bars from each name, time in seconds and control flag, shortest first."""
    items = []
    for name, (seconds, interval), is_control in sorted(timings, key=lambda timing: timing[1].mean):
        ratio = f" ({seconds / reference_seconds:,.1f}×)" if reference_seconds else ""
        bounds = (interval[0] / unit.size, interval[1] / unit.size) if interval and interval[0] < interval[1] else None
        value = Value(seconds / unit.size, bounds)
        items.append(Item(name, value, _get_color(is_control=is_control), text=unit.format(seconds) + ratio))
    return items


def plot_training_time(table: Table, costs: Costs) -> Plot | None:
    """Each row's training time, and that of the control on all labels."""
    times = next((column for column in costs.get_columns(table) if column.hardware), None)
    column, unscored_note = _get_scored_column(table)
    if not times:
        return None
    timed = [(row.title, cell, row is table.control) for row, cell in column if cell in times.values]
    reference = table.control.cells.get(table.budgets[-1]) if table.control else None
    reference_seconds = times.values.get(reference) if reference else None
    title = f"Training time of one run{_describe_budget(table)}"
    if any(cell.first_record.teachers for _, cell, _ in timed):
        title += ", with its teachers"
    if table.control and reference and reference_seconds:
        reference_name = table.control.title + (", all labels" if len(table.budgets) > 1 else "")
        title += f", and its ratio to that of {reference_name}"
        timed = [entry for entry in timed if entry[1] is not reference] + [(reference_name, reference, True)]
    if len(timed) < 2:
        return None
    timings = ((name, Value(times.values[cell], times.ranges.get(cell)), flag) for name, cell, flag in timed)
    items, limit_note = _limit_items(_make_time_items(timings, times.unit, reference_seconds))
    untimed = (row.title for row, cell in column if cell not in times.values)
    return RowPlot(
        kind="time",
        title=title,
        notes=[
            times.description,
            TRIAL_RANGE_NOTE if any(item.value.interval for item in items) else "",
            *(_describe_omitted(untimed, "for lack of a time on that machine"), unscored_note, limit_note),
        ],
        items=items,
        x_title=times.heading,
        has_bars=True,
    )


def plot_paper_training_time(measurements: Sequence[RunCost]) -> Plot:
    """The tagging paper's comparison of training times, from the measurements of one table on one machine."""
    all_labels = str(ALL_LABELS)
    reference = next((cost for cost in measurements if cost.is_control and cost.labels == all_labels), None)
    unit = Unit.select(TIME_UNITS, (cost.seconds for cost in measurements))
    timings = (
        (f"{cost.row_title}, {cost.labels}", Value(cost.seconds, (cost.min_seconds, cost.max_seconds)), cost.is_control)
        for cost in measurements
    )
    items, limit_note = _limit_items(_make_time_items(timings, unit, reference.seconds if reference else None))
    title = f"{measurements[0].table_title}: training time of one run, by share of labels"
    return RowPlot(
        kind="training-time",
        title=title + (f", and its ratio to that of {reference.row_title} with all labels" if reference else ""),
        notes=[
            describe_measurements(measurements),
            TRIAL_RANGE_NOTE if any(item.value.interval for item in items) else "",
            limit_note,
        ],
        items=items,
        x_title=f"Time, {unit.symbol}",
        has_bars=True,
    )


def select_paper_measurements(costs: Costs) -> list[list[RunCost]]:
    """For each public corpus under the tagging paper's recipe, the fullest and latest side-by-side measurement."""
    timed_recipes = {(name, track.leaderboard.timed_recipe) for name, track in TRACKS.items()}
    paper_costs = (
        cost for cost in costs.measurements if (cost.track, cost.recipe) in timed_recipes and cost.table_title
    )
    selected = []
    for _, table_costs in sorted(group_by(paper_costs, attrgetter("table_title")).items()):
        sessions = group_by(table_costs, attrgetter("started", "hardware")).values()
        session = max(sessions, key=lambda group: (len({cost.row_title for cost in group}), group[0].started))
        # A cell is measured twice if its published records are older than the suite's plan.
        by_currency = sorted(session, key=attrgetter("is_outdated"), reverse=True)
        cells = {(cost.row_title, cost.labels): replace(cost, is_outdated=False) for cost in by_currency}
        if len(cells) > 1:
            selected.append(list(cells.values()))
    return selected


def _plot_against_cost(
    items: Sequence[Item], metric: MetricSpec, *, title: str, notes: Sequence[str], x_title: str, y_title: str
) -> Plot:
    """A scatter plot with its Pareto front. The control and then the front get their labels first."""
    front: list[Item] = []
    for item in sorted(items, key=lambda item: (item.x, -metric.sign * item.value.mean)):
        if not front or metric.sign * (item.value.mean - front[-1].value.mean) > 0:
            front.append(item)
    steps: list[Point] = [(front[0].x, front[0].value.mean)]
    for previous, item in pairwise(front):
        steps += [(item.x, previous.value.mean), (item.x, item.value.mean)]
    items, limit_note = _limit_items(sorted(items, key=lambda item: (item.color != GREY, item not in front)))
    clipping_note = _describe_clipping([item.value for item in items])
    return ScatterPlot(
        kind="cost",
        title=title,
        notes=[notes[0], clipping_note, PARETO_NOTE if len(front) > 1 else "", *notes[1:], limit_note],
        items=items,
        x_title=f"{x_title} (log scale)",
        y_title=y_title,
        has_log_x=True,
        steps=steps,
    )


def plot_score_vs_cost(table: Table, costs: Costs) -> Plot | None:
    """Against time, unless more rows have a FLOP count."""
    column, unscored_note = _get_scored_column(table)
    column, incomplete_note = _split_comparable(column)
    cost = max(costs.get_columns(table), key=lambda c: sum(cell in c.values for _, cell in column), default=None)
    if not cost:
        return None
    items = [
        Item(row.title, _get_score(cell), _get_color(is_control=row is table.control), value / cost.unit.size)
        for row, cell in column
        if (value := cost.values.get(cell))
    ]
    if len(items) < 2:
        return None
    metric = table.primary_metric
    notes = [
        _describe_std(cell for _, cell in column),
        cost.description,
        _describe_omitted((row.title for row, cell in column if cell not in cost.values), "for lack of that cost"),
        _describe_omitted((row.title for row, cell in column if cost.values.get(cell) == 0), "as it has no training"),
        *(unscored_note, incomplete_note),
    ]
    title = f"{metric.title} against training cost{_describe_budget(table)}"
    return _plot_against_cost(items, metric, title=title, notes=notes, x_title=cost.heading, y_title=metric.heading)


def plot_score_vs_labels(table: Table) -> Plot | None:
    cells_by_row = [
        (
            row,
            [(index, cell) for index, cell in enumerate(map(row.cells.get, table.budgets)) if cell and cell.is_ranked],
        )
        for row in table.rows
    ]
    curves = [(row, cells) for row, cells in cells_by_row if len(cells) > 1]
    if all(row is table.control for row, _ in curves):
        return None
    first_style = 0 if curves[0][0] is table.control else 1
    shown = curves[: len(SERIES_STYLES) - first_style]
    series = []
    for style_index, (row, cells) in enumerate(shown, first_style):
        scores = [_get_score(cell) for _, cell in cells]
        means = [score.mean for score in scores]
        series.append(Series(row.title, style_index, [x for x, _ in cells], means, [s.interval for s in scores]))
    unranked = (
        f"{row.title} at {budget}"
        for row, _ in shown
        for budget, cell in row.cells.items()
        if cell.scored_runs and not cell.is_ranked
    )
    metric = table.primary_metric
    return LinePlot(
        kind="labels",
        title=f"{metric.title} against the label budget",
        notes=[
            _describe_std(cell for _, cells in shown for _, cell in cells),
            _describe_omitted((row.title for row, _ in curves[len(shown) :]), "for lack of space"),
            _describe_omitted((row.title for row, cells in cells_by_row if len(cells) < 2), "for lack of two budgets"),
            _describe_omitted(unranked, "as unranked"),
        ],
        series=series,
        x_axis=Axis(list(enumerate(table.budgets)), -0.4, len(table.budgets) - 0.6),
        x_title="Labels",
        y_title=metric.heading,
        height=260,
    )


def plot_f1_vs_delay(table: Table) -> Plot | None:
    f1, delay = map(table.first_record.track_spec.get_metric, ("f1", "delay_ms"))
    if not {f1, delay} <= {*table.metrics}:
        return None
    column, unscored_note = _get_scored_column(table)
    items = []
    omitted = []
    for row, cell in column:
        delay_cell = cell.by_metric[delay]
        f1_cell = cell.by_metric[f1]
        if delay_cell.mean is None or f1_cell.mean is None:
            omitted.append(row.title)
        else:
            color = COLORS[0] if cell.first_record.settings.get("network") == "unigru" else GREY
            items.append(Item(row.title, _get_score(f1_cell), color, _get_score(delay_cell).mean))
    shown_items, limit_note = _limit_items(items)
    if not items:
        return None
    return ScatterPlot(
        kind="delay",
        title=f"F1 against delay{_describe_budget(table)}",
        notes=[
            "Grey networks need the whole utterance, so they cannot stream.",
            _describe_std(cell.by_metric[f1] for _, cell in column),
            _describe_clipping([item.value for item in shown_items]),
            *(_describe_omitted(omitted, "for lack of an F1 or a delay"), unscored_note, limit_note),
        ],
        items=shown_items,
        x_title=delay.heading,
        y_title=f1.heading,
    )


def plot_spikes(table: Table) -> Plot | None:
    """Each network's CTC spike times on one common test utterance."""
    column, unscored_note = _get_scored_column(table)
    pictures = {row.title: picture for row, cell in column if (picture := cell.first_record.picture)}
    if not pictures:
        return None
    utterance = next(iter(pictures.values()))
    rows = [(title, picture.spikes) for title, picture in pictures.items() if picture.text == utterance.text]
    titles = dict(rows)
    return SpikePlot(
        kind="spikes",
        title=f"Each network's CTC spikes, below the log-mel spectrogram of the test utterance “{utterance.text}”",
        notes=[
            _describe_omitted(
                (row.title for row, _ in column if row.title not in titles), "for lack of that utterance"
            ),
            _describe_omitted((title for title, _ in rows[MAX_SPIKE_ROWS:]), "for lack of space"),
            unscored_note,
        ],
        seconds=utterance.seconds,
        spectrogram_png=media.encode_picture(utterance),
        rows=rows[:MAX_SPIKE_ROWS],
    )


def make_table_plots(table: Table, costs: Costs) -> list[Plot]:
    """The most informative first."""
    plots = [
        plot_f1_vs_delay(table),
        plot_score_vs_cost(table, costs),
        plot_gains(table),
        plot_training_time(table, costs),
        plot_score_vs_labels(table),
        plot_spikes(table),
    ]
    return [plot for plot in plots if plot]


def _compute_cost_ratios(overview: Overview, columns: Sequence[CostColumn]) -> dict[str, float]:
    """By entry title, the geometric mean over the first group's corpora of its cost divided by the control's."""

    def compute_ratio(entry: OverviewEntry, table: Table, column: CostColumn) -> float:
        cell = entry.cells.get(table.slug)
        control = table.control and table.control.cells.get(table.main_budget)
        if not (cell and control and column.values.get(control)):
            return 0
        return column.values.get(cell, 0) / column.values[control]

    pairs = list(zip(overview.groups[0].tables, columns, strict=True))
    ratios = {entry.title: [compute_ratio(entry, *pair) for pair in pairs] for entry in overview.entries}
    return {title: geometric_mean(values) for title, values in ratios.items() if all(0 < v < math.inf for v in values)}


def plot_overview(overview: Overview, costs: Costs) -> Plot | None:
    """The mean gain over the first group of corpora, against cost relative to the control's."""
    group = overview.groups[0]
    control = next((entry for entry in overview.entries if entry.is_control), None)
    all_columns = (column for table in group.tables for column in costs.get_columns(table))
    options = [
        (columns, _compute_cost_ratios(overview, columns))
        for columns in group_by(all_columns, attrgetter("name")).values()
        if len(columns) == len(group.tables)
    ]
    if not control or not options:
        return None
    columns, ratios = max(options, key=lambda option: len(option[1]))
    metric = overview.metric
    values = {entry.title: _get_gain(gain, metric) for entry in overview.entries if (gain := entry.gains[0])}
    values = {control.title: Value(0)} | values
    items = [
        Item(title, value, _get_color(is_control=title == control.title), ratios[title])
        for title, value in values.items()
        if title in ratios
    ]
    if len(items) < 2:
        return None
    corpora = ", ".join(table.first_record.data.title for table in group.tables)
    measurements = [cost for column in columns for cost in column.measurements]
    is_one_machine = all(c.hardware and c.measurements and c.hardware == columns[0].hardware for c in columns)
    descriptions = [describe_measurements(measurements)] if is_one_machine else [c.description for c in columns]
    notes = [
        f"Error bars are 95% intervals{' across corpora' if len(group.tables) > 1 else ''}.",
        *dict.fromkeys(descriptions),
        _describe_omitted((title for title in values if title not in ratios), "for lack of that cost"),
        _describe_omitted((e.title for e in overview.entries if e.title not in values), "for lack of some runs"),
    ]
    return _plot_against_cost(
        items,
        metric,
        title=f"Mean gain over {control.title} on {corpora}, against training cost",
        notes=notes,
        x_title=f"{columns[0].name} relative to {control.title}",
        y_title=_format_gain_heading(metric),
    )


def _average_curves(cell: Cell) -> tuple[dict[str, dict[str, Series]], list[str]]:
    """The mean series by curve field and name, against the percentage of the schedule, and notes on them."""
    all_curves = [run.curve for run in cell.scored_runs.values() if run.curve and run.curve[-1].step]
    curves = max(group_by(all_curves, len).values(), key=len, default=[])
    series_by_field = {}
    for field_name, scale in (("losses", 1), ("diagnostics", 100), ("logged", 1)):
        points: dict[str, list[Point]] = {}
        for curve_points in zip(*curves, strict=True):
            values_by_name: dict[str, list[float]] = {}
            for curve_point in curve_points:
                for name, value in getattr(curve_point, field_name).items():
                    values_by_name.setdefault(name, []).append(value)
            progress = 100 * curve_points[0].step / curves[0][-1].step
            for name, values in values_by_name.items():
                points.setdefault(name, []).append((progress, scale * sum(values) / len(values)))
        series_by_field[field_name] = {
            name: Series(name, 1, [x for x, _ in pairs], [y for _, y in pairs]) for name, pairs in points.items()
        }
    notes = [f"Mean of {len(curves)} runs." if len(curves) > 1 else ""]
    if omitted_count := len(all_curves) - len(curves):
        notes.append(f"Not shown: {format_count(omitted_count, 'run')} with another number of points.")
    return series_by_field, notes


def plot_learning_curves(cell: Cell) -> Iterator[Plot]:
    """The losses, the pseudo-label diagnostics, and each scalar of `self.log` on an axis of its own."""
    series_by_field, notes = _average_curves(cell)

    def make_plot(kind: str, title: str, y_title: str, series: Sequence[Series], note: str = "") -> Plot:
        styled = [item._replace(style_index=index) for index, item in enumerate(series, 1)]
        return LinePlot(
            kind=kind,
            title=title,
            notes=[*notes, note],
            series=styled,
            x_axis=PERCENT_AXIS,
            x_title="Schedule, %",
            y_title=y_title,
        )

    panels = {"losses": ("Training losses", "Loss"), "diagnostics": ("Pseudo-labels during training", "%")}
    for field_name, (title, y_title) in panels.items():
        for index, series in enumerate(batched(series_by_field[field_name].values(), len(COLORS), strict=False), 1):
            yield make_plot(field_name if index == 1 else f"{field_name}-{index}", title, y_title, series)
    logged = list(series_by_field["logged"].values())
    omitted_note = _describe_omitted((item.name for item in logged[MAX_LOGGED_PLOTS:]), "for lack of space")
    for index, item in enumerate(logged[:MAX_LOGGED_PLOTS], 1):
        note = omitted_note if index == MAX_LOGGED_PLOTS else ""
        yield make_plot(f"logged-{index}", f"{item.name}, as logged by the method", "Value", [item], note)
