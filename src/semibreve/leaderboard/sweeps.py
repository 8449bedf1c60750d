"""Model selection on validation: one row from the rows of a sweep. No test score takes part."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from semibreve.core.grouping import group_by
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.rows import Row, merge_provenances
from semibreve.records.schema import Record


def move_tuned_settings(records: Sequence[Record]) -> list[Record]:
    """Return one table's `records`, with the recipe changes that differ among them moved to `method_changes`.

    The remaining `recipe_changes` then name the table, and `method_changes` name the row.
    """
    if len({record.terms for record in records}) == 1:
        return list(records)
    shared_changes = dict(set.intersection(*(set(record.recipe_changes.items()) for record in records)))
    return [
        replace(
            record,
            recipe_changes=shared_changes,
            method_changes=record.method_changes
            | {name: value for name, value in record.recipe_changes.items() if name not in shared_changes},
        )
        for record in records
    ]


def _get_selection_key(record: Record) -> tuple[bool, float, int, str]:
    """The highest validation score wins. A tie goes to the fewest changed settings, then to the larger key."""
    return record.is_scored, record.validation_score or 0, -len(record.method_changes), record.entry


def _select_on_validation(sweep: Sequence[Cell], sweep_size: int) -> Cell:
    """Select a run for each (fold, seed) separately: one fold's validation clips are another's test clips."""
    candidates = [record for cell in sweep for record in cell.records]
    by_pair = group_by(candidates, lambda record: (record.fold, record.seed))
    selected = [max(by_pair[pair], key=_get_selection_key) for pair in sorted(by_pair)]
    return Cell(selected, sweep[0].metric, candidates, sweep_size)


def _make_selected_row(variants: Sequence[Row], titles: Mapping[str, str]) -> Row | None:
    """None unless the `variants` of one method compete at some budget, and all their scored runs were validated."""
    cells = [cell for row in variants for cell in row.cells.values()]
    columns = group_by(cells, lambda cell: cell.first_record.labels)
    sweep_size = max(map(len, columns.values()))
    runs = [run for cell in cells for run in cell.scored_runs.values()]
    if sweep_size < 2 or not runs or any(run.validation_score is None for run in runs):
        return None
    latest = max((row.record for row in variants), key=lambda record: record.ended)
    suffix = f"(best of {sweep_size} on validation)"
    return Row(
        name=f"{latest.method} {suffix}",
        title=f"{titles[latest.method]} {suffix}",
        record=replace(latest, method_changes={}),
        cells={budget: _select_on_validation(column, sweep_size) for budget, column in columns.items()},
        provenance=merge_provenances(row.provenance for row in variants),
    )


def add_selected_rows(rows: Sequence[Row], titles: Mapping[str, str]) -> list[Row]:
    """Return `rows`, with one more for each version of a method that was swept, and its candidates flagged.

    `titles` maps a method's name to its display name.
    """
    result: list[Row] = []
    for variants in group_by(rows, lambda row: (row.record.method, row.record.source)).values():
        if selected_row := _make_selected_row(variants, titles):
            result += [
                selected_row,
                *(row.map_cells(lambda cell: replace(cell, is_candidate=True)) for row in variants),
            ]
        else:
            result += variants
    return result


def find_candidate_cells(cell: Cell, candidate_rows: Sequence[Row]) -> list[tuple[Row, Cell]]:
    """The cells among `candidate_rows` that the runs of `cell` were selected from."""
    keys = {record.key for record in cell.candidates}
    budget = cell.first_record.labels
    column = ((row, row.cells[budget]) for row in candidate_rows if budget in row.cells)
    return [(row, candidate) for row, candidate in column if candidate.first_record.key in keys]
