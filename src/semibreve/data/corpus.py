"""The dataset plugin API."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from semibreve.core.config import Settings

#: The name of a split.
type Part = Literal["train", "validation", "test"]


#: What a dataset provides: class labels, any number of them per clip, their start and end times, noisy speech, clean
#: reference signals, or prompt texts.
type Capability = Literal["classes", "multi_label", "events", "noise", "clean", "text"]
type Phones = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Speech:
    """The annotations of one utterance."""

    #: The clean reference recording.
    clean: Path | None = None
    #: The prompt, as `words_of` tokenises it.
    words: tuple[str, ...] = ()
    #: The phones of each word, in ARPAbet without stress.
    phones: tuple[Phones, ...] = ()
    #: The human pronunciation score of each phone.
    ratings: tuple[float, ...] = ()
    is_misread: bool | None = None
    is_child: bool | None = None
    #: Whether the clip is a noise source, without speech, to mix with the other clips.
    is_noise: bool = False


@dataclass(frozen=True, slots=True, order=True)
class Event:
    """One occurrence of the class `label`, from `start` to `end` in seconds from the start of the file."""

    label: str
    start: float
    end: float
    #: Its manifest's `file:line`, for error messages.
    location: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Clip:
    """The audio file at `path`, or its segment from `start` to `end` in seconds.

    `label` is None for an unlabelled clip. `fold` or `split` assigns it to a cross-validation fold or a fixed split.
    `group` is its speaker, site or source recording. `location` is its manifest's `file:line`, for error messages.

    In a multi-label dataset `label` is None, and a labelled clip has `labels` or `events`.
    """

    path: Path
    label: str | None
    fold: int | None = None
    split: Part | None = None
    group: str | None = None
    start: float = 0.0
    end: float | None = None
    location: str = ""
    speech: Speech | None = None
    #: Every class in the clip, sorted. It is empty for a labelled clip without any, and is derived from `events`.
    labels: tuple[str, ...] | None = None
    #: Every event in the clip, sorted. The audio outside a class's events is a negative example of that class.
    events: tuple[Event, ...] | None = None

    def __post_init__(self) -> None:
        if self.events is not None:
            object.__setattr__(self, "events", tuple(sorted(set(self.events))))
            object.__setattr__(self, "labels", tuple(sorted({event.label for event in self.events})))
        elif self.labels is not None:
            object.__setattr__(self, "labels", tuple(sorted(set(self.labels))))

    @property
    def is_labelled(self) -> bool:
        return self.label is not None or self.labels is not None

    @property
    def class_names(self) -> tuple[str, ...]:
        """The classes in the clip, in a single-label or a multi-label dataset."""
        return (self.labels or ()) if self.label is None else (self.label,)

    def __str__(self) -> str:
        return f"{self.location}: {self.path}" if self.location else str(self.path)


@dataclass(frozen=True)
class Archive:
    """A zip or tar file to download from `url`.

    `checksum` covers the archive, and `members` maps paths under the corpus's root to their checksums.
    A checksum has the form `sha256:...` or `md5:...`.
    """

    url: str
    checksum: str | None = None
    members: Mapping[str, str] = field(default_factory=dict)


class Corpus:
    """The base class of dataset plugins, recorded or synthetic. A module in `datasets/` defines one subclass."""

    title: ClassVar[str]
    licence: ClassVar[str] = "Not stated"
    citation: ClassVar[str] = ""
    #: Whether `semibreve publish` releases its records by default. It is not inherited, and is in no run's key.
    is_public: ClassVar[bool] = False
    #: The accepted directory names of a local copy. A download uses the first.
    folders: ClassVar[Sequence[str]]
    #: Several archives are extracted into the same directory.
    archive: ClassVar[Archive | Sequence[Archive] | None] = None
    #: The names of the source corpora that `combine` merges. A combined corpus has no directory.
    parts: ClassVar[Sequence[str]] = ()
    #: The names of the corpora whose audio `derive` reads. They are fetched first, and must be official copies.
    derived_from: ClassVar[Sequence[str]] = ()
    #: The corpus's capabilities, which determine the tracks that can use it. Clips with `labels` need "multi_label",
    #: and those with `events` need "events" too.
    offers: ClassVar[Sequence[Capability]] = ["classes"]
    #: Whether the official files are lossless, so that a copy in a lossy format can be flagged.
    lossless: ClassVar[bool] = False
    #: Whether the licence lets the leaderboard play a few of its clips.
    shareable: ClassVar[bool] = False
    #: The content hash of the official clips, labels and folds, as `semibreve inspect` prints it.
    content: ClassVar[str | None] = None
    #: The expected clip count of each fold, or of each of `train`, `validation` and `test`. If `validation` is
    #: omitted, its clips count towards `train`.
    sizes: ClassVar[Mapping[int, int] | Mapping[str, int]]
    sample_rate: ClassVar[int | None] = None
    clip_seconds: ClassVar[float | None] = None
    #: Setting overrides for this corpus, by recipe name.
    recipes: ClassVar[Mapping[str, Settings]] = {}
    #: Whether `generate` synthesises the audio.
    synthetic: ClassVar[bool] = False
    #: Whether the default hyperparameters were tuned on it, so that its results are development results.
    development: ClassVar[bool] = False
    #: Whether it is held out from tuning: it is run only after the default hyperparameters are frozen.
    evaluation: ClassVar[bool] = False

    def clips(self, root: Path) -> Iterable[Clip]:
        """Return or yield the clips of the local copy in the directory `root`."""
        raise NotImplementedError

    def combine(self, *parts: Sequence[Clip]) -> Iterable[Clip]:
        """Return or yield the combined clips. Each argument has the clips of one corpus of `self.parts`, in order."""
        raise NotImplementedError

    def generate(self, root: Path) -> None:
        """Write the audio files of a synthetic corpus into the directory `root`."""
        raise NotImplementedError

    def derive(self, root: Path, *sources: Sequence[Clip]) -> None:
        """Write the corpus's files into the directory `root`. `sources` has the clips of each of `derived_from`."""
        raise NotImplementedError

    def shortfall(self, clips: Sequence[Clip]) -> list[str]:
        """Check a local copy's `clips` for completeness, and return one message per count that differs from `sizes`."""
        counts = Counter[object](clip.split or clip.fold for clip in clips)
        if "validation" not in self.sizes:
            counts["train"] += counts["validation"]
        return [
            f"{'fold' if isinstance(fold_or_split, int) else 'split'} {fold_or_split} "
            f"has {counts[fold_or_split]:,} clips, not {expected_count:,}"
            for fold_or_split, expected_count in self.sizes.items()
            if counts[fold_or_split] != expected_count
        ]
