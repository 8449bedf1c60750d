"""Pretrained encoders, frozen and fine-tuned. Each architecture is tested from a tiny random configuration."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import semibreve as api
from helpers import PITCHES, are_weights_equal, make_tone, make_tones, prepare_run, train_and_load_weights
from semibreve import SemibreveError, pipeline
from semibreve.core.config import build_dataclass
from semibreve.execution.runner import build_trainer
from semibreve.features.backbone import Backbone
from semibreve.features.config import FeatureSettings
from semibreve.features.encoders import ENCODERS, describe_encoder
from semibreve.features.pretrained import convert_to_model_inputs
from semibreve.features.windowing import make_extractor
from semibreve.planning.resolution import plan_run
from semibreve.tracks.tagging.waveform_augment import WaveformAugmenter
from semibreve.training.checkpoint import save_tensors

transformers = pytest.importorskip("transformers")

ARCHITECTURES = ["ast", "hubert", "wav2vec2", "whisper"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
WAVEFORM_SIZES = SIZES | {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
WHISPER_SIZES = {
    f"{part}_{name}": size
    for part in ("encoder", "decoder")
    for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 16)]
} | {"d_model": 16, "max_source_positions": 50, "max_target_positions": 4, "encoder_layerdrop": 0.5}
FINE_TUNING = {"recipe": "fine_tuned", "threads": 1, "precision": "fp32", "unlabelled_ratio": 1}


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """The directory of each architecture. A filter bank model accepts 1 s."""
    torch.manual_seed(0)
    models = {
        "ast": (
            transformers.ASTForAudioClassification(transformers.ASTConfig(num_mel_bins=32, max_length=100, **SIZES)),
            transformers.ASTFeatureExtractor(num_mel_bins=32, max_length=100, mean=-3.0, std=2.0),
        ),
        "hubert": (
            transformers.HubertModel(transformers.HubertConfig(**WAVEFORM_SIZES)),
            transformers.Wav2Vec2FeatureExtractor(do_normalize=False),
        ),
        "wav2vec2": (
            transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**WAVEFORM_SIZES)),
            transformers.Wav2Vec2FeatureExtractor(),
        ),
        "whisper": (
            transformers.WhisperModel(transformers.WhisperConfig(**WHISPER_SIZES)),
            transformers.WhisperFeatureExtractor(chunk_length=1),
        ),
    }
    torch.nn.init.normal_(models["ast"][0].base_model.embeddings.position_embeddings)
    directories = {name: tmp_path_factory.mktemp(name) for name in models}
    for name, parts in models.items():
        for part in parts:
            part.save_pretrained(directories[name])
    return directories


@pytest.fixture
def tones():
    return make_tones(Path("tones"), per_class=5)


def plan(recipe="fine_tuned", **settings):
    return plan_run("esc10", "supervised", recipe=recipe, settings={"clip_seconds": 1} | settings)


def resolve_frontend(recipe="fine_tuned", **settings):
    return build_dataclass(FeatureSettings, plan(recipe, **settings).config.settings).resolve([], [])


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def make_waveform():
    return make_tone(440, 0, 1, 16_000).astype(np.float32)


def predict_tones(run):
    return api.load(run.directory).predict([make_tone(pitch, 0) for pitch in PITCHES.values()], 8000)


def assert_predicts_as_trained(run, trainer):
    """The model file, on a clip's audio, must agree with the final weights in `trainer`, on its stored features."""
    trainer.method.load_state_dict(torch.load(run.directory / "weights.pt"))
    expected = trainer.method.eval()(trainer.batch_source.windows[np.array([0])].float()).softmax(1).max().item()
    clip = run.config.dataset.load_clip_index().clips[0]
    assert api.load(run.directory).predict(clip.path)["confidence"].item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_stored_features_give_the_model_what_its_own_processor_gives(encoders, name):
    frontend = resolve_frontend(encoder=encoders[name])
    processor = transformers.AutoFeatureExtractor.from_pretrained(encoders[name])
    expected = processor(make_waveform(), sampling_rate=16_000, return_tensors="pt")[processor.model_input_names[0]]
    # Two channels in antiphase would cancel in a mix.
    features = make_extractor(frontend)(torch.from_numpy(np.stack([make_waveform(), -make_waveform()]))[None]).half()
    assert features.shape == (1, frontend.frames, frontend.bands)
    inputs = convert_to_model_inputs(features.float(), frontend.encoder_input, processor)
    # AST's processor pads its 98 frames to 100.
    assert torch.allclose(inputs, expected[:, :98] if name == "ast" else expected, atol=0.003)


def test_ast_equals_the_reference_at_full_length_and_centres_a_shorter_input(encoders):
    frontend = resolve_frontend(encoder=encoders["ast"])
    backbone = Backbone(frontend.encoder, frontend.revision)
    reference = transformers.ASTModel.from_pretrained(encoders["ast"])
    inputs = torch.randn(2, 100, 32)
    assert torch.allclose(backbone.model(inputs).last_hidden_state, reference(inputs).last_hidden_state, atol=1e-5)
    # The 9 patches in time start 10 frames apart, so frames 30 to 65 are the middle 3.
    expected = reference.embeddings(inputs)[:, 2:].unflatten(1, (2, 9))[:, :, 3:6].flatten(1, 2)
    assert torch.allclose(backbone.model.embeddings(inputs[:, 30:66])[:, 2:], expected, atol=1e-5)
    assert backbone(inputs[:, 30:66]).shape == (2, 3, 16)


@pytest.mark.parametrize("name", ["ast", "hubert"])
def test_a_frozen_encoder_from_a_directory_trains_and_predicts(encoders, tones, name):
    shutil.copytree(encoders[name], "encoder")
    run = prepare_run(method="fixmatch", recipe="pretrained", encoder="encoder")
    pipeline.train_run(run)
    assert_predicts_as_trained(run, build_trainer(run)[1])
    edit_json("encoder/config.json", layer_norm_eps=1)
    with pytest.raises(SemibreveError, match="encoder has changed"):
        predict_tones(run)


@pytest.mark.parametrize(
    ("name", "method"),
    [("ast", "mean_teacher"), ("hubert", "vat"), ("wav2vec2", "fixmatch"), ("whisper", "remixmatch")],
)
def test_fine_tuning_resumes_exactly_and_its_model_is_self_contained(encoders, tones, name, method):
    shutil.copytree(encoders[name], "encoder")
    run = prepare_run(method=method, encoder="encoder", crop_frames=17 if name == "ast" else 9, **FINE_TUNING)
    expected_weights = train_and_load_weights(run)
    shutil.rmtree(run.directory)
    _, trainer = build_trainer(run)
    trainer.train_until(lambda: trainer.step == 2)
    save_tensors(trainer.state_dict(), run.directory / "checkpoint.pt")
    assert are_weights_equal(expected_weights, train_and_load_weights(run))
    assert "Resuming from step 2" in (run.directory / "log.txt").read_text()

    shutil.rmtree("encoder")
    assert_predicts_as_trained(run, trainer)


def test_the_encoder_trains_at_its_own_rate_except_for_its_convolutions(encoders, tones):
    rates = {"learning_rate": 0.01, "encoder_learning_rate": 0.0001, "warm_up": 0, "weight_decay": 0}
    _, trainer = build_trainer(prepare_run(encoder=encoders["wav2vec2"], **FINE_TUNING | rates))
    parameters = dict(trainer.method.named_parameters())
    initial_values = {name: parameter.clone() for name, parameter in parameters.items()}
    trainer.train_until(lambda: True)

    def get_max_change(part):
        return max((parameters[name] - initial_values[name]).abs().max().item() for name in parameters if part in name)

    # Adam's first step moves a weight by the learning rate.
    assert get_max_change(".backbone.") == pytest.approx(0.0001, rel=0.01)
    assert get_max_change(".head.") == pytest.approx(0.01, rel=0.01)
    assert get_max_change(".feature_extractor.") == 0


def test_waveform_views_keep_the_pitch_and_only_strong_ones_mask():
    clips = torch.sin(2 * torch.pi * 1000 * torch.arange(8000) / 16_000).expand(200, -1).unsqueeze(2)
    generator = np.random.default_rng(0)
    augmenter = WaveformAugmenter(8000, 4000, generator, torch.device("cpu"))
    draws = torch.from_numpy(generator.random((200, augmenter.draw_count), np.float32))
    weak, strong = (augmenter(clips, draws, strong=strong)[..., 0] for strong in (False, True))
    weak_shift, strong_shift = ((4 * torch.fft.rfft(view).abs().argmax(1) - 1000).abs() for view in (weak, strong))
    assert weak.shape == strong.shape == (200, 4000)
    assert 20 < weak_shift.max() <= 32 < strong_shift.median() < 100
    assert (weak == 0).float().mean() < 0.001
    assert 0.1 < (strong == 0).float().mean() < 0.2
    assert (20 * (weak.std(1) / clips.std()).log10()).abs().max() < 0.3 * (8 + 6) + 0.2


def test_a_directorys_content_is_in_the_keys(encoders):
    shutil.copytree(encoders["hubert"], "encoder")
    old_config = plan("pretrained", encoder="encoder").config
    with Path("encoder/model.safetensors").open("ab") as file:
        file.write(b"0")
    new_config = plan("pretrained", encoder="encoder").config
    assert old_config.table_key != new_config.table_key
    assert old_config.features_directory != new_config.features_directory
    assert describe_encoder(new_config.settings).endswith("frozen. Its pretraining data may include the test clips.")


def test_a_name_is_pinned_to_the_cached_commit_of_its_branch(encoders, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    repository = Path("hub/models--owner--name")
    (repository / "refs").mkdir(parents=True)
    configs = []
    for commit in ("a" * 40, "b" * 40):
        shutil.copytree(encoders["ast"], repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)
        configs.append(plan(encoder="owner/name").config)
        assert configs[-1].settings["encoder"] == f"owner/name@{commit}"
    assert configs[0].key != configs[1].key
    assert configs[0].features_directory != configs[1].features_directory
    assert plan(encoder=f"owner/name@{'a' * 40}").config.features_directory == configs[0].features_directory


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "whisper-tinny"}, "Did you mean 'whisper-tiny'"),
        ({"encoder": "./absent"}, "or an existing directory"),
        ({"encoder": "."}, "has no config.json"),
        ({"encoder": "none"}, "fine_tune=true needs an encoder"),
        ({"encoder_learning_rate": "none"}, "Set encoder_learning_rate"),
        ({"network": "small_cnn"}, "`network` must name a plugin"),
        ({"augmentation": "embedding_swap"}, "cannot be embedding_swap"),
        ({"clip_seconds": 2}, "clip_seconds must be from 0.18 to 1, not 2"),
        ({"crop_frames": 15}, "crop_frames must be at least 16"),
    ],
)
def test_invalid_encoder_settings_fail_at_planning(encoders, settings, message):
    with pytest.raises(SemibreveError, match=message):
        plan(**{"encoder": encoders["ast"]} | settings)


def test_remote_code_pickles_and_missing_weights_are_refused(encoders):
    def load_backbone():
        frontend = resolve_frontend(encoder="encoder")
        return Backbone(frontend.encoder, frontend.revision)

    shutil.copytree(encoders["hubert"], "encoder")
    Path("encoder/custom.py").write_text("raise AssertionError('remote code ran')")
    edit_json("encoder/config.json", auto_map={"AutoModel": "custom.Model", "AutoConfig": "custom.Config"})
    weights = load_backbone().model.state_dict()
    edit_json("encoder/config.json", num_hidden_layers=2)
    with pytest.raises(SemibreveError, match="lacks 16 of its model's weights"):
        load_backbone()
    Path("encoder/model.safetensors").unlink()
    torch.save(weights, "encoder/pytorch_model.bin")
    with pytest.raises(SemibreveError, match="Pickled weights are not loaded"):
        load_backbone()
    edit_json("encoder/config.json", model_type="custom")
    with pytest.raises(SemibreveError, match=r"model_type must be one of .*, not 'custom'"):
        load_backbone()


def test_whisper_is_fine_tuned_by_its_hugging_face_name(tones):
    spec = ENCODERS["whisper-tiny"]
    try:
        pretrained_weights = Backbone("whisper-tiny", spec.revision).state_dict()
    except SemibreveError as error:
        pytest.skip(str(error))
    name = f"{spec.source}@{spec.revision}"
    assert resolve_frontend(encoder=name) == replace(resolve_frontend(), encoder=spec.source)
    run = prepare_run(encoder=name, labels="100%", steps=10, batch_size=6, **FINE_TUNING)
    weights = train_and_load_weights(run)
    weight_name = "model.layers.0.fc1.weight"
    change = (weights[f"network.encoder.backbone.{weight_name}"] - pretrained_weights[weight_name]).abs().max()
    assert 0 < change < 10 * 0.00005
    assert predict_tones(run)["label"].tolist() == [*PITCHES]
