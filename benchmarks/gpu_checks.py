"""GPU correctness checks. Each returns whether it passed, and a one-line description."""

import copy
from dataclasses import replace
from pathlib import Path

import torch

from semibreve.execution.runner import build_trainer
from semibreve.pipeline import prepare_fixture_run
from semibreve.planning.method_spec import read_method
from semibreve.tracks.speech.fixture import SpeechFixture
from semibreve.training.method import accumulate_gradients

# These use the device's RNG, which differs from the CPU's, so only the magnitudes of their losses are comparable.
DEVICE_RNG_METHODS = {"adamatch", "mixmatch", "regmixmatch", "remixmatch", "vat"}
STEP_COUNT = 20
RESUME_STEP = 9
# Statements that a CUDA graph would replay incorrectly, or cannot capture.
GRAPH_UNSAFE_METHODS = {
    "python_counter": "self.count = getattr(self, 'count', 0) + 1; scale = self.count",
    "tensor_rebinding": "self.level = scale = getattr(self, 'level', progress) / 2 + 1",
    "host_rng": "scale = torch.rand(())",
    "data_dependent_branch": "scale = 2 if progress > 1e-5 else 1",
    "host_to_device_copy": "scale = torch.tensor([1.0, 2.0], device=progress.device).sum()",
    "explicit_sync": "progress.is_cuda and torch.cuda.synchronize(); scale = torch.rand_like(progress)",
}
SPEECH_CASES = [
    *[("spectral", {"network": name}) for name in ("small", "wide_resnet", "dnn", "aecnn")],
    *[("mimic", {"layers": "4+5"}), ("joint", {}), ("unpaired", {})],
    *[("ctc_align", {"dropout": 0}), ("teacher_student", {"dropout": 0}), ("word_detection", {"form": "frozen"})],
]
METHOD_TEMPLATE = """import torch
from semibreve import Method

class GraphUnsafe(Method):
    def loss(self, batch, progress):
        {}
        return {{"supervised": scale * self.task.supervised_loss(self.network(batch.labelled[0]), batch.targets)}}
"""


def write_graph_unsafe_methods():
    Path("methods").mkdir()
    for name, line in GRAPH_UNSAFE_METHODS.items():
        Path("methods", f"{name}.py").write_text(METHOD_TEMPLATE.format(line))


def _compute_loss_and_gradient(trainer):
    """Return the total loss and the flattened gradient on the first batch, at `progress` = 1."""
    loss_terms = accumulate_gradients(trainer.method, trainer.batch_source.get_batch(0), trainer.progress.fill_(1))
    parameters = trainer.optimizer.parameters
    gradients = [parameter.grad.flatten().cpu() for parameter in parameters if parameter.grad is not None]
    return sum(term.item() for term in loss_terms.values()), torch.cat(gradients).double()


def _compare_losses_and_gradients(expected, actual):
    """Return the relative error of the loss, and the cosine similarity of the gradients."""
    (expected_loss, expected_gradient), (actual_loss, actual_gradient) = expected, actual
    return abs(actual_loss / expected_loss - 1), torch.cosine_similarity(expected_gradient, actual_gradient, 0).item()


def check_cpu_parity(case):
    def compute_on_device(device, precision):
        extra_settings = case.extra_settings | {"precision": precision}
        return _compute_loss_and_gradient(replace(case, device=device, extra_settings=extra_settings).build_trainer())

    expected = compute_on_device("cpu", "fp32")
    results, details = [], []
    for precision, max_error, min_cosine in [("fp32", 0.005, 0.995), ("auto", 0.05, 0.9)]:
        error, cosine = _compare_losses_and_gradients(expected, compute_on_device(case.device, precision))
        results.append(error < 0.3 if case.method in DEVICE_RNG_METHODS else error < max_error and cosine > min_cosine)
        details.append(f"{precision} loss error {error:.2%}, gradient cosine {cosine:.4f}")
    return all(results), "; ".join(details)


def check_speech_cpu_parity(case):
    method, tested_device, extra_settings = case

    def compute_on_device(device):
        settings = {"steps": 6, "batch_size": 2, "threads": 1, "device": device} | extra_settings
        run = prepare_fixture_run(read_method(method), settings, SpeechFixture())
        return _compute_loss_and_gradient(build_trainer(run)[1])

    error, cosine = _compare_losses_and_gradients(compute_on_device("cpu"), compute_on_device(tested_device))
    return error < 0.005 and cosine > 0.995, f"loss error {error:.2%}, gradient cosine {cosine:.4f}"


def _train_to_step(trainer, step):
    trainer.train_until(lambda: trainer.step >= step)
    return copy.deepcopy(trainer.state_dict())


def _get_state_tensors(state):
    return [*state["method"].values(), *state["averages"], *state["sums"].values()]


def check_graph_and_resume_parity(case):
    """CUDA graph, eager and resumed runs must be bit-identical. Only `GRAPH_UNSAFE_METHODS` may fall back to eager."""
    is_graph_safe = case.method not in GRAPH_UNSAFE_METHODS
    trainer = case.build_trainer()
    checkpoint_state = _train_to_step(trainer, RESUME_STEP)
    expected_tensors = _get_state_tensors(_train_to_step(trainer, STEP_COUNT))
    eager_trainer = case.build_trainer()
    eager_trainer.graph_runner = None
    final_states = [_train_to_step(eager_trainer, STEP_COUNT)]
    if is_graph_safe:
        resumed_trainer = case.build_trainer()
        resumed_trainer.load_state_dict(checkpoint_state)
        final_states.append(_train_to_step(resumed_trainer, STEP_COUNT))
    matches = [all(map(torch.equal, expected_tensors, _get_state_tensors(state))) for state in final_states]
    runner = trainer.graph_runner
    is_mode_expected = not runner or bool(runner.graph) == is_graph_safe
    if not runner:
        mode = "eager"
    elif runner.fallback_reason:
        mode = f"eager, because {runner.fallback_reason.splitlines()[0]}"
    else:
        mode = "CUDA graph"
    return all(matches) and is_mode_expected, f"{mode}; bit-identical to the eager and resumed runs: {matches}"
