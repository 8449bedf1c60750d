"""Named RNG streams. A stream's seed depends on no state, so runs are paired across methods and resume exactly."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch

from semibreve.core.fs import hash_json


@dataclass(frozen=True)
class RandomStreams:
    """Derives independent generators from `fold`, `seed` and a stream name, such as `("network", 0)`."""

    fold: int | None
    seed: int

    def get_seed(self, *stream_name: str | int) -> int:
        return int(hash_json(self.fold, self.seed, stream_name), 16)

    def make_generator(self, *stream_name: str | int) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(self.get_seed(*stream_name)))

    @contextmanager
    def fork_torch_rng(self, *stream_name: str | int, include_cuda: bool = False) -> Iterator[None]:
        """Seed torch's default generator (and CUDA's, if `include_cuda`) from `stream_name`, and restore it on exit."""
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if include_cuda else []):
            torch.default_generator.manual_seed(self.get_seed(*stream_name))
            if include_cuda:
                torch.cuda.manual_seed(self.get_seed(*stream_name))
            yield
