"""Finds the web address of the repository that a leaderboard is built from."""

import os
import re
import subprocess
from importlib.metadata import PackageNotFoundError, metadata
from pathlib import Path

# An SSH remote's host may be an alias, or serve no web pages, so only these hosts are converted to HTTPS.
SSH_REMOTE = re.compile(r"(?:ssh://)?git@(?P<host>github\.com|gitlab\.com|codeberg\.org)[:/](?P<path>[\w./~-]+)")
HTTPS_REMOTE = re.compile(r"https://(?:[^/]*@)?(?P<host>[\w.-]+(?::\d+)?)/(?P<path>[\w./~-]+)")
SOURCE_LABELS = {"source", "repository", "sourcecode"}


def parse_remote(remote: str) -> str | None:
    """The web address of the git remote `remote`, without its credentials. None if it has none."""
    match = HTTPS_REMOTE.fullmatch(remote) or SSH_REMOTE.fullmatch(remote)
    return f"https://{match['host']}/{match['path'].strip('/').removesuffix('.git')}" if match else None


def _read_origin() -> str:
    # Naming the git directory stops git from searching upwards into an unrelated repository.
    if not Path(".git").exists():
        return ""
    command = ["git", "--git-dir=.git", "config", "--get", "remote.origin.url"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=False, timeout=10).stdout.strip()
    except OSError, subprocess.SubprocessError, UnicodeError:
        return ""


def _read_package_url() -> str:
    try:
        entries = metadata("semibreve").get_all("Project-URL") or []
    except PackageNotFoundError:
        return ""
    pairs = (entry.partition(",") for entry in entries)
    return next((url.strip() for label, _, url in pairs if re.sub(r"\W", "", label).lower() in SOURCE_LABELS), "")


def find_repository_url() -> str | None:
    """The address that GitHub Actions or GitLab CI gives, or else the `origin` remote's, or else the package's."""
    github_url = f"{os.environ.get('GITHUB_SERVER_URL', '')}/{os.environ.get('GITHUB_REPOSITORY', '')}"
    return (
        parse_remote(github_url)
        or parse_remote(os.environ.get("CI_PROJECT_URL", ""))
        or parse_remote(_read_origin())
        or parse_remote(_read_package_url())
    )
