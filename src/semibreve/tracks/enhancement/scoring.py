"""The enhancement track's metrics, and its improvement over the noisy input by SNR and by phone."""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from semibreve.data.pronunciation import PHONES, words_of
from semibreve.features.speech_store import SAMPLE_RATE, Utterance
from semibreve.tracks.enhancement import composites
from semibreve.tracks.enhancement.quality import (
    QUALITY_METRICS,
    compute_pesq,
    compute_si_sdr,
    compute_stoi,
    has_signal,
    speech_quality,
)
from semibreve.tracks.enhancement.spectra import TARGET_RMS
from semibreve.tracks.enhancement.words import WordRecogniser
from semibreve.tracks.speech.batches import compute_features, compute_log_probs
from semibreve.tracks.speech.decoding import align_phones, greedy_decode
from semibreve.tracks.speech.recogniser import FRAME_SECONDS, Recogniser
from semibreve.tracks.speech.scoring import Scores, compute_edit_distance, drop_non_finite

SNR_BIN_EDGES_DB = (0, 5, 10, 15)
SNR_BIN_NAMES = ("Under 0 dB", "0 to 5 dB", "5 to 10 dB", "10 to 15 dB", "15 dB and over")
ERROR_RATES = ("per", "wer")


@dataclass(frozen=True)
class EnhancedClip:
    utterance: Utterance
    noisy: np.ndarray
    enhanced: np.ndarray
    clean: np.ndarray | None


def _normalise_level(samples: np.ndarray) -> np.ndarray:
    """Scale to the standard RMS level, so that error rates do not depend on the output gain."""
    return np.asarray(samples * TARGET_RMS / (samples.std() + 1e-9))


class EnhancementScorer:
    """Accumulates scores one clip at a time, without retaining audio.

    With `with_gains`, it also accumulates the improvement over the noisy input.
    """

    def __init__(
        self, phone_recogniser: Recogniser | None, word_recogniser: WordRecogniser | None, *, with_gains: bool
    ) -> None:
        self.phone_recogniser = phone_recogniser
        self.word_recogniser = word_recogniser
        self.with_gains = with_gains
        #: For each clip, `(score, weight)` by metric name.
        self.clip_scores: list[dict[str, tuple[float, int]]] = []
        self.gains_by_snr = defaultdict[int, list[Scores]](list)
        self.gains_by_phone = defaultdict[int, list[float]](list)

    def add_clip(self, clip: EnhancedClip) -> None:
        utterance = clip.utterance
        clean = clip.clean
        quality = {} if clean is None else speech_quality(clean, clip.enhanced)
        row = {name: (score, 1) for name, score in quality.items()}
        # Whatever a recogniser emits for silence, every phone and word counts as deleted.
        is_audible = has_signal(clip.enhanced)
        if clean is not None and self.with_gains:
            self._add_snr_gains(clean, clip.noisy, quality)
        if self.phone_recogniser and (prompt := utterance.prompt):
            signals = [clip.enhanced] if clean is None else [clip.enhanced, clean]
            log_probs = compute_log_probs(
                self.phone_recogniser, [compute_features(_normalise_level(signal)) for signal in signals]
            )
            decoded_phones = greedy_decode(log_probs[0]) if is_audible else []
            row["per"] = compute_edit_distance(prompt, decoded_phones) / len(prompt), len(prompt)
            if clean is not None and self.with_gains:
                self._add_phone_gains(clip, clean, align_phones(log_probs[1], prompt))
        if self.word_recogniser and (reference_words := utterance.words):
            decoded_words = words_of(self.word_recogniser(clip.enhanced)) if is_audible else []
            word_count = len(reference_words)
            row["wer"] = compute_edit_distance(reference_words, decoded_words) / word_count, word_count
        self.clip_scores.append(row)

    def _add_snr_gains(self, clean: np.ndarray, noisy: np.ndarray, quality: Scores) -> None:
        noisy_scores = {
            "pesq": compute_pesq(clean, noisy),
            "estoi": compute_stoi(clean, noisy, extended=True),
            "si_sdr": compute_si_sdr(clean, noisy),
        }
        gains = drop_non_finite({name: quality[name] - score for name, score in noisy_scores.items()})
        self.gains_by_snr[int(np.digitize(noisy_scores["si_sdr"], SNR_BIN_EDGES_DB))].append(gains)

    def _add_phone_gains(self, clip: EnhancedClip, clean: np.ndarray, phone_times: np.ndarray) -> None:
        """Record each phone's SNR improvement at its emission frame, which is aligned on the clean speech."""
        reference, noisy, enhanced = map(composites.split_into_frames, (clean, clip.noisy, clip.enhanced))
        gains = composites.compute_frame_snrs(reference, enhanced) - composites.compute_frame_snrs(reference, noisy)
        frame_indices = (
            (phone_times - FRAME_SECONDS / 2) * SAMPLE_RATE - composites.FRAME_LENGTH / 2
        ) / composites.HOP_LENGTH
        for phone, frame_index in zip(clip.utterance.prompt, frame_indices.round().astype(int).tolist(), strict=True):
            self.gains_by_phone[phone].append(gains[min(max(frame_index, 0), len(gains) - 1)])

    def compute_metrics(self, mask: np.ndarray) -> Scores:
        """Return each metric's weighted mean over the clips in the boolean `mask`, ignoring NaN."""
        scores = {}
        for name in (*QUALITY_METRICS, *ERROR_RATES):
            pairs = [
                row[name]
                for row, is_selected in zip(self.clip_scores, mask, strict=True)
                if is_selected and name in row
            ]
            if valid_pairs := [pair for pair in pairs if not math.isnan(pair[0])]:
                scores[name] = fmean(*zip(*valid_pairs, strict=True))
        return scores

    def count_uncomputed(self) -> dict[str, int]:
        """Return the number of clips without a score, for each metric that applies to at least one clip."""
        names = [name for name in (*QUALITY_METRICS, *ERROR_RATES) if any(name in row for row in self.clip_scores)]
        counts = {name: sum(math.isnan(row.get(name, [math.nan])[0]) for row in self.clip_scores) for name in names}
        return {name: count for name, count in counts.items() if count}

    def compute_breakdowns(self) -> dict[str, dict[str, Scores]]:
        """Return the mean improvements, indexed by table title, row and metric."""

        def compute_means(rows: list[Scores]) -> Scores:
            names = dict.fromkeys(name for row in rows for name in row)
            return {"clips": len(rows)} | {
                name: round(fmean(row[name] for row in rows if name in row), 4) for name in names
            }

        by_phone = sorted(self.gains_by_phone.items(), key=lambda pair: -fmean(pair[1]))
        tables = {
            "Gain by SNR": {
                SNR_BIN_NAMES[bin_index]: compute_means(rows) for bin_index, rows in sorted(self.gains_by_snr.items())
            },
            "Gain by phone": {
                PHONES[phone]: compute_means([{"segmental_snr": gain} for gain in gains]) for phone, gains in by_phone
            },
        }
        return {title: rows for title, rows in tables.items() if rows}
