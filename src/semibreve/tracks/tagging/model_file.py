"""The contents of a tagging run's `model.npz`, and their validation."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from semibreve.core.errors import SemibreveError
from semibreve.export.model_file import write_model
from semibreve.export.tracing import TracedGraph, trace_function
from semibreve.export.validation import MAX_INPUT_VALUES, infer_output_shape, require_range
from semibreve.features.config import MAX_FRAMES, SETTING_RANGES, Frontend
from semibreve.features.encoders import ENCODERS, INPUT_KINDS
from semibreve.features.hub import is_pinned

# The approximate number of input values per batch, so that the feature maps fit in the CPU cache.
VALUES_PER_BATCH = 1 << 17
MAX_SAMPLE_RATE = 10**7
MAX_FFT_SIZE = 1 << 20
# The maximum number of windows that contain one sample.
MAX_OVERLAP = 64
CLIP_IDS_ARRAY = "training_clip_ids"


@dataclass(frozen=True)
class StoredModel:
    classes: list[str]
    frontend: Frontend
    #: Whether a clip was scored on its first window alone, as a corpus's are.
    crops: bool
    #: The maximum duration and the minimum sample rate of the dataset's labelled clips.
    longest_seconds: float
    lowest_rate: int
    #: The training clips' mean per mel band, shape `(n_mels,)`.
    spectrum: list[float]
    #: The fixed batch size of the traced graphs, in windows.
    batch_size: int
    #: The traced graphs from features to `logits`, and to `embeddings`.
    programs: Mapping[str, TracedGraph]
    #: Whether the channels' power is averaged. A model file without this field averages their waveforms.
    averages_power: bool = False
    #: A multi-label model's detection threshold for each class. None for a single-label model.
    thresholds: list[float] | None = None
    #: The `compute_clip_id` of each labelled, unlabelled and validation clip, as uint64. None in older files.
    training_clip_ids: np.ndarray | None = None

    @property
    def is_multi_label(self) -> bool:
        return self.thresholds is not None

    def extrapolate_bands(self, features: Tensor, band_count: int) -> Tensor:
        """Replace the bands from index `band_count` up in `features` `(batch, time, n_mels)`, keeping the shape.

        They continue from the last usable band along the slope of `spectrum`. Empty bands would bias the prediction.
        """
        spectrum = torch.tensor(self.spectrum)
        upper_bands = features[..., band_count - 1 : band_count] + spectrum[band_count:] - spectrum[band_count - 1]
        return torch.cat([features[..., :band_count], upper_bands.clamp(min=self.frontend.floor_db)], -1)

    def run_graph(self, name: str, features: Tensor) -> Tensor:
        """Run the graph `name` on `features` `(n, time, n_mels)`, and return `(n, num_classes)` or `(n, dim)`.

        Batches are padded to `batch_size`, so a window's output does not depend on the other windows.
        """
        padded = torch.nn.functional.pad(features.float(), (0, 0, 0, 0, 0, -len(features) % self.batch_size))
        return torch.cat([self.programs[name](batch) for batch in padded.split(self.batch_size)])[: len(features)]

    def activate_logits(self, logits: Tensor) -> Tensor:
        """Map `logits` `(n, num_classes)` to probabilities: a sigmoid if multi-label, or else a softmax."""
        return logits.sigmoid() if self.is_multi_label else logits.softmax(1)

    def compute_probabilities(self, features: Tensor) -> Tensor:
        """Map `features` `(n, time, n_mels)` to shape `(n, num_classes)`."""
        return self.activate_logits(self.run_graph("logits", features))

    def save(self, path: Path) -> None:
        validate_tagger(self)
        steps = {name: graph.steps for name, graph in self.programs.items()}
        constants = {name: tensor for graph in self.programs.values() for name, tensor in graph.constants.items()}
        metadata = vars(self) | {"frontend": asdict(self.frontend), "programs": steps}
        if (clip_ids := metadata.pop(CLIP_IDS_ARRAY)) is not None:
            constants[CLIP_IDS_ARRAY] = torch.from_numpy(clip_ids)
        write_model(path, "tagging", metadata, constants)

    @classmethod
    def from_metadata(cls, metadata: dict[str, Any], constants: dict[str, Tensor]) -> StoredModel:
        clip_ids = constants.pop(CLIP_IDS_ARRAY, None)
        decoded_fields: dict[str, Any] = {
            "frontend": Frontend(**metadata["frontend"]),
            "programs": {name: TracedGraph(steps, constants) for name, steps in metadata["programs"].items()},
            CLIP_IDS_ARRAY: None if clip_ids is None else clip_ids.numpy(),
        }
        return cls(**metadata | decoded_fields)


def trace_functions(functions: Mapping[str, Callable[[Tensor], Tensor]], examples: Tensor) -> dict[str, TracedGraph]:
    """Trace each function on `examples` `(batch, time, n_mels)`. The returned graphs share their constants."""
    constants: dict[str, Tensor] = {}
    return {
        name: TracedGraph(trace_function(function, examples, constants), constants)
        for name, function in functions.items()
    }


def _validate_frontend(frontend: Frontend) -> None:
    # Values derived from the data can lie outside the limits on settings.
    require_range("sample_rate", frontend.sample_rate, 1, MAX_SAMPLE_RATE)
    require_range("fft", frontend.fft, 1, MAX_FFT_SIZE)
    max_samples = round(SETTING_RANGES["clip_seconds"][1] * frontend.sample_rate)
    require_range("samples", frontend.samples, frontend.fft // 2 + 1, max_samples)
    for name in ("hop", "pooling"):
        require_range(name, getattr(frontend, name), 1, frontend.samples)
    if frontend.window_hop is not None:
        require_range("window_hop", frontend.window_hop, math.ceil(frontend.samples / MAX_OVERLAP), frontend.samples)
    require_range("samples / hop", frontend.samples // frontend.hop, 1, MAX_FRAMES)
    require_range("floor_db", frontend.floor_db, -300, 100, is_integer=False)
    if (
        frontend.encoder is not None
        and frontend.encoder not in ENCODERS
        and not is_pinned(frontend.encoder, frontend.revision)
    ):
        raise SemibreveError(f"its encoder {frontend.encoder!r} is unknown")
    if frontend.encoder_input not in {None, *INPUT_KINDS} or (frontend.is_waveform and frontend.bands != 1):
        raise SemibreveError(f"its encoder_input {frontend.encoder_input!r} is unknown for {frontend.bands} bands")


def validate_tagger(model: StoredModel) -> None:
    frontend = model.frontend
    _validate_frontend(frontend)
    if not isinstance(model.classes, list) or not all(isinstance(name, str) for name in model.classes):
        raise SemibreveError("classes must be a list of strings")
    require_range("batch_size", model.batch_size, 1, MAX_INPUT_VALUES)
    require_range("lowest_rate", model.lowest_rate, 0, math.inf)
    require_range("longest_seconds", model.longest_seconds, 0, math.inf, is_integer=False)
    if len(model.spectrum) != frontend.bands or not all(map(math.isfinite, model.spectrum)):
        raise SemibreveError(f"spectrum must have one finite value for each of {frontend.bands} bands")
    if model.thresholds is not None:
        if len(model.thresholds) != len(model.classes):
            raise SemibreveError(f"thresholds must have one value for each of {len(model.classes)} classes")
        for threshold in model.thresholds:
            require_range("each threshold", threshold, 0, 1, is_integer=False)
    if (clip_ids := model.training_clip_ids) is not None and (clip_ids.dtype != np.uint64 or clip_ids.ndim != 1):
        raise SemibreveError(f"{CLIP_IDS_ARRAY} must be a vector of uint64")
    input_shape = (model.batch_size, frontend.frames, frontend.bands)
    expected_shape = (model.batch_size, len(model.classes))
    if (shape := infer_output_shape(model.programs["logits"], input_shape)) != expected_shape:
        raise SemibreveError(f"its logits have shape {shape}, expected (batch_size, classes) = {expected_shape}")
    if (shape := infer_output_shape(model.programs["embeddings"], input_shape))[:1] != (model.batch_size,):
        raise SemibreveError(f"its embeddings have shape {shape}, expected batch_size={model.batch_size} rows")
