"""The reading track's metrics."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from semibreve.features.speech_store import Utterance
from semibreve.tracks.reading.task import detect_speech_frames
from semibreve.tracks.reading.verification import compute_misread_score, compute_word_minima, compute_word_scores
from semibreve.tracks.speech.decoding import align_phones, compute_phone_scores, greedy_decode
from semibreve.tracks.speech.recogniser import FRAME_SECONDS
from semibreve.tracks.speech.scoring import Scores, compute_binary_metrics, compute_edit_distance, compute_roc_auc

# The source paper's rule classifies an utterance as misread if it has more phone errors than this.
MAX_PHONE_ERRORS = 1
# A word is misread if the mean rating of any of its phones is below this, on a scale from 0 to 2.
MIN_CORRECT_RATING = 0.5
CHILDREN_METRICS = ("per", "f1", "auc", "f1_error_rule", "f1_flag_all")


def compute_speech_centroid(features: Tensor) -> float:
    """Return the mean time, in seconds, of the frames of `features` whose energy is above the utterance's mean."""
    is_speech, _ = detect_speech_frames(features.float().sum(1).unsqueeze(0), torch.tensor([len(features)]))
    return (is_speech[0].nonzero().double().mean().item() + 0.5) * FRAME_SECONDS


class ReadingScorer:
    """Per-utterance results of a recogniser, from which metrics are computed on any subset."""

    def __init__(
        self, utterances: Sequence[Utterance], features: Sequence[Tensor], outputs: Sequence[np.ndarray]
    ) -> None:
        prompts = [utterance.prompt for utterance in utterances]
        phone_scores = list(map(compute_phone_scores, outputs, prompts))
        hypotheses = list(map(greedy_decode, outputs))
        self.emits_only_blanks = not any(hypotheses)
        self.error_counts = np.array(list(map(compute_edit_distance, prompts, hypotheses)))
        self.phone_counts = np.array(list(map(len, prompts)))
        self.misread_scores = np.array(list(map(compute_misread_score, outputs, prompts, phone_scores)))
        phone_times = list(map(align_phones, outputs, prompts))
        self.delays = np.array([times.mean() for times in phone_times]) - list(map(compute_speech_centroid, features))
        self.seconds = np.array([np.ptp(times) + FRAME_SECONDS for times in phone_times])
        self.speaker_indices = np.unique([utterance.speaker for utterance in utterances], return_inverse=True)[1]
        self.targets = np.array([utterance.is_misread for utterance in utterances], float)
        self.is_child = np.array([bool(utterance.is_child) for utterance in utterances])
        self.phone_scores = np.concatenate(phone_scores)
        self.ratings = np.concatenate(
            [utterance.ratings or [math.nan] * len(utterance.prompt) for utterance in utterances]
        )
        words = [word for utterance in utterances for word in utterance.phones]
        #: The index of each word's utterance.
        self.utterance_indices = np.arange(len(utterances)).repeat([len(utterance.phones) for utterance in utterances])
        self.word_scores = compute_word_scores(self.phone_scores, words)
        word_ratings = compute_word_minima(self.ratings, words)
        self.word_targets = np.where(np.isnan(word_ratings), math.nan, word_ratings < MIN_CORRECT_RATING)

    def _compute_word_metrics(self, mask: np.ndarray, word_threshold: float) -> Scores:
        """Word-level F1, and the mean absolute error of a speaker's correct words per minute, against the ratings."""
        has_target = mask[self.utterance_indices] & ~np.isnan(self.word_targets)
        if not (targets := self.word_targets[has_target] > 0).any():
            return {}
        is_flagged = self.word_scores[has_target] < word_threshold
        rated_indices = np.unique(self.utterance_indices[has_target])
        minutes = np.bincount(self.speaker_indices[rated_indices], self.seconds[rated_indices]) / 60
        word_speakers = self.speaker_indices[self.utterance_indices[has_target]]

        def compute_rate_error(count_errors: np.ndarray) -> float:
            return float((np.abs(np.bincount(word_speakers, count_errors))[minutes > 0] / minutes[minutes > 0]).mean())

        return {
            "word_f1": compute_binary_metrics(is_flagged, targets)["f1"],
            "wcpm_error": compute_rate_error(is_flagged.astype(float) - targets),
            "wcpm_error_flag_none": compute_rate_error(targets),
        }

    def _compute_subset_metrics(self, mask: np.ndarray, threshold: float) -> Scores:
        scores = {"per": self.error_counts[mask].sum() / self.phone_counts[mask].sum()}
        has_target = mask & ~np.isnan(self.targets)
        if (targets := self.targets[has_target] > 0).any():
            has_too_many_errors = self.error_counts[has_target] > MAX_PHONE_ERRORS
            scores |= compute_binary_metrics(self.misread_scores[has_target] > threshold, targets) | {
                "auc": compute_roc_auc(self.misread_scores[has_target], targets),
                "f1_error_rule": compute_binary_metrics(has_too_many_errors, targets)["f1"],
                "f1_flag_all": compute_binary_metrics(np.ones_like(targets), targets)["f1"],
            }
        has_rating = mask.repeat(self.phone_counts) & ~np.isnan(self.ratings)
        if len(set(self.ratings[has_rating][:10_000].tolist())) > 1 and np.ptp(self.phone_scores[has_rating]):
            scores["correlation"] = np.corrcoef(self.phone_scores[has_rating], self.ratings[has_rating])[0, 1]
        if len(delays := self.delays[mask & ~np.isnan(self.delays)]):
            scores["delay_ms"] = 1000 * delays.mean()
        return scores

    def compute_metrics(self, mask: np.ndarray, threshold: float, word_threshold: float) -> Scores:
        """Return the metrics of the utterances in the boolean `mask`, and of the children among them."""
        children_scores = (
            self._compute_subset_metrics(mask & self.is_child, threshold) if (mask & self.is_child).any() else {}
        )
        prefixed = {f"children_{name}": children_scores[name] for name in CHILDREN_METRICS if name in children_scores}
        return (
            self._compute_subset_metrics(mask, threshold) | self._compute_word_metrics(mask, word_threshold) | prefixed
        )
