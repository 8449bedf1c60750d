"""`semibreve views`, `export` and `tensorboard`."""

import csv
import json
import logging
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import semibreve
from helpers import make_record, make_tone, make_tone_rows, prepare_run, save_record, write_audio, write_manifest
from semibreve import SemibreveError, export_clips, pipeline
from semibreve.cli.main import main
from semibreve.execution.runner import build_trainer
from semibreve.inspection.views import compute_views
from semibreve.records.schema import Record
from semibreve.training.checkpoint import save_tensors


@pytest.fixture
def run_cli(monkeypatch):
    # With a handler in place, `main` leaves the package's logger as it is.
    monkeypatch.setattr(logging.getLogger("semibreve"), "handlers", [logging.NullHandler()])

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["semibreve", *map(str, arguments)])
        main()

    return run_command


def write_augmentation(body):
    Path("augmentations").mkdir()
    Path("augmentations/mine.py").write_text(f"import torch\ndef augment(clips, *, strong):\n    return {body}\n")


@pytest.mark.parametrize(
    ("method", "settings"),
    [("fixmatch", {}), ("remixmatch", {}), ("supervised", {"mixup": 0.4}), ("fixmatch", {"augmentation": "mine"})],
)
def test_the_drawn_views_equal_the_trainers_batch(tones, method, settings):
    write_augmentation("clips + torch.randn_like(clips)")
    run = prepare_run(method=method, steps=12, seed=3, **settings)
    batch = build_trainer(run)[0].get_batch(9)
    views = compute_views(run, 9)
    rows = [row for row in views.rows if row.kind != "original"]
    for row, expected in zip(rows, [*batch.labelled, *batch.unlabelled], strict=True):
        assert np.array_equal(row.values, expected.numpy())
    assert len(views.clip_titles["labelled"]) == len(batch.labels)


def test_views_writes_an_image_and_overwrites_nothing(tones, run_cli):
    (tones / "low").rename(tones / r"$\low$")
    command = "views --dataset tones --method fixmatch --set bands=16 -n 3".split()
    run_cli(*command)
    with Image.open("views.png") as image:
        assert image.format == "PNG"
    assert not list(Path().glob("runs/*"))
    for arguments, message in [
        ([], "views.png is there already"),
        (["-o", "a.txt"], "must end in one of .png"),
        (["-o", "a.png", "--step", "2000"], "--step must be from 0 to 1,999"),
        (["-o", "a.png", "-n", "0"], "--count must be from 1"),
    ]:
        with pytest.raises(SystemExit, match=message):
            run_cli(*command, *arguments)


def test_views_reports_an_augmentations_error_with_its_line(tones):
    write_augmentation("1 / 0")
    with pytest.raises(SemibreveError, match=r"augmentations/mine\.py:3: ZeroDivisionError"):
        compute_views(prepare_run(augmentation="mine"), 0)


def test_the_export_reproduces_the_record_and_the_model(tones, run_cli):
    rows = [[path, {"low": "=low"}.get(label, label), fold] for path, label, fold in make_tone_rows()]
    # Noisy labels keep the accuracy away from 1, and long clips have several windows.
    rows[0][1] = "middle"
    write_audio(rows[2][0], np.concatenate([make_tone(pitch, 1) for pitch in (1800, 300, 1800)]))
    write_audio("@extra.wav", make_tone(800, 99))
    manifest = write_manifest([*rows, ["@extra.wav", "", ""]])
    record = pipeline.train_run(run := prepare_run(manifest, "fixmatch", steps=20, validation=0.2, clip_seconds=0.25))
    shutil.rmtree("cache")
    run_cli("export", run.directory, "-o", "out.csv", "-o", "out.npz")

    with open("out.csv", newline="") as file:
        exported = list(csv.DictReader(file))
    test_rows = [row for row in exported if row["split"] == "test"]
    assert np.mean([row["prediction"] == row["label"] for row in test_rows]) == record["metrics"]["accuracy"] < 1
    assert {name: sum(row["split"] == name for row in exported) for name in record["clips"]} == record["clips"]
    assert all(row["pseudo_label"] == (row["prediction"] if row["split"] == "unlabelled" else "") for row in exported)
    assert {row["label"] for row in exported} == {"", "'=low", "high", "middle"}
    assert exported[0]["path"] == "./@extra.wav"

    arrays = dict(np.load("out.npz"))
    is_test = arrays["split"] == "test"
    classes = arrays["classes"].tolist()
    confusion = np.zeros((3, 3), int)
    np.add.at(confusion, (list(map(classes.index, arrays["label"][is_test])), arrays["logits"][is_test].argmax(1)), 1)
    assert confusion.tolist() == record["confusion"]
    csv_logits = [[row[f"logit_{name}"] for name in classes] for row in exported]
    assert np.array_equal(np.array(csv_logits, np.float32), arrays["logits"])
    predicted = semibreve.load(record).predict(arrays["path"].tolist(), per="file")
    assert predicted["label"].tolist() == arrays["prediction"].tolist()
    assert predicted["confidence"].tolist() == pytest.approx(arrays["confidence"].tolist(), abs=1e-3)
    assert len(np.unique(arrays["embeddings"], axis=0)) == len(exported) == 31
    assert np.array_equal(export_clips(record)["embeddings"], arrays["embeddings"])


def test_the_export_uses_the_runs_settings_and_rejects_changed_data(tones):
    Path("recipes").mkdir()
    recipe = Path("recipes/mine.yaml")
    recipe.write_text("based_on: quick\nsettings: {floor_db: -40}\n")
    record = pipeline.train_run(prepare_run(fold="none", recipe="mine"))
    recipe.write_text("based_on: quick\nsettings: {floor_db: -30}\n")
    assert set(export_clips(record)["split"]) == {"labelled", "unlabelled"}
    for output, message in [("out.txt", "must end in .csv or .npz"), (write_manifest([]), "is there already")]:
        with pytest.raises(SemibreveError, match=message):
            export_clips(record, output)
    Path(record["path"], "result.json").write_text(json.dumps(record | {"labelled_key": "0" * 16}))
    with pytest.raises(SemibreveError, match="does not reproduce the labelled clips"):
        export_clips(record)
    (tones / "low" / "0.wav").unlink()
    with pytest.raises(SemibreveError, match="has changed since the run was trained"):
        export_clips(record)


def read_scalars(directory):
    event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    (path,) = directory.rglob("events.out.tfevents.*")
    reader = event_accumulator.EventAccumulator(str(path.parent)).Reload()
    return {tag: [(event.step, event.value) for event in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def test_tensorboard_reads_the_exported_curves(run_cli):
    pytest.importorskip("tensorboard")
    curve = [
        {"step": 500, "losses": {"supervised": 2.0}, "logged": {"../τ": -0.125}},
        {"step": 1000, "losses": {"supervised": 0.5}, "diagnostics": {"share_used": 0.25}},
    ]
    diagnostics = {"share_used": 0.25, "pool_accuracy": 0.75}
    save_record(make_record(dataset="../birds", curve=curve, diagnostics=diagnostics))
    run_cli("tensorboard")
    assert read_scalars(Path("events/birds/quick/supervised")) == {
        "loss/supervised": [(500, 2.0), (1000, 0.5)],
        "logged/../τ": [(500, -0.125)],
        "diagnostics/share_used": [(1000, 0.25)],
        "final/pool_accuracy": [(1000, 0.75)],
        "test/accuracy": [(1000, 0.5)],
        "test/macro_f1": [(1000, 0.5)],
    }
    paths = list(Path("events").rglob("*"))
    save_record(make_record("fixmatch")).write_text("{")
    with pytest.raises(SystemExit, match=r"result\.json is not a valid run record"):
        run_cli("tensorboard")
    assert list(Path("events").rglob("*")) == paths
    with pytest.raises(SystemExit, match="There is no directory missing"):
        run_cli("tensorboard", "missing")


def test_an_unfinished_run_is_exported_from_its_checkpoint_and_then_replaced(tones, run_cli):
    pytest.importorskip("tensorboard")
    run = prepare_run()
    _, trainer = build_trainer(run)
    trainer.train_until(lambda: trainer.step == 2)
    save_tensors(trainer.state_dict(), run.directory / "checkpoint.pt")
    (run.directory / "failure.json").write_text(Record.from_run(run).to_json())
    run_cli("tensorboard", run.directory)
    assert [step for step, _ in read_scalars(Path("events"))["loss/supervised"]] == [1, 2]
    record = pipeline.train_run(run)
    run_cli("tensorboard", run.directory)
    assert [value for _, value in read_scalars(Path("events"))["loss/supervised"]] == pytest.approx(
        [point["losses"]["supervised"] for point in record["curve"]]
    )
