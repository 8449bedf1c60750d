"""The `TrackSpec` of word detection: whether a word occurs in a window of speech."""

from semibreve.core.lazy import LazyCallable
from semibreve.tracks.base import LeaderboardSpec, TrackSpec
from semibreve.tracks.metrics import ACCURACY, BINARY_METRICS
from semibreve.tracks.speech.settings import DetectionSettings
from semibreve.tracks.speech.spec import RECOGNISER_DEFAULTS, SPEECH_CHECK, SPEECH_DATA

DETECTION = TrackSpec(
    name="detection",
    requires="text",
    data=SPEECH_DATA,
    settings_class=DetectionSettings,
    make_experiment=LazyCallable("semibreve.tracks.detection.experiment:DetectionExperiment"),
    metrics=(ACCURACY, *BINARY_METRICS),
    leaderboard=LeaderboardSpec(
        table_metrics=("f1", "accuracy", "auc", "unseen_f1", "f1_flag_all"),
        title="Word detection",
        legend="Half of the queried words occur in their window. An unseen word occurs in no training utterance.",
    ),
    check=SPEECH_CHECK,
    max_sizes={"batch_size": 1024, "width": 2048},
    evaluation_runs={"aligner": {"method": "ctc_align", "network": "bigru"}},
    dependency_defaults=RECOGNISER_DEFAULTS,
)
