"""Teachers, rounds, optimizers and logging: the parts of the method interface beyond one loss."""

import copy
import io
import json
import shutil
import signal
import textwrap
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import semibreve
from helpers import (
    TINY,
    are_weights_equal,
    prepare_run,
    run_semibreve,
    train_and_load_weights,
)
from semibreve import SemibreveError, pipeline
from semibreve.core.plugins import list_plugin_names
from semibreve.execution.hook_names import find_misspelt_hooks
from semibreve.execution.method_check import MethodChecker
from semibreve.execution.runner import build_trainer
from semibreve.execution.time_estimate import estimate_time
from semibreve.planning.method_spec import read_method
from semibreve.records.schema import Record

OWN_OPTIMIZER = """
def __init__(self, task):
    super().__init__(task)
    self.optimizer = torch.optim.Adam(self.network.classifier.parameters(), lr=0.05)
    self.schedulers = [torch.optim.lr_scheduler.LambdaLR(self.optimizer, lambda step: np.cos(step / 10))]

def after_step(self):
    self.optimizer.step()
    self.schedulers[0].step()
"""
ROUNDS = """
round_steps = 3

def __init__(self, task):
    super().__init__(task)
    self.register_buffer("weight", torch.zeros(()))

def predict_pool(self, inputs):
    return self.network(inputs), inputs.mean((1, 2))

def before_round(self, pool, progress):
    self.weight.copy_(pool.outputs[0].softmax(1).amax(1).mean() + torch.rand(()))
    self.log("round_start", progress)

def loss(self, batch, progress):
    self.log("progress", progress)
    return {"supervised": self.weight * super().loss(batch, progress)["supervised"]}
"""


def write_method(body, name="mine"):
    """Write a subclass of `Supervised` whose `body` starts on line 4."""
    Path("methods").mkdir(exist_ok=True)
    header = "import os, numpy as np, torch, semibreve\nfrom .supervised import Supervised\nclass Mine(Supervised):\n"
    Path(f"methods/{name}.py").write_text(header + textwrap.indent(body.strip("\n"), "    ") + "\n")
    return name


def build_method_trainer(body, **settings):
    return build_trainer(prepare_run(method=write_method(body), **settings))[1]


def copy_weights(module):
    return copy.deepcopy(module.state_dict())


def test_the_default_optimizer_keeps_the_key_and_sgd_changes_the_weights(tones):
    default_run, adamw_run, sgd_run = prepare_run(), prepare_run(optimizer="adamw"), prepare_run(optimizer="sgd")
    assert default_run.key == adamw_run.key != sgd_run.key
    assert not are_weights_equal(train_and_load_weights(default_run), train_and_load_weights(sgd_run))


def test_module_scales_and_parameter_groups_set_the_update(tones):
    body = """
def __init__(self, task):
    super().__init__(task)
    self.outer = torch.nn.Sequential(torch.nn.Linear(1, 1))
    self.outer.learning_rate_scale = 0.5
    self.outer[0].learning_rate_scale = 0.2
    self.plain = torch.nn.Parameter(torch.ones(()))

def get_parameter_groups(self):
    return [{"params": self.outer[0].bias, "learning_rate_scale": 30, "weight_decay": 0}]

def loss(self, batch, progress):
    return {"sum": self.outer(torch.ones(1)).sum() + self.plain}
"""
    trainer = build_method_trainer(body, optimizer="sgd", learning_rate=0.1, warm_up=0, weight_decay=0.5)
    parameters = [trainer.method.plain, *trainer.method.outer.parameters()]
    plain, weight, bias = (parameter.item() for parameter in parameters)
    trainer.take_step()
    # Every gradient is 1, and the first Nesterov update is 1.9 times the gradient plus the L2 term.
    expected = [plain - 0.19 * (1 + 0.5 * plain), weight - 0.019 * (1 + 0.5 * weight), bias - 0.57]
    assert [parameter.item() for parameter in parameters] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("[{'params': self.parameters(), 'lr': 1}]", "Unknown parameter group option 'lr'"),
        ("[{'params': self.parameters(), 'weight_decay': -1}]", "weight_decay must be a number of at least 0"),
        ("[{'params': self.parameters()}, {'params': self.parameters()}]", "more than one parameter group"),
        ("[{'params': [torch.ones(1)]}]", "params must be parameters of the method"),
        ("None", "must return a list"),
    ],
)
def test_an_invalid_parameter_group_is_reported_at_its_line(tones, groups, message):
    with pytest.raises(SemibreveError, match=f"methods/mine.py:4: .*{message}"):
        build_method_trainer(f"def get_parameter_groups(self):\n    return {groups}")


def test_the_trainer_does_not_step_the_parameters_of_an_own_optimizer(tones):
    trainer = build_method_trainer(OWN_OPTIMIZER.replace("lr=0.05", "lr=0"))
    network = trainer.method.network
    classifier_weights, encoder_weight = copy_weights(network.classifier), next(network.parameters()).clone()
    trainer.train_until(lambda: False)
    assert are_weights_equal(classifier_weights, network.classifier.state_dict())
    assert not torch.equal(encoder_weight, next(network.parameters()))
    assert all(parameter.grad is None for parameter in network.parameters())


def test_a_method_can_own_every_parameter(tones):
    trainer = build_method_trainer(OWN_OPTIMIZER.replace("network.classifier.", ""), gradient_limit=1)
    initial_weights = copy_weights(trainer.method.network.classifier)
    trainer.train_until(lambda: False)
    assert not are_weights_equal(initial_weights, trainer.method.network.classifier.state_dict())


def test_a_method_with_its_own_optimizer_resumes_exactly_after_sigkill(tones):
    kill = """
    if self.schedulers[0].last_epoch == 5 and os.path.exists("kill"):
        os.remove("kill")
        os.kill(os.getpid(), 9)
"""
    settings = TINY | {"steps": 8, "checkpoint_seconds": 1e-9}
    run = prepare_run(method=write_method(OWN_OPTIMIZER + kill), **settings)
    expected_weights = train_and_load_weights(run)
    shutil.rmtree(run.directory)
    Path("kill").touch()
    arguments = [f"--set={name}={value}" for name, value in settings.items()]
    run_semibreve("train", "--dataset=tones", "--method=mine", "--labels=50%", *arguments, status=-signal.SIGKILL)
    assert are_weights_equal(expected_weights, train_and_load_weights(run))
    assert "Resuming from step 4 of 8" in (run.directory / "log.txt").read_text()


def test_a_tensor_learning_rate_stays_shared_with_the_method_after_resuming(tones):
    body = """
def __init__(self, task):
    super().__init__(task)
    self.register_buffer("rate", torch.tensor(0.1))
    self.optimizer = torch.optim.SGD(self.parameters(), lr=self.rate)
"""
    trainer = build_method_trainer(body)
    trainer.load_state_dict(copy.deepcopy(trainer.state_dict()))
    assert trainer.method.optimizer.param_groups[0]["lr"] is trainer.method.rate


def test_a_frozen_module_stays_in_evaluation_mode_and_an_ema_teacher_does_not(tones):
    body = """
def __init__(self, task):
    super().__init__(task)
    self.ema = torch.nn.Sequential(task.network().requires_grad_(False))
    self.network.encoder.requires_grad_(False).eval()

def loss(self, batch, progress):
    self.train()
    self.ema(batch.labelled[0])
    return super().loss(batch, progress)
"""
    trainer = build_method_trainer(body, best_epoch=True)
    method = trainer.method
    frozen_weights, ema_weights = copy_weights(method.network.encoder), copy_weights(method.ema)
    trainer.train_until(lambda: False)
    assert are_weights_equal(frozen_weights, method.network.encoder.state_dict())
    assert not are_weights_equal(ema_weights, method.ema.state_dict())


def test_logged_values_reach_the_record_as_means_of_their_finite_values(tones, monkeypatch):
    monkeypatch.setattr("semibreve.training.trainer.CURVE_POINT_COUNT", 2)
    body = """
title = "My method"

def loss(self, batch, progress):
    self.log("progress", progress)
    self.log("reciprocal", 1 / progress)
    self.log("late", (progress - 0.5).sqrt())
    self.log("constant", -12345)
    return super().loss(batch, progress)

def forward(self, inputs):
    self.log("test data", inputs.mean())
    return self.network(inputs)
"""
    record = pipeline.train_run(prepare_run(method=write_method(body), best_epoch=True))
    assert [point["logged"] for point in record["curve"]] == [
        {"progress": 0.125, "reciprocal": 4, "constant": -12345},
        {"progress": 0.625, "reciprocal": 1.6667, "late": 0.25, "constant": -12345},
    ]
    assert record["method_title"] == "My method"


def test_logging_reads_no_value_from_the_device(tones):
    """Reading a tensor on the meta device raises."""
    trainer = build_method_trainer("pass")
    trainer.method.log("value", torch.ones((), device="meta", requires_grad=True))
    assert trainer.scalar_logger.totals["value"].is_meta


def test_logging_a_vector_is_reported_at_its_line(tones):
    run = prepare_run(method=write_method("def after_step(self):\n    self.log('mask', torch.ones(3))"))
    with pytest.raises(SemibreveError, match=r"methods/mine.py:5: .*requires a scalar, not shape \(3,\)"):
        pipeline.train_run(run)


def test_a_title_is_not_inherited_and_is_not_in_the_key(tones):
    key = prepare_run(method=write_method("title = 'One'\nlabelled_batches = 1")).key
    assert prepare_run(method=write_method("title = 'Two'\nlabelled_batches = 1")).key == key
    Path("methods/variant.py").write_text("from .mine import Mine\nclass Variant(Mine): pass\n")
    assert (read_method("mine").title, read_method("variant").title) == ("Two", "")
    assert "method_title" not in json.loads(Record.from_run(prepare_run(method="variant")).to_json())


@pytest.mark.parametrize("pause_step", [2, 3, 4])
def test_rounds_and_logging_resume_exactly(tones, monkeypatch, pause_step):
    monkeypatch.setattr("semibreve.training.trainer.CURVE_POINT_COUNT", 2)
    uninterrupted = build_method_trainer(ROUNDS, steps=8)
    uninterrupted.train_until(lambda: False)
    interrupted = build_method_trainer(ROUNDS, steps=8)
    interrupted.train_until(lambda: interrupted.step == pause_step)
    torch.save(interrupted.state_dict(), buffer := io.BytesIO())
    resumed = build_method_trainer(ROUNDS, steps=8)
    resumed.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    resumed.train_until(lambda: False)
    assert are_weights_equal(uninterrupted.method.state_dict(), resumed.method.state_dict())
    assert resumed.curve == uninterrupted.curve
    # Rounds start before steps 0, 3 and 6.
    assert [point["logged"]["round_start"] for point in resumed.curve] == [(0 + 3 / 8) / 2, 6 / 8]


@pytest.mark.parametrize(("unlabelled_ratio", "pool_size"), [(2, 24), (None, 12)])
def test_a_pass_covers_the_pool_in_order_and_changes_no_statistics(tones, monkeypatch, unlabelled_ratio, pool_size):
    monkeypatch.setattr("semibreve.tracks.tagging.windows.CHUNK_VALUES", 2000)
    body = ROUNDS + "views = {'labelled': ['strong'], 'unlabelled': ['plain']}"
    trainer = build_method_trainer(body, unlabelled_ratio=unlabelled_ratio)
    method = trainer.method
    initial_weights = copy_weights(method)
    calls = []
    monkeypatch.setattr(
        method, "before_round", lambda pool, _: calls.append((pool, copy_weights(method), method.network.training))
    )
    trainer.take_step()
    ((pool, weights, is_training),) = calls
    assert is_training
    assert are_weights_equal(initial_weights, weights)
    assert (method.task.pool_size, len(pool.labels), int((pool.labels >= 0).sum())) == (pool_size, 24, 12)
    assert torch.equal(pool.labels[:pool_size], method.task.pool_labels)
    batch = trainer.batch_source.get_batch(0)
    torch.testing.assert_close(pool.outputs[1][batch.pool_index], batch.unlabelled[0].mean((1, 2)))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("round_steps = 3", "round_steps = 0.5", "round_steps must be an integer"),
        ("inputs.mean((1, 2))", "inputs.mean()", "one row for each of its 24 inputs"),
    ],
)
def test_an_invalid_round_is_reported_at_its_line(tones, old, new, message):
    with pytest.raises(SemibreveError, match=rf"methods/mine.py:\d+: .*{message}"):
        build_method_trainer(ROUNDS.replace(old, new)).take_step()


@pytest.mark.parametrize(
    ("statement", "is_stale"),
    [("self.weight.fill_(2)", False), ("self.weight = torch.ones(())", True), ("self.scale = 2", True)],
)
def test_a_captured_graph_is_discarded_if_a_round_changes_host_state(tones, monkeypatch, statement, is_stale):
    trainer = build_method_trainer(f"{ROUNDS}\ndef before_round(self, pool, progress):\n    {statement}")
    trainer.graph_runner = SimpleNamespace(graph="captured")
    trainer._start_round()
    assert (trainer.graph_runner.graph is None) == is_stale


def test_rounds_count_in_the_training_time_and_in_its_estimate(tones, monkeypatch):
    """The clock advances by 100 s in each of 10 rounds, and at no other time."""
    clock = torch.zeros(())
    monkeypatch.setattr(time, "perf_counter", clock.item)
    monkeypatch.setattr(semibreve, "clock", clock, raising=False)
    body = "round_steps = 5\ndef before_round(self, pool, progress):\n    semibreve.clock.add_(100)"
    run = prepare_run(method=write_method(body), steps=50)
    assert estimate_time([run]).seconds == 1000
    assert pipeline.train_run(run)["train_seconds"] == 1000


def test_a_student_gets_its_teachers_final_network_frozen_or_trainable(tones):
    Path("networks").mkdir()
    Path("networks/narrow.py").write_text(
        "import torch\n"
        "class Encoder(torch.nn.Linear):\n"
        "    width = 5\n"
        "    def __init__(self, bands): super().__init__(bands, 5)\n"
        "    def forward(self, inputs): return super().forward(inputs.mean(1))\n"
    )
    body = """
teachers = {"same": {"method": "supervised"}, "other": {"method": "supervised", "network": "narrow", "steps": 2}}

def __init__(self, task):
    super().__init__(task)
    self.same, self.other = task.teacher("same"), task.teacher("other")
    self.network = task.teacher("same", frozen=False)

def loss(self, batch, progress):
    (inputs,) = batch.labelled
    return {"distillation": (self.network(inputs) - self.same(inputs) - self.other(inputs)).square().mean()}
"""
    run = prepare_run(method=write_method(body))
    assert estimate_time([run]).seconds > 0
    assert not Path("runs").exists()
    record = pipeline.prepare_and_train(run)
    weights = train_and_load_weights(run)
    for name, teacher in run.teachers.items():
        for key, value in train_and_load_weights(teacher).items():
            assert torch.equal(weights[key.replace("network", name, 1)], value)
    initial_weights = build_trainer(run)[1].method.state_dict()
    assert torch.equal(initial_weights["network.classifier.weight"], weights["same.classifier.weight"])
    assert not torch.equal(weights["network.classifier.weight"], weights["same.classifier.weight"])
    assert len(record["teachers"]) == 2
    assert semibreve.load(record).predict("tones/low/0.wav") is not None


def test_an_unusable_teacher_is_a_clear_error(tones):
    run = prepare_run(method="noisy_student")
    teacher = run.teachers["teacher"]
    pipeline.train_run(teacher)
    with pytest.raises(SemibreveError, match=r"Unknown teacher 'taecher'\. Did you mean 'teacher'"):
        build_trainer(run)[0].task.teacher("taecher")
    with pytest.raises(SemibreveError, match="not trained on its student's features and split"):
        build_trainer(replace_teacher_seed(run))
    weights_path = teacher.directory / "weights.pt"
    weights_path.write_bytes(weights_path.read_bytes()[:-100])
    with pytest.raises(SemibreveError, match=r"weights\.pt is missing or damaged\. Delete its directory"):
        build_trainer(run)


def replace_teacher_seed(run):
    teachers = {name: replace(teacher, seed=1) for name, teacher in run.config.teachers.items()}
    return replace(run, config=replace(run.config, teachers=teachers))


@pytest.mark.parametrize(
    ("body", "expected_hook"),
    [
        ("def afterstep(self): pass", "after_step"),
        ("def on_train_epoch_end(self): pass", "before_round"),
        ("def losses(self, batch, progress): pass", "loss"),
        ("labeled_batches = 2", "labelled_batches"),
        ("teacher_s = {}", "teachers"),
        ("def __init__(self, task): self.round_step = 3", "round_steps"),
        ("def after_steps(self): pass\ndef after_step(self): self.after_steps()", None),
        ("def describe(self): pass", None),
    ],
)
def test_a_misspelt_hook_is_named_with_its_line(body, expected_hook):
    messages = find_misspelt_hooks(read_method(write_method(body)))
    assert [(message.split()[0], message.split()[-1]) for message in messages] == (
        [("methods/mine.py:4:", f"{expected_hook}?")] if expected_hook else []
    )


def test_check_fails_a_misspelt_hook_of_a_parent_plugin_and_no_bundled_method():
    assert [
        message for name in list_plugin_names("methods") for message in find_misspelt_hooks(read_method(name))
    ] == []
    Path("methods").mkdir()
    Path("methods/mine.py").write_text("from .fixmatch import FixMatch\nclass Mine(FixMatch):\n def gues(self): pass")
    (result,) = MethodChecker(read_method("mine"), {}, pipeline.prepare_fixture_run).run_checks()
    assert (result.verdict, result.detail) == ("FAIL", "methods/mine.py:3: gues is never used. Did you mean guess?")


@pytest.mark.parametrize(("statement", "verdict"), [("self.optimizer.step()", "ok"), ("pass", "FAIL")])
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_check_fails_an_own_optimizer_that_is_never_stepped(statement, verdict):
    name = write_method(OWN_OPTIMIZER.replace("self.optimizer.step()", statement))
    checker = MethodChecker(read_method(name), {"steps": 26}, pipeline.prepare_fixture_run)
    assert checker.check_optimizers().verdict == verdict
    assert {checker.check_gradients().verdict, checker.check_resuming().verdict} == {"ok"}
