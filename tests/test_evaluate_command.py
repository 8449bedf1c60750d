"""`evaluate`: a stored model's scores on its own test set and on other datasets."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from field_helpers import CALLS, make_recording, parse_rows, run_cli, train_detector, write_annotated_recording
from sklearn.metrics import accuracy_score, average_precision_score, f1_score

import semibreve as api
from helpers import CHECKOUT, PITCHES, make_tone, write_audio, write_manifest
from semibreve import SemibreveError
from semibreve.core.fs import hash_file
from semibreve.data.clip_index import compute_clip_id


@pytest.fixture(scope="module")
def trained_directory(tmp_path_factory):
    """A directory with a run on `field/` as `detector`, and one on `tones/` as `classifier`. Neither is perfect."""
    directory = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        for seed in range(5):
            # Each table also has an owl that is not in the audio.
            write_annotated_recording(f"field/{seed}", [*CALLS, (12.2, 12.8, "owl")], seed)
            write_audio(f"field/{seed}.wav", make_recording(seed=seed))
        Path("detector").symlink_to(train_detector(fold=1, recording_count=0).relative_to(directory))
        for label, pitch in PITCHES.items():
            for take in range(10):
                write_audio(f"tones/{label}/{take}.wav", make_tone(pitch if take % 2 else 500, [pitch, take]))
        record = api.train("tones", "supervised", fold=2, steps=30, bands=16, batch_size=8)
        Path("classifier").symlink_to(record["path"])
    return directory


@pytest.fixture(autouse=True)
def copy_trained_directory(trained_directory, working_directory):
    shutil.copytree(trained_directory, working_directory, symlinks=True, dirs_exist_ok=True)


def read_record(run):
    return json.loads(Path(run, "result.json").read_text())


def list_test_paths(run, paths):
    """Return those of `paths` that `run` did not train on."""
    training_ids = api.load(run).stored.training_clip_ids.tolist()
    return [path for path in paths if compute_clip_id(api.Clip(path, None), hash_file(path)[:32]) not in training_ids]


def write_new_tones(labels=PITCHES):
    for label in labels:
        for take in range(2):
            write_audio(f"new/{label}/{take}.wav", make_tone(PITCHES.get(label, 1200), [len(label), 100 + take]))


@pytest.mark.parametrize(("run", "dataset"), [("classifier", "tones"), ("detector", "clips.csv")])
def test_a_runs_own_test_set_gives_its_recorded_metrics(run, dataset):
    record = read_record(run)
    assert 0 < record["metrics"]["macro_f1"] < 1
    result = json.loads(run_cli("evaluate", run, dataset, "--json"))
    assert (result["metrics"], result["per_class"]) == (record["metrics"], record["per_class"])
    assert (result["fold"], result["clips"]["scored"]) == (record["fold"], record["clips"]["test"])
    assert f"macro_f1 {100 * record['metrics']['macro_f1']:.1f}%" in run_cli("evaluate", run, dataset)
    # A copy of the model has no record, so its test clips are found by their IDs, and decoded again.
    shutil.copy(f"{run}/model.npz", "copy.npz")
    assert api.evaluate("copy.npz", dataset)["metrics"] == pytest.approx(record["metrics"])
    assert api.evaluate("copy.npz", dataset, fold=record["fold"])["metrics"] == pytest.approx(record["metrics"])


def test_single_label_metrics_match_scikit_learn():
    paths = list_test_paths("classifier", sorted(Path("tones").glob("*/*.wav")))
    labels, predictions = [path.parent.name for path in paths], api.load("classifier").predict(paths)["label"]
    expected = {
        "accuracy": accuracy_score(labels, predictions),
        "macro_f1": f1_score(labels, predictions, average="macro"),
    }
    assert api.evaluate("classifier", "tones")["metrics"] == pytest.approx(expected)


def test_multi_label_metrics_match_scikit_learn_and_count_an_unknown_class_as_missed():
    classes = ["owl", "wren", "frog"]
    generator = np.random.default_rng(0)
    targets = generator.random((12, 3)) < 0.5
    rows = []
    for index, present in enumerate(targets):
        names = [name for name, is_present in zip(classes, present, strict=True) if is_present]
        # A third of the labels are not in the audio.
        calls = [(1.5 * classes.index(name), 1.5 * classes.index(name) + 1, name) for name in names if index % 3]
        rows.append([write_audio(f"new/{index}.wav", make_recording(calls, 4, 100 + index)), ";".join(names) or "none"])
    result = api.evaluate("detector", write_manifest(rows, "path,label", "new.csv"), threshold=0.4)
    scores = api.load("detector").predict([path for path, _ in rows], per="file", scores=True).assign(frog=0)[classes]
    assert result["metrics"] == pytest.approx(
        {"map": average_precision_score(targets, scores), "macro_f1": f1_score(targets, scores >= 0.4, average="macro")}
    )
    assert (result["unknown_classes"], result["per_class"]["frog"]["recall"]) == (["frog"], 0)
    assert "lacks these classes" in result["notes"][0]


def test_background_alone_is_scored_by_false_alarms():
    write_audio("noise.wav", make_recording([(3, 4, "owl")], 36, seed=100))
    result = api.evaluate("detector", write_manifest([["noise.wav", "none"]], "path,label", "new.csv"))
    assert result["metrics"] == {"false_alarms_per_hour": pytest.approx(100)}


def test_a_class_that_a_single_label_model_lacks_is_an_error():
    write_new_tones(["high", "other"])
    result = api.evaluate("classifier", "new")
    assert (result["metrics"]["accuracy"], result["unknown_classes"]) == (0.5, ["other"])
    with pytest.raises(SemibreveError, match="no class in common"):
        api.evaluate("detector", "new")


def test_the_kinds_of_labels_of_a_model_and_a_dataset_may_differ():
    for index, label in enumerate(["owl", "wren", "background"]):
        calls = [] if label == "background" else [(0.5, 1.5, label)]
        write_audio(f"birds/{label}/a.wav", make_recording(calls, 2, 100 + index))
    assert api.evaluate("detector", "birds")["metrics"] == {"map": 1, "macro_f1": 1}
    write_new_tones()
    rows = [["new/high/0.wav", "high"], ["new/low/0.wav", "low;middle"], ["new/middle/0.wav", "none"]]
    result = api.evaluate("classifier", write_manifest(rows, "path,label", "new.csv"))
    scores = api.load("classifier").predict([path for path, _ in rows], scores=True)[list(PITCHES)]
    targets = [[1, 0, 0], [0, 1, 1], [0, 0, 0]]
    assert result["metrics"] == pytest.approx(
        {"map": average_precision_score(targets, scores), "macro_f1": f1_score(targets, scores >= 0.5, average="macro")}
    )


def test_training_audio_is_left_out_even_as_a_copy_or_an_excerpt():
    paths = sorted(Path("field").glob("*.wav"))
    seen = sorted(set(paths) - set(list_test_paths("detector", paths)))
    write_annotated_recording("new/fresh", seed=100)
    for name in ("renamed", "copy", "excerpt"):
        write_annotated_recording(f"new/{name}", CALLS[:2])
    shutil.copy(seen[0], "new/renamed.wav")
    write_audio("new/copy.wav", 0.5 * soundfile.read(seen[1])[0], subtype="PCM_24")
    write_audio("new/excerpt.wav", soundfile.read(seen[2])[0][4000:50_000])
    run_cli("collect", "new", "--output=new.csv")
    result = api.evaluate("detector", "new.csv")
    assert result["clips"] == {"scored": 1, "seen_in_training": 3}
    assert "left out" in result["notes"][0]
    result = json.loads(run_cli("evaluate", "detector", "new.csv", "--include-training", "--json"))
    assert result["clips"] == {"scored": 4, "seen_in_training": 3}
    assert "They are included" in result["notes"][0]
    shutil.rmtree("field")
    result = api.evaluate("detector", "new.csv")
    assert result["clips"] == {"scored": 3, "seen_in_training": 1}
    assert "were not searched for" in result["notes"][1]


def test_segments_of_a_training_recording_and_other_folds_are_refused():
    rows = parse_rows(Path("clips.csv").read_text())
    test_paths = list_test_paths("detector", sorted(Path("field").glob("*.wav")))
    segments = [row.values() for row in rows if row["start"] and Path(row["path"]) not in test_paths]
    with pytest.raises(SemibreveError, match="none is left to test on"):
        api.evaluate("detector", write_manifest(segments, ",".join(rows[0]), "segments.csv"))
    with pytest.raises(SemibreveError, match="none is left to test on"):
        api.evaluate("classifier", "tones", fold=1)
    with pytest.raises(SemibreveError, match="has no fold '9'"):
        api.evaluate("classifier", "tones", fold=9)


def test_a_model_file_without_clip_ids_is_checked_by_its_run_or_else_flagged():
    replace(api.load("classifier").stored, training_clip_ids=None).save(Path("classifier/model.npz"))
    write_audio("tones/high/new.wav", make_tone(PITCHES["high"], 100))
    shutil.move("tones", "more")
    shutil.copytree("more", "tones", ignore=shutil.ignore_patterns("new.wav"))
    assert api.evaluate("classifier", "more")["clips"] == {"scored": 7, "seen_in_training": 24}
    shutil.rmtree("tones")
    assert "does not list its training clips" in api.evaluate("classifier", "more")["notes"][0]


def test_another_tracks_model_is_refused():
    with pytest.raises(SystemExit, match=r"`evaluate` requires a tagging run.*denoiser"):
        run_cli("evaluate", CHECKOUT / "tests/fixtures/released/enhancement", "tones")
