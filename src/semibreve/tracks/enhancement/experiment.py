"""The enhancement experiment: batching and evaluation for one run. It holds the data that methods must not access."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from semibreve.core.config import build_dataclass
from semibreve.core.errors import SemibreveError
from semibreve.core.fs import atomic_write
from semibreve.core.paths import EXAMPLES
from semibreve.data.splits.folds import Partition
from semibreve.data.splits.split import Split
from semibreve.export.model_file import write_model
from semibreve.export.tracing import trace_function
from semibreve.features.speech_store import SAMPLE_RATE, SpeechStore, Utterance
from semibreve.tracks.base import RunContext
from semibreve.tracks.enhancement.mixing import NoiseSampler, augment_speech, crop_circular, stack_signals
from semibreve.tracks.enhancement.networks import LENGTH_MULTIPLE
from semibreve.tracks.enhancement.scoring import EnhancedClip, EnhancementScorer
from semibreve.tracks.enhancement.spectra import compute_rms_scale
from semibreve.tracks.enhancement.task import EnhancementTask, Mixtures
from semibreve.tracks.enhancement.windows import OverlapAddProcessor
from semibreve.tracks.enhancement.words import WordRecogniser
from semibreve.tracks.evaluation import Evaluation
from semibreve.tracks.speech.batches import BucketingSampler, count_steps, pad_sequences
from semibreve.tracks.speech.recogniser import load_recogniser, make_length_mask
from semibreve.tracks.speech.scoring import complete_evaluation, evaluate_with_jackknife
from semibreve.tracks.speech.settings import EnhancementSettings
from semibreve.training.callbacks import NoDiagnostics
from semibreve.training.hardware import Hardware
from semibreve.training.method import Method
from semibreve.training.rng import RandomStreams
from semibreve.training.samplers import BatchSampler
from semibreve.training.trainer import DivergedError

TRAINING_SNR_RANGE_DB = (-3, 25)
EVALUATION_SNRS_DB = (-2.5, 2.5, 7.5, 12.5, 17.5)
# Speed perturbation. Factors below 1 also lower the pitch, a range that a corpus of children and women lacks.
SPEED_FACTORS = (0.75, 0.8, 0.9, 1, 1, 1.1)
# The fraction of mixtures without speech, because long recordings contain non-speech segments.
NOISE_ONLY_FRACTION = 0.02
MAX_VALIDATION_CLIPS = 200
EXAMPLE_COUNT = 3
EXAMPLE_SECONDS = 8


def _round_up_length(sample_count: float) -> int:
    """Round `sample_count` up to a positive multiple of `LENGTH_MULTIPLE`."""
    return max(1, math.ceil(sample_count / LENGTH_MULTIPLE - 1e-9)) * LENGTH_MULTIPLE


class EnhancementExperiment:
    diagnostics_callback = NoDiagnostics()
    evaluation_callback = None

    def __init__(self, context: RunContext, method: type[Method], streams: RandomStreams, hardware: Hardware) -> None:
        self.settings = settings = build_dataclass(EnhancementSettings, context.settings)
        self.store = store = SpeechStore.load(context.features_directory)
        self.split = split = Split.load(context.split_path)
        self.task = EnhancementTask(context, streams)
        self.streams = streams
        self.device = hardware.device
        self.needs = method.needs
        self.window_length = _round_up_length(settings.clip_seconds * SAMPLE_RATE)
        self.output_directory = context.output_directory
        self.phone_recogniser_path = context.evaluation_runs["judge"].model_path if context.evaluation_runs else None
        self.word_recogniser = (
            WordRecogniser(settings.word_recogniser, self.device) if settings.word_recogniser else None
        )
        #: A dataset with noise recordings holds clean speech, which is mixed on the fly (dynamic mixing).
        self.has_dynamic_mixing = any(utterance.is_noise for utterance in store.utterances)
        self.training_utterances = [
            utterance
            for utterance in store.get_utterances(split.labelled)
            if (self.has_dynamic_mixing or utterance.has_clean or "clean" not in self.needs)
            and (utterance.phones or "text" not in self.needs)
        ]
        if not self.training_utterances:
            raise SemibreveError(f"No training clip has every input in the method's needs: {', '.join(self.needs)}.")
        self.noise_sampler = NoiseSampler(store, Partition.TRAIN, self.training_utterances)
        self.sampler: BatchSampler | BucketingSampler
        if "text" in self.needs:
            self.sampler = BucketingSampler(
                streams, [utterance.sample_count for utterance in self.training_utterances], settings.batch_size
            )
        else:
            # Repeat long recordings, so that they are sampled in proportion to their duration.
            self.training_utterances = [
                utterance
                for utterance in self.training_utterances
                for _ in range(max(1, utterance.sample_count // (2 * self.window_length)))
            ]
            self.sampler = BatchSampler(streams, "utterances", len(self.training_utterances), settings.batch_size)
        self.steps = count_steps(settings.steps, settings.epochs, len(self.training_utterances), settings.batch_size)

    def _load_crops(
        self, utterances: Sequence[Utterance], starts: Sequence[int], length: int, *, clean: bool
    ) -> Tensor:
        """Return crops `(batch, length)`, each divided by the RMS of its whole utterance."""
        rows = zip(utterances, starts, strict=True)
        return stack_signals(
            [
                crop_circular(self.store.get_audio(utterance, clean=clean), start, length) / np.float32(utterance.rms)
                for utterance, start in rows
            ]
        )

    def _mix_with_noise(self, speech: Tensor, length: int, generator: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Return `(noisy, clean)`. The SNR refers to the whole utterance, so a crop of a pause is mostly noise."""
        if self.settings.augment:
            speech = augment_speech(speech, length, generator)
        if "text" not in self.needs:
            speech *= torch.from_numpy(generator.random((len(speech), 1)) > NOISE_ONLY_FRACTION)
        gains = torch.from_numpy(10 ** (-generator.uniform(*TRAINING_SNR_RANGE_DB, (len(speech), 1)) / 20)).float()
        return speech + gains * self.noise_sampler.sample_noise(len(speech), length, generator), speech

    def get_batch(self, step: int) -> Mixtures:
        utterances = [self.training_utterances[index] for index in self.sampler(step).tolist()]
        generator = self.streams.make_generator("view", step)
        lengths = phones = counts = empty = torch.empty(0, device=self.device)
        if "text" in self.needs:
            length = crop_length = _round_up_length(max(utterance.sample_count for utterance in utterances))
            starts = [0] * len(utterances)
            lengths = torch.tensor([utterance.sample_count for utterance in utterances]).to(self.device)
            phones, counts = pad_sequences([torch.tensor(utterance.prompt) for utterance in utterances], self.device)
        else:
            length = self.window_length
            crop_length = (
                _round_up_length(length * generator.choice(SPEED_FACTORS))
                if self.has_dynamic_mixing and self.settings.augment
                else length
            )
            starts = generator.integers(
                [max(1, utterance.sample_count - crop_length + 1) for utterance in utterances]
            ).tolist()
        noisy = self._load_crops(utterances, starts, crop_length, clean=False)
        clean = empty
        if self.has_dynamic_mixing:
            noisy, clean = self._mix_with_noise(
                noisy * make_length_mask(lengths.cpu(), length) if len(lengths) else noisy, length, generator
            )
        elif "clean" in self.needs:
            clean = self._load_crops(utterances, starts, length, clean=True)
        scale = compute_rms_scale(noisy)
        clean = (clean / scale).to(self.device) if "clean" in self.needs else empty
        return Mixtures((noisy / scale).to(self.device), clean, lengths, phones, counts)

    def _enhance_clips(
        self, enhance: Callable[[Tensor], Tensor], utterances: list[Utterance], partition: Partition
    ) -> Iterator[EnhancedClip]:
        """Yield the enhanced version of each utterance. The mixtures are the same for every method and seed."""
        for index, utterance in enumerate(utterances):
            noisy = self.store.get_audio(utterance).astype(np.float32)
            clean = self.store.get_audio(utterance, clean=True).astype(np.float32)
            if self.has_dynamic_mixing:
                babble_utterances = [other for other in utterances if other.speaker != utterance.speaker] or utterances
                noise_sampler = NoiseSampler(self.store, partition, babble_utterances)
                generator = np.random.default_rng(utterance.clip_id)
                noise = noise_sampler.sample_noise(1, _round_up_length(utterance.sample_count), generator)
                snr_db = EVALUATION_SNRS_DB[index % len(EVALUATION_SNRS_DB)]
                noisy += noise[0, : utterance.sample_count].numpy() * utterance.rms * 10 ** (-snr_db / 20)
            processor = OverlapAddProcessor(lambda window: enhance(window.to(self.device)), self.window_length)
            enhanced = processor.process_final(noisy)
            if not np.isfinite(enhanced).all():
                raise DivergedError(
                    f"Model outputs are NaN or Inf for {partition.name.lower()} clip {index + 1} of {len(utterances)}. "
                    "Try a lower learning_rate."
                )
            yield EnhancedClip(
                utterance, noisy, enhanced, clean if self.has_dynamic_mixing or utterance.has_clean else None
            )

    def save_test_examples(self, enhance: Callable[[Tensor], Tensor], path: Path) -> None:
        """Write the examples that `evaluate` would, from `enhance`, which maps windows `(batch, samples)`."""
        clips = self._enhance_clips(enhance, self.store.get_utterances(self.split.test), Partition.TEST)
        self._save_examples(list(islice(clips, EXAMPLE_COUNT)), path)

    def _save_examples(self, clips: Sequence[EnhancedClip], path: Path) -> None:
        signals = {
            f"{index} {name}": signal[: EXAMPLE_SECONDS * SAMPLE_RATE].astype(np.float16)
            for index, clip in enumerate(clips, 1)
            for name in ("noisy", "enhanced", "clean")
            if (signal := getattr(clip, name)) is not None
        }
        with atomic_write(path) as file:
            np.savez(file, **signals)

    def evaluate(self, method: Method) -> Evaluation:
        phone_recogniser = (
            load_recogniser(self.phone_recogniser_path).to(self.device) if self.phone_recogniser_path else None
        )
        validation = self.store.get_utterances(self.split.validation)[:MAX_VALIDATION_CLIPS]
        test = self.store.get_utterances(self.split.test)
        scorer = EnhancementScorer(phone_recogniser, self.word_recogniser, with_gains=False)
        for clip in self._enhance_clips(method, validation, Partition.VALIDATION):
            scorer.add_clip(clip)
        validation_scores = scorer.compute_metrics(np.ones(len(validation), bool))
        evaluation = Evaluation(status="finished")
        if test:
            scorer = EnhancementScorer(phone_recogniser, self.word_recogniser, with_gains=True)
            examples = list[EnhancedClip]()
            for clip in self._enhance_clips(method, test, Partition.TEST):
                scorer.add_clip(clip)
                examples = [*examples, clip][:EXAMPLE_COUNT]
            self._save_examples(examples, self.output_directory / EXAMPLES)
            evaluation = replace(
                evaluate_with_jackknife(scorer.compute_metrics, test),
                status="finished" if any(clip.enhanced.any() for clip in examples) else "collapsed",
                uncomputed=scorer.count_uncomputed(),
                breakdowns=scorer.compute_breakdowns(),
            )
        return complete_evaluation(evaluation, validation_scores, self.store, self.split)

    def save_model(self, method: Method, path: Path, thresholds: Mapping[str, float]) -> None:
        """Trace `method` and write the graph to `path`. This moves `method` to the CPU."""
        constants: dict[str, Tensor] = {}
        example_input = self._load_crops(self.training_utterances[:1], [0], self.window_length, clean=False) / 10
        graph = trace_function(method.cpu(), example_input, constants)
        write_model(path, "enhancement", {"window": self.window_length, "program": graph}, constants)
