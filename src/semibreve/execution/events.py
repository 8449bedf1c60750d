"""A shard's event file. The worker appends to it, and its supervisor and the progress display follow it.

A file reaches the terminal from a container or a cluster node alike.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Event:
    #: "finish" and "fail" end a run. "message" is a log record for the user.
    kind: Literal["start", "step", "finish", "fail", "message"]
    #: The run's key, or empty for a message.
    key: str = ""
    #: A finished run's score, a failed run's error, or the message.
    text: str = ""
    #: A finished run's wall time in this process.
    seconds: float = 0
    step: int = 0
    step_count: int = 0
    loss: float | None = None


def append_event(path: Path, event: Event) -> None:
    with path.open("a", encoding="ascii") as file:
        file.write(json.dumps(vars(event)) + "\n")


class EventReader:
    """Follows an event file, from the byte `offset`."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path = path
        self.offset = offset

    def read_events(self) -> list[Event]:
        """Return the complete events that were appended since the last call."""
        with self.path.open("rb") as file:
            file.seek(self.offset)
            lines = [line for line in file if line.endswith(b"\n")]
        self.offset += sum(map(len, lines))
        # A process that was killed during a write leaves a fragment before the next event.
        return [Event(**json.loads(line[line.rindex(b'{"kind": ') :])) for line in lines]
