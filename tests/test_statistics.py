"""Seeded simulations, with random effects of fold, seed and method."""

from itertools import repeat
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

from semibreve.leaderboard.statistics import (
    Difference,
    average_over_corpora,
    compute_paired_difference,
    compute_tukey_critical_value,
    find_ties_with_best,
)
from semibreve.tracks.metrics import PHONE_ERROR_RATE
from semibreve.tracks.registry import TRACKS
from semibreve.tracks.speech.scoring import evaluate_with_jackknife

TRIAL_COUNT = 1500


def make_tagging_record(accuracy, **fields):
    return SimpleNamespace(track_spec=TRACKS["tagging"], metrics={"accuracy": accuracy}, **fields)


def simulate_runs(rng, gains, fold_count, seed_count, noise=1.0):
    """Fold and seed effects are common to all methods. A method-by-fold interaction is common to a fold's seeds."""
    common_effects = (
        rng.normal(0, 0.05, (fold_count, 1))
        + rng.normal(0, 0.02, seed_count)
        + rng.normal(0, 0.02, (fold_count, seed_count))
    )
    method_effects = rng.normal(0, 0.02, (len(gains), fold_count, 1)) + rng.normal(
        0, 0.015, (len(gains), fold_count, seed_count)
    )
    scores = 0.7 + np.reshape(gains, (-1, 1, 1)) + common_effects + method_effects * np.reshape(noise, (-1, 1, 1))
    return [
        {pair: make_tagging_record(score) for pair, score in np.ndenumerate(method_scores)} for method_scores in scores
    ]


@pytest.mark.parametrize(("fold_count", "seed_count"), [(5, 1), (5, 3), (10, 5), (2, 3)])
def test_intervals_cover_the_true_gain(fold_count, seed_count):
    rng = np.random.default_rng(0)
    differences = [
        compute_paired_difference(*simulate_runs(rng, [0.03, 0], fold_count, seed_count)) for _ in range(TRIAL_COUNT)
    ]
    assert (
        0.93
        <= np.mean([abs(difference.mean - 0.03) <= difference.compute_margin() for difference in differences])
        <= 0.97
    )


@pytest.mark.parametrize("seed_count", [2, 5])
def test_intervals_on_a_single_fold_include_test_clip_variance(seed_count):
    rng = np.random.default_rng(0)
    covered = []
    for _ in range(TRIAL_COUNT):
        candidates = []
        for accuracy in (0.75, 0.7):
            probabilities = np.where(rng.random(300) < accuracy, 0.95, 0.05) + rng.normal(0, 0.01, (seed_count, 1))
            candidates.append(
                {
                    (1, seed): make_tagging_record(
                        bits.mean(), correct=np.packbits(bits).tobytes().hex(), clips={"test": 300}
                    )
                    for seed, bits in enumerate(rng.random((seed_count, 300)) < probabilities)
                }
            )
        difference = compute_paired_difference(*candidates)
        covered.append(abs(difference.mean - 0.05 * 0.9) <= difference.compute_margin())
    assert np.mean(covered) >= 0.93


def test_a_speech_interval_includes_test_speaker_variance():
    """The simulation has a speaker effect and a method-by-speaker interaction."""
    rng = np.random.default_rng(0)
    covered = []
    speakers = np.repeat(np.arange(50), 4)
    utterances = [SimpleNamespace(speaker=speaker) for speaker in speakers]
    for _ in range(TRIAL_COUNT // 3):
        speaker_effects = rng.normal(0, 0.1, 50)
        candidates = []
        for mean in (0.43, 0.4):
            errors = (mean + speaker_effects + rng.normal(0, 0.04, 50))[speakers] + rng.normal(0, 0.03, len(speakers))
            evaluation = evaluate_with_jackknife(lambda mask, errors=errors: {"per": errors[mask].mean()}, utterances)
            record = SimpleNamespace(track_spec=TRACKS["reading"], metrics=evaluation.metrics, parts=evaluation.parts)
            candidates.append({(1, 0): record})
        difference = compute_paired_difference(*candidates, PHONE_ERROR_RATE)
        covered.append(abs(difference.mean - 0.03) <= difference.compute_margin())
    assert 0.93 <= np.mean(covered) <= 0.97


@pytest.mark.parametrize(
    ("method_count", "fold_count", "seed_count", "noise"),
    [(2, 5, 1, 1), (4, 5, 3, 1), (26, 5, 1, 1), (17, 6, 1, [3] * 3 + [1] * 14), (5, 10, 1, [3, 3, 1, 1, 1])],
)
def test_the_family_wise_error_rate_is_controlled(method_count, fold_count, seed_count, noise):
    rng = np.random.default_rng(0)
    rejections = [
        not all(find_ties_with_best(simulate_runs(rng, [0] * method_count, fold_count, seed_count, noise)))
        for _ in range(TRIAL_COUNT)
    ]
    assert np.mean(rejections) <= 0.07


def test_a_much_worse_method_is_significantly_different():
    rng = np.random.default_rng(0)
    tied = np.mean([find_ties_with_best(simulate_runs(rng, [0, 0, 0, -0.12], 5, 3)) for _ in range(200)], 0)
    assert tied[3] < 0.1 < 0.9 < tied[:3].min()


def test_the_interval_matches_a_paired_t_test_on_fold_means():
    method_runs, baseline_runs = simulate_runs(np.random.default_rng(0), [0, 0], 5, 2)
    means = [
        [sum(runs[fold, seed].metrics["accuracy"] for seed in (0, 1)) / 2 for fold in range(5)]
        for runs in (method_runs, baseline_runs)
    ]
    difference = compute_paired_difference(method_runs | {(0, 7): make_tagging_record(1)}, baseline_runs)
    assert (
        difference.mean - difference.compute_margin(),
        difference.mean + difference.compute_margin(),
    ) == pytest.approx(stats.ttest_rel(*means).confidence_interval())


@pytest.mark.parametrize(("corpus_count", "corpus_std"), [(2, 0.05), (3, 0), (3, 0.01), (3, 0.05), (5, 0.05)])
def test_the_interval_across_corpora_covers_the_mean_gain_of_their_population(corpus_count, corpus_std):
    """Each corpus has its own true gain, number of folds and noise."""
    rng = np.random.default_rng(0)
    trial_count = 10_000
    corpora = []
    for fold_count, noise in [(5, 0.02), (6, 0.05), (3, 0.005), (10, 0.03), (5, 0.01)][:corpus_count]:
        gains = rng.normal(0.03, corpus_std, (trial_count, 1)) + rng.normal(0, noise, (trial_count, fold_count))
        errors = gains.std(1, ddof=1) / fold_count**0.5
        corpora.append(map(Difference, gains.mean(1).tolist(), errors.tolist(), repeat(fold_count - 1), strict=False))
    averages = map(average_over_corpora, zip(*corpora, strict=True))
    covered = [abs(average.mean - 0.03) <= average.compute_margin() for average in averages]
    assert np.mean(covered) >= 0.94
    if corpus_std >= 0.05:
        assert np.mean(covered) <= 0.985


def test_the_interval_across_corpora_is_a_t_interval_with_a_floor_from_their_own_errors():
    means = [0.02, 0.1, 0.07]
    interval = average_over_corpora([Difference(mean, 0.001, 4) for mean in means]).confidence_interval
    assert interval == pytest.approx(stats.ttest_1samp(means, 0).confidence_interval())
    margin = average_over_corpora([Difference(0.05, 0.02, 4)] * 2).compute_margin()
    assert margin == pytest.approx(stats.t.ppf(0.975, 8) * 0.02 / 2**0.5)


@pytest.mark.parametrize(("method_count", "degrees_of_freedom"), [(2, 1), (3, 8), (26, 100), (300, 2691)])
def test_the_tukey_critical_value_matches_scipy(method_count, degrees_of_freedom):
    studentized_range = compute_tukey_critical_value(method_count, degrees_of_freedom) * 2**0.5
    assert stats.studentized_range.cdf(studentized_range, method_count, degrees_of_freedom) == pytest.approx(0.95)


def test_macro_f1_on_a_single_fold_does_not_borrow_the_variance_of_accuracy():
    def make_runs(bits):
        fields = {"track_spec": TRACKS["tagging"], "correct": bits, "clips": {"test": 8}}
        return {(1, seed): SimpleNamespace(metrics={"accuracy": 0.5, "macro_f1": 0.4}, **fields) for seed in (0, 1)}

    runs = make_runs("f0"), make_runs("0f")
    assert compute_paired_difference(*runs).confidence_interval
    assert compute_paired_difference(*runs, TRACKS["tagging"].get_metric("macro_f1")).confidence_interval is None
