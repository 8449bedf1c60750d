"""The enhancement track: its metrics, losses, teachers, networks and `predict`."""

import copy
import json
import math
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from speech_helpers import (
    BRIEF,
    RATE,
    list_files,
    make_speech_rows,
    plan_speech_run,
    prepare_speech_run,
    synthesize_speech,
    train_speech_run,
    write_pairs,
)

import semibreve as api
from helpers import (
    TRACK_OF,
    are_weights_equal,
    read_records,
    run_semibreve,
    train_and_load_weights,
    write_audio,
    write_suite,
)
from semibreve import SemibreveError, pipeline, speech_quality
from semibreve.data.pronunciation import words_of
from semibreve.execution.method_check import MethodChecker
from semibreve.execution.runner import build_trainer
from semibreve.export.tracing import TracedGraph, trace_function
from semibreve.features.integrity import write_checksums
from semibreve.pipeline import prepare_fixture_run
from semibreve.planning.method_spec import read_method
from semibreve.planning.suites import plan_suite
from semibreve.tracks.enhancement.composites import compute_weighted_spectral_slope, split_into_frames
from semibreve.tracks.enhancement.networks import NETWORKS, Enhancer
from semibreve.tracks.enhancement.quality import FLOORS
from semibreve.tracks.enhancement.scoring import EnhancedClip, EnhancementScorer
from semibreve.tracks.enhancement.spectra import compress_spectra, compute_istft, compute_stft
from semibreve.tracks.enhancement.windows import OverlapAddProcessor
from semibreve.tracks.enhancement.words import WordRecogniser
from semibreve.tracks.speech.fixture import SpeechFixture
from semibreve.tracks.speech.logmel import compute_log_mel
from semibreve.training.method import accumulate_gradients

SHORT_RUN_SETTINGS = BRIEF | {"clip_seconds": 0.5}


def make_trainer(method, **settings):
    return build_trainer(
        prepare_fixture_run(read_method(method), SHORT_RUN_SETTINGS | settings, SpeechFixture(clip_count=8))
    )[1]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("noisySpeech", [-0.2169, 0.8389, 1.1624, 2.0380, 1.8631, 1.5433, 44.699]),
        ("processed", [-1.2034, 0.6612, 1.0595, 1.0, 1.5970, 1.0, 66.795]),
    ],
)
def test_metrics_match_reference_values(real_data, name, expected):
    clean, estimate = (
        soundfile.read(real_data / f"metric-vectors/1_{signal_name}_16000_Hz.wav")[0]
        for signal_name in ("speech", name)
    )
    scores = speech_quality(clean, estimate)
    actual = [scores[metric] for metric in ("segmental_snr", "stoi", "pesq", "csig", "cbak", "covl")]
    assert [
        *actual,
        compute_weighted_spectral_slope(split_into_frames(clean), split_into_frames(estimate)),
    ] == pytest.approx(expected, abs=1e-3)


def test_si_sdr_is_the_snr_of_orthogonal_noise_at_any_gain():
    time = 2 * np.pi * np.arange(RATE) / RATE
    assert speech_quality(np.sin(100 * time), 3 * np.sin(100 * time) + 0.3 * np.sin(250 * time) + 1)[
        "si_sdr"
    ] == pytest.approx(20)


def test_uncomputable_metrics_are_nan_and_silence_scores_the_floor():
    short_clip_scores = speech_quality(clean := synthesize_speech("see")[3000:6000], clean + 0.01)
    assert [math.isnan(short_clip_scores[name]) for name in ("pesq", "estoi", "covl", "si_sdr")] == [
        True,
        True,
        True,
        False,
    ]
    silent = speech_quality(clean := synthesize_speech("see no may saw knee"), np.zeros_like(clean))
    floors = {"pesq": 1, "stoi": 0, "estoi": 0, "si_sdr": -100, "segmental_snr": -10, "csig": 1, "cbak": 1, "covl": 1}
    assert silent == floors


@pytest.mark.parametrize("level", [0, 0.1, math.nan, math.inf])
def test_which_metrics_are_nan_depends_on_the_reference_alone(level):
    speech = synthesize_speech("see no may saw knee")
    for clean in (speech, speech[3000:6000], np.zeros(RATE)):
        expected = {name for name, score in speech_quality(clean, clean).items() if math.isnan(score)}
        scores = speech_quality(clean, np.full_like(clean, level))
        assert {name for name, score in scores.items() if math.isnan(score)} == expected
        assert all(scores[name] == FLOORS[name] for name in scores.keys() - expected)


def test_muted_segment_of_a_long_clip_scores_the_pesq_floor(monkeypatch):
    segment = synthesize_speech("see no may saw knee")
    monkeypatch.setattr("semibreve.tracks.enhancement.quality.PESQ_SEGMENT_SECONDS", len(segment) / RATE)
    half_muted = speech_quality(np.tile(segment, 2), np.concatenate([segment, np.zeros_like(segment)]))
    assert half_muted["pesq"] == pytest.approx((speech_quality(segment, segment)["pesq"] + 1) / 2)


@pytest.mark.parametrize("gain", [0, 1e-60])
def test_muting_a_hard_clip_does_not_raise_a_mean(gain):
    clean = synthesize_speech("see no may saw knee")
    noise = np.random.default_rng(0).normal(size=len(clean))
    easy = clean + 0.001 * noise
    hard = clean + 0.1 * noise
    means = []
    for outputs in ([easy, hard], [easy, gain * hard]):
        scorer = EnhancementScorer(None, None, with_gains=False)
        for output in outputs:
            scorer.add_clip(EnhancedClip(None, output, output, clean))
        assert scorer.count_uncomputed() == {}
        means.append(scorer.compute_metrics(np.ones(2, bool)))
    unmuted, muted = means
    assert muted["pesq"] < unmuted["pesq"]
    assert gain or all(muted[name] <= unmuted[name] for name in FLOORS)


def test_silent_output_has_full_wer_even_if_the_recogniser_hallucinates():
    scorer = EnhancementScorer(None, lambda _: "see no", with_gains=False)
    scorer.add_clip(EnhancedClip(SimpleNamespace(words=words_of("see no")), np.ones(RATE), np.zeros(RATE), None))
    assert scorer.compute_metrics(np.ones(1, bool)) == {"wer": 1}


def test_stft_is_invertible_and_matches_torch():
    samples = torch.randn(2, 4096)
    torch.testing.assert_close(compute_istft(compute_stft(samples)), samples)
    reference = torch.stft(
        samples, 512, 256, window=torch.hamming_window(512), pad_mode="constant", return_complex=True
    )
    torch.testing.assert_close(compute_stft(samples), reference.mT, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("kind", "penalty"), [("l1", torch.abs), ("l2", torch.square)])
def test_losses_match_their_formulas(kind, penalty):
    trainer = make_trainer(
        "mimic", layers="2+5", weight=0.3, mimic_distance=kind, spectral_distance=kind, spectrum="log"
    )
    method = trainer.method
    batch = trainer.batch_source.get_batch(0)
    enhanced = method.network(batch.noisy)
    activations, targets = (
        list(method.recogniser.iterate_activations(compute_log_mel(samples))) for samples in (enhanced, batch.clean)
    )
    expected = {
        "spectral": penalty(compute_stft(enhanced).abs().log1p() - compute_stft(batch.clean).abs().log1p()).mean(),
        "mimic": 0.3 * (penalty(activations[1] - targets[1]).mean() + penalty(activations[4] - targets[4]).mean()) / 2,
    }
    torch.testing.assert_close(method.loss(batch, trainer.progress), expected)
    with pytest.raises(SemibreveError, match="layers must be from 1 to 7"):
        method.task.percepts(method.recogniser, enhanced, "8")


def test_a_pretrained_recogniser_adds_a_word_error_rate(real_data):
    """Synthetic tones contain no words, so every word is an error. Real speech is transcribed correctly."""
    write_pairs()
    assert pipeline.train_run(prepare_speech_run("noisy", word_recogniser="wav2vec2-base-960h"))["metrics"]["wer"] >= 1
    speech, _ = soundfile.read(real_data / "voicebank/clean_testset_wav" / "p232_003.wav", dtype="float32")
    assert WordRecogniser("wav2vec2-base-960h", torch.device("cpu"))(speech).startswith("SIX SPOONS OF FRESH SNOW")


def test_spectral_compression_preserves_phase():
    spectra = torch.polar(torch.tensor([[[1.0, 1024]]]), torch.tensor([[[0, torch.pi / 2]]]))
    expected = torch.tensor([[[2, 16, 1.3, 0, 0, 10.4]]])
    torch.testing.assert_close(compress_spectra(spectra), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "term"), [("mimic", "mimic"), ("joint", "mimic"), ("unpaired", "recognition")])
def test_the_frozen_recogniser_passes_gradients_and_never_changes(name, term):
    trainer = make_trainer(name)
    method = trainer.method.train()
    before = copy.deepcopy(method.recogniser.state_dict())
    method.loss(trainer.batch_source.get_batch(0), trainer.progress)[term].backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in method.network.parameters())
    trainer.train_until(lambda: False)
    trainer.finalize_model()
    assert any("running_mean" in key for key in before)
    assert are_weights_equal(before, method.recogniser.state_dict())
    if name == "joint":
        assert not torch.equal(method.listener.front[0].convolution.weight, before["front.0.convolution.weight"])


def test_unpaired_never_reads_a_clean_signal():
    """The teacher trains on another dataset. Changing the clean signals affects only the control, `spectral`."""
    rows = make_speech_rows()
    write_pairs(rows)
    shutil.copytree("clean", "read")
    write_pairs([[row[1].replace("clean", "read"), *row[2:]] for row in rows], "path,text,speaker,split", "read.csv")
    results = []
    for _ in range(2):
        runs = [
            prepare_speech_run(name, recogniser_dataset="read.csv", batch_size=12, steps=1)
            for name in ("unpaired", "spectral")
        ]
        experiment, _ = build_trainer(runs[0])
        assert experiment.get_batch(0).clean.numel() == 0
        # Only the stored clean signals change, so that the clips keep their order.
        results.append(list(map(train_and_load_weights, runs)))
        values = np.memmap(runs[0].config.features_directory / "features.f16", np.float16, "r+")
        for utterance in experiment.store.utterances:
            values[utterance.offset + utterance.sample_count : utterance.offset + 2 * utterance.sample_count] *= 0.5
        values.flush()
        write_checksums(runs[0].config.features_directory)
        for run in runs:
            shutil.rmtree(run.directory)
    assert [are_weights_equal(*pair) for pair in zip(*results, strict=True)] == [True, False]


@pytest.mark.parametrize("name", NETWORKS)
def test_each_network_overfits_one_batch_and_can_be_traced(name):
    learning_rate = {"small": 3e-3, "wide_resnet": 2e-4, "dnn": 3e-4}.get(name, 1e-3)
    # A real-valued mask cannot correct the phase, so only a magnitude loss can approach zero.
    trainer = make_trainer("spectral", network=name, spectrum="log", clip_seconds=0.25, batch_size=1, weight_decay=0)
    batch = trainer.batch_source.get_batch(0)
    losses = []
    trainer.optimizer.learning_rate.fill_(learning_rate)
    while len(losses) < 150 and (not losses or losses[-1] > losses[0] / 8):
        losses.append(accumulate_gradients(trainer.method, batch, trainer.progress)["spectral"].item())
        trainer.optimizer.step()
    assert losses[-1] <= losses[0] / 8
    method = trainer.method.eval()
    constants = {}
    graph = TracedGraph(json.loads(json.dumps(trace_function(method, batch.noisy, constants))), constants)
    torch.testing.assert_close(graph(batch.clean), method(batch.clean), atol=1e-5, rtol=1e-4)


def test_enhancer_is_equivariant_to_input_gain():
    network = Enhancer("small").eval()
    samples = torch.randn(1, 8192)
    torch.testing.assert_close(network(samples / 1000) * 1000, network(samples), atol=1e-4, rtol=1e-3)


@given(st.integers(1, 700), st.integers(1, 300))
def test_overlap_add_preserves_sample_alignment(length, block_size):
    samples = np.random.default_rng(0).normal(size=length).astype(np.float32)
    processor = OverlapAddProcessor(torch.neg, 64)
    outputs = [processor.feed(samples[start : start + block_size]) for start in range(0, length, block_size)]
    np.testing.assert_allclose(np.concatenate([*outputs, processor.finish()]), -samples, atol=1e-6)


def test_cross_fade_is_continuous_between_windows():
    gains = iter([1, 2] * 20)
    enhanced = OverlapAddProcessor(lambda window: window * next(gains), 4096).process_final(np.ones(30_000, np.float32))
    assert np.ptp(enhanced) == pytest.approx(1)
    assert np.abs(np.diff(enhanced)).max() < 0.002


@pytest.mark.parametrize("name", [name for name, track in TRACK_OF.items() if track != "tagging"])
def test_every_speech_method_passes_the_method_checks(name):
    assert not [
        finding
        for finding in MethodChecker(read_method(name), {}, prepare_fixture_run).run_checks()
        if finding.verdict == "FAIL"
    ]


def test_students_share_a_teacher_and_their_keys_depend_on_it():
    write_pairs()
    mimic = plan_speech_run("mimic")
    joint = plan_speech_run("joint", seed=3)
    other = plan_speech_run("mimic", recogniser_steps=3)
    assert mimic.teachers["recogniser"].key == joint.teachers["recogniser"].key != other.teachers["recogniser"].key
    assert mimic.evaluation_runs["judge"].config.method_settings == {"network": "bigru"}
    Path("methods").mkdir()
    Path("methods/ctc.py").write_text(read_method("ctc").sources["ctc"] + "EDITED = True\n")
    assert plan_speech_run("mimic").key != mimic.key


def test_the_bundled_suites_share_their_teachers():
    names = {suite: [run.config.method.name for run in plan_suite(suite)] for suite in ("enhancement", "reading")}
    assert (names["enhancement"].count("ctc"), len(names["enhancement"])) == (2, 10)
    # The reversed methods add two BiGRU teachers, and word detection adds two recognisers with the `brief` recipe.
    assert (names["reading"].count("teacher_student"), len(names["reading"])) == (4, 13 + 2 + 2)


def test_workflow_trains_teachers_first_and_the_leaderboard_omits_user_audio():
    settings = BRIEF | {"recogniser_dataset": "none"}
    write_suite(datasets=[write_pairs()], methods=["noisy", "mimic"], labels=["100%"], set=settings)
    run_semibreve("run", "suite.yaml")
    records = {record["method"]: record for record in read_records().values()}
    assert (len(read_records()), records["noisy"]["steps"], len(records["mimic"]["teachers"])) == (5, 0, 1)
    assert records["noisy"]["metrics"]["si_sdr"] == pytest.approx(9.5, abs=2)
    assert [row["si_sdr"] for row in records["noisy"]["breakdowns"]["Gain by SNR"].values()] == pytest.approx(
        [0] * len(records["noisy"]["breakdowns"]["Gain by SNR"]), abs=1e-3
    )
    assert len(records["mimic"]["breakdowns"]["Gain by phone"]) > 2
    index_html = Path("public/index.html").read_text()
    assert "Enhancement: pairs, quick recipe" in index_html
    assert "eSTOI, %" in index_html
    assert "enhancement,pairs,quick,mimic,100%,1,0,si_sdr," in Path("public/results.csv").read_text()
    assert not list(Path("public").rglob("*.wav"))
    run_semibreve("board", "--own-audio")
    assert soundfile.info(next(Path("public").rglob("*.wav"))).samplerate == RATE
    run_semibreve("run", "suite.yaml")
    assert not list(Path("public").rglob("*.wav"))
    run_semibreve("publish", "--dataset", "pairs")
    run_semibreve("publish", "--check")


def test_clips_without_a_metric_are_counted():
    rows = make_speech_rows()
    rows[7][1] = ""
    write_pairs(rows)
    record = json.loads((train_speech_run("spectral").directory / "result.json").read_text())
    assert record["uncomputed"]["si_sdr"] == 1
    assert "per" not in record["uncomputed"]


def test_predict_keeps_names_rates_lengths_and_channels_and_never_overwrites():
    write_pairs()
    run = train_speech_run("spectral", clip_seconds=0.5)
    generator = np.random.default_rng(0)
    shapes = {
        "a.wav": (RATE, 1, 3),
        "b/c.flac": (44_100, 2, 70_001),
        "b/d.ogg": (8000, 1, 9001),
        "e.wav": (RATE, 1, 30_000),
    }
    for name, (rate, channels, frames) in shapes.items():
        write_audio(f"in/{name}", generator.normal(0, 0.1, (frames, channels)), rate)
    Path("in/broken.wav").write_text("not audio")
    assert (
        "in/broken.wav: cannot be decoded"
        in run_semibreve("predict", run.directory, "in", "--output", "out", status=1).stderr
    )
    assert list_files("out") == list(shapes)
    for name, shape in shapes.items():
        info = soundfile.info(f"out/{name}")
        assert (info.samplerate, info.channels, info.frames) == shape
    samples = soundfile.read("in/e.wav", dtype="float32")[0]
    model = api.load(run.directory)
    experiment, trainer = build_trainer(run)
    trainer.method.load_state_dict(train_and_load_weights(run))
    with torch.no_grad():
        expected = OverlapAddProcessor(trainer.method.eval(), experiment.window_length).process_final(samples)
    np.testing.assert_allclose(soundfile.read("out/e.wav")[0], expected, atol=1e-4)
    np.testing.assert_allclose(model.predict(np.stack([samples, -samples]), RATE), [expected, -expected], atol=1e-5)
    assert "is there already" in run_semibreve("predict", run.directory, "in/e.wav", "--output", "in", status=1).stderr
    assert (
        "--prompt does not apply" in run_semibreve("predict", run.directory, "in", "--prompt", "see", status=1).stderr
    )


def test_resampling_adds_no_delay():
    write_pairs()
    time = np.arange(11 * 44_100) / 44_100
    samples = np.sin(2 * np.pi * 440 * time) * np.hanning(len(time))
    np.testing.assert_allclose(
        api.load(train_speech_run("noisy").directory).predict(samples, 44_100), samples, atol=1e-3
    )
