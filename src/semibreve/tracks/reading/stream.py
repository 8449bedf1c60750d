"""Streaming inference with a UniGRU. Its outputs equal those of offline inference."""

import numpy as np
import torch
from torch import Tensor

from semibreve.data.pronunciation import PHONES
from semibreve.tracks.speech.logmel import HOP_LENGTH, LEFT_CONTEXT_SAMPLES, N_MELS, SILENCE_VALUE, compute_log_mel
from semibreve.tracks.speech.recogniser import LEFT_CONTEXT_FRAMES, STRIDE, Recogniser, count_output_frames

SAMPLES_PER_FRAME = STRIDE * HOP_LENGTH


class StreamingRecogniser:
    """Incremental inference. Its only state is the convolutions' left context and the GRUs' hidden states."""

    def __init__(self, network: Recogniser) -> None:
        self.network = network
        self.states = [None] * network.config.layers
        self.samples = np.zeros(LEFT_CONTEXT_SAMPLES, np.float32)
        self.features = torch.full((LEFT_CONTEXT_FRAMES, N_MELS), SILENCE_VALUE)

    def _consume_samples(self, hop_count: int) -> Tensor:
        consumed = self.samples[: LEFT_CONTEXT_SAMPLES + hop_count * HOP_LENGTH]
        self.samples = self.samples[hop_count * HOP_LENGTH :]
        return compute_log_mel(torch.from_numpy(consumed), has_context=True) if hop_count else self.features[:0]

    def _run_network(self, *features: Tensor) -> np.ndarray:
        frames = torch.cat([self.features, *features])
        self.features = frames[-LEFT_CONTEXT_FRAMES:]
        return self.network.step(frames.unsqueeze(0), self.states)[0].numpy()

    @torch.no_grad()
    def feed(self, samples: np.ndarray) -> np.ndarray:
        """Append 16 kHz `samples`, and return log-probabilities `(frames, n_phones)` for the frames they complete."""
        self.samples = np.concatenate([self.samples, samples], dtype=np.float32)
        frame_count = (len(self.samples) - LEFT_CONTEXT_SAMPLES) // SAMPLES_PER_FRAME
        if not frame_count:
            return np.zeros((0, len(PHONES)), np.float32)
        return self._run_network(self._consume_samples(frame_count * STRIDE))

    @torch.no_grad()
    def finish(self) -> np.ndarray:
        """Return the log-probabilities of the buffered samples and of the trailing padding."""
        remainder = self._consume_samples((len(self.samples) - LEFT_CONTEXT_SAMPLES) // HOP_LENGTH)
        padding_frames = STRIDE * count_output_frames(len(remainder)) - len(remainder)
        return self._run_network(remainder, torch.full((padding_frames, N_MELS), SILENCE_VALUE))
