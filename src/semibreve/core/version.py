"""The package's version, and the commit that it was checked out or installed from."""

import json
import subprocess
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from semibreve.core.paths import PACKAGE

# The build reads this line.
__version__ = "0.1.0.dev0"


def find_commit(package_directory: Path) -> str | None:
    """The commit of the checkout or pip git install that holds `package_directory`, if there is one."""
    # Naming the git directory stops git from searching upwards into an unrelated repository.
    git_directory = package_directory.parents[1] / ".git"
    if package_directory.parent.name == "src" and git_directory.exists():
        command = ["git", f"--git-dir={git_directory}", "rev-parse", "--verify", "HEAD"]
        try:
            return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
        except (OSError, subprocess.SubprocessError):
            return None
    for distribution in distributions(name="semibreve", path=[str(package_directory.parent)]):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if commit := origin.get("vcs_info", {}).get("commit_id"):
            return str(commit)
    return None


@cache
def get_package_versions() -> dict[str, str]:
    """Return the `semibreve` and, if known, `commit` fields of a record's `versions`."""
    commit = find_commit(PACKAGE)
    return {"semibreve": __version__} | ({"commit": commit} if commit else {})
