"""Making audio examples with a published enhancement model, without training."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from semibreve.planning.run_config import Run
from semibreve.tracks.enhancement.experiment import EnhancementExperiment
from semibreve.training.hardware import choose_hardware, isolate_torch_state
from semibreve.training.method import Method
from semibreve.training.rng import RandomStreams


def save_audio_examples(run: Run, enhance: Callable[[Tensor], Tensor], path: Path) -> None:
    """Write the first test clips of `run` to `path`: noisy, through `enhance`, and clean. Its data must be prepared."""
    with isolate_torch_state("cpu"), torch.no_grad():
        hardware = choose_hardware("cpu", "fp32", 1)
        experiment = EnhancementExperiment(run.make_context(), Method, RandomStreams(run.fold, run.seed), hardware)
        experiment.save_test_examples(enhance, path)
