"""`model.npz`: a self-contained predictor. It holds only arrays and JSON metadata, never pickled objects."""

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semibreve.core.config import DEFAULT_TRACK
from semibreve.core.errors import SemibreveError
from semibreve.core.fs import atomic_write

FORMAT_VERSION = 1
MAX_BYTES = 4 * 10**9
NPY_HEADER_BYTES = 128


def write_model(path: Path, track: str, metadata: Mapping[str, object], tensors: Mapping[str, Tensor]) -> None:
    """Write `tensors` and the JSON-serialisable `metadata` to `path` atomically."""
    metadata_bytes = json.dumps({**metadata, "format": FORMAT_VERSION, "track": track}).encode()
    arrays = {name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}
    array_byte_count = sum(array.nbytes + NPY_HEADER_BYTES for array in arrays.values())
    if len(metadata_bytes) + NPY_HEADER_BYTES + array_byte_count > MAX_BYTES:
        raise SemibreveError(f"its size exceeds the limit of {MAX_BYTES // 10**9} GB")
    with atomic_write(path) as file:
        np.savez(file, allow_pickle=False, about=np.frombuffer(metadata_bytes, np.uint8), **arrays)


@contextmanager
def open_model(path: Path) -> Iterator[tuple[str, dict[str, Any], dict[str, Tensor]]]:
    """Yield the track name, metadata and tensors. An exception in the `with` block is reported as a corrupt file."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise SemibreveError(f"its uncompressed size exceeds the limit of {MAX_BYTES // 10**9} GB")
        with np.load(path, allow_pickle=False) as arrays:
            metadata = json.loads(arrays["about"].tobytes())
            if (version := metadata.pop("format")) != FORMAT_VERSION:
                raise SemibreveError(f"its format version is {version}, expected {FORMAT_VERSION}. Upgrade Semibreve")
            tensors = {name: torch.from_numpy(arrays[name]) for name in arrays if name != "about"}
        yield metadata.pop("track", DEFAULT_TRACK), metadata, tensors
    # zipfile, zlib, NumPy, json and torch each raise their own types for corrupt input.
    except Exception as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise SemibreveError(f"{path} cannot be read as a model: {reason}.") from None
