"""Training a job archive's runs, in its unpacked directory."""

import argparse
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

from tqdm import tqdm

from semibreve.core.config import parse_setting
from semibreve.core.devices import get_visible_gpus
from semibreve.core.errors import StoppedError, report_errors
from semibreve.core.formatting import format_count
from semibreve.core.fs import atomic_write, lock_directory
from semibreve.core.watchdog import STOP_SIGNALS
from semibreve.execution.options import WorkerOptions
from semibreve.execution.progress import POLL_SECONDS, ProgressDisplay
from semibreve.execution.supervisor import Supervisor
from semibreve.planning.run_config import Run, get_runs_to_train
from semibreve.planning.shards import Shard, count_local_slots, make_shards

PLAN_PATH = Path("plan.pickle")
#: In a job archive and in its output.
METADATA_PATH = Path("job.json")
EVENTS_DIRECTORY = Path("events")


def list_run_files(run: Run) -> list[Path]:
    """Return the files in `run.directory`, without its lock and temporary files."""
    return [path for path in sorted(run.directory.rglob("[!.]*")) if path.is_file()]


def _supervise_shard(shard: Shard, options: WorkerOptions) -> None:
    with report_errors(), suppress(StoppedError):
        Supervisor(EVENTS_DIRECTORY / shard.name, options).train_shard(shard.runs)


class ShardPool:
    """Runs shards concurrently on this machine, each after the shards that train its dependencies."""

    def __init__(self, runs: Sequence[Run], options: WorkerOptions, process_count: int | None) -> None:
        core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        gpu_count = len(get_visible_gpus())
        self.count_slots: Callable[[Run], int] = lambda run: (
            process_count or count_local_slots(run, core_count, gpu_count)
        )
        self.options = options
        self.queued_shards = make_shards(runs, self.count_slots, shard_size=len(runs))
        self.processes: dict[str, tuple[Shard, BaseProcess]] = {}
        self.progress = ProgressDisplay(runs, EVENTS_DIRECTORY)
        self.is_stopped = False

    def _start_ready_shards(self) -> None:
        for shard in list(self.queued_shards):
            active_shards = [active_shard for active_shard, _ in self.processes.values()]
            unfinished_names = {other.name for other in [*active_shards, *self.queued_shards]}
            load = sum(1 / self.count_slots(other.runs[0]) for other in [*active_shards, shard])
            if unfinished_names.isdisjoint(shard.dependencies) and load <= 1 + 1e-9:
                context = multiprocessing.get_context("fork")
                process = context.Process(target=_supervise_shard, args=(shard, self.options))
                process.start()
                self.processes[shard.name] = shard, process
                self.queued_shards.remove(shard)

    def _stop_shards(self, *_: object) -> None:
        self.is_stopped = True
        self.queued_shards = []
        for _shard, process in self.processes.values():
            process.terminate()

    def train_shards(self, timeout: float | None) -> None:
        """After `timeout` seconds, or on a stop signal, each run that is training saves a checkpoint and stops."""
        deadline = None if timeout is None else time.monotonic() + timeout
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, self._stop_shards)
        while self.queued_shards or self.processes:
            self._start_ready_shards()
            wait([process.sentinel for _, process in self.processes.values()], POLL_SECONDS)
            self.processes = {name: entry for name, entry in self.processes.items() if entry[1].is_alive()}
            self.progress.poll()
            if deadline and time.monotonic() > deadline and not self.is_stopped:
                self._stop_shards()
        self.progress.close()


def _write_runs_archive(runs: Sequence[Run], output_path: Path) -> None:
    with atomic_write(output_path) as file, zipfile.ZipFile(file, "w", strict_timestamps=False) as archive:
        archive.writestr(str(METADATA_PATH), json.dumps(json.loads(METADATA_PATH.read_bytes()) | {"content": "runs"}))
        for run in runs:
            for path in list_run_files(run):
                archive.write(path)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train this archive's runs. Repeat the command to resume.")
    parser.add_argument("--minutes", help="the time limit, after which runs save a checkpoint and stop")
    parser.add_argument("--processes", help="the number of worker processes (default: as many as fit)")
    parser.add_argument("--streams", help="the number of runs that each process interleaves on a GPU (default: 1)")
    parser.add_argument("--compile", action="store_true", help="compile the networks with torch.compile, on a GPU")
    parser.add_argument("--timeout", help="the seconds without progress after which a run is killed")
    return parser.parse_args()


def main(output_path: Path) -> None:
    arguments = _parse_arguments()
    # This process forks, so it must have no other thread.
    tqdm.monitor_interval = 0
    tqdm.set_lock(threading.RLock())
    with report_errors(), lock_directory(Path()):
        options = WorkerOptions.parse(vars(arguments))
        minutes = parse_setting("--minutes", "Positive | None", arguments.minutes)
        process_count = parse_setting("--processes", "Count | None", arguments.processes)
        runs: list[Run] = pickle.loads(PLAN_PATH.read_bytes())
        shutil.rmtree(EVENTS_DIRECTORY, ignore_errors=True)
        is_stopped = False
        if pending_runs := get_runs_to_train(runs):
            pool = ShardPool(pending_runs, options.for_runs(pending_runs), int(process_count or 0))
            pool.train_shards(60 * float(minutes) if minutes else None)
            is_stopped = pool.is_stopped
        _write_runs_archive(runs, output_path)
    finished_count = sum(run.is_finished for run in runs)
    print(f"{finished_count:,} of {format_count(len(runs), 'run')} finished.")
    print(f"Copy {output_path} back, and run: semibreve merge {output_path.name}")
    sys.exit(finished_count < len(runs) and not is_stopped)
