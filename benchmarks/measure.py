"""Timing training steps. Each workload runs in its own process, because the malloc configuration is process-wide.

Their trials are interleaved, so that background load affects them equally.
"""

import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import torch

from benchmarks.plain import PlainBandCNN, PlainTrainer, PlainWideResNet
from semibreve.execution.runner import build_trainer
from semibreve.pipeline import prepare_fixture_run
from semibreve.planning.method_spec import read_method
from semibreve.tracks.tagging.fixture import TaggingFixture
from semibreve.training import hardware
from semibreve.training.flops import FlopCounter

WARMUP_STEP_COUNT = 3


@dataclass(frozen=True)
class Case:
    recipe: str
    method: str
    frame_count: int
    batch_size: int
    #: Steps in one timed trial.
    steps: int = 1
    device: str = "cpu"
    extra_settings: dict = field(default_factory=dict)

    def __str__(self):
        suffix = ", fp32" if self.extra_settings.get("precision") == "fp32" else ""
        return f"{self.recipe} {self.method}, 64x{self.frame_count}, batch {self.batch_size}{suffix}"

    def prepare_run(self):
        settings = {"steps": 10**6, "batch_size": self.batch_size, "device": self.device} | self.extra_settings
        labels = "100%" if self.method == "supervised" else "10%"
        return prepare_fixture_run(
            read_method(self.method),
            settings,
            TaggingFixture(labels=labels, frame_count=self.frame_count),
            recipe=self.recipe,
        )

    def build_trainer(self):
        return build_trainer(self.prepare_run())[1]


class SemibreveWorkload:
    def __init__(self, case):
        self.trainer = case.build_trainer()

    def run_steps(self, step_count):
        end_step = self.trainer.step + step_count
        self.trainer.train_until(lambda: self.trainer.step >= end_step)

    def count_step_flops(self):
        with FlopCounter() as counter:
            self.run_steps(1)
        return counter.total


class BaselineWorkload:
    """Plain PyTorch with the same batch and thread count as `SemibreveWorkload`, and none of its tuning."""

    def __init__(self, case):
        run = case.prepare_run()
        threads = min(run.config.settings["threads"], torch.get_num_threads())
        torch.set_num_threads(threads)
        self.hardware = hardware.Hardware(torch.device(case.device), "", threads, bf16=False)
        self.batch = build_trainer(run, self.hardware)[0].get_batch(0)
        network_class = PlainWideResNet if case.recipe == "paper" else PlainBandCNN
        self.trainer = PlainTrainer(case.method, network_class, case.device)

    def run_steps(self, step_count):
        for _ in range(step_count):
            self.trainer.take_step(self.batch)
        self.hardware.synchronize()


# Set only in the worker of a `BenchmarkProcess`.
_workload = None


def _initialise_workload(workload_class, case, warmup_steps):
    global _workload
    _workload = workload_class(case)
    _workload.run_steps(warmup_steps)


def _measure_step_seconds(step_count):
    start_time = time.perf_counter()
    _workload.run_steps(step_count)
    return (time.perf_counter() - start_time) / step_count


def _get_peak_rss_gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def _count_step_flops():
    return _workload.count_step_flops()


class BenchmarkProcess:
    """Runs `workload_class(case)` in a worker process, and collects the step time of each trial."""

    def __init__(self, workload_class, case, warmup_steps=WARMUP_STEP_COUNT):
        self.executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.case = case
        self.step_times = []
        self._call_in_worker(_initialise_workload, workload_class, case, warmup_steps)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.executor.shutdown()

    def _call_in_worker(self, function, *arguments):
        return self.executor.submit(function, *arguments).result()

    def run_trial(self):
        self.step_times.append(self._call_in_worker(_measure_step_seconds, self.case.steps))

    @property
    def step_seconds(self):
        """The median over the trials."""
        return statistics.median(self.step_times)

    def get_peak_rss_gigabytes(self):
        return self._call_in_worker(_get_peak_rss_gigabytes)

    def count_step_flops(self):
        return self._call_in_worker(_count_step_flops)


def measure_matmul_flops(threads, bf16):
    """Return the FLOP/s of the fastest of several large matrix multiplications."""
    torch.set_num_threads(min(threads, hardware.count_usable_cores()))
    matrix = torch.randn(2048, 2048).to(torch.bfloat16 if bf16 else torch.float32)
    durations = []
    product = torch.empty_like(matrix)
    for _ in range(12):
        start_time = time.perf_counter()
        torch.mm(matrix, matrix, out=product)
        durations.append(time.perf_counter() - start_time)
    return 2 * 2048**3 / min(durations)
