"""Whole commands: features, planning, the workflow's overhead, rendering and start-up."""

import json
import os
import subprocess
import sys
import time
from dataclasses import fields
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from helpers import BIN, CHECKOUT, METHODS, make_record, make_tones, read_records, save_record, write_audio, write_suite
from semibreve import pipeline
from semibreve.leaderboard.site import write_site
from semibreve.planning.suites import plan_suite
from semibreve.records.schema import Record, RunIdentity

SEMIBREVE = [BIN / "semibreve"]
SNAKEMAKE = [BIN / "snakemake", "--snakefile", CHECKOUT / "Snakefile", "--cores", "all"]
# Prints the subprocess's peak RSS in kB. `ru_maxrss` would inherit the parent's peak across the fork.
PRINT_PEAK_RSS = "; print(next(line.split()[1] for line in open('/proc/self/status') if 'VmHWM' in line))"


def time_command(*command):
    start_time = time.perf_counter()
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    return time.perf_counter() - start_time, result.stdout


def benchmark_command(benchmark, *command):
    return benchmark.pedantic(time_command, command)


@pytest.mark.parametrize("arguments", [["--help"], ["list"], ["train", "--help"]], ids=" ".join)
def test_start_up(benchmark, report, arguments):
    benchmark.pedantic(time_command, [*SEMIBREVE, *arguments], rounds=5)
    report(f"semibreve {' '.join(arguments)}", benchmark.stats["median"], "s", maximum=0.5)


@pytest.mark.parametrize("clip_count", [10_000, 100_000])
def test_features(benchmark, report, clip_count):
    """Both scripts start Python and read every file. Semibreve's also hashes the files and assigns the folds."""
    generator = np.random.default_rng(0)
    for index in range(clip_count):
        write_audio(f"clips/{index % 35}/{index}.wav", generator.integers(-9000, 9000, 16_000, np.int16), 16_000)
    os.sync()
    script = "from semibreve import pipeline; from semibreve.planning.resolution import plan_run; "
    script += "pipeline.prepare_features(plan_run('clips', 'supervised').config)"
    baseline_script = f"import glob, sys; sys.path.insert(0, {str(CHECKOUT)!r}); "
    baseline_script += "from benchmarks.plain import extract_plain_features; "
    baseline_script += "extract_plain_features(glob.glob('clips/*/*'), 'plain.f16', 16_000, 512, 128, 2)"
    baseline_seconds, _ = time_command(sys.executable, "-c", baseline_script)
    seconds, peak_kilobytes = benchmark_command(benchmark, sys.executable, "-c", script + PRINT_PEAK_RSS)
    assert next(Path("cache").rglob("features.f16")).stat().st_size == Path("plain.f16").stat().st_size
    name = f"Features of {clip_count:,} one-second clips"
    target_speedup = 2 if clip_count == 100_000 else None
    report(
        name,
        baseline_seconds / seconds,
        "× plain",
        minimum=target_speedup,
        detail=f"{seconds:.1f} against {baseline_seconds:.1f} s",
    )
    report(f"{name}: memory", int(peak_kilobytes) / 1e6, "GB", maximum=2)
    subprocess.run(["rm", "-r", "clips", "cache", "plain.f16"], check=True)


@pytest.mark.parametrize("seed_count", [10, 100])
def test_planning(benchmark, report, seed_count):
    make_tones(Path("tones"))
    suite = write_suite(
        methods=["supervised", "fixmatch", "uda", "vat"],
        labels=["10%", "25%", "50%", "75%", "100%"],
        folds="all",
        seeds=list(range(seed_count)),
    )
    runs = plan_suite(suite)
    seconds, _ = benchmark_command(benchmark, *SNAKEMAKE, "--dry-run", "--config", f"suite={suite}")
    report(f"Planning {len(runs):,} runs", seconds, "s", maximum=20, detail="snakemake --dry-run")
    for run in runs:
        planned_fields = json.loads(Record.from_run(run).to_json())
        save_record(make_record() | {field.name: planned_fields[field.name] for field in fields(RunIdentity)})
    first_seconds, _ = time_command(*SEMIBREVE, "run", suite)
    repeat_seconds, _ = time_command(*SEMIBREVE, "run", suite)
    report(
        f"A call with {len(runs):,} runs finished",
        repeat_seconds,
        "s",
        maximum=5,
        detail=f"{first_seconds:.1f} s if the leaderboard must be rebuilt",
    )


@pytest.mark.parametrize(("dataset_count", "seed_count"), [(1, 3), (10, 3), (30, 1)])
def test_rendering(benchmark, report, dataset_count, seed_count):
    rng = np.random.default_rng(0)
    grid = list(
        product(range(dataset_count), METHODS, ["1/class", "10%", "25%", "50%"], range(1, 6), range(seed_count))
    )
    for dataset, method, labels, fold, seed in grid:
        save_record(make_record(method, round(rng.uniform(0.6, 0.9), 2), fold, seed, labels, f"corpus{dataset}"))
    seconds, _ = benchmark_command(benchmark, *SEMIBREVE, "board")
    start_time = time.perf_counter()
    write_site()
    name = f"Rendering {len(grid):,} records in {len(grid) // 5 // seed_count:,} cells"
    report(name, seconds, "s", maximum=20, detail=f"{time.perf_counter() - start_time:.1f} s from Python")
    report(f"{name}: front page", Path("public/index.html").stat().st_size / 1000, "kB", maximum=500)


def test_single_run_overhead(benchmark, report):
    time_command(*SEMIBREVE, "train", "--dataset=synthetic", "--method=supervised", "--set=steps=1")
    seconds, record = benchmark_command(
        benchmark, *SEMIBREVE, "train", "--dataset=synthetic", "--method=supervised", "--json"
    )
    train_seconds = json.loads(record)["train_seconds"]
    report(
        "semibreve train: time outside training",
        seconds - train_seconds,
        "s",
        detail=f"plus {train_seconds:.0f} s of training",
    )


@pytest.mark.parametrize(
    "methods",
    [["fixmatch", "mean_teacher"], ["fixmatch", "mean_teacher", "deep_co_training", "balanced_match", "uda", "vat"]],
    ids=["half controls", "eight rows"],
)
def test_forty_run_suite_overhead(benchmark, report, methods):
    """From prepared features to the leaderboard, on five folds, with both controls and 60 steps a run."""
    make_tones(Path("tones"), per_class=130)
    seeds = list(range(8 // (len(methods) + 2)))
    suite = write_suite(methods=methods, labels=["10%"], folds="all", seeds=seeds, set={"clip_seconds": 1, "steps": 60})
    pipeline.prepare_features(plan_suite(suite)[0].config)
    seconds, _ = benchmark_command(benchmark, *SNAKEMAKE, "--config", f"suite={suite}")
    train_durations = [record["train_seconds"] for record in read_records().values()]
    ideal_seconds = sum(train_durations) / len(os.sched_getaffinity(0))
    report(
        f"A suite of {len(train_durations)} quick runs of {len(methods) + 1} methods",
        seconds / ideal_seconds,
        "× training",
        maximum=1.3,
        detail=f"{seconds:.1f} against {ideal_seconds:.1f} s",
    )
