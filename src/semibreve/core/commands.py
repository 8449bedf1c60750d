"""Querying external programs."""

import shutil
import subprocess


def read_command_output(*command: str) -> str:
    """Return the program's standard output, or an empty string if it is absent or fails."""
    if not shutil.which(command[0]):
        return ""
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return "" if result.returncode else result.stdout
