"""A grid of runs through the worker: its weights in each mode, and its speed against plain PyTorch.

The worker pool forks, which CUDA does not allow after its initialisation, so each grid starts in a new process.
"""

import json
import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from pathlib import Path

import torch

from benchmarks.gpu_checks import GRAPH_UNSAFE_METHODS
from benchmarks.measure import BaselineWorkload, Case
from semibreve import pipeline
from semibreve.core.paths import RESULT, WEIGHTS
from semibreve.execution.options import WorkerOptions
from semibreve.offline.job import EVENTS_DIRECTORY, ShardPool

STREAM_COUNT = 4
PROCESS_COUNT = 4
TIMED_METHODS = ("supervised", "mean_teacher", "deep_co_training", "fixmatch")
# These draw from the device's generator, with and without a CUDA graph.
CHECKED_METHODS = (*TIMED_METHODS, "mixmatch", "vat", *GRAPH_UNSAFE_METHODS)


def _make_case(method, step_count, device):
    return Case("quick", method, 107, 16, device=device, extra_settings={"steps": step_count})


def _prepare_runs(cases, seed_count):
    runs = [replace(case.prepare_run(), seed=seed) for seed, case in product(range(seed_count), cases)]
    for run in runs:
        pipeline.prepare_splits([run])
    return runs


def _train_in_pool(runs, options, process_count):
    ShardPool(runs, options, process_count).train_shards(None)


def _train_grid(runs, options, process_count):
    """Train `runs` from scratch, and return the wall time, with the processes' start-up."""
    for directory in [EVENTS_DIRECTORY, *(run.directory for run in runs)]:
        shutil.rmtree(directory, ignore_errors=True)
    process = multiprocessing.get_context("spawn").Process(target=_train_in_pool, args=(runs, options, process_count))
    start_time = time.perf_counter()
    process.start()
    process.join()
    seconds = time.perf_counter() - start_time
    assert all(run.is_finished for run in runs), "a run failed"
    return seconds


def _read_weights(runs):
    return [torch.load(run.directory / WEIGHTS, weights_only=True) for run in runs]


def _compare_weights(runs, expected):
    """Return whether every run's weights equal `expected`, and a description."""
    differing = [
        run.config.method.name
        for run, actual, weights in zip(runs, _read_weights(runs), expected, strict=True)
        if not all(torch.equal(actual[name], weights[name]) for name in weights)
    ]
    devices = {json.loads(Path(run.directory, RESULT).read_bytes())["device"] for run in runs}
    # A run that crashed the process would have been retried alone, and labelled so.
    return not differing and len(devices) == 1, f"{len(runs)} runs on {devices}; differing: {differing}"


def check_interleaving_parity(device):
    runs = _prepare_runs([_make_case(method, 60, device) for method in CHECKED_METHODS], 1)
    _train_grid(runs, WorkerOptions(), len(runs) if device == "cuda" else 1)
    expected = _read_weights(runs)
    _train_grid(runs, WorkerOptions(streams=STREAM_COUNT), 1)
    return _compare_weights(runs, expected)


def check_compilation_parity(device):
    """A compiled run's weights must not depend on whether it compiled its kernels or reused them."""
    runs = _prepare_runs([_make_case("fixmatch", 30, device)], 2)
    _train_grid(runs, WorkerOptions(compile=True), 1)
    expected = _read_weights(runs)
    _train_grid(runs[::-1], WorkerOptions(compile=True), 1)
    return _compare_weights(runs, expected)


def _train_plainly(case, step_count):
    BaselineWorkload(case).run_steps(step_count)


def _time_plain_runs(cases, step_count):
    """Return the wall time per run, with a new process for each and all of `cases` concurrent."""
    start_time = time.perf_counter()
    with ProcessPoolExecutor(len(cases), multiprocessing.get_context("spawn"), max_tasks_per_child=1) as executor:
        list(executor.map(_train_plainly, cases, [step_count] * len(cases)))
    return (time.perf_counter() - start_time) / len(cases)


def compare_grid_times(device):
    """The baseline neither augments, evaluates nor saves. It has as many concurrent processes as the worker."""
    step_count, seed_count = (1000, 8) if device == "cuda" else (4, 1)
    cases = [_make_case(method, step_count, device) for method in TIMED_METHODS]
    runs = _prepare_runs(cases, seed_count)
    plain_seconds = _time_plain_runs(cases, step_count)
    for stream_count in (1, STREAM_COUNT):
        seconds = _train_grid(runs, WorkerOptions(streams=stream_count), PROCESS_COUNT) / len(runs)
        print(
            f"A grid of {len(runs)} quick runs, {PROCESS_COUNT} processes, streams={stream_count}:",
            f"{seconds:.2f} against {plain_seconds:.2f} s per run, {plain_seconds / seconds:.1f}× plain",
            flush=True,
        )
