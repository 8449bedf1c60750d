"""Plugins that exit, crash or hang, and run outputs that are corrupt."""

import errno
import json
import shutil
import signal
import subprocess
import sys
import time
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest

from helpers import TINY, prepare_run, run_semibreve, write_suite
from semibreve import SemibreveError, pipeline
from semibreve.cli import check
from semibreve.cli.estimate import estimate_runs
from semibreve.core import watchdog
from semibreve.core.errors import StoppedError
from semibreve.core.fs import hash_json
from semibreve.execution import runner
from semibreve.execution.runner import build_trainer
from semibreve.pipeline import prepare_fixture_run
from semibreve.planning.method_spec import read_method
from semibreve.planning.run_config import get_runs_to_train
from semibreve.tracks.speech.fixture import SpeechFixture
from semibreve.training.checkpoint import defer_stop_signals, save_tensors

METHOD_TEMPLATE = """from .supervised import Supervised
class Mine(Supervised):
    def after_step(self):
        {}
"""
NETWORK_TEMPLATE = """from torch import nn
class Encoder(nn.Module):
    def __init__(self, bands):
        {}
        super().__init__()
        self.width, self.linear = 4, nn.Linear(bands, 4)
    def forward(self, inputs):
        return self.linear(inputs.mean(-2).flatten(1))
"""
AUGMENTATION_TEMPLATE = """import torch
def augment(clips, *, strong):
    torch.manual_seed(0)
    {}
    return clips
"""
EXIT_STATEMENT = "__import__('sys').exit()"


def write_plugin(kind, text, name="mine"):
    Path(kind).mkdir(exist_ok=True)
    Path(kind, f"{name}.py").write_text(text)


def read_failure(run):
    return json.loads((run.directory / "failure.json").read_bytes())


@pytest.mark.parametrize(
    ("kind", "text", "line"),
    [
        ("methods", METHOD_TEMPLATE.format(EXIT_STATEMENT), 4),
        ("methods", METHOD_TEMPLATE.format("pass") + EXIT_STATEMENT, 5),
        ("networks", NETWORK_TEMPLATE.format(EXIT_STATEMENT), 4),
        ("augmentations", AUGMENTATION_TEMPLATE.format(EXIT_STATEMENT), 4),
        ("augmentations", f"{EXIT_STATEMENT}\n{AUGMENTATION_TEMPLATE}", 1),
    ],
    ids=["method", "method import", "network", "augmentation", "augmentation import"],
)
def test_sys_exit_in_a_plugin_is_a_failure_at_its_line(tones, kind, text, line):
    write_plugin(kind, text)
    setting = kind.removesuffix("s")
    run = prepare_run(**{setting: "mine"})
    arguments = Namespace(name=run.config.method.name, set=[] if kind == "methods" else [f"{setting}=mine"])
    for command in (lambda: pipeline.train_run(run), lambda: estimate_runs([run]), lambda: check.main(arguments)):
        with pytest.raises(SemibreveError, match=rf"{kind}/mine\.py:{line}: SystemExit: sys\.exit\(\)"):
            command()
    assert read_failure(run)["status"] == "failed"


def test_a_segmentation_fault_is_a_failure_at_the_plugins_line(tones):
    write_plugin("methods", METHOD_TEMPLATE.format("__import__('ctypes').string_at(0)"))
    run = prepare_run(method="mine")
    settings = [f"--set={name}={value}" for name, value in TINY.items()]
    result = run_semibreve(
        "train", "--dataset=tones", "--method=mine", "--labels=50%", *settings, status=-signal.SIGSEGV
    )
    expected = "methods/mine.py:4: The process crashed in native code: Segmentation fault."
    assert (read_failure(run)["status"], read_failure(run)["error"]) == ("failed", expected)
    assert f"Error: {expected}" in result.stderr
    for text in (result.stderr, (run.directory / "log.txt").read_text()):
        assert 'File "methods/mine.py", line 4 in after_step' in text
    with watchdog.monitor_process(run.directory / "log.txt"):
        assert watchdog.describe_crash(run.directory / "log.txt") is None


def test_the_workflow_rebuilds_a_truncated_result_and_fails_a_job_that_wrote_none(tones):
    write_plugin("methods", METHOD_TEMPLATE.format("__import__('os')._exit(0)"))
    control = prepare_run(labels="100%")
    expected = pipeline.train_run(control)["curve"]
    (control.directory / "result.json").write_text('{"schema": 1')
    result = run_semibreve("run", write_suite(methods=["mine"], labels=["100%"]), status=1)
    assert f"{control.directory}/result.json is truncated" in result.stderr
    assert json.loads((control.directory / "result.json").read_bytes())["curve"] == expected
    assert "mine on tones, 100%, fold 1, seed 0: The process exited with status 0" in result.stderr


def test_a_second_signal_interrupts_a_step_but_a_forwarded_duplicate_does_not(monkeypatch):
    monkeypatch.setattr(time, "monotonic", iter([0, 0.01, 1]).__next__)
    with defer_stop_signals() as received_signals:
        signal.raise_signal(signal.SIGTERM)
        signal.raise_signal(signal.SIGTERM)
        assert received_signals == [signal.SIGTERM]
        with pytest.raises(StoppedError, match="last checkpoint"):
            signal.raise_signal(signal.SIGINT)
    monkeypatch.undo()


def test_a_second_signal_kills_a_process_that_is_blocked_in_c_code():
    script = """
import itertools, pathlib, signal
from semibreve.core.watchdog import monitor_process
signal.signal(signal.SIGTERM, lambda *_: None)
with monitor_process(pathlib.Path("log.txt")):
    print(flush=True)
    any(itertools.repeat(False))
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        try:
            process.stdout.readline()
            process.terminate()
            assert "Received SIGTERM" in process.stderr.readline()
            time.sleep(2 * watchdog.DUPLICATE_SIGNAL_SECONDS)
            process.terminate()
            assert process.wait(timeout=60) == -signal.SIGKILL
        finally:
            process.kill()


def test_a_failed_export_fails_a_run_without_a_test_fold(tones):
    write_plugin(
        "methods",
        METHOD_TEMPLATE.format("pass") + "    def forward(s, x):\n        return s.network(x) * x.std().item()",
    )
    run = prepare_run(method="mine", fold="none")
    with pytest.raises(SemibreveError, match=r"only a model, but its forward.. cannot be exported"):
        pipeline.train_run(run)
    assert not run.is_finished


def test_export_rejects_logits_that_do_not_match_the_classes(tones):
    forward = "    def forward(self, inputs):\n        return self.network(inputs)[:, :2]"
    write_plugin("methods", METHOD_TEMPLATE.format("pass") + forward)
    with pytest.raises(SemibreveError, match="cannot be exported: its logits have shape"):
        pipeline.train_run(prepare_run(method="mine", fold="none", labels="100%"))


def write_checkpoint(run):
    trainer = build_trainer(run)[1]
    trainer.train_until(lambda: trainer.step == 2)
    save_tensors(trainer.state_dict(), run.directory / "checkpoint.pt")
    return run.directory / "checkpoint.pt", trainer


def test_a_checkpoint_read_error_fails_the_run_and_keeps_the_checkpoint(tones, monkeypatch):
    run = prepare_run()
    path, _ = write_checkpoint(run)
    read_bytes = Path.read_bytes

    def fail_on_checkpoint(self):
        if self == path:
            raise OSError(errno.EIO, "Input/output error")
        return read_bytes(self)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail_on_checkpoint)
        with pytest.raises(SemibreveError, match=r"checkpoint\.pt: Input/output error"):
            pipeline.train_run(run)
    pipeline.train_run(run)
    assert "Resuming from step 2" in (run.directory / "log.txt").read_text()


def test_a_checkpoint_with_zeroed_weights_is_logged_and_discarded(tones):
    run = prepare_run()
    expected = pipeline.train_run(run)["curve"]
    (run.directory / "result.json").unlink()
    path, trainer = write_checkpoint(run)
    weight_bytes = trainer.method.network.classifier.weight.detach().numpy().tobytes()
    assert weight_bytes in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(weight_bytes, bytes(len(weight_bytes))))
    assert pipeline.train_run(run)["curve"] == expected
    assert f"{path} is corrupt" in (run.directory / "log.txt").read_text()


def test_a_corrupt_result_is_logged_and_rebuilt(tones, monkeypatch):
    warnings = []
    monkeypatch.setattr(runner.log, "warning", lambda text, *values: warnings.append(text % values))
    run = prepare_run()
    expected = pipeline.train_run(run)["curve"]
    path = run.directory / "result.json"
    content = path.read_bytes()
    for corrupt_content in (b"", b"{}", content[:-20], content[:50] + bytes(9) + content[59:]):
        path.write_bytes(corrupt_content)
        assert get_runs_to_train([run]) == [run]
        assert pipeline.prepare_and_train(run)["curve"] == expected
        assert warnings.pop().startswith(f"{path} is truncated or damaged")


def test_a_corrupt_or_missing_teacher_model_is_rebuilt():
    run = prepare_fixture_run(
        read_method("teacher_student"), {"steps": 1, "batch_size": 2}, SpeechFixture(clip_count=8)
    )
    teacher = run.get_dependencies()[0]
    path = teacher.directory / "model.npz"
    content = path.read_bytes()
    assert get_runs_to_train([run]) == [run]
    path.unlink()
    assert get_runs_to_train([teacher]) == []
    assert get_runs_to_train([run]) == [teacher, run]
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes(64) + content[middle + 64 :])
    assert get_runs_to_train([run]) == [teacher, run]
    pipeline.prepare_and_train(run)
    assert path.read_bytes() == content


def test_check_and_estimate_read_the_working_directorys_files(tones, capsys):
    Path("weights.txt").touch()
    write_plugin("networks", NETWORK_TEMPLATE.format("open('weights.txt').close()") + 'INPUT_FILES = ["weights.txt"]')
    (estimate,) = estimate_runs([prepare_run(network="mine")])
    assert estimate.seconds > 0
    shutil.rmtree("cache")
    with pytest.raises(SystemExit, match="0"):
        check.main(Namespace(name="supervised", set=["network=mine"]))
    assert "ok    resuming" in capsys.readouterr().out
    # The cache holds the declared file's digest, and none of the trial's features.
    assert {path.name for path in Path().iterdir()} == {"cache", "networks", "tones", "weights.txt"}
    assert not Path("cache/features").exists()


def test_only_user_datasets_have_a_versioned_feature_cache(tones):
    config = prepare_run(peak_normalise=False).config
    names = ("sample_rate", "clip_seconds", "bands", "fft", "hop", "pooling", "floor_db", "encoder")
    released_key = hash_json(
        config.dataset.key, config.recipe.protocol, {name: config.settings[name] for name in names}
    )
    assert config.features_directory.name != released_key
    assert replace(config, dataset=replace(config.dataset, source="corpus")).features_directory.name == released_key
