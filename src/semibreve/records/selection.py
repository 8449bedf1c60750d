"""Selecting the leaderboard's records: only the current version of each table and each row."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Literal

from semibreve.core.config import format_settings
from semibreve.core.grouping import group_by
from semibreve.planning.run_config import Run
from semibreve.records.io import add_bundled_records, read_local_records, read_published_records
from semibreve.records.pending import Pending, read_pending
from semibreve.records.schema import FINAL_STATUSES, Record

#: Every record, those in `results/` only, or those of the planned runs only.
type Scope = Literal["all", "published", "planned"]


@dataclass(frozen=True)
class Selection:
    records: list[Record]
    #: The keys of the records that come from `results/`.
    published: set[str]
    #: The number of local records made with older code, defaults or data.
    superseded: int
    pending: Pending
    problems: list[str]

    def restrict_to(self, planned: Sequence[Run]) -> Selection:
        """Keep the records of `planned` only, which must be the runs that were passed to `select_records`."""
        keys = {run.key for run in planned}
        return replace(self, records=[record for record in self.records if record.key in keys], pending=Pending())


def _get_precedence(record: Record) -> tuple[bool, bool, bool]:
    """The sort key for records of one run: scored > failed or diverged > unfinished > not run."""
    return record.is_scored, record.status in FINAL_STATUSES, record.status != "not run"


def _filter_current_versions(
    records: Iterable[Record],
    planned_versions: set[str],
    get_version: Callable[[Record], str],
    get_group_key: Callable[[Record], Hashable],
) -> list[Record]:
    """Per group, keep the records of `planned_versions`, or else of the version that ran most recently.

    If none of those has a score, also keep the most recent version that has one.
    """
    current_records = []
    for group in group_by(records, get_group_key).values():
        latest_version = get_version(max(group, key=attrgetter("ended")))
        versions = planned_versions.intersection(map(get_version, group)) or {latest_version}
        scored = [record for record in group if record.is_scored]
        if scored and versions.isdisjoint(map(get_version, scored)):
            versions.add(get_version(max(scored, key=attrgetter("ended"))))
        current_records += [record for record in group if get_version(record) in versions]
    return current_records


def select_records(planned: Sequence[Run] = (), scope: Scope = "all") -> Selection:
    """Merge the current local records with the published ones, within `scope`.

    A `planned` run without a record gets status "not run". A local score replaces the same run's published one.
    """
    published = read_published_records()
    local = None if scope == "published" else read_local_records()
    local_records = local.by_key if local else {}
    for run in planned:
        if run.key not in local_records:
            local_records[run.key] = Record.from_run(run)
    add_bundled_records(published, local_records.values())
    # A dataset that has moved or been renamed is shown with its current name and origin.
    planned_by_comparison_key = {run.config.comparison_key: run for run in planned}
    planned_records = {key: Record.from_run(run) for key, run in planned_by_comparison_key.items()}
    for record in local_records.values():
        if record.terms in planned_by_comparison_key:
            record.dataset = planned_records[record.terms].dataset
            record.data = planned_records[record.terms].data
            record.base_terms = planned_records[record.terms].base_terms
    current_by_table = _filter_current_versions(
        local_records.values(),
        set(planned_by_comparison_key),
        attrgetter("terms"),
        lambda r: (r.track, r.data.origin, r.recipe, format_settings(r.recipe_changes)),
    )
    config_keys = {run.config.key for run in planned}
    # One method's rows, such as a sweep's, must not mix versions of its source code.
    source_keys = {run.config.method.key for run in planned}
    current_by_method = _filter_current_versions(
        current_by_table, source_keys, attrgetter("source"), attrgetter("table_key", "method")
    )
    current_by_row = _filter_current_versions(
        current_by_method,
        config_keys,
        attrgetter("entry"),
        lambda r: (r.terms, r.method, format_settings(r.method_changes)),
    )
    selected_local = {
        record.key: record
        for record in current_by_row
        if _get_precedence(record) >= _get_precedence(published.by_key.get(record.key, record))
    }
    records = published.by_key | selected_local
    pending = read_pending({key for key, record in records.items() if record.status in FINAL_STATUSES})
    selection = Selection(
        records=list(records.values()),
        published=published.by_key.keys() - selected_local.keys(),
        superseded=len(local_records) - len(current_by_row),
        pending=pending,
        problems=published.problems + pending.problems + (local.problems if local else []),
    )
    return selection.restrict_to(planned) if scope == "planned" else selection
