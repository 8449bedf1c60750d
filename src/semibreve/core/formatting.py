"""String formatting for terminal and CSV output."""

import re
from collections.abc import Sequence

#: Matches before text that a spreadsheet would run as a formula. A plain number is safe.
FORMULA_PATTERN = re.compile(r"^(?=[=+\-@\t\r])(?![+-]?\d+(?:\.\d+)?$)")


def escape_formula(text: str) -> str:
    """Prevent CSV injection: prefix an apostrophe if a spreadsheet would evaluate `text`."""
    return FORMULA_PATTERN.sub("'", text)


def format_table(rows: Sequence[Sequence[str]], *, text_columns: int = 1) -> str:
    """Left-align the first `text_columns` columns of `rows` and right-align the rest. Escape control characters."""
    cells = [[cell if cell.isprintable() else ascii(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if column_index < text_columns else cell.rjust(width)
            for column_index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in cells
    )


def format_count(count: int, noun: str) -> str:
    """Return `count` and `noun`, pluralized unless `count` is 1."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 200:
        value, unit = seconds, "s"
    elif seconds < 7200:
        value, unit = seconds / 60, "min"
    else:
        value, unit = seconds / 3600, "h"
    decimals = 1 if value < 10 else 0
    return f"{value:,.{decimals}f} {unit}"


def format_hardware(device: str, threads: int, precision: str) -> str:
    """Return a hardware label. Training times are comparable only between runs with equal labels."""
    if device.endswith("CPU"):
        return f"{device}, {format_count(threads, 'thread')}, {precision}"
    return f"{device}, {precision}"
