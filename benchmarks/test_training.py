"""Training steps, against plain PyTorch."""

import time

import pytest

from benchmarks.measure import BaselineWorkload, BenchmarkProcess, Case, SemibreveWorkload, measure_matmul_flops
from helpers import METHODS
from semibreve.training import trainer as trainer_module
from semibreve.training.hardware import choose_hardware

PAPER_BATCH_SIZES = {"supervised": 64, "mean_teacher": 64, "deep_co_training": 100}
FP32 = {"precision": "fp32"}
#: Each case with its target speedup.
CASES = [
    (Case("paper", "supervised", 431, 64), 4.5),
    (Case("paper", "mean_teacher", 431, 64), 5.5),
    # The baseline's Deep Co-Training does not fit in 16 GB at batch size 100, so both use 50.
    (Case("paper", "deep_co_training", 431, 50), 5),
    *((Case("paper", method, 173, batch_size), 2.5) for method, batch_size in PAPER_BATCH_SIZES.items()),
    *((Case("paper", method, 32, batch_size, steps=3), 2.5) for method, batch_size in PAPER_BATCH_SIZES.items()),
    (Case("paper", "supervised", 431, 24), 4.5),
    (Case("paper", "mean_teacher", 250, 40), 2.5),
    (Case("paper", "supervised", 101, 128), 2.5),
    *((Case("quick", method, 107, 16, steps=16), None) for method in [*PAPER_BATCH_SIZES, "fixmatch"]),
    # As on a CPU without bf16.
    *(
        (Case("paper", method, 431, batch_size, extra_settings=FP32), 2.5)
        for method, batch_size in (PAPER_BATCH_SIZES | {"deep_co_training": 50}).items()
    ),
    *((Case("quick", method, 107, 16, 16, extra_settings=FP32), None) for method in [*PAPER_BATCH_SIZES, "fixmatch"]),
]


@pytest.mark.parametrize(("case", "target_speedup"), CASES, ids=[str(case) for case, _ in CASES])
def test_step_speedup_over_baseline(benchmark, report, case, target_speedup):
    with (
        BenchmarkProcess(SemibreveWorkload, case) as process,
        BenchmarkProcess(BaselineWorkload, case, warmup_steps=1) as baseline,
    ):
        benchmark.pedantic(process.run_trial, setup=baseline.run_trial, rounds=3)
        memory = f"{process.get_peak_rss_gigabytes():.1f} against {baseline.get_peak_rss_gigabytes():.1f} GB"
        settings = case.prepare_run().config.settings
        peak_flops = measure_matmul_flops(settings["threads"], choose_hardware("cpu", settings["precision"], 1).bf16)
        utilisation = process.count_step_flops() / process.step_seconds / peak_flops
    step_times = f"{1000 * process.step_seconds:,.0f} against {1000 * baseline.step_seconds:,.0f} ms"
    report(
        str(case),
        baseline.step_seconds / process.step_seconds,
        "× plain",
        minimum=target_speedup,
        detail=f"{step_times}, {memory}, {utilisation:.0%} of {peak_flops / 1e9:.0f} GFLOP/s",
    )


def test_deep_co_training_peak_memory(benchmark, report):
    case = Case("paper", "deep_co_training", 431, 100)
    with BenchmarkProcess(SemibreveWorkload, case, warmup_steps=2) as process:
        benchmark.pedantic(process.run_trial, rounds=2)
        detail = f"{process.step_seconds:.1f} s per step"
        report(f"{case}: memory", process.get_peak_rss_gigabytes(), "GB", maximum=6, detail=detail)


@pytest.mark.parametrize(
    ("method", "frame_count"), [*((method, 107) for method in METHODS), ("supervised", 62), ("fixmatch", 300)]
)
def test_quick_step_overhead(benchmark, report, monkeypatch, method, frame_count):
    """Overhead is all but the forward pass, backward pass and optimizer step: batching, the EMA and logging."""
    workload = SemibreveWorkload(Case("quick", method, frame_count, 16))
    trainer = workload.trainer
    compute_durations = []

    def add_timer(function):
        def call_with_timer(*arguments):
            start_time = time.perf_counter()
            result = function(*arguments)
            compute_durations.append(time.perf_counter() - start_time)
            return result

        return call_with_timer

    workload.run_steps(16)
    monkeypatch.setattr(trainer_module, "accumulate_gradients", add_timer(trainer_module.accumulate_gradients))
    monkeypatch.setattr(trainer.optimizer, "step", add_timer(trainer.optimizer.step))
    warmup_seconds = trainer.train_seconds
    benchmark.pedantic(workload.run_steps, [16], rounds=2)
    seconds = trainer.train_seconds - warmup_seconds
    report(
        f"quick {method}, 64x{frame_count}: overhead",
        100 * (1 - sum(compute_durations) / seconds),
        "%",
        maximum=15,
        detail=f"{1000 * seconds / 32:.1f} ms per step",
    )
