"""The recipe's optimizer, on `torch.optim`'s fused functional API.

Constructing a `torch.optim.Optimizer` imports TorchDynamo, which takes longer than a short run on a GPU.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from semibreve.core.errors import SemibreveError, error_context, make_unknown_name_error
from semibreve.core.grouping import group_by
from semibreve.training.method import Method, locate_function

SGD_MOMENTUM = 0.9
GROUP_OPTIONS = ("learning_rate_scale", "weight_decay")


@dataclass(frozen=True)
class ParameterGroup:
    parameters: list[Tensor]
    #: The factor on the scheduled learning rate.
    learning_rate_scale: float
    weight_decay: float


def _validate_option(name: str, value: object) -> float:
    if not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise SemibreveError(f"{name} must be a number of at least 0, not {value!r}.")
    return float(value)


def _get_module_scales(method: nn.Module) -> dict[Tensor, float]:
    """Return, for each parameter, the product of the `learning_rate_scale` attributes of the modules containing it."""
    scales: dict[Tensor, float] = dict.fromkeys(method.parameters(), 1.0)
    for module in method.modules():
        if (scale := getattr(module, "learning_rate_scale", None)) is not None:
            factor = _validate_option(f"{type(module).__name__}.learning_rate_scale", scale)
            for parameter in module.parameters():
                scales[parameter] *= factor
    return scales


def _read_group_options(method: Method, parameters: Sequence[Tensor]) -> dict[Tensor, dict[str, float]]:
    """Return the options that `method.get_parameter_groups` gives each parameter that it lists."""
    options_by_parameter: dict[Tensor, dict[str, float]] = {}
    allowed_parameters = {*parameters, *(parameter for parameter in method.parameters() if not parameter.requires_grad)}
    groups = method.get_parameter_groups()
    with error_context(locate_function(method.get_parameter_groups)):
        for group in groups if isinstance(groups, Iterable) else [groups]:
            if not isinstance(group, Mapping) or not isinstance(group.get("params"), Iterable):
                raise SemibreveError(
                    "get_parameter_groups() must return a list such as "
                    '[{"params": self.head.parameters(), "learning_rate_scale": 10}].'
                )
            for name in group.keys() - {"params", *GROUP_OPTIONS}:
                raise make_unknown_name_error("parameter group option", str(name), GROUP_OPTIONS)
            options = {name: _validate_option(name, group[name]) for name in GROUP_OPTIONS if name in group}
            for parameter in [group["params"]] if isinstance(group["params"], Tensor) else group["params"]:
                if parameter not in allowed_parameters:
                    raise SemibreveError("params must be parameters of the method that no optimizer of its own steps.")
                if parameter in options_by_parameter:
                    raise SemibreveError("A parameter is listed in more than one parameter group.")
                options_by_parameter[parameter] = options
    return options_by_parameter


def make_parameter_groups(method: Method, parameters: Sequence[Tensor], weight_decay: float) -> list[ParameterGroup]:
    """Group `parameters` by their learning rate scale and weight decay. `weight_decay` is the default."""
    module_scales = _get_module_scales(method)
    options_by_parameter = _read_group_options(method, parameters)

    def get_hyperparameters(parameter: Tensor) -> tuple[float, float]:
        options = options_by_parameter.get(parameter, {})
        scale = module_scales[parameter] * options.get("learning_rate_scale", 1.0)
        return scale, options.get("weight_decay", weight_decay)

    return [
        ParameterGroup(list(members), *hyperparameters)
        for hyperparameters, members in group_by(parameters, get_hyperparameters).items()
    ]


class FusedOptimizer:
    """The base of the recipe's optimizers. Fill `learning_rate` before each step."""

    def __init__(self, groups: Sequence[ParameterGroup]) -> None:
        self.groups = groups
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.state = {parameter: self._make_state(parameter) for parameter in self.parameters}
        reference = self.parameters[0] if self.parameters else torch.zeros(())
        #: A tensor, so that a CUDA graph reads the current value. The CPU and CUDA kernels require different dtypes.
        self.learning_rate = reference.new_zeros((), dtype=torch.float64 if reference.is_cpu else torch.float32)

    def _make_state(self, parameter: Tensor) -> list[Tensor]:
        raise NotImplementedError

    def _update_parameters(self, tensors: list[list[Tensor]], learning_rate: Tensor, weight_decay: float) -> None:
        """`tensors` holds the list of parameters, that of their gradients, and one for each part of their state."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self) -> None:
        """Update the parameters that have gradients, and set those gradients to None."""
        for group in self.groups:
            rows = [
                (parameter, parameter.grad, *self.state[parameter])
                for parameter in group.parameters
                if parameter.grad is not None
            ]
            if not rows:
                continue
            scale = group.learning_rate_scale
            learning_rate = self.learning_rate if scale == 1 else self.learning_rate * scale
            self._update_parameters(list(map(list, zip(*rows, strict=True))), learning_rate, group.weight_decay)
            for parameter in group.parameters:
                parameter.grad = None

    def state_dict(self) -> list[list[Tensor]]:
        return list(self.state.values())

    def load_state_dict(self, state: list[list[Tensor]]) -> None:
        for tensors, saved_tensors in zip(self.state.values(), state, strict=True):
            torch._foreach_copy_(tensors, saved_tensors)


class AdamW(FusedOptimizer):
    """Equivalent to `torch.optim.AdamW` with its default betas and eps."""

    def _make_state(self, parameter: Tensor) -> list[Tensor]:
        return [torch.zeros_like(parameter), torch.zeros_like(parameter), parameter.new_zeros((), dtype=torch.float32)]

    def _update_parameters(self, tensors: list[list[Tensor]], learning_rate: Tensor, weight_decay: float) -> None:
        parameters, gradients, exp_avgs, exp_avg_sqs, step_counts = tensors
        adamw(
            parameters,
            gradients,
            exp_avgs,
            exp_avg_sqs,
            [],
            step_counts,
            fused=True,
            capturable=learning_rate.is_cuda,
            lr=learning_rate,
            beta1=0.9,
            beta2=0.999,
            weight_decay=weight_decay,
            eps=1e-8,
            amsgrad=False,
            maximize=False,
        )


class NesterovSGD(FusedOptimizer):
    """Equivalent to `torch.optim.SGD(momentum=0.9, nesterov=True)`, whose weight decay is an L2 penalty."""

    def _make_state(self, parameter: Tensor) -> list[Tensor]:
        return [torch.zeros_like(parameter)]

    def _update_parameters(self, tensors: list[list[Tensor]], learning_rate: Tensor, weight_decay: float) -> None:
        parameters, gradients, momentum_buffers = tensors
        options: dict[str, Any] = {"momentum": SGD_MOMENTUM, "dampening": 0.0, "nesterov": True, "maximize": False}
        sgd(
            parameters,
            gradients,
            list(momentum_buffers),
            fused=True,
            lr=learning_rate,
            weight_decay=weight_decay,
            **options,
        )


#: By the value of the `optimizer` setting.
OPTIMIZERS: dict[str, type[FusedOptimizer]] = {"adamw": AdamW, "sgd": NesterovSGD}
