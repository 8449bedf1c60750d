"""Scoring a recogniser's outputs against the text that was to be read."""

import math
from collections.abc import Sequence

import numpy as np

from semibreve.core.errors import SemibreveError, error_context
from semibreve.data.pronunciation import PHONE_IDS, PHONES, Lexicon
from semibreve.tracks.reading.verdicts import Verdict, Word
from semibreve.tracks.reading.verification import compute_misread_score, compute_word_scores
from semibreve.tracks.speech.decoding import (
    align_phones,
    compute_phone_scores,
    compute_prefix_log_likelihoods,
    compute_word_spans,
    greedy_decode,
)
from semibreve.tracks.speech.recogniser import FRAME_SECONDS

# A word's pronunciation is chosen on the frames that this many words on either side of it are aligned to.
CONTEXT_WORDS = 2
# The insertion bonus per phone, in nats. Without it, the likeliest prefix omits final words that were read poorly.
PHONE_INSERTION_BONUS = 3.5

#: The phone IDs of each word.
type Pronunciation = list[list[int]]


def _flatten_phones(pronunciation: Pronunciation) -> list[int]:
    return [phone for word in pronunciation for phone in word]


def _compute_log_likelihood(log_probs: np.ndarray, pronunciation: Pronunciation) -> float:
    return float(compute_prefix_log_likelihoods(log_probs, _flatten_phones(pronunciation))[-1])


class Prompt:
    """The words to be read, as `words_of` tokenises them, with every pronunciation that `dictionary` has."""

    def __init__(self, words: Sequence[str], dictionary: Lexicon) -> None:
        self.words = words
        if not self.words:
            raise SemibreveError("The prompt has no words.")
        with error_context("The prompt"):
            dictionary.pronounce(self.words, "a file, and name that as the lexicon")
        self.variants = [
            [[PHONE_IDS[phone] for phone in variant] for variant in dictionary.choices(word)] for word in self.words
        ]
        self.default_pronunciation = [variants[0] for variants in self.variants]

    def _choose_pronunciation(self, log_probs: np.ndarray, word_count: int) -> Pronunciation:
        """Return the most likely pronunciation of each of the first `word_count` words."""
        pronunciation = self.default_pronunciation[:word_count]
        ends = np.cumsum([0, *map(len, pronunciation)])
        frames = np.rint(align_phones(log_probs, _flatten_phones(pronunciation)) / FRAME_SECONDS).astype(int) - 1
        starts = [0, *frames[ends[1:-1]].tolist(), len(log_probs)]
        for index, variants in enumerate(self.variants[:word_count]):
            if len(variants) > 1:
                first = max(0, index - CONTEXT_WORDS)
                last = min(word_count, index + CONTEXT_WORDS + 1)
                preceding = pronunciation[first:index]
                following = pronunciation[index + 1 : last]
                segment = log_probs[starts[first] : starts[last]]
                log_likelihoods = [
                    _compute_log_likelihood(segment, [*preceding, variant, *following]) for variant in variants
                ]
                pronunciation[index] = variants[np.argmax(log_likelihoods)]
        return pronunciation

    def count_attempted_words(self, log_probs: np.ndarray) -> int:
        """Return the number of words in the prompt's most likely prefix."""
        phone_counts = np.cumsum([0, *map(len, self.default_pronunciation)])
        log_likelihoods = compute_prefix_log_likelihoods(log_probs, _flatten_phones(self.default_pronunciation))
        return int((log_likelihoods[phone_counts] + PHONE_INSERTION_BONUS * phone_counts).argmax())

    def score_attempted_words(self, log_probs: np.ndarray) -> list[Word]:
        word_count = self.count_attempted_words(log_probs)
        return self.score_words(log_probs, word_count)[0] if word_count else []

    def score_words(self, log_probs: np.ndarray, word_count: int) -> tuple[list[Word], float]:
        """Return the first `word_count` words with their times and scores, and their mispronunciation score."""
        pronunciation = self._choose_pronunciation(log_probs, word_count)
        scores = compute_phone_scores(log_probs, _flatten_phones(pronunciation))
        spans = compute_word_spans(align_phones(log_probs, _flatten_phones(pronunciation)), pronunciation)
        rows = zip(self.words[:word_count], spans, compute_word_scores(scores, pronunciation).tolist(), strict=True)
        words = [Word(word, round(start, 2), round(end, 2), score) for word, (start, end), score in rows]
        return words, compute_misread_score(log_probs, _flatten_phones(pronunciation), scores)

    def compute_verdict(self, log_probs: np.ndarray, threshold: float, word_threshold: float) -> Verdict:
        """Score the whole prompt. If the recording is too short for it, it is misread and every word scores 0."""
        words = [Word(word, 0, 0, 0) for word in self.words]
        misread_score = math.inf
        if math.isfinite(_compute_log_likelihood(log_probs, self.default_pronunciation)):
            words, misread_score = self.score_words(log_probs, len(self.words))
        decoded_phones = [PHONES[phone] for phone in greedy_decode(log_probs)]
        is_complete = math.isfinite(misread_score) and self.count_attempted_words(log_probs) == len(words)
        return Verdict(
            is_misread=misread_score > threshold,
            doubt=misread_score,
            threshold=threshold,
            words=words,
            heard=decoded_phones,
            attempted_words=words if is_complete else self.score_attempted_words(log_probs),
            word_threshold=word_threshold,
        )
