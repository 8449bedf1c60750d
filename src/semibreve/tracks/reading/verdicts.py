"""The result of verifying a reading, and the fluency summary of any number of them."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Word:
    """One word of the prompt, with its alignment and pronunciation score."""

    word: str
    #: In seconds. A streaming network's times include its emission delay.
    start: float
    end: float
    #: The posterior probability of the word's least likely phone, from 0 to 1.
    score: float


@dataclass(frozen=True)
class Verdict:
    """The result of verifying one reading."""

    is_misread: bool
    #: The mispronunciation score, in nats. `is_misread` is `doubt > threshold`, which is tuned on validation speakers.
    doubt: float
    threshold: float
    words: list[Word]
    #: The greedy-decoded phones, which are independent of the prompt.
    heard: list[str]
    #: The words up to where the reader stopped, aligned without the rest of the prompt.
    attempted_words: list[Word]
    #: A word is misread if its `score` is below this.
    word_threshold: float


@dataclass(frozen=True)
class ProblemWord:
    word: str
    misread_count: int
    attempt_count: int


@dataclass(frozen=True)
class ReadingSummary:
    """The fluency of one or more readings, usually by one reader."""

    reading_count: int
    attempted_word_count: int
    correct_word_count: int
    #: The total time from each reading's first attempted word to its last, including the pauses between them.
    seconds: float
    #: The words that were misread at least once, by descending `misread_count` and then by descending error rate.
    problem_words: list[ProblemWord]

    @property
    def correct_words_per_minute(self) -> float:
        """NaN if no word was attempted."""
        return 60 * self.correct_word_count / self.seconds if self.seconds else math.nan


def summarise_readings(verdicts: Iterable[Verdict]) -> ReadingSummary:
    """Return the correct words per minute and the problem words of `verdicts`, which may have different prompts."""
    verdicts = list(verdicts)
    attempt_counts = Counter(word.word for verdict in verdicts for word in verdict.attempted_words)
    misread_counts = Counter(
        word.word for verdict in verdicts for word in verdict.attempted_words if word.score < verdict.word_threshold
    )
    problem_words = [ProblemWord(word, count, attempt_counts[word]) for word, count in misread_counts.items()]
    return ReadingSummary(
        reading_count=len(verdicts),
        attempted_word_count=attempt_counts.total(),
        correct_word_count=attempt_counts.total() - misread_counts.total(),
        seconds=math.fsum(words[-1].end - words[0].start for verdict in verdicts if (words := verdict.attempted_words)),
        problem_words=sorted(problem_words, key=lambda entry: (-entry.misread_count, entry.attempt_count, entry.word)),
    )
