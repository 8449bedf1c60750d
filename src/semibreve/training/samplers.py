"""Batch samplers."""

import numpy as np

from semibreve.training.rng import RandomStreams


class BatchSampler:
    """Stateless batch sampler, with a new permutation each epoch. A batch can span epochs."""

    def __init__(self, streams: RandomStreams, stream_name: str, dataset_size: int, batch_size: int) -> None:
        self.streams = streams
        self.stream_name = stream_name
        self.dataset_size = dataset_size
        self.batch_size = batch_size
        self._cached_epoch = -1
        self._permutation = np.empty(0, np.int64)

    def __call__(self, step: int) -> np.ndarray:
        """Return the indices for `step`: shape `(batch_size,)`, in [0, `dataset_size`)."""
        start, stop = step * self.batch_size, (step + 1) * self.batch_size
        index_chunks = []
        for epoch in range(start // self.dataset_size, (stop - 1) // self.dataset_size + 1):
            if epoch != self._cached_epoch:
                self._permutation = self.streams.make_generator(self.stream_name, epoch).permutation(self.dataset_size)
                self._cached_epoch = epoch
            epoch_start = epoch * self.dataset_size
            index_chunks.append(self._permutation[max(start - epoch_start, 0) : stop - epoch_start])
        return np.concatenate(index_chunks)
