"""Compressed, truncated and misdeclared audio files: every available sample is read, at the correct time."""

from pathlib import Path

import av
import numpy as np
import pytest
import soundfile

from helpers import make_tone, prepare_run, write_audio
from semibreve import Clip, SemibreveError, pipeline
from semibreve.data import ffmpeg_reader
from semibreve.data.audio import decode_clip, open_clip
from semibreve.features.store import FeatureStore

RATE = 16_000


def make_sweep(seconds, rate=RATE):
    time = np.arange(round(seconds * rate)) / rate
    return (0.3 * np.sin(2 * np.pi * (200 + 1000 * time / seconds) * time)).astype(np.float32)


def read_samples(path, start=0.0, end=None):
    blocks = []
    audio_info = decode_clip(Clip(Path(path), None, start=start, end=end), None, blocks.append)
    return np.concatenate(blocks), audio_info.note


def encode_with_ffmpeg(path, codec, samples, rate=RATE, **options):
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = rate
        frame.pts = 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return Path(path)


def write_headerless_mp3(path, samples):
    data = write_audio(path, samples, RATE, format="MP3", bitrate_mode="VARIABLE", compression_level=0.3).read_bytes()
    Path(path).write_bytes(data[data.index(data[:2], data.index(b"Xing")) :])
    return Path(path)


def set_wav_data_size(path, size):
    with path.open("r+b") as file:
        file.seek(4)
        file.write((size + 36).to_bytes(4, "little"))
        file.seek(40)
        file.write(size.to_bytes(4, "little"))


@pytest.mark.parametrize("name", ["a.mp3", "misnamed.wav"])
def test_variable_rate_mp3_without_length_header_is_read_to_its_end(name):
    noise = np.random.default_rng(0).normal(0, 0.2, RATE)
    samples, note = read_samples(write_headerless_mp3(name, np.r_[noise, make_sweep(9)]))
    assert len(samples) / RATE == pytest.approx(10.07, abs=0.07)
    assert not note


def test_intact_mp3_has_the_samples_that_libsndfile_gives():
    path = write_audio("a.mp3", make_sweep(3), RATE)
    samples, note = read_samples(path)
    np.testing.assert_allclose(samples, soundfile.read(path)[0], atol=1e-5)
    assert not note


@pytest.mark.parametrize("suffix", ["mp3", "ogg"])
def test_concatenated_files_are_read_to_the_end(suffix):
    file_contents = [write_audio(f"{index}.{suffix}", make_sweep(3), RATE).read_bytes() for index in range(2)]
    Path(f"joined.{suffix}").write_bytes(b"".join(file_contents))
    samples, note = read_samples(f"joined.{suffix}")
    assert len(samples) / RATE == pytest.approx(6, abs=0.3)
    assert not note


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.m4a", "aac"), ("a.aac", "aac"), ("lossless.m4a", "alac"), ("a.mp3", "mp3"), ("a.mka", "flac")],
)
def test_segment_equals_the_same_range_of_the_whole_file(name, codec):
    path = encode_with_ffmpeg(name, codec, make_sweep(12))
    all_samples, note = read_samples(path)
    assert len(all_samples) / RATE == pytest.approx(12, abs=0.15)
    assert not note
    for start in (0.5, 4.25, 11):
        segment, _ = read_samples(path, start, start + 1)
        np.testing.assert_allclose(segment, all_samples[int(start * RATE) :][:RATE], atol=2e-3)


def test_mp3_segment_cost_does_not_depend_on_its_position(monkeypatch):
    path = write_headerless_mp3("a.mp3", make_sweep(60))
    all_samples, _ = read_samples(path)
    demux_packets = ffmpeg_reader._demux_packets
    packet_sizes = []

    def record_packets(container):
        for packet in demux_packets(container):
            packet_sizes.append(packet.size)
            yield packet

    monkeypatch.setattr(ffmpeg_reader, "_demux_packets", record_packets)
    segment, _ = read_samples(path, 58, 59)
    np.testing.assert_allclose(segment, all_samples[58 * RATE : 59 * RATE], atol=1e-5)
    assert 0 < sum(packet_sizes) < 0.1 * path.stat().st_size


@pytest.mark.parametrize("suffix", ["wav", "aiff", "w64", "rf64", "au", "flac", "ogg", "mp3", "m4a"])
def test_truncated_file_is_read_with_a_note(suffix):
    signal = make_sweep(12) + np.random.default_rng(0).normal(0, 0.05, 12 * RATE).astype(np.float32)
    name = f"a.{suffix}"
    path = (
        encode_with_ffmpeg(name, "aac", signal, movflags="faststart")
        if suffix == "m4a"
        else write_audio(name, signal, RATE)
    )
    all_samples, note = read_samples(path)
    assert not note
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2 + 7])
    samples, note = read_samples(path)
    assert "truncated" in note
    assert 4 < len(samples) / RATE < 6.5
    np.testing.assert_allclose(samples[: 4 * RATE], all_samples[: 4 * RATE], atol=1e-5)
    with pytest.raises(SemibreveError, match=r"past the recording's end, at [456]\.\d\d s \(the file is truncated"):
        read_samples(path, 8, 9)


def test_truncated_mp3_without_length_header_has_a_note():
    path = write_headerless_mp3("a.mp3", np.random.default_rng(0).normal(0, 0.1, 4 * RATE))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert "truncated" in read_samples(path)[1]


@pytest.mark.parametrize("declared_size", [0, 4096])
@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24"])
def test_wav_with_outdated_header_is_read_completely(declared_size, subtype):
    path = write_audio("a.wav", np.stack([make_sweep(4)] * 2, 1), RATE, subtype=subtype)
    expected, _ = read_samples(path)
    set_wav_data_size(path, declared_size)
    samples, note = read_samples(path)
    np.testing.assert_array_equal(samples, expected)
    np.testing.assert_array_equal(read_samples(path, 2.5, 3)[0], expected[int(2.5 * RATE) : 3 * RATE])
    assert "wrong length" in note


@pytest.mark.parametrize("trailer", [b"TAG" + b"x" * 125, b"guan\x04\0\0\0abcd", bytes(5000)])
def test_wav_trailer_is_not_read_as_audio(trailer):
    path = write_audio("a.wav", make_sweep(1), RATE)
    path.write_bytes(path.read_bytes() + trailer)
    samples, note = read_samples(path)
    assert (len(samples), note) == (RATE, "")


@pytest.mark.parametrize("is_saturated", [False, True])
def test_wav_above_4_gib_is_read_to_its_end(is_saturated):
    seconds = 160_000
    data_size = 2 * RATE * seconds
    path = write_audio("sparse.wav", make_sweep(1), RATE)
    expected, _ = read_samples(path)
    last_second = path.read_bytes()[44:]
    set_wav_data_size(path, 2**32 - 37 if is_saturated else data_size % 2**32)
    with path.open("r+b") as file:
        file.seek(44 + data_size - len(last_second))
        file.write(last_second)
    with open_clip(Clip(path, None)) as (_, frame_count):
        assert frame_count == seconds * RATE
    np.testing.assert_array_equal(read_samples(path, seconds - 1, seconds)[0], expected)


def test_adpcm_wav_with_outdated_header_is_read_completely():
    path = write_audio("a.wav", make_sweep(4), RATE, subtype="IMA_ADPCM")
    data = bytearray(path.read_bytes())
    size_offset = data.index(b"data") + 4
    data[4:8] = (size_offset + 1020).to_bytes(4, "little")
    data[size_offset : size_offset + 4] = (1024).to_bytes(4, "little")
    path.write_bytes(data)
    assert len(read_samples(path)[0]) / RATE == pytest.approx(4, abs=0.1)


def test_playlist_is_not_followed():
    write_audio("a.wav", make_sweep(1), RATE)
    Path("list.m4a").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(SemibreveError, match="cannot be decoded"):
        read_samples("list.m4a")


@pytest.mark.parametrize("has_readable_clip", [False, True])
def test_unreadable_unlabelled_files_are_skipped_with_a_note(tones, has_readable_clip):
    write_audio("tones/unlabelled/nan.wav", np.r_[np.zeros(1 << 20), np.nan], subtype="FLOAT")
    Path("tones/unlabelled/empty.wav").touch()
    if has_readable_clip:
        write_audio("tones/unlabelled/intact.wav", make_tone(500, 0))
    run = prepare_run(method="fixmatch", labels="100%", unlabelled_ratio="none")
    record = pipeline.train_run(run)
    assert record["clips"]["unlabelled"] == has_readable_clip
    assert "Unlabelled clips skipped as unreadable: 2." in record["notes"]
    features = FeatureStore.load(run.config.features_directory).map_features()
    assert len(features) == 30 + has_readable_clip
    assert (features.max((1, 2)) == 0).all()
    assert (features.min((1, 2)) < -10).all()
