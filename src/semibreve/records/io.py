"""Reading records. An invalid record is reported in `Records.problems`, and the others are still read."""

import codecs
import re
from collections.abc import Iterable, Iterator
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from pathlib import Path

import msgspec

from semibreve.core.errors import SemibreveError
from semibreve.core.fs import slugify
from semibreve.core.paths import RESULTS
from semibreve.records.locations import find_bundled_files, find_local_records, find_published_files
from semibreve.records.schema import SCHEMA_VERSION, Record

MAX_RECORD_BYTES = 50 * 10**6
RECORD_DECODER = msgspec.json.Decoder(Record)


@dataclass
class Records:
    by_key: dict[str, Record] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def add(self, text: bytes, path: str, line_number: int = 1) -> Record | None:
        """Decode and add the JSON record `text`, which starts at `path:line_number`. Return None if it is invalid."""
        try:
            if len(text) > MAX_RECORD_BYTES:
                raise msgspec.DecodeError(f"the record exceeds the size limit of {MAX_RECORD_BYTES // 10**6} MB")
            record = RECORD_DECODER.decode(text.removeprefix(codecs.BOM_UTF8))
            if record.fold is None:
                raise msgspec.DecodeError("fold is null, and a run without a test fold has no score")
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            if offset_match := re.search(r"\(byte (\d+)\)", str(error)):
                line_number += text.count(b"\n", 0, int(offset_match[1]))
            hint = f" This version reads schema {SCHEMA_VERSION}." if "`$.schema`" in str(error) else ""
            self.problems.append(f"{path}:{line_number}: {str(error).rstrip('.')}.{hint}")
            return None
        if self.by_key.setdefault(record.key, record) is not record:
            self.problems.append(f"{path}:{line_number}: Duplicate run key {record.key}.")
        return record


def read_run_record(path: Path) -> Record:
    """Return the record in a run directory's file `path`. The run may have no test fold."""
    try:
        return RECORD_DECODER.decode(path.read_bytes().removeprefix(codecs.BOM_UTF8))
    except OSError as error:
        raise SemibreveError(f"{path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise SemibreveError(f"{path} is not a valid run record: {error}") from None


def read_local_records() -> Records:
    records = Records()
    for path in find_local_records():
        try:
            with open(path, "rb") as file:
                text = file.read()
        except OSError as error:
            records.problems.append(f"{path}:1: {error.strerror}.")
            continue
        if record := records.add(text, path):
            record.path = path.rpartition("/")[0]
    return records


def read_numbered_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yield `(line_number, line)` for each non-blank line, counted from 1."""
    with path.open("rb") as file:
        yield from ((line_number, line.rstrip()) for line_number, line in enumerate(file, 1) if line.strip())


def get_results_path(record: Record) -> Path:
    return RESULTS / f"{slugify(record.dataset)}-{slugify(record.recipe)}.jsonl".lower()


def _read_record_files(paths: Iterable[Path]) -> Records:
    records = Records()
    for path in paths:
        for line_number, line in read_numbered_lines(path):
            records.add(line, str(path), line_number)
    return records


def read_published_records() -> Records:
    """Return the records in the working directory's `results/`."""
    return _read_record_files(find_published_files())


def add_bundled_records(published: Records, local_records: Iterable[Record]) -> None:
    """Add to `published` the package's scored records of each table that has one of `local_records`.

    A score that is already in `published` is kept.
    """
    records_by_table = {record.terms: record for record in local_records}
    file_names = {get_results_path(record).name for record in records_by_table.values()}
    bundled = _read_record_files(path for path in find_bundled_files() if path.name in file_names)
    published.problems += bundled.problems
    for key, record in bundled.by_key.items():
        has_score = key in published.by_key and published.by_key[key].is_scored
        if record.is_scored and record.terms in records_by_table and not has_score:
            published.by_key[key] = record


def read_published_keys() -> set[str]:
    """Return the keys of the runs that have a score in `results/` or in the package.

    A published failure is still to be trained locally.
    """
    sources = (read_published_records(), _read_record_files(find_bundled_files()))
    return {key for records in sources for key, record in records.by_key.items() if record.is_scored}


def omit_defaults(value: object) -> object:
    """Convert dataclasses, at any depth, to dicts without the fields that hold their default."""
    if isinstance(value, list):
        return list(map(omit_defaults, value))
    if not is_dataclass(value):
        return value
    defaults = {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(value)
    }
    return {name: omit_defaults(getattr(value, name)) for name in defaults if getattr(value, name) != defaults[name]}
