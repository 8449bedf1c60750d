"""GPU discovery and allocation, without importing torch."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, takewhile

from semibreve.core.commands import read_command_output
from semibreve.core.fs import slugify
from semibreve.core.paths import CACHE

VISIBLE_DEVICES_VARIABLE = "CUDA_VISIBLE_DEVICES"


def get_visible_gpus() -> list[str]:
    """Return the CUDA identifiers (indices or UUIDs) of the GPUs that are visible to this process."""
    if VISIBLE_DEVICES_VARIABLE not in os.environ:
        return read_command_output("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader").split()
    # CUDA truncates the list at the first invalid identifier, such as -1.
    identifiers = (identifier.strip() for identifier in os.environ[VISIBLE_DEVICES_VARIABLE].split(","))
    return list(
        takewhile(lambda identifier: identifier.isdecimal() or identifier.startswith(("GPU-", "MIG-")), identifiers)
    )


@contextmanager
def reserve_gpu() -> Iterator[int]:
    """Lock a slot on the visible GPU with the fewest runs from this working directory, and yield its index."""
    import filelock

    gpus = get_visible_gpus()
    if len(gpus) < 2:
        yield 0
        return
    directory = CACHE / "gpus" / slugify(platform.node())
    directory.mkdir(parents=True, exist_ok=True)
    for slot_index in count():
        for device_index, gpu in enumerate(gpus):
            try:
                lock = filelock.FileLock(directory / f"{slugify(gpu)}.{slot_index}").acquire(blocking=False)
            except filelock.Timeout:
                continue
            with lock:
                yield device_index
            return
