"""A store's features as tensors on the training device."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from semibreve.core.paths import VALUES
from semibreve.features.store import FeatureStore

# Processes share a GPU, so one store's features may take only this fraction of its free memory.
MAX_RESIDENT_FRACTION = 0.2
CHUNK_VALUES = 1 << 19


@dataclass(frozen=True)
class MappedFeatures:
    """Equal for two mappings of one version of a file."""

    #: The file's device, inode and modification time.
    file_id: tuple[int, int, int]
    values: Tensor = field(compare=False)


@lru_cache(maxsize=1)
def _upload_features(features: MappedFeatures, gpu_index: int) -> Tensor:
    fits = features.values.nbytes < MAX_RESIDENT_FRACTION * torch.cuda.mem_get_info(gpu_index)[0]
    return features.values.cuda(gpu_index) if fits else features.values


class WindowLoader:
    """Features stay memory-mapped, unless they fit easily on a GPU. There they stay resident for the next run."""

    def __init__(self, store: FeatureStore, device: torch.device) -> None:
        with warnings.catch_warnings(action="ignore"):  # torch warns that the mapping is read-only.
            self.values = torch.from_numpy(store.map_features())
        if device.type == "cuda":
            status = (store.directory / VALUES).stat()
            features = MappedFeatures((status.st_dev, status.st_ino, status.st_mtime_ns), self.values)
            self.values = _upload_features(features, torch.cuda.current_device())
        self.device = device
        self.chunk_size = max(1, CHUNK_VALUES // self.values[0].numel())

    def __getitem__(self, window_indices: np.ndarray) -> Tensor:
        """Return shape `(len(window_indices), time, n_mels)` in fp16, as stored."""
        index = torch.from_numpy(window_indices).to(self.values.device, non_blocking=True)
        return self.values.index_select(0, index).to(self.device, non_blocking=True)

    def to_device(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device, non_blocking=True)

    def iterate_chunks(self, window_indices: np.ndarray) -> Iterator[Tensor]:
        size = self.chunk_size
        return (self[window_indices[start : start + size]].float() for start in range(0, len(window_indices), size))
