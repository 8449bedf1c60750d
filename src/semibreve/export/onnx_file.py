"""Converting a function of a fixed batch size to an ONNX model of any batch size. It needs the `onnx` extra."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from torch import Tensor

from semibreve.core.errors import SemibreveError
from semibreve.core.version import __version__

OPSET_VERSION = 20
INPUT_NAME, OUTPUT_NAME = "waveform", "probabilities"
# Features are rounded to float16, and another FFT implementation rounds a few of them the other way.
MAX_ABSOLUTE_ERROR = 2e-3


class _FunctionModule(torch.nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, batch: Tensor) -> Tensor:
        return self.function(batch)


@contextmanager
def _silence_exporter() -> Iterator[None]:
    """The exporter warns of torchvision's operators and of its own deprecations, which do not concern the model."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def _export_fixed_batch(function: Callable[[Tensor], Tensor], examples: Tensor) -> onnx.ModelProto:
    try:
        with _silence_exporter():
            program = torch.onnx.export(
                _FunctionModule(function).eval(), (examples,), opset_version=OPSET_VERSION, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise SemibreveError(f"torch.onnx.export failed: {str(cause).strip().partition('\n')[0]}") from None
    model = program.model_proto
    # The exporter annotates nodes with stack traces, which hold local paths.
    for item in (model.graph, *model.graph.node):
        item.ClearField("metadata_props")
    return model


def _scan_over_batches(body: onnx.GraphProto, batch_size: int, sample_count: int, class_count: int) -> onnx.GraphProto:
    """Return a graph that pads its input to whole batches, and applies `body` to each."""
    constants = {
        "scan.batch_size": [batch_size],
        "scan.zero": [0],
        "scan.zeros": [0, 0],
        "scan.input_shape": [-1, batch_size, sample_count],
        "scan.output_shape": [-1, class_count],
    }
    nodes = [
        helper.make_node("Shape", [INPUT_NAME], ["scan.count"], end=1),
        helper.make_node("Neg", ["scan.count"], ["scan.negative_count"]),
        helper.make_node("Mod", ["scan.negative_count", "scan.batch_size"], ["scan.padding"]),
        helper.make_node("Concat", ["scan.zeros", "scan.padding", "scan.zero"], ["scan.pads"], axis=0),
        helper.make_node("Pad", [INPUT_NAME, "scan.pads"], ["scan.padded"]),
        helper.make_node("Reshape", ["scan.padded", "scan.input_shape"], ["scan.batches"]),
        helper.make_node("Scan", ["scan.batches"], ["scan.outputs"], body=body, num_scan_inputs=1),
        helper.make_node("Reshape", ["scan.outputs", "scan.output_shape"], ["scan.rows"]),
        helper.make_node("Slice", ["scan.rows", "scan.zero", "scan.count"], [OUTPUT_NAME]),
    ]
    return helper.make_graph(
        nodes,
        "tagger",
        [helper.make_tensor_value_info(INPUT_NAME, onnx.TensorProto.FLOAT, ["batch", sample_count])],
        [helper.make_tensor_value_info(OUTPUT_NAME, onnx.TensorProto.FLOAT, ["batch", class_count])],
        [numpy_helper.from_array(np.array(values, np.int64), name) for name, values in constants.items()],
    )


@torch.no_grad()
def convert_to_onnx(function: Callable[[Tensor], Tensor], examples: Tensor, metadata: Mapping[str, str]) -> bytes:
    """Return the serialised model, after verifying it on `examples` with ONNX's reference evaluator.

    `function` maps the shape of `examples`, `(batch, samples)`, to probabilities of shape `(batch, num_classes)`.
    """
    expected = function(examples).numpy()
    model = _export_fixed_batch(function, examples)
    model.graph.CopyFrom(_scan_over_batches(model.graph, len(examples), examples.shape[1], expected.shape[1]))
    model.producer_name = "semibreve"
    model.producer_version = __version__
    helper.set_model_props(model, dict(metadata))
    onnx.checker.check_model(model)
    # The evaluator's sigmoid overflows in the branch that it discards.
    with np.errstate(over="ignore"):
        (actual,) = ReferenceEvaluator(model).run(None, {INPUT_NAME: examples.numpy()})
    if not (error := np.abs(actual - expected).max()) <= MAX_ABSOLUTE_ERROR:
        raise SemibreveError(f"the converted model's probabilities differ from the stored model's by {error:.3g}")
    return bytes(model.SerializeToString())
