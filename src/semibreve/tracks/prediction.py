"""What the tracks' implementations of `semibreve predict` share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tqdm import tqdm

from semibreve.core.errors import SemibreveError


@dataclass(frozen=True)
class PredictRequest:
    """The command's arguments. An option that was not given is None or False."""

    files: Sequence[str]
    output: Path | None
    format: str | None
    merge: bool
    per: Literal["auto", "file", "window", "speaker"] | None
    channel: int | None
    threshold: float | None
    scores: bool
    prompt: str | None
    lexicon: Path | None


@contextmanager
def track_progress(total_seconds: float) -> Iterator[Callable[[float], object]]:
    """Show a progress bar, and yield a function that advances it by a duration of audio."""
    with tqdm(total=total_seconds, bar_format="{l_bar}{bar}| {elapsed}<{remaining}", disable=None, leave=False) as bar:
        yield lambda seconds: bar.update(min(seconds, total_seconds - bar.n))


@contextmanager
def collect_errors(name: str, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except SemibreveError as error:
        problems.append(f"{name}: {error}")
