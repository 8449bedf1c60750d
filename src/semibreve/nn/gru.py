"""A faster CPU implementation of `nn.GRU`: directions are batched, and the weight gradient is a single matmul."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


class _GruRecurrence(torch.autograd.Function):
    """Sequences have shape `(time, direction, batch, features)`. Gates are in PyTorch's order: reset, update, new."""

    @staticmethod
    def forward(ctx: Any, input_projections: Tensor, weight_hh: Tensor, bias_hh: Tensor) -> Tensor:
        hidden_size = weight_hh.shape[2]
        weight_transposed = weight_hh.mT.contiguous()
        gates = input_projections + bias_hh.unsqueeze(1)
        candidates = input_projections[..., 2 * hidden_size :].clone()
        # The reset gate scales only the hidden projection, so the last third of `gates` excludes the input's.
        gates[..., 2 * hidden_size :] = bias_hh[:, None, 2 * hidden_size :]
        states = candidates.new_zeros(len(candidates) + 1, *candidates.shape[1:])
        time_steps = zip(
            gates, gates[..., : 2 * hidden_size], *gates.chunk(3, -1), candidates, states[:-1], states[1:], strict=True
        )
        for all_gates, sigmoid_gates, reset, update, hidden_projection, candidate, previous_state, state in time_steps:
            all_gates.baddbmm_(previous_state, weight_transposed)
            sigmoid_gates.sigmoid_()
            torch.lerp(candidate.addcmul_(reset, hidden_projection).tanh_(), previous_state, update, out=state)
        ctx.save_for_backward(gates, candidates, states, weight_hh)
        return states[1:]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gates, candidates, states, weight_hh = ctx.saved_tensors
        reset, update, hidden_projections = gates.chunk(3, -1)
        previous_states = states[:-1]
        # Elementwise derivatives of each state with respect to the pre-activations.
        candidate_derivative = (1 - update) * (1 - candidates.square())
        projection_derivative = candidate_derivative * reset
        reset_derivative = projection_derivative * hidden_projections * (1 - reset)
        update_derivative = (previous_states - candidates) * update * (1 - update)
        grad_gates = torch.stack([reset_derivative, update_derivative, projection_derivative], -2)
        grad_states = torch.zeros_like(states)
        grad_states[1:] = grad_output
        time_steps = zip(
            grad_gates,
            grad_gates.flatten(-2),
            update,
            grad_states[:-1],
            grad_states[1:],
            grad_states[1:].unsqueeze(-2),
            strict=True,
        )
        for grad_by_gate, grad_flat, update_gate, grad_previous, grad_state, grad_broadcast in reversed(
            list(time_steps)
        ):
            grad_by_gate.mul_(grad_broadcast)
            grad_previous.addcmul_(grad_state, update_gate).baddbmm_(grad_flat, weight_hh)
        grad_projections = grad_gates.flatten(-2)
        grad_weight = torch.einsum("tdbg,tdbh->dgh", grad_projections, previous_states)
        grad_bias = grad_projections.sum((0, 2))
        # `grad_projections` is a view of `grad_gates`, so this turns it into the gradient of `input_projections`.
        torch.mul(grad_states[1:], candidate_derivative, out=grad_gates[..., 2, :])
        return grad_projections, grad_weight, grad_bias


def run_grus(grus: Sequence[Any], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """Apply each single-layer `nn.GRU` in `grus` to the corresponding tensor in `inputs`, from a zero state.

    Inputs have shape `(time, batch, input_size)`. Returns one `(time, batch, hidden_size)` tensor for each GRU.
    """
    if not inputs[0].is_cpu:
        # cuDNN supports the backward pass only in training mode, which has no other effect on a single layer.
        return [gru.train()(sequence)[0] for gru, sequence in zip(grus, inputs, strict=True)]
    projections = [
        functional.linear(sequence, gru.weight_ih_l0, gru.bias_ih_l0)
        for gru, sequence in zip(grus, inputs, strict=True)
    ]
    weights = torch.stack([gru.weight_hh_l0 for gru in grus])
    biases = torch.stack([gru.bias_hh_l0 for gru in grus])
    states: Tensor = _GruRecurrence.apply(torch.stack(projections, 1), weights, biases)
    return states.unbind(1)


def make_reversal_indices(lengths: Tensor, max_length: int) -> Tensor:
    """Return indices that reverse each sequence and keep its padding at the end. This is faster than packing.

    `lengths` has shape `(batch,)`. The result has shape `(max_length, batch)`, and indexes those two axes flattened.
    """
    time_indices = torch.arange(max_length, device=lengths.device).unsqueeze(1)
    batch_indices = torch.arange(len(lengths), device=lengths.device)
    return torch.where(time_indices < lengths, lengths - 1 - time_indices, time_indices) * len(lengths) + batch_indices


def run_bidirectional(grus: Sequence[Any], inputs: Tensor, reversal_indices: Tensor) -> Tensor:
    """Apply a forward and a backward GRU as one bidirectional layer.

    `inputs` has shape `(time, batch, input_size)`, and `reversal_indices` comes from `make_reversal_indices`.
    Returns shape `(time, batch, 2 * hidden_size)`.
    """

    def reverse_sequences(sequences: Tensor) -> Tensor:
        return sequences.flatten(0, 1).index_select(0, reversal_indices.flatten()).view(sequences.shape)

    forward_outputs, backward_outputs = run_grus(grus, [inputs, reverse_sequences(inputs)])
    return torch.cat([forward_outputs, reverse_sequences(backward_outputs)], 2)
