"""The `torch.optim` optimizers and schedulers that a method holds as attributes, and steps itself."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler


def _iterate_attributes(method: nn.Module) -> Iterator[tuple[str, object]]:
    """Yield the attributes of `method` and its submodules by name, with the items of lists, tuples and dicts."""
    for prefix, module in method.named_modules(prefix="self"):
        for name, value in vars(module).items():
            if isinstance(value, list | tuple | dict):
                for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                    yield f"{prefix}.{name}[{key!r}]", item
            else:
                yield f"{prefix}.{name}", value


def find_optimizers(method: nn.Module) -> dict[str, Optimizer]:
    """Return the optimizers of `method` by attribute path, including those that only a scheduler references."""
    names: dict[Optimizer, str] = {}
    for name, value in _iterate_attributes(method):
        if isinstance(value, Optimizer):
            names.setdefault(value, name)
        elif isinstance(value, LRScheduler):
            names.setdefault(value.optimizer, f"{name}.optimizer")
    return {name: optimizer for optimizer, name in names.items()}


def get_optimized_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _find_stateful_objects(method: nn.Module) -> dict[str, Optimizer | LRScheduler]:
    schedulers = {name: value for name, value in _iterate_attributes(method) if isinstance(value, LRScheduler)}
    return {**find_optimizers(method), **schedulers}


def _convert_numpy_scalars(value: Any) -> Any:
    """A schedule written with NumPy gives NumPy learning rates, which `torch.load(weights_only=True)` rejects."""
    if type(value) is dict:
        return {key: _convert_numpy_scalars(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_convert_numpy_scalars, value))
    return value.item() if isinstance(value, np.generic) else value


def get_optimizer_states(method: nn.Module) -> dict[str, Any]:
    """Return the state of each optimizer and scheduler of `method`, by attribute path."""
    return {name: _convert_numpy_scalars(value.state_dict()) for name, value in _find_stateful_objects(method).items()}


def load_optimizer_states(method: nn.Module, states: dict[str, Any]) -> None:
    """Restore the result of `get_optimizer_states`, onto the parameters' device."""
    for name, value in _find_stateful_objects(method).items():
        previous_groups = list(value.param_groups) if isinstance(value, Optimizer) else []
        # `load_state_dict` would alias the tensors of `states`.
        value.load_state_dict(copy.deepcopy(states[name]))
        for previous_group, group in zip(previous_groups, getattr(value, "param_groups", []), strict=True):
            # A tensor learning rate keeps its device and its identity, since the method may update it in place.
            for option, tensor in previous_group.items():
                if isinstance(tensor, Tensor):
                    group[option] = tensor.copy_(group[option])
