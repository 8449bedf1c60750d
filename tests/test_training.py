"""The trainer, and the numerical parity of its optimised code paths with plain PyTorch."""

import copy
import io
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from benchmarks.gpu_checks import GRAPH_UNSAFE_METHODS, write_graph_unsafe_methods
from benchmarks.plain import PlainWideResNet, copy_weights
from helpers import METHODS, are_weights_equal, prepare_run, run_semibreve, train_and_load_weights
from semibreve import SemibreveError, fgsm, pipeline
from semibreve.execution.runner import build_trainer
from semibreve.nn.layers import PooledStem
from semibreve.pipeline import prepare_fixture_run
from semibreve.planning.method_spec import read_method
from semibreve.planning.recipes import read_recipe
from semibreve.tracks.tagging.augment import Augmenter
from semibreve.tracks.tagging.fixture import TaggingFixture
from semibreve.tracks.tagging.networks import Network, NetworkConfig
from semibreve.training.cuda_graphs import HostStateSnapshot
from semibreve.training.hardware import choose_hardware
from semibreve.training.method import accumulate_gradients
from semibreve.training.optimizer import OPTIMIZERS, ParameterGroup
from semibreve.training.rng import RandomStreams
from semibreve.training.samplers import BatchSampler
from semibreve.training.trainer import Schedule

# If a code change alters these, increment the recipe's protocol, and record the new values under the new number.
GOLDEN_LOGITS = {
    3: {
        "quick supervised": [-0.0107, -0.1901, -0.0779],
        "quick fixmatch": [0.037, -0.3749, -0.0443],
        "quick deep_co_training": [0.6546, -0.6561, -0.0812],
    },
    1: {
        "paper mean_teacher": [10.9577, 0.0232, -19.574],
    },
}


def build_network(name="wide_resnet", bf16=False):
    torch.manual_seed(0)
    return Network(NetworkConfig(name, 10, 0.0, 1.0, bf16))


def make_log_mels(clip_count=6, frame_count=45):
    return torch.randn(clip_count, frame_count, 64, generator=torch.Generator().manual_seed(1)) * 15 - 50


def flatten_gradients(module):
    return torch.cat([parameter.grad.flatten() for parameter in module.parameters() if parameter.grad is not None])


def build_fixture_trainer(method, recipe="quick", frame_count=32, **settings):
    run = prepare_fixture_run(
        read_method(method),
        {"steps": 6} | settings,
        TaggingFixture(clip_count=100, frame_count=frame_count),
        recipe=recipe,
    )
    return build_trainer(run)[1]


def test_wide_resnet_has_the_reported_parameter_count():
    assert sum(parameter.numel() for parameter in build_network().parameters()) == 1_471_978


@pytest.mark.parametrize("is_training", [True, False])
def test_wide_resnet_matches_unfused_layers(is_training):
    model, reference = build_network(), PlainWideResNet(10)
    labels = torch.arange(6)
    for _ in range(3):
        model(make_log_mels())
    copy_weights(model, reference)
    inputs = [make_log_mels().requires_grad_() for _ in range(2)]
    outputs = [module.train(is_training)(clips) for module, clips in zip((model, reference), inputs, strict=True)]
    for logits in outputs:
        functional.cross_entropy(logits, labels).backward()
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
    assert (flatten_gradients(model) - flatten_gradients(reference)).norm() < 0.02 * flatten_gradients(reference).norm()
    assert (inputs[0].grad - inputs[1].grad).norm() < 0.02 * inputs[1].grad.norm()


@pytest.mark.parametrize("shape", [(1, 9, 8), (7, 200, 64), (2, 600, 64)])
def test_pooled_stem_matches_conv_batch_norm_and_max_pool(shape):
    model = PooledStem(8)
    model.norm.weight.data = torch.linspace(-1, 2, 8)
    reference = nn.Sequential(*copy.deepcopy([model.convolution, model.norm]), nn.MaxPool2d(3, 2, 1)).double()
    clips = torch.randn(shape[0], 1, *shape[1:], generator=torch.Generator().manual_seed(0)) * 3 - 80
    outputs = model(clips), reference(clips.double()).float()
    for feature_maps in outputs:
        feature_maps.square().mean().backward()
    torch.testing.assert_close(*outputs, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(flatten_gradients(model), flatten_gradients(reference).float(), rtol=1e-2, atol=1e-2)
    torch.testing.assert_close(model.norm.running_var, reference[1].running_var.float(), rtol=1e-3, atol=0)
    torch.testing.assert_close(model.norm.running_mean, reference[1].running_mean.float(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("method", ["fixmatch", "balanced_match", "python_counter", "tensor_rebinding", "host_rng"])
def test_host_state_snapshot_detects_graph_unsafe_steps(method):
    write_graph_unsafe_methods()
    trainer = build_fixture_trainer(method)
    trainer.take_step()
    before = HostStateSnapshot(trainer.method, trainer.hardware.device)
    trainer.take_step()
    after = HostStateSnapshot(trainer.method, trainer.hardware.device)
    assert (before.content != after.content) == (method in GRAPH_UNSAFE_METHODS)


@pytest.mark.parametrize("recipe", ["quick", "paper"])
@pytest.mark.parametrize("method", ["supervised", "mean_teacher", "deep_co_training"])
def test_bf16_losses_and_gradients_match_fp32(method, recipe):
    results = []
    for bf16 in (False, True):
        trainer = build_fixture_trainer(method, recipe, batch_size=12)
        for module in trainer.method.modules():
            if isinstance(module, Network):
                module.precision = torch.bfloat16 if bf16 else torch.float32
        losses, gradients = [], []
        for step in range(3):
            trainer.method.zero_grad()
            loss_terms = accumulate_gradients(trainer.method, trainer.batch_source.get_batch(step), torch.tensor(1.0))
            losses.append({name: term.item() for name, term in loss_terms.items()})
            gradients.append(flatten_gradients(trainer.method))
        results.append((losses[0], torch.stack(gradients)))
    (fp32_losses, fp32_gradients), (bf16_losses, bf16_gradients) = results
    assert bf16_losses == pytest.approx(fp32_losses, rel=0.05)
    assert bf16_losses != fp32_losses
    # One batch's cosine similarity varies by a few hundredths with the CPU's rounding.
    assert functional.cosine_similarity(fp32_gradients, bf16_gradients, dim=1).mean() > 0.9


def test_fgsm_perturbation_is_preserved_in_bf16():
    bf16_network, fp32_network = build_network(bf16=True), build_network()
    clips = make_log_mels(24)
    for module in (bf16_network, fp32_network):
        for _ in range(30):
            module(clips[:4])
    labels = fp32_network.eval()(clips).argmax(1)
    adversarial_clips = fgsm(bf16_network, clips, labels, 0.02)
    assert ((adversarial_clips - clips).abs() > 0.019).float().mean() > 0.99
    loss_increases = [
        functional.cross_entropy(module.eval()(adversarial_clips), labels)
        - functional.cross_entropy(module(clips), labels)
        for module in (bf16_network, fp32_network)
    ]
    assert loss_increases[1] > 0
    assert loss_increases[0].item() == pytest.approx(loss_increases[1].item(), rel=0.3)


def test_fgsm_does_not_modify_the_network():
    module = build_network("small_cnn")
    before = copy.deepcopy(module.state_dict())
    fgsm(module, make_log_mels(), torch.arange(2), 0.02)
    assert are_weights_equal(before, module.state_dict())
    assert module.training
    assert all(parameter.requires_grad and parameter.grad is None for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "reference_class", "options"),
    [("adamw", torch.optim.AdamW, {}), ("sgd", torch.optim.SGD, {"momentum": 0.9, "nesterov": True})],
)
def test_each_optimizer_matches_torch_optim(name, reference_class, options):
    model, reference_model = build_network("small_cnn"), build_network("small_cnn")
    optimizer = OPTIMIZERS[name](
        [
            ParameterGroup(list(model.encoder.parameters()), 1, 0.05),
            ParameterGroup(list(model.classifier.parameters()), 3, 0.5),
        ]
    )
    reference_groups = [
        {"params": reference_model.encoder.parameters()},
        {"params": reference_model.classifier.parameters(), "lr": 0.03, "weight_decay": 0.5},
    ]
    reference_optimizer = reference_class(reference_groups, 0.01, weight_decay=0.05, **options)
    for _ in range(3):
        for parameter, reference_parameter in zip(model.parameters(), reference_model.parameters(), strict=True):
            parameter.grad = torch.randn_like(parameter)
            reference_parameter.grad = parameter.grad.clone()
        optimizer.learning_rate.fill_(0.01)
        optimizer.step()
        reference_optimizer.step()
    torch.testing.assert_close(model.state_dict(), reference_model.state_dict())


def test_a_cpu_without_bf16_hardware_trains_in_fp32(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    assert not choose_hardware("cpu", "auto", 1).bf16


@pytest.mark.parametrize("method", METHODS)
def test_step_has_no_device_to_host_transfer(method, monkeypatch):
    """A tensor on the meta device has no values, so reading one, or indexing by a mask, raises."""
    monkeypatch.setattr(torch, "_sample_dirichlet", torch.rand_like)  # It has no meta kernel.
    trainer = build_fixture_trainer(method)
    batch = trainer.batch_source.get_batch(0)
    module = trainer.method.to("meta")
    meta_fields = {
        name: tuple(view.to("meta") for view in value) if isinstance(value, tuple) else value.to("meta")
        for name, value in vars(batch).items()
    }
    loss_terms = accumulate_gradients(module, replace(batch, **meta_fields), torch.zeros((), device="meta"))
    module.after_step()
    assert all(term.is_meta for term in loss_terms.values())


def test_learning_rate_has_cosine_warmup_and_annealing():
    paper, quick = Schedule(100, 0.003, 0, 0, 0), Schedule(100, 0.004, 0.3, 0, 0)
    assert [paper.get_learning_rate(progress) for progress in (0, 0.5, 1)] == pytest.approx([0.003, 0.0015, 0])
    assert [quick.get_learning_rate(progress) for progress in (0, 0.3, 0.65)] == pytest.approx([0.00016, 0.004, 0.002])


@pytest.mark.parametrize(
    ("method", "expected_sizes", "expected_step_count"),
    [("supervised", (30, 0), 100), ("mean_teacher", (6, 58), 1000), ("deep_co_training", (18, 91), 960)],
)
def test_paper_batches_have_the_labelled_fraction_of_the_training_set(method, expected_sizes, expected_step_count):
    experiment, _ = build_trainer(
        prepare_fixture_run(read_method(method), {}, TaggingFixture(frame_count=16), recipe="paper")
    )
    batch = experiment.get_batch(0)
    assert ((len(batch.labels), len(batch.pool_index)), experiment.steps) == (expected_sizes, expected_step_count)


@given(st.integers(1, 30), st.integers(1, 40))
def test_batch_sampler_returns_every_index_once_per_epoch(dataset_size, batch_size):
    sampler = BatchSampler(RandomStreams(1, 0), "x", dataset_size, batch_size)
    indices = np.concatenate([sampler(step) for step in range(dataset_size)])
    assert (np.sort(indices.reshape(batch_size, dataset_size)) == np.arange(dataset_size)).all()
    assert sampler(0).tolist() == indices[:batch_size].tolist()


def test_augmentation_at_median_parameters_is_a_circular_crop_plus_background_noise():
    clips = make_log_mels(2, 100).half()
    augmenter = Augmenter(100, torch.zeros(1, 64), -7.0, np.random.default_rng(0), 64)
    uniforms = torch.full((2, augmenter.draw_count), 0.5)
    crop = clips.float().roll(-50, 1)[:, :64]
    torch.testing.assert_close(augmenter(clips, uniforms, strong=False), crop)
    strong = augmenter(clips, uniforms, strong=True)
    is_masked = strong == -7
    assert (is_masked.all(1).sum(1).tolist(), is_masked.all(2).sum(1).tolist()) == ([5, 5], [5, 5])
    background = crop.amax((1, 2), keepdim=True) - 35 + augmenter.jitters[len(augmenter.jitters) // 2].view(64, 64)
    power_sum_db = 10 * (10 ** (crop / 10) + 10 ** (background / 10)).log10()
    torch.testing.assert_close(strong[~is_masked], power_sum_db[~is_masked], rtol=0, atol=1e-3)


@pytest.mark.parametrize("method", ["mean_teacher", "deep_co_training", "fixmatch"])
def test_training_is_deterministic(tones, method):
    run = prepare_run(method=method)
    expected_weights = train_and_load_weights(run)
    expected_record = pipeline.train_run(run)
    shutil.rmtree("runs")
    shutil.rmtree("cache")
    assert are_weights_equal(expected_weights, train_and_load_weights(prepare_run(method=method)))
    record = pipeline.train_run(run)
    assert record["metrics"] == expected_record["metrics"]
    assert record["curve"] == expected_record["curve"]


def test_resumed_training_matches_uninterrupted_training():
    uninterrupted, interrupted = (
        build_fixture_trainer("mean_teacher", "paper", steps=5, batch_size=8, averaging=0.9) for _ in range(2)
    )
    rng_state = torch.get_rng_state()
    uninterrupted.train_until(lambda: False)
    torch.set_rng_state(rng_state)
    interrupted.train_until(lambda: interrupted.step == 2)
    torch.save(interrupted.state_dict(), buffer := io.BytesIO())
    resumed = build_fixture_trainer("mean_teacher", "paper", steps=5, batch_size=8, averaging=0.9)
    resumed.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    resumed.train_until(lambda: False)
    assert all(map(torch.equal, uninterrupted.ema_parameters, resumed.ema_parameters, strict=True))
    assert uninterrupted.curve == resumed.curve


@pytest.mark.parametrize("mismatch", ["peaks", "method", "missing weight", "wrong shape"])
def test_incompatible_checkpoint_restarts_the_run(tones, mismatch):
    run = prepare_run()
    expected = pipeline.train_run(run)["curve"]
    (run.directory / "result.json").unlink()
    state = build_trainer(run)[1].state_dict() | {"step": 2}
    if mismatch in state:
        del state[mismatch]
    else:
        name, tensor = state["method"].popitem()
        if mismatch == "wrong shape":
            state["method"][name] = tensor.new_zeros(3, 5, 7)
    torch.save(state, run.directory / "checkpoint.pt")
    assert pipeline.train_run(run)["curve"] == expected


def test_a_checkpoint_cannot_run_code(tones):
    class Payload:
        def __reduce__(self):
            return open, ("ran", "w")

    run = prepare_run()
    run.directory.mkdir(parents=True)
    torch.save({"step": Payload()}, run.directory / "checkpoint.pt")
    assert pipeline.train_run(run)["steps"] == 4
    assert not Path("ran").exists()


@pytest.mark.parametrize(("visible_devices", "settings"), [("", {"device": "cuda"}), ("97", {})])
def test_unavailable_gpu_is_an_error(tones, monkeypatch, visible_devices, settings):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    with pytest.raises(SemibreveError, match="torch can use none"):
        pipeline.train_run(prepare_run(**settings))


def compute_first_test_logits(trainer):
    trainer.train_until(lambda: False)
    trainer.finalize_model()
    with torch.no_grad():
        logits = trainer.method(trainer.batch_source.windows[trainer.batch_source.split.test[:1]].float())
    return logits[0, :3].tolist()


@pytest.mark.parametrize("case", ["quick supervised", "quick fixmatch", "quick deep_co_training", "paper mean_teacher"])
def test_golden_scores(case):
    recipe, method = case.split()
    trainer = build_fixture_trainer(method, recipe, steps=6 if recipe == "quick" else 2, batch_size=8, precision="fp32")
    expected = GOLDEN_LOGITS[read_recipe(recipe).protocol][case]
    # Adam's first steps amplify rounding errors, and the deep network amplifies them further.
    tolerance = (0.01 if recipe == "quick" else 0.1) * max(map(abs, expected))
    assert compute_first_test_logits(trainer) == pytest.approx(expected, abs=tolerance)


def test_the_earlier_quick_settings_keep_their_golden_scores():
    """The other recipes use these values, under their own protocols."""
    settings = {"network": "small_cnn", "crop_position": "uniform", "mask_fill": "dataset_mean", "weak_fraction": 0}
    trainer = build_fixture_trainer("fixmatch", steps=6, batch_size=8, precision="fp32", **settings)
    assert compute_first_test_logits(trainer) == pytest.approx([-0.1285, 0.1376, 0.1005], abs=0.0013)


def test_train_command_learns_esc10_and_prints_only_json(real_data):
    arguments = ["--dataset", "esc10", "--method", "supervised", "--labels", "100%", "--set", "steps=200", "--json"]
    record = json.loads(run_semibreve("train", *arguments).stdout)
    assert record["metrics"]["accuracy"] > 0.6
    assert (record["steps"], record["data"]["copy"], record["clips"]["test"]) == (200, "official", 80)
