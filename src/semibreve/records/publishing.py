"""Publishing: merging local records into `results/`."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path

import msgspec

from semibreve.core.errors import raise_if_errors
from semibreve.core.fs import atomic_write, lock_directory, slugify
from semibreve.core.grouping import group_by
from semibreve.core.paths import CACHE, PENDING
from semibreve.data.copies import get_public_title
from semibreve.planning.run_config import Run
from semibreve.records.io import (
    RECORD_DECODER,
    get_results_path,
    omit_defaults,
    read_numbered_lines,
    read_published_records,
)
from semibreve.records.locations import find_published_files
from semibreve.records.pending import Backlog, MissingRuns, read_pending
from semibreve.records.redaction import get_basename, redact_record
from semibreve.records.schema import FINAL_STATUSES, Record
from semibreve.records.selection import select_records


@dataclass(frozen=True)
class PublishResult:
    #: The new records, by destination file.
    added: dict[Path, list[Record]]
    #: The number of new records that were not released, by dataset.
    held_back: dict[str, int]


def check_published() -> int:
    """Validate `results/`, and return the number of published records.

    Raises `SemibreveError` if a record is invalid, in the wrong file, unredacted or inconsistent.
    """
    records = read_published_records()
    raise_if_errors(records.problems + read_pending().problems, "These published records cannot be read:")
    problems = []
    for path in find_published_files():
        for line_number, line in read_numbered_lines(path):
            record = RECORD_DECODER.decode(line)
            correct_count = sum(row[index] for index, row in enumerate(record.confusion))
            total_count = sum(map(sum, record.confusion))
            checks = {
                f"it belongs in {get_results_path(record)}": path != get_results_path(record),
                "it contains a local path": record != redact_record(record),
                f"its status, {record.status}, is not final": record.status not in FINAL_STATUSES,
                "its key does not follow from its entry, method, labels, fold and seed": (
                    record.key != record.expected_key
                ),
                "its accuracy does not follow from its confusion matrix": record.is_scored
                and record.track_spec.leaderboard.resampling_unit == "clip"
                and not record.data.multi_label
                and abs(record.metrics["accuracy"] - correct_count / max(total_count, 1)) > 1e-9,
            }
            problems += [f"{path}:{line_number}: {message}" for message, has_failed in checks.items() if has_failed]
    raise_if_errors(problems, "These published records are invalid:")
    return len(records.by_key)


def filter_released(records: Iterable[Record], datasets: Sequence[str]) -> list[Record]:
    """Return the records of `datasets`, or if that is empty, of the corpora whose plugins declare `is_public`."""
    if datasets:
        return [record for record in records if record.dataset in datasets]
    released = []
    for origin, group in group_by((r for r in records if not r.data.is_user_data), lambda r: r.data.origin).items():
        # The title differs if the records come from a private plugin that had a public one's file name.
        title = get_public_title(origin)
        released += [record for record in group if record.data.title == title]
    return released


def publish_backlog(suite: str, gaps: list[MissingRuns]) -> Path:
    """Replace the backlog file of `suite` with `gaps`, or delete it if `gaps` is empty. Return its path."""
    relative_path = os.path.relpath(os.path.expanduser(suite))
    name = get_basename(relative_path) if Path(relative_path).parts[0] == os.pardir else relative_path
    path = PENDING / f"{slugify(name)}.json".lower()
    with atomic_write(path) as file:
        file.write(msgspec.json.encode(omit_defaults(Backlog(1, name, gaps))) + b"\n")
    if not gaps:
        path.unlink()
    return path


def publish_records(
    datasets: Sequence[str], planned: Sequence[Run] | None = None, *, dry_run: bool = False
) -> PublishResult:
    """Add the current local records, or those of `planned` only. With `dry_run`, nothing is written.

    A published score is never replaced, so repeating a run cannot improve it. The package's baselines are copied
    only if they are among `planned`, so that `results/` then holds the whole suite.
    """
    with nullcontext() if dry_run else lock_directory(CACHE / "publishing"):
        check_published()
        selection = select_records() if planned is None else select_records(planned, "planned")
        published = read_published_records().by_key
        raise_if_errors(selection.problems, "These records are corrupt. Delete their run directories, and retrain:")
        unpublished = [
            record
            for record in selection.records
            if record.status in FINAL_STATUSES
            if planned is not None or record.key not in selection.published
            if record.key not in published or (record.is_scored and not published[record.key].is_scored)
        ]
        new_records = list(map(redact_record, filter_released(unpublished, datasets)))
        held_back = Counter(record.dataset for record in unpublished)
        held_back -= Counter(record.dataset for record in new_records)
        result = PublishResult(group_by(new_records, get_results_path), held_back)
        if dry_run:
            return result
        replaced_records = [published[record.key] for record in new_records if record.key in published]
        merged_records = published | {record.key: record for record in new_records}
        records_by_path = group_by(merged_records.values(), get_results_path)
        sort_key = attrgetter("terms", "method", "entry", "labels", "fold", "seed")
        for path in set(map(get_results_path, new_records + replaced_records)):
            sorted_records = sorted(records_by_path.get(path, []), key=sort_key)
            with atomic_write(path) as file:
                file.write(msgspec.json.Encoder().encode_lines(map(omit_defaults, sorted_records)))
    return result
