"""Fused convolution and batch-norm layers, equivalent to PyTorch's but with fewer passes over memory."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# The stem's feature maps for this many input elements fit in the CPU cache.
MAX_CHUNK_ELEMENTS = 1 << 15
# kernel_size, stride, padding, dilation, ceil_mode.
MAX_POOL_ARGS = ([3, 3], [2, 2], [1, 1], [1, 1], False)
# stride, padding, dilation, transposed, output_padding, groups.
CONVOLUTION_ARGS = ([1, 1], [1, 1], [1, 1], False, [0, 0], 1)


class ConvBatchNorm2d(nn.Module):
    """`Conv2d` with kernel size `size`, then `BatchNorm2d`. In evaluation mode they are fused into one convolution."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, size: int = 3) -> None:
        super().__init__()
        self.convolution = nn.Conv2d(in_channels, out_channels, size, stride, padding=size // 2, bias=False)
        self.norm: Any = nn.BatchNorm2d(out_channels)

    def fuse_batch_norm(self, mean: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Return the fused convolution's weight and bias. `mean` and `variance` have shape `(out_channels,)`."""
        scale = self.norm.weight * (variance + self.norm.eps).rsqrt()
        return self.convolution.weight * scale.view(-1, 1, 1, 1), self.norm.bias - mean * scale

    def forward(self, inputs: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
        """Map `(batch, in_channels, height, width)` to `(batch, out_channels, height / stride, width / stride)`.

        The convolution runs in the dtype of `inputs`. Its result is cast to `output_dtype`, if one is given.
        """
        convolution, norm = self.convolution, self.norm
        weight, bias = (
            (convolution.weight, None) if self.training else self.fuse_batch_norm(norm.running_mean, norm.running_var)
        )
        weight = weight.to(inputs.dtype)
        bias = None if bias is None else bias.to(inputs.dtype)
        feature_maps = functional.conv2d(inputs, weight, bias, convolution.stride, convolution.padding)
        feature_maps = feature_maps.to(output_dtype or inputs.dtype)
        if not self.training:
            return feature_maps
        return functional.batch_norm(
            feature_maps, norm.running_mean, norm.running_var, norm.weight, norm.bias, True, norm.momentum, norm.eps
        )


def _make_chunk_slices(inputs: Tensor) -> list[slice]:
    chunk_size = max(1, MAX_CHUNK_ELEMENTS // inputs[0].numel())
    return [slice(start, start + chunk_size) for start in range(0, len(inputs), chunk_size)]


class _FusedConvMaxPool(torch.autograd.Function):
    """Convolution and max-pooling in chunks of the batch, so that the unpooled feature maps stay in the CPU cache."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, output_dtype: torch.dtype) -> Tensor:
        batch_size, _, height, width = inputs.shape
        shape = (batch_size, len(weight), (height + 1) // 2, (width + 1) // 2)
        outputs = torch.empty(shape, dtype=output_dtype, memory_format=torch.channels_last)
        max_indices = torch.empty_like(outputs, dtype=torch.int16 if height * width < 1 << 15 else torch.int32)
        for chunk in _make_chunk_slices(inputs):
            feature_maps = functional.conv2d(inputs[chunk], weight, bias, padding=1)
            outputs[chunk], max_indices[chunk] = torch.ops.aten.max_pool2d_with_indices(feature_maps, *MAX_POOL_ARGS)
        ctx.save_for_backward(inputs, weight, max_indices)
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, max_indices = ctx.saved_tensors
        needs_grad = ctx.needs_input_grad[:3]
        chunk_grads = []
        for chunk in _make_chunk_slices(inputs):
            chunk_inputs = inputs[chunk]
            # The pooling kernel reads only the shape and memory format of its input.
            placeholder = torch.empty(
                (len(chunk_inputs), len(weight), *chunk_inputs.shape[2:]), memory_format=torch.channels_last
            )
            grad_feature_maps = torch.ops.aten.max_pool2d_with_indices_backward(
                grad_output[chunk].float(), placeholder, *MAX_POOL_ARGS, max_indices[chunk].long()
            )
            chunk_grads.append(
                torch.ops.aten.convolution_backward(
                    grad_feature_maps, chunk_inputs, weight, [len(weight)], *CONVOLUTION_ARGS, needs_grad
                )
            )
        input_grads, *parameter_grads = zip(*chunk_grads, strict=True)
        grad_weight, grad_bias = (
            torch.stack(grads).sum(0) if is_needed else None
            for grads, is_needed in zip(parameter_grads, needs_grad[1:], strict=True)
        )
        return torch.cat(input_grads) if needs_grad[0] else None, grad_weight, grad_bias, None


class PooledStem(ConvBatchNorm2d):
    """A 3x3 convolution, batch norm, and a 3x3 max-pool of stride 2.

    Maps `(batch, 1, height, width)` to `(batch, out_channels, ceil(height / 2), ceil(width / 2))`.
    """

    def __init__(self, out_channels: int) -> None:
        super().__init__(1, out_channels)

    def _update_batch_statistics(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the convolution's per-channel batch mean and variance, and update the running statistics.

        The convolution is linear in the 3x3 input patches, so both follow from the patches' mean and covariance.
        """
        offset = inputs.detach().mean()  # Centring the data avoids catastrophic cancellation.
        padded = functional.pad(inputs[:, 0], (1, 1, 1, 1)) - offset
        patch_sum = torch.zeros(9, dtype=torch.float64)
        outer_product_sum = torch.zeros(9, 9, dtype=torch.float64)
        for chunk in _make_chunk_slices(inputs):
            windows = padded[chunk].unfold(1, inputs.shape[2], 1).unfold(2, inputs.shape[3], 1)
            patches = windows.permute(1, 2, 0, 3, 4).reshape(9, -1)
            patch_sum = patch_sum + patches.sum(1)
            outer_product_sum = outer_product_sum + patches @ patches.T
        norm = self.norm
        patch_count = inputs.numel()
        patch_mean = patch_sum / patch_count
        weight = self.convolution.weight.flatten(1).double()
        mean = (weight @ (patch_mean + offset)).float()
        covariance = outer_product_sum / patch_count - patch_mean.outer(patch_mean)
        variance = ((weight @ covariance) * weight).sum(1).clamp(min=0).float()
        norm.running_mean.lerp_(mean.detach(), norm.momentum)
        norm.running_var.lerp_(variance.detach() * patch_count / (patch_count - 1), norm.momentum)
        return mean, variance

    def forward(self, inputs: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
        if not inputs.is_cpu:
            return functional.max_pool2d(super().forward(inputs, output_dtype), 3, 2, 1)
        norm = self.norm
        statistics = self._update_batch_statistics(inputs) if self.training else (norm.running_mean, norm.running_var)
        feature_maps: Tensor = _FusedConvMaxPool.apply(
            inputs, *self.fuse_batch_norm(*statistics), output_dtype or inputs.dtype
        )
        return feature_maps
