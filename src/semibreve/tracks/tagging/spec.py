"""Semi-supervised audio tagging."""

from dataclasses import replace
from functools import partial

from semibreve.core.config import Settings, build_dataclass
from semibreve.core.lazy import LazyCallable
from semibreve.data.dataset import DatasetReader
from semibreve.data.splits.budgets import SplitSettings
from semibreve.features.config import FeatureSettings
from semibreve.tracks.base import CheckSpec, DataSpec, LeaderboardSpec, PredictorSpec, TrackSpec
from semibreve.tracks.metrics import ACCURACY, MetricSpec
from semibreve.tracks.tagging.plugins import (
    AUGMENTATION_PLUGINS,
    NETWORK_PLUGINS,
    check_plugins,
    get_revision,
    pin_settings,
)
from semibreve.tracks.tagging.settings import TaggingSettings

# These feature settings are hashed even when None. Any other is omitted when None, so a new one invalidates no cache.
ALWAYS_HASHED_FEATURE_SETTINGS = {"sample_rate", "clip_seconds", "fft", "hop", "pooling", "encoder"}

_make_fixture = LazyCallable("semibreve.tracks.tagging.fixture:TaggingFixture")
_make_check_fixture = partial(_make_fixture, labels="25%", clip_count=120, frame_count=24, class_count=4)


def _get_feature_key(settings: Settings, protocol: int) -> list[object]:
    flags = {name: settings[name] or None for name in ("fine_tune", "peak_normalise")}
    values = (vars(build_dataclass(FeatureSettings, settings)) | flags).items()
    return [
        protocol,
        {name: value for name, value in values if value is not None or name in ALWAYS_HASHED_FEATURE_SETTINGS},
    ]


MACRO_F1 = MetricSpec("macro_f1", "Macro F1", value_range=(0, 1))
_CHECK = CheckSpec(
    make_fixture=_make_check_fixture,
    # Enough steps for a network to grow confident on the fixture, so that thresholds let clips through.
    settings={"steps": 60, "batch_size": 8, "bands": 16, "learning_rate": 0.01},
    has_unlabelled_pool=True,
    make_timing_fixture=partial(_make_fixture, clip_count=100),
)

_SINGLE_LABEL = TrackSpec(
    name="tagging",
    requires="classes",
    data=DataSpec(
        reader=DatasetReader(
            LazyCallable("semibreve.tracks.tagging.reader:read_clips"),
            LazyCallable("semibreve.tracks.tagging.reader:describe_clips"),
        ),
        prepare_features=LazyCallable("semibreve.features.extraction:extract_features"),
        get_feature_key=_get_feature_key,
        load_splitter=LazyCallable("semibreve.tracks.tagging.splits:load_splitter"),
        get_split_key=lambda settings: vars(build_dataclass(SplitSettings, settings)),
        print_report=LazyCallable("semibreve.tracks.tagging.report:print_report"),
    ),
    settings_class=TaggingSettings,
    make_experiment=LazyCallable("semibreve.tracks.tagging.experiment:TaggingExperiment"),
    metrics=(replace(ACCURACY, is_required=True, value_range=(0, 1)), MACRO_F1),
    leaderboard=LeaderboardSpec(
        timed_recipe="paper",
        table_metrics=("accuracy",),
        detail_metrics=("macro_f1",),
        columns="budgets",
        resampling_unit="clip",
    ),
    predictor=PredictorSpec(
        load=LazyCallable("semibreve.tracks.tagging.predictor:load_tagger"),
        predict_files=LazyCallable("semibreve.tracks.tagging.predict_files:tag_files"),
        options=frozenset({"format", "merge", "per", "channel", "threshold", "scores"}),
        participle="labelled",
    ),
    check=_CHECK,
    default_labels="10%",
    max_sizes={"batch_size": 4096, "unlabelled_ratio": 1024},
    plugin_kinds=(NETWORK_PLUGINS, AUGMENTATION_PLUGINS),
    check_plugins=check_plugins,
    check_model=LazyCallable("semibreve.tracks.tagging.shape_check:check_scoring_shapes"),
    pin_settings=pin_settings,
    get_revision=get_revision,
    has_distinct_views=lambda settings: bool(settings["augment"] or settings["augmentation"]),
    has_views=True,
    supports_cuda_graphs=True,
)

_MULTI_LABEL = replace(
    _SINGLE_LABEL,
    # None is required: a test fold may have no event, or no timed labels.
    metrics=(
        MetricSpec("map", "mAP", value_range=(0, 1)),
        MACRO_F1,
        MetricSpec("event_f1", "Event F1", value_range=(0, 1)),
        MetricSpec(
            "false_alarms_per_hour", "False alarms per hour", unit="", higher_is_better=False, value_range=(0, 1e9)
        ),
    ),
    leaderboard=LeaderboardSpec(
        table_metrics=("map", "macro_f1", "event_f1", "false_alarms_per_hour"),
        title="Multi-label",
        columns="budgets",
        resampling_unit="clip",
    ),
    check=replace(_CHECK, make_fixture=partial(_make_check_fixture, is_multi_label=True), make_timing_fixture=None),
)

TAGGING = replace(_SINGLE_LABEL, multi_label_variant=_MULTI_LABEL)
