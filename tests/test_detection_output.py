"""`predict`, `suggest` and ONNX export on long recordings, from annotation files to detections."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from field_helpers import (
    CALLS,
    RATE,
    SHORT_TRAINING,
    assert_finds_calls,
    make_recording,
    parse_rows,
    run_cli,
    train_detector,
    write_annotated_recording,
)

import semibreve as api
from helpers import CHECKOUT, PITCHES, make_tone, write_audio, write_manifest
from semibreve import SemibreveError
from semibreve.data.manifests.label_files import collect_annotations
from semibreve.tracks.tagging.predictor import Tagger

SINGLE_LABEL_MODEL = CHECKOUT / "tests" / "fixtures" / "released" / "model-without-track.npz"


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("detector"))
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        return train_detector()


def list_detections(rows):
    return [(row["start"], row["end"], row["label"]) for row in rows]


def test_each_call_is_one_row_in_the_command_and_in_python(detector):
    write_audio("new.wav", make_recording(seed=50))
    rows = parse_rows(run_cli("predict", detector, "new.wav"))
    assert list(rows[0]) == ["path", "label", "confidence", "start", "end"]
    assert_finds_calls(list_detections(rows))
    frame = api.load(detector).predict(make_recording(seed=50, rate=44_100), 44_100)
    assert_finds_calls(frame[["start", "end", "label"]].values.tolist())


def test_background_and_silence_get_no_detection(detector):
    write_audio("new/noise.wav", make_recording([], 10, seed=50))
    write_audio("new/silence.wav", np.zeros(10 * RATE))
    write_audio("new/offset.wav", np.full(10 * RATE, 0.01))
    assert run_cli("predict", detector, "new/silence.wav", "new/offset.wav", "--threshold=1e-30").count("\n") == 1
    assert run_cli("predict", detector, "new", "--merge") == "path,label,confidence,start,end\n"
    frame = api.load(detector).predict("new")
    assert (len(frame), frame["confidence"].dtype) == (0, float)


def test_silence_gets_no_detection_when_its_upper_bands_are_extrapolated(detector):
    stored = api.load(detector).stored
    rising_spectrum = np.linspace(-60, 0, stored.frontend.bands).tolist()
    model = Tagger(detector, replace(stored, spectrum=rising_spectrum))
    assert model.predict(np.zeros(8000), 2000, threshold=1e-30).empty


def test_one_species_is_detected():
    owls = [call for call in CALLS if call[2] == "owl"]
    for seed, calls in enumerate([owls, owls, owls, []]):
        write_annotated_recording(f"field/{seed}", calls, seed)
    run_cli("collect", "field", "--output=clips.csv")
    assert "owl" in run_cli("inspect", "clips.csv")
    run_cli("train", "--dataset=clips.csv", "--fold=none", *SHORT_TRAINING)
    write_audio("new.wav", make_recording(owls, seed=50))
    assert_finds_calls(list_detections(parse_rows(run_cli("predict", "runs/latest", "new.wav"))), owls)


def test_one_long_label_does_not_end_detection_with_a_single_label_model():
    rows = [[write_audio("nothing.wav", make_recording([], 60, seed=9)), "background", "", ""]]
    for seed in range(3):
        path = write_audio(f"{seed}.wav", make_recording(seconds=20, seed=seed))
        spans = [*CALLS, (13, 14, "background"), (17, 18, "background")]
        rows += [[path, label, start, end] for start, end, label in spans]
    write_audio("new.wav", make_recording(seconds=60, seed=50))
    write_audio("pool.wav", make_recording([(20, 21, "owl"), (41, 42, "wren")], 60, seed=51))
    manifest = write_manifest([*rows, ["pool.wav", "", "", ""]], "path,label,start,end")
    run_cli("train", "--dataset", manifest, "--fold=none", *SHORT_TRAINING)
    track = run_cli("predict", "runs/latest", "new.wav", "--merge", "--format=audacity")
    labels = [line.removesuffix(" [predicted]").split("\t") for line in track.splitlines()]
    assert_finds_calls([label for label in labels if label[2] != "background"])
    suggestions = parse_rows(run_cli("suggest", "runs/latest", "--count=2"))[:2]
    assert {(row["start"], row["guess"]) for row in suggestions} == {("20.0", "owl"), ("41.0", "wren")}


def test_scores_cover_overlapping_windows_and_agree_with_thresholds(detector):
    write_audio("new.wav", make_recording(seconds=13.8, seed=50))
    model = api.load(detector)
    scores = model.predict("new.wav", scores=True)
    assert list(scores) == ["path", "start", "end", "owl", "wren"]
    assert scores["start"].tolist() == [index / 2 for index in range(27)]
    assert scores["end"].tolist() == [*(1 + index / 2 for index in range(26)), 13.8]
    rows = parse_rows(run_cli("predict", detector, "new.wav", "--scores"))
    assert [float(row["wren"]) for row in rows] == pytest.approx(scores["wren"].tolist(), abs=1e-4)
    threshold = float(scores["owl"].nlargest(3).min())
    windows = model.predict("new.wav", per="window", threshold=threshold)
    assert windows.query("label == 'owl'")["start"].tolist() == sorted(scores.nlargest(3, "owl")["start"])
    whole_file = model.predict("new.wav", per="file")
    assert whole_file["confidence"].tolist() == scores[["owl", "wren"]].max().tolist()
    rows = parse_rows(run_cli("predict", detector, "new.wav", "--threshold=1e-9"))
    assert list_detections(rows) == [("0.000", "13.800", "owl"), ("0.000", "13.800", "wren")]


def test_scores_do_not_depend_on_neighbouring_files_or_on_threads(detector):
    model = api.load(detector)
    recordings = [make_recording([(0.2, 0.3, "owl")], seconds, seed) for seed, seconds in enumerate([0.4, 70, 3.3])]
    separate = np.concatenate([model.predict(samples, RATE, scores=True)["owl"] for samples in recordings])
    torch.set_num_threads(3)
    try:
        together = model.predict(recordings, RATE, scores=True)["owl"]
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(1)
    np.testing.assert_allclose(together, separate, atol=1e-6)


def test_a_threshold_drops_a_single_label_models_rows_before_merging():
    low = make_tone(PITCHES["low"], 0)
    samples = np.concatenate([low, make_tone(500, 0), low, low])
    model = api.load(SINGLE_LABEL_MODEL)
    windows = model.predict(samples, 8000)
    assert windows["confidence"].idxmin() == 1
    merged = model.predict(samples, 8000, merge=True, threshold=windows["confidence"].nsmallest(2).mean())
    assert merged[["start", "end"]].values.tolist() == [[0, 0.25], [0.5, 1]]
    scores = model.predict(samples, 8000, scores=True)[model.classes]
    assert scores.max(axis=1).tolist() == windows["confidence"].tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--threshold=0"], "above 0 and at most 1"),
        (["--threshold=nan"], "above 0 and at most 1"),
        (["--scores", "--merge"], "neither merge nor threshold"),
        (["--scores", "--format=raven"], "--scores writes CSV"),
    ],
)
def test_invalid_options_are_rejected(detector, options, message):
    with pytest.raises(SystemExit, match=message):
        run_cli("predict", detector, "new.wav", *options)


def test_one_raven_table_covers_many_recordings_and_is_read_back(detector):
    for seed, (name, calls) in enumerate([("a/x", CALLS[:2]), ("b/empty", []), ("b/x", CALLS[2:])], 50):
        write_audio(f"new/{name}.wav", make_recording(calls, seed=seed))
    run_cli("predict", detector, "new", "--format=raven", "--output=new/calls.txt")
    rows = parse_rows(Path("new/calls.txt").read_text(), "\t")
    assert [row["Selection"] for row in rows] == list("1234")
    assert [row["Begin Path"] for row in rows] == [str(Path(f"new/{site}/x.wav").absolute()) for site in "aabb"]
    assert [float(row["Begin Time (s)"]) - float(row["File Offset (s)"]) for row in rows] == [0, 0, 28, 28]
    clips = collect_annotations(Path("new"), include_predictions=True).clips
    collected = [[str(clip.path), *clip.class_names, clip.start, clip.end] for clip in clips if clip.is_labelled]
    assert collected == api.load(detector).predict("new")[["path", "label", "start", "end"]].values.tolist()
    with pytest.raises(SystemExit, match="is there already"):
        run_cli("predict", detector, "new", "--format=raven", "--output=new/calls.txt")


@pytest.mark.parametrize("output_format", ["audacity", "raven"])
def test_a_label_file_without_detections_is_not_collected_as_background(detector, output_format):
    write_audio("new/calls.wav", make_recording(seed=50))
    write_audio("new/noise.wav", make_recording([], seed=51))
    run_cli("predict", detector, "new", f"--format={output_format}", "--output=new")
    assert len(list(Path("new").glob("*.txt"))) == 2
    clips = collect_annotations(Path("new"), include_predictions=True).clips
    assert_finds_calls([(clip.start, clip.end, *clip.class_names) for clip in clips if clip.is_labelled])


def test_suggestions_are_the_few_calls_in_a_pool_and_can_be_trained_on():
    pool_calls = [(20, 21, "owl"), (41.5, 42.5, "wren"), (90, 94, "owl")]
    write_audio("field/pool.wav", make_recording(pool_calls, 120, seed=50))
    run = train_detector(recording_count=3)
    run_cli("suggest", run, "--count=4", "--output=next.csv")
    rows = parse_rows(Path("next.csv").read_text())
    suggestions = sorted((float(row["start"]) + 0.5, row["guess"]) for row in rows[:3])
    for (centre, guess), (start, end, label) in zip(suggestions, pool_calls, strict=True):
        assert (guess, start <= centre <= end) == (label, True)
    assert not 89 < float(rows[3]["start"]) < 93
    assert {row["label"] for row in rows[:4]} == {""}

    def list_cells(rows):
        return sorted((row["path"], row["label"], row["start"], row["end"]) for row in rows)

    assert list_cells(rows[4:]) == list_cells(parse_rows(Path("clips.csv").read_text()))
    rows[:4] = [row | {"label": row["guess"] if index < 3 else "none"} for index, row in enumerate(rows[:4])]
    manifest = write_manifest([row.values() for row in rows], ",".join(rows[0]), "filled.csv")
    assert api.train(manifest, "supervised", fold="none", steps=1, bands=16)["clips"]["labelled"] == 3 + 4


def run_onnx(path, windows):
    import onnx.reference

    model = onnx.load(path)
    onnx.checker.check_model(model, full_check=True)
    with np.errstate(over="ignore"):
        (probabilities,) = onnx.reference.ReferenceEvaluator(model).run(None, {"waveform": np.float32(windows)})
    return probabilities, {entry.key: json.loads(entry.value) for entry in model.metadata_props}


def test_an_onnx_detector_gives_the_scores_of_predict(detector):
    pytest.importorskip("onnxscript")
    run_cli("export", detector, "--output=model.onnx")
    model = api.load(detector)
    # More windows than one traced batch, of which the last are silent.
    samples = np.r_[make_recording(seconds=model.stored.batch_size / 2, seed=50), np.zeros(2 * RATE)]
    probabilities, metadata = run_onnx(
        "model.onnx", np.lib.stride_tricks.sliding_window_view(samples, RATE)[:: RATE // 2]
    )
    assert metadata == {
        "classes": ["owl", "wren"],
        "multi_label": True,
        "thresholds": list(model.thresholds.values()),
        "sample_rate": RATE,
        "window_samples": RATE,
        "hop_samples": RATE // 2,
    }
    np.testing.assert_allclose(probabilities, model.predict(samples, RATE, scores=True)[model.classes], atol=1e-3)
    assert probabilities[-1].max() == 0 < 0.5 < probabilities.max()
    assert str(CHECKOUT).encode() not in Path("model.onnx").read_bytes()
    with pytest.raises(SemibreveError, match="is there already"):
        model.export_onnx("model.onnx")


def test_an_onnx_classifier_gives_the_scores_of_predict():
    pytest.importorskip("onnxscript")
    model = api.load(SINGLE_LABEL_MODEL)
    model.export_onnx("model.onnx")
    windows = [make_tone(pitch, 0) for pitch in PITCHES.values()]
    probabilities, metadata = run_onnx("model.onnx", windows)
    assert (metadata["multi_label"], metadata["thresholds"]) == (False, None)
    np.testing.assert_allclose(probabilities, model.predict(windows, 8000, scores=True)[model.classes], atol=1e-3)
