"""Parsing a manifest's time cells: `62.5`, `62,5`, `1:02.5` or `0:01:02`."""

import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from semibreve.core.errors import SemibreveError
from semibreve.data.corpus import Clip

TIME_COLUMNS = ("start", "end", "duration")
THOUSANDS_SEPARATED = re.compile(r"[1-9]\d{0,2},\d{3}")
CLOCK_TIME = re.compile(r"(?:(\d{1,3}):(?=[0-5]?\d:))?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)")

type Cells = dict[str, str]


def _is_minutes_seconds(rows: Iterable[tuple[Path, str]]) -> bool:
    """Whether times such as `1:04` must be m:ss: one has a fraction, or as h:mm would exceed its file's duration."""
    from semibreve.data.audio import open_clip

    max_seconds_by_path: dict[Path, float] = {}
    for path, text in rows:
        if (match := CLOCK_TIME.fullmatch(text)) and not match[1]:
            if not match[3].isdecimal():
                return True
            max_seconds_by_path[path] = max(max_seconds_by_path.get(path, 0), 3600 * int(match[2]) + 60 * int(match[3]))
    is_readable = False
    for path, seconds in max_seconds_by_path.items():
        with suppress(SemibreveError), open_clip(Clip(path, None)) as (file, frame_count):
            if seconds > frame_count / file.samplerate + 60:
                return True
            is_readable = True
    # If no file is readable, accept the times, so that the file error is reported instead.
    return not is_readable


class TimeParser:
    """Parses one table's times. The format is inferred from all `rows`, since a single cell can be ambiguous.

    `resolve_path` maps a path cell to its audio file.
    """

    def __init__(self, rows: Iterable[Cells], resolve_path: Callable[[str], Path]) -> None:
        cells = [(row.get("path", ""), row[column]) for row in rows for column in TIME_COLUMNS if column in row]
        self.has_decimal_comma = any(
            "," in text and "." not in text and not THOUSANDS_SEPARATED.fullmatch(text) for _, text in cells
        )
        clock_cells = [(resolve_path(path), text) for path, text in cells if ":" in text]
        self.is_minutes_seconds = bool(clock_cells) and _is_minutes_seconds(clock_cells)

    def parse_seconds(self, text: str) -> float:
        if match := CLOCK_TIME.fullmatch(text):
            if not match[1] and not self.is_minutes_seconds:
                raise SemibreveError(f"{text!r} could start with hours or minutes. Write it as h:mm:ss, or in seconds")
            return round(3600 * int(match[1] or 0) + 60 * int(match[2]) + float(match[3].replace(",", ".")), 6)
        if THOUSANDS_SEPARATED.fullmatch(text) and not self.has_decimal_comma:
            raise SemibreveError(f"{text!r} could be seconds or thousands of them. Use a decimal point")
        try:
            seconds = float(text.replace(",", "") if "." in text.partition(",")[2] else text.replace(",", "."))
        except ValueError:
            seconds = math.nan
        if not 0 <= seconds < math.inf:
            raise SemibreveError(f"{text!r} is not a time within the recording, such as 62.5 or 0:01:02")
        return round(seconds, 6) + 0.0

    def parse_span(self, row: Cells) -> tuple[float, float | None]:
        """Return `(start, end)` in seconds. A `duration` without a `start` is the file's length, and is ignored."""
        start = self.parse_seconds(row["start"]) if "start" in row else 0.0
        end = self.parse_seconds(row["end"]) if "end" in row else None
        if end is None and {"start", "duration"} <= row.keys():
            end = round(start + self.parse_seconds(row["duration"]), 6)
        if end is not None and end <= start:
            raise SemibreveError(f"the end ({end:g} s) is not after the start ({start:g} s)")
        return start, end
