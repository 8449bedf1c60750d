"""The word-detection experiment: query sampling and evaluation for one run."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from semibreve.core.config import build_dataclass
from semibreve.core.errors import SemibreveError
from semibreve.data.splits.split import Split
from semibreve.features.speech_store import SAMPLE_RATE, SpeechStore, Utterance
from semibreve.tracks.base import RunContext
from semibreve.tracks.detection.task import DetectionTask, Questions
from semibreve.tracks.evaluation import Evaluation, Status
from semibreve.tracks.speech import augment
from semibreve.tracks.speech.batches import compute_features, compute_log_probs, count_steps, pad_sequences
from semibreve.tracks.speech.decoding import align_phones, compute_word_spans
from semibreve.tracks.speech.logmel import HOP_LENGTH, SILENCE_VALUE
from semibreve.tracks.speech.recogniser import STRIDE, load_recogniser
from semibreve.tracks.speech.scoring import (
    Scores,
    complete_evaluation,
    compute_binary_metrics,
    compute_roc_auc,
    evaluate_with_jackknife,
)
from semibreve.tracks.speech.settings import DetectionSettings
from semibreve.tracks.speech.task import get_transcribed_utterances
from semibreve.training.callbacks import NoDiagnostics
from semibreve.training.hardware import Hardware
from semibreve.training.method import Method
from semibreve.training.rng import RandomStreams
from semibreve.training.samplers import BatchSampler
from semibreve.training.trainer import DivergedError

FRAMES_PER_SECOND = SAMPLE_RATE // HOP_LENGTH
WINDOW_FRAMES = 2 * FRAMES_PER_SECOND
WINDOW_HOP_FRAMES = FRAMES_PER_SECOND
QUERIES_PER_CLASS = 3
EVALUATION_BATCH_SIZE = 64
MAX_REJECTED_SAMPLES = 100

type Word = tuple[int, ...]


@dataclass(frozen=True)
class AlignedUtterance:
    """An utterance with its forced alignment: each word's start frame and exclusive end frame."""

    utterance: Utterance
    features: Tensor
    spans: list[tuple[Word, float, float]]

    def get_window(self, start: int) -> Tensor:
        frames = self.features[start : start + WINDOW_FRAMES].float()
        return functional.pad(frames, (0, 0, 0, WINDOW_FRAMES - len(frames)), value=SILENCE_VALUE)

    def find_words(self, start: int) -> tuple[list[Word], set[Word]]:
        """Return the words entirely within the window at frame `start`, and all words that overlap it.

        A word that only partly overlaps the window is never queried.
        """
        end = start + WINDOW_FRAMES if start + WINDOW_FRAMES < len(self.features) else np.inf
        overlapping = [span for span in self.spans if span[2] > start and span[1] < end]
        contained = [word for word, word_start, word_end in overlapping if start <= word_start and word_end <= end]
        return contained, {word for word, *_ in overlapping}

    def make_word_mask(self, start: int, words: Sequence[Word]) -> np.ndarray:
        """Return a boolean mask `(len(words), frames)` of the window's 40 ms frames that each word overlaps."""
        frames = start + np.arange(0, WINDOW_FRAMES, STRIDE)
        mask = np.zeros((len(words), WINDOW_FRAMES // STRIDE), bool)
        for word, word_start, word_end in self.spans:
            mask[[word == query for query in words]] |= (word_start < frames + STRIDE) & (frames < word_end)
        return mask


def _sample_negatives(
    word_tokens: Sequence[Word], overlapping: set[Word], count: int, generator: np.random.Generator
) -> list[Word]:
    """Sample `count` words that are not in `overlapping`.

    `word_tokens` lists every occurrence. Sampling by corpus frequency keeps the word's identity uninformative of the
    target.
    """
    candidates = (
        word_tokens[index] for index in generator.integers(len(word_tokens), size=count + MAX_REJECTED_SAMPLES).tolist()
    )
    negatives = [word for word in candidates if word not in overlapping][:count]
    if len(negatives) < count:
        raise SemibreveError(f"The transcripts have too few distinct words to sample {count} negative queries.")
    return negatives


class DetectionExperiment:
    diagnostics_callback = NoDiagnostics()
    evaluation_callback = None

    def __init__(self, context: RunContext, method: type[Method], streams: RandomStreams, hardware: Hardware) -> None:
        settings = build_dataclass(DetectionSettings, context.settings)
        self.store = SpeechStore.load(context.features_directory)
        self.split = Split.load(context.split_path)
        self.task = DetectionTask(context, streams)
        self.streams = streams
        self.device = hardware.device
        self.aligner = load_recogniser(context.evaluation_runs["aligner"].model_path).to(self.device)
        self.training_utterances = self._align_utterances("labelled")
        self.word_tokens = [word for alignment in self.training_utterances for word, *_ in alignment.spans]
        self.sampler = BatchSampler(streams, "utterances", len(self.training_utterances), settings.batch_size)
        self.steps = count_steps(settings.steps, settings.epochs, len(self.training_utterances), settings.batch_size)

    def _align_utterances(self, partition: str) -> list[AlignedUtterance]:
        utterances = get_transcribed_utterances(self.store, getattr(self.split, partition), partition)
        alignments = []
        features = [compute_features(self.store.get_audio(utterance, clean=True)).half() for utterance in utterances]
        for utterance, utterance_features, log_probs in zip(
            utterances, features, compute_log_probs(self.aligner, features), strict=True
        ):
            spans = FRAMES_PER_SECOND * np.array(
                compute_word_spans(align_phones(log_probs, utterance.prompt), utterance.phones)
            )
            words = map(tuple, utterance.phones)
            alignments.append(
                AlignedUtterance(utterance, utterance_features, list(zip(words, *spans.T.tolist(), strict=True)))
            )
        return alignments

    def _encode_queries(self, words: Sequence[Sequence[Word]]) -> Tensor:
        """Return phone IDs `(batch, queries, max_phones)`. A row with fewer queries repeats its first as padding."""
        max_queries = max(map(len, words))
        sequences = [torch.tensor(word) for row in words for word in [*row, *[row[0]] * (max_queries - len(row))]]
        return pad_sequences(sequences, self.device)[0].view(len(words), max_queries, -1)

    def get_batch(self, step: int) -> Questions:
        generator = self.streams.make_generator("view", step)
        windows = []
        words = []
        word_masks = []
        for alignment in (self.training_utterances[index] for index in self.sampler(step).tolist()):
            word, word_start, word_end = alignment.spans[generator.integers(len(alignment.spans))]
            max_start = max(0, min(word_start, len(alignment.features) - WINDOW_FRAMES // 2))
            start = int(generator.uniform(min(max(0, word_end - WINDOW_FRAMES + 1), max_start), max_start))
            contained, overlapping = alignment.find_words(start)
            positives = [
                (contained or [word])[index]
                for index in generator.integers(len(contained) or 1, size=QUERIES_PER_CLASS)
            ]
            windows.append(alignment.get_window(start))
            words.append([*positives, *_sample_negatives(self.word_tokens, overlapping, QUERIES_PER_CLASS, generator)])
            word_masks.append(alignment.make_word_mask(start, words[-1]))
        features = augment.spec_augment(
            augment.random_equalize(torch.stack(windows).to(self.device), generator), generator
        )
        targets = (torch.arange(2 * QUERIES_PER_CLASS, device=self.device) < QUERIES_PER_CLASS).float()
        frame_mask = torch.from_numpy(np.stack(word_masks)).to(self.device)
        return Questions(features, self._encode_queries(words), targets.expand(len(words), -1), frame_mask)

    def _generate_queries(self, alignments: Sequence[AlignedUtterance]) -> Iterator[tuple[int, Tensor, list[Word]]]:
        """Yield `(utterance index, features, queries)` per window: its words, then as many negatives.

        The queries depend only on the data, so they are the same for every method and seed.
        """
        word_tokens = [word for alignment in alignments for word, *_ in alignment.spans]
        for index, alignment in enumerate(alignments):
            generator = np.random.default_rng(alignment.utterance.clip_id)
            for start in range(0, max(1, len(alignment.features) - WINDOW_HOP_FRAMES), WINDOW_HOP_FRAMES):
                contained, overlapping = alignment.find_words(start)
                if positives := list(dict.fromkeys(contained)):
                    yield (
                        index,
                        alignment.get_window(start),
                        [*positives, *_sample_negatives(word_tokens, overlapping, len(positives), generator)],
                    )

    def _evaluate_partition(self, method: Method, partition: str) -> Evaluation:
        alignments = self._align_utterances(partition)
        training_words = set(self.word_tokens)
        results = list[tuple[int, float, bool, bool]]()
        for batch in batched(self._generate_queries(alignments), EVALUATION_BATCH_SIZE):
            indices, windows, words = zip(*batch, strict=True)
            batch_logits = method.network(torch.stack(windows).to(self.device), self._encode_queries(words)).tolist()
            for index, queries, window_logits in zip(indices, words, batch_logits, strict=True):
                for position, word in enumerate(queries):
                    results.append(
                        (index, window_logits[position], position < len(queries) // 2, word not in training_words)
                    )
        if not results:
            raise SemibreveError(
                f"No word of the {partition} clips fits in a window of {WINDOW_FRAMES / FRAMES_PER_SECOND:g} s."
            )
        utterance_indices, logits, targets, is_unseen = map(np.array, zip(*results, strict=True))
        if nan_count := np.isnan(logits).sum():
            raise DivergedError(
                f"Model outputs are NaN for {nan_count} of {len(logits)} {partition} queries. "
                "Try a lower learning_rate."
            )

        def score_queries(mask: np.ndarray) -> Scores:
            predictions = logits[mask] > 0
            selected_targets = targets[mask]
            if not selected_targets.any():
                return {}
            return compute_binary_metrics(predictions, selected_targets) | {
                "accuracy": (predictions == selected_targets).mean(),
                "auc": compute_roc_auc(logits[mask], selected_targets),
                "f1_flag_all": compute_binary_metrics(np.ones_like(selected_targets), selected_targets)["f1"],
            }

        def compute_metrics(utterance_mask: np.ndarray) -> Scores:
            query_mask = utterance_mask[utterance_indices]
            unseen_scores = score_queries(query_mask & is_unseen)
            return score_queries(query_mask) | {f"unseen_{name}": score for name, score in unseen_scores.items()}

        status: Status = "finished" if 0 < (logits > 0).mean() < 1 else "collapsed"
        return replace(
            evaluate_with_jackknife(compute_metrics, [alignment.utterance for alignment in alignments]), status=status
        )

    def evaluate(self, method: Method) -> Evaluation:
        validation_scores = self._evaluate_partition(method, "validation").metrics
        evaluation = self._evaluate_partition(method, "test") if len(self.split.test) else Evaluation(status="finished")
        return complete_evaluation(evaluation, validation_scores, self.store, self.split)

    def save_model(self, method: Method, path: Path, thresholds: Mapping[str, float]) -> None:
        """Save nothing: a detector is only evaluated, and `predict` does not support this track."""
