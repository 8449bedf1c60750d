"""Shards, and the worker process that trains them."""

import io
import json
import multiprocessing
import os
import re
import shutil
import signal
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import are_weights_equal, prepare_run, train_and_load_weights, write_suite
from semibreve import SemibreveError, pipeline
from semibreve.core.fs import lock_directory
from semibreve.execution.events import Event, EventReader, append_event
from semibreve.execution.options import WorkerOptions
from semibreve.execution.progress import ProgressDisplay
from semibreve.execution.runner import build_trainer
from semibreve.execution.supervisor import Supervisor
from semibreve.planning.method_spec import read_method
from semibreve.planning.shards import count_local_slots, estimate_cost, make_shards
from semibreve.planning.suites import plan_suite
from semibreve.tracks.speech.fixture import SpeechFixture
from semibreve.training import interleaving
from semibreve.training.compilation import compile_encoders

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")

EVENTS_PATH = Path("events/1")
METHOD_TEMPLATE = """import ctypes, os, sys, time, torch
from .{base} import {class_name}
class Mine({class_name}):
    def after_step(self):
        {statement}
"""


def prepare_method_run(name, statement, base="supervised", class_name="Supervised", **settings):
    Path("methods").mkdir(exist_ok=True)
    source = METHOD_TEMPLATE.format(base=base, class_name=class_name, statement=statement)
    Path(f"methods/{name}.py").write_text(source)
    return prepare_run(method=name, **settings)


def train_shard(runs, **options):
    """Return each run's last event."""
    Supervisor(EVENTS_PATH, WorkerOptions(**options).for_runs(runs)).train_shard(runs)
    last_events = {event.key: event for event in EventReader(EVENTS_PATH).read_events()}
    return [last_events[run.key] for run in runs]


def read_weights(run):
    return torch.load(run.directory / "weights.pt", weights_only=True)


def read_log(run):
    return (run.directory / "log.txt").read_text()


@pytest.fixture
def switch_every_step(monkeypatch):
    monkeypatch.setattr(interleaving, "TIME_SLICE_SECONDS", 0)


@pytest.mark.parametrize("streams", [1, 3])
def test_a_run_has_the_same_weights_alone_and_in_any_shard(tones, switch_every_step, streams):
    """`vat` and `mixmatch` draw from torch's global generator, and `changer` modifies a process-wide setting."""
    runs = [prepare_run(method=method, seed=seed) for method, seed in [("vat", 0), ("mixmatch", 0), ("vat", 1)]]
    expected = list(map(train_and_load_weights, runs))
    changer = prepare_method_run("changer", "torch.backends.mkldnn.enabled = False")
    for shard in (runs, [runs[2], changer, runs[1], runs[0]]):
        shutil.rmtree("runs")
        assert {event.kind for event in train_shard(shard, streams=streams)} == {"finish"}
        assert all(map(are_weights_equal, map(read_weights, runs), expected, strict=True))


@pytest.mark.parametrize(("streams", "expected_order"), [(1, "aaaabbbbcccc"), (2, "ababababcccc")])
def test_one_process_trains_the_runs_and_each_log_holds_its_own_output(
    tones, switch_every_step, streams, expected_order
):
    statement = "print('from {0}', os.getpid()); os.write(2, b'native {0}\\n'); open('order', 'a').write('{0}')"
    runs = [prepare_method_run(name, statement.format(name)) for name in "abc"]
    train_shard(runs, streams=streams)
    assert Path("order").read_text() == expected_order
    assert len({pid for run in runs for pid in re.findall(r"from . (\d+)", read_log(run))}) == 1
    for name, run in zip("abc", runs, strict=True):
        assert re.findall(r"(?m)^(?:from|native) (.)", read_log(run)) == [name] * 8
        curve = json.loads((run.directory / "result.json").read_bytes())["curve"]
        logged_losses = re.findall(r"Step \d: supervised ([\d.]+)", read_log(run))
        assert list(map(float, logged_losses)) == [point["losses"]["supervised"] for point in curve]


def test_a_run_outside_a_shard_prints_to_the_terminal_and_its_log(tones, capsys):
    run = prepare_method_run("mine", "print('hello')")
    pipeline.train_run(run)
    assert capsys.readouterr().out.count("hello\n") == read_log(run).count("hello\n") == 4


@pytest.mark.parametrize("streams", [1, 2])
def test_a_run_that_fails_crashes_or_hangs_costs_only_itself(tones, switch_every_step, streams):
    cases = {
        "raises": ("1 / 0", "failed", "methods/raises.py:5: ZeroDivisionError"),
        "exits": ("os._exit(0)", "failed", "The process exited with status 0"),
        "crashes": ("ctypes.string_at(0)", "failed", "methods/crashes.py:5: The process crashed in native code"),
        "killed": ("os.kill(os.getpid(), 9)", "unfinished", "The process was killed by SIGKILL"),
        "hangs": ("time.sleep(600)", "failed", "methods/hangs.py:5: The run made no progress for 3.0 s"),
    }
    failing_runs = [prepare_method_run(name, statement) for name, (statement, _, _) in cases.items()]
    healthy_runs = [prepare_run(seed=seed) for seed in range(len(cases))]
    expected = list(map(train_and_load_weights, healthy_runs))
    shutil.rmtree("runs")
    shard = [run for pair in zip(failing_runs, healthy_runs, strict=True) for run in pair]
    events = train_shard(shard, timeout=3, streams=streams)
    assert all(map(are_weights_equal, map(read_weights, healthy_runs), expected, strict=True))
    for run, event, (_, status, message) in zip(failing_runs, events[::2], cases.values(), strict=True):
        failure = json.loads((run.directory / "failure.json").read_bytes())
        assert (event.kind, failure["status"], failure["error"]) == ("fail", status, event.text)
        assert event.text.startswith(message)


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signalled_supervisor_leaves_checkpoints_that_resume_exactly(tones, streams, signal_number):
    """After SIGKILL, the orphaned worker stops by itself."""
    statement = "time.sleep(0.02 * os.path.exists('slow')); open('steps', 'a').write('.')"
    runs = [prepare_method_run("mine", statement, "mixmatch", "MixMatch", steps=30, seed=seed) for seed in (0, 1)]
    expected = list(map(train_and_load_weights, runs))
    shutil.rmtree("runs")
    Path("steps").write_text("")
    Path("slow").touch()
    process = multiprocessing.get_context("fork").Process(target=train_shard, args=(runs,), kwargs={"streams": streams})
    process.start()
    while len(Path("steps").read_text()) < 4:
        assert process.is_alive()
        time.sleep(0.01)
    os.kill(process.pid, signal_number)
    process.join()
    for run in runs:
        with lock_directory(run.directory):
            assert not run.is_finished
    assert len(list(Path("runs").rglob("checkpoint.pt"))) == streams
    Path("slow").unlink()
    train_shard(runs[::-1])
    assert len(Path("steps").read_text()) == 60
    assert all(map(are_weights_equal, map(read_weights, runs), expected, strict=True))


def test_a_student_fails_alone_if_its_teacher_did_not_finish(tones):
    student = pipeline.prepare_fixture_run(
        read_method("teacher_student"), {"steps": 1, "batch_size": 2}, SpeechFixture(clip_count=8)
    )
    shutil.rmtree("runs")
    student_event, other_event = train_shard([student, prepare_run()])
    assert (student_event.kind, other_event.kind) == ("fail", "finish")
    assert student_event.text == f"It needs {student.get_dependencies()[0]}, which did not finish."


def test_shards_are_balanced_ordered_by_seed_and_after_their_teachers(tones):
    methods = ["mean_teacher", "fixmatch", "mixmatch", "pseudo_label"]
    tagging_runs = plan_suite(write_suite(methods=methods, folds=[1, 2, 3], seeds=[0, 1, 2]))
    student = pipeline.prepare_fixture_run(
        read_method("teacher_student"), {"steps": 1, "batch_size": 2}, SpeechFixture(clip_count=8)
    )
    speech_runs = [*student.get_dependencies(), student]

    @given(st.lists(st.sampled_from(range(len(tagging_runs))), unique=True), st.integers(1, 8), st.integers(1, 64))
    def check_shards(indices, slot_count, shard_size):
        runs = [*(tagging_runs[index] for index in indices), *speech_runs]
        shards = make_shards(runs, lambda _: slot_count, shard_size=shard_size)
        assert sorted(run.key for shard in shards for run in shard.runs) == sorted(run.key for run in runs)
        names = {run.key: shard.name for shard in shards for run in shard.runs}
        for shard in shards:
            assert len(shard.runs) <= shard_size
            assert [run.seed for run in shard.runs] == sorted(run.seed for run in shard.runs)
            assert set(shard.dependencies) == {
                names[other.key] for run in shard.runs for other in run.get_dependencies()
            }
            assert shard.name not in shard.dependencies

    check_shards()
    for slot_count in (2, 3, 5):
        loads = [sum(map(estimate_cost, shard.runs)) for shard in make_shards(tagging_runs, lambda _, n=slot_count: n)]
        assert len(loads) == slot_count
        assert max(loads) - min(loads) <= min(map(estimate_cost, tagging_runs))
    assert [count_local_slots(tagging_runs[0], *machine) for machine in [(6, 0), (16, 2), (2, 1)]] == [6, 8, 2]


def test_progress_has_a_line_for_each_run_and_a_bar_with_the_loss_on_a_terminal(tones, monkeypatch):
    runs = [prepare_run(seed=seed) for seed in range(4)]
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr("sys.stderr", terminal)
    EVENTS_PATH.parent.mkdir()
    append_event(EVENTS_PATH, Event("start", runs[0].key))
    append_event(EVENTS_PATH, Event("step", runs[0].key, step=1, step_count=4, loss=1.25))
    with EVENTS_PATH.open("a") as file:
        file.write('{"kind": "step", "ke')
    display = ProgressDisplay(runs, EVENTS_PATH.parent)
    display.poll()
    assert re.search(r" 25% .*supervised, tones, 50%, fold 1, seed 0, loss 1.250", terminal.getvalue())
    for _ in range(2):
        append_event(EVENTS_PATH, Event("finish", runs[0].key, "83.8%", seconds=80))
    append_event(EVENTS_PATH, Event("fail", runs[1].key, "\x1b[2JError\nDetail"))
    display.close()
    assert re.findall(r"\[\d/4\].*", terminal.getvalue()) == [
        "[1/4] supervised, tones, 50%, fold 1, seed 0: 83.8% in 80 s, about 4.0 min left",
        r"[2/4] supervised, tones, 50%, fold 1, seed 1: failed: \x1b[2JError",
    ]


def test_a_later_run_reuses_the_compiled_graph(tones, monkeypatch):
    """Dynamo traces the real encoder. The backend counts its graphs instead of generating GPU kernels."""
    graphs = []

    def count_graph(graph, _):
        graphs.append(graph)
        return graph

    compile_function = torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda model, dynamic, **_: compile_function(model, dynamic=dynamic, backend=count_graph)
    )
    run = prepare_run()
    for seed in (0, 1):
        pipeline.prepare_splits([replace(run, seed=seed)])
        trainer = build_trainer(replace(run, seed=seed))[1]
        expected_names = trainer.method.state_dict().keys()
        compile_encoders(trainer.method)
        trainer.train_until(lambda: False)
        assert (len(graphs), trainer.method.state_dict().keys()) == (1, expected_names)


@pytest.mark.parametrize("raw_values", [{"streams": "0"}, {"streams": "99"}, {"timeout": "soon"}, {"compile": "maybe"}])
def test_an_invalid_worker_option_is_named(raw_values):
    with pytest.raises(SemibreveError, match=f"^{next(iter(raw_values))} must be"):
        WorkerOptions.parse(raw_values)
