"""The mispronunciation scores of utterances and of words, and their decision thresholds."""

from collections.abc import Sequence

import numpy as np

from semibreve.tracks.speech.decoding import compute_prefix_log_likelihoods
from semibreve.tracks.speech.scoring import compute_binary_metrics

LIKELIHOOD_WEIGHT = 4
# Without both classes among the validation targets, the threshold flags this fraction of the utterances.
DEFAULT_MISREAD_FRACTION = 0.1
CANDIDATE_COUNT = 100
SMOOTHING_WIDTH = 9
# For a model whose validation speakers have no phone ratings. It was chosen on those of speechocean762.
DEFAULT_WORD_THRESHOLD = 0.001


def compute_misread_score(log_probs: np.ndarray, prompt: Sequence[int], phone_scores: np.ndarray) -> float:
    """Return the mispronunciation score in nats, which is `Verdict.doubt`. Higher means more likely misread.

    It combines the lowest of `phone_scores` with the prompt's log-likelihood per phone, which also detects insertions.
    """
    return float(
        -phone_scores.min() - LIKELIHOOD_WEIGHT * compute_prefix_log_likelihoods(log_probs, prompt)[-1] / len(prompt)
    )


def compute_word_minima(phone_values: np.ndarray, words: Sequence[Sequence[int]]) -> np.ndarray:
    """Reduce `phone_values`, shape `(phones,)`, to each word's minimum. `words` holds each word's phone IDs."""
    return np.asarray(np.minimum.reduceat(phone_values, np.cumsum([0, *map(len, words[:-1])])))


def compute_word_scores(phone_scores: np.ndarray, words: Sequence[Sequence[int]]) -> np.ndarray:
    """Return each word's `Word.score`, from the log-posteriors `phone_scores`."""
    return np.asarray(np.exp(compute_word_minima(phone_scores, words)))


def _find_smoothed_peak(curve: np.ndarray) -> int:
    return int(np.convolve(np.pad(curve, SMOOTHING_WIDTH // 2, "edge"), np.ones(SMOOTHING_WIDTH), "valid").argmax())


def choose_word_threshold(word_scores: np.ndarray, targets: np.ndarray) -> float:
    """Return the threshold on `word_scores` with the fewest errors against `targets` (1, 0, or NaN if unknown).

    The threshold that maximises F1 would flag more words than were misread, and so bias the correct words per minute.
    """
    has_target = ~np.isnan(targets)
    if len(set(targets[has_target].tolist())) < 2:
        return DEFAULT_WORD_THRESHOLD
    scores = word_scores[has_target]
    is_misread = targets[has_target] > 0
    # Flagging more than twice the misread words makes more errors than flagging none.
    candidates = np.quantile(scores, np.linspace(0, min(1, 2 * is_misread.mean()), CANDIDATE_COUNT))
    accuracies = np.array([((scores < threshold) == is_misread).mean() for threshold in candidates])
    return float(candidates[_find_smoothed_peak(accuracies)])


def choose_threshold(misread_scores: np.ndarray, targets: np.ndarray) -> float:
    """Return the threshold on `misread_scores` that maximises F1 against `targets` (1, 0, or NaN if unknown).

    Positives are rare, so the F1 curve is smoothed with a moving average first.
    """
    has_target = ~np.isnan(targets)
    if len(set(targets[has_target].tolist())) < 2:
        return float(np.quantile(misread_scores, 1 - DEFAULT_MISREAD_FRACTION))
    candidates = np.quantile(misread_scores[has_target], np.linspace(0, 1, CANDIDATE_COUNT))
    f1_curve = np.array(
        [
            compute_binary_metrics(misread_scores[has_target] > threshold, targets[has_target] > 0)["f1"]
            for threshold in candidates
        ]
    )
    return float(candidates[_find_smoothed_peak(f1_curve)])
