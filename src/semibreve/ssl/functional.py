"""Stateless operations on probabilities and inputs, for semi-supervised methods."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm


def ramp_up(progress: Tensor, length: float) -> Tensor:
    """Sigmoid ramp-up of a loss weight: the scalar `exp(-5 (1 - t)^2)`, where `t = min(progress / length, 1)`.

    `progress` and `length` are fractions of the run. With `length=0` the result is 1.
    """
    if length == 0:
        return torch.ones_like(progress)
    return torch.exp(-5 * (1 - (progress / length).clamp(max=1)) ** 2)


def entropy(probabilities: Tensor) -> Tensor:
    """Entropy in nats, from shape `(..., num_classes)` to `(...)`. The gradient is finite where a probability is 0."""
    return -(probabilities * probabilities.clamp(min=1e-12).log()).sum(-1)


def kl_divergence(targets: Tensor, logits: Tensor) -> Tensor:
    """KL(`targets` || softmax(`logits`)) in nats, from shape `(batch, num_classes)` to `(batch,)`."""
    return functional.cross_entropy(logits, targets, reduction="none") - entropy(targets)


def compute_masked_binary_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Binary cross-entropy, elementwise over shape `(batch, num_classes)`. It is 0 where a target is negative."""
    return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none") * (targets >= 0)


def normalise(weights: Tensor) -> Tensor:
    """L1 normalisation: scale the non-negative `weights` to sum to 1 over the last dimension."""
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)


def sharpen(probabilities: Tensor, temperature: float) -> Tensor:
    """Raise `probabilities`, shape `(..., num_classes)`, to the power `1 / temperature`, and renormalise them."""
    return (probabilities.log() / temperature).softmax(-1)


def together(network: Callable[[Tensor], Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
    """One forward pass of `network` on the concatenated `inputs`, which therefore share batch norm statistics.

    The inputs may differ in batch size only. Returns one output for each, in order.
    """
    return tuple(network(torch.cat(inputs)).split([len(tensor) for tensor in inputs]))


@contextmanager
def freeze_running_statistics(network: nn.Module) -> Iterator[None]:
    """Within this context, the batch norm layers of `network` do not update their running statistics.

    In training mode they still normalise with each batch's statistics, and their parameters still get gradients.
    """
    original_states = [
        (norm, norm.momentum, norm.track_running_stats) for norm in network.modules() if isinstance(norm, _BatchNorm)
    ]
    try:
        for norm, _, _ in original_states:
            # The fused layers read only `momentum`. `track_running_stats` also stops PyTorch's batch counter.
            norm.momentum = 0.0
            norm.track_running_stats = False
        yield
    finally:
        for norm, momentum, track_running_stats in original_states:
            norm.momentum = momentum
            norm.track_running_stats = track_running_stats


def mix_rows(values: Tensor, partner_indices: Tensor, lambdas: Tensor) -> Tensor:
    """Mixup of `values`, shape `(batch, ...)`, with `values[partner_indices]`.

    `lambdas`, shape `(batch,)`, are samples of a beta distribution. A row's own weight is `max(lambda, 1 - lambda)`.
    """
    return values.lerp(values[partner_indices], lambdas.minimum(1 - lambdas).view(-1, *[1] * (values.ndim - 1)))


def mixup(inputs: Tensor, targets: Tensor, alpha: float, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Mix `inputs`, shape `(batch, ...)`, and soft `targets`, shape `(batch, num_classes)`, with a random permutation.

    Each clip has its own lambda from Beta(`alpha`, `alpha`), and keeps the weight `max(lambda, 1 - lambda)`.
    With a boolean `mask`, shape `(batch,)`, every partner is a selected clip, and the selected clips are permuted
    among themselves. Returns the mixed inputs and targets of all clips.
    """
    concentration = targets.new_full((len(targets),), alpha)
    lambdas = torch.distributions.Beta(concentration, concentration, validate_args=False).sample()
    sort_keys = torch.rand_like(concentration)
    if mask is None:
        partner_indices = sort_keys.argsort()
    else:
        # The selected clips sort first, and the nth selected clip takes the nth of them.
        partner_indices = (sort_keys - mask.float()).argsort()[(mask.cumsum(0) - 1).clamp(min=0)]
    return mix_rows(inputs, partner_indices, lambdas), mix_rows(targets, partner_indices, lambdas)


def add_noise(inputs: Tensor, snr_db: float) -> Tensor:
    """Return `inputs`, shape `(batch, ...)`, plus Gaussian noise at a power `snr_db` below each clip's mean square."""
    rms = inputs.square().mean(tuple(range(1, inputs.ndim)), keepdim=True).sqrt()
    return torch.addcmul(inputs, torch.randn_like(inputs), rms, value=10 ** (-snr_db / 20))


def input_gradient(network: nn.Module, inputs: Tensor, loss: Callable[[Tensor], Tensor]) -> Tensor:
    """The gradient of the scalar `loss(network(inputs))` with respect to `inputs`, with their shape.

    `network` runs in eval mode. Its mode and `requires_grad` flags are restored, and no gradient accumulates in it.
    """
    was_training = network.training
    trainable_parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    inputs = inputs.detach().requires_grad_()
    try:
        network.eval().requires_grad_(False)
        return torch.autograd.grad(loss(network(inputs)), inputs)[0]
    finally:
        network.train(was_training)
        for parameter in trainable_parameters:
            parameter.requires_grad_()


def fgsm(network: nn.Module, inputs: Tensor, labels: Tensor, step: float) -> Tensor:
    """Fast gradient sign method: adversarial examples for `inputs`, shape `(batch, ...)`, with epsilon `step`.

    `labels` are the class indices of the first `len(labels)` clips. The rest use `network`'s predicted class.
    Multi-label `labels` have shape `(labelled clips, num_classes)`, and are -1 where unknown.
    """

    def compute_loss(logits: Tensor) -> Tensor:
        if labels.ndim > 1:
            targets = torch.cat([labels, (logits[len(labels) :] >= 0).to(labels.dtype)])
            return compute_masked_binary_cross_entropy(logits, targets).sum()
        return functional.cross_entropy(logits, torch.cat([labels, logits[len(labels) :].argmax(1)]), reduction="sum")

    return inputs.detach() + step * input_gradient(network, inputs, compute_loss).sign()
