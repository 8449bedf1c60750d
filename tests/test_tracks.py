"""The track interface: a new track is one package and one registry entry, and no other code tests a track's name."""

import ast
import csv
import os
import pkgutil
import re
import shutil
import sys
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path

import pytest
import torch

from helpers import CHECKOUT, prepare_run, read_records, run_command, write_suite
from semibreve import pipeline
from semibreve.core.lazy import LazyCallable
from semibreve.core.plugins import load_plugin
from semibreve.tracks.registry import TRACKS

TOY_PACKAGE = {
    "__init__.py": "",
    "spec.py": """
from dataclasses import replace
from pathlib import Path

from semibreve.core.lazy import LazyCallable
from semibreve.tracks.base import DataSpec, LeaderboardSpec, TrackSpec
from semibreve.data.dataset import DatasetReader
from semibreve.tracks.metrics import MetricSpec
from semibreve.training.config import TrainingSettings

LOUDNESS = TrackSpec(
    name="loudness",
    requires="classes",
    data=DataSpec(
        reader=DatasetReader(
            LazyCallable("semibreve.tracks.tagging.reader:read_clips"),
            LazyCallable("semibreve.tracks.tagging.reader:describe_clips"),
        ),
        prepare_features=LazyCallable("semibreve.tracks.loudness.experiment:prepare_features"),
        get_feature_key=lambda settings, protocol: ["loudness", protocol],
        load_splitter=LazyCallable("semibreve.tracks.loudness.experiment:load_splitter"),
    ),
    settings_class=TrainingSettings,
    make_experiment=LazyCallable("semibreve.tracks.loudness.experiment:LoudnessExperiment"),
    metrics=(MetricSpec("level_error", "Level error", unit="dB", digits=2, higher_is_better=False),),
    leaderboard=LeaderboardSpec(table_metrics=("level_error",), title="Loudness"),
    recipes_root=Path(__file__).parent / "recipes",
)
""",
    "experiment.py": """
from types import SimpleNamespace

import numpy as np
import soundfile
import torch

from semibreve.core.paths import INDEX, VALUES
from semibreve.data.splits.split import Split
from semibreve.features.integrity import write_checksums
from semibreve.tracks.evaluation import Evaluation
from semibreve.training.callbacks import NoDiagnostics


def prepare_features(dataset, settings, directory):
    signals = [soundfile.read(clip.path)[0] for clip in dataset.load_clip_index().clips]
    np.array([20 * np.log10(signal.std()) for signal in signals], np.float16).tofile(directory / VALUES)
    np.savez(directory / INDEX, clip_count=len(signals))
    write_checksums(directory)


def load_splitter(directory):
    clips = np.arange(np.load(directory / INDEX)["clip_count"])
    return lambda budget, fold, seed, settings: Split(clips[::2], clips[:0], clips[:0], clips[1::2], clips[:0])


class LoudnessExperiment:
    diagnostics_callback = NoDiagnostics()
    evaluation_callback = None
    task = SimpleNamespace(network=lambda: torch.nn.Linear(1, 1))

    def __init__(self, context, method_class, streams, hardware):
        self.levels = torch.from_numpy(np.fromfile(context.features_directory / VALUES, np.float16)).float()
        self.split = Split.load(context.split_path)
        self.steps = context.settings["steps"]

    def get_batch(self, step):
        return self.levels[self.split.labelled]

    def evaluate(self, method):
        error = (method(torch.ones(1)) - self.levels[self.split.test]).abs().mean().item()
        return Evaluation(status="finished", metrics={"level_error": error})

    def save_model(self, method, path, thresholds):
        pass
""",
    "recipes/loudness/quick.yaml": """
protocol: 1
control: mean_level
needs: {megabytes: 100, minutes: 1, gpu_percent: 1}
settings: {batch_size: 1, steps: 200, learning_rate: 0.5, warm_up: 0, weight_decay: 0, gradient_limit: null,
           optimizer: adamw, averaging: 0, device: cpu, threads: 1, checkpoint_seconds: 60}
""",
}
TOY_METHOD = """
import torch
from semibreve import Method

class MeanLevel(Method):
    track = "loudness"

    def loss(self, batch, progress):
        return {"error": (self.network(torch.ones(1)) - batch).square().mean()}
"""


def test_a_toy_track_is_one_package_and_one_registry_entry(tones, tmp_path):
    checkout = tmp_path / "checkout"
    for name in ("src", "site", "workflow", "profiles", "containers"):
        shutil.copytree(CHECKOUT / name, checkout / name)
    for name in ("Snakefile", "requirements.lock"):
        shutil.copy(CHECKOUT / name, checkout)
    tracks = checkout / "src" / "semibreve" / "tracks"
    for name, text in TOY_PACKAGE.items():
        (tracks / "loudness" / name).parent.mkdir(parents=True, exist_ok=True)
        (tracks / "loudness" / name).write_text(text)
    with (tracks / "registry.py").open("a") as registry:
        registry.write('from semibreve.tracks.loudness.spec import LOUDNESS\nTRACKS["loudness"] = LOUDNESS\n')
    Path("methods").mkdir()
    Path("methods/mean_level.py").write_text(TOY_METHOD)
    suite = write_suite(methods=["mean_level"], labels=["100%"], set={})

    run_command(sys.executable, "-m", "semibreve", "run", suite, env=os.environ | {"PYTHONPATH": str(checkout / "src")})

    (record,) = read_records().values()
    error = record["metrics"]["level_error"]
    assert record["track"] == "loudness"
    assert error < 0.1 < record["curve"][0]["losses"]["error"]
    page = Path("public/index.html").read_text()
    assert all(text in page for text in ("Loudness: tones", "Level error, dB", f"{error:.2f}"))
    with open("public/results.csv") as file:
        assert {row["metric"]: float(row["value"]) for row in csv.DictReader(file)}["level_error"] == error


def find_lazy_targets(value):
    if isinstance(value, LazyCallable):
        yield value.target
    elif isinstance(value, partial):
        yield from find_lazy_targets(value.func)
    elif is_dataclass(value) and not isinstance(value, type):
        for field in fields(value):
            yield from find_lazy_targets(getattr(value, field.name))


@pytest.mark.parametrize("track", TRACKS.values(), ids=TRACKS)
def test_every_lazy_reference_resolves(track):
    targets = list(find_lazy_targets(track))
    assert len(targets) >= 6
    assert all(callable(pkgutil.resolve_name(target)) for target in targets)


def test_only_tracks_name_a_track():
    package = CHECKOUT / "src" / "semibreve"
    found = [
        (path.name, node.value)
        for path in package.rglob("*.py")
        if not path.is_relative_to(package / "tracks")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Constant) and node.value in TRACKS
    ]
    for path in (CHECKOUT / "site").rglob("*.html"):
        found += [(path.name, name) for name in TRACKS if re.search(f"track[^}}]*[\"']{name}[\"']", path.read_text())]
    # DEFAULT_TRACK, for a method that declares none.
    assert found == [("config.py", "tagging")]


@pytest.mark.parametrize("statement", ["from methods._base import VALUE", "from ._base import VALUE"])
def test_two_versions_of_a_plugin_coexist_in_one_process(statement):
    text = f"def get_value():\n    {statement}\n    return VALUE\n"
    modules = [load_plugin("methods", {"_base": f"VALUE = {value}", "mine": text}) for value in (1, 2)]
    assert [module.get_value() for module in modules] == [1, 2]


def test_a_run_restores_the_global_torch_state(tones):
    state = torch.get_rng_state()
    with torch.no_grad():
        pipeline.train_run(prepare_run())
        assert not torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), state)
