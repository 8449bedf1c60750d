"""Choosing the Slurm partition for GPU jobs. Without one, the executor plugin submits to the default partition."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from semibreve.core.commands import read_command_output
from semibreve.planning.run_config import MAX_MINUTES


@dataclass(frozen=True)
class Partition:
    """One line of `sinfo`. A partition has a line for each node type."""

    name: str
    is_default: bool
    is_up: bool
    max_minutes: float
    has_gpus: bool


@dataclass(frozen=True)
class GpuPlacement:
    #: Whether a job can be allocated a GPU.
    has_gpus: bool
    #: The partition to submit GPU jobs to. None keeps the user's choice, or the cluster's default.
    partition: str | None = None


def _parse_time_limit(text: str) -> float:
    """Convert `[[days-]hours:]minutes:seconds` to minutes. Any other value, such as `infinite`, is no limit."""
    if not (match := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):\d+", text)):
        return math.inf
    days, hours, minutes = map(int, match.groups("0"))
    return (days * 24 + hours) * 60 + minutes


def read_partitions() -> list[Partition]:
    """Return the partitions that `sinfo` shows this user. It marks the default one with an asterisk."""
    output = read_command_output("sinfo", "--noheader", "--format=%P %a %l %G")
    return [
        Partition(
            name=name.removesuffix("*"),
            is_default=name.endswith("*"),
            is_up=availability == "up",
            max_minutes=_parse_time_limit(time_limit),
            has_gpus=bool(re.search(r"(^|,)gpu\b", generic_resources)),
        )
        for name, availability, time_limit, generic_resources in re.findall(r"(?m)^(\S+) (\S+) (\S+) (\S+)", output)
    ]


def choose_gpu_placement(partitions: Sequence[Partition], requested_partition: str | None) -> GpuPlacement:
    """Keep `requested_partition` (a name, or a comma-separated list), or else find a partition that has GPUs.

    That is the default partition if it has any, and otherwise the first that allows the longest job we submit.
    """
    if requested_partition:
        requested = [partition for partition in partitions if partition.name in requested_partition.split(",")]
        return GpuPlacement(any(partition.has_gpus for partition in requested or partitions))
    candidates = [partition for partition in partitions if partition.has_gpus and partition.is_up]
    if not candidates or any(partition.is_default for partition in candidates):
        return GpuPlacement(bool(candidates))
    return GpuPlacement(True, max(candidates, key=lambda partition: min(partition.max_minutes, MAX_MINUTES)).name)
