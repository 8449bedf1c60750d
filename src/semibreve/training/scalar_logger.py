"""The accumulator behind `Method.log`."""

from numbers import Real

import torch
from torch import Tensor


class ScalarLogger:
    """Accumulates named scalars in place on the device, so that logging can be captured in a CUDA graph."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        #: By name, the sum and the count of the finite values since the last `compute`, shape `(2,)`.
        self.totals: dict[str, Tensor] = {}

    @torch.no_grad()
    def update(self, name: str, value: Tensor | float) -> None:
        # These are not `SemibreveError`s, so that the message gets the file and line of the plugin's call.
        if not isinstance(name, str) or not name:
            raise TypeError(f"log() requires a non-empty string as its name, not {name!r}.")
        if not isinstance(value, Tensor | Real):
            raise TypeError(f"log({name!r}, value) requires a tensor or a number, not {type(value).__name__}.")
        if not isinstance(value, Tensor):
            value = torch.full((), float(value), device=self.device)
        if value.numel() != 1:
            raise ValueError(f"log({name!r}, value) requires a scalar, not shape {tuple(value.shape)}. Take its mean.")
        scalar = value.reshape(()).float()
        if name not in self.totals:
            self.totals[name] = scalar.new_zeros(2)
        total, count = self.totals[name]
        total.add_(scalar.nan_to_num(0, 0, 0))
        count.add_(scalar.isfinite())

    def compute(self) -> dict[str, float]:
        """Return each name's mean since the previous call, and reset the totals. This synchronises with the device."""
        means = {}
        for name, totals in self.totals.items():
            if (mean := totals[0] / totals[1]).isfinite():
                means[name] = mean.item()
            totals.zero_()
        return means
