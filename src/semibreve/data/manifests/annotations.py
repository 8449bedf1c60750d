"""Parsers for annotation files: Raven selection tables, Audacity label tracks, and DCASE and BirdNET tables."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from semibreve.core.errors import SemibreveError
from semibreve.data.manifests.reader import COLUMNS, TAGGING_FORMAT, ManifestFormat, find_columns
from semibreve.data.manifests.tables import (
    AUDIO_FILE_NAME,
    MissingHeaderError,
    Row,
    Table,
    normalize_header,
    read_table,
    split_tab_separated,
)
from semibreve.data.manifests.times import Cells
from semibreve.data.text_files import read_text

#: Ends the text of each Audacity label that `predict` writes. Audacity preserves nothing but times and text.
PREDICTION_MARKER = "[predicted]"
#: The Raven annotation column in which `predict` repeats its label, so that a later correction is detectable.
PREDICTION_COLUMN = "Predicted Label"
AUDACITY_SUFFIX = ".labels.txt"

BIRDNET_LABEL_COLUMNS = ("commonname", "speciescode", "scientificname")
# Used in this order, if no column matches a manifest's aliases of `label`.
FALLBACK_LABEL_COLUMNS = (*BIRDNET_LABEL_COLUMNS, "eventlabel", "speciesebirdcode", "tags", "tag", "calltype")
SCORE_COLUMNS = ("confidence", "score", "probability")
RAVEN_COLUMNS = {
    "beginfile": "path",
    "beginpath": "path",
    "endfile": "end_path",
    "endpath": "end_path",
    "fileoffsets": "file_offset",
    "fileoffset": "file_offset",
}
TIME_COLUMN_FORMAT = ManifestFormat({name: COLUMNS[name] for name in ("start", "end", "duration", "offset")}, [], "")
PATH_COLUMN_FORMAT = ManifestFormat({"path": COLUMNS["path"] | {"infile", "soundfiles"}}, [], "")
TIME = re.compile(r"[-+]?(\d[\d:.,]*|\.\d+)([eE][-+]?\d+)?")
SCORE = re.compile(r"[01]([.,]\d+)?")
# Annotators rate their own confidence with fewer digits.
MODEL_SCORE = re.compile(r"[01][.,]\d{3,}")


class UnknownFormatError(SemibreveError):
    """The file's content is not that of an annotation file."""


@dataclass
class AnnotationFile:
    """Rows by line number, keyed by `start`, `end`, `duration`, `label`, `path`, `end_path` and `file_offset`."""

    path: Path
    rows: dict[int, Cells] = field(default_factory=dict)
    prediction_lines: set[int] = field(default_factory=set)
    #: In a Raven table, `start` and `end` count from the first file of the sequence that was open.
    is_raven: bool = False
    #: Whether a model wrote the file. Even if every row was reviewed, the sounds that the model missed are unmarked.
    is_model_output: bool = False


def _is_annotation_header(cells: list[str]) -> bool:
    names = set(map(normalize_header, cells))
    start_aliases = {"start", *COLUMNS["start"]}
    end_aliases = {"end", *COLUMNS["end"], *COLUMNS["duration"]}
    return sum(bool(names & aliases) for aliases in (start_aliases, end_aliases, COLUMNS["offset"])) > 1


def _find_label_column(path: Path, table: Table, rows: Sequence[Row], label_columns: Sequence[str]) -> int:
    names = list(map(normalize_header, table.header))
    location = f"{path}:{table.header_line}"
    header = ", ".join(table.header)
    if label_columns:
        for name in map(normalize_header, label_columns):
            if name in names:
                return names.index(name)
        raise SemibreveError(f"{location}: no column matches --label-column. The columns are: {header}")
    empty_indices = []
    for aliases in ({"label"}, TAGGING_FORMAT.columns["label"], *({name} for name in FALLBACK_LABEL_COLUMNS)):
        indices = [index for index, name in enumerate(names) if name in aliases]
        non_empty_indices = [index for index in indices if any(any(cells[index : index + 1]) for _, cells in rows)]
        if len(non_empty_indices) > 1:
            candidates = " and ".join(repr(table.header[index]) for index in non_empty_indices)
            raise SemibreveError(f"{location}: {candidates} could each be the label. Choose with --label-column")
        if non_empty_indices:
            return non_empty_indices[0]
        empty_indices += indices
    if empty_indices:
        return empty_indices[0]
    raise SemibreveError(f"{location}: no label column found. Name one with --label-column: {header}")


def _is_birdnet_header(names: list[str]) -> bool:
    return "confidence" in names and len(set(BIRDNET_LABEL_COLUMNS) & set(names)) > 1


def _is_model_table(names: list[str], rows: Sequence[Row]) -> bool:
    if _is_birdnet_header(names) or normalize_header(PREDICTION_COLUMN) in names:
        return True
    return bool(_find_prediction_lines(names, rows, None) if rows else set(SCORE_COLUMNS) & set(names))


def _has_predict_name(path: Path) -> bool:
    return path.name.endswith(AUDACITY_SUFFIX) and bool(AUDIO_FILE_NAME.search(path.name))


def _find_prediction_lines(names: list[str], rows: Sequence[Row], label_name: str | None) -> set[int]:
    """The lines on which the column `label_name` holds a model's output. None stands for the model's own column."""
    records = {line: dict(zip(names, cells, strict=False)) for line, cells in rows}
    is_birdnet = _is_birdnet_header(names)
    model_columns = BIRDNET_LABEL_COLUMNS if is_birdnet else ["annotation"] if "annotation" in names else names
    if label_name is not None and label_name not in model_columns:
        return set()
    if (predicted := normalize_header(PREDICTION_COLUMN)) in names:
        return {
            line
            for line, record in records.items()
            if record.get(predicted) and record[predicted] == record.get(label_name or "annotation")
        }
    for column in SCORE_COLUMNS:
        scores = {line: text for line, record in records.items() if SCORE.fullmatch(text := record.get(column, ""))}
        if is_birdnet or any(map(MODEL_SCORE.fullmatch, scores.values())):
            return set(scores)
    return set()


def _parse_table(path: Path, table: Table, label_columns: Sequence[str], *, needs_predictions: bool) -> AnnotationFile:
    names = list(map(normalize_header, table.header))
    if names[:2] == ["path", "label"]:
        raise UnknownFormatError(f"{path} is a manifest, or the CSV output of `predict`.")
    rows = [(line, cells) for line, cells in table.rows if cells != table.header]
    is_model_output = _is_model_table(names, rows)
    if not rows:
        return AnnotationFile(path, is_model_output=is_model_output)
    columns = {column: names.index(name) for name, column in RAVEN_COLUMNS.items() if name in names}
    if "path" not in columns:
        columns |= find_columns(path, table, PATH_COLUMN_FORMAT)
    is_raven = "begintimes" in names
    if is_raven and "endtimes" in names:
        columns |= {"start": names.index("begintimes"), "end": names.index("endtimes")}
    else:
        columns |= find_columns(path, table, TIME_COLUMN_FORMAT)
    try:
        columns["label"] = _find_label_column(path, table, rows, label_columns)
        prediction_lines = _find_prediction_lines(names, rows, names[columns["label"]])
    except SemibreveError:
        # A table whose rows are all skipped needs no label column.
        prediction_lines = _find_prediction_lines(names, rows, None)
        if needs_predictions or len(prediction_lines) < len(rows):
            raise
    annotations = AnnotationFile(
        path, prediction_lines=prediction_lines, is_raven=is_raven, is_model_output=is_model_output
    )
    for line, cells in rows:
        if any(cells[len(names) :]):
            raise SemibreveError(f"{path}:{line}: the row has {len(cells)} cells, but the header has {len(names)}")
        if cells[-1].startswith('"') and len(cells) <= columns.get("label", 0):
            raise SemibreveError(f"{path}:{line}: the row ends inside a quoted cell. Remove the cell's line break")
        row = {column: cells[index] for column, index in columns.items() if any(cells[index : index + 1])}
        # BirdNET's placeholder for a recording without detections.
        if not (line in prediction_lines and row.get("label") == "nocall"):
            annotations.rows[line] = row
    return annotations


def _parse_event(cells: list[str]) -> Cells | None:
    """`start [end] label [score]` as in Audacity, or `file [scene] start end label` as in DCASE; otherwise None."""
    row = {}
    if not TIME.fullmatch(cells[0]):
        if not AUDIO_FILE_NAME.search(cells[0]) or len(cells) < 4:
            return None
        row["path"] = cells[0]
        cells = cells[1:4] if TIME.fullmatch(cells[1]) else cells[2:5]
    if len(cells) == 2 and not TIME.fullmatch(cells[1]):
        cells = [cells[0], *cells]
    if len(cells) < 2 or not all(map(TIME.fullmatch, cells[:2])):
        return None
    return row | dict(zip(("start", "end", "label", "score"), cells, strict=False))


def _is_unmarked_prediction_track(path: Path, rows: Sequence[Cells]) -> bool:
    """Whether a track is `predict` output without markers: windows that cover the recording from 0 without a gap."""
    boundaries = ["0.000000", *(row["end"] for row in rows)]
    if [row["start"] for row in rows] != boundaries[:-1]:
        return False
    if _has_predict_name(path):
        return True
    # Boundaries that were placed by hand are neither round nor evenly spaced.
    with suppress(ValueError):
        durations = [round(float(end) - float(start), 4) for start, end in pairwise(boundaries[:-1])]
        is_round = all(boundary.endswith("0000") for boundary in boundaries[:-1])
        return len(durations) > 0 if is_round else len(durations) > 1 and len(set(durations)) == 1
    return False


def _parse_label_track(path: Path, text: str) -> AnnotationFile:
    is_tab_separated = "\t" in text
    if not is_tab_separated:
        text = re.sub(r"(?m)^ *(\S+) +([\d.]+) +", r"\1\t\2\t", text)
    # A line that starts with a backslash holds the frequency range of the label before it.
    lines = [(line, cells) for line, cells in split_tab_separated(text) if not cells[0].startswith(("\\", "# "))]
    events = {line: _parse_event(cells) for line, cells in lines}
    rows = {line: row for line, row in events.items() if row}
    if len(rows) < len(events) * (0.5 if is_tab_separated else 1):
        raise UnknownFormatError(f"{path} is not a Raven, Audacity, BirdNET or DCASE annotation file.")
    for line in sorted(events.keys() - rows.keys()):
        raise SemibreveError(f"{path}:{line}: expected a start, an end and a label, separated by tabs")
    annotations = AnnotationFile(path, rows)
    for line, row in rows.items():
        if row.get("score") and not SCORE.fullmatch(row["score"]):
            raise SemibreveError(f"{path}:{line}: {row['score']!r} follows the label, but is not a confidence score")
        if row.get("score") or PREDICTION_MARKER in row.get("label", ""):
            row["label"] = row["label"].replace(PREDICTION_MARKER, "")
            annotations.prediction_lines.add(line)
    if not annotations.prediction_lines and _is_unmarked_prediction_track(path, list(rows.values())):
        annotations.prediction_lines.update(rows)
    # A track without detections is an empty file, which only its name identifies.
    annotations.is_model_output = (
        bool(annotations.prediction_lines) or _has_predict_name(path) or "birdnet" in path.name.lower()
    )
    return annotations


def read_annotation_file(path: Path, label_columns: Sequence[str], *, needs_predictions: bool) -> AnnotationFile:
    """Parse the file at `path`, detecting its format from its content, or raise `UnknownFormatError`.

    The first of `label_columns` that a table has is its label column; if it is empty, the standard aliases are tried.
    Unless `needs_predictions` is set, predicted rows may lack a label.
    """
    try:
        table = read_table(path, _is_annotation_header, "a start and an end column")
    except MissingHeaderError:
        if path.suffix.lower() == ".xlsx":
            raise UnknownFormatError(f"{path} has no sheet with a start and an end column.") from None
        return _parse_label_track(path, read_text(path))
    except SemibreveError as error:
        raise UnknownFormatError(str(error)) from None
    return _parse_table(path, table, label_columns, needs_predictions=needs_predictions)
