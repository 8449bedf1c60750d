"""Compares the cells of a column on the (fold, seed) pairs that they share."""

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace

from semibreve.core.config import Settings, format_settings
from semibreve.core.grouping import group_by
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.statistics import Difference, FoldSeed, Runs, compute_paired_difference, find_ties_with_best
from semibreve.tracks.metrics import MetricSpec


def _get_sweep_key(cell: Cell) -> Hashable:
    """Equal for the cells of one sweep.

    In the speech tracks, another network, teacher or set of layers, or a disabled loss term, makes another system.
    Only the values of numeric settings make a sweep there.
    """
    record = cell.first_record
    if record.track_spec.leaderboard.columns == "budgets":
        return record.method
    choices: Settings = {name: value for name, value in record.method_changes.items() if isinstance(value, str | bool)}
    disabled = frozenset(name for name, value in record.settings.items() if not value)
    return record.method, format_settings(choices), disabled


def _find_ablations(cells: Sequence[Cell]) -> set[Cell]:
    """The cells of sweeps without validation. A trial on a subset of the folds leaves the default settings ranked."""
    folds = {fold for cell in cells for fold in cell.measured_folds}
    unvalidated = (cell for cell in cells if cell.scored_runs and not cell.is_candidate and not cell.candidates)
    ablations = set()
    for sweep in group_by(unvalidated, _get_sweep_key).values():
        names = {cell.first_record.row_name for cell in sweep}
        complete_names = {cell.first_record.row_name for cell in sweep if cell.measured_folds == folds}
        for cell in sweep:
            competing_names = names if cell.first_record.method_changes else complete_names
            if any(name != cell.first_record.row_name for name in competing_names):
                ablations.add(cell)
    return ablations


def _find_complete_cells(cells: Sequence[Cell], control: Cell | None) -> set[Cell]:
    """The cells that have every fold and, unless they are `control`, every score."""
    folds = {fold for cell in cells for fold in cell.measured_folds}
    covering = [cell for cell in cells if cell.measured_runs and cell.measured_folds == folds]
    # A mean over fewer clips than the other cells' may have dropped the difficult clips.
    min_uncomputed = min((cell.uncomputed_clip_count for cell in covering), default=0)
    return {
        cell
        for cell in covering
        if cell is control or (cell.has_all_scores and cell.uncomputed_clip_count == min_uncomputed)
    }


def _select_required_pairs(cells: Collection[Cell], control: Cell | None) -> set[FoldSeed]:
    """One (fold, seed) pair per fold: among those of `control`, the one that most `cells` have."""
    counts = Counter(pair for cell in cells for pair in cell.measured_runs)
    control_pairs = control.measured_runs if control else {}
    by_fold = group_by(sorted(counts), lambda pair: pair[0])
    return {max(pairs, key=lambda pair: (pair in control_pairs, counts[pair])) for pairs in by_fold.values()}


def _pair_cells(cells: Sequence[Cell], control: Cell | None) -> list[Cell]:
    """Return `cells` with `shared_pairs` and `is_unpaired` set."""
    complete = _find_complete_cells(cells, control)
    required_pairs = _select_required_pairs(complete, control)
    comparable = {cell for cell in complete if required_pairs <= cell.measured_runs.keys()}
    pair_sets = [frozenset(cell.measured_runs) for cell in comparable]
    shared_pairs = frozenset.intersection(*pair_sets) if pair_sets else None
    return [
        replace(cell, shared_pairs=shared_pairs) if cell in comparable else replace(cell, is_unpaired=cell in complete)
        for cell in cells
    ]


def _compute_all_runs_cell(cell: Cell, baseline: Runs) -> Cell | None:
    if len(cell.compared_runs) == len(cell.measured_runs):
        return None
    return Cell(cell.records, cell.metric, gain=compute_paired_difference(cell.measured_runs, baseline, cell.metric))


def _find_best_and_tied(cells: Sequence[Cell], metric: MetricSpec) -> tuple[set[Cell], set[Cell]]:
    """The ranked cells with the best mean, and those that are not significantly different from them."""
    ranked = [cell for cell in cells if cell.is_ranked]
    if len(ranked) < 2:
        return set(), set()
    best_mean = max(cell.signed_mean for cell in ranked)
    ties = find_ties_with_best([cell.compared_runs for cell in ranked], metric)
    best = {cell for cell in ranked if cell.signed_mean == best_mean}
    return best, {cell for cell, is_tied in zip(ranked, ties, strict=True) if is_tied}


def _compare_cells(cells: Sequence[Cell], control_index: int | None, metric: MetricSpec) -> list[Cell]:
    """Return `cells` under `metric`, with their gains over the control, and the best and tied ones flagged."""
    cells = [replace(cell, metric=metric) for cell in cells]
    if metric.is_reference:
        return cells
    control = None if control_index is None else cells[control_index]
    cells = _pair_cells(cells, control)
    best, tied = _find_best_and_tied(cells, metric)
    compared = []
    for index, cell in enumerate(cells):
        baseline = control.measured_runs if control and index != control_index else {}
        gain = compute_paired_difference(cell.compared_runs, baseline, metric)
        all_runs = _compute_all_runs_cell(cell, baseline)
        compared.append(replace(cell, gain=gain, all_runs=all_runs, is_best=cell in best, is_tied=cell in tied))
    return compared


def compare_column(cells: Sequence[Cell], control: Cell | None, metrics: Sequence[MetricSpec]) -> list[Cell]:
    """Return a copy of each of `cells` with its comparison under `metrics[0]`, and the rest in `secondary_cells`.

    `control` is the one of `cells` that gains are measured from.
    """
    control_index = cells.index(control) if control else None
    ablations = _find_ablations(cells)
    cells = [replace(cell, is_ablation=cell in ablations and cell is not control) for cell in cells]
    columns = [_compare_cells(cells, control_index, metric) for metric in metrics]
    return [replace(primary, secondary_cells=tuple(secondary)) for primary, *secondary in zip(*columns, strict=True)]


def compute_gain(cell: Cell, reference: Cell | None) -> Difference | None:
    """The paired gain of `cell` over `reference`, another cell of its column, under the metric of `cell`."""
    if reference is None or cell.metric.is_reference or reference.records is cell.records:
        return None
    return compute_paired_difference(cell.compared_runs, reference.by_metric[cell.metric].measured_runs, cell.metric)


def rebase_gains(cell: Cell, reference: Cell | None) -> Cell:
    """Return a copy of `cell` whose gains, under every metric, are measured from `reference`."""
    return replace(
        cell,
        gain=compute_gain(cell, reference),
        all_runs=cell.all_runs and rebase_gains(cell.all_runs, reference),
        secondary_cells=tuple(rebase_gains(secondary, reference) for secondary in cell.secondary_cells),
    )
