"""Partitioning runs into shards. One process trains a shard, so its runs share the start-up cost."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import batched

from semibreve.core.grouping import group_by
from semibreve.planning.run_config import MAX_MINUTES, Run

# A run with a longer time limit has a shard of its own: its start-up cost is negligible.
MAX_SHORT_MINUTES = 30
DEFAULT_SHARD_SIZE = 64


@dataclass(frozen=True)
class Shard:
    """Runs with equal resource requests, in training order. None of them depends on another."""

    name: str
    runs: tuple[Run, ...]
    #: The names of the shards that train these runs' dependencies.
    dependencies: tuple[str, ...]

    @property
    def minutes(self) -> int:
        """The time limit for training the runs sequentially."""
        return min(sum(run.config.minutes for run in self.runs), MAX_MINUTES)


def estimate_cost(run: Run) -> float:
    """Return the relative training time of `run`: its time limit, scaled by the clips that a step forwards."""
    config = run.config
    view_count = len(config.method.unlabelled_views)
    if view_count and not config.method.needs_distinct_views:
        # It makes a further pass, with a teacher or on perturbed inputs.
        view_count += 1
    return config.minutes * (1 + view_count * float(config.settings.get("unlabelled_ratio") or 1))


def count_local_slots(run: Run, core_count: int, gpu_count: int) -> int:
    """Return how many processes that train runs like `run` fit on one machine."""
    if gpu_count and run.config.settings["device"] != "cpu":
        return max(1, min(core_count, gpu_count * 100 // run.config.recipe.resources.gpu_percent))
    return max(1, core_count // int(run.config.settings["threads"] or 1))


def _get_depth(run: Run) -> int:
    """Return the length of the longest chain of dependencies below `run`."""
    return max((_get_depth(dependency) + 1 for dependency in run.get_dependencies()), default=0)


def _balance(runs: Sequence[Run], shard_count: int, shard_size: int) -> list[list[Run]]:
    """Assign the costliest remaining run to the least loaded shard with room. Each keeps the order of `runs`."""
    loads = [0.0] * min(shard_count, len(runs))
    run_counts = [0] * len(loads)
    shard_indices = {}
    for run in sorted(runs, key=estimate_cost, reverse=True):
        shard_indices[run.key] = shard_index = loads.index(min(loads))
        run_counts[shard_index] += 1
        loads[shard_index] += estimate_cost(run) if run_counts[shard_index] < shard_size else math.inf
    return list(group_by(runs, lambda run: shard_indices[run.key]).values())


def make_shards(
    runs: Sequence[Run],
    count_slots: Callable[[Run], int],
    *,
    shard_size: int = DEFAULT_SHARD_SIZE,
    get_partition: Callable[[Run], Hashable] = lambda _: None,
) -> list[Shard]:
    """Partition `runs` into shards of at most `shard_size` runs, and return those in priority order.

    The order is by seed, so that a suite that is stopped early leaves a usable table. `count_slots` returns how many
    shards like a run's can train concurrently. Runs share a shard only if `get_partition` is equal for them.
    """

    def get_group_key(run: Run) -> Hashable:
        config = run.config
        if config.minutes > MAX_SHORT_MINUTES:
            return run.key
        execution_settings = tuple(map(config.settings.get, ("device", "threads", "fine_tune")))
        return get_partition(run), _get_depth(run), config.recipe.resources, execution_settings

    run_lists = []
    for group in group_by(sorted(runs, key=lambda run: run.seed), get_group_key).values():
        slot_count = count_slots(group[0])
        round_count = math.ceil(len(group) / (slot_count * shard_size))
        for round_runs in batched(group, math.ceil(len(group) / round_count)):
            run_lists += _balance(round_runs, slot_count, shard_size)
    run_lists.sort(key=lambda run_list: run_list[0].seed)
    names = {run.key: str(index) for index, run_list in enumerate(run_lists, 1) for run in run_list}

    def make_shard(run_list: list[Run]) -> Shard:
        dependency_keys = {dependency.key for run in run_list for dependency in run.get_dependencies()}
        dependencies = sorted({names[key] for key in dependency_keys if key in names})
        return Shard(names[run_list[0].key], tuple(run_list), tuple(dependencies))

    return list(map(make_shard, run_lists))
