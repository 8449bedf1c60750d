"""Plot axes: their ranges and ticks, and the map from data to pixels."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from semibreve.leaderboard.drawing import estimate_text_width
from semibreve.leaderboard.formatting import MINUS

# Ranges are limited to this magnitude, so that their arithmetic cannot overflow.
MAX_MAGNITUDE = 1e100
MIN_TICK_GAP = 8


@dataclass(frozen=True)
class Axis:
    #: Each tick's value and text.
    ticks: Sequence[tuple[float, str]]
    low: float
    high: float
    transform: Callable[[float], float] = float
    #: The pixel coordinates of `low` and `high`.
    start: float = 0
    end: float = 1

    def to_pixels(self, values: Iterable[float]) -> list[float]:
        """A value outside the axis is clipped to it."""
        low, high, transform, start = self.low, self.high, self.transform, self.start
        offset = transform(low)
        scale = (self.end - start) / (transform(high) - offset)
        return [start + (transform(low if v < low else min(v, high)) - offset) * scale for v in values]

    def to_pixel(self, value: float) -> float:
        return self.to_pixels([value])[0]

    def place_horizontally(self, start: float, end: float) -> Axis:
        """Return a copy between these pixel coordinates, with every n-th tick if the texts of all would overlap."""
        axis = replace(self, start=start, end=end)
        centers = axis.to_pixels(value for value, _ in self.ticks)
        spans = [(x, estimate_text_width(text) / 2) for x, (_, text) in zip(centers, self.ticks, strict=True)]
        zero_index = next((index for index, (value, _) in enumerate(self.ticks) if value == 0), 0)
        for stride in range(1, len(spans)):
            kept = slice(zero_index % stride, None, stride)
            if all(x2 - half2 - x1 - half1 >= MIN_TICK_GAP for (x1, half1), (x2, half2) in pairwise(spans[kept])):
                return replace(axis, ticks=self.ticks[kept])
        return replace(axis, ticks=self.ticks[:1])


def _generate_tick_values(low: float, high: float) -> Iterator[float]:
    """The 1-2-5 series, from the decade of `low` to the one after `high`."""
    decades = range(math.floor(math.log10(low)), math.floor(math.log10(high)) + 2)
    return (digit * 10.0**decade for decade in decades for digit in (1, 2, 5))


def _format_tick(value: float) -> str:
    return f"{value:,.7g}".replace("-", MINUS)


def make_linear_axis(values: Sequence[float]) -> Axis:
    """An axis that covers `values`, and ends at ticks."""
    low, high = (min(max(value, -MAX_MAGNITUDE), MAX_MAGNITUDE) for value in (min(values), max(values)))
    magnitude = max(abs(low), abs(high))
    span = high - low
    if span <= max(1e-5 * magnitude, 1 / MAX_MAGNITUDE):
        span = magnitude / 10 if magnitude > 1 / MAX_MAGNITUDE else 1
    step = next(step for step in _generate_tick_values(span / 6, span) if step >= span / 6)
    first_index = math.floor(low / step)
    ticks = [index * step for index in range(first_index, max(math.ceil(high / step), first_index + 1) + 1)]
    return Axis([(tick, _format_tick(tick)) for tick in ticks], ticks[0], ticks[-1])


def make_log_axis(values: Sequence[float]) -> Axis:
    """An axis that covers the positive `values` with a margin."""
    low = max(min(values), 1 / MAX_MAGNITUDE) / 1.3
    high = max(min(max(values), MAX_MAGNITUDE) * 1.3, 2.6 * low)
    ticks = [tick for tick in _generate_tick_values(low, high) if low <= tick <= high]
    if len(ticks) > 9:
        ticks = [tick for tick in ticks if f"{tick:e}".startswith("1")]
    return Axis([(tick, _format_tick(tick)) for tick in ticks], low, high, math.log)
