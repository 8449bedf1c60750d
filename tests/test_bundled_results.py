"""The published records that ship with the package."""

import csv
import json
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from helpers import BIN, CHECKOUT, make_record, prepare_run, run_command, save_record, write_suite
from semibreve import pipeline
from semibreve.records import locations
from semibreve.records.io import read_published_keys, read_published_records
from semibreve.records.publishing import publish_records
from semibreve.records.selection import select_records


def write_records(directory, records):
    directory.mkdir(exist_ok=True)
    (directory / "birds-quick.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def bundled_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(locations, "BUNDLED_RESULTS", tmp_path / "bundled")
    return tmp_path / "bundled"


def test_bundled_baselines_join_only_the_tables_of_local_runs(bundled_directory):
    baseline = make_record()
    other_table = make_record(data_version=1)
    write_records(bundled_directory, [baseline, other_table])
    assert read_published_keys() == {baseline["key"], other_table["key"]}
    assert not select_records().records
    save_record(local := make_record("fixmatch"))
    selection = select_records()
    assert {record.key for record in selection.records} == {baseline["key"], local["key"]}
    assert selection.published == {baseline["key"]}
    assert not select_records(scope="published").records
    publish_records(["birds"])
    assert read_published_records().by_key.keys() == {local["key"]}


def test_a_score_in_the_working_directory_takes_precedence_but_a_failure_does_not(bundled_directory):
    write_records(bundled_directory, [make_record(accuracy=0.5, fold=fold) for fold in (1, 2, 3)])
    write_records(Path("results"), [make_record(accuracy=0.6), make_record(fold=2, status="failed", metrics={})])
    save_record(make_record(accuracy=0.7, fold=3))
    selection = select_records()
    assert {record.fold: record.metrics["accuracy"] for record in selection.records} == {1: 0.6, 2: 0.5, 3: 0.7}
    assert not selection.problems


def test_publishing_a_suite_copies_its_bundled_baselines(tones, bundled_directory):
    pipeline.train_run(run := prepare_run())
    publish_records(["tones"])
    shutil.move("results", bundled_directory)
    shutil.rmtree("runs")
    publish_records(["tones"], [run])
    assert read_published_records().by_key.keys() == {run.key}


def test_a_wheel_built_from_the_sdist_skips_its_baselines_and_shows_them(tones, tmp_path, monkeypatch):
    run_command(BIN / "hatchling", "build", "--target", "sdist", "--directory", tmp_path / "sdist", cwd=CHECKOUT)
    with tarfile.open(*(tmp_path / "sdist").iterdir()) as archive:
        archive.extractall(tmp_path / "source")
    (source,) = (tmp_path / "source").iterdir()
    assert sorted(path.name for path in source.glob("results/*.jsonl")) == sorted(
        path.name for path in CHECKOUT.glob("results/*.jsonl")
    )
    pipeline.train_run(prepare_run(labels="100%"))
    publish_records(["tones"])
    shutil.move("results/tones-quick.jsonl", source / "results")
    shutil.rmtree("results")
    shutil.rmtree("runs")
    run_command(BIN / "hatchling", "build", "--target", "wheel", "--directory", tmp_path / "wheel", cwd=source)
    shutil.unpack_archive(*(tmp_path / "wheel").iterdir(), tmp_path / "installed", "zip")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"))
    pipeline.train_run(prepare_run(method="fixmatch", labels="100%"))

    suite = write_suite(methods=["fixmatch"], labels=["100%"])
    run_command(sys.executable, "-m", "semibreve", "run", suite, "--config", "skip=published")
    assert not list(Path("runs").glob("*/quick/supervised/*"))
    with open("public/results.csv", newline="") as file:
        rows = [set(row) for row in csv.reader(file)]
    assert any({"supervised", "published"} <= row for row in rows)
    assert any({"fixmatch", "local"} <= row for row in rows)
