"""Temporary workspaces for the trial runs of `semibreve check` and `semibreve estimate`."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from semibreve.core.errors import INTERRUPTS, SemibreveError
from semibreve.core.paths import CACHE, LOG, RUNS, Workspace
from semibreve.core.plugins import find_plugin_files
from semibreve.core.watchdog import monitor_process
from semibreve.execution.failures import describe_failure

PLUGIN_KINDS = ("methods", "networks", "augmentations")


@contextmanager
def open_trial_workspace() -> Iterator[Workspace]:
    """Yield a temporary workspace. Any failure in the block is raised as a `SemibreveError` at the plugin's line."""
    with tempfile.TemporaryDirectory() as directory, monitor_process(Path(directory, LOG)):
        try:
            yield Workspace(Path(directory, RUNS), Path(directory, CACHE))
        except (*INTERRUPTS, BrokenPipeError):
            raise
        except BaseException as error:
            plugin_modules = {kind: find_plugin_files(kind) for kind in PLUGIN_KINDS}
            raise SemibreveError(describe_failure(error, plugin_modules)) from None
