"""The record schema, for its writer and its readers. `docs/record.schema.json` is generated from these types."""

from __future__ import annotations

import base64
import json
from dataclasses import asdict, dataclass, field
from typing import Annotated, Literal

from semibreve.core.config import Settings, format_with_settings
from semibreve.core.errors import SemibreveError
from semibreve.core.formatting import format_hardware
from semibreve.data.dataset import Dataset
from semibreve.data.splits.budgets import Budget
from semibreve.planning.run_config import Run, compute_run_key
from semibreve.tracks.base import TrackSpec
from semibreve.tracks.evaluation import Evaluation, Natural, Seconds, Share, make_constraint
from semibreve.tracks.registry import TRACKS

SCHEMA_VERSION = 1
SCORED_STATUSES = ("finished", "collapsed")
# Divergence and failure are outcomes of the method, so they are final. An interrupted run is not.
FINAL_STATUSES = (*SCORED_STATUSES, "diverged", "failed")
# The fields that only some runs have.
OMITTED_IF_EMPTY = {
    *("base_terms", "method_title", "error", "train_flops", "best_epoch", "thresholds", "picture"),
    *("per_class", "confusion", "correct", "frontend", "network"),
}

type Key = Annotated[str, make_constraint(pattern="^[0-9a-f]{16}$")]
type Flops = Annotated[float, make_constraint(ge=0, le=1e30)]
type Name = Annotated[str, make_constraint(min_length=1, max_length=4096)]


@dataclass(slots=True)
class DatasetInfo:
    """The dataset, as it was when the run was planned."""

    key: Key
    origin: Name
    title: Name
    #: A corpus's verification status, or "own" for a user's data.
    copy: Literal["official", "unverified", "altered", "lossy", "own"]
    folds: list[Natural]
    licence: str
    citation: str
    synthetic: bool
    development: bool
    shareable: bool = False
    evaluation: bool = False
    multi_label: bool = False

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> DatasetInfo:
        names = ("key", "origin", "title", "licence", "citation", "synthetic", "development", "shareable", "evaluation")
        values = {name: getattr(dataset, name) for name in names}
        return cls(
            copy=dataset.verification or "own", folds=list(dataset.folds), multi_label=dataset.is_multi_label, **values
        )

    @property
    def is_user_data(self) -> bool:
        return self.copy == "own"


@dataclass(slots=True)
class CurvePoint:
    """One point of the training curve: means over the steps since the previous point."""

    step: Natural
    losses: dict[str, float]
    diagnostics: dict[str, Share] = field(default_factory=dict)
    #: The values that the method passed to `Method.log`. A name can be absent from some points.
    logged: dict[str, float] = field(default_factory=dict)


@dataclass(slots=True)
class TeacherCost:
    key: Key
    method: Name
    train_seconds: Seconds
    device: str
    threads: Natural
    precision: str
    train_flops: Flops = 0.0


@dataclass(kw_only=True)
class RunIdentity:
    """The part of a record that is known at planning."""

    schema: Literal[1]
    key: Key
    path: str
    track: Name
    dataset: Name
    recipe: Name
    method: Name
    #: The method's display name, if it declares one. It is not part of any key.
    method_title: str = ""
    labels: Name
    #: None if the run trained on all clips. It then has no score, and is not on the leaderboard.
    fold: Natural | None
    seed: Natural
    protocol: Natural
    #: `RunConfig.comparison_key`: runs that share it are comparable, and form one table.
    terms: Key
    #: If the run changes a tunable recipe setting and has a validation split: its `terms` without those changes.
    base_terms: Key | None = None
    #: `RunConfig.key`, which excludes the label budget, fold and seed.
    entry: Key
    #: The hash of the method's source code.
    source: Key
    #: The baseline method.
    control: Name
    settings: Settings
    recipe_changes: Settings
    method_changes: Settings
    data: DatasetInfo


@dataclass(kw_only=True)
class Record(Evaluation, RunIdentity):
    """The record of one run. A field that has a default may be absent from the JSON."""

    error: str = ""
    image: str | None = None
    ended: str = ""
    #: Test accuracy at its best epoch, `over_clips` and `over_batches`. Not used for ranking or model selection.
    best_epoch: dict[str, Share] = field(default_factory=dict)
    train_seconds: Seconds = 0.0
    #: Floating-point operations of training, without its teachers'. 0 if they were not counted.
    train_flops: Flops = 0.0
    teachers: list[TeacherCost] = field(default_factory=list)
    steps: Natural = 0
    parameters: Natural = 0
    device: str = ""
    threads: Natural = 0
    precision: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    curve: list[CurvePoint] = field(default_factory=list)

    def __post_init__(self) -> None:
        try:
            self.labels = str(Budget.parse(self.labels))
        except SemibreveError as error:
            raise ValueError(error) from None
        if self.track not in TRACKS:
            raise ValueError(f"track must be one of {', '.join(TRACKS)}, not {self.track!r}")
        if self.fold is not None and self.fold not in self.data.folds:
            raise ValueError(f"fold {self.fold} is not in data.folds={self.data.folds}")
        if self.is_scored and self.fold is not None:
            self._validate_metrics()
        class_count = 0 if self.data.multi_label else len(self.per_class)
        if {len(self.confusion), *map(len, self.confusion)} != {class_count}:
            raise ValueError("confusion needs a row and a column for each class of per_class")

    def _validate_metrics(self) -> None:
        for metric in self.track_spec.metrics:
            value = self.metrics.get(metric.name)
            if metric.is_required and (value is None or not self.train_seconds):
                raise ValueError(f"a finished run needs metrics.{metric.name} and train_seconds")
            if value is not None and metric.value_range and not metric.value_range[0] <= value <= metric.value_range[1]:
                raise ValueError("metrics.{} must be from {} to {}".format(metric.name, *metric.value_range))

    @classmethod
    def from_run(cls, run: Run) -> Record:
        """Return the record of a planned `run`, with status "not run"."""
        config = run.config
        return cls(
            schema=1,
            key=run.key,
            path=run.directory.as_posix(),
            track=config.recipe.track,
            dataset=config.dataset.name,
            recipe=config.recipe.name,
            method=config.method.name,
            method_title=config.method.title,
            labels=str(run.labels),
            fold=run.fold,
            seed=run.seed,
            protocol=config.recipe.protocol,
            terms=config.comparison_key,
            base_terms=None if config.table_key == config.comparison_key else config.table_key,
            entry=config.key,
            source=config.method.key,
            control=config.recipe.control,
            settings=config.recorded_settings,
            recipe_changes=config.recipe_changes,
            method_changes=config.method_changes,
            data=DatasetInfo.from_dataset(config.dataset),
            status="not run",
        )

    def to_json(self) -> str:
        """Serialise to one line of JSON. Bytes are base64-encoded, as msgspec expects."""
        values = {name: value for name, value in asdict(self).items() if value or name not in OMITTED_IF_EMPTY}
        for point in values["curve"]:
            if not point["logged"]:
                del point["logged"]
        return json.dumps(values, allow_nan=False, default=lambda value: base64.b64encode(value).decode()) + "\n"

    @property
    def track_spec(self) -> TrackSpec:
        return TRACKS[self.track].select_variant(is_multi_label=self.data.multi_label)

    @property
    def validation_score(self) -> float | None:
        """The track's primary metric on the validation clips."""
        return self.diagnostics.get(f"validation_{self.track_spec.primary_metric.name}")

    @property
    def pool_score(self) -> float | None:
        """The track's primary metric on the pool's hidden labels."""
        return self.diagnostics.get(f"pool_{self.track_spec.primary_metric.name}")

    @property
    def expected_key(self) -> str:
        return compute_run_key(self.entry, self.method, self.labels, self.fold, self.seed)

    @property
    def table_key(self) -> str:
        """Equal for the runs of one leaderboard table."""
        return self.base_terms or self.terms

    @property
    def is_scored(self) -> bool:
        return self.status in SCORED_STATUSES

    @property
    def total_train_seconds(self) -> float | None:
        """Training seconds, including its teachers'. None if a teacher was trained on different hardware."""
        if any(
            format_hardware(teacher.device, teacher.threads, teacher.precision) != self.hardware
            for teacher in self.teachers
        ):
            return None
        return self.train_seconds + sum(teacher.train_seconds for teacher in self.teachers)

    @property
    def total_train_flops(self) -> float | None:
        """Training FLOPs, including its teachers'. None if the run or a teacher has no count."""
        counts = [self.train_flops, *(teacher.train_flops for teacher in self.teachers)]
        return sum(counts) if all(counts) else None

    @property
    def hardware(self) -> str:
        return format_hardware(self.device, self.threads, self.precision)

    @property
    def row_name(self) -> str:
        return format_with_settings(self.method, self.method_changes)

    @property
    def table_name(self) -> str:
        name = f"{self.data.title}, {self.recipe} recipe"
        title = self.track_spec.leaderboard.title
        return format_with_settings(f"{title}: {name}" if title else name, self.recipe_changes)
