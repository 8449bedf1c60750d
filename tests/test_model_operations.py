"""What a model file may contain: the operation allow-list, and consistency at load."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import semibreve as api
from helpers import CHECKOUT
from semibreve import SemibreveError
from semibreve.export.operations import ALLOWED_OPERATIONS
from semibreve.export.tracing import TracedGraph, trace_function

FIXTURES = CHECKOUT / "tests" / "fixtures" / "released"
INPUT = {"tensor": "input"}


def apply_to_images(*layers):
    network = nn.Sequential(*layers).eval()
    return lambda inputs: network(inputs[:, None].repeat(1, 4, 1, 1).to(memory_format=torch.channels_last))


def apply_recurrent(layer):
    return lambda inputs: layer.eval()(inputs)[0]


def apply_to_pair(layer):
    return lambda inputs: layer.eval()(inputs, inputs)


def apply_attention(layer, **options):
    return lambda inputs: layer.eval()(inputs, inputs, inputs, **options)[0]


def compute_spectrogram(inputs):
    return torch.stft(inputs.flatten(1), 32, window=torch.hann_window(32), return_complex=True).abs().log1p()


def assign_by_index(inputs):
    outputs = inputs.clone()
    outputs[:, 0] = 1
    outputs[:, [1, 2]] += 2
    outputs[outputs > 0.5] = 0
    return outputs.gather(1, inputs.argsort(1)).repeat_interleave(2, 1).topk(3).values


def build_networks():
    encoder_layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    activations = "ReLU ReLU6 LeakyReLU PReLU RReLU ELU SELU CELU GELU SiLU Mish Hardswish Hardsigmoid LogSigmoid"
    activations += " Softplus Softsign Tanhshrink Softshrink Hardshrink GLU Dropout"
    return {
        "convolution": apply_to_images(
            nn.Conv2d(4, 4, 3, padding=1, padding_mode="circular"),
            nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect", groups=4),
            nn.ConvTranspose2d(4, 4, 2),
        ),
        "1-d layers": nn.Sequential(
            nn.utils.parametrizations.weight_norm(nn.Conv1d(12, 4, 3, padding=1, padding_mode="replicate")),
            nn.utils.parametrizations.spectral_norm(nn.Conv1d(4, 4, 1)),
            *[nn.BatchNorm1d(4), nn.MaxPool1d(2), nn.AvgPool1d(1), nn.AdaptiveAvgPool1d(3), nn.AdaptiveMaxPool1d(2)],
        ).eval(),
        "norms": apply_to_images(
            *[nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True), nn.GroupNorm(2, 4), nn.LayerNorm(8)],
            *[nn.RMSNorm(8), nn.LocalResponseNorm(2)],
        ),
        "pooling": apply_to_images(
            *[nn.MaxPool2d(2), nn.Upsample(scale_factor=2), nn.AvgPool2d(2), nn.UpsamplingBilinear2d(scale_factor=2)],
            *[nn.PixelShuffle(2), nn.PixelUnshuffle(2), nn.ChannelShuffle(2), nn.AdaptiveAvgPool2d(1)],
        ),
        "patches": apply_to_images(nn.Unfold(2), nn.Fold((12, 8), 2)),
        "activations": nn.Sequential(*(getattr(nn, name)() for name in activations.split())).eval(),
        "lstm": apply_recurrent(nn.LSTM(8, 5, 2, batch_first=True, bidirectional=True)),
        "lstm without biases": apply_recurrent(nn.LSTM(8, 5, bias=False)),
        "gru": apply_recurrent(nn.GRU(8, 5, 2, batch_first=True, bidirectional=True)),
        "rnn": apply_recurrent(nn.RNN(8, 5)),
        "attention": apply_attention(nn.MultiheadAttention(8, 2, batch_first=True)),
        "attention, time first": apply_attention(nn.MultiheadAttention(8, 2), need_weights=False),
        "causal attention": lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True),
        "encoder": nn.TransformerEncoder(encoder_layer, 2).eval(),
        "decoder": apply_to_pair(nn.TransformerDecoderLayer(8, 2, 16, batch_first=True)),
        "bilinear": apply_to_pair(nn.Bilinear(8, 8, 3)),
        "spectrogram": compute_spectrogram,
        "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x).conj() * 2) + torch.fft.fftshift(torch.fft.fft2(x)).real,
        "fft with padding": lambda x: torch.fft.irfft(torch.fft.rfft(x, 16), 7) + torch.fft.irfft2(x, (12, 7)),
        "indexing": assign_by_index,
        "statistics": lambda x: torch.stack([x.std(1), x.median(1)[0], x.logsumexp(1), x.norm(dim=1)]),
        "distances": lambda x: torch.cdist(x, x) + torch.einsum("btf,bsf->bts", functional.normalize(x, dim=2), x),
        "positions": lambda x: x + functional.embedding(torch.arange(12), torch.eye(12, 8)).sin().roll(1, 0).flip(1),
    }


@pytest.mark.parametrize("name", build_networks())
def test_common_layers_are_exported_and_replayed(name):
    network = build_networks()[name]
    constants = {}
    nodes = json.loads(json.dumps(trace_function(network, torch.randn(3, 12, 8), constants)))
    inputs = torch.randn(3, 12, 8)
    with torch.no_grad():
        torch.testing.assert_close(TracedGraph(nodes, constants)(inputs), network(inputs))


def test_every_allowed_operation_exists_and_is_not_random():
    packets = {name: getattr(torch.ops.aten, name) for name in ALLOWED_OPERATIONS}
    random_operations = {
        name
        for name, packet in packets.items()
        if any(
            torch.Tag.nondeterministic_seeded in getattr(packet, overload_name).tags
            for overload_name in packet.overloads()
        )
    }
    assert random_operations <= {"rrelu_with_noise", "_scaled_dot_product_flash_attention_for_cpu"}


def test_export_rejects_an_operation_that_load_would_reject():
    with pytest.raises(SemibreveError, match=r"_reshape_alias\.default is not an operation"):
        trace_function(lambda inputs: torch.ops.aten._reshape_alias(inputs, [4], [1]), torch.ones(2, 2), {})


def write_modified_model(modify, track="tagging"):
    arrays = dict(np.load(FIXTURES / track / "model.npz"))
    metadata = json.loads(arrays.pop("about").tobytes())
    modify(metadata, arrays)
    np.savez("model.npz", about=np.frombuffer(json.dumps(metadata).encode(), np.uint8), **arrays)
    return "model.npz"


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("_print.default", ["text"], "not an operation"),
        ("_reshape_alias.default", [INPUT, [4], [1]], "not an operation"),
        ("set_.default", [INPUT], "not an operation"),
        ("add.t", [[1], [2]], "not an operation"),
        ("relu.default", [{"tensor": "absent"}], "undefined tensor 'absent'"),
        ("as_strided.default", [INPUT, [10**7], [1]], "out of bounds"),
        ("view.default", [INPUT, [7]], r"operation 0 \(view.default\) failed"),
        ("_fft_r2c.default", [INPUT, [9], 0, True], "inconsistent"),
        ("native_batch_norm.default", [INPUT, None, None, None, None, False, 0.1, 1e-5], "inconsistent"),
    ],
)
def test_an_invalid_operation_is_rejected_at_load(name, arguments, message, capfd):
    path = write_modified_model(
        lambda metadata, _: metadata["programs"]["logits"].insert(0, [name, arguments, {}, ["x"]])
    )
    with pytest.raises(SemibreveError, match=f"model.npz cannot be read as a model: .*{message}"):
        api.load(path)
    assert not capfd.readouterr().out


@pytest.mark.parametrize(
    ("track", "modify", "message"),
    [
        ("tagging", lambda metadata, _: metadata["classes"].pop(), "logits have shape"),
        ("tagging", lambda metadata, _: metadata["spectrum"].pop(), "spectrum must have"),
        ("tagging", lambda metadata, _: metadata.update(batch_size=0), "batch_size must be"),
        ("tagging", lambda metadata, _: metadata.update(batch_size=10**6), "input size must be"),
        ("tagging", lambda metadata, _: metadata["frontend"].update(hop=0), "hop must be"),
        ("tagging", lambda metadata, _: metadata["programs"]["logits"].pop(), "does not produce the output"),
        ("tagging", lambda metadata, _: metadata["programs"].pop("embeddings"), "has no 'embeddings'"),
        ("tagging", lambda metadata, _: metadata.update(track="other"), "track 'other' is unknown"),
        ("tagging", lambda _, arrays: arrays.clear(), "undefined tensor"),
        ("enhancement", lambda metadata, _: metadata.update(window=1000), "failed|output has shape"),
        (
            "reading",
            lambda _, arrays: arrays.update({name: array.astype(float) for name, array in arrays.items()}),
            "float64",
        ),
    ],
)
def test_an_inconsistent_model_is_rejected_at_load(track, modify, message):
    with pytest.raises(SemibreveError, match=message):
        api.load(write_modified_model(modify, track))


def test_a_model_whose_sample_rate_is_below_the_settings_limit_opens():
    path = write_modified_model(lambda metadata, _: metadata["frontend"].update(sample_rate=500))
    assert api.load(path).stored.frontend.sample_rate == 500


def test_a_corrupt_model_is_rejected_at_load():
    content = (FIXTURES / "tagging" / "model.npz").read_bytes()
    middle = len(content) // 2
    for corrupt_content in (b"", content[:middle], content[:middle] + bytes(64) + content[middle + 64 :]):
        Path("model.npz").write_bytes(corrupt_content)
        with pytest.raises(SemibreveError, match=r"model\.npz cannot be read"):
            api.load("model.npz")
