"""Stored models: `predict`, and `suggest` for active learning."""

import csv
import io
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr

import semibreve as api
from helpers import (
    CHECKOUT,
    PITCHES,
    make_tone,
    make_tone_rows,
    make_tones,
    prepare_run,
    run_semibreve,
    write_audio,
    write_manifest,
)
from semibreve import SemibreveError, pipeline
from semibreve.data.manifests.reader import read_manifest
from semibreve.data.splits.split import Split

SHORT_SETTINGS = {"steps": 60, "batch_size": 8, "bands": 16}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """The path of a model trained on the tones. Its dataset, run and cache are deleted."""
    directory = tmp_path_factory.mktemp("model")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        record = api.train(make_tones(Path("tones")), "supervised", fold="none", device="cpu", **SHORT_SETTINGS)
        shutil.copy(Path(record["path"], "model.npz"), "tones.npz")
        for name in ("tones", "runs", "cache"):
            shutil.rmtree(name)
    return directory / "tones.npz"


def parse_csv(text):
    return list(csv.DictReader(io.StringIO(text)))


def concatenate_tones(*labels):
    return np.concatenate([make_tone(PITCHES[label], seed) for seed, label in enumerate(labels)])


def get_test_clips(run):
    clips = run.config.dataset.clip_index.clips
    return [clips[index] for index in Split.load(run.split_path).test]


def assert_predict_reproduces_the_score(run):
    record = pipeline.train_run(run)
    clips = get_test_clips(run)
    paths = [str(clip.path) for clip in clips]
    predicted_rows = parse_csv(run_semibreve("predict", run.directory, *paths).stdout)
    assert [row["path"] for row in predicted_rows] == paths
    assert list(predicted_rows[0]) == ["path", "label", "confidence"]
    assert [row["label"] for row in predicted_rows] == api.load(record).predict(paths)["label"].tolist()
    is_correct = [row["label"] == clip.label for row, clip in zip(predicted_rows, clips, strict=True)]
    assert np.packbits(is_correct).tobytes().hex() == record["correct"]
    assert 0 < record["metrics"]["accuracy"] == np.mean(is_correct) < 1


@pytest.mark.parametrize("dataset", ["esc10", "fsdd"])
def test_predict_reproduces_a_corpus_runs_score(real_data, dataset):
    assert_predict_reproduces_the_score(prepare_run(dataset, **SHORT_SETTINGS))


@pytest.mark.parametrize("recipe", ["quick", "paper"])
def test_predict_reproduces_the_score_of_clips_that_span_several_windows(recipe):
    rng = np.random.default_rng(0)
    for clip_index in range(40):
        pitches = rng.choice(list(PITCHES.values()), 1 + clip_index % 4)
        samples = np.concatenate(
            [make_tone(pitch, [clip_index, window_index]) for window_index, pitch in enumerate(pitches)]
        )
        write_audio(f"noise/{clip_index % 2}/{clip_index}.wav", samples)
    assert_predict_reproduces_the_score(
        prepare_run("noise", recipe=recipe, clip_seconds=0.25, fft=256, hop=64, steps=20)
    )


def test_a_methods_custom_forward_is_exported_and_loads_without_its_source(tones):
    Path("methods").mkdir()
    Path("methods/rolled.py").write_text(
        "from .supervised import Supervised\nclass Rolled(Supervised):\n"
        "    def forward(self, inputs):\n        return self.network(inputs).roll(1, 1)\n"
    )
    record = api.train(tones, "rolled", labels="100%", **SHORT_SETTINGS)
    shutil.rmtree("methods")
    assert api.load(record["path"]).predict(make_tone(PITCHES["high"], 0), 8000)["label"].tolist() == ["low"]


@pytest.mark.parametrize("expression_suffix", ["* inputs.std().item()", "+ torch.rand(3)"])
def test_an_untraceable_model_is_evaluated_and_logs_that_it_is_not_saved(tones, expression_suffix):
    Path("methods").mkdir()
    Path("methods/odd.py").write_text(
        "import torch\nfrom .supervised import Supervised\nclass Odd(Supervised):\n"
        f"    def forward(self, inputs):\n        return self.network(inputs) {expression_suffix}\n"
    )
    run = prepare_run(method="odd")
    assert "accuracy" in pipeline.train_run(run)["metrics"]
    assert "No model is kept" in (run.directory / "log.txt").read_text()
    with pytest.raises(SemibreveError, match="There is no model"):
        api.load(run.directory)


def test_training_without_a_test_fold_reports_no_metrics(tones):
    arguments = ["--dataset=tones", "--method=supervised", "--fold=none", "--set=steps=2", "--json"]
    record = json.loads(run_semibreve("train", *arguments).stdout)
    assert (record["metrics"], record["fold"], record["clips"]["labelled"]) == ({}, None, 30)
    assert api.load_results().empty


def test_a_model_of_format_1_still_opens():
    model = api.load(CHECKOUT / "tests" / "fixtures" / "released" / "model-without-track.npz")
    predictions = model.predict([make_tone(pitch, 0) for pitch in PITCHES.values()], 8000)
    assert predictions["label"].tolist() == list(PITCHES)
    assert predictions["confidence"].tolist() == pytest.approx([0.8704, 0.8813, 0.7316], abs=0.001)


@pytest.mark.parametrize(
    ("mutate_metadata", "message"),
    [
        (lambda metadata: metadata.update(format=2), "format version is 2.*Upgrade"),
        (
            lambda metadata: metadata["programs"]["logits"].append(["from_file.default", ["x"], {}, []]),
            "not an operation",
        ),
        (
            lambda metadata: metadata["programs"]["logits"].append(["save.default", [1, "x"], {}, []]),
            "not an operation",
        ),
        (lambda metadata: metadata.pop("classes"), "cannot be read"),
    ],
)
def test_an_invalid_model_file_is_rejected(model_path, mutate_metadata, message):
    arrays = dict(np.load(model_path))
    mutate_metadata(metadata := json.loads(arrays["about"].tobytes()))
    np.savez("other.npz", **arrays | {"about": np.frombuffer(json.dumps(metadata).encode(), np.uint8)})
    with pytest.raises(SemibreveError, match=message):
        api.load("other.npz")


def test_predictions_are_invariant_to_file_format_and_array_layout(model_path):
    model = api.load(model_path)
    for label, pitch in PITCHES.items():
        waveform = make_tone(pitch, 99)
        upsampled = soxr.resample(waveform, 8000, 48_000)
        paths = [write_audio(f"{label}/a.{suffix}", upsampled, 48_000) for suffix in ("wav", "flac", "ogg", "mp3")]
        paths.append(write_audio(f"{label}/stereo.wav", np.stack([waveform, waveform], 1)))
        assert model.predict(paths)["label"].tolist() == [label] * 5
        arrays = [
            upsampled,
            np.stack([upsampled, upsampled]),
            np.stack([upsampled, upsampled], 1),
            (upsampled * 32767).astype(np.int16),
        ]
        predictions = model.predict(arrays, rate=48_000)
        assert (predictions["path"].tolist(), set(predictions["label"])) == (list("0123"), {label})
        assert np.ptp(predictions["confidence"]) < 0.01


def test_predictions_on_real_audio_are_robust_to_resampling(real_data):
    run = prepare_run("esc10", labels="100%", steps=150, bands=32, batch_size=16)
    model = api.load(pipeline.train_run(run))
    paths = [clip.path for clip in get_test_clips(run)]
    before = model.predict(paths)
    waveforms = [soundfile.read(path, dtype="float32") for path in paths]

    def measure_prediction_change(rate, input_rate):
        """Return the fraction of labels that change, and the mean absolute change in confidence."""
        arrays = [
            soxr.resample(soxr.resample(waveform, source_rate, rate), rate, input_rate)
            for waveform, source_rate in waveforms
        ]
        after = model.predict(arrays, input_rate)
        return (after["label"] != before["label"]).mean(), (after["confidence"] - before["confidence"]).abs().mean()

    assert measure_prediction_change(48_000, 48_000)[0] < 0.03
    # Once a recording is upsampled, its sample rate no longer indicates which bands are missing.
    changed_fraction, confidence_shift = measure_prediction_change(16_000, 16_000)
    _, upsampled_confidence_shift = measure_prediction_change(16_000, 44_100)
    assert changed_fraction < 0.25
    assert confidence_shift < upsampled_confidence_shift


def test_predict_reproduces_the_score_of_clips_at_mixed_rates():
    for label, pitch in PITCHES.items():
        for index in range(30):
            rate = 16_000 if index % 3 else 4_000
            write_audio(
                f"tones/{label}/{index}.wav", make_tone(pitch if index % 2 else 500, [pitch, index], rate=rate), rate
            )
    assert_predict_reproduces_the_score(prepare_run(**SHORT_SETTINGS))


def test_a_long_recording_is_labelled_in_windows(model_path):
    write_audio("day/long.wav", concatenate_tones("low", "low", "high", "middle", "middle")[:-400])
    windows = parse_csv(run_semibreve("predict", model_path, "./day").stdout)
    assert {row["path"] for row in windows} == {"./day/long.wav"}
    assert [row["label"] for row in windows] == ["low", "low", "high", "middle", "middle"]
    run_semibreve("predict", model_path, "day", "--merge", "--format=audacity", "--output=labels")
    assert Path("labels/long.wav.labels.txt").read_text() == (
        "0.000000\t0.500000\tlow [predicted]\n0.500000\t0.750000\thigh [predicted]\n"
        "0.750000\t1.200000\tmiddle [predicted]\n"
    )
    raven = run_semibreve("predict", model_path, "day/long.wav", "--format=raven").stdout
    third_row = list(csv.DictReader(io.StringIO(raven), delimiter="\t"))[2]
    assert (third_row["Selection"], third_row["Begin Time (s)"], third_row["Annotation"]) == ("3", "0.500000", "high")
    assert len(api.load(model_path).predict("day", per="file")) == 1


def test_unreadable_files_are_reported_and_the_others_labelled(model_path):
    write_audio("=a.wav", make_tone(300, 0))
    write_audio("z.wav", make_tone(1800, 0))
    Path("text.wav").write_text("no")
    write_audio("nan.wav", np.r_[np.tile(make_tone(800, 0), 600), np.nan], subtype="FLOAT")
    result = run_semibreve("predict", model_path, "=a.wav", "text.wav", "nan.wav", "gone.wav", "z.wav", status=1)
    assert [(row["path"], row["label"]) for row in parse_csv(result.stdout)] == [("./=a.wav", "low"), ("z.wav", "high")]
    assert all(f"\n  {name}.wav: " in result.stderr for name in ("text", "nan", "gone"))


@pytest.mark.parametrize("output", ["day/a.wav", "link.csv", "corrected.csv"])
def test_predict_does_not_overwrite_an_existing_file(model_path, output):
    write_audio("day/a.wav", make_tone(300, 0))
    Path("link.csv").symlink_to("day/a.wav")
    Path("corrected.csv").write_text("path,label,confidence\na.wav,dog,0.5\n")
    original_bytes = Path(output).read_bytes()
    run_semibreve("predict", model_path, "day", "--output", output, status=1)
    assert Path(output).read_bytes() == original_bytes


def test_a_glob_that_matches_two_runs_is_rejected(tones):
    runs = [api.train("tones", "supervised", fold="none", seed=seed, steps=2)["path"] for seed in (0, 1)]
    result = run_semibreve("predict", *runs, "tones", status=1)
    assert ("are both runs" in result.stderr, result.stdout) == (True, "")


def test_labelled_segments_are_not_suggested(tones):
    write_audio("long.wav", concatenate_tones(*["low"] * 8))
    manifest_rows = [[path, label, "", ""] for path, label, _ in make_tone_rows()]
    manifest = write_manifest(
        [*manifest_rows, ["long.wav", "low", 0.3, 1.0], ["long.wav", "", "", ""]], "path,label,start,end"
    )
    record = api.train(manifest, "supervised", fold="none", steps=2, clip_seconds=0.25)
    output_rows = parse_csv(run_semibreve("suggest", record["path"]).stdout)
    assert sorted(float(row["start"]) for row in output_rows if row["guess"]) == [0, 1, 1.25, 1.5, 1.75]


def test_suggestions_keep_a_manifests_extra_columns(tones):
    manifest_rows = [
        [path, label if index % 3 else "", "old", f"-{index}.5", f"={path}"]
        for index, (path, label, _) in enumerate(make_tone_rows())
    ]
    manifest = write_manifest(manifest_rows, "file,label,guess,Latitude,species")
    record = api.train(manifest, "supervised", fold="none", steps=2)
    text = run_semibreve("suggest", record["path"], "--count=2").stdout
    assert text.startswith("path,label,guess,Latitude,species\n")
    extra_cells = {os.path.relpath(row["path"]): (row["Latitude"], row["species"]) for row in parse_csv(text)}
    assert extra_cells == {path: (latitude, f"'{note}") for path, *_, latitude, note in manifest_rows}
    assert [row["guess"] in PITCHES for row in parse_csv(text) if row["guess"]] == [True, True]


def test_suggestions_keep_extra_columns_when_the_manifest_directory_is_a_symlink():
    make_tones(Path("survey/tones"))
    manifest_rows = [
        [path, label if index % 3 else "", index] for index, (path, label, _) in enumerate(make_tone_rows())
    ]
    record = api.train(
        write_manifest(manifest_rows, "path,label,note", "survey/clips.csv"), "supervised", fold="none", steps=2
    )
    Path("survey").symlink_to(Path("survey").rename("archive"))
    output_rows = parse_csv(run_semibreve("suggest", record["path"], "--count=2").stdout)
    assert {Path(row["path"]).parts[-3:]: int(row["note"]) for row in output_rows} == {
        Path(path).parts: note for path, _, note in manifest_rows
    }


def test_suggestions_keep_ignored_columns_and_they_stay_ignored(tones):
    manifest_rows = [
        [path, label if index % 3 else "", "", "pond", "0.1"] for index, (path, label, _) in enumerate(make_tone_rows())
    ]
    record = api.train(
        write_manifest(manifest_rows, "path,label,group,Site,Duration"), "supervised", fold="none", steps=2
    )
    run_semibreve("suggest", record["path"], "--count=2", "--output=next.csv")
    assert {(row["Site"], row["Duration"]) for row in parse_csv(Path("next.csv").read_text())} == {("pond", "0.1")}
    assert {(clip.group, clip.end) for clip in read_manifest(Path("next.csv"))} == {(None, None)}


@pytest.mark.parametrize("train_directory", ["tones", "tones/train"])
def test_suggestions_can_be_filled_in_and_trained_on(train_directory):
    make_tones(Path(train_directory))
    if train_directory != "tones":
        for index, (label, pitch) in enumerate(PITCHES.items()):
            write_audio(f"tones/test/{label}/a.wav", make_tone(pitch, 50 + index))
    # The windows from 1 s to 1.5 s are out of distribution.
    ambiguous_tones = [make_tone(500, 0), make_tone(1250, 1)]
    write_audio(
        "tones/unlabelled/long.wav",
        np.concatenate([concatenate_tones(*["low"] * 4), *ambiguous_tones, concatenate_tones("high")]),
    )
    for index in range(30):
        write_audio(f"tones/unlabelled/{index}.wav", make_tone(1800, 100 + index))
    record = api.train("tones", "supervised", fold="none", **SHORT_SETTINGS)
    Path("sheets").mkdir()
    run_semibreve("suggest", record["path"], "--count=4", "--output=sheets/next.csv")
    run_semibreve("suggest", record["path"], "--output=sheets/next.csv", status=1)
    output_rows = parse_csv(Path("sheets/next.csv").read_text())
    assert [bool(row["guess"]) for row in output_rows[:5]] == [True] * 4 + [False]
    assert all("unlabelled" in row["path"] and not row["label"] for row in output_rows[:4])
    assert {"1.0", "1.25"} & {row["start"] for row in output_rows[:4]}

    with Path("sheets/next.csv").open("w") as file:
        writer = csv.DictWriter(file, list(output_rows[0]))
        writer.writeheader()
        writer.writerows(row | {"label": row["label"] or row["guess"]} for row in output_rows)
    retrained_record = api.train("sheets/next.csv", "supervised", fold="none", steps=2)
    assert retrained_record["clips"]["labelled"] == record["clips"]["labelled"] + 4
