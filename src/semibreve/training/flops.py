"""Counting the floating-point operations (FLOPs) of convolutions, matrix products and attention."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from semibreve.training.cuda_graphs import flatten_batch

# A counted step is several milliseconds slower, so each section of the schedule counts only its first step and round.
SECTION_COUNT = 3


def _count_rnn_flops(inputs: Tensor, weights: Sequence[Tensor], *_: Any, out_val: Any) -> int:
    """Each weight matrix multiplies one vector per time step and sequence."""
    return 2 * math.prod(inputs.shape[:-1]) * sum(weight.numel() for weight in weights if weight.ndim == 2)


def _count_rnn_backward_flops(inputs: Tensor, weights: Sequence[Tensor], *args: Any, out_val: Any) -> int:
    needs_weight_grad = args[-1][3]
    return _count_rnn_flops(inputs, weights, out_val=out_val) * (2 if needs_weight_grad else 1)


def _load_formulas() -> dict[Any, Callable[..., int]]:
    """PyTorch's formulas by operator, extended to the in-place products and cuDNN kernels that GRUs use."""
    # Deferred, because it imports Triton.
    from torch.utils.flop_counter import flop_registry

    aten = torch.ops.aten
    return {
        aten.addmm_: flop_registry[aten.addmm],
        aten.baddbmm_: flop_registry[aten.baddbmm],
        aten._cudnn_rnn: _count_rnn_flops,
        aten._cudnn_rnn_backward: _count_rnn_backward_flops,
    } | flop_registry


class FlopCounter(TorchDispatchMode):
    """Sums the FLOPs of a `with` block in `total`.

    PyTorch's `FlopCounterMode` also installs module hooks, which fail on an adversarial attack's `autograd.grad`.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.formulas = _load_formulas()
        self.total = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Returning True would import `torch._dynamo`, which takes a second."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if formula := self.formulas.get(func.overloadpacket):
            self.total += formula(*args, **(kwargs or {}), out_val=result)
        return result


def get_tensor_numels(batch: Any) -> list[int]:
    """Return the number of elements in each tensor of `batch`, a dataclass of tensors and tuples of tensors."""
    return [value.numel() for value in flatten_batch(batch) if isinstance(value, Tensor)]


def get_batch_numel(batch: Any) -> int:
    return sum(get_tensor_numels(batch)) or 1


@dataclass
class FlopMeter:
    """Accumulates a run's FLOPs in `total`, from the counts of a few of its steps. All fields are checkpointed.

    Any other step costs as much as the last counted one, in proportion to the size of its batch.
    """

    step_count: int
    total: float = 0.0
    #: The elements of all batches so far.
    total_numel: int = 0
    #: Of the last counted step.
    step_flops: int = 0
    batch_numel: int = 1
    #: Of the last counted `before_round`, with its pass over the pool.
    round_flops: int = 0
    #: The sections of the schedule that those were counted in.
    step_section: int = -1
    round_section: int = -1

    def __post_init__(self) -> None:
        # This keeps the import out of the training time.
        _load_formulas()

    def _get_section(self, step: int) -> int:
        return step * SECTION_COUNT // self.step_count

    @contextmanager
    def count_step(self, step: int, batch: Any) -> Iterator[None]:
        """Wrap the function that a CUDA graph captures. A replay does not enter it, and has the same count."""
        if self._get_section(step) == self.step_section:
            yield
            return
        with FlopCounter() as counter:
            yield
        self.step_flops = counter.total
        self.batch_numel = get_batch_numel(batch)
        self.step_section = self._get_section(step)

    def add_step(self, batch: Any) -> None:
        numel = get_batch_numel(batch)
        self.total += self.step_flops * (numel / self.batch_numel)
        self.total_numel += numel

    @contextmanager
    def count_round(self, step: int) -> Iterator[None]:
        """Wrap the start of a round. The first round may have no model to query yet, so the second is counted too."""
        if self._get_section(step) == self.round_section:
            yield
        else:
            with FlopCounter() as counter:
                yield
            self.round_flops = counter.total
            # The hook may change what a step computes.
            self.step_section = -1
            self.round_section = self._get_section(step) if step else -1
        self.total += self.round_flops
