"""A tagger with its front end as an ONNX file."""

import importlib.util
import json
from pathlib import Path

import torch
from torch import Tensor

from semibreve.core.errors import SemibreveError, error_context
from semibreve.core.fs import atomic_write
from semibreve.data.manifests.writers import raise_if_exists
from semibreve.features.log_mel import LogMel
from semibreve.tracks.tagging.model_file import StoredModel


def _make_example_windows(model: StoredModel) -> Tensor:
    """Return a batch of tones in noise, at pitches and gains that vary by window. The first has a gain of 0."""
    shape = model.batch_size, model.frontend.samples
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    tones = torch.linspace(0.01, 2, shape[0]).outer(torch.arange(shape[1])).sin()
    gains = torch.linspace(0, 0.5, shape[0]) if shape[0] > 1 else torch.tensor([0.5])
    return gains[:, None] * (tones + 0.1 * noise)


def write_onnx(model: StoredModel, path: Path) -> None:
    """Write `model` to the new file `path`: mono windows `(batch, samples)` to `(batch, num_classes)` probabilities."""
    raise_if_exists(path)
    frontend = model.frontend
    if frontend.encoder:
        raise SemibreveError(
            f"ONNX export requires log-mel features, but this model uses encoder={frontend.encoder}. "
            "Train it with the quick or paper recipe."
        )
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise SemibreveError("ONNX export needs the `onnx` extra: pip install onnx onnxscript")
    from semibreve.export.onnx_file import convert_to_onnx

    log_mel = LogMel(frontend)
    metadata = {
        "classes": model.classes,
        "multi_label": model.is_multi_label,
        "thresholds": model.thresholds,
        "sample_rate": frontend.sample_rate,
        "window_samples": frontend.samples,
        "hop_samples": frontend.window_hop or frontend.samples,
    }
    with error_context("The model cannot be exported to ONNX"):
        content = convert_to_onnx(
            lambda windows: model.activate_logits(model.programs["logits"](log_mel(windows).half().float())),
            _make_example_windows(model),
            {name: json.dumps(value, ensure_ascii=False) for name, value in metadata.items()},
        )
    with atomic_write(path) as file:
        file.write(content)
