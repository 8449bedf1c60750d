"""The `TrackSpec` of reading verification."""

from dataclasses import replace

from semibreve.core.config import Settings
from semibreve.core.errors import SemibreveError
from semibreve.core.lazy import LazyCallable
from semibreve.features.encoders import ENCODERS, pin_encoder, read_encoder_spec
from semibreve.tracks.base import LeaderboardSpec, PredictorSpec, TrackSpec
from semibreve.tracks.metrics import BINARY_METRICS, PHONE_ERROR_RATE, MetricSpec
from semibreve.tracks.speech.settings import ReadingSettings
from semibreve.tracks.speech.spec import SPEECH_CHECK, SPEECH_DATA


def _pin_teacher_encoder(settings: Settings) -> Settings:
    """Return `settings` with any `teacher_encoder` as `SOURCE@HASH`."""
    if settings["teacher_encoder"] is None:
        return settings
    pinned_name = pin_encoder(str(settings["teacher_encoder"]))
    spec = read_encoder_spec(pinned_name)
    if spec.input_kind == "kaldi_filter_bank":
        raise SemibreveError(f"teacher_encoder must be a wav2vec 2.0, HuBERT or Whisper model, not {spec.source}.")
    return settings | {"teacher_encoder": f"{spec.source}@{spec.revision}" if pinned_name in ENCODERS else pinned_name}


def _get_feature_key(settings: Settings, protocol: int) -> list[object]:
    """Without a `teacher_encoder`, the store is shared with the other speech tracks."""
    teacher_key = [settings["teacher_encoder"], protocol] if settings["teacher_encoder"] else []
    return [*SPEECH_DATA.get_feature_key(settings, protocol), *teacher_key]


READING = TrackSpec(
    name="reading",
    requires="text",
    data=replace(
        SPEECH_DATA,
        prepare_features=LazyCallable("semibreve.tracks.reading.teacher_embeddings:prepare_reading_features"),
        get_feature_key=_get_feature_key,
    ),
    settings_class=ReadingSettings,
    make_experiment=LazyCallable("semibreve.tracks.reading.experiment:ReadingExperiment"),
    metrics=(
        PHONE_ERROR_RATE,
        *BINARY_METRICS,
        MetricSpec("delay_ms", "Delay", unit="ms", digits=0, higher_is_better=False),
        MetricSpec("f1_error_rule", "F1 by phone errors", is_reference=True),
        MetricSpec("correlation", "Correlation", unit="", digits=3),
        MetricSpec("word_f1", "Word F1"),
        MetricSpec("wcpm_error", "WCPM error", unit="words/min", higher_is_better=False),
        MetricSpec(
            "wcpm_error_flag_none",
            "WCPM error flagging none",
            unit="words/min",
            higher_is_better=False,
            is_reference=True,
        ),
    ),
    leaderboard=LeaderboardSpec(
        table_metrics=("per", "f1", "auc", "delay_ms", "f1_error_rule", "f1_flag_all"),
        detail_metrics=("word_f1", "wcpm_error", "wcpm_error_flag_none"),
        title="Reading",
        legend=(
            "PER is against the prompt. F1 and AUC are for finding misread utterances. Only a unigru can stream. "
            "A pretrained teacher has learnt from speech outside the corpus."
        ),
    ),
    predictor=PredictorSpec(
        load=LazyCallable("semibreve.tracks.reading.predictor:load_verifier"),
        predict_files=LazyCallable("semibreve.tracks.reading.predict_files:verify_files"),
        options=frozenset({"prompt", "lexicon", "channel", "per"}),
        participle="checked",
    ),
    check=SPEECH_CHECK,
    pin_settings=_pin_teacher_encoder,
    max_sizes={"batch_size": 1024, "gru_layers": 16, "width": 2048, "direction_width": 2048, "channels": 1024},
)
