"""The interface between a track and the rest of the package. Planning reads it, so it never imports torch.

A track is one package with a `TrackSpec`, and one line in `registry.py`. A spec names its costly parts by
`LazyCallable`, so that they are imported only by the job that calls them.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

from semibreve.core.config import Settings
from semibreve.core.paths import BUNDLED_RECIPES, MODEL
from semibreve.core.plugins import Sources
from semibreve.data.corpus import Capability
from semibreve.data.dataset import Dataset, DatasetReader
from semibreve.data.splits.budgets import Budget
from semibreve.tracks.metrics import MetricSpec

if TYPE_CHECKING:
    from torch import Tensor

    from semibreve.data.splits.split import Split
    from semibreve.tracks.evaluation import Evaluation
    from semibreve.tracks.prediction import PredictRequest
    from semibreve.training.callbacks import DiagnosticsCallback, EvaluationCallback
    from semibreve.training.hardware import Hardware
    from semibreve.training.method import Method, NetworkSource
    from semibreve.training.rng import RandomStreams

#: A metric on a subset of the clips has one of these before its name.
SUBSET_PREFIXES = {"pool", "validation", "children", "unseen"}

#: An earlier run's `method`, and any `dataset`, `recipe`, `seed` and settings of its own.
#: A value such as "{weight}" is the student's setting of that name. With `when`, a teacher is needed only if the
#: student's settings are among those listed.
type Declaration = Mapping[str, Any]
type Declarations = Mapping[str, Declaration]
#: Makes the split for a budget, a fold (None trains on all clips), a seed and a run's settings.
type Splitter = Callable[[Budget, int | None, int, Settings], Split]


@dataclass(frozen=True)
class PluginKind:
    """A recipe `setting` that selects one of `built_in_names`, or a file in `directory` that defines `entry_point`."""

    setting: str
    directory: str
    entry_point: str
    built_in_names: tuple[str, ...] = ()
    #: The keyword-only arguments that the track passes. The others are the plugin's settings.
    reserved_arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class RunContext:
    """All that an experiment is given of its run."""

    #: The recipe's settings, resolved.
    settings: Settings
    dataset: Dataset
    features_directory: Path
    split_path: Path
    output_directory: Path
    #: The sources of the plugins that the settings select, and their settings that differ from their defaults, by kind.
    plugins: Mapping[str, Sources]
    plugin_settings: Mapping[str, Settings]
    teachers: Mapping[str, RunContext]
    evaluation_runs: Mapping[str, RunContext]

    @property
    def model_path(self) -> Path:
        return self.output_directory / MODEL


class Experiment(Protocol):
    """A track's batches and scoring for one run. A method sees only `task` and the batches."""

    @property
    def task(self) -> NetworkSource: ...
    @property
    def steps(self) -> int: ...
    @property
    def diagnostics_callback(self) -> DiagnosticsCallback: ...
    @property
    def evaluation_callback(self) -> EvaluationCallback | None: ...
    def get_batch(self, step: int) -> Any: ...
    def evaluate(self, method: Method) -> Evaluation: ...
    def save_model(self, method: Method, path: Path, thresholds: Mapping[str, float]) -> None: ...


class Fixture(Protocol):
    """Generated features, for checks and benchmarks that run without audio or its decoders."""

    @property
    def labels(self) -> str: ...
    def describe_dataset(self, recipe_name: str) -> Dataset: ...
    def write_features(self, settings: Settings, directory: Path) -> None: ...


@dataclass(frozen=True, kw_only=True)
class DataSpec:
    """How a track's data is read, prepared and split. Tracks that share one share their cached features."""

    reader: DatasetReader
    #: Writes a store with its checksums into the directory.
    prepare_features: Callable[[Dataset, Settings, Path], None]
    #: From the settings and the recipe's protocol to the JSON values that the features depend on.
    get_feature_key: Callable[[Settings, int], Sequence[object]]
    #: Opens the store in the directory once, for any number of splits.
    load_splitter: Callable[[Path], Splitter]
    #: The settings that a split depends on.
    get_split_key: Callable[[Settings], Settings] = lambda _: {}
    #: Prints the body of `semibreve inspect`, given the default recipe's settings.
    print_report: Callable[[Dataset, Settings], None] | None = None


@dataclass(frozen=True, kw_only=True)
class PredictorSpec:
    #: From a model file's path, metadata and tensors to the object that `semibreve.load` returns.
    load: Callable[[Path, dict[str, Any], dict[str, Tensor]], Any]
    #: Runs `semibreve predict` with that object. It appends per-file errors to the list, and returns the file count.
    predict_files: Callable[[Any, PredictRequest, list[str]], int]
    #: The optional fields of `PredictRequest` that apply.
    options: frozenset[str] = frozenset()
    #: As in "These could not be labelled".
    participle: str


@dataclass(frozen=True, kw_only=True)
class CheckSpec:
    """What `semibreve check` trains a method on."""

    make_fixture: Callable[[], Fixture]
    #: They override the default recipe's.
    settings: Mapping[str, object]
    #: Whether batches have `unlabelled` views and a `pool_index`.
    has_unlabelled_pool: bool = False
    #: For timing a step against the control's, at the recipe's own sizes.
    make_timing_fixture: Callable[[], Fixture] | None = None


@dataclass(frozen=True, kw_only=True)
class LeaderboardSpec:
    #: The metrics of a table, the primary one first.
    table_metrics: tuple[str, ...]
    #: Shown on a cell's page only.
    detail_metrics: tuple[str, ...] = ()
    #: Comes before the dataset in a table's title.
    title: str = ""
    #: Ends a table's caption.
    legend: str = ""
    #: With "budgets", columns are label budgets, a method's settings form a sweep, and tables join an overall ranking.
    #: With "metrics", columns are metrics, and a setting that is not numeric makes another system.
    columns: Literal["budgets", "metrics"] = "metrics"
    #: What an interval on one test set resamples: a record's `correct` bits, or its `parts`.
    resampling_unit: Literal["clip", "speaker"] = "speaker"
    #: Whether a run leaves audio examples beside its record.
    has_audio_examples: bool = False
    #: The recipe whose measured training times the source paper's page plots.
    timed_recipe: str | None = None


@dataclass(frozen=True, kw_only=True)
class TrackSpec:
    name: str
    #: What a dataset must offer.
    requires: Capability
    data: DataSpec
    #: A dataclass whose fields are the recipe's settings. Constructing it validates them.
    settings_class: type
    make_experiment: Callable[[RunContext, type[Method], RandomStreams, Hardware], Experiment]
    metrics: tuple[MetricSpec, ...]
    leaderboard: LeaderboardSpec
    predictor: PredictorSpec | None = None
    check: CheckSpec | None = None
    #: It holds a directory of recipes with the track's name.
    recipes_root: Path = BUNDLED_RECIPES
    #: The default label budget on a corpus.
    default_labels: str = "100%"
    #: The maximum of each setting that sizes a tensor.
    max_sizes: Mapping[str, int] = field(default_factory=dict)
    #: The plugins that its settings select. Their code, settings and input files are part of a run's key.
    plugin_kinds: tuple[PluginKind, ...] = ()
    #: Raises unless the settings suit the selected plugins, whose directories it is given.
    check_plugins: Callable[[Settings, Collection[str]], None] = lambda *_: None
    #: Raises if the experiment could train the new method, but not score it.
    check_model: Callable[[Any, Method], None] = lambda *_: None
    #: Replaces each name of a pretrained model in the settings by that of one revision, which the run then loads.
    pin_settings: Callable[[Settings], Settings] = lambda settings: settings
    #: The revision of any pretrained model that the pinned settings name, which is part of a run's key.
    get_revision: Callable[[Settings], str | None] = lambda _: None
    #: Whether two augmented views of a clip differ under the settings.
    has_distinct_views: Callable[[Settings], bool] = lambda _: True
    #: Runs that scoring needs, on a dataset with text. No method is given them, or pays for them.
    evaluation_runs: Declarations = field(default_factory=dict)
    #: What its teachers and evaluation runs from another track have in common.
    dependency_defaults: Mapping[str, object] = field(default_factory=dict)
    #: Whether its batches hold the spectrogram views that `semibreve views` draws.
    has_views: bool = False
    #: Set it only after `benchmarks.gpu` has passed with it on a real device.
    supports_cuda_graphs: bool = False
    #: The same track with the `metrics`, `leaderboard` and `check` of multi-label data, if it has such data.
    multi_label_variant: TrackSpec | None = None

    def select_variant(self, *, is_multi_label: bool) -> TrackSpec:
        return self.multi_label_variant if is_multi_label and self.multi_label_variant else self

    @property
    def recipe_directory(self) -> Path:
        return self.recipes_root / self.name

    @property
    def primary_metric(self) -> MetricSpec:
        return self.get_metric(self.leaderboard.table_metrics[0])

    def get_metric(self, name: str) -> MetricSpec:
        """The metric `name`, on all clips or on a subset. An undeclared one is displayed as a percentage."""
        if metric := next((metric for metric in self.metrics if metric.name == name), None):
            return metric
        prefix, _, rest = name[:100].partition("_")
        if prefix in SUBSET_PREFIXES:
            metric = self.get_metric(rest)
            return replace(metric, name=name, title=f"{metric.title} ({prefix})")
        return MetricSpec(name, name.replace("_", " ").capitalize())
