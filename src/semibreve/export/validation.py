"""Consistency checks on a model file's contents, so that a bad file fails when it is loaded."""

from __future__ import annotations

import math

import torch

from semibreve.core.errors import SemibreveError
from semibreve.export.tracing import TracedGraph

MAX_INPUT_VALUES = 1 << 25


def require_range(name: str, value: object, minimum: float, maximum: float, *, is_integer: bool = True) -> None:
    if not isinstance(value, int if is_integer else int | float) or not minimum <= value <= maximum:
        kind = "an integer" if is_integer else "a number"
        raise SemibreveError(f"{name} must be {kind} from {minimum:,} to {maximum:,}, not {value!r}")


def infer_output_shape(graph: TracedGraph, input_shape: tuple[int, ...]) -> tuple[int, ...]:
    """Run `graph` on a random input of `input_shape`, and return the output's shape."""
    value_count = math.prod(input_shape)
    require_range("the input size", value_count, 1, MAX_INPUT_VALUES)
    output = graph(torch.rand(input_shape, generator=torch.Generator().manual_seed(0)))
    if not output.is_floating_point():
        raise SemibreveError(f"its output has dtype {output.dtype}, expected floating point")
    return tuple(output.shape)
