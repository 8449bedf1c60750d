"""Resumable download and safe extraction of an archive."""

import codecs
import logging
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from itertools import chain
from pathlib import Path

import requests
import tenacity
from tqdm import tqdm

from semibreve.core.errors import SemibreveError
from semibreve.core.fs import hash_file
from semibreve.core.version import __version__
from semibreve.data.corpus import Archive

MAX_BYTES = 100 * 10**9
MAX_MEMBERS = 2_000_000
MAX_RETRIES_WITHOUT_PROGRESS = 5
INITIAL_BACKOFF_SECONDS = 0.5
TIMEOUT_SECONDS = 30
# Kept small, because a dropped connection loses the block in transit.
BLOCK_BYTES = 1 << 13

# Zenodo answers 403 to the default User-Agent of `requests`.
USER_AGENT = f"semibreve/{__version__}"

log = logging.getLogger(__name__)


def _matches_checksum(path: Path, checksum: str) -> bool:
    algorithm, _, expected = checksum.partition(":")
    return path.is_file() and hash_file(path, algorithm) == expected


def _is_html(first_block: bytes, content_type: str) -> bool:
    """The body must be markup too, because some servers send every file as `text/html`."""
    start = first_block.removeprefix(codecs.BOM_UTF8).lstrip().lower()
    return start.startswith(b"<") and ("html" in content_type.lower() or b"html" in start)


def _resume_download(url: str, partial_path: Path) -> None:
    offset = partial_path.stat().st_size
    headers = {"Accept-Encoding": "identity", "User-Agent": USER_AGENT}
    if offset:
        headers["Range"] = f"bytes={offset}-"
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if offset and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return
        response.raise_for_status()
        if response.status_code != HTTPStatus.PARTIAL_CONTENT:
            offset = 0
        blocks = response.iter_content(BLOCK_BYTES)
        first_block = next(blocks, b"")
        if not offset and _is_html(first_block, response.headers.get("Content-Type", "")):
            if not partial_path.stat().st_size:
                partial_path.unlink()
            raise SemibreveError(
                f"{response.url} returned an HTML page, not an archive. The file may have moved, or may need a login."
            )
        total_bytes = offset + int(response.headers.get("Content-Length", 0))
        with (
            partial_path.open("ab" if offset else "wb") as file,
            tqdm(
                initial=offset, total=total_bytes or None, unit="B", unit_scale=True, desc="Download", disable=None
            ) as progress_bar,
        ):
            for block in chain([first_block], blocks):
                progress_bar.update(file.write(block))
                if max(total_bytes, file.tell()) > MAX_BYTES:
                    partial_path.unlink()
                    raise SemibreveError(f"the download exceeds the limit of {MAX_BYTES // 10**9} GB.")


def _is_transient(error: BaseException) -> bool:
    if isinstance(error, requests.HTTPError) and error.response is not None:
        status = error.response.status_code
        return status >= HTTPStatus.INTERNAL_SERVER_ERROR or status == HTTPStatus.TOO_MANY_REQUESTS
    return isinstance(error, requests.RequestException)


def _download_with_retries(url: str, partial_path: Path) -> None:
    """Resume after transient errors with exponential backoff. The retry count resets whenever new bytes arrive."""
    partial_path.touch()
    max_size = partial_path.stat().st_size
    retries_without_progress = 0

    def compute_backoff(_: tenacity.RetryCallState) -> float:
        nonlocal max_size, retries_without_progress
        size = partial_path.stat().st_size
        retries_without_progress = 0 if size > max_size else retries_without_progress + 1
        max_size = max(max_size, size)
        return INITIAL_BACKOFF_SECONDS * 2.0 ** (retries_without_progress - 1)

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=compute_backoff,
        stop=lambda _: retries_without_progress >= MAX_RETRIES_WITHOUT_PROGRESS,
        reraise=True,
    )
    try:
        retrying(_resume_download, url, partial_path)
    except requests.HTTPError as error:
        raise SemibreveError(f"the server returned {error}.") from None
    except requests.RequestException as error:
        raise SemibreveError(f"the connection failed ({type(error).__name__}). Repeat the command to resume.") from None


def download_archive(archive: Archive, path: Path) -> None:
    """Download `archive` to `path` and verify its checksum, resuming any partial download."""
    if path.exists():
        return
    log.info("Downloading %s", archive.url)
    partial_path = path.with_suffix(".download")
    is_resumed = partial_path.exists() and partial_path.stat().st_size > 0
    _download_with_retries(archive.url, partial_path)
    if archive.checksum and not _matches_checksum(partial_path, archive.checksum):
        partial_path.unlink()
        if is_resumed:
            download_archive(archive, path)
            return
        raise SemibreveError(f"the archive's checksum does not match {archive.checksum}.")
    partial_path.replace(path)


def _validate_members[Member](members: Iterable[tuple[Member, str, int]]) -> Iterator[Member]:
    """Yield each member of `(member, name, size)` tuples. Raises on path traversal or an exceeded size limit."""
    total_bytes = 0
    for count, (member, name, size) in enumerate(members, 1):
        total_bytes += size
        if total_bytes > MAX_BYTES or count > MAX_MEMBERS:
            raise SemibreveError(
                f"the extracted archive exceeds the limit of {MAX_BYTES // 10**9} GB or {MAX_MEMBERS:,} files."
            )
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise SemibreveError(f"the archive member {name!r} is outside the extraction directory.")
        yield member


def unpack_archive(archive: Archive, path: Path, directory: Path) -> Path:
    """Extract `path` into `directory`, and verify the checksums of `archive.members`.

    Returns the corpus's root: `directory`, or its only child if that is a directory.
    """
    try:
        if tarfile.is_tarfile(path):
            with tarfile.open(path, "r|*") as tar:
                tar_members = _validate_members((member, member.name, member.size) for member in tar)
                tar.extractall(directory, tar_members, filter="data")
        else:
            with zipfile.ZipFile(path) as zip_file:
                zip_members = _validate_members((info, info.filename, info.file_size) for info in zip_file.infolist())
                zip_file.extractall(directory, list(zip_members))
    except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise SemibreveError(f"the archive is corrupt or unsafe ({error}).") from None
    children = [child for child in directory.iterdir() if not child.name.startswith((".", "__MACOSX"))]
    root = children[0] if len(children) == 1 and children[0].is_dir() else directory
    for name, checksum in archive.members.items():
        if not _matches_checksum(root / name, checksum):
            raise SemibreveError(f"the checksum of the archive member {name} does not match {checksum}.")
    return root
