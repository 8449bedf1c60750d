"""Reading a user's manifest: a table with one clip per row."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from semibreve.core.errors import SemibreveError, raise_if_errors
from semibreve.core.grouping import group_by
from semibreve.data.class_directories import SPLITS, UNLABELLED
from semibreve.data.clip_index import MAX_CLIPS
from semibreve.data.corpus import Clip
from semibreve.data.manifests.audio_paths import resolve_audio_path, resolve_bare_file_names
from semibreve.data.manifests.group_names import merge_group_spellings, normalize_group_name
from semibreve.data.manifests.label_lists import parse_label_lists
from semibreve.data.manifests.label_names import check_missing_values, parse_label
from semibreve.data.manifests.tables import Table, normalize_header, read_table
from semibreve.data.manifests.times import TIME_COLUMNS, Cells, TimeParser

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx")
UNIT_SUFFIXES = ("", "s", "sec", "secs", "seconds", "mmss", "hmmss", "hhmmss", "minsec")
SPEAKER_ALIASES = {"groups", "groupid", "speaker", "speakerid"}
SITE_ALIASES = {name + suffix for name in ("site", "location", "station") for suffix in ("", "id", "name")}
# Aliases by canonical column name. The canonical name takes precedence over its aliases.
COLUMNS = {
    "path": {"filepath", "filename", "file", "audiopath", "audiofile", "recording", "soundfile"},
    "label": {"labels", "class", "classname", "category", "species", "annotation"},
    "fold": {"folds", "kfold"},
    "split": {"subset", "partition"},
    "group": SPEAKER_ALIASES | SITE_ALIASES,
    "start": {
        name + unit for name in ("start", "starttime", "begin", "begintime", "onset", "from") for unit in UNIT_SUFFIXES
    },
    "end": {name + unit for name in ("end", "endtime", "stop", "stoptime", "to") for unit in UNIT_SUFFIXES},
    "duration": {name + unit for name in ("duration", "length") for unit in UNIT_SUFFIXES},
    "offset": {f"offset{unit}" for unit in UNIT_SUFFIXES},
}
# Used only if no column has one of the names above.
FALLBACK_COLUMNS = {"path": {"audiofilename"}, "label": {"eventlabel", "eventlabels", "scenelabel"}}
# These locate a selection in a Raven file sequence, where `Begin Time (s)` counts from the first file.
RAVEN_SEQUENCE_COLUMNS = {"fileoffset", "fileoffsets", "beginfile", "beginpath"}
NUMBERED_FOLD = re.compile(r"(?:fold[ _-]?)?(\d{1,6})(?:[.,]0*)?", re.IGNORECASE)


@dataclass(frozen=True)
class ManifestFormat:
    """A manifest schema. The header must have `path` and at least one column of `required_one_of`.

    `columns` maps canonical column names to their aliases. `description` names the required columns in errors.
    """

    columns: Mapping[str, set[str]]
    required_one_of: Sequence[str]
    description: str
    #: Whether bare file names are searched for. False for noisy/clean pairs, whose two files often share a name.
    searches_subdirectories: bool = False


TAGGING_FORMAT = ManifestFormat(
    COLUMNS,
    ["label"],
    "a `path` (or `file`, `recording`) and a `label` (or `class`, `species`)",
    searches_subdirectories=True,
)


def _find_column_indices(header: list[str], column: str, manifest_format: ManifestFormat) -> list[int]:
    names = [normalize_header(cell) for cell in header]
    for aliases in ({column}, manifest_format.columns[column], FALLBACK_COLUMNS.get(column, set())):
        if indices := [index for index, name in enumerate(names) if name in aliases]:
            return indices
    return []


def find_columns(path: Path, table: Table, manifest_format: ManifestFormat) -> dict[str, int]:
    """Map each canonical column name that `table` has to its index. Raises if a header is ambiguous."""
    indices_by_column = {
        column: _find_column_indices(table.header, column, manifest_format) for column in manifest_format.columns
    }
    location = f"{path}:{table.header_line}"
    for column, indices in indices_by_column.items():
        if len(indices) > 1:
            candidates = " and ".join(repr(table.header[index]) for index in indices)
            raise SemibreveError(
                f"{location}: {candidates} could each be the {column}. Name exactly one of them {column!r}."
            )
    for cell in table.header:
        if re.fullmatch(
            r"(start|end|begin|stop|onset|offset)(time)?(ms|msec|samples?|frames?|min)", normalize_header(cell)
        ):
            raise SemibreveError(f"{location}: {cell!r} is not in seconds. Give `start` and `end` in seconds.")
    columns = {column: indices[0] for column, indices in indices_by_column.items() if indices}
    # An offset is the end time in an onset/offset pair, and the start time in an offset/duration pair.
    if (offset := columns.pop("offset", None)) is not None and not {"start", "end"} <= columns.keys():
        if "start" not in columns and not {"end", "duration"} & columns.keys():
            raise SemibreveError(f"{location}: {table.header[offset]!r} could be a start or an end. Give both.")
        columns["end" if "start" in columns else "start"] = offset
    if "start" not in columns or "end" in columns:
        columns.pop("duration", None)
    return columns


def _is_raven_header(cells: list[str]) -> bool:
    names = set(map(normalize_header, cells))
    return "begintimes" in names and bool(names & {"selection", *RAVEN_SEQUENCE_COLUMNS})


def _open_table(path: Path, manifest_format: ManifestFormat) -> Table:
    def is_header(cells: list[str]) -> bool:
        has_path = bool(_find_column_indices(cells, "path", manifest_format))
        return has_path and any(
            _find_column_indices(cells, column, manifest_format) for column in manifest_format.required_one_of
        )

    table = read_table(path, lambda cells: is_header(cells) or _is_raven_header(cells), manifest_format.description)
    is_sequence = _is_raven_header(table.header) and RAVEN_SEQUENCE_COLUMNS & set(map(normalize_header, table.header))
    if is_sequence or not is_header(table.header):
        raise SemibreveError(
            f"{path}:{table.header_line}: This is a Raven selection table, not a manifest. Convert it with "
            "`semibreve collect DIRECTORY --output clips.csv`, where DIRECTORY holds the table and its recordings."
        )
    return table


def get_column_mapping(path: Path, manifest_format: ManifestFormat) -> list[tuple[str, str | None]]:
    """Return each header with its canonical column name, or with None if the column is ignored."""
    table = _open_table(path, manifest_format)
    columns_by_index = {index: column for column, index in find_columns(path, table, manifest_format).items()}
    return [(cell, columns_by_index.get(index)) for index, cell in enumerate(table.header) if cell]


def read_extra_columns(path: Path) -> tuple[set[str], list[str], dict[int, list[str]]]:
    """Read the columns of a tagging manifest that the parser ignores, such as a date.

    Returns the canonical names of the parsed columns, the extra headers, and the extra cells by line number.
    """
    table = _open_table(path, TAGGING_FORMAT)
    columns = find_columns(path, table, TAGGING_FORMAT)
    extra_indices = [index for index in range(len(table.header)) if index not in columns.values()]
    cells = {line: [row[index] if index < len(row) else "" for index in extra_indices] for line, row in table.rows}
    return set(columns), [table.header[index] for index in extra_indices], cells


def _read_rows(path: Path, manifest_format: ManifestFormat, errors: list[str]) -> list[tuple[str, Cells]]:
    table = _open_table(path, manifest_format)
    columns = find_columns(path, table, manifest_format)
    column_count = len(table.header)
    rows = []
    is_raven = _is_raven_header(table.header)
    selections: set[tuple[tuple[str, str], ...]] = set()
    for line, cells in table.rows:
        location = f"{path}:{line}"
        if cells == table.header:
            continue
        if any(cells[column_count:]):
            errors.append(
                f"{location}: the row has {len(cells)} cells, but the header has {column_count}. "
                "Quote any cell that contains the delimiter"
            )
            continue
        row = {column: cells[index] for column, index in columns.items() if index < len(cells) and cells[index]}
        row = {column: cell for column, cell in row.items() if not (column in TIME_COLUMNS and cell == "NA")}
        if "start" in columns and "start" not in row and "end" in row:
            errors.append(f"{location}: the row has an end but no start. Use 0 for the start of the recording")
        if is_raven:
            # Raven lists a selection once for each view.
            if (selection := tuple(row.items())) in selections:
                continue
            selections.add(selection)
        if any("\n" in cell for cell in row.values()):
            errors.append(f"{location}: a cell spans several lines. Check for an unclosed quotation mark")
        else:
            rows.append((location, row))
        if len(rows) > MAX_CLIPS:
            raise SemibreveError(f"{path} has more than the limit of {MAX_CLIPS:,} rows.")
    if not table.quotes_text:
        check_missing_values((location, row["label"]) for location, row in rows if "label" in row)
    return rows


def _parse_fold_numbers(rows: list[tuple[str, Cells]]) -> dict[str, int]:
    """Map each `fold` cell to an integer. Named folds are numbered from 1 in alphabetical order."""
    locations = {row["fold"]: location for location, row in reversed(rows) if "fold" in row}
    numbers = {text: int(match[1]) for text in locations if (match := NUMBERED_FOLD.fullmatch(text))}
    invalid = [text for text in locations if text not in numbers and (numbers or not text[0].isalpha())]
    raise_if_errors([f"{locations[text]}: {text!r}" for text in invalid], "Folds must be all integers or all names:")
    names = sorted({text.casefold() for text in locations})
    return numbers or {text: names.index(text.casefold()) + 1 for text in locations}


def _parse_clip(
    location: str, row: Cells, directory: Path, fold_numbers: dict[str, int], time_parser: TimeParser
) -> Clip:
    if "path" not in row:
        raise SemibreveError("the path is empty")
    label = parse_label(row.get("label", ""))
    split = row.get("split", "").lower()
    if split in UNLABELLED:
        label, split = "", ""
    if split and split not in SPLITS:
        raise SemibreveError(f"the split {row['split']!r} is not one of train, validation or test")
    start, end = time_parser.parse_span(row)
    if label and label.lower() not in UNLABELLED and "start" in row and end is None:
        raise SemibreveError("the row has a start but no end, so its label would cover the rest of the recording")
    return Clip(
        path=resolve_audio_path(directory, row["path"]),
        label=label if label and label.lower() not in UNLABELLED else None,
        fold=fold_numbers.get(row.get("fold", "")),
        split=SPLITS.get(split),
        group=normalize_group_name(row.get("group", "")),
        start=start,
        end=end,
        location=location,
    )


def _fill_missing_groups(clips: list[Clip]) -> list[Clip]:
    """Fill empty `group` cells from other rows of the same recording, since users often enter a site once per block.

    No other group is inferred: raises if only some of the labelled clips then have one.
    """
    clips_by_path = group_by((clip for clip in clips if clip.group), lambda clip: clip.path)
    group_by_path = {
        path: path_clips[0].group
        for path, path_clips in clips_by_path.items()
        if len({clip.group for clip in path_clips}) == 1
    }
    clips = [
        replace(clip, group=group_by_path[clip.path]) if not clip.group and clip.path in group_by_path else clip
        for clip in clips
    ]
    labelled = [clip for clip in clips if clip.is_labelled]
    if any(clip.group for clip in labelled):
        raise_if_errors(
            [str(clip) for clip in labelled if not clip.group],
            "Possible data leakage: these labelled clips have no group (site, speaker), though others do. "
            "Fill in `group`:",
        )
    return clips


def read_clips(
    path: Path, manifest_format: ManifestFormat, postprocess: Callable[[Clip, Cells], Clip] = lambda clip, _: clip
) -> list[Clip]:
    """Parse the manifest at `path` into one clip per row. All invalid rows are reported in one error.

    `postprocess(clip, cells)` returns the clip with any fields that are specific to `manifest_format`.
    """
    if path.suffix.lower() not in SUFFIXES or not path.is_file():
        raise SemibreveError(f"{path} is not a manifest. Save it as one of {', '.join(SUFFIXES)}.")
    errors: list[str] = []
    rows = _read_rows(path, manifest_format, errors)
    if manifest_format.searches_subdirectories:
        rows = resolve_bare_file_names(path.parent, rows)
    if all(row["fold"].lower() in SPLITS and "split" not in row for _, row in rows if "fold" in row):
        rows = [(location, {"split" if key == "fold" else key: row[key] for key in row}) for location, row in rows]
    fold_numbers = _parse_fold_numbers(rows)
    time_parser = TimeParser((row for _, row in rows), partial(resolve_audio_path, path.parent))
    clips = []
    for location, row in rows:
        try:
            clips.append(postprocess(_parse_clip(location, row, path.parent, fold_numbers, time_parser), row))
        except SemibreveError as error:
            errors.append(f"{location}: {error}")
    raise_if_errors(errors, f"{path} has rows that cannot be read:")
    if not clips:
        raise SemibreveError(f"{path} has no rows after its header.")
    return merge_group_spellings(clips)


def read_manifest(path: Path) -> list[Clip]:
    """Parse the tagging manifest at `path` into one clip per row. `merge_rows` makes a dataset of them."""
    return _fill_missing_groups(parse_label_lists(read_clips(path, TAGGING_FORMAT)))


def format_column_mapping(path: Path, manifest_format: ManifestFormat) -> str:
    """Return one line that says how each header of the manifest at `path` is interpreted."""
    mapping = get_column_mapping(path, manifest_format)
    used = ", ".join(f"{header!r} as the {column}" for header, column in mapping if column)
    ignored = ", ".join(repr(header) for header, column in mapping if not column)
    return f"Columns: {used}. Not used: {ignored}" if ignored else f"Columns: {used}"
