"""The allow-list of ATen operations that a stored model may run.

None of them does I/O, draws random numbers, or rebinds a tensor's storage. Most validate their own arguments. A few
are internal kernels that rely on their caller for that, so each of those has a precondition here.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from semibreve.core.errors import SemibreveError

#: Each name also allows its in-place variant, such as `add_`.
OPERATIONS_BY_CATEGORY = {
    "pointwise": """
        abs acos acosh add addcdiv addcmul angle asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_not
        bitwise_or bitwise_right_shift bitwise_xor ceil clamp clamp_max clamp_min complex conj_physical copysign cos
        cosh deg2rad digamma div eq erf erfc erfinv exp exp2 expm1 floor floor_divide fmax fmin fmod frac frexp ge gt
        heaviside hypot i0 isinf isnan isneginf isposinf ldexp le lerp lgamma log log10 log1p log2 logaddexp logaddexp2
        logical_and logical_not logical_or logical_xor logit lt masked_fill maximum minimum mul nan_to_num ne neg polar
        pow rad2deg reciprocal remainder round rsqrt rsub sgn sign signbit sin sinc sinh special_entr special_erfcx
        special_i0e special_i1 special_i1e special_log_ndtr special_ndtri special_xlog1py sqrt sub tan trunc where xlogy
        _conj_physical __lshift__ __rshift__""",
    "activation": """
        celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid_forward mish relu
        rrelu_with_noise sigmoid silu softplus softshrink tanh threshold _log_softmax _prelu_kernel _safe_softmax
        _softmax""",
    "reduction": """
        all amax amin aminmax any argmax argmin count_nonzero cummax cummin cumprod cumsum dist kthvalue
        linalg_vector_norm logcumsumexp logsumexp max mean median min mode mse_loss nanmedian nansum norm prod renorm
        sort std std_mean sum topk trace var var_mean""",
    "linear algebra": """
        addbmm addmm addmv addr baddbmm bmm dot linalg_cholesky_ex linalg_cross linalg_inv_ex linalg_matrix_exp
        linalg_pinv linalg_qr linalg_solve_triangular mm mv vdot _cdist_forward _euclidean_dist _linalg_check_errors
        _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex _linalg_svd _trilinear""",
    "layer": """
        convolution embedding mkldnn_rnn_layer native_batch_norm native_group_norm native_layer_norm
        _native_multi_head_attention _scaled_dot_product_flash_attention_for_cpu _transformer_encoder_layer_fwd
        _weight_norm_interface""",
    "pooling and resampling": """
        adaptive_max_pool2d adaptive_max_pool3d affine_grid_generator avg_pool2d avg_pool3d channel_shuffle col2im
        grid_sampler_2d im2col max_pool2d_with_indices max_pool3d_with_indices max_unpool2d pixel_shuffle
        pixel_unshuffle upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
        upsample_nearest3d upsample_trilinear3d _adaptive_avg_pool2d _adaptive_avg_pool3d _upsample_bicubic2d_aa
        _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d""",
    "padding": """
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d""",
    # `as_strided` checks its storage's bounds. "Unsafe" in the other names refers to autograd's view tracking.
    "shape": """
        alias as_strided block_diag cat clone copy detach diag_embed diagonal diagonal_copy expand flip lift_fresh
        permute repeat roll rot90 select slice split split_with_sizes squeeze stack t transpose tril triu unbind unfold
        unsafe_split unsafe_split_with_sizes unsqueeze view view_as_complex view_as_real _conj _neg_view _to_copy
        _unsafe_view""",
    "indexing": """
        bucketize gather index index_add index_copy index_fill index_put index_select isin masked_scatter masked_select
        nonzero repeat_interleave scatter scatter_add scatter_reduce searchsorted select_scatter slice_scatter take""",
    "spectral": """
        bartlett_window blackman_window fft_fftfreq fft_rfftfreq hamming_window hann_window kaiser_window
        unfold_backward _fft_c2c _fft_c2r _fft_r2c""",
    "creation": """
        arange empty empty_like eye fill full full_like linspace logspace new_empty new_full new_ones new_zeros ones
        ones_like scalar_tensor tril_indices triu_indices zero zeros zeros_like""",
}
ALLOWED_OPERATIONS = frozenset(" ".join(OPERATIONS_BY_CATEGORY.values()).split())
# Their results are zero-filled, so that a model cannot read uninitialised memory.
UNINITIALISED_OPERATIONS = {"empty", "empty_like", "new_empty"}
MKLDNN_LSTM_MODE, LSTM_GATE_COUNT = 2, 4

type Arguments = SimpleNamespace


def _is_valid_batch_norm(arguments: Arguments) -> bool:
    statistics = [arguments.running_mean, arguments.running_var]
    vectors = [vector for vector in [arguments.weight, arguments.bias, *statistics] if vector is not None]
    has_statistics = arguments.training or all(vector is not None for vector in statistics)
    return has_statistics and all(vector.shape == (arguments.input.shape[1],) for vector in vectors)


def _is_valid_fft(arguments: Arguments) -> bool:
    dimensions = arguments.dim
    return 0 < len(dimensions) == len(set(dimensions) & set(range(arguments.self.ndim))) and arguments.self.numel() > 0


def _is_valid_inverse_real_fft(arguments: Arguments) -> bool:
    size = arguments.last_dim_size
    return _is_valid_fft(arguments) and size > 0 and arguments.self.shape[arguments.dim[-1]] == size // 2 + 1


def _is_valid_attention(arguments: Arguments) -> bool:
    query, key, value = arguments.query, arguments.key, arguments.value
    return (
        all(tensor.ndim == 4 and tensor.numel() and tensor.stride(3) == 1 for tensor in (query, key, value))
        and key.shape == value.shape
        and query.shape[0] == key.shape[0]
        and query.shape[1] % key.shape[1] == 0
    )


def _is_valid_lstm(arguments: Arguments) -> bool:
    _, batch_size, input_size = arguments.input.shape
    hidden_size = arguments.hidden_size
    gate_size = LSTM_GATE_COUNT * hidden_size
    expected_shapes = [
        (arguments.input, arguments.input.shape),
        (arguments.weight0, (gate_size, input_size)),
        (arguments.weight1, (gate_size, hidden_size)),
        (arguments.hx_, (batch_size, hidden_size)),
        (arguments.cx_, (batch_size, hidden_size)),
    ]
    if arguments.has_biases:
        expected_shapes += [(arguments.weight2, (gate_size,)), (arguments.weight3, (gate_size,))]
    return (
        arguments.mode == MKLDNN_LSTM_MODE
        and not arguments.batch_sizes
        and all(tensor.is_contiguous() for tensor in (arguments.input, arguments.hx_, arguments.cx_))
        and all(
            tensor.shape == shape and tensor.numel() and tensor.dtype == arguments.input.dtype
            for tensor, shape in expected_shapes
        )
    )


def _is_valid_weight_norm(arguments: Arguments) -> bool:
    direction, magnitude = arguments.v, arguments.g
    is_dense = direction.numel() > 0 and direction.is_contiguous() and magnitude.is_contiguous()
    return bool(is_dense and magnitude.numel() == direction.shape[arguments.dim])


def _is_valid_overlap_add(arguments: Arguments) -> bool:
    unfolded = torch.empty(arguments.input_sizes, device="meta").unfold(arguments.dim, arguments.size, arguments.step)
    return bool(arguments.grad_in.shape == unfolded.shape)


def _is_valid_repeat_interleave(arguments: Arguments) -> bool:
    return bool((arguments.repeats >= 0).all() and arguments.repeats.double().sum() < 2**31)


PRECONDITIONS: dict[str, Callable[[Arguments], bool]] = {
    "_fft_c2c": _is_valid_fft,
    "_fft_c2r": _is_valid_inverse_real_fft,
    "_fft_r2c": _is_valid_fft,
    "_native_multi_head_attention": lambda arguments: arguments.num_head > 0,
    "_scaled_dot_product_flash_attention_for_cpu": _is_valid_attention,
    "_transformer_encoder_layer_fwd": lambda arguments: arguments.num_heads > 0,
    "_weight_norm_interface": _is_valid_weight_norm,
    "mkldnn_rnn_layer": _is_valid_lstm,
    "native_batch_norm": _is_valid_batch_norm,
    "native_group_norm": lambda arguments: arguments.group > 0,
    "repeat_interleave": _is_valid_repeat_interleave,
    "rrelu_with_noise": lambda arguments: not arguments.training,
    "unfold_backward": _is_valid_overlap_add,
}


class Operation:
    """One allowed overload, named as in `add.Tensor`. Calling it checks its arguments and runs it."""

    def __init__(self, name: str) -> None:
        packet_name, _, overload_name = name.partition(".")
        self.name = name
        self.base_name = packet_name if packet_name in ALLOWED_OPERATIONS else packet_name.removesuffix("_")
        # TorchScript has overloads of the same names for lists and strings. Those have no dispatcher kernel.
        if self.base_name not in ALLOWED_OPERATIONS or not torch._C._dispatch_has_kernel(
            f"aten::{name.removesuffix('.default')}"
        ):
            raise SemibreveError(f"{name} is not an operation on the model allow-list")
        self.overload = getattr(getattr(torch.ops.aten, packet_name), overload_name)
        self.precondition = PRECONDITIONS.get(self.base_name)
        self.defaults = {argument.name: argument.default_value for argument in self.overload._schema.arguments}

    def __call__(self, positional: list[Any], keywords: dict[str, Any]) -> Any:
        if self.precondition:
            arguments = self.defaults | dict(zip(self.defaults, positional, strict=False)) | keywords
            if not self.precondition(SimpleNamespace(**arguments)):
                raise ValueError("its arguments are inconsistent")
        if keywords.get("device") not in {None, "cpu"}:
            raise ValueError(f"device must be cpu, not {keywords['device']}")
        result = self.overload(*positional, **keywords)
        if isinstance(result, Tensor) and (result.layout != torch.strided or result.is_quantized):
            raise ValueError("its result must be a dense tensor")
        return result.zero_() if self.base_name in UNINITIALISED_OPERATIONS else result
