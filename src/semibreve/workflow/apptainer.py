"""The installed Apptainer or Singularity: its supported options, and the temporary directory for a build."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from semibreve.core.commands import read_command_output

REQUIRED_FREE_GIGABYTES = 30
SYSTEM_TEMPORARY_DIRECTORIES = ("/tmp", "/var/tmp")
# As `stat --file-system` names them. They lack the user namespace support that an unprivileged build needs.
NETWORK_FILE_SYSTEMS = {"nfs", "lustre", "gpfs", "panfs", "fhgfs", "ceph", "afs", "cifs", "smb2", "fuse", "fuseblk"}
# SingularityCE reads only its own prefix.
VARIABLE_PREFIXES = ("APPTAINER", "SINGULARITY")


@dataclass(frozen=True)
class Runtime:
    path: str
    #: `apptainer`, `singularity` or `singularity-ce`. Apptainer also installs a `singularity` executable.
    product: str
    #: (major, minor). Empty if the output of `--version` cannot be parsed.
    version: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.path} ({self.product} {'.'.join(map(str, self.version))})" if self.version else self.path

    @property
    def is_supported(self) -> bool:
        """Jobs need `--mount`, which every Apptainer has, and Singularity from 3.9."""
        return self.product == "apptainer" or not self.version or self.version >= (3, 9)

    @property
    def build_options(self) -> list[str]:
        """Select the fastest gzip level where possible: the default takes several times as long."""
        has_mksquashfs_args = self.product == "apptainer" and self.version >= (1, 4)
        return ["--mksquashfs-args=-Xcompression-level 1"] if has_mksquashfs_args else []


def find_runtime() -> Runtime | None:
    if not (path := shutil.which("apptainer") or shutil.which("singularity")):
        return None
    match = re.search(r"(\S+) version (\d+)\.(\d+)", read_command_output(path, "--version"))
    return Runtime(path, match[1].lower(), (int(match[2]), int(match[3]))) if match else Runtime(path, "", ())


def _is_local_directory(directory: str) -> bool:
    file_system = read_command_output("stat", "--file-system", "--format=%T", "--", directory).strip()
    return os.access(directory, os.W_OK) and file_system not in NETWORK_FILE_SYSTEMS


def choose_temporary_directory(context_directory: Path) -> str:
    """Return `TMPDIR` if it is local. Otherwise the first local directory with enough free space, or with the most."""
    if (user_directory := os.environ.get("TMPDIR")) and _is_local_directory(user_directory):
        return os.path.abspath(user_directory)
    return max(
        filter(_is_local_directory, [*SYSTEM_TEMPORARY_DIRECTORIES, str(context_directory)]),
        key=lambda directory: min(shutil.disk_usage(directory).free // 10**9, REQUIRED_FREE_GIGABYTES),
        default=tempfile.gettempdir(),
    )


@contextmanager
def open_build_environment(context_directory: Path) -> Iterator[dict[str, str]]:
    """Yield the environment for `apptainer build`. The user's own variables take precedence, under either prefix."""
    environment = dict(os.environ)

    def get_user_value(name: str) -> str | None:
        return next(filter(None, (os.environ.get(f"{prefix}_{name}") for prefix in VARIABLE_PREFIXES)), None)

    with ExitStack() as stack:
        directory = get_user_value("TMPDIR") or stack.enter_context(
            tempfile.TemporaryDirectory(
                prefix="semibreve-build-", dir=choose_temporary_directory(context_directory), ignore_cleanup_errors=True
            )
        )
        for prefix in VARIABLE_PREFIXES:
            environment[f"{prefix}_TMPDIR"] = os.path.abspath(directory)
            environment[f"{prefix}_DISABLE_CACHE"] = get_user_value("DISABLE_CACHE") or "true"
        yield environment
