"""Batching of variable-length utterances."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from semibreve.tracks.speech.logmel import compute_log_mel
from semibreve.tracks.speech.recogniser import Recogniser, count_output_frames
from semibreve.training.rng import RandomStreams
from semibreve.training.samplers import BatchSampler

MAX_BATCHES_PER_BLOCK = 24
INFERENCE_BATCH_FRAMES = 8000


class BucketingSampler:
    """Stateless batch sampler that groups utterances of similar length, to minimise padding.

    It draws blocks of up to `MAX_BATCHES_PER_BLOCK` batches from per-epoch permutations and sorts each by `lengths`.
    """

    def __init__(self, streams: RandomStreams, lengths: Sequence[int], batch_size: int) -> None:
        self.streams = streams
        self.lengths = np.array(lengths)
        self.batches_per_block = max(1, min(MAX_BATCHES_PER_BLOCK, len(lengths) // batch_size))
        self.sampler = BatchSampler(streams, "utterances", len(lengths), self.batches_per_block * batch_size)

    def __call__(self, step: int) -> np.ndarray:
        """Return the utterance indices for `step`, of shape `(batch_size,)`."""
        block_index, batch_index = divmod(step, self.batches_per_block)
        indices = self.sampler(block_index)
        batches = np.split(indices[np.argsort(self.lengths[indices], kind="stable")], self.batches_per_block)
        order = self.streams.make_generator("order", block_index).permutation(self.batches_per_block)
        return np.asarray(batches[order[batch_index]])


def count_steps(steps: int | None, epochs: int | None, dataset_size: int, batch_size: int) -> int:
    """Return `steps` if it is set, else the number of batches in `epochs` passes over `dataset_size` items."""
    return steps or math.ceil((epochs or 0) * dataset_size / batch_size)


def pad_sequences(sequences: Sequence[Tensor], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return `sequences` zero-padded to `(batch, max_length, ...)` and their lengths `(batch,)`, on `device`."""
    padded = pad_sequence(list(sequences), batch_first=True)
    lengths = torch.tensor(list(map(len, sequences)))
    return padded.to(device), lengths.to(device)


def compute_features(samples: np.ndarray) -> Tensor:
    """Return the log-mel features `(time, n_mels)` of a 16 kHz waveform `(samples,)`."""
    return compute_log_mel(torch.tensor(samples, dtype=torch.float32))


@torch.no_grad()
def compute_log_probs(network: Recogniser, features: Sequence[Tensor]) -> list[np.ndarray]:
    """Run batched inference. Return log-probabilities `(frames, n_phones)` for each `(time, n_mels)` input."""
    device = network.projection.weight.device
    outputs = dict[int, np.ndarray]()
    # Longest first, so that each batch reuses the memory that the previous one freed.
    pending = sorted(range(len(features)), key=lambda index: len(features[index]))
    while pending:
        batch_size = math.ceil(INFERENCE_BATCH_FRAMES / len(features[pending[-1]]))
        indices = pending[-batch_size:]
        pending[-batch_size:] = []
        batch = network(*pad_sequences([features[index].float() for index in indices], device)).cpu().numpy()
        for index, log_probs in zip(indices, batch, strict=True):
            outputs[index] = log_probs[: count_output_frames(len(features[index]))]
    return [outputs[index] for index in range(len(features))]
