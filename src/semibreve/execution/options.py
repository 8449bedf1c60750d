"""The options of a worker. They are not part of a run's key."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from semibreve.core.config import parse_setting
from semibreve.core.errors import SemibreveError
from semibreve.planning.run_config import Run

#: The type of each option that a user sets.
OPTION_ANNOTATIONS = {"timeout": "Positive", "streams": "Count", "compile": "bool"}
# torch has 32 streams for a device, and hands them out in rotation.
MAX_STREAM_COUNT = 16


@dataclass(frozen=True)
class WorkerOptions:
    #: The seconds without progress after which a run is killed. None selects the run's time limit.
    timeout: float | None = None
    #: The number of runs that a process interleaves, each on its own CUDA stream.
    streams: int = 1
    #: Whether networks are compiled with `torch.compile`.
    compile: bool = False
    #: The name of the container image, for the records.
    image: str | None = None
    #: The keys of the runs whose model another run loads.
    dependency_keys: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, raw_values: Mapping[str, object]) -> WorkerOptions:
        """Read the options in `OPTION_ANNOTATIONS` from `raw_values`, and ignore its other items."""
        values: dict[str, Any] = {
            name: parse_setting(name, annotation, raw_values[name])
            for name, annotation in OPTION_ANNOTATIONS.items()
            if raw_values.get(name) is not None
        }
        if values.get("streams", 1) > MAX_STREAM_COUNT:
            raise SemibreveError(f"streams must be at most {MAX_STREAM_COUNT}, not {values['streams']}.")
        return cls(**values)

    def for_runs(self, runs: Iterable[Run]) -> WorkerOptions:
        """Return a copy with the `dependency_keys` of `runs`."""
        return replace(self, dependency_keys=frozenset(other.key for run in runs for other in run.get_dependencies()))
