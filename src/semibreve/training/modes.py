"""Training and evaluation modes of a method's modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from torch import nn


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return type(module).train(module, False)


def pin_frozen_modules(root: nn.Module) -> None:
    """Disable `train()` on each submodule of `root` that is in evaluation mode and has only frozen parameters.

    Both conditions are needed: an EMA teacher has no trainable parameter, but updates its batch-norm statistics, and
    a pretrained model is loaded in evaluation mode even if it will be fine-tuned.
    """
    for module in root.children():
        parameters = list(module.parameters())
        if parameters and not module.training and not any(parameter.requires_grad for parameter in parameters):
            # An instance attribute takes precedence over the method, also in a parent module's recursive call.
            vars(module)["train"] = partial(_stay_in_eval_mode, module)
        else:
            pin_frozen_modules(module)


@contextmanager
def use_eval_mode(root: nn.Module) -> Iterator[None]:
    """Put `root` in evaluation mode, and restore each submodule's own mode on exit."""
    modes = [(module, module.training) for module in root.modules()]
    root.eval()
    try:
        yield
    finally:
        for module, is_training in modes:
            module.training = is_training
