"""User-facing exceptions, and their conversion to a message and an exit status."""

import difflib
import errno
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

MAX_ERRORS_SHOWN = 50


class SemibreveError(Exception):
    """An expected error, such as invalid input. The CLI prints its message without a traceback."""


class StoppedError(BaseException):
    """A signal interrupted training. Unless `is_saved`, the steps since the last checkpoint are lost."""

    def __init__(self, signal_number: int, *, is_saved: bool = True) -> None:
        super().__init__(f"Stopped. The same command resumes from {'here' if is_saved else 'the last checkpoint'}.")
        self.signal_number = signal_number


#: Requests to stop. Every other exception, `SystemExit` included, is a failure of the code that raised it.
INTERRUPTS = (StoppedError, KeyboardInterrupt)


def find_similar_names(name: str, known_names: Iterable[str]) -> list[str]:
    """Return at most one of `known_names`: that which `name` abbreviates, or else the closest in spelling."""
    candidates = sorted(known_names)
    names_by_acronym = {"".join(word[:1] for word in candidate.split("_")): candidate for candidate in candidates}
    if name.lower() in names_by_acronym:
        return [names_by_acronym[name.lower()]]
    return difflib.get_close_matches(name.lower()[:100], candidates, n=1, cutoff=0.4)


def make_unknown_name_error(
    kind: str, name: str, known_names: Iterable[str], suggestions: Sequence[str] | None = None
) -> SemibreveError:
    """Return the error for a `name` outside `known_names`. By default, `suggestions` is the most similar name."""
    choices = sorted(known_names)
    if suggestions is None:
        suggestions = find_similar_names(name, choices)
    hint = f" Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else ""
    return SemibreveError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(choices)}.")


def resolve_name(kind: str, name: str, known_names: Iterable[str]) -> str:
    """Return the exact or unique case-insensitive match of `name` in `known_names`, or raise "Unknown `kind`"."""
    candidates = list(known_names)
    matches = [candidate for candidate in candidates if candidate == name]
    if not matches:
        matches = [candidate for candidate in candidates if candidate.lower() == name.lower()]
    if len(matches) != 1:
        raise make_unknown_name_error(kind, name, candidates)
    return matches[0]


def raise_if_errors(messages: Sequence[str], heading: str) -> None:
    """Raise one `SemibreveError` that lists `messages` under `heading`, unless `messages` is empty."""
    if messages:
        lines = [heading, *messages[:MAX_ERRORS_SHOWN]]
        if len(messages) > MAX_ERRORS_SHOWN:
            lines.append(f"... and {len(messages) - MAX_ERRORS_SHOWN:,} more")
        raise SemibreveError("\n  ".join(lines))


@contextmanager
def error_context(location: str) -> Iterator[None]:
    """Prefix `location`, such as `suite.yaml:3`, to the message of a `SemibreveError` raised in the block."""
    try:
        yield
    except SemibreveError as error:
        raise SemibreveError(f"{location}: {error}") from None


def format_os_error(error: OSError) -> str:
    """Format `error` as a one-line message with its file name."""
    if error.errno in {errno.ENOSPC, errno.EDQUOT}:
        context = f" while writing {error.filename}" if error.filename else ""
        return f"The disk is full{context}. Free some space and repeat the command: finished work is kept."
    return f"{error.filename}: {error.strerror}" if error.filename else str(error)


@contextmanager
def report_errors() -> Iterator[None]:
    """Log to standard error, and convert expected exceptions to a message and an exit status."""
    logger = logging.getLogger("semibreve")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setLevel(logging.INFO)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield
    except SemibreveError as error:
        sys.exit(f"Error: {error}")
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. A normal exit would raise again when it flushes stdout.
        os._exit(1)
    except OSError as error:
        sys.exit(f"Error: {format_os_error(error)}")
    except StoppedError as interruption:
        logger.info("%s", interruption)
        sys.exit(128 + interruption.signal_number)
    except KeyboardInterrupt:
        sys.exit(130)
