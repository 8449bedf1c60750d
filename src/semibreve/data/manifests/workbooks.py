"""Reading the visible sheets of an .xlsx workbook into rows of strings."""

import datetime
import io
import warnings
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any
from xml.parsers import expat

import openpyxl
from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.worksheet.cell_range import CellRange

from semibreve.core.errors import SemibreveError

# Excel's own limit.
MAX_CELLS_PER_ROW = 16_384
MAX_CELLS = 10_000_000
MAX_XML_ELEMENTS = 10_000_000
# openpyxl streams rows and shared strings. It holds any other XML in memory.
MAX_BUFFERED_ELEMENTS = 1_000_000
# What zipfile, expat and openpyxl raise for corrupt content.
PARSE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError, expat.ExpatError, SyntaxError),
    *(LookupError, ValueError, TypeError, AttributeError, OverflowError),
)


@dataclass
class SheetLayout:
    """What openpyxl's read-only mode neither reports nor limits, from a streaming pass over one XML member."""

    merged_ranges: list[CellRange] = field(default_factory=list)
    #: Includes the empty cells that pad a row up to its last cell, and those of merged ranges.
    cell_count: int = 0
    row_width: int = 0
    buffered_element_count: int = 0

    def handle_element(self, name: str, attributes: dict[str, str]) -> None:
        tag = name.rpartition(":")[2]
        self.buffered_element_count = 0 if tag in {"row", "si"} else self.buffered_element_count + 1
        if tag == "row":
            self.row_width = 0
        elif tag == "c":
            column = coordinate_to_tuple(attributes["r"])[1] if "r" in attributes else 0
            added_count = max(column - self.row_width, 1)
            self.row_width += added_count
            self.cell_count += added_count
            if self.row_width > MAX_CELLS_PER_ROW:
                raise SemibreveError(f"a row has more than the limit of {MAX_CELLS_PER_ROW:,} cells")
        elif tag == "mergeCell":
            self.merged_ranges.append(merged := CellRange(attributes["ref"]))
            self.cell_count += merged.size["rows"]
        if self.cell_count > MAX_CELLS:
            raise SemibreveError(f"the workbook has more than the limit of {MAX_CELLS:,} cells")
        if self.buffered_element_count > MAX_BUFFERED_ELEMENTS:
            raise SemibreveError(
                f"the workbook has more than the limit of {MAX_BUFFERED_ELEMENTS:,} XML elements outside rows"
            )


def _scan_layouts(path: Path, max_bytes: int) -> dict[str, SheetLayout]:
    """The layout of each XML member, by member name. Raises if the workbook exceeds a limit."""
    layouts = {}
    element_count = 0
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > max_bytes:
            raise SemibreveError(f"the uncompressed size exceeds the limit of {max_bytes // 10**6} MB")
        for name in archive.namelist():
            # openpyxl never opens the calculation chain, whose `c` elements are not cells.
            if name.endswith((".xml", ".rels")) and not name.endswith("calcChain.xml"):
                content = archive.read(name)
                element_count += content.count(b"<") - content.count(b"</")
                if element_count > MAX_XML_ELEMENTS:
                    raise SemibreveError(
                        f"the workbook has more than the limit of {MAX_XML_ELEMENTS:,} cells and values"
                    )
                layouts[name] = SheetLayout()
                parser = expat.ParserCreate()
                parser.StartElementHandler = layouts[name].handle_element
                parser.Parse(content, True)
    return layouts


def _format_cell(cell: Any) -> str:
    """Format a cell as it is displayed: `1`, not `1.0`; `01` under the format `00`; `1:04` without seconds."""
    if (value := cell.value) is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float) and float(value).is_integer():
        return str(int(value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    if isinstance(value, datetime.time) and "s" not in cell.number_format.lower():
        return f"{value.hour}:{value.minute:02}"
    return str(value)


def _fill_merged_cells(rows: list[list[str]], merged_ranges: Iterable[CellRange]) -> None:
    """Copy each range's value down its first column, into the rows that hold other values."""
    for merged in merged_ranges:
        index = merged.min_col - 1
        covered_rows = rows[merged.min_row - 1 : merged.max_row]
        if covered_rows and index < len(covered_rows[0]):
            for cells in filter(any, covered_rows[1:]):
                cells += [""] * (index + 1 - len(cells))
                cells[index] = covered_rows[0][index]


def read_sheets(path: Path, *, max_bytes: int, max_rows: int, max_columns: int) -> list[list[list[str]]]:
    """Return the visible sheets' cells, indexed `[sheet][row][column]` and cut to `max_rows` and `max_columns`.

    Raises if the uncompressed size exceeds `max_bytes`.
    """
    sheets = []
    try:
        layouts = _scan_layouts(path, max_bytes)
        with warnings.catch_warnings(action="ignore"):
            workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
            visible: list[Any] = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
            if sum(layouts[sheet._worksheet_path].cell_count for sheet in visible) > MAX_CELLS:
                raise SemibreveError(f"the workbook has more than the limit of {MAX_CELLS:,} cells")
            for sheet in visible:
                # Some programs store incorrect dimensions, which would truncate the table.
                sheet.reset_dimensions()
                rows = [list(map(_format_cell, row[:max_columns])) for row in islice(sheet.rows, max_rows)]
                _fill_merged_cells(rows, layouts[sheet._worksheet_path].merged_ranges)
                sheets.append(rows)
    except SemibreveError as error:
        raise SemibreveError(f"{path}: {error}. Save the table as CSV.") from None
    except PARSE_ERRORS as error:
        raise SemibreveError(f"{path} cannot be read as an .xlsx workbook ({error}).") from None
    return sheets
