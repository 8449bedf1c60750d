"""The reading experiment: batching and evaluation for one run."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from semibreve.core.config import build_dataclass
from semibreve.data.pronunciation import PHONES
from semibreve.data.splits.split import Split
from semibreve.export.model_file import write_model
from semibreve.features.speech_store import SAMPLE_RATE, SpeechStore, Utterance
from semibreve.tracks.base import RunContext
from semibreve.tracks.evaluation import Evaluation, Picture
from semibreve.tracks.reading.scoring import ReadingScorer
from semibreve.tracks.reading.task import ReadingTask, Utterances
from semibreve.tracks.reading.verification import choose_threshold, choose_word_threshold
from semibreve.tracks.speech import augment
from semibreve.tracks.speech.batches import (
    BucketingSampler,
    compute_features,
    compute_log_probs,
    count_steps,
    pad_sequences,
)
from semibreve.tracks.speech.decoding import find_spike_frames
from semibreve.tracks.speech.logmel import HOP_LENGTH
from semibreve.tracks.speech.recogniser import FRAME_SECONDS, STRIDE, count_output_frames
from semibreve.tracks.speech.scoring import complete_evaluation, evaluate_with_jackknife
from semibreve.tracks.speech.settings import ReadingSettings
from semibreve.tracks.speech.task import get_transcribed_utterances
from semibreve.training.callbacks import NoDiagnostics
from semibreve.training.hardware import Hardware
from semibreve.training.method import Method
from semibreve.training.rng import RandomStreams
from semibreve.training.trainer import DivergedError

# Training trims silence to a random margin around the speech. This is the margin's range, in frames.
MARGIN_FRAME_RANGE = (12, 40)
EXAMPLE_SECONDS = 3


def _find_speech_span(features: Tensor) -> tuple[int, int]:
    """Energy-based endpointing: return the start and exclusive end of the frames well above the noise floor."""
    energy = features.float().mean(1)
    noise_floor, peak = energy.quantile(torch.tensor([0.1, 0.95])).tolist()
    speech_frames = (energy >= noise_floor + (peak - noise_floor) / 4).nonzero()
    return int(speech_frames[0]), int(speech_frames[-1]) + 1


def _make_spectrogram_picture(
    utterances: Sequence[Utterance], features: Sequence[Tensor], outputs: Sequence[np.ndarray]
) -> Picture:
    """Return one test utterance's spectrogram, in 8-bit grey levels and 20 ms frames, with its CTC spikes."""
    example_index = min(
        range(len(utterances)), key=lambda index: abs(utterances[index].sample_count - EXAMPLE_SECONDS * SAMPLE_RATE)
    )
    spectrogram = features[example_index].float()[::2].T.flip(0)
    log_probs = outputs[example_index]
    levels = (255 * (spectrogram - spectrogram.min()) / (spectrogram.max() - spectrogram.min() + 1e-6)).byte().numpy()
    return Picture(
        text=" ".join(utterances[example_index].words),
        seconds=len(features[example_index]) * HOP_LENGTH / SAMPLE_RATE,
        bands=len(levels),
        levels=levels.tobytes(),
        spikes=[
            (round((frame + 1) * FRAME_SECONDS, 2), PHONES[log_probs[frame].argmax()])
            for frame in find_spike_frames(log_probs).tolist()
        ],
    )


class ReadingExperiment:
    diagnostics_callback = NoDiagnostics()
    evaluation_callback = None

    def __init__(self, context: RunContext, method: type[Method], streams: RandomStreams, hardware: Hardware) -> None:
        self.settings = settings = build_dataclass(ReadingSettings, context.settings)
        self.store = SpeechStore.load(context.features_directory)
        self.split = Split.load(context.split_path)
        self.streams = streams
        self.device = hardware.device
        self.is_shareable = context.dataset.shareable
        self.training_utterances = get_transcribed_utterances(self.store, self.split.labelled, "training")
        self.validation_utterances = get_transcribed_utterances(self.store, self.split.validation, "validation")
        self.test_utterances = get_transcribed_utterances(self.store, self.split.test, "test")
        embedding_width = max(utterance.embedding_shape[1] for utterance in self.store.utterances)
        self.task = ReadingTask(context, streams, embedding_width)
        self.features = self._extract_features(self.training_utterances)
        self.speech_spans = [
            _find_speech_span(features) if settings.augment else (0, len(features)) for features in self.features
        ]
        self.sampler = BucketingSampler(streams, [end - start for start, end in self.speech_spans], settings.batch_size)
        self.steps = count_steps(settings.steps, settings.epochs, len(self.training_utterances), settings.batch_size)

    def _extract_features(self, utterances: Sequence[Utterance]) -> list[Tensor]:
        return [compute_features(self.store.get_audio(utterance, clean=True)).half() for utterance in utterances]

    def _gather_embeddings(self, indices: Sequence[int], frame_indices: np.ndarray) -> Tensor:
        """Return the training utterances' embeddings at `frame_indices` `(batch, frames)`, clamped to their ends."""
        rows = np.zeros((*frame_indices.shape, self.task.embedding_width), np.float16)
        for row, index, frames in zip(rows, indices, frame_indices, strict=True):
            if len(embeddings := self.store.get_embeddings(self.training_utterances[index])):
                embeddings.take(frames, 0, row, mode="clip")
        return torch.from_numpy(rows).to(self.device).float()

    def get_batch(self, step: int) -> Utterances:
        indices = self.sampler(step).tolist()
        generator = self.streams.make_generator("view", step)
        segments = []
        first_frames = []
        for index in indices:
            start, end = self.speech_spans[index]
            left_margin, right_margin = generator.integers(*MARGIN_FRAME_RANGE, 2).tolist()
            first_frames.append(max(0, start - left_margin))
            segments.append(self.features[index][first_frames[-1] : end + right_margin].float())
        features, lengths = pad_sequences(segments, self.device)
        unstretched_length = features.shape[1]
        if self.settings.augment:
            features, lengths = augment.time_stretch(features, lengths, generator)
            features = augment.random_equalize(features, generator)
        prompts = pad_sequences(
            [torch.tensor(self.training_utterances[index].prompt) for index in indices], self.device
        )
        augmented = augment.spec_augment(features, generator) if self.settings.augment else features
        # The centre of each output frame, in input frames from the start of the unstretched segment.
        centres = STRIDE * (np.arange(count_output_frames(features.shape[1])) + 0.5)
        positions = np.add.outer(first_frames, centres * unstretched_length / features.shape[1])
        embeddings = self._gather_embeddings(indices, (positions // STRIDE).astype(np.int64))
        return Utterances(augmented, lengths, features.sum(2), *prompts, embeddings)

    def _run_inference(
        self, method: Method, utterances: list[Utterance]
    ) -> tuple[list[Utterance], list[Tensor], list[np.ndarray]]:
        features = self._extract_features(utterances)
        outputs = compute_log_probs(method.network, features)
        if nan_count := sum(np.isnan(output).any() for output in outputs):
            raise DivergedError(
                f"Model outputs are NaN for {nan_count} of {len(outputs)} utterances. Try a lower learning_rate."
            )
        return utterances, features, outputs

    def evaluate(self, method: Method) -> Evaluation:
        """Choose the decision thresholds on the validation speakers, and only then evaluate the test utterances."""
        validation = self.validation_utterances
        test = self.test_utterances
        scorer = ReadingScorer(*self._run_inference(method, validation))
        threshold = choose_threshold(scorer.misread_scores, scorer.targets)
        word_threshold = choose_word_threshold(scorer.word_scores, scorer.word_targets)
        validation_scores = scorer.compute_metrics(np.ones(len(validation), bool), threshold, word_threshold)
        evaluation = Evaluation(status="finished")
        if test:
            inference = self._run_inference(method, test)
            scorer = ReadingScorer(*inference)
            evaluation = replace(
                evaluate_with_jackknife(
                    partial(scorer.compute_metrics, threshold=threshold, word_threshold=word_threshold), test
                ),
                status="collapsed" if scorer.emits_only_blanks else "finished",
                picture=_make_spectrogram_picture(*inference) if self.is_shareable else None,
            )
        evaluation = replace(evaluation, thresholds={"doubt": threshold, "word": word_threshold})
        return complete_evaluation(evaluation, validation_scores, self.store, self.split)

    def save_model(self, method: Method, path: Path, thresholds: Mapping[str, float]) -> None:
        metadata = {
            "shape": asdict(method.network.config),
            "threshold": thresholds.get("doubt", 0.0),
            "word_threshold": thresholds.get("word", 0.0),
        }
        write_model(path, "reading", metadata, method.network.state_dict())
