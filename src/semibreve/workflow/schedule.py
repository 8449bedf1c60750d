"""The Snakemake rules' callbacks: inputs, priorities, resources and containers, all derived from a `Plan`.

Rules declare only marker files in the plan's directory as outputs. Snakemake deletes the outputs of a job that fails or
appears outdated, so results are never declared: run keys determine what is finished, and the DAG omits finished steps.
"""

__lazy_modules__ = ["semibreve.records.io", "semibreve.leaderboard.site"]

import logging
import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from snakemake.settings.types import DeploymentMethod

from semibreve.core.config import parse_setting
from semibreve.core.devices import get_visible_gpus
from semibreve.core.errors import SemibreveError, make_unknown_name_error, report_errors, resolve_name
from semibreve.core.formatting import format_count
from semibreve.core.paths import PACKAGE
from semibreve.execution.options import OPTION_ANNOTATIONS, WorkerOptions
from semibreve.execution.progress import ProgressDisplay
from semibreve.leaderboard.site import write_site
from semibreve.pipeline import has_features
from semibreve.planning.run_config import MAX_MINUTES, Run
from semibreve.planning.shards import DEFAULT_SHARD_SIZE, Shard, count_local_slots
from semibreve.planning.suites import plan_suite
from semibreve.records.io import read_published_keys
from semibreve.records.locations import is_leaderboard_current
from semibreve.workflow import reports
from semibreve.workflow.images import choose_image
from semibreve.workflow.mounts import format_mount_arguments
from semibreve.workflow.plans import (
    PLANS_DIRECTORY,
    Plan,
    get_features_job_name,
    load_plan,
    make_plan,
)
from semibreve.workflow.slurm import GpuPlacement, choose_gpu_placement, read_partitions
from semibreve.workflow.terminal import TerminalFilter

CONFIG_KEYS = (
    "suite",
    "device",
    "skip",
    "image",
    "base_image",
    "builder",
    "pip_options",
    "shard_size",
    *OPTION_ANNOTATIONS,
)
# A short job starts sooner on a cluster.
CLUSTER_SHARD_SIZE = 16
LAUNCHER_PATH = PACKAGE / "workflow" / "launch.py"

log = logging.getLogger(__name__)


def get_marker_path(step: str, job: str = "all", plan: str = "{plan}") -> str:
    return f"{PLANS_DIRECTORY}/{plan}/{step}/{job}"


class Scheduler:
    """The main process creates the plan. A cluster job parses the Snakefile again, and loads it by `wildcards.plan`."""

    def __init__(self, workflow: Any, config: Mapping[str, object]) -> None:
        self.workflow = workflow
        self.plans: dict[str, Plan] = {}
        deployment = workflow.deployment_settings
        self.uses_containers = DeploymentMethod.APPTAINER in deployment.deployment_method
        self.host_command = shlex.join([sys.executable, "-P", "-m", "semibreve.workflow.jobs"])
        self.container_command = (
            shlex.join(["python", "-I", str(LAUNCHER_PATH)]) if self.uses_containers else self.host_command
        )
        self.gpus = get_visible_gpus()
        if self.gpus and "gpu_percent" not in workflow.global_resources:
            workflow.register_resource("gpu_percent", 100 * len(self.gpus))
        self.targets: list[str] = []
        self.requested_partition: str | None = None
        if workflow.is_main_process:
            with report_errors():
                self.plan = self._make_plan({key: str(value) for key, value in config.items()})
                raw_shard_size = config.get("shard_size")
                self.shard_size = (
                    None if raw_shard_size is None else parse_setting("shard_size", "Count", raw_shard_size)
                )
                if self.uses_containers:
                    deployment.apptainer_args += f" {format_mount_arguments(self.plan)}"
            self.terminal_filter = TerminalFilter(workflow)
            self.terminal_filter.install()
            has_work = bool(self.plan.unfinished_runs) or not is_leaderboard_current(self.plan.runs)
            self.targets = [get_marker_path("render", plan=self.plan.name)] if has_work else []

    def _make_plan(self, config: dict[str, str]) -> Plan:
        for key in config.keys() - set(CONFIG_KEYS):
            raise make_unknown_name_error("--config key", key, CONFIG_KEYS)
        if "image" in config and not self.uses_containers:
            raise SemibreveError(f"image={config['image']!r} has no effect without --use-singularity. Add that flag.")
        overrides = {"device": config["device"]} if "device" in config else {}
        runs = plan_suite(config.get("suite", "demo"), overrides)
        skips_published = "skip" in config and resolve_name("skip", config["skip"], ["published"])
        image = choose_image(config) if self.uses_containers else None
        plan = make_plan(runs, image, read_published_keys() if skips_published else (), WorkerOptions.parse(config))
        if not skips_published and plan.unfinished_runs:
            published_keys = read_published_keys()
            if published_count := sum(run.key in published_keys for run in plan.unfinished_runs.values()):
                log.info(
                    "%d of the runs to train are published. To use those, add --config skip=published.", published_count
                )
        return plan

    @cached_property
    def sharded_plan(self) -> Plan:
        """Made on first use: Snakemake selects its executor after it has parsed the Snakefile."""
        if self._submits_jobs:
            plan = self.plan.with_shards(lambda _: 1, int(self.shard_size or CLUSTER_SHARD_SIZE))
        else:
            core_count = self.workflow.resource_settings.cores or 1
            plan = self.plan.with_shards(
                lambda run: count_local_slots(run, core_count, len(self.gpus)),
                int(self.shard_size or DEFAULT_SHARD_SIZE),
            )
        # Commands such as `--dag` have no execution settings.
        return replace(plan, attempt_count=1 + getattr(self.workflow.execution_settings, "retries", 0))

    def _get_plan(self, wildcards: Any) -> Plan:
        if self.workflow.is_main_process:
            return self.sharded_plan
        if wildcards.plan not in self.plans:
            self.plans[wildcards.plan] = load_plan(wildcards.plan)
        return self.plans[wildcards.plan]

    def _get_shard(self, wildcards: Any) -> Shard:
        return self._get_plan(wildcards).shards[wildcards.job]

    def _get_run(self, wildcards: Any) -> Run:
        """Return the shard's first run. All of its runs request the same resources."""
        return self._get_shard(wildcards).runs[0]

    # Inputs. A cluster job is submitted only after its inputs exist, so it declares none.

    def _get_marker_paths(self, step: str, *jobs: str, is_required: bool = True) -> list[str]:
        return [get_marker_path(step, job, self.plan.name) for job in jobs] if is_required and self.targets else []

    @cached_property
    def _image_inputs(self) -> list[str]:
        return self._get_marker_paths(
            "image", "all", is_required=bool(self.targets and self.plan.image and self.plan.image.needs_build)
        )

    def get_features_inputs(self, wildcards: Any) -> list[str]:
        plan = self._get_plan(wildcards)
        return self._image_inputs + self._get_marker_paths(
            "fetch", wildcards.job, is_required=wildcards.job in plan.unfetched_jobs
        )

    def get_splits_inputs(self, wildcards: Any) -> list[str]:
        run_config = self._get_plan(wildcards).runs_by_features_job[wildcards.job][0].config
        return self._get_marker_paths("features", wildcards.job, is_required=not has_features(run_config))

    def get_train_inputs(self, wildcards: Any) -> list[str]:
        features_job = get_features_job_name(self._get_run(wildcards))
        return (
            self._image_inputs
            + self._get_marker_paths("splits", features_job)
            + self._get_marker_paths("train", *self._get_shard(wildcards).dependencies)
        )

    def get_render_inputs(self, wildcards: Any) -> list[str]:
        return self._get_marker_paths("train", *self._get_plan(wildcards).shards)

    # Priorities

    #: Above any training job's, so that no dataset waits for every seed of the one that was prepared first.
    preparation_priority = 2**31

    def get_priority(self, wildcards: Any) -> int:
        return len(self._get_plan(wildcards).shards) - int(wildcards.job)

    # Resources

    def configure_partition(self, rule_name: str) -> None:
        """Call after the rule is defined: declaring `slurm_partition` in it would override `--default-resources`."""
        resources = self.workflow.get_rule(rule_name).resources
        if "slurm_partition" in resources:
            self.requested_partition = str(resources["slurm_partition"].raw).strip("'\"")
        else:
            resources["slurm_partition"] = self._get_partition

    @cached_property
    def _gpu_placement(self) -> GpuPlacement:
        placement = choose_gpu_placement(read_partitions(), self.requested_partition)
        # Given a file of partition limits, the Slurm plugin chooses a partition from the job's resources.
        partition_config = getattr(self.workflow.executor_settings, "partition_config", None)
        if partition_config or os.environ.get("SNAKEMAKE_SLURM_PARTITIONS"):
            return GpuPlacement(placement.has_gpus)
        return placement

    def _get_partition(self, wildcards: Any) -> str | None:
        return self._gpu_placement.partition if self._submits_jobs and self._uses_gpu(wildcards) else None

    @cached_property
    def _has_gpus(self) -> bool:
        return self._gpu_placement.has_gpus if self._submits_jobs else bool(self.gpus)

    @property
    def _submits_jobs(self) -> bool:
        return bool(self.targets) and not self.workflow.local_exec

    def _uses_gpu(self, wildcards: Any) -> bool:
        device = self._get_run(wildcards).config.settings["device"]
        return device == "cuda" or (device == "auto" and self._has_gpus)

    def get_thread_count(self, wildcards: Any) -> object:
        return 1 if self._uses_gpu(wildcards) else self._get_run(wildcards).config.settings["threads"]

    def get_memory_mb(self, wildcards: Any, attempt: int) -> int:
        stream_count = min(self._get_plan(wildcards).options.streams, len(self._get_shard(wildcards).runs))
        return self._get_run(wildcards).config.recipe.resources.megabytes * stream_count * attempt

    def get_runtime_minutes(self, wildcards: Any, attempt: int) -> int:
        return min(self._get_shard(wildcards).minutes * attempt, MAX_MINUTES)

    def get_slurm_gres(self, wildcards: Any) -> str:
        return "gpu:1" if self._submits_jobs and self._uses_gpu(wildcards) else ""

    def get_gpu_percent(self, wildcards: Any) -> int:
        shares_local_gpu = not self._submits_jobs and self._uses_gpu(wildcards)
        return self._get_run(wildcards).config.recipe.resources.gpu_percent if shares_local_gpu else 0

    def get_image(self, wildcards: Any) -> str | None:
        image = self._get_plan(wildcards).image
        deployment = self.workflow.deployment_settings
        # Decided on the node that runs the job: a login node's GPUs may differ from a compute node's.
        if self.gpus and not self._submits_jobs and "--nv" not in deployment.apptainer_args.split():
            deployment.apptainer_args += " --nv"
        return image.location if image and not self._needs_host(wildcards) else None

    def _needs_host(self, wildcards: Any) -> bool:
        """A pretrained encoder's library and weights are on the host. A frozen one's head trains in the container."""
        plan = self._get_plan(wildcards)
        if wildcards.job in plan.shards:
            return bool(self._get_run(wildcards).config.settings.get("fine_tune"))
        return bool(plan.runs_by_features_job[wildcards.job][0].config.settings.get("encoder"))

    def get_command(self, wildcards: Any) -> str:
        return self.host_command if self._needs_host(wildcards) else self.container_command

    # Hooks

    def handle_start(self) -> None:
        with report_errors():
            self.sharded_plan.save()
        self.terminal_filter.has_started = True
        self.progress = ProgressDisplay(self.plan.unfinished_runs.values(), self.plan.events_directory)
        self.progress.start()
        if self.plan.unfinished_runs:
            log_path = os.path.relpath(self.workflow.logger_manager.get_logfile()[-1])
            log.info("Training %s. Snakemake's log: %s", format_count(len(self.plan.unfinished_runs), "run"), log_path)

    def handle_success(self) -> None:
        self.progress.stop()
        # An invocation can end before `render`, as with `--until features`.
        if all(map(os.path.exists, self.targets)):
            print(reports.format_summary())
        shutil.rmtree(self.plan.directory, ignore_errors=True)

    def handle_error(self) -> None:
        """Build the leaderboard here, because Snakemake skips `render` after a failed run."""
        self.progress.stop()
        with report_errors():
            write_site(self.plan.runs)
        print(reports.format_summary())
        print(reports.format_failures(self.plan), file=sys.stderr)
        shutil.rmtree(self.plan.directory, ignore_errors=True)
