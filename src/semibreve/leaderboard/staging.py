"""Replaces `public/` with a site built in a staging directory, and preserves the user's files in it."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from semibreve.core.fs import lock_directory
from semibreve.core.paths import PUBLIC
from semibreve.records.locations import read_inventory

# The inventory may be corrupt, or from a build that wrote in place and was interrupted. These match what it omits.
GENERATED_NAME = re.compile(
    r"""(tables|cells|plots|examples)/[\w-]+-[0-9a-f]{16}
        (-[\w-]+)?
        \.(html|csv|md|tex|svg|wav|png)
    | (\w+/)?\..+\.[0-9a-f]{8}\.partial
    | \.lock""",
    re.VERBOSE,
)
UNKEYED_PAGE_NAME = re.compile(r"(methods|tracks|corpora)/[\w-]+\.html|(pending|paper|methods)\.html")
PAGE_SIGNATURE = " · Semibreve</title>".encode()


@contextmanager
def _lock_site() -> Iterator[Path]:
    """Take the site's write lock. Yields a work directory on the site's file system, outside what is uploaded."""
    site = PUBLIC.resolve()
    work_directory = site.with_name(f".{site.name}.build")
    with lock_directory(work_directory):
        (work_directory / ".gitignore").write_text("*\n")
        _clean_work_directory(work_directory)
        try:
            yield work_directory
        finally:
            _clean_work_directory(work_directory)


def _clean_work_directory(work_directory: Path) -> None:
    """Roll back a swap that stopped between its two renames, and delete the staging directories."""
    old = work_directory / "old"
    new = work_directory / "new"
    site = PUBLIC.resolve()
    if old.exists() and new.exists():
        if site.exists():
            _copy_user_files(old, site)
        else:
            old.rename(site)
    for directory in (old, new):
        if directory.exists():
            shutil.rmtree(directory)


def _link_or_copy(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copy2(source, destination)


def _copy_user_files(source: Path, destination: Path) -> None:
    """Copy the files that no build generated, such as `CNAME` or `.git`. No file in `destination` is replaced."""
    inventory = set(read_inventory(source).get("files", []))

    def is_skipped(path: Path) -> bool:
        name = path.relative_to(source).as_posix()
        if path.is_dir() and not path.is_symlink():
            return False
        if name in inventory or GENERATED_NAME.fullmatch(name) or os.path.lexists(destination / name):
            return True
        return bool(UNKEYED_PAGE_NAME.fullmatch(name)) and path.is_file() and PAGE_SIGNATURE in path.read_bytes()

    shutil.copytree(
        source,
        destination,
        symlinks=True,
        ignore=lambda directory, names: [name for name in names if is_skipped(Path(directory, name))],
        copy_function=_link_or_copy,
        dirs_exist_ok=True,
    )


@contextmanager
def stage_site() -> Iterator[Path]:
    """Yield an empty directory, which replaces `public/` if the block succeeds. A `public` symlink is followed."""
    with _lock_site() as work_directory:
        new = work_directory / "new"
        site = PUBLIC.resolve()
        new.mkdir()
        yield new
        if site.exists():
            _copy_user_files(site, new)
            site.rename(work_directory / "old")
        new.rename(site)
