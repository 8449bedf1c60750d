"""Redacting local paths from text and records before they are published."""

import re
from dataclasses import replace

from semibreve.core.config import Settings
from semibreve.records.schema import Record

SEPARATOR = r"(?:[/\\]|%2F|%5C)"
PATH_ROOT = rf"""(?:
    \bfile:{SEPARATOR}
    | (?<![\w…/.])(?: [a-z]: | ~[\w.-]*+ | \.\.? | \$\{{?\w++\}}? | %\w++% ) (?:/|\\(?![nt]\b))
    | (?<![\w…/.)\]}}]) (?!(?<=<)/\w++>) (?:/++(?=[\w.~@$]) | %2F)
    | (?<![\w\\]) \\\\++(?=[\w.$?-]++\\)
    | /(?=(?:home|Users)/)
)"""
# A directory's name may contain spaces, unless it also contains a colon: then a message continues after the path.
DIRECTORY = r"""(?: [^\s/\\"]*+ | [^\n/\\":]++(?<!\s) ) [/\\]"""
REMOTE_URL = r"""\b(?:https?|s3|gs|hf)://[^\s,;=|"']*+"""
LOCAL_PATH = re.compile(
    rf"""(?P<remote_url>{REMOTE_URL})
    | (?<=") {PATH_ROOT} [^"\n]*+ (?=")
    | (?<=') {PATH_ROOT} [^'\n]*+ (?='(?!\w))
    | {PATH_ROOT} (?:{DIRECTORY})*+ [^\s:"',;)\]]*+""",
    re.VERBOSE | re.IGNORECASE,
)
WHOLE_PATH = re.compile(rf"{PATH_ROOT} | ~[a-z][\w.-]*$", re.VERBOSE | re.IGNORECASE)


def get_basename(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _shorten_path(path: str) -> str:
    """Keep only the file name. A directory's name may be a user name, as in `/home/NAME`."""
    *_, parent, name = ["", *re.split(f"{SEPARATOR}+", path, flags=re.IGNORECASE)]
    is_file = re.search(r"\w\.\w", name) and not name.startswith("~") and parent.lower() not in {"home", "users"}
    return f"…/{name}" if is_file else "…"


def redact_paths(text: str) -> str:
    """Shorten each POSIX, Windows, `file:`, `~` or `../` path in `text` to `…/` and its file name."""
    return LOCAL_PATH.sub(lambda match: match["remote_url"] or _shorten_path(match[0]), text)


def _redact_value(value: str) -> str:
    """Treat a `value` that starts as a path as one path, whatever spaces or punctuation it contains."""
    return redact_paths(_shorten_path(value) if WHOLE_PATH.match(value) else value)


def redact_settings(settings: Settings) -> Settings:
    return {name: _redact_value(value) if isinstance(value, str) else value for name, value in settings.items()}


def redact_record(record: Record) -> Record:
    """Return a copy of `record` without a local path in any free-text field."""
    data = record.data
    return replace(
        record,
        path="",
        data=replace(
            data,
            origin=get_basename(data.origin),
            title=redact_paths(data.title),
            licence=redact_paths(data.licence),
            citation=redact_paths(data.citation),
        ),
        image=record.image and get_basename(record.image),
        error=redact_paths(record.error),
        notes=list(map(redact_paths, record.notes)),
        versions={name: redact_paths(version) for name, version in record.versions.items()},
        settings=redact_settings(record.settings),
        recipe_changes=redact_settings(record.recipe_changes),
        method_changes=redact_settings(record.method_changes),
        frontend=redact_settings(record.frontend),
        network=redact_settings(record.network),
    )
