"""Estimating a suite's cost, listing its missing runs, and training them."""

import html
import json
import re
import shlex
import shutil
from pathlib import Path

import msgspec
import pytest

from helpers import TINY, make_record, prepare_run, read_records, run_semibreve, write_suite
from semibreve import SemibreveError, pipeline
from semibreve.cli.estimate import estimate_runs
from semibreve.leaderboard.site import write_site
from semibreve.pipeline import prepare_fixture_run
from semibreve.planning.method_spec import read_method
from semibreve.planning.run_config import get_runs_to_train
from semibreve.records.io import read_published_keys
from semibreve.records.pending import MissingRuns, read_pending
from semibreve.records.publishing import check_published, publish_backlog, publish_records
from semibreve.records.schema import Record
from semibreve.tracks.speech.fixture import SpeechFixture
from semibreve.workflow.plans import make_plan


@pytest.mark.parametrize(
    ("first_step_seconds", "seconds_per_step"), [(12, 2), (20, 20)], ids=["warmed up", "too long to repeat"]
)
def test_an_estimate_extrapolates_the_steady_state_step_time(tones, monkeypatch, first_step_seconds, seconds_per_step):
    """Only the method advances the fake clock: by `first_step_seconds` on the first step, then 2 s per step."""
    Path("methods").mkdir()
    Path("methods/slow.py").write_text(
        "import time\n"
        "from .supervised import Supervised\n"
        "class Slow(Supervised):\n"
        "    def loss(self, batch, progress):\n"
        f"        time.fake_seconds += 2 if progress else {first_step_seconds}\n"
        "        return super().loss(batch, progress)\n"
    )
    monkeypatch.setattr("time.fake_seconds", 0, raising=False)
    monkeypatch.setattr("time.perf_counter", lambda: __import__("time").fake_seconds)
    monkeypatch.setattr("time.monotonic", lambda: __import__("time").fake_seconds)
    (long_estimate, short_estimate) = estimate_runs([prepare_run(method="slow", steps=steps) for steps in (5000, 3)])
    assert (long_estimate.seconds, short_estimate.seconds) == (
        first_step_seconds + seconds_per_step * 4999,
        first_step_seconds + seconds_per_step * 2,
    )
    assert not Path("runs").exists()


def test_a_student_is_estimated_before_its_teachers_are_trained():
    run = prepare_fixture_run(read_method("teacher_student"), {"steps": 2, "batch_size": 2}, SpeechFixture())
    shutil.rmtree("runs")
    (estimate,) = estimate_runs([run])
    assert estimate.seconds > 0
    assert not Path("runs").exists()
    skipped_keys = {teacher.key for teacher in run.get_dependencies()}
    assert {
        planned_run.key
        for planned_run in make_plan([*run.get_dependencies(), run], None, skipped_keys).unfinished_runs.values()
    } > skipped_keys


def test_estimate_counts_remaining_runs_and_names_a_method_that_raises(tones):
    pipeline.train_run(prepare_run())
    lines = run_semibreve("estimate", write_suite(seeds=[0, 1])).stdout.splitlines()
    assert [re.search(r"supervised +(\S+) +(\d)", line).groups() for line in lines[1:3]] == [
        ("50%", "1"),
        ("100%", "2"),
    ]
    assert "3 of 4 runs left." in lines
    Path("methods").mkdir()
    Path("methods/bad.py").write_text("from semibreve import Method\nclass M(Method):\n  def loss(s, b, p): 1 / 0\n")
    with pytest.raises(SemibreveError, match=r"bad on tones.*methods/bad\.py:3: ZeroDivisionError"):
        estimate_runs([prepare_run(method="bad")])


def test_missing_runs_are_listed_with_a_command_that_trains_them(tones):
    pipeline.train_run(prepare_run())
    suite = write_suite("my suite.yaml", set=TINY)
    assert "Held back 2 missing runs" in run_semibreve("publish", "--pending", suite).stdout
    assert not list(Path("results").rglob("*.json*"))

    assert "Listed 1 run" in run_semibreve("publish", "--pending", Path(suite).absolute(), "--dataset", "tones").stdout
    shutil.rmtree("runs")
    write_site()
    assert "1 run of this table" in Path("public/index.html").read_text()
    suite_command, run_command = map(
        html.unescape, re.findall(r"<code>(.*?)</code>", Path("public/pending.html").read_text())
    )
    assert "--labels 100% --fold 1 --seed 0" in run_command

    assert "1 of 2 runs left" in run_semibreve("estimate", suite, "--skip-published").stdout
    assert "1 of the runs to train are published" in run_semibreve("run", suite, "--dry-run").stderr
    run_semibreve(*shlex.split(suite_command)[1:])
    assert [record["labels"] for record in read_records().values()] == ["100%"]
    assert not Path("public/pending.html").exists()
    publish_records(["tones"])
    assert check_published() == 2


def test_a_published_failure_is_retried_and_replaced(tones):
    Path("methods").mkdir()
    Path("methods/flaky.py").write_text(
        "from .supervised import Supervised\nclass Flaky(Supervised):\n  def after_step(self): open('fixed').close()\n"
    )
    with pytest.raises(SemibreveError):
        pipeline.train_run(run := prepare_run(method="flaky"))
    publish_records(["tones"])
    assert (check_published(), get_runs_to_train([run], read_published_keys())) == (1, [run])
    Path("fixed").touch()
    pipeline.train_run(run)
    publish_records(["tones"])
    assert (check_published(), run.key in read_published_keys()) == (1, True)


def test_runs_missing_from_two_suites_are_counted_once():
    record = msgspec.convert(make_record(status="not run"), Record)
    for suite, points in {"a": [(1, 0), (2, 0)], "b": [(2, 0), (3, 0)]}.items():
        publish_backlog(suite, [MissingRuns(record, points, 1, "CPU")])
    assert read_pending().count_runs(record.terms) == 3


def test_the_leaderboard_can_be_restricted_to_one_suite(tones):
    for method in ("supervised", "fixmatch", "uda"):
        pipeline.train_run(prepare_run(method=method))
    assert "has no results/" in run_semibreve("board", "--published", status=1).stderr
    publish_records(["tones"])
    shutil.rmtree(prepare_run().directory)
    text = run_semibreve("board", "--suite", write_suite(methods=["uda"])).stdout
    assert re.findall(r"^(\w+) +(\d+%) +(\d|not run)", text, re.MULTILINE)[-1] == ("supervised", "100%", "not run")
    assert sorted(path.stem for path in Path("public/methods").iterdir()) == ["supervised", "uda"]
    assert Path(re.search(r"In LaTeX: (.*)", text)[1]).is_file()


def test_an_invalid_backlog_is_rejected_with_its_path():
    Path("results/pending").mkdir(parents=True)
    Path("results/pending/a.json").write_text(json.dumps({"schema": 2}))
    with pytest.raises(SemibreveError, match=r"results/pending/a\.json:1"):
        check_published()
