"""Reading delimited text files and workbooks into rows of strings with line numbers."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from semibreve.core.errors import SemibreveError
from semibreve.data.text_files import MAX_BYTES, MAX_LINES, read_text

MAX_COLUMNS = 1_000
MAX_HEADER_SEARCH_ROWS = 50
DELIMITERS = ",;\t| "
AUDIO_FILE_NAME = re.compile(r"\.(wav|flac|ogg|opus|mp3|m4a|aiff?)\b", re.IGNORECASE)
PATH_CELL = re.compile(rf"{AUDIO_FILE_NAME.pattern}[,;\t|]", re.IGNORECASE)
RAVEN_HEADER = re.compile(r'^"?Selection"?\t.*Begin Time \(s\)', re.MULTILINE | re.IGNORECASE)
QUOTED_CELL = r'"(?:[^"]|"")*"'
QUOTED_HEADER = re.compile(r'\s*"[^"\n]*"(?:[,;\t| ]"[^"\n]*")+\n')


type Row = tuple[int, list[str]]


class MissingHeaderError(SemibreveError):
    """No row of the file is the expected header."""


@dataclass(frozen=True)
class Table:
    header_line: int
    header: list[str]
    rows: Iterator[Row]
    #: Whether the file quotes its text cells, as R does. An unquoted `NA` is then read as an empty cell.
    quotes_text: bool = False


def _strip_rows(rows: Iterable[tuple[int, Sequence[str]]]) -> Iterator[Row]:
    """Strip whitespace from each cell, and drop empty rows."""
    for line, cells in rows:
        stripped = [cell.strip() for cell in cells]
        if any(stripped):
            yield line, stripped


def _parse_csv_rows(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t")
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise SemibreveError(f"{path}:{line}: {error}. Check for an unclosed quotation mark.") from None


def split_tab_separated(text: str) -> Iterator[Row]:
    """Split Raven or Audacity text into rows. A quotation mark never joins cells or lines."""

    def unquote_cell(cell: str) -> str:
        # R and spreadsheets quote whole cells when they save such a table again.
        return cell[1:-1].replace('""', '"') if re.fullmatch(QUOTED_CELL, cell) else cell

    lines = enumerate(text.split("\n"), 1)
    return _strip_rows((line, list(map(unquote_cell, content.split("\t")))) for line, content in lines)


def _check_quoting(path: Path, rows: Iterator[Row]) -> Iterator[Row]:
    """Raise if a stray quotation mark has joined rows, which shows as a path cell on a later line of another cell."""
    for line, cells in rows:
        if any("\n" in cell and PATH_CELL.search(cell.partition("\n")[2]) for cell in cells):
            raise SemibreveError(f"{path}:{line}: a cell includes the next rows. Check for an unclosed quotation mark.")
        yield line, cells


def _iter_delimiter_parses(path: Path, text: str, *, quotes_text: bool) -> Iterator[Iterator[Row]]:
    """Yield a lazy parse of `text` for each candidate delimiter."""
    if quotes_text:
        text = re.sub(rf"({QUOTED_CELL})|(?<![^,;\t| \n])NA(?![^,;\t| \n])", lambda match: match[1] or '""', text)
    if RAVEN_HEADER.search(text):
        yield split_tab_separated(text)
    for delimiter in DELIMITERS:
        yield _strip_rows(_parse_csv_rows(path, text, delimiter))


def _iter_sheet_parses(path: Path) -> Iterator[Iterator[Row]]:
    from semibreve.data.manifests.workbooks import read_sheets

    sheets = read_sheets(path, max_bytes=MAX_BYTES, max_rows=MAX_LINES, max_columns=MAX_COLUMNS)
    return (_strip_rows(enumerate(rows, 1)) for rows in sheets)


def normalize_header(header: str) -> str:
    """Strip case, spaces and punctuation from a column name."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", header).casefold()))


def read_table(path: Path, is_header: Callable[[list[str]], bool], expected_columns: str) -> Table:
    """Return the table that starts at the first row for which `is_header` is true, in any delimiter or visible sheet.

    Rows above the header are skipped. `expected_columns` describes the header in error messages.
    """
    is_workbook = path.suffix.lower() == ".xlsx"
    text = "" if is_workbook else read_text(path)
    quotes_text = bool(QUOTED_HEADER.match(text))
    tables = []
    # The row most likely to be the intended header, for the error message.
    candidate_line = 1
    candidate_cells: list[str] = []
    parses = _iter_sheet_parses(path) if is_workbook else _iter_delimiter_parses(path, text, quotes_text=quotes_text)
    for rows in parses:
        has_candidate = len(candidate_cells) > 1
        for line, cells in islice(rows, MAX_HEADER_SEARCH_ROWS):
            if not has_candidate and len(non_empty := list(filter(None, cells))) > len(candidate_cells):
                candidate_line, candidate_cells = line, non_empty
            if is_header(cells[:MAX_COLUMNS]):
                tables.append(Table(line, cells, rows if is_workbook else _check_quoting(path, rows), quotes_text))
                break
        if tables and not is_workbook:
            break
    if len(tables) > 1:
        raise SemibreveError(f"{path} has {len(tables)} sheets with {expected_columns}. Keep one, or hide the others.")
    if not tables:
        preview = ", ".join(candidate_cells)[:200] or "nothing"
        raise MissingHeaderError(
            f"{path}:{candidate_line}: No header row names {expected_columns}. This row contains: {preview}"
        )
    return tables[0]
