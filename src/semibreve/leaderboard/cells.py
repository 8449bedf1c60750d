"""A table cell: the runs of one method at one label budget, and their summary statistics."""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean

from semibreve.core.formatting import format_count
from semibreve.core.fs import hash_json, slugify
from semibreve.leaderboard.statistics import Difference, FoldSeed, Runs, compute_fold_means, compute_std
from semibreve.records.schema import FINAL_STATUSES, Record
from semibreve.tracks.metrics import MetricSpec

NOT_COMPUTED = "not computed"
SINGLE_RUN = "single run"
OUTDATED = "method edited since"


@dataclass(frozen=True, eq=False)
class Cell:
    """One method at one budget. Its statistics are over `compared_runs`, with equal weight for each fold.

    Cells are compared and hashed by identity.
    """

    records: list[Record]
    metric: MetricSpec
    #: If `records` were selected on validation: all the runs that they were selected from.
    candidates: list[Record] = field(default_factory=list)
    #: If `records` were selected on validation: the number of settings that its row's title claims.
    sweep_size: int = 0
    #: Whether `records` are another cell's `candidates`. Ranking them would be model selection on the test set.
    is_candidate: bool = False
    #: Whether `records` are one setting of a sweep without validation, which is unranked for the same reason.
    is_ablation: bool = False
    #: The (fold, seed) pairs that its column is compared on. None if it is not comparable with the other cells.
    shared_pairs: frozenset[FoldSeed] | None = None
    #: Whether it is complete, but lacks the seeds that its column is compared on.
    is_unpaired: bool = False
    #: Whether the method's current source differs from the one that ran.
    is_outdated: bool = False
    is_best: bool = False
    is_tied: bool = False
    gain: Difference | None = None
    #: The same cell over all its runs, if it has more than `shared_pairs`.
    all_runs: Cell | None = None
    #: Mean training time, teachers included, on the table's hardware.
    train_seconds: float | None = None
    #: The same runs under each of the table's secondary metrics.
    secondary_cells: tuple[Cell, ...] = field(default=(), repr=False)

    @property
    def first_record(self) -> Record:
        return self.records[0]

    @property
    def by_metric(self) -> dict[MetricSpec, Cell]:
        return {cell.metric: cell for cell in (self, *self.secondary_cells)}

    @cached_property
    def slug(self) -> str:
        record = self.first_record
        key = hash_json(record.entry, record.method, record.labels, bool(self.candidates))
        return f"{slugify(record.dataset)}-{slugify(record.method)}-{key}"

    @cached_property
    def scored_runs(self) -> Runs:
        return {(run.fold, run.seed): run for run in self.records if run.is_scored and run.fold is not None}

    @cached_property
    def measured_runs(self) -> Runs:
        """The scored runs that have `metric`."""
        return {pair: run for pair, run in self.scored_runs.items() if self.metric.name in run.metrics}

    @cached_property
    def measured_folds(self) -> set[int]:
        return {fold for fold, _ in self.measured_runs}

    @cached_property
    def compared_runs(self) -> Runs:
        pairs = self.shared_pairs
        return {pair: run for pair, run in self.measured_runs.items() if pairs is None or pair in pairs}

    @property
    def uncomputed_clip_count(self) -> int:
        return max(record.uncomputed.get(self.metric.name, 0) for record in self.records)

    @property
    def has_all_scores(self) -> bool:
        """Whether each run with a final status has `metric`. An interrupted run is no evidence about its method."""
        return len(self.measured_runs) == sum(record.status in FINAL_STATUSES for record in self.records)

    @property
    def is_ranked(self) -> bool:
        return self.shared_pairs is not None and self.has_all_scores and not (self.is_candidate or self.is_ablation)

    @cached_property
    def fold_means(self) -> dict[int, float]:
        return compute_fold_means({pair: run.metrics[self.metric.name] for pair, run in self.compared_runs.items()})

    @cached_property
    def mean(self) -> float | None:
        return fmean(self.fold_means.values()) if self.fold_means else None

    @property
    def signed_mean(self) -> float:
        """Higher is better, for any metric. It is rounded, so that equal means compare equal."""
        return -math.inf if self.mean is None else round(self.metric.sign * self.mean, 12)

    @cached_property
    def std(self) -> float | None:
        """Standard deviation over folds, or over seeds if there is one fold."""
        run_scores = (run.metrics[self.metric.name] for run in self.compared_runs.values())
        values = list(self.fold_means.values() if len(self.fold_means) > 1 else run_scores)
        return compute_std(values) if values else None

    @cached_property
    def caveats(self) -> list[str]:
        status_counts = Counter(record.status for record in self.records if record.status != "finished")
        if status_counts["not run"] == len(self.records):
            return ["not run"]
        caveats = [f"{count} {status}" for status, count in sorted(status_counts.items())]
        fold_count = len(self.first_record.data.folds)
        if 0 < len(self.fold_means) < fold_count:
            caveats.append(f"{len(self.fold_means)} of {fold_count} folds")
        if run_count := len(self.scored_runs) - len(self.measured_runs):
            caveats.append(f"{self.metric.title} {NOT_COMPUTED} for {format_count(run_count, 'run')}")
        elif self.uncomputed_clip_count:
            caveats.append(f"{self.metric.title} {NOT_COMPUTED} for {format_count(self.uncomputed_clip_count, 'clip')}")
        expected_count = self.sweep_size * len(self.records)
        if unscored_count := expected_count - sum(run.is_scored for run in self.candidates):
            caveats.append(f"{unscored_count} of {expected_count} candidate runs unscored")
        conditions = {
            OUTDATED: self.is_outdated,
            SINGLE_RUN: len(self.compared_runs) == 1,
            "other seeds, unranked": self.is_unpaired,
            "candidate, unranked": self.is_candidate,
            "ablation, unranked": self.is_ablation,
        }
        return caveats + [caveat for caveat, applies in conditions.items() if applies]
