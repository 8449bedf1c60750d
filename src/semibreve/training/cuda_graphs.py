"""Capturing a training step as a CUDA graph: one launch instead of several hundred.

A replay repeats the device's kernels and none of the Python code. So a step is captured only if its warmup steps
changed no host state and caused no host-device synchronisation. Otherwise it falls back to eager execution.
"""

import io
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import takewhile
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, TypeAliasType

import numpy as np
import torch
from torch import Tensor

from semibreve.training.method import Method

# The first step may initialise state lazily, so only the later ones are checked.
WARMUP_STEP_COUNT = 3
TYPES_COMPARED_BY_IDENTITY = (type, FunctionType, BuiltinFunctionType, ModuleType, TypeAliasType)


class HostStateSnapshot(pickle.Pickler):
    """Pickles a method's host state into `content`: its attributes, its modules' globals and the host RNG states."""

    def __init__(self, method: Method, device: torch.device) -> None:
        super().__init__(buffer := io.BytesIO())
        self.task = method.task
        self.device = device
        # Holding references prevents a later tensor from reusing an address.
        self.tensors: list[Tensor] = []
        class_scopes = [vars(cls) for cls in takewhile(lambda cls: cls is not Method, type(method).__mro__)]
        module_scopes = [
            value.__globals__ for scope in class_scopes for value in scope.values() if isinstance(value, FunctionType)
        ]
        variables = [
            value
            for scope in class_scopes + module_scopes
            for name, value in scope.items()
            if not name.startswith("__") and not hasattr(value, "__get__")
        ]
        self.dump([method, variables, random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()])
        self.content = buffer.getvalue()

    def persistent_id(self, value: Any) -> str | None:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return f"{value.data_ptr()} {value.device.type == self.device.type or value._version}"
        return str(id(value)) if isinstance(value, TYPES_COMPARED_BY_IDENTITY) or value is self.task else None


def snapshot_host_state(method: Method, device: torch.device) -> HostStateSnapshot | None:
    """Return None if the state cannot be pickled."""
    try:
        return HostStateSnapshot(method, device)
    except (pickle.PicklingError, TypeError, AttributeError):
        return None


def has_host_state_changed(before: HostStateSnapshot | None, after: HostStateSnapshot | None) -> bool:
    """A state that cannot be pickled counts as changed."""
    return not (before and after and before.content == after.content)


def flatten_batch(batch: Any) -> list[Tensor]:
    return [tensor for value in vars(batch).values() for tensor in (value if isinstance(value, tuple) else [value])]


def _clone_batch(batch: Any) -> Any:
    clones = {
        name: tuple(tensor.clone() for tensor in value) if isinstance(value, tuple) else value.clone()
        for name, value in vars(batch).items()
    }
    return replace(batch, **clones)


@contextmanager
def _capture_into(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """Capture on the run's own stream, if it has one: a cuBLAS workspace belongs to the stream of the capture."""
    current_stream = torch.cuda.current_stream()
    stream = torch.cuda.Stream() if current_stream == torch.cuda.default_stream() else current_stream
    # The outer context restores the current stream after a failed capture.
    with torch.cuda.stream(current_stream), torch.cuda.graph(graph, stream=stream):
        yield


class CudaGraphRunner:
    """Runs a step function eagerly for `WARMUP_STEP_COUNT` steps, then captures it and replays the graph."""

    def __init__(self, method: Method, device: torch.device) -> None:
        self.method = method
        self.device = device
        self.warmup_step_count = 0
        self.graph: torch.cuda.CUDAGraph | None = None
        #: The graph's input tensors. Before capture, the previous batch's, for comparing shapes.
        self.static_inputs: list[Tensor] = []
        #: Why the steps run eagerly.
        self.fallback_reason: str | None = None

    def __call__(self, step_function: Callable[[Any], None], batch: Any) -> None:
        """Run `step_function(batch)`. `batch` is a dataclass of tensors and tuples of tensors."""
        tensors = flatten_batch(batch)
        shapes = [tensor.shape for tensor in tensors]
        if self.static_inputs and shapes != [tensor.shape for tensor in self.static_inputs]:
            self._fall_back_to_eager("the batch shapes vary")
        if not self.fallback_reason and not self.graph and self.warmup_step_count == WARMUP_STEP_COUNT:
            self._capture_graph(step_function, _clone_batch(batch))
        if self.graph:
            torch._foreach_copy_(self.static_inputs, tensors)
            self.graph.replay()
        elif self.fallback_reason:
            step_function(batch)
        else:
            self.static_inputs = tensors
            self._run_warmup_step(step_function, batch)

    def _fall_back_to_eager(self, reason: str) -> None:
        self.fallback_reason = reason
        self.graph = None
        self.static_inputs = []

    def _run_warmup_step(self, step_function: Callable[[Any], None], batch: Any) -> None:
        self.warmup_step_count += 1
        if self.warmup_step_count == 1:
            step_function(batch)
            return
        state_before = snapshot_host_state(self.method, self.device)
        sync_debug_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught_warnings:
            torch.cuda.set_sync_debug_mode(sync_debug_mode or "warn")
            try:
                step_function(batch)
            finally:
                torch.cuda.set_sync_debug_mode(sync_debug_mode)
        state_after = snapshot_host_state(self.method, self.device)
        if any("called a synchronizing" in str(warning.message) for warning in caught_warnings):
            self._fall_back_to_eager("the method causes a host-device synchronisation, by a copy in either direction")
        elif has_host_state_changed(state_before, state_after):
            self._fall_back_to_eager(
                "the method mutates Python state, or rebinds a tensor that it should update in place"
            )

    def _capture_graph(self, step_function: Callable[[Any], None], batch: Any) -> None:
        graph = torch.cuda.CUDAGraph()
        try:
            with _capture_into(graph):
                step_function(batch)
        except RuntimeError as error:
            self.method.zero_grad()
            # torch's CUDA generator stays in capture mode until a capture succeeds.
            with _capture_into(torch.cuda.CUDAGraph()):
                torch.zeros(1, device=self.device)
            self._fall_back_to_eager(f"graph capture failed: {error}")
        else:
            self.graph = graph
            self.static_inputs = flatten_batch(batch)
