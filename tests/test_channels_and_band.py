"""Channel mixing, the shared frequency band, and when a prediction has windows."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soxr

import semibreve as api
from helpers import CHECKOUT, PITCHES, load_store, make_tone, make_tones, prepare_run, run_semibreve, write_audio
from semibreve import Clip, SemibreveError, pipeline
from semibreve.data.audio import decode_clip
from semibreve.data.bandwidth import estimate_bandwidth
from semibreve.data.splits.folds import Partition
from semibreve.features.config import find_typical_duration
from semibreve.features.shared_band import find_shared_minimum


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """A model of 0.25 s tones, with one labelled clip of 3 s."""
    directory = tmp_path_factory.mktemp("model")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.chdir(directory)
        write_audio("tones/low/long.wav", make_tone(PITCHES["low"], 0, seconds=3))
        settings = {"steps": 120, "batch_size": 8, "bands": 16, "device": "cpu"}
        record = api.train(make_tones(Path("tones")), "supervised", fold="none", **settings)
        return shutil.copy(Path(record["path"], "model.npz"), directory / "tones.npz")


def make_noise(seed, rate, source_rate=None):
    """0.25 s of white noise with the same spectral density at any rate, optionally recorded at `source_rate`."""
    source_rate = source_rate or rate
    noise = np.random.default_rng(seed).normal(0, 3e-4 * source_rate**0.5, source_rate // 4)
    return soxr.resample(noise, source_rate, rate)


def test_opposite_channels_have_the_features_of_one_channel(tones):
    for path in tones.rglob("*.wav"):
        samples = make_tone(PITCHES[path.parent.name], [PITCHES[path.parent.name], int(path.stem)]).astype(np.float32)
        write_audio(path, samples, subtype="FLOAT")
        write_audio(Path("stereo", *path.parts[1:]), np.stack([samples, -samples], 1), subtype="FLOAT")
    mono, stereo = (
        sorted(window.tobytes() for window in load_store(name).map_features()) for name in ("tones", "stereo")
    )
    assert stereo == mono


def test_opposite_channels_do_not_cancel_in_a_prediction(model_path):
    model = api.load(model_path)
    for label, pitch in PITCHES.items():
        samples = make_tone(pitch, 99)
        predictions = model.predict([samples, np.stack([samples, -samples], 1)], 8000)
        assert predictions["label"].tolist() == [label, label]
        assert np.ptp(predictions["confidence"]) < 1e-4


def test_released_model_still_averages_waveforms():
    model = api.load(CHECKOUT / "tests/fixtures/released/tagging")
    stereo = np.stack([make_tone(300, 0), make_tone(1800, 1)], 1)
    assert np.ptp(model.predict([stereo, stereo.mean(1)], 8000)["confidence"]) < 1e-4


def test_mono_downmix_does_not_cancel():
    samples = make_tone(500, 0).astype(np.float32)
    for second_channel, expected in [(-samples, samples), (0 * samples, samples / 2)]:
        blocks = []
        decode_clip(
            Clip(write_audio("a.wav", np.stack([samples, second_channel], 1), subtype="FLOAT"), None),
            None,
            blocks.append,
        )
        np.testing.assert_array_equal(np.concatenate(blocks), expected)


def test_channel_can_be_selected_for_a_prediction(model_path):
    model = api.load(model_path)
    stereo = np.stack([make_tone(PITCHES["low"], 0), make_tone(PITCHES["high"], 0)], 1)
    assert [model.predict(stereo, 8000, channel=channel)["label"].item() for channel in (1, 2)] == ["low", "high"]
    with pytest.raises(SemibreveError, match="channel=3, but the recording has 2 channels"):
        model.predict(stereo, 8000, channel=3)


def test_channel_setting_selects_the_features():
    for index in range(10):
        write_audio(f"stereo/{index % 2}/{index}.wav", np.stack([make_tone(500, index), np.zeros(2000)], 1))
    assert load_store("stereo", channel=1).map_features().max() == 0
    assert load_store("stereo", channel=2).map_features().max() == -60


@pytest.mark.parametrize(("rate", "source_rate"), [(8000, 8000), (8000, 44_100), (44_100, 8000), (48_000, 48_000)])
def test_sample_rate_does_not_reveal_the_class(rate, source_rate):
    for index in range(20):
        write_audio(f"noise/a/{index}.wav", make_noise(index, rate, source_rate), rate)
        write_audio(f"noise/b/{index}.wav", make_noise(100 + index, 44_100), 44_100)
    write_audio("noise/b/majority.wav", make_noise(200, 44_100), 44_100)
    store = load_store("noise", bands=64)
    spectra = [store.map_features()[store.labels == label].astype(float).mean((0, 1)) for label in (0, 1)]
    difference = np.abs(spectra[0] - spectra[1])
    assert difference[-8:].max() < 1
    assert store.frontend.max_frequency > 0.4 * min(rate, source_rate, 44_100)


def test_narrowband_outliers_neither_set_the_band_nor_reveal_their_class():
    for index in range(40):
        write_audio(f"noise/{index % 2}/{index}.wav", make_noise(index, 32_000), 32_000)
    write_audio("noise/0/outlier.wav", make_noise(50, 8000), 8000)
    write_audio("noise/unlabelled/low_rate.wav", make_noise(51, 8000), 8000)
    write_audio("noise/unlabelled/upsampled.wav", make_noise(52, 32_000, 8000), 32_000)
    run = prepare_run("noise", labels="100%")
    store = load_store("noise")
    assert (store.frontend.sample_rate, store.frontend.max_frequency) == (32_000, None)
    names = [clip.path.name for clip in run.config.dataset.clip_index.clips]
    assert set(store.folds.partitions[:, names.index("outlier.wav")]) == {Partition.TEST, Partition.WITHHELD}
    assert store.map_features()[..., -1].mean(1).min() > -10
    assert pipeline.train_run(run)["clips"]["unlabelled"] == 2


def test_explicit_sample_rate_keeps_the_whole_band(tones):
    assert load_store("tones", sample_rate=16_000).frontend.max_frequency is None


def test_small_class_at_a_low_rate_is_not_an_outlier():
    assert find_shared_minimum([44_100] * 200 + [8000] * 4, ["a"] * 200 + ["b"] * 4) == 8000
    assert find_shared_minimum([44_100] * 200 + [8000] * 4, ["a", "b"] * 102) == 44_100


def test_bandwidth_follows_a_codec_cutoff_but_not_a_tone():
    path = write_audio(
        "a.mp3", np.tile(make_noise(0, 44_100), 4), 44_100, bitrate_mode="CONSTANT", compression_level=0.9
    )
    assert 8000 < decode_clip(Clip(path, None), measure_bandwidth=True).bandwidth < 17_000
    sine = np.sin(2 * np.pi * 5000 * np.arange(44_100) / 44_100).astype(np.float32)
    assert estimate_bandwidth(sine[:, None], 44_100) == 0.45 * 44_100


def test_inspect_lists_rates_by_class_and_damaged_files(tones):
    write_audio("tones/low/wide.wav", make_tone(300, 0, rate=16_000), 16_000)
    Path("tones/high/0.wav").write_bytes(Path("tones/high/0.wav").read_bytes()[:2044])
    Path("tones/unlabelled").mkdir()
    Path("tones/unlabelled/empty.wav").touch()
    text = " ".join(run_semibreve("inspect", "tones").stdout.split())
    assert "low 8,000 Hz (10 clips), 16,000 Hz (1 clip)" in text
    assert "high/0.wav: the file is truncated" in text
    assert "empty.wav: skipped: cannot be decoded" in text


def test_one_long_label_does_not_disable_windows(model_path):
    samples = np.concatenate([make_tone(pitch, 0) for pitch in PITCHES.values()])
    assert api.load(model_path).predict(samples, 8000)["label"].tolist() == list(PITCHES)
    assert find_typical_duration([1] * 7 + [60]) == 1


def test_merge_and_label_formats_imply_windows(model_path):
    path = write_audio("short.wav", np.r_[make_tone(PITCHES["low"], 0), make_tone(PITCHES["high"], 0, seconds=0.12)])
    model = api.load(model_path)
    assert len(model.predict(path)) == len(model.predict(path, merge=True, per="file")) == 1
    assert model.predict(path, merge=True)["label"].tolist() == ["low", "high"]
    assert len(run_semibreve("predict", model_path, path, "--format=audacity", "--channel=1").stdout.splitlines()) == 2
