"""User-defined recipes, network and augmentation plugins, and the pretrained recipe."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import semibreve as api
from helpers import (
    PITCHES,
    TINY,
    are_weights_equal,
    make_tone,
    prepare_run,
    read_records,
    run_semibreve,
    train_and_load_weights,
    write_suite,
)
from semibreve import SemibreveError, pipeline
from semibreve.core.config import build_dataclass
from semibreve.features.config import FeatureSettings
from semibreve.features.pretrained import Embedder
from semibreve.planning.recipes import read_recipe
from semibreve.planning.resolution import plan_run

NETWORK_SOURCE = """
from torch import nn

class Encoder(nn.Module):
    width = 8

    def __init__(self, bands):
        super().__init__()
        self.gru, self.drop = nn.GRU(bands, 8, batch_first=True), nn.Dropout(0.1)

    def forward(self, inputs):
        return self.drop(self.gru(inputs)[0].mean(1))
"""
AUGMENTATION_SOURCE = "import torch\ndef augment(clips, *, strong):\n    return clips + 2 * torch.randn_like(clips)\n"


def write_file(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)


def predict_tone_labels(run):
    waveforms = [make_tone(pitch, 0) for pitch in PITCHES.values()]
    return api.load(run).predict(waveforms, 8000)["label"].tolist()


@pytest.fixture
def user_recipe(tones):
    write_file("networks/gru.py", NETWORK_SOURCE)
    write_file("augmentations/noise.py", AUGMENTATION_SOURCE)
    write_file(
        "recipes/mine.yaml", "based_on: quick\nsettings: {network: gru, augmentation: noise, learning_rate: 0.03}"
    )


def test_plugins_train_deterministically_and_the_model_loads_without_them(user_recipe):
    run = prepare_run(recipe="mine", steps=60)
    original_weights = train_and_load_weights(run)
    shutil.rmtree(run.directory)
    assert are_weights_equal(original_weights, train_and_load_weights(run))
    assert "network.encoder.encoder.gru.weight_ih_l0" in original_weights
    write_file("augmentations/noise.py", AUGMENTATION_SOURCE.replace("2 *", "3 *"))
    assert not are_weights_equal(original_weights, train_and_load_weights(prepare_run(recipe="mine", steps=60)))
    for directory in ("networks", "augmentations", "recipes"):
        shutil.rmtree(directory)
    assert predict_tone_labels(run.directory) == [*PITCHES]


@pytest.mark.parametrize("path", ["networks/gru.py", "augmentations/noise.py"])
def test_a_plugins_source_is_in_the_key_of_the_runs_that_use_it(user_recipe, path):
    def get_run_keys():
        return [plan_run("tones", "supervised", recipe=recipe).key for recipe in ("mine", "quick")]

    original_keys = get_run_keys()
    write_file(path, Path(path).read_text() + "EDITED = 1\n")
    assert [old == new for old, new in zip(original_keys, get_run_keys(), strict=True)] == [False, True]


@pytest.mark.parametrize(
    ("path", "text", "message"),
    [
        ("recipes/mine.yaml", "settings: {steps: 1}", "mine.yaml:1: .*based_on: quick"),
        ("recipes/mine.yaml", "based_on: mine", "mine.yaml:1: .*based on itself"),
        ("recipes/mine.yaml", "based_on: quick\nsetings: {}", "mine.yaml:2: .*'settings'"),
        ("recipes/mine.yaml", "based_on: quick\nsettings:\n  step: 1", "mine.yaml:3: .*'steps'"),
        ("recipes/mine.yaml", "based_on: quick\nsettings: {network: gruu}", "Did you mean 'gru'"),
        ("recipes/mine.yaml", "based_on: quick\nsettings: {encoder: whisper-tiny}", "no spectrogram"),
        ("networks/gru.py", "", "gru.py:1: It must define Encoder"),
        ("networks/gru.py", NETWORK_SOURCE.replace(".mean(1)", ""), "gru.py:11: .* 8 features"),
        ("augmentations/noise.py", AUGMENTATION_SOURCE.replace("2 *", "two *"), "noise.py:3: NameError"),
    ],
)
def test_an_invalid_recipe_or_plugin_is_reported_with_its_line(user_recipe, path, text, message):
    write_file(path, text)
    with pytest.raises(SemibreveError, match=message):
        pipeline.train_run(prepare_run(recipe="mine"))


def test_a_derived_recipes_setting_takes_precedence_over_per_method_overrides():
    write_file("recipes/brief.yaml", "based_on: paper\nsettings: {steps: 5}")
    overrides = read_recipe("brief").methods["mean_teacher"]
    assert ("epochs" in overrides, overrides["learning_rate"]) == (False, "0.001")


@pytest.fixture
def whisper(tones):
    frontend = build_dataclass(
        FeatureSettings, plan_run("tones", "supervised", recipe="pretrained").config.settings
    ).resolve([], [30.0])
    try:
        return Embedder(frontend)
    except SemibreveError as error:
        pytest.skip(str(error))


def test_the_truncated_whisper_encoder_matches_the_reference_at_full_length(whisper, tones):
    import transformers

    settings = {"clip_seconds": 30, "pooling": 1}
    frontend = build_dataclass(
        FeatureSettings, plan_run("tones", "supervised", recipe="pretrained", settings=settings).config.settings
    ).resolve([], [])
    waveform = make_tone(440, 0, 30, 16_000).astype(np.float32)
    inputs = whisper.processor(waveform, sampling_rate=16_000, return_tensors="pt").input_features
    encoder = transformers.WhisperModel.from_pretrained("openai/whisper-tiny", revision=frontend.revision).encoder
    with torch.no_grad():
        hidden_states = torch.stack(encoder(inputs, output_hidden_states=True).hidden_states)
    expected = torch.nn.functional.layer_norm(hidden_states, [384]).mean(0)
    assert torch.allclose(Embedder(frontend)(torch.from_numpy(waveform)[None]), expected, atol=0.001)


def test_the_pretrained_recipe_reaches_the_leaderboard_and_predicts_labels(whisper):
    run_semibreve("run", write_suite(recipe="pretrained", methods=["fixmatch"], set=TINY | {"steps": 40}))
    assert "openai/whisper-tiny, frozen, which was trained on 680,000 hours" in Path("public/index.html").read_text()
    record = next(record for record in read_records().values() if record["method"] == "fixmatch")
    assert json.dumps(record["frontend"]).count("169d4a43") == 1
    assert predict_tone_labels(record) == [*PITCHES]
