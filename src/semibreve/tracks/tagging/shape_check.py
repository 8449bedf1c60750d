"""Checking, before the first step, that a model accepts the inputs that it will be scored on."""

import copy
import traceback

import numpy as np
import torch
from torch import Tensor

from semibreve.core.errors import SemibreveError
from semibreve.core.plugins import format_plugin_error
from semibreve.tracks.tagging.experiment import TaggingExperiment
from semibreve.training.hardware import is_out_of_memory
from semibreve.training.method import Method

PLUGIN_DIRECTORIES = ("methods", "networks")


def _format_error(error: Exception) -> str:
    if isinstance(error, SemibreveError):
        return str(error).rstrip(".")
    filenames = [
        frame.filename.removesuffix(".py").partition("/") for frame in traceback.extract_tb(error.__traceback__)
    ]
    modules = {kind: [name for directory, _, name in filenames if directory == kind] for kind in PLUGIN_DIRECTORIES}
    return format_plugin_error(error, **modules).rstrip(".")


def _run_forward(model: Method, inputs: Tensor, class_count: int) -> None:
    logits = model(inputs.clone())
    if logits.shape != (len(inputs), class_count):
        code = model.forward.__code__
        raise SemibreveError(
            f"{code.co_filename}:{code.co_firstlineno}: forward() must return logits of shape "
            f"{(len(inputs), class_count)}, not {tuple(logits.shape)}."
        )


def _list_batch_sizes(experiment: TaggingExperiment) -> list[int]:
    """Return 2, and 1 if the last batch of the validation or test windows has one row."""
    chunk_size = experiment.windows.chunk_size
    counts = [experiment.window_counts[clips].sum() for clips in (experiment.split.validation, experiment.split.test)]
    if chunk_size == 1:
        return [1]
    return [2, 1] if any(count % chunk_size == 1 for count in counts) else [2]


@torch.no_grad()
def check_scoring_shapes(experiment: TaggingExperiment, method: Method) -> None:
    """Raise if `method` accepts a training view but not whole windows. Only training windows are used.

    It runs a copy under a forked generator, so the run's numbers do not change.
    """
    if not experiment.network_config.make_encoder and type(method).forward is Method.forward:
        return
    class_count = experiment.task.classes
    with torch.random.fork_rng(devices=[experiment.device] if experiment.device.type == "cuda" else []):
        batch = experiment.get_batch(0)
        try:
            view = (batch.labelled + batch.unlabelled)[0]
            model = copy.deepcopy(method, {id(method.task): method.task}).eval()
            _run_forward(model, view, class_count)
        except Exception:
            # The failure does not depend on the shape: `forward` may need state that only training creates.
            return
        for batch_size in _list_batch_sizes(experiment):
            windows = experiment.windows[np.resize(experiment.pool_windows, batch_size)].float()
            try:
                _run_forward(model, windows, class_count)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                advice = ", or train on whole windows with crop_frames=none" if experiment.augmenter else ""
                raise SemibreveError(
                    f"{_format_error(error)}. The model accepts training views of shape {tuple(view.shape)}, but it is "
                    f"scored on whole windows, in batches such as {tuple(windows.shape)}. It must accept any batch "
                    f"size and number of frames{advice if view.shape[1] != windows.shape[1] else ''}."
                ) from error
