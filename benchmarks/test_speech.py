"""The speech tracks: the speed and memory of enhancing and of streaming, and a BiGRU layer against plain PyTorch's."""

import os
import time

import numpy as np
import pytest
import soundfile
import torch

import semibreve
from benchmarks.test_commands import benchmark_command
from benchmarks.test_labelling import make_predict_command
from semibreve import pipeline
from semibreve.nn.gru import make_reversal_indices, run_bidirectional
from semibreve.pipeline import prepare_fixture_run
from semibreve.planning.method_spec import read_method
from semibreve.tracks.speech.fixture import SpeechFixture
from semibreve.training.hardware import choose_hardware


def train_model(method):
    return pipeline.train_run(
        prepare_fixture_run(read_method(method), {"steps": 1, "device": "cpu"}, SpeechFixture(clip_count=8))
    )["path"]


@pytest.mark.parametrize(("minutes", "sample_rate"), [(6, 16_000), (60, 16_000), (60, 48_000)])
def test_enhancing(benchmark, report, minutes, sample_rate):
    one_minute_samples = np.random.default_rng(0).integers(-9000, 9000, 60 * sample_rate, np.int16)
    with soundfile.SoundFile("long.wav", "w", sample_rate, 1) as file:
        for _ in range(minutes):
            file.write(one_minute_samples)
    seconds, peak_kilobytes = benchmark_command(
        benchmark, *make_predict_command(train_model("spectral"), "long.wav", "--output=out")
    )
    assert soundfile.info("out/long.wav").frames == 60 * minutes * sample_rate
    os.remove("long.wav")
    name = f"enhancing {minutes} min at {sample_rate // 1000} kHz"
    report(name, 60 * minutes / seconds, "× real time", minimum=50, detail=f"{seconds:.1f} s")
    report(f"{name}: memory", int(peak_kilobytes) / 1e6, "GB", maximum=1)


@pytest.mark.parametrize("milliseconds", [40, 100, 500, 1000])
def test_streaming(benchmark, report, milliseconds):
    verifier = semibreve.load(train_model("ctc"))
    samples = np.random.default_rng(0).normal(0, 0.1, 160_000).astype(np.float32)
    torch.set_num_threads(1)

    def verify_stream():
        stream = verifier.listen("the quick brown fox jumps over the lazy dog", 16_000)
        for chunk in samples.reshape(-1, 16 * milliseconds):
            stream.feed(chunk)
        return stream.finish()

    benchmark.pedantic(verify_stream, rounds=5, warmup_rounds=1)
    report(f"streaming in chunks of {milliseconds} ms", 10 / benchmark.stats["median"], "× real time", minimum=50)


def test_bigru_speedup_over_pytorch(benchmark, report):
    """`nn.GRU` needs packing, to keep padding out of the backward direction."""
    choose_hardware("cpu", "fp32", 2)
    inputs, lengths = torch.randn(100, 12, 288, requires_grad=True), torch.arange(100, 88, -1)
    reference_gru = torch.nn.GRU(288, 144, bidirectional=True)
    grus = [torch.nn.GRU(288, 144) for _ in range(2)]

    def time_reference():
        start_time = time.perf_counter()
        reference_gru(torch.nn.utils.rnn.pack_padded_sequence(inputs, lengths))[0].data.sum().backward()
        return time.perf_counter() - start_time

    benchmark.pedantic(
        lambda: run_bidirectional(grus, inputs, make_reversal_indices(lengths, 100)).sum().backward(), rounds=15
    )
    report(
        "a BiGRU layer, forward and backward",
        np.median([time_reference() for _ in range(15)]) / benchmark.stats["median"],
        "× plain",
    )
