"""Compiling a method's encoders with `torch.compile`. Runs in one process reuse each other's kernels."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

# Past its limit Dynamo runs a function eagerly, so a run's rounding would depend on the runs before it.
MAX_RECOMPILE_COUNT = 10_000


def compile_encoders(method: nn.Module) -> None:
    """Compile, in place, each submodule that is named `encoder`. The `state_dict` is unchanged."""
    import torch._dynamo

    torch._dynamo.config.recompile_limit = MAX_RECOMPILE_COUNT
    torch._dynamo.config.accumulated_recompile_limit = MAX_RECOMPILE_COUNT
    for module in method.modules():
        if isinstance(encoder := getattr(module, "encoder", None), nn.Module):
            # Dynamic shapes and autotuning would also make the kernels depend on earlier runs.
            encoder.compile(dynamic=False, options={"deterministic": True})


@contextmanager
def run_eagerly(*, is_compiled: bool) -> Iterator[None]:
    """Bypass the compiled encoders, so that evaluation and export are the same with and without them."""
    if is_compiled:
        with torch.compiler.set_stance("force_eager"):
            yield
    else:
        yield
