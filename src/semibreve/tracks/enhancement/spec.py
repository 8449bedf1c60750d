"""The `TrackSpec` of speech enhancement."""

from dataclasses import replace

from semibreve.core.lazy import LazyCallable
from semibreve.tracks.base import LeaderboardSpec, PredictorSpec, TrackSpec
from semibreve.tracks.metrics import PHONE_ERROR_RATE, MetricSpec
from semibreve.tracks.speech.settings import EnhancementSettings
from semibreve.tracks.speech.spec import RECOGNISER_DEFAULTS, SPEECH_CHECK, SPEECH_DATA

ENHANCEMENT = TrackSpec(
    name="enhancement",
    requires="noise",
    data=SPEECH_DATA,
    settings_class=EnhancementSettings,
    make_experiment=LazyCallable("semibreve.tracks.enhancement.experiment:EnhancementExperiment"),
    metrics=(
        MetricSpec("pesq", "PESQ", unit="", digits=2),
        MetricSpec("stoi", "STOI"),
        MetricSpec("estoi", "eSTOI"),
        MetricSpec("si_sdr", "SI-SDR", unit="dB"),
        MetricSpec("csig", "CSIG", unit="", digits=2),
        MetricSpec("cbak", "CBAK", unit="", digits=2),
        MetricSpec("covl", "COVL", unit="", digits=2),
        MetricSpec("segmental_snr", "Segmental SNR", unit="dB"),
        PHONE_ERROR_RATE,
        MetricSpec("wer", "WER", higher_is_better=False),
        MetricSpec("clips", "Clips", unit="", digits=0),
    ),
    leaderboard=LeaderboardSpec(
        table_metrics=("pesq", "estoi", "si_sdr", "covl", "per", "wer"),
        title="Enhancement",
        legend="PER and WER are the error rates of recognisers that took no part in training.",
        has_audio_examples=True,
    ),
    predictor=PredictorSpec(
        load=LazyCallable("semibreve.tracks.enhancement.predictor:load_denoiser"),
        predict_files=LazyCallable("semibreve.tracks.enhancement.predict_files:enhance_files"),
        participle="enhanced",
    ),
    check=replace(SPEECH_CHECK, settings={**SPEECH_CHECK.settings, "clip_seconds": 1}),
    max_sizes={"batch_size": 1024},
    evaluation_runs={"judge": {"method": "ctc", "network": "bigru"}},
    dependency_defaults=RECOGNISER_DEFAULTS,
)
