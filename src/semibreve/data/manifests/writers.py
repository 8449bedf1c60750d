"""Writing manifests and other CSV output, without overwriting a user's file."""

import csv
import io
import os
import sys
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path

from semibreve.core.errors import SemibreveError
from semibreve.core.formatting import FORMULA_PATTERN, escape_formula
from semibreve.core.fs import atomic_write
from semibreve.data.corpus import Clip
from semibreve.data.manifests.label_lists import NO_CLASS, needs_escape
from semibreve.data.manifests.label_names import MISSING_VALUE


def encode_csv(rows: Iterable[Sequence[object]]) -> bytes:
    """Encode `rows` as UTF-8 CSV. A file name that is not UTF-8 keeps its original bytes."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode(errors="surrogateescape")


def escape_path(path: str) -> str:
    """Prevent spreadsheet formula injection with a `./` prefix, which unlike an apostrophe leaves `path` valid."""
    return FORMULA_PATTERN.sub("./", path)


def get_output_paths(names: Sequence[str], directory: Path, suffix: str = "") -> dict[str, Path]:
    """Map each input path in `names` to an output path, mirroring the input tree under `directory`.

    `suffix` is appended to each file name.
    """
    absolute_paths = {name: Path(os.path.abspath(name)) for name in names}
    root = os.path.commonpath([path.parent for path in absolute_paths.values()])
    return {name: directory / f"{path.relative_to(root)}{suffix}" for name, path in absolute_paths.items()}


def escape_label(label: str) -> str:
    """Keep a class name from being read as a missing value, a list, `none` or a formula."""
    return f"'{label}" if MISSING_VALUE.fullmatch(label) or needs_escape(label) else escape_formula(label)


def format_label_cell(class_names: Sequence[str]) -> str:
    """Return the cell of a labelled row."""
    cell = ";".join(map(escape_label, class_names)) or NO_CLASS
    # A leading apostrophe would make a list one name.
    return f";{cell}" if len(class_names) > 1 and cell.startswith("'") else cell


def make_manifest_cells(clip: Clip, directory: Path | None) -> dict[str, object]:
    """Return `clip`'s cells by column name. The path is relative to `directory`, or absolute if that is None."""
    path = (
        os.path.relpath(clip.path.parent.resolve() / clip.path.name, directory.resolve())
        if directory
        else clip.path.absolute()
    )
    return {
        "path": escape_path(str(path)),
        "label": format_label_cell(clip.class_names) if clip.is_labelled else None,
        "start": round(clip.start, 6) if clip.start or clip.end else None,
        "end": clip.end and round(clip.end, 6),
        "fold": clip.fold,
        "split": clip.split,
        "group": clip.group and escape_formula(clip.group),
    }


def make_manifest_rows(
    rows: Sequence[Mapping[str, object]], required_columns: Container[str] = ("label",)
) -> list[list[object]]:
    """Return a header and `rows`. A column that is None in every row is omitted unless in `required_columns`."""
    header = [name for name in rows[0] if name in required_columns or any(row.get(name) is not None for row in rows)]
    return [list(header), *([row.get(name) for name in header] for row in rows)]


def raise_if_exists(path: Path | None) -> None:
    """Raise if `path` exists and is not an empty file. Even an earlier output may contain manual corrections."""
    if path and path.exists() and not (path.is_file() and not path.stat().st_size):
        raise SemibreveError(f"{path} is there already, and was not overwritten. Choose another output, or delete it.")


def write_csv(output: Path | None, tables: Iterable[Iterable[Sequence[object]]]) -> None:
    """Write `tables` to the new file `output`, or to standard output if it is None, flushing after each table."""
    raise_if_exists(output)
    with atomic_write(output) if output else nullcontext(sys.stdout.buffer) as file:
        for rows in tables:
            file.write(encode_csv(rows))
            file.flush()
