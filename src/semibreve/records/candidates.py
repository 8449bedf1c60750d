"""Comparing the candidate settings of a sweep by their pool scores. No test score takes part."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from semibreve.core.config import format_settings
from semibreve.core.grouping import group_by
from semibreve.data.splits.budgets import ALL_LABELS
from semibreve.planning.run_config import Run
from semibreve.records.schema import Record


@dataclass(frozen=True)
class Candidate:
    method: str
    #: The settings that differ from the defaults, formatted, except those of the whole suite.
    changes: str
    #: The mean pool accuracy, or mAP, on each dataset, or None if one of its runs has none yet.
    scores: dict[str, float | None]

    @property
    def mean_score(self) -> float | None:
        """The mean over datasets, or None if a dataset has no score."""
        scores = [score for score in self.scores.values() if score is not None]
        return fmean(scores) if len(scores) == len(self.scores) else None


def _get_pool_score(record: Record | None) -> float | None:
    """A run that diverged scores 0."""
    if record is None:
        return None
    return 0 if record.status == "diverged" else record.pool_score


def _average_pool_score(runs: Sequence[Run], records: Mapping[str, Record]) -> float | None:
    scores = [score for run in runs if (score := _get_pool_score(records.get(run.key))) is not None]
    return fmean(scores) if len(scores) == len(runs) else None


def collect_candidates(runs: Sequence[Run], records: Mapping[str, Record]) -> dict[str, list[Candidate]]:
    """Return the candidates of each method that has several among `runs`. `records` are by run key."""
    shared_changes = set.intersection(*(set(run.config.recipe_changes.items()) for run in runs))

    def get_row_key(run: Run) -> tuple[str, str]:
        changes = {
            name: value for name, value in run.config.recipe_changes.items() if (name, value) not in shared_changes
        }
        return run.config.method.name, format_settings(changes | run.config.method_changes)

    candidates = []
    for (method, changes), row in group_by([run for run in runs if run.labels != ALL_LABELS], get_row_key).items():
        cells = group_by(row, lambda run: run.config.dataset.name)
        scores = {dataset: _average_pool_score(cell, records) for dataset, cell in cells.items()}
        candidates.append(Candidate(method, changes, scores))
    sweeps = group_by(candidates, lambda candidate: candidate.method)
    return {method: sweep for method, sweep in sweeps.items() if len(sweep) > 1}


def choose_candidate(sweep: Sequence[Candidate]) -> Candidate | None:
    """Return the candidate with the highest mean, or None if one has no mean. A tie goes to the defaults."""
    if any(candidate.mean_score is None for candidate in sweep):
        return None
    return max(sweep, key=lambda candidate: (candidate.mean_score, not candidate.changes))
