"""Multi-label training: losses, sampling, fairness, records and the leaderboard."""

import shutil
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch

import semibreve
from helpers import (
    METHODS,
    are_weights_equal,
    make_record,
    prepare_run,
    save_record,
    train_and_load_weights,
    write_audio,
    write_manifest,
    write_suite,
)
from semibreve import DistributionAlignment, SemibreveError, fgsm, pipeline
from semibreve.cli import check
from semibreve.core.source_hash import hash_sources
from semibreve.data.splits.split import Split
from semibreve.execution.runner import build_trainer
from semibreve.features.store import FeatureStore
from semibreve.leaderboard.ranking import make_overviews
from semibreve.leaderboard.site import write_site
from semibreve.leaderboard.tables import make_tables
from semibreve.planning.method_spec import list_multi_label_methods, read_method
from semibreve.planning.suites import plan_suite
from semibreve.records.candidates import choose_candidate, collect_candidates
from semibreve.records.io import read_run_record
from semibreve.records.publishing import check_published, publish_records
from semibreve.records.selection import select_records
from semibreve.tracks.tagging import multi_label
from semibreve.tracks.tagging.mixing import merge_targets, subtract_background
from semibreve.tracks.tagging.multi_label import compute_sampling_weights
from semibreve.tracks.tagging.networks import NetworkConfig
from semibreve.tracks.tagging.task import MultiLabelTask
from semibreve.training.rng import RandomStreams

MULTI_LABEL_METHODS = ["deep_co_training", "fixmatch", "mean_teacher", "noisy_student", "pi_model", "supervised"]
RATE = 4000
PITCHES = {"owl": 300, "wren": 1200}
LOGITS = torch.tensor([[0.8, 0.4], [0.1, 0.6]]).logit()


def write_recordings(count=16):
    """Six-second recordings with one call of each class. Every fourth is in fold 1, and the others are in fold 2."""
    generator = np.random.default_rng(0)
    rows = []
    for index in range(count):
        path = f"field/{index}.wav"
        fold = 2 if index % 4 else 1
        samples = generator.normal(0, 0.02, 6 * RATE)
        rows.append([path, "none", "", "", fold])
        for label, start in zip(generator.permutation(list(PITCHES)), generator.uniform([0, 3], [2, 5]), strict=True):
            positions = int(start * RATE) + np.arange(RATE // 2)
            samples[positions] += 0.2 * np.sin(
                2 * np.pi * PITCHES[label] * generator.uniform(0.9, 1.1) * positions / RATE
            )
            rows.append([path, label, f"{start:.2f}", f"{start + 0.5:.2f}", fold])
        write_audio(path, samples, RATE)
    return write_manifest(rows, "path,label,start,end,fold")


def prepare_field_run(method="supervised", **settings):
    manifest = "clips.csv" if Path("clips.csv").exists() else write_recordings()
    return prepare_run(manifest, method, **{"fold": 1, "hop": 128, "pooling": 1} | settings)


def make_task(label_smoothing=0.0):
    config = NetworkConfig("small_cnn", 2, 0, 1, False)
    return MultiLabelTask(config, RandomStreams(1, 0), torch.tensor([0.5, 0.5]), 4, label_smoothing)


def test_the_supervised_loss_ignores_unknown_targets():
    targets = torch.tensor([[1.0, -1], [0, 0]])
    assert make_task().supervised_loss(LOGITS, targets).item() == pytest.approx(-np.log([0.8, 0.9, 0.4]).mean())
    smoothed_loss = -(0.9 * np.log([0.8, 0.9, 0.4]) + 0.1 * np.log([0.2, 0.1, 0.6])).mean()
    assert make_task(0.2).supervised_loss(LOGITS, targets).item() == pytest.approx(smoothed_loss)
    assert make_task(0.2).supervised_loss(LOGITS, torch.full((2, 2), -1.0)) == 0


def test_pseudo_labels_are_confident_about_presence_or_absence():
    task = make_task()
    probabilities = task.compute_probabilities(LOGITS)
    pseudo_labels, confidence = task.make_pseudo_labels(probabilities)
    assert pseudo_labels.tolist() == [[1, 0], [0, 1]]
    loss = task.pseudo_label_loss(LOGITS, pseudo_labels, confidence >= 0.7)
    assert loss.item() == pytest.approx(-np.log([0.8, 0.9]).sum() / 4)
    assert task.compute_entropy(torch.tensor([[0.5, 1.0]])).tolist() == pytest.approx([np.log(2) / 2])


def test_alignment_scales_each_classs_odds():
    align = DistributionAlignment(torch.tensor([0.2, 0.5]), decay=0, multi_label=True)
    aligned = align(torch.tensor([[0.8, 0.8], [0.2, 0.2]]))
    assert aligned.numpy() == pytest.approx(np.array([[0.5, 0.8], [1 / 17, 0.2]]))


def test_fgsm_opposes_each_known_or_predicted_target():
    change = fgsm(torch.nn.Identity(), LOGITS, torch.tensor([[0.0, -1]]), 1) - LOGITS
    assert change.round().tolist() == [[1, 0], [1, -1]]


def test_a_rare_class_is_sampled_often_and_an_unknown_window_never():
    targets = np.array([[1, 0], *[[0, 1]] * 99, *[[0, 0]] * 900, [-1, -1]])
    weights = compute_sampling_weights(targets, np.ones(len(targets)))
    assert weights[[0, -1]].tolist() == pytest.approx([1 / 6 + 1 / 2000, 0])
    assert weights.sum() == pytest.approx(1)


def test_a_mixture_has_the_union_of_its_labels():
    first, second = np.array([[1, 1, 1, 0, 0, -1], [1, 0, -1, 0, -1, -1]])
    assert merge_targets(first, second).tolist() == merge_targets(second, first).tolist() == [1, 1, 1, 0, -1, -1]


def test_spectral_subtraction_keeps_a_steady_event_at_any_background_level():
    power = torch.ones(1, 12, 12)
    power[:, :, 3] = 100
    power[:, 5, 8] = 50
    cleaned = subtract_background(power, torch.full_like(power, 7))[0]
    assert [cleaned[0, 3], cleaned[5, 8], cleaned[0, 0]] == pytest.approx([94, 47, 0.02])


def test_mixup_keeps_unknown_targets_unknown():
    experiment, _ = build_trainer(prepare_field_run(mixup=1, batch_size=64))
    batch = experiment.get_batch(0)
    assert (batch.labels == -1).any()
    assert (batch.targets[batch.labels == -1] == -1).all()
    assert ((batch.targets == -1) | (batch.targets >= 0)).all()


def test_only_declaring_methods_are_planned():
    assert [name for name in list_multi_label_methods() if name in METHODS] == MULTI_LABEL_METHODS
    suite = write_suite(datasets=[write_recordings(8)], methods=["fixmatch", "flexmatch"])
    with pytest.raises(SemibreveError, match=r"suite.yaml:2: .*flexmatch.py does not declare .* do: deep_co_training"):
        plan_suite(suite)


def test_the_declaration_is_not_in_a_methods_key():
    sources = read_method("supervised").sources
    undeclared = {"supervised": sources["supervised"].replace("multi_label = True", "")}
    assert undeclared != sources
    assert hash_sources(undeclared, "methods") == hash_sources(sources, "methods")


def test_check_trains_a_declaring_method_on_multi_label_data(capsys):
    Path("methods").mkdir()
    Path("methods/mine.py").write_text(
        "from .supervised import Supervised\n"
        "class Mine(Supervised):\n"
        "    multi_label = True\n"
        "    def loss(self, batch, progress):\n"
        "        logits = self.network(batch.labelled[0]).log_softmax(1)\n"
        "        return {'supervised': -logits.mean() * (batch.labels.ndim == 1)}\n"
    )
    with pytest.raises(SystemExit, match="1"):
        check.main(Namespace(name="mine", set=["steps=24"]))
    output = capsys.readouterr().out
    assert "FAIL  multi-label losses: always zero" in output
    assert "multi-label classes: methods/mine.py:5: log_softmax assumes one class per clip" in output


@pytest.mark.parametrize("method", MULTI_LABEL_METHODS)
def test_hidden_held_out_and_test_labels_do_not_affect_the_weights(method):
    run = prepare_field_run(method)
    before = pipeline.prepare_and_train(run)
    weights = train_and_load_weights(run)
    held_out = build_trainer(run)[0].supervision.held_out
    shutil.rmtree("runs")
    store = FeatureStore.load(run.config.features_directory)
    split = Split.load(run.split_path)
    hidden_clips = np.concatenate([split.unlabelled, split.test])
    store.targets.window_targets[store.get_windows(np.concatenate([hidden_clips, held_out]))[0]] = 1
    store.targets.clip_targets[hidden_clips] = [0, 1]
    store.targets.events["label"][np.isin(store.targets.events["clip"], hidden_clips)] = 1
    store.save()
    after = pipeline.prepare_and_train(run)
    assert are_weights_equal(weights, train_and_load_weights(run))
    assert before["metrics"]["map"] != after["metrics"]["map"]
    assert before["diagnostics"]["pool_map"] != after["diagnostics"]["pool_map"]


def test_thresholds_are_chosen_on_the_same_unseen_part_of_the_budget_for_every_method(monkeypatch):
    runs = [prepare_field_run(method) for method in ("supervised", "fixmatch", "deep_co_training")]
    experiments, trainers = zip(*map(build_trainer, runs), strict=True)
    split = Split.load(runs[0].split_path)
    (held_out,) = {tuple(experiment.supervision.held_out) for experiment in experiments}
    assert len(held_out) == 1
    assert set(held_out) < set(split.labelled)
    first_batch = experiments[0].get_batch(3)
    for experiment in experiments:
        assert torch.equal(experiment.get_batch(3).labels[:4], first_batch.labels)
        assert set(experiment.pass_clips) == {*split.labelled, *split.unlabelled} - set(held_out)

    store = experiments[0].store
    seen_clips = []
    monkeypatch.setattr(multi_label, "select_thresholds", lambda clips: seen_clips.extend(clips) or np.array([0.1, 1]))
    with torch.no_grad():
        evaluation = experiments[0].evaluate(trainers[0].method.eval())
    expected_events = store.targets.events[np.isin(store.targets.events["clip"], held_out)]
    assert [clip.events.tolist() for clip in seen_clips] == [expected_events.tolist()]
    assert evaluation.thresholds == {"owl": 0.1, "wren": 1}
    assert evaluation.per_class["wren"].recall == 0 < evaluation.per_class["owl"].recall


def test_a_pool_pass_reveals_only_the_budgets_targets():
    experiment, trainer = build_trainer(prepare_field_run("fixmatch"))
    trainer.method.predict_pool = lambda inputs: inputs
    labels = experiment.run_pool_pass(trainer.method).labels.numpy()
    window_indices, positions = experiment.store.get_windows(experiment.pass_clips)
    is_labelled = np.isin(experiment.pass_clips[positions], experiment.split.labelled)
    assert (labels[~is_labelled] == -1).all()
    assert 0 < is_labelled.mean() < 1
    assert np.array_equal(labels[is_labelled], experiment.store.targets.window_targets[window_indices[is_labelled]])
    assert np.array_equal(experiment.task.pool_labels, labels)


def test_a_short_run_on_three_recordings_detects_calls_and_no_silence():
    run = prepare_run(write_recordings(3), labels="100%", fold="none", steps=40, batch_size=16)
    record = pipeline.train_run(run)
    assert record["thresholds"] == {"owl": 0.5, "wren": 0.5}
    assert record["clips"]["held_out"] == 0
    assert any("every threshold is 0.5" in note for note in record["notes"])
    model = semibreve.load(run.directory).stored
    store = FeatureStore.load(run.config.features_directory)
    features = torch.tensor(store.map_features())
    is_detected = (model.run_graph("logits", features) >= 0).numpy()
    assert is_detected[store.targets.window_targets == 1].mean() > 0.8
    assert is_detected[store.targets.window_targets == 0].mean() < 0.02
    assert not model.run_graph("logits", torch.full_like(features[:1], model.frontend.floor_db)).sigmoid().any()


def test_a_run_is_exported_published_and_compared_by_pool_map():
    runs = [prepare_field_run("pi_model", weight=weight) for weight in (1, 2)]
    for run in runs:
        pipeline.train_run(run)
    records = {run.key: read_run_record(run.directory / "result.json") for run in runs}
    best = choose_candidate(collect_candidates(runs, records)["pi_model"])
    assert best.mean_score == max(record.diagnostics["pool_map"] for record in records.values())
    publish_records(["clips"])
    assert check_published() == 2

    arrays = semibreve.export_clips(runs[0].directory, "export.csv")
    assert set(arrays["label"]) == {"owl;wren"}
    assert arrays["targets"].tolist() == [[1, 1]] * 16
    thresholds = list(records[runs[0].key].thresholds.values())
    expected = [";".join(arrays["classes"][row]) or "none" for row in 1 / (1 + np.exp(-arrays["logits"])) >= thresholds]
    assert arrays["prediction"].tolist() == expected
    assert ",owl;wren," in Path("export.csv").read_text()


def test_multi_label_tables_are_ranked_by_map_apart_from_accuracy():
    for dataset in ("birds", "frogs"):
        save_record(make_record(dataset=dataset))
        data = make_record(dataset=f"{dataset}_calls")["data"] | {"multi_label": True}
        for method, score in [("supervised", 0.4), ("fixmatch", 0.6)]:
            metrics = {"map": score, "macro_f1": 1 - score, "event_f1": 0.5, "false_alarms_per_hour": 12.5}
            save_record(make_record(method, dataset=data["title"], data=data, metrics=metrics, confusion=[]))
    # This test fold has no event.
    metrics = {"false_alarms_per_hour": 3.0}
    save_record(make_record("pi_model", dataset=data["title"], data=data, metrics=metrics, confusion=[]))
    selection = select_records()
    assert not selection.problems
    by_accuracy, by_map = make_overviews(make_tables(selection))
    assert (by_accuracy.metric.name, by_map.metric.name) == ("accuracy", "map")
    assert [(entry.method, entry.rank) for entry in by_map.entries] == [
        ("fixmatch", 1),
        ("supervised", 2),
        ("pi_model", None),
    ]
    write_site()
    page = Path(f"public/tables/{by_map.tables[0].slug}.html").read_text()
    assert "60.0% mAP, 20.0 points above" in page
    assert "False alarms per hour" in page
    assert ">12.5<" in page
    assert "ccuracy" not in page
