"""Counting a run's floating-point operations."""

from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from helpers import are_weights_equal
from semibreve import pipeline
from semibreve.execution.runner import build_trainer
from semibreve.nn.gru import run_grus
from semibreve.planning.method_spec import read_method
from semibreve.tracks.tagging.fixture import TaggingFixture
from semibreve.training.flops import FlopCounter, FlopMeter

MATMUL_FLOPS = 2 * 8**3
SECOND_HALF_METHOD = """
import torch
from semibreve import Method

class Probe(Method):
    def __init__(self, task):
        super().__init__(task)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def loss(self, batch, progress):
        for _ in range(5 if progress > 0.6 else 1):
            product = torch.ones(8, 8) @ torch.ones(8, 8)
        return {"probe": self.scale * product.mean()}
"""


def prepare_fixture_run(method, steps=3):
    fixture = TaggingFixture(clip_count=100, frame_count=16)
    return pipeline.prepare_fixture_run(read_method(method), {"steps": steps, "batch_size": 2, "bands": 16}, fixture)


def multiply_matrices():
    return torch.ones(8, 8) @ torch.ones(8, 8)


def make_batch(row_count):
    return SimpleNamespace(views=(torch.zeros(row_count, 3), torch.zeros(row_count, 3)))


def test_a_record_has_the_flops_of_all_its_steps_when_the_cost_changes():
    Path("methods").mkdir()
    Path("methods/probe.py").write_text(SECOND_HALF_METHOD)
    record = pipeline.train_run(prepare_fixture_run("probe", steps=9))
    assert record["train_flops"] == (6 * 1 + 3 * 5) * MATMUL_FLOPS


@pytest.mark.parametrize("method", ["vat", "deep_co_training", "balanced_match"])
def test_counting_changes_no_weight_or_random_state(method):
    run = prepare_fixture_run(method)
    counted, uncounted = (build_trainer(run)[1] for _ in range(2))
    uncounted.flop_meter.count_step = lambda *_: nullcontext()
    states = []
    for trainer in (counted, uncounted):
        torch.manual_seed(0)
        trainer.train_until(lambda: False)
        states.append(torch.get_rng_state())
    assert counted.flop_meter.total > 0 == uncounted.flop_meter.total
    assert are_weights_equal(counted.method.state_dict(), uncounted.method.state_dict())
    assert torch.equal(*states)


def test_steps_that_do_not_run_in_python_cost_in_proportion_to_their_batch():
    meter = FlopMeter(step_count=30)
    with meter.count_step(0, make_batch(2)):
        multiply_matrices()
    meter.add_step(make_batch(2))
    resumed = FlopMeter(**asdict(meter))
    # A CUDA graph's replay calls only `add_step`.
    for row_count in (2, 4, 6):
        resumed.add_step(make_batch(row_count))
    assert resumed.total == (1 + 1 + 2 + 3) * MATMUL_FLOPS


def test_every_round_is_added_even_if_the_first_computes_nothing():
    meter = FlopMeter(step_count=60)
    for step in range(0, 60, 5):
        with meter.count_round(step):
            if step:
                multiply_matrices()
    assert meter.total == 11 * MATMUL_FLOPS


def test_a_gru_has_the_same_count_in_the_cpu_kernel_and_the_cudnn_formula():
    gru = nn.GRU(5, 7)
    inputs = torch.randn(11, 3, 5, requires_grad=True)
    with FlopCounter() as forward:
        (outputs,) = run_grus([gru], [inputs])
    with FlopCounter() as backward:
        outputs.sum().backward()
    assert forward.total == 2 * 11 * 3 * (3 * 7) * (5 + 7)
    weights = list(gru.parameters())
    assert forward.formulas[torch.ops.aten._cudnn_rnn](inputs, weights, 4, out_val=None) == forward.total
    count_backward = forward.formulas[torch.ops.aten._cudnn_rnn_backward]
    assert count_backward(inputs, weights, 4, [True] * 4, out_val=None) == backward.total == 2 * forward.total
