"""Reading a user's text file, with encoding detection and size limits."""

import logging
import re
from functools import cache
from pathlib import Path

import charset_normalizer

from semibreve.core.errors import SemibreveError
from semibreve.data.clip_index import MAX_CLIPS

MAX_BYTES = 200 * 10**6
# The margin covers a workbook whose last row, 1,048,576, exists only because it was formatted.
MAX_LINES = MAX_CLIPS + 50_000

log = logging.getLogger(__name__)


@cache
def _report_legacy_encoding(path: Path, line: int, sample: str) -> None:
    log.warning(
        "%s:%d: The encoding is not UTF-8, so the file is read as Windows-1252, which gives %r. "
        "If that is garbled, the file uses another code page: save it as CSV UTF-8.",
        *(path, line, sample),
    )


def read_text(path: Path) -> str:
    """Decode `path` as UTF-8, UTF-16 or Windows-1252, and return its text with `\\n` line endings."""
    if path.stat().st_size > MAX_BYTES:
        raise SemibreveError(f"{path} exceeds the limit of {MAX_BYTES // 10**6} MB.")
    content = path.read_bytes()
    if max(content.count(b"\n"), content.count(b"\r")) > MAX_LINES:
        raise SemibreveError(f"{path} has more than the limit of {MAX_CLIPS:,} rows.")
    matches = charset_normalizer.from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=10)
    # Prefer UTF-8 and UTF-16: bytes in another encoding are almost never valid Unicode by chance.
    decoded = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    if decoded is None:
        raise SemibreveError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as CSV UTF-8.")
    text = str(decoded).replace("\r\n", "\n").replace("\r", "\n")
    if decoded.encoding == "cp1252" and (word := re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)):
        _report_legacy_encoding(path, text.count("\n", 0, word.start()) + 1, word[0])
    return text
