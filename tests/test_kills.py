"""Crash recovery after signals at seeded random times. KILLS sets the count; `make test-kills` uses 35."""

import os
import random
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from server import make_zip_archive, serve_corpus

from helpers import BIN, TINY, make_tones, read_records, run_semibreve, write_suite

KILL_COUNT = int(os.environ.get("KILLS", "5"))
STEP_COUNT = 60
# Each step sleeps, so that a signal arrives during training, and appends one character to the file `steps`.
SLOW_METHOD_SOURCE = """
import time
from .fixmatch import FixMatch

class Slow(FixMatch):
    def after_step(self):
        time.sleep(0.01)
        with open("steps", "a") as file:
            file.write(".")
"""
CHECKPOINT_SECONDS = 0.1
MAX_STEPS_IN_INTERVAL = 11
# For each phase: a glob pattern that matches once it has started, and the maximum delay in seconds before the signal.
PHASES = {
    "download": ("data/.fetching/*/archive*.download", 0.5),
    "features": ("cache/features/*/parts", 0.02),
    "training": ("runs/*/*/slow/*/checkpoint.pt", 0.3),
    "checkpoint": ("runs/*/*/slow/*/.checkpoint.pt.*.partial", 0),
    "rendering": (".public.build/new/plots", 0.02),
}


def kill_when_file_exists(command, pattern, delay, signal_number):
    with subprocess.Popen(
        command, start_new_session=True, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    ) as process:
        while not any(Path().glob(pattern)):
            assert process.poll() is None, f"{pattern} never appeared"
            time.sleep(0.0005)
        time.sleep(delay)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal_number)
    return process.returncode


def read_metrics_and_curves():
    return {name: (record["metrics"], record["curve"]) for name, record in read_records().items()}


def remove_outputs():
    for directory in ("cache", "data", "public", "runs"):
        shutil.rmtree(directory, ignore_errors=True)
    Path("steps").write_text("")


@pytest.fixture
def suite(tmp_path):
    Path("methods").mkdir()
    Path("methods/slow.py").write_text(SLOW_METHOD_SOURCE)
    with serve_corpus(make_zip_archive(make_tones(tmp_path / "tones")), ["slow"] * 1000):
        settings = TINY | {"steps": STEP_COUNT, "checkpoint_seconds": CHECKPOINT_SECONDS}
        yield write_suite(datasets=["served"], methods=["slow"], labels=["100%"], set=settings)


def test_killed_workflow_resumes_to_the_uninterrupted_results(suite):
    run_semibreve("run", suite)
    expected_results = read_metrics_and_curves()
    expected_site_paths = sorted(Path("public").rglob("[!.]*"))
    rng = random.Random(0)
    # Each round is killed once in every phase, and resumes after each kill.
    for _ in range(KILL_COUNT // len(PHASES)):
        remove_outputs()
        for pattern, max_delay in PHASES.values():
            delay = rng.uniform(0, max_delay)
            assert kill_when_file_exists([BIN / "semibreve", "run", suite], pattern, delay, signal.SIGKILL)
        run_semibreve("run", suite)
        assert read_metrics_and_curves() == expected_results
        assert sorted(Path("public").rglob("[!.]*")) == expected_site_paths
        assert STEP_COUNT <= len(Path("steps").read_text()) <= STEP_COUNT + 2 * MAX_STEPS_IN_INTERVAL
        assert not [path for path in Path().rglob("*.partial") if ".snakemake" not in path.parts]


def test_sigterm_saves_a_checkpoint_and_no_step_is_repeated(suite):
    settings = [f"--set={name}={value}" for name, value in (TINY | {"steps": STEP_COUNT}).items()]
    command = [BIN / "semibreve", "train", "--dataset=served", "--method=slow", *settings]
    assert kill_when_file_exists(command, "steps", 0.1, signal.SIGTERM) == 128 + signal.SIGTERM
    assert re.search(r"Resuming from step [1-9]", run_semibreve(*command[1:]).stderr)
    assert len(Path("steps").read_text()) == STEP_COUNT
    resumed_results = read_metrics_and_curves()
    shutil.rmtree("runs")
    run_semibreve(*command[1:])
    assert read_metrics_and_curves() == resumed_results
