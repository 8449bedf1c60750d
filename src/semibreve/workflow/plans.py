"""The plan of one Snakemake invocation. Its jobs load it from disk, so that all of them see the same runs."""

import pickle
import secrets
from collections.abc import Callable, Container
from dataclasses import dataclass, field, replace
from pathlib import Path

from semibreve.core.fs import atomic_write, slugify
from semibreve.core.grouping import group_by
from semibreve.execution.options import WorkerOptions
from semibreve.planning.run_config import Run, get_runs_to_train
from semibreve.planning.shards import DEFAULT_SHARD_SIZE, Shard, make_shards
from semibreve.workflow.images import Image

PLANS_DIRECTORY = Path(".snakemake", "semibreve")


def get_features_job_name(run: Run) -> str:
    return f"{slugify(run.config.dataset.name)}-{run.config.features_directory.name}"


@dataclass(frozen=True)
class Plan:
    runs: list[Run]
    #: The runs that remain to be trained, by key.
    unfinished_runs: dict[str, Run]
    #: The same runs, by the name of the job that prepares their features.
    runs_by_features_job: dict[str, list[Run]]
    #: The features jobs whose corpus has no local copy yet.
    unfetched_jobs: set[str]
    image: Image | None
    options: WorkerOptions
    #: The training jobs by name, in priority order.
    shards: dict[str, Shard] = field(default_factory=dict)
    #: How many times Snakemake tries a job.
    attempt_count: int = 1
    name: str = field(default_factory=lambda: secrets.token_hex(4))

    @property
    def directory(self) -> Path:
        return PLANS_DIRECTORY / self.name

    @property
    def events_directory(self) -> Path:
        return self.directory / "events"

    def with_shards(self, count_slots: Callable[[Run], int], shard_size: int = DEFAULT_SHARD_SIZE) -> Plan:
        """A shard has one features job, so that a dataset that cannot be prepared blocks no other."""
        runs = list(self.unfinished_runs.values())
        shards = make_shards(runs, count_slots, shard_size=shard_size, get_partition=get_features_job_name)
        return replace(self, shards={shard.name: shard for shard in shards})

    def save(self) -> None:
        with atomic_write(self.directory / "plan.pickle") as file:
            pickle.dump(self, file)


def make_plan(
    runs: list[Run], image: Image | None, skipped_keys: Container[str] = (), options: WorkerOptions | None = None
) -> Plan:
    """Plan the jobs for the unfinished `runs`. A run in `skipped_keys` is trained only as another's dependency."""
    unfinished_runs = {run.key: run for run in get_runs_to_train(runs, skipped_keys)}
    runs_by_features_job = group_by(unfinished_runs.values(), get_features_job_name)
    unfetched_jobs = {job for job, (run, *_) in runs_by_features_job.items() if not run.config.dataset.clip_index}
    options = replace(options or WorkerOptions(), image=image.name if image else None)
    return Plan(
        runs, unfinished_runs, runs_by_features_job, unfetched_jobs, image, options.for_runs(unfinished_runs.values())
    )


def load_plan(name: str) -> Plan:
    plan: Plan = pickle.loads((PLANS_DIRECTORY / name / "plan.pickle").read_bytes())
    return plan
