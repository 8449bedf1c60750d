"""The entry point of one workflow job: `python -m semibreve.workflow.jobs STEP PLAN [JOB [ATTEMPT]]`."""

__lazy_modules__ = ["semibreve.leaderboard.site", "semibreve.workflow.builders"]

import gc
import os
import sys
import threading

from tqdm import tqdm

from semibreve import pipeline
from semibreve.core.errors import report_errors
from semibreve.data.copies import fetch_corpus
from semibreve.execution.supervisor import Supervisor
from semibreve.leaderboard.site import write_site
from semibreve.planning.shards import Shard
from semibreve.workflow.builders import build_image
from semibreve.workflow.plans import Plan, load_plan


def _train_shard(plan: Plan, shard: Shard, attempt: int) -> None:
    Supervisor(plan.events_directory / shard.name, plan.options).train_shard(shard.runs)
    # A failed job blocks its dependent shards, although most of their runs have a finished teacher.
    has_dependents = any(shard.name in other.dependencies for other in plan.shards.values())
    if not all(run.is_finished for run in shard.runs) and (attempt < plan.attempt_count or not has_dependents):
        sys.exit(1)


def main() -> None:
    step, plan_name, *job_names = sys.argv[1:]
    # tqdm's default lock is a system semaphore, which `os._exit` below would leak with a warning.
    tqdm.set_lock(threading.RLock())
    # A job is mostly imports, during which frequent collections find no garbage.
    gc.set_threshold(50_000)
    with report_errors():
        plan = load_plan(plan_name)
        match step:
            case "image" if plan.image:
                build_image(plan.image)
            case "fetch":
                fetch_corpus(plan.runs_by_features_job[job_names[0]][0].config.dataset.origin)
            case "features":
                pipeline.prepare_features(plan.runs_by_features_job[job_names[0]][0].config)
            case "splits":
                pipeline.prepare_splits(plan.runs_by_features_job[job_names[0]])
            case "train":
                _train_shard(plan, plan.shards[job_names[0]], int(job_names[1]))
            case "render":
                if not all(run.is_finished for run in plan.unfinished_runs.values()):
                    # The workflow's error handler lists them, and builds the leaderboard.
                    sys.exit(1)
                write_site(plan.runs)
    # All outputs are on disk. Skip interpreter shutdown, in which torch's teardown costs each job 0.5 s.
    sys.stdout.flush()
    os._exit(0)


if __name__ == "__main__":
    main()
