"""`python -m benchmarks.gpu`: checks the GPU's results against the CPU's, and times it against plain PyTorch.

It needs no network, audio or Snakemake. With `--device cpu` it runs as a smoke test, on small sizes.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, chdir
from itertools import batched, chain
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "src"))

from benchmarks import gpu_checks, gpu_grid
from benchmarks.measure import BaselineWorkload, BenchmarkProcess, Case, SemibreveWorkload
from semibreve.core.plugins import list_plugin_names
from semibreve.planning.method_spec import read_method

PAPER_BATCH_SIZES = {"supervised": 64, "mean_teacher": 64, "deep_co_training": 100}
CONCURRENT_RUN_COUNT = 4
MAX_CHECK_WORKERS = 12
TRIAL_COUNT = 3


def report_check(name, has_passed, detail):
    print(f"{'ok' if has_passed else 'FAIL':5}{name}: {detail}", flush=True)
    return has_passed


def run_worker_checks(device):
    checks = {"interleaving": gpu_grid.check_interleaving_parity, "compilation": gpu_grid.check_compilation_parity}
    results = [report_check(name, *check(device)) for name, check in checks.items()]
    return all(results)


def run_checks(device):
    """Print the result of each correctness check on `device`, and return whether all passed."""

    def make_quick_case(method, **extra_settings):
        return Case("quick", method, 64, 8, device=device, extra_settings=extra_settings)

    def make_paper_case(method):
        extra_settings = {"snr_db": None} if method == "mean_teacher" else {}
        return Case("paper", method, 32, 16, device=device, extra_settings=extra_settings)

    tagging_methods = [name for name in list_plugin_names("methods") if read_method(name).track == "tagging"]
    cases = [*map(make_quick_case, tagging_methods), make_quick_case("fixmatch", mixup=0.4)]
    cases.append(make_quick_case("fixmatch", optimizer="sgd"))
    cases += map(make_paper_case, PAPER_BATCH_SIZES)
    checks = [(gpu_checks.check_cpu_parity, case) for case in cases]
    cases += map(make_quick_case, gpu_checks.GRAPH_UNSAFE_METHODS)
    checks += [(gpu_checks.check_graph_and_resume_parity, case) for case in cases]
    for case in cases:
        case.prepare_run()
    checks += [
        (gpu_checks.check_speech_cpu_parity, (method, device, settings)) for method, settings in gpu_checks.SPEECH_CASES
    ]
    worker_count = min(MAX_CHECK_WORKERS, torch.get_num_threads())
    results = []
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn")) as executor:
        for case, future in [(case, executor.submit(function, case)) for function, case in checks]:
            has_passed, detail = (False, repr(error)) if (error := future.exception()) else future.result()
            results.append(report_check(case, has_passed, detail))
    return all(results)


def compare_step_times(case, baseline, processes, executor):
    """`baseline` has exclusive use of the device. Semibreve's `processes` run on it concurrently."""
    step_times = []
    for _ in range(TRIAL_COUNT):
        baseline.run_trial()
        start_time = time.perf_counter()
        list(executor.map(BenchmarkProcess.run_trial, processes))
        step_times.append((time.perf_counter() - start_time) / case.steps / len(processes))
    step_seconds = statistics.median(step_times)
    print(
        f"{case}, {len(processes)} concurrent:",
        f"{1000 * step_seconds:.2f} against {1000 * baseline.step_seconds:.2f} ms per step,",
        f"{baseline.step_seconds / step_seconds:.1f}× plain",
        flush=True,
    )


def run_timings(device):
    step_count, *frame_counts = (16, 431, 32) if device == "cuda" else (1, 16, 8)
    cases = [
        Case("paper", method, frame_count, batch_size, step_count, device)
        for frame_count in frame_counts
        for method, batch_size in PAPER_BATCH_SIZES.items()
    ]
    cases += [Case("quick", method, 107, 16, 8 * step_count, device) for method in [*PAPER_BATCH_SIZES, "fixmatch"]]
    comparisons = [*((case, 1) for case in cases), (cases[-1], CONCURRENT_RUN_COUNT)]
    for case in cases:
        case.prepare_run()
    # Starting a process takes longer than timing it, so the processes of several comparisons start concurrently.
    group_size = 6 if device == "cuda" else 1
    for group in batched(comparisons, group_size):
        with ExitStack() as stack, ThreadPoolExecutor(4 * group_size) as executor:
            future_lists = [
                [
                    executor.submit(BenchmarkProcess, workload_class, case, step_count)
                    for workload_class in [BaselineWorkload, *[SemibreveWorkload] * run_count]
                ]
                for case, run_count in group
            ]
            process_lists = [[stack.enter_context(future.result()) for future in futures] for futures in future_lists]
            for (case, _), (baseline, *processes) in zip(group, process_lists, strict=True):
                compare_step_times(case, baseline, processes, executor)
            list(executor.map(lambda process: process.executor.shutdown(), chain.from_iterable(process_lists)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--only", choices=["checks", "worker", "times", "grid"])
    arguments = parser.parse_args()
    device = arguments.device
    if device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU.")
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU smoke test"
    print(f"{name} with torch {torch.__version__}")
    gpu_checks.write_graph_unsafe_methods()
    results = []
    if arguments.only in {None, "checks"}:
        results.append(run_checks(device))
    if arguments.only in {None, "worker"}:
        results.append(run_worker_checks(device))
    if arguments.only in {None, "times"}:
        run_timings(device)
    if arguments.only in {None, "grid"}:
        gpu_grid.compare_grid_times(device)
    sys.exit(not all(results))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        main()
