"""Paired comparisons. Seeds within a fold share their test clips, so the fold is the sampling unit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean

import numpy as np
from scipy import special

from semibreve.core.grouping import group_by
from semibreve.records.schema import Record
from semibreve.tracks.metrics import ACCURACY, MetricSpec

CONFIDENCE_LEVEL = 0.95
# An unpooled variance is estimated from few folds. A Bonferroni correction for more comparisons would hide large gaps.
MAX_UNPOOLED_COMPARISONS = 8

type FoldSeed = tuple[int, int]
#: Scored runs by (fold, seed).
type Runs = Mapping[FoldSeed, Record]


@dataclass(frozen=True)
class Difference:
    """A mean paired difference. `standard_error` is None if there are too few runs to estimate it."""

    mean: float
    standard_error: float | None = None
    degrees_of_freedom: float = 0

    def compute_margin(self, comparison_count: int = 1) -> float | None:
        """Half-width of the t confidence interval, Bonferroni-corrected for `comparison_count` comparisons."""
        if self.standard_error is None:
            return None
        quantile = 1 - (1 - CONFIDENCE_LEVEL) / 2 / comparison_count
        return self.standard_error * float(special.stdtrit(self.degrees_of_freedom, quantile))

    @property
    def is_significant(self) -> bool:
        margin = self.compute_margin()
        return margin is not None and abs(self.mean) > margin + 1e-12

    @property
    def confidence_interval(self) -> tuple[float, float] | None:
        margin = self.compute_margin()
        return None if margin is None else (self.mean - margin, self.mean + margin)


def compute_std(values: Sequence[float]) -> float | None:
    """Sample standard deviation (ddof=1), or None for a single value."""
    mean = fmean(values)
    return math.sqrt(sum((value - mean) ** 2 for value in values) / (len(values) - 1)) if len(values) > 1 else None


def compute_fold_means(values: Mapping[FoldSeed, float]) -> dict[int, float]:
    pairs_by_fold = group_by(sorted(values), lambda pair: pair[0])
    return {fold: fmean(values[pair] for pair in pairs) for fold, pairs in pairs_by_fold.items()}


def _compute_unit_scores(records: Sequence[Record], metric_name: str) -> np.ndarray | None:
    """Mean score over `records` on each resampling unit (a test clip or a group of speakers), shape `(n_units,)`."""
    rows: list[np.ndarray]
    if records[0].track_spec.leaderboard.resampling_unit == "speaker":
        rows = [np.array(record.parts.get(metric_name, [])) for record in records]
    elif metric_name != ACCURACY.name:
        # The `correct` bits determine the sampling variance of no other metric.
        return None
    else:
        rows = [
            np.unpackbits(np.frombuffer(bytes.fromhex(record.correct), np.uint8), count=record.clips.get("test", 0))
            for record in records
            if len(record.correct) == 2 * math.ceil(record.clips.get("test", 0) / 8)
        ]
    return np.mean(rows, 0) if len(rows) == len(records) and len({*map(len, rows)}) == 1 and len(rows[0]) > 1 else None


def _compute_single_fold_difference(
    records: Sequence[Record], baselines: Sequence[Record], metric_name: str
) -> Difference:
    """With one test set, the variance is that over seeds plus that over resampling units.

    A speech run is too expensive to repeat by default, so with one seed it has the second term only.
    """
    differences = [
        record.metrics[metric_name] - baseline.metrics[metric_name]
        for record, baseline in zip(records, baselines, strict=True)
    ]
    mean = fmean(differences)
    seed_std = compute_std(differences)
    if seed_std is None and records[0].track_spec.leaderboard.resampling_unit == "clip":
        return Difference(mean)
    scores = _compute_unit_scores(records, metric_name)
    baseline_scores = _compute_unit_scores(baselines, metric_name)
    if scores is None or baseline_scores is None or len(scores) != len(baseline_scores):
        return Difference(mean)
    seed_variance = (seed_std or 0) ** 2 / len(differences)
    unit_variance = float((scores - baseline_scores).var(ddof=1)) / len(scores)
    variance = seed_variance + unit_variance
    # Welch-Satterthwaite degrees of freedom.
    denominator = seed_variance**2 / max(1, len(differences) - 1) + unit_variance**2 / (len(scores) - 1)
    return Difference(mean, math.sqrt(variance), variance**2 / denominator if denominator else 1)


def compute_paired_difference(runs: Runs, baseline: Runs, metric: MetricSpec = ACCURACY) -> Difference | None:
    """`runs` minus `baseline` in `metric`, over their common (fold, seed) pairs. None if they have none."""
    pairs = sorted(runs.keys() & baseline.keys())
    if not pairs:
        return None
    by_pair = {pair: runs[pair].metrics[metric.name] - baseline[pair].metrics[metric.name] for pair in pairs}
    differences = list(compute_fold_means(by_pair).values())
    if (std := compute_std(differences)) is None:
        return _compute_single_fold_difference(
            [runs[pair] for pair in pairs], [baseline[pair] for pair in pairs], metric.name
        )
    return Difference(fmean(differences), std / math.sqrt(len(differences)), len(differences) - 1)


def average_over_corpora(differences: Sequence[Difference]) -> Difference:
    """The unweighted mean of one paired difference per corpus, with the corpus as the sampling unit.

    The interval is Student's t over the corpora. A few corpora can agree by chance, so it is never narrower than the
    interval that the corpora's own standard errors give. One corpus keeps its own interval.
    """
    means = [difference.mean for difference in differences]
    if (std := compute_std(means)) is None:
        return differences[0]
    count = len(differences)
    between = Difference(fmean(means), std / math.sqrt(count), count - 1)
    variances = [(error**2, item.degrees_of_freedom) for item in differences if (error := item.standard_error)]
    if not variances:
        return between
    total_variance = sum(variance for variance, _ in variances)
    # Welch-Satterthwaite degrees of freedom.
    degrees_of_freedom = total_variance**2 / sum(variance**2 / degrees for variance, degrees in variances)
    within = Difference(between.mean, math.sqrt(total_variance) / count, degrees_of_freedom)
    return max(between, within, key=lambda difference: difference.compute_margin() or 0)


@cache
def compute_tukey_critical_value(method_count: int, degrees_of_freedom: int) -> float:
    """The `CONFIDENCE_LEVEL` quantile of the studentized range, divided by the square root of 2.

    It integrates the distribution function on a grid, since importing and calling `scipy.stats` would take longer
    than building a small site.
    """
    # The estimated standard deviation is the root of a scaled chi-squared variable, and is integrated in log space.
    min_square, max_square = special.chdtri(degrees_of_freedom, [1 - 1e-9, 1e-9]).tolist()
    squares = np.geomspace(min_square, max_square, 161)[:, None]
    square_weights = special.softmax(degrees_of_freedom / 2 * np.log(squares) - squares / 2)
    scales = np.sqrt(squares / degrees_of_freedom)
    maxima = np.linspace(-7, 8, 76)
    weights = method_count * square_weights * special.softmax(-(maxima**2) / 2)
    low = 0.0
    high = 2 * (Difference(0, 1, degrees_of_freedom).compute_margin(math.comb(method_count, 2)) or 0)
    while high - low > 1e-7 * high:
        middle = (low + high) / 2
        within_range = special.ndtr(maxima) - special.ndtr(maxima - middle * scales)
        if (weights * within_range ** (method_count - 1)).sum() < CONFIDENCE_LEVEL:
            low = middle
        else:
            high = middle
    return high / math.sqrt(2)


def find_ties_with_best(candidates: Sequence[Runs], metric: MetricSpec = ACCURACY) -> list[bool]:
    """Whether each of `candidates` is not significantly different from the one with the best mean.

    All must have the same (fold, seed) pairs. The best is selected post hoc, so the correction is for all pairwise
    comparisons: Tukey's HSD test, with folds as blocks. Two methods whose difference has a higher variance than the
    others' must also differ significantly under their unpooled variance.
    """
    by_pair = [{pair: run.metrics[metric.name] for pair, run in runs.items()} for runs in candidates]
    scores = metric.sign * np.array([list(compute_fold_means(values).values()) for values in by_pair])
    method_count, fold_count = scores.shape
    best_index = int(scores.mean(1).argmax())
    if fold_count == 1 or method_count == 1:
        comparison_count = max(1, math.comb(method_count, 2))
        differences = [compute_paired_difference(candidates[best_index], runs, metric) for runs in candidates]
        return [
            not difference
            or (margin := difference.compute_margin(comparison_count)) is None
            or metric.sign * difference.mean <= margin
            for difference in differences
        ]
    degrees_of_freedom = (method_count - 1) * (fold_count - 1)
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    pooled_error = math.sqrt(2 * (residuals**2).sum() / degrees_of_freedom / fold_count)
    pooled_margin = compute_tukey_critical_value(method_count, degrees_of_freedom) * pooled_error
    gaps = scores[best_index] - scores
    t_critical = Difference(0, 1, fold_count - 1).compute_margin(min(method_count - 1, MAX_UNPOOLED_COMPARISONS)) or 0
    margins = np.maximum(pooled_margin, t_critical * gaps.std(1, ddof=1) / math.sqrt(fold_count))
    return [bool(is_tied) for is_tied in gaps.mean(1) <= margins + 1e-12]
