"""Inference with a saved recogniser: reading verification, offline or streaming."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch
from torch import Tensor

from semibreve.core.errors import SemibreveError
from semibreve.data.audio import decode_clip, open_clip
from semibreve.data.channels import Downmixer
from semibreve.data.corpus import Clip
from semibreve.data.inputs import AudioSource, convert_to_frames, open_source, validate_sample_rate
from semibreve.data.pronunciation import PHONES, Lexicon, words_of
from semibreve.features.speech_store import SAMPLE_RATE
from semibreve.tracks.reading.prompt import Prompt
from semibreve.tracks.reading.stream import StreamingRecogniser
from semibreve.tracks.reading.verdicts import Verdict, Word
from semibreve.tracks.reading.verification import DEFAULT_WORD_THRESHOLD
from semibreve.tracks.speech.batches import compute_features, compute_log_probs
from semibreve.tracks.speech.decoding import find_spike_frames
from semibreve.tracks.speech.logmel import WIN_LENGTH
from semibreve.tracks.speech.recogniser import Recogniser, restore_recogniser

MAX_SECONDS = 300
TOO_LONG_MESSAGE = f"it is longer than the limit of {MAX_SECONDS} s for one prompt"

log = logging.getLogger(__name__)


def load_lexicon(path: str | os.PathLike[str] | None) -> Lexicon:
    return Lexicon(Path(path) if path else None)


class StreamingVerifier:
    """Verifies one reading incrementally, from chunks of audio."""

    def __init__(self, verifier: "Verifier", prompt: Prompt, rate: int) -> None:
        self._stream = StreamingRecogniser(verifier.network)
        self._thresholds = verifier.threshold, verifier.word_threshold
        self._prompt = prompt
        self._resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1) if rate != SAMPLE_RATE else None
        self._log_prob_chunks = [self._stream.feed(np.zeros(0, np.float32))]
        self._remaining_samples = MAX_SECONDS * rate
        self._downmixer = Downmixer()
        self._verdict: Verdict | None = None

    def feed(self, chunk: np.ndarray | Tensor) -> list[str]:
        """Process the next `chunk`, of shape `(samples,)` or `(samples, channels)`. Return the newly decoded phones."""
        if self._verdict:
            raise SemibreveError("feed() was called after finish(). Start a new stream with listen().")
        frames = np.asarray(chunk)
        samples = (
            convert_to_frames(frames.ravel()).reshape(frames.shape) if frames.ndim < 3 else convert_to_frames(frames)
        )
        if not np.isfinite(samples).all():
            raise SemibreveError("chunk contains NaN or Inf samples.")
        if len(samples) > self._remaining_samples:
            raise SemibreveError(f"The stream cannot accept more samples: {TOO_LONG_MESSAGE}.")
        self._remaining_samples -= len(samples)
        samples = self._downmixer.mix_block(samples) if samples.ndim == 2 else samples
        new_log_probs = self._stream.feed(self._resampler.resample_chunk(samples) if self._resampler else samples)
        if not len(new_log_probs):
            return []
        previous_frame = self._log_prob_chunks[-1][-1:]
        self._log_prob_chunks.append(new_log_probs)
        frames_with_context = np.concatenate([previous_frame, new_log_probs])
        return [
            PHONES[frames_with_context[frame].argmax()]
            for frame in find_spike_frames(frames_with_context).tolist()
            if frame >= len(previous_frame)
        ]

    def words(self) -> list[Word]:
        """Return the words read so far. The last word's score can still change."""
        return self._prompt.score_attempted_words(np.concatenate(self._log_prob_chunks))

    def finish(self) -> Verdict:
        """Flush the stream and return the verdict. Later calls return the same verdict."""
        if not self._verdict:
            remainder = (
                self._resampler.resample_chunk(np.zeros(0, np.float32), last=True) if self._resampler else np.zeros(0)
            )
            self._log_prob_chunks += [self._stream.feed(remainder), self._stream.finish()]
            self._verdict = self._prompt.compute_verdict(np.concatenate(self._log_prob_chunks), *self._thresholds)
        return self._verdict


class Verifier:
    """A trained reading model, as `semibreve.load` returns it."""

    def __init__(self, network: Recogniser, threshold: float, word_threshold: float) -> None:
        self.network = network
        self.threshold = threshold
        self.word_threshold = word_threshold

    def verify_clip(self, clip: Clip, prompt: Prompt, channel: int | None = None) -> Verdict:
        """Return the verdict for `clip`, on one `channel` or else on the downmix."""
        blocks = list[np.ndarray]()
        with open_clip(clip) as (file, frame_count):
            if frame_count > MAX_SECONDS * file.samplerate:
                raise SemibreveError(TOO_LONG_MESSAGE)
        if note := decode_clip(clip, SAMPLE_RATE, blocks.append, channel=channel).note:
            log.warning("%s: %s", clip, note)
        samples = np.concatenate(blocks)
        padded = np.pad(samples, (0, max(0, WIN_LENGTH - len(samples))))
        (log_probs,) = compute_log_probs(self.network, [compute_features(padded)])
        return prompt.compute_verdict(log_probs, self.threshold, self.word_threshold)

    def predict(
        self,
        source: AudioSource,
        rate: int | None = None,
        *,
        prompt: str,
        lexicon: str | os.PathLike[str] | None = None,
    ) -> Verdict:
        """Return the verdict on whether `source` is a correct reading of `prompt`.

        `source` is a file path, or an array of samples at `rate` Hz. `lexicon` is a file of extra pronunciations.
        """
        parsed_prompt = Prompt(words_of(prompt), load_lexicon(lexicon))
        with open_source(source, rate) as path:
            return self.verify_clip(Clip(Path(path), None), parsed_prompt)

    def listen(self, prompt: str, rate: int, *, lexicon: str | os.PathLike[str] | None = None) -> StreamingVerifier:
        """Return a streaming verifier of `prompt`, for chunks at `rate` Hz. The network must be a UniGRU."""
        if not self.network.is_streaming:
            raise SemibreveError(
                f"listen() requires a model with network=unigru, not network={self.network.config.kind}. Use predict()."
            )
        return StreamingVerifier(self, Prompt(words_of(prompt), load_lexicon(lexicon)), validate_sample_rate(rate))


def load_verifier(path: Path, metadata: dict[str, Any], tensors: dict[str, Tensor]) -> Verifier:
    # `load_state_dict` checks names and shapes, but not dtypes.
    for name, tensor in tensors.items():
        if tensor.dtype not in {torch.float32, torch.int64}:
            raise SemibreveError(f"{name} has dtype {tensor.dtype}, expected torch.float32")
    word_threshold = float(metadata.get("word_threshold", DEFAULT_WORD_THRESHOLD))
    return Verifier(restore_recogniser(metadata, tensors), float(metadata["threshold"]), word_threshold)
