"""What a track reports of a trained model. These fields are stored in the run's record.

The types are plain dataclasses, so that training needs no msgspec. Their constraints apply when a record is read.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from semibreve.core.config import Settings


def make_constraint(**limits: Any) -> object:
    """A `msgspec.Meta`. Use it in `type` statements only: their values are not evaluated until a decoder is built."""
    from msgspec import Meta

    return Meta(**limits)


type Natural = Annotated[int, make_constraint(ge=0)]
type Share = Annotated[float, make_constraint(ge=0, le=1)]
type Score = Annotated[float, make_constraint(ge=-1e9, le=1e9)]
type Seconds = Annotated[float, make_constraint(ge=0, le=1e9)]
type Hexadecimal = Annotated[str, make_constraint(pattern="^([0-9a-f]{2})*$")]
type PictureSeconds = Annotated[float, make_constraint(gt=0, le=1000)]
type Status = Literal["finished", "collapsed", "diverged", "failed", "unfinished", "not run"]


@dataclass(slots=True)
class ClassScores:
    precision: Share
    recall: Share
    f1: Share
    clips: Natural


@dataclass(slots=True)
class Picture:
    """A test utterance's spectrogram, and the time of each phone that was emitted for it."""

    text: str
    seconds: PictureSeconds
    bands: Natural
    #: A byte for each band and frame, the highest band first.
    levels: bytes
    spikes: list[tuple[Seconds, str]]

    def __post_init__(self) -> None:
        if not self.bands or not self.levels or len(self.levels) % self.bands:
            raise ValueError("levels needs as many frames in each band")


@dataclass(kw_only=True)
class Evaluation:
    """A track fills in the fields that apply to it."""

    status: Status
    #: On the test clips. Empty without a test fold.
    metrics: dict[str, Score] = field(default_factory=dict)
    #: On training and validation clips, for choosing settings.
    diagnostics: dict[str, Score] = field(default_factory=dict)
    #: Decision thresholds that were chosen on validation clips, and are stored with the model.
    thresholds: dict[str, float] = field(default_factory=dict)
    #: Each metric's jackknife values over groups of test speakers.
    parts: dict[str, list[Score]] = field(default_factory=dict)
    #: The number of test clips for which a metric could not be computed.
    uncomputed: dict[str, Natural] = field(default_factory=dict)
    #: By title, row and metric.
    breakdowns: dict[str, dict[str, dict[str, Score]]] = field(default_factory=dict)
    picture: Picture | None = None
    per_class: dict[str, ClassScores] = field(default_factory=dict)
    confusion: list[list[Natural]] = field(default_factory=list)
    #: One bit per test clip, set if it was classified correctly.
    correct: Hexadecimal = ""
    clips: dict[str, Natural] = field(default_factory=dict)
    labelled_key: str = ""
    notes: list[str] = field(default_factory=list)
    frontend: Settings = field(default_factory=dict)
    network: Settings = field(default_factory=dict)
