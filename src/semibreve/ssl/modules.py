"""Stateful modules for semi-supervised methods. Their state is in `state_dict`, so checkpoints restore it."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional

from semibreve.ssl.functional import normalise


class Teacher(nn.Module):
    """An EMA teacher: a copy of `student` whose parameters are an exponential moving average with `decay`.

    It keeps its own batch norm statistics, and gets no gradients. Call `follow` after each optimizer step.
    """

    updates: Tensor

    def __init__(self, student: nn.Module, decay: float) -> None:
        super().__init__()
        self.network = copy.deepcopy(student).requires_grad_(False)
        self.decay = decay
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = self.network(inputs)
        return outputs

    @torch.no_grad()
    def follow(self, student: nn.Module) -> None:
        """EMA update from `student`, with weight `max(1 / updates, 1 - decay)`: a cumulative mean at first."""
        self.updates += 1
        weight = (1 / self.updates).clamp(min=1 - self.decay)
        ema_parameters: list[Tensor] = list(self.network.parameters())
        torch._foreach_lerp_(ema_parameters, list(student.parameters()), [weight] * len(ema_parameters))


class RunningMean(nn.Module):
    """An exponential moving average (EMA) with `decay`, initialised to `start`."""

    value: Tensor

    def __init__(self, start: Tensor | float, decay: float = 0.99) -> None:
        super().__init__()
        self.decay = decay
        self.register_buffer("value", torch.as_tensor(start, dtype=torch.float32).clone())

    @torch.no_grad()
    def forward(self, new: Tensor) -> Tensor:
        """Update the EMA with `new`, which has the shape of `start`, and return a copy of it."""
        return self.value.lerp_(new, 1 - self.decay).clone()


class DistributionAlignment(nn.Module):
    """Distribution alignment (ReMixMatch) towards the class prior `shares`, shape `(num_classes,)`.

    With `multi_label`, each class is aligned on its own, as a distribution over present and absent.
    """

    shares: Tensor

    def __init__(self, shares: Tensor, decay: float = 0.99, *, multi_label: bool = False) -> None:
        super().__init__()
        self.multi_label = multi_label
        self.register_buffer("shares", shares.clone())
        # The EMA of the mean predicted distribution.
        self.seen = RunningMean(shares if multi_label else torch.full_like(shares, 1 / len(shares)), decay)

    @torch.no_grad()
    def forward(self, probabilities: Tensor) -> Tensor:
        """Update the EMA, and return `probabilities`, shape `(batch, num_classes)`, times prior / EMA, normalised."""
        mean = self.seen(probabilities.mean(0))
        aligned = probabilities * self.shares / mean.clamp(min=1e-8)
        if not self.multi_label:
            return normalise(aligned)
        absent = (1 - probabilities) * (1 - self.shares) / (1 - mean).clamp(min=1e-8)
        return normalise(torch.stack([aligned, absent], -1))[..., 0]


class Bank(nn.Module):
    """A memory bank of `size` rows, each initialised to `start`. `write` sets rows by index, and `push` enqueues."""

    #: Shape `(size, *start.shape)`.
    rows: Tensor
    #: Whether each row has been written, shape `(size,)`.
    written: Tensor
    #: The number of rows pushed. Modulo `size`, it is the queue pointer.
    position: Tensor

    def __init__(self, size: int, start: Tensor) -> None:
        super().__init__()
        self.register_buffer("rows", start.expand(size, *start.shape).clone())
        self.register_buffer("written", torch.zeros(size, dtype=torch.bool))
        self.register_buffer("position", torch.zeros((), dtype=torch.long))

    @torch.no_grad()
    def write(self, index: Tensor, rows: Tensor) -> None:
        """Store `rows` at `index`, shape `(batch,)`. For a duplicate index the last row is stored, on any device."""
        batch_indices = torch.arange(len(index), device=index.device)
        self.rows[index] = rows[((index.unsqueeze(1) == index) * batch_indices).argmax(1)]
        self.written.index_fill_(0, index, True)

    @torch.no_grad()
    def push(self, rows: Tensor) -> None:
        """Enqueue `rows`, shape `(batch, *start.shape)`, overwriting the oldest (a FIFO ring buffer)."""
        self.write((self.position + torch.arange(len(rows), device=rows.device)) % len(self.rows), rows)
        self.position += len(rows)

    def affinities(self, queries: Tensor, temperature: float) -> Tensor:
        """Similarity logits, shape `(batch, size)`: `queries @ rows.T / temperature`, with unwritten rows masked out.

        `queries` has shape `(batch, dim)`.
        """
        return (queries @ self.rows.clone().T / temperature).masked_fill(~self.written, -1e4)


class ProjectionHead(nn.Sequential):
    """A two-layer MLP from features, shape `(batch, inputs)`, to L2-normalised embeddings, `(batch, outputs)`."""

    def __init__(self, inputs: int, outputs: int = 64) -> None:
        super().__init__(nn.Linear(inputs, inputs), nn.ReLU(), nn.Linear(inputs, outputs))
        self.width = outputs

    def forward(self, features: Tensor) -> Tensor:
        return functional.normalize(super().forward(features), dim=1)  # type: ignore[no-untyped-call]
