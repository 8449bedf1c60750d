"""The workflow, run end to end by Snakemake."""

import csv
import json
import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import pytest

from helpers import (
    BIN,
    CHECKOUT,
    TINY,
    make_tone_rows,
    make_tones,
    prepare_run,
    read_records,
    run_command,
    run_semibreve,
    write_manifest,
    write_suite,
)
from semibreve import pipeline
from semibreve.core.devices import get_visible_gpus, reserve_gpu
from semibreve.planning.suites import plan_suite
from semibreve.workflow.mounts import format_mount_arguments
from semibreve.workflow.plans import make_plan


def run_snakemake(*arguments, **options):
    return run_command(BIN / "snakemake", "--snakefile", CHECKOUT / "Snakefile", "--cores", "2", *arguments, **options)


def install_fake_executable(name, script, monkeypatch):
    path = Path("bin", name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    monkeypatch.setenv("PATH", f"{path.parent}:{os.environ['PATH']}")


def test_a_suite_builds_the_leaderboard_and_only_new_runs_are_trained(tones):
    result = run_snakemake("--config", f"suite={write_suite(labels=['4/class'])}")
    first_records = read_records()
    assert "Leaderboard: " in result.stdout
    assert "Warning" not in result.text
    rows = list(csv.DictReader(Path("public/results.csv").read_text().splitlines()))
    actual = {(row["method"], row["labels"], float(row["value"])) for row in rows if row["metric"] == "accuracy"}
    assert actual == {
        ("supervised", record["labels"], record["metrics"]["accuracy"]) for record in first_records.values()
    }
    assert {labels for _, labels, _ in actual} == {"4/class", "100%"}

    shutil.rmtree("cache")
    assert "[1/" not in (rerun_result := run_semibreve("run", "suite.yaml", "--forceall")).text
    assert "supervised  4/class" in rerun_result.stdout
    shutil.rmtree("public")

    run_semibreve("new-method", "mine")
    result = run_semibreve("run", write_suite(labels=["4/class"], methods=["mine"]), "--cores", "2")
    (progress_line,) = re.findall(r"(?m)^\[\d.*", result.stderr)
    assert re.fullmatch(r"\[1/1\] mine, tones, 4/class, fold 1, seed 0: [\d.]+% in [\d.]+ s", progress_line)
    assert "rule train" not in result.text
    assert "localrule train:" in Path(re.search("Snakemake's log: (.+)", result.stderr)[1]).read_text()
    assert {name: read_records()[name] for name in first_records} == first_records
    assert "mine" in Path("public/index.html").read_text()
    assert not list(Path(".snakemake/semibreve").iterdir())

    # Training outside the workflow gives the same result.
    (record,) = (record for record in read_records().values() if record["method"] == "mine")
    shutil.rmtree(record["path"])
    assert pipeline.train_run(prepare_run(method="mine", labels="4/class"))["curve"] == record["curve"]
    suite = write_suite(labels=["4/class"], methods=["mine"], seeds=[0, 1])
    assert run_semibreve("run", suite, "--dry-run", "--cores", "2").text.count("rule train:") == 2


def test_a_suite_trains_in_seed_order_with_each_cells_folds_consecutive(tones):
    datasets = ["tones", str(make_tones(Path("others"), per_class=11))]
    suite = write_suite(datasets=datasets, labels=["100%"], seeds=[0, 1], folds=[1, 2])
    result = run_semibreve("run", suite, "--cores", "1", "--config", "shard_size=2")
    trained_order = re.findall(r"\] supervised, (\w+), 100%, fold (\d), seed (\d)", result.stderr)
    assert trained_order == [(dataset, fold, seed) for seed, dataset, fold in product("01", ["tones", "others"], "12")]


def test_failed_runs_are_isolated_and_shown_on_the_leaderboard(working_directory, monkeypatch):
    """The directory and dataset names contain shell substitutions, which would run if they were not quoted."""
    (directory := working_directory / "a $(touch ran) b").mkdir()
    monkeypatch.chdir(directory)
    make_tones(Path("tones"))
    manifest = write_manifest(make_tone_rows(), name="{my} `touch ran`; clips.csv")
    Path("methods").mkdir()
    failing_statements = {
        "raises": "1 / 0",
        "out_of_memory": "__import__('torch').empty(2**58)",
        "killed": "__import__('os').kill(__import__('os').getpid(), 9)",
    }
    for name, statement in failing_statements.items():
        Path(f"methods/{name}.py").write_text(
            f"from semibreve import Method\nclass M(Method):\n  def loss(s, b, p):\n    {statement}\n"
        )
    Path("methods/unrelated.py").write_text("this is not Python")
    result = run_semibreve("run", write_suite(datasets=[manifest], methods=list(failing_statements)), status=1)
    assert len(read_records()) == 2
    assert "3 of 5 runs did not finish" in result.stderr
    for message in ["methods/raises.py:4: ZeroDivisionError", "ran out of memory", "was killed", "repeat the command"]:
        assert message in result.stderr
    page = Path("public/index.html").read_text()
    assert (page.count(">1 failed<"), page.count(">1 unfinished<")) == (2, 1)
    assert not list(working_directory.rglob("ran"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["esc1O"], "Did you mean 'esc10'"),
        (["--config", "suit=demo"], "Did you mean 'suite'"),
        (["demo", "--config", "device=gpu"], "Unknown device 'gpu'"),
    ],
)
def test_an_invalid_argument_is_rejected_before_any_job_starts(arguments, message):
    result = run_semibreve("run", *arguments, status=1)
    assert message in result.stderr
    assert "Traceback" not in result.text
    assert {path.name for path in Path().iterdir()} <= {".snakemake"}


def test_planning_and_the_leaderboard_import_no_torch_and_training_no_decoder(tones):
    def get_imported_modules(code):
        return set(run_command(BIN / "python", "-c", f"{code}; import sys; print(*sys.modules)").stdout.split())

    planning_code = "import semibreve.workflow.schedule as s; s.write_site(s.plan_suite('paper'))"
    assert not get_imported_modules(planning_code) & {"torch", "torchaudio"}
    prepare_run()
    training_code = "from semibreve import pipeline; import semibreve.planning.resolution as r; "
    training_code += f"pipeline.train_run(r.plan_run('tones', 'supervised', labels='50%', settings={TINY}))"
    assert not get_imported_modules(training_code) & {"snakemake", "soundfile", "soxr", "pandas", "torch._dynamo"}


def test_runs_are_balanced_across_the_visible_gpus(monkeypatch):
    install_fake_executable("nvidia-smi", "echo GPU-a; echo GPU-b; echo GPU-c", monkeypatch)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert get_visible_gpus() == ["GPU-a", "GPU-b", "GPU-c"]
    device_indices = []
    with ExitStack() as stack:
        for _ in range(5):
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, 0,-1,1")
            device_indices.append(stack.enter_context(reserve_gpu()))
            assert os.environ["CUDA_VISIBLE_DEVICES"] == "2, 0,-1,1"
    assert device_indices == [0, 1, 0, 1, 0]
    with reserve_gpu() as device_index:
        assert device_index == 0


def test_gpu_jobs_request_gpu_percent_and_containers_mount_the_driver_and_the_data(tmp_path, monkeypatch):
    """The fake runtime only records its arguments. `make test-containers` runs the real one."""
    data_directory = make_tones(tmp_path / "my data, 1:2")
    install_fake_executable(
        "apptainer",
        'case "$1" in --version) echo apptainer version 1.4.5;; *) printf "%s\\n" "$@" >> calls; exit 1;; esac',
        monkeypatch,
    )
    shutil.copy("bin/apptainer", "bin/singularity")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    Path("my image.sif").touch()
    arguments = [
        "run",
        write_suite(datasets=[str(data_directory)]),
        "--use-singularity",
        "--config",
        "image=my image.sif",
    ]
    assert "gpu_percent=25" in run_semibreve(*arguments, "--dry-run").text
    assert re.search(r"Provided resources: gpu_percent.*200", run_semibreve(*arguments, "-p", status=1).text)
    runtime_arguments = Path("calls").read_text().splitlines()
    assert "--nv" in runtime_arguments
    assert any(f'"source={data_directory}"' in argument for argument in runtime_arguments)


def test_mounts_follow_symlinks(tmp_path, tones):
    (outside := tmp_path / "outside").mkdir()
    Path("tones/low/0.wav").rename(outside / "0.wav")
    Path("tones/low/0.wav").symlink_to(outside / "0.wav")
    (scratch := tmp_path / "scratch").mkdir()
    Path("runs").symlink_to(scratch)
    arguments = format_mount_arguments(make_plan(plan_suite(write_suite()), None))
    assert all(f"source={directory}" in arguments for directory in (outside, scratch, CHECKOUT / "src/semibreve"))
    assert "site-packages" not in arguments


def test_two_processes_train_a_run_once(tones):
    run = prepare_run(steps=100)
    settings = [f"--set={name}={value}" for name, value in (TINY | {"steps": 100}).items()]
    command = [
        BIN / "semibreve",
        "train",
        "--dataset=tones",
        "--method=supervised",
        "--labels=50%",
        "--json",
        *settings,
    ]
    first_output, second_output = (
        process.communicate()[0] for process in [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    )
    assert json.loads(first_output) == json.loads(second_output)
    assert (run.directory / "log.txt").read_text().count("Training ") == 1


def test_a_full_disk_gets_a_clear_message(tones):
    Path("methods").mkdir()
    Path("methods/full.py").write_text(
        "from semibreve import Method\nclass M(Method):\n"
        "  def loss(s, b, p):\n    open('/dev/full', 'wb', 0).write(b'x')\n"
    )
    result = run_semibreve("train", "--dataset=tones", "--method=full", status=1)
    assert "The disk is full" in result.stderr
    assert "Traceback" not in result.text


def test_doctor_reports_each_problem_with_a_fix(monkeypatch):
    monkeypatch.setenv("SEMIBREVE_DATA", "nowhere")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "97")
    monkeypatch.setenv("DOCKER_HOST", f"unix://{Path('none.sock').absolute()}")
    problems = [line for line in run_semibreve("doctor", status=1).stdout.splitlines() if line.startswith("  problem")]
    assert ["Fix:" in line for line in problems] == [True, True]
