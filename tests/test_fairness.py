"""The six rules of docs/architecture.md, in order."""

import json
import shutil
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    are_weights_equal,
    make_tone,
    make_tone_rows,
    make_tones,
    prepare_run,
    train_and_load_weights,
    write_audio,
    write_manifest,
    write_suite,
)
from semibreve import Batch, PoolPass, SemibreveError, Task, pipeline
from semibreve.data.splits.budgets import Budget, SplitSettings
from semibreve.data.splits.folds import Folds, Partition
from semibreve.data.splits.relations import Relations
from semibreve.data.splits.split import Split
from semibreve.execution.runner import build_trainer
from semibreve.features.store import FeatureStore
from semibreve.leaderboard.site import write_site
from semibreve.planning.method_spec import read_method
from semibreve.planning.suites import plan_suite
from semibreve.records.schema import Record
from semibreve.tracks.evaluation import ClassScores
from semibreve.tracks.tagging.best_epoch import BestEpochCallback
from semibreve.tracks.tagging.networks import NetworkConfig
from semibreve.tracks.tagging.scoring import score_predictions
from semibreve.tracks.tagging.splits import make_split
from semibreve.tracks.tagging.teachers import TrainedNetwork
from semibreve.training.rng import RandomStreams
from semibreve.training.scalar_logger import ScalarLogger

DEFAULT_SPLIT_SETTINGS = SplitSettings(0, 1, 0)
STAGED_METHODS = ["noisy_student", "label_propagation", "simclr_finetune"]


def train_with_teachers(run):
    pipeline.prepare_and_train(run)
    return train_and_load_weights(run)


def write_student(declaration):
    Path("methods").mkdir(exist_ok=True)
    Path("methods/student.py").write_text(
        "from .noisy_student import NoisyStudent\nclass Student(NoisyStudent):\n"
        f"    teachers = {{'teacher': {declaration}}}\n"
    )
    return "student"


def make_label_store(class_sizes, unlabelled_count=0):
    """A store without features. Class i has `class_sizes[i]` training clips and one test clip."""
    class_count = len(class_sizes)
    labels = np.array([*np.repeat(range(class_count), class_sizes), *[-1] * unlabelled_count, *range(class_count)])
    partitions = np.array([[Partition.TRAIN] * (len(labels) - class_count) + [Partition.TEST] * class_count])
    class_names = [f"c{label}" for label in range(class_count)]
    folds = Folds((1,), partitions, [], Relations.from_independent_clips(labels >= 0))
    return FeatureStore(Path(), None, class_names, labels, np.arange(len(labels)), None, folds)


@given(st.lists(st.integers(4, 60), min_size=2, max_size=6), st.integers(0, 9), st.integers(0, 99), st.booleans())
def test_1_budgets_nest_and_keep_each_class(class_sizes, unlabelled_count, seed, with_validation):
    store = make_label_store(class_sizes, unlabelled_count)
    settings = SplitSettings(0.2 if with_validation else 0.0, 1, 0)
    budget_sequences = ["1/class", "2/class", "50%", "100%"], ["1%", "10%", "25%", "50%"]
    for budgets in budget_sequences:
        splits = [make_split(store, Budget.parse(budget), 1, seed, settings) for budget in budgets]
        for smaller, larger in pairwise(splits):
            assert set(smaller.labelled) <= set(larger.labelled)
        for split in splits:
            assert set(store.labels[split.labelled]) == set(range(len(class_sizes)))
            clip_indices = [*split.labelled, *split.unlabelled, *split.validation, *split.test]
            assert sorted(clip_indices) == list(range(len(store.labels)))
            assert bool(len(split.validation)) == with_validation


def test_1_a_budget_is_stratified_and_its_clips_depend_on_the_seed():
    store = make_label_store([100, 32, 3])
    split, reseeded_split = (make_split(store, Budget.parse("10%"), 1, seed, DEFAULT_SPLIT_SETTINGS) for seed in (0, 1))
    assert np.bincount(store.labels[split.labelled]).tolist() == [10, 3, 1]
    assert set(split.labelled) != set(reseeded_split.labelled)


def test_1_methods_and_recipes_get_the_same_labelled_clips(tones):
    runs = [prepare_run(), prepare_run(method="fixmatch"), prepare_run(recipe="paper", fft=256, hop=128)]
    assert len({pipeline.train_run(run)["labelled_key"] for run in runs}) == 1


def test_1_a_teacher_has_its_students_fold_seed_budget_and_split_settings(tones):
    arguments = {"labels": "3/class", "fold": 2, "seed": 7, "validation": 0.2, "pool_skew": 2, "outside_classes": 0.3}
    run = prepare_run(method="noisy_student", teacher="noisy_student", **arguments)
    assert [teacher.config.method.name for teacher in run.get_dependencies()] == ["supervised", "noisy_student"]
    assert {teacher.split_path for teacher in run.get_dependencies()} == {run.split_path}
    assert run.get_dependencies()[0].key == prepare_run(**arguments).key


@pytest.mark.parametrize(
    "key", ["labels", "seed", "fold", "dataset", "recipe", "validation", "pool_skew", "outside_classes", "bands"]
)
def test_1_a_teacher_cannot_be_declared_with_other_data(key):
    with pytest.raises(SemibreveError, match=f"methods/student.py:3: The teacher 'teacher' cannot set {key}"):
        read_method(write_student({"method": "supervised", key: 1}))


@pytest.mark.parametrize("method", ["fixmatch", "mean_teacher", "deep_co_training", "balanced_match", *STAGED_METHODS])
def test_2_hidden_labels_do_not_affect_the_weights(tones, method):
    run = prepare_run(method=method)
    before = train_with_teachers(run)
    accuracy = pipeline.train_run(run)["diagnostics"]["pool_accuracy"]
    shutil.rmtree("runs")
    store = FeatureStore.load(run.config.features_directory)
    split = Split.load(run.split_path)
    labels = store.labels.copy()
    labels[split.unlabelled] = 0
    labels[split.test] = np.roll(labels[split.test], 1)
    replace(store, labels=labels).save()
    assert are_weights_equal(before, train_with_teachers(run))
    assert 0 <= accuracy <= 1


@pytest.mark.parametrize(
    ("method", "fold", "expect_equal"),
    [("fixmatch", 1, True), ("fixmatch", 2, False), *((name, 1, True) for name in STAGED_METHODS)],
)
def test_2_test_clips_do_not_affect_the_weights(tones, method, fold, expect_equal):
    """Replacing fold 1's audio, with a higher gain and one more clip, matters only if fold 1 is training data."""
    before = train_with_teachers(prepare_run(write_manifest(make_tone_rows()), method, fold=fold))
    rows = [*make_tone_rows(), ["tones/extra.wav", "low", "1"]]
    for index, (path, _, _) in enumerate(row for row in rows if row[2] == "1"):
        write_audio(path, 3 * make_tone(2500, index))
    after = train_with_teachers(prepare_run(write_manifest(rows), method, fold=fold))
    assert are_weights_equal(before, after) == expect_equal


def test_2_a_method_holds_no_reference_to_the_store(tones):
    run = prepare_run(method="noisy_student")
    pipeline.train_run(run.teachers["teacher"])
    experiment, trainer = build_trainer(run)
    reachable_types = set()
    stack = [
        trainer.method.task,
        trainer.scalar_logger,
        experiment.get_batch(0),
        experiment.run_pool_pass(trainer.method),
    ]
    while stack:
        value = stack.pop()
        reachable_types.add(type(value))
        attributes = value if isinstance(value, dict) else getattr(value, "__dict__", {})
        stack += value if isinstance(value, tuple) else attributes.values()
    builtin_types = {count, tuple, dict, int, float, str, bool, type(None)}
    interface_types = {Task, Batch, PoolPass, TrainedNetwork, NetworkConfig, RandomStreams, ScalarLogger}
    assert reachable_types <= {torch.Tensor, torch.device, *interface_types, *builtin_types}


@pytest.mark.parametrize("unlabelled_ratio", [2, None])
def test_2_a_pool_pass_has_only_training_windows_and_only_the_budgets_labels(tones, unlabelled_ratio):
    """Each clip has several windows."""
    settings = {"validation": 0.2, "clip_seconds": 0.1, "unlabelled_ratio": unlabelled_ratio}
    experiment, trainer = build_trainer(prepare_run(method="label_propagation", **settings))
    trainer.method.predict_pool = lambda inputs: inputs
    pool = experiment.run_pool_pass(trainer.method)
    store, split = experiment.store, experiment.split
    features = store.map_features().astype(np.float32)
    expected = [
        (features[window].tobytes(), store.labels[clip] if clip in split.labelled else -1)
        for clip in [*split.labelled, *split.unlabelled]
        for window in range(store.offsets[clip], store.offsets[clip + 1])
    ]
    actual = zip((window.numpy().tobytes() for window in pool.outputs), pool.labels.tolist(), strict=True)
    assert len(expected) > len(split.labelled) + len(split.unlabelled)
    assert sorted(actual) == sorted(expected)


def test_2_a_teachers_weights_hold_nothing_of_its_evaluation(tones):
    write_student({"method": "leaky"})
    Path("methods/leaky.py").write_text(
        "from .supervised import Supervised\n"
        "class Leaky(Supervised):\n"
        "    def forward(self, inputs):\n"
        "        self.network.classifier.bias.add_(inputs.mean())\n"
        "        return self.network(inputs)\n"
    )
    assert are_weights_equal(*(train_with_teachers(prepare_run(method=name)) for name in ("student", "noisy_student")))


def test_3_the_final_model_is_evaluated_once_and_after_training(tones):
    Path("methods").mkdir()
    Path("methods/zeroed.py").write_text(
        "from .supervised import Supervised\n"
        "class Zeroed(Supervised):\n"
        "    def loss(self, batch, progress):\n"
        "        self.is_last_step = progress > 0.98\n"
        "        return super().loss(batch, progress)\n"
        "    def after_step(self):\n"
        "        if self.is_last_step:\n"
        "            self.network.classifier.weight.zero_()\n"
    )
    assert pipeline.train_run(prepare_run(steps=60, averaging=0))["metrics"]["accuracy"] == 1
    record = pipeline.train_run(prepare_run(method="zeroed", steps=60, averaging=0))
    assert (record["metrics"]["accuracy"], record["status"]) == (pytest.approx(1 / 3), "collapsed")


def test_3_metrics_are_over_clips(tones, monkeypatch):
    evaluation = score_predictions(np.array([0] * 8 + [1] * 2), np.array([0] * 7 + [1, 1, 0]), ["a", "b", "unseen"])
    assert evaluation.metrics == pytest.approx({"accuracy": 0.8, "macro_f1": (7 / 8 + 1 / 2) / 2})
    assert evaluation.per_class["b"] == ClassScores(precision=0.5, recall=0.5, f1=0.5, clips=2)
    run = prepare_run()
    unchunked_record = pipeline.train_run(run)
    shutil.rmtree(run.directory)
    monkeypatch.setattr("semibreve.tracks.tagging.windows.CHUNK_VALUES", 2000)
    assert pipeline.train_run(run)["confusion"] == unchunked_record["confusion"]


def test_4_each_table_gets_both_baselines_with_its_own_settings(tones):
    runs = plan_suite(write_suite(methods=["fixmatch", {"method": "mean_teacher", "mixup": 0.4}]))
    planned = {(run.config.method.name, str(run.labels), run.config.settings["mixup"]) for run in runs}
    baselines = {("supervised", labels, mixup) for labels in ("50%", "100%") for mixup in (0, 0.4)}
    assert planned == baselines | {("fixmatch", "50%", 0), ("mean_teacher", "50%", 0.4)}


def test_4_a_supervised_teacher_is_the_tables_baseline_and_its_cost_counts(tones):
    runs = plan_suite(write_suite(methods=[{"method": "noisy_student", "mixup": 0.4}]))
    (student,) = (run for run in runs if run.teachers)
    (baseline,) = (run for run in runs if run.key == student.teachers["teacher"].key)
    assert (baseline.config.method.name, baseline.labels) == ("supervised", student.labels)
    record = msgspec.json.decode(json.dumps(pipeline.prepare_and_train(student)), type=Record)
    assert record.total_train_seconds == record.train_seconds + pipeline.train_run(baseline)["train_seconds"]


def test_5_loading_a_teacher_shifts_no_random_stream(tones):
    run = prepare_run(method="noisy_student")
    pipeline.train_run(run.teachers["teacher"])
    states = []
    for each_run in (run, run.teachers["teacher"]):
        task = build_trainer(each_run)[0].task
        states.append(task.network().state_dict() | {"rng": torch.get_rng_state()})
    assert are_weights_equal(*states)


@pytest.mark.parametrize("mixup", [0, 0.4])
def test_4_and_5_methods_share_initial_weights_batches_and_augmentation(tones, mixup):
    baseline, mean_teacher, fixmatch = (
        build_trainer(prepare_run(method=name, mixup=mixup))[1] for name in ("supervised", "mean_teacher", "fixmatch")
    )
    initial_weights = baseline.method.network.state_dict()
    for trainer in (mean_teacher, fixmatch):
        assert are_weights_equal(initial_weights, trainer.method.network.state_dict())
        for step in (0, 3, 9):
            torch.rand(step + 1)  # A method's use of the global RNG must not shift the streams.
            expected, actual = baseline.batch_source.get_batch(step), trainer.batch_source.get_batch(step)
            assert torch.equal(expected.labelled[0], actual.labelled[0])
            assert torch.equal(expected.targets, actual.targets)
    # Mean Teacher declares its views in the reverse order.
    reversed_views = mean_teacher.batch_source.get_batch(2).unlabelled[::-1]
    assert all(map(torch.equal, reversed_views, fixmatch.batch_source.get_batch(2).unlabelled, strict=True))
    _, reseeded = build_trainer(prepare_run(seed=1, mixup=mixup))
    assert not are_weights_equal(initial_weights, reseeded.method.network.state_dict())
    assert (baseline.batch_source.get_batch(0).targets.ndim == 2) == bool(mixup)


def test_6_a_diverged_run_is_on_the_leaderboard_with_its_log(tones):
    run = prepare_run(learning_rate=1e30, averaging=0)
    with pytest.raises(SemibreveError, match="learning_rate"):
        pipeline.train_run(run)
    write_site()
    assert "1 diverged" in Path("public/index.html").read_text()
    (page,) = Path("public/cells").iterdir()
    assert "DivergedError" in page.read_text()
    assert "/src/semibreve" not in page.read_text()


def test_an_imbalanced_pool_keeps_the_labelled_and_test_clips():
    store = make_label_store([104] * 3)
    balanced, imbalanced = (
        make_split(store, Budget.parse("4/class"), 1, 0, SplitSettings(0, skew, 0)) for skew in (1, 4)
    )
    assert sorted(np.bincount(store.labels[imbalanced.unlabelled])) == [25, 50, 100]
    assert (balanced.labelled.tolist(), balanced.test.tolist()) == (
        imbalanced.labelled.tolist(),
        imbalanced.test.tolist(),
    )


def test_out_of_distribution_classes_are_in_the_pool_only():
    record = pipeline.train_run(prepare_run(make_tones(Path("tones")), "fixmatch", outside_classes=0.3))
    assert len(record["per_class"]) == 2
    assert record["clips"] == {"labelled": 8, "unlabelled": 16, "validation": 0, "test": 4}


def test_the_best_epoch_is_recorded_separately_and_does_not_affect_training(tones):
    Path("methods").mkdir()
    Path("methods/leaky.py").write_text(
        "import torch\n"
        "from .supervised import Supervised\n"
        "class Leaky(Supervised):\n"
        "    def forward(self, inputs):\n"
        "        self.network.classifier.bias.add_(inputs.mean() + torch.rand(()))\n"
        "        return self.network(inputs)\n"
        "    def loss(self, batch, progress):\n"
        "        self.is_last_step = progress > 0.98\n"
        "        return {name: term * torch.rand(()) for name, term in super().loss(batch, progress).items()}\n"
        "    def after_step(self):\n"
        "        if self.is_last_step:\n"
        "            self.network.classifier.weight.zero_()\n"
    )
    default_run, best_epoch_run = (
        prepare_run(method="leaky", steps=60, averaging=0, best_epoch=best_epoch) for best_epoch in (None, True)
    )
    assert are_weights_equal(train_and_load_weights(default_run), train_and_load_weights(best_epoch_run))
    assert "best_epoch" not in pipeline.train_run(default_run)
    assert pipeline.train_run(best_epoch_run)["metrics"]["accuracy"] == pytest.approx(1 / 3)
    assert pipeline.train_run(best_epoch_run)["best_epoch"] == {"over_clips": 1, "over_batches": 1}


def test_best_epoch_evaluates_once_per_epoch_and_weights_batches_equally():
    callback = BestEpochCallback(12, 3.2, lambda _: np.arange(80) > 0, RandomStreams(1, 0))
    assert [step for step in range(1, 13) if callback.should_evaluate(step)] == [4, 7, 10, 12]
    scores = [callback.evaluate(None, step) for step in range(40)]
    assert {score["over_clips"] for score in scores} == {79 / 80}
    assert {score["over_batches"] for score in scores} == {(63 / 64 + 1) / 2, (1 + 15 / 16) / 2}
