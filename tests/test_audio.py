"""Audio formats, class directories, folds and features."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import torchaudio
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    load_store,
    make_tone,
    make_tone_rows,
    open_dataset,
    prepare_run,
    run_semibreve,
    write_audio,
    write_manifest,
)
from semibreve import Clip, SemibreveError, pipeline
from semibreve.data.audio import decode_clip
from semibreve.data.clip_index import ClipIndex
from semibreve.data.splits.folds import Partition, SharedAudio, assign_partitions, get_fold_numbers
from semibreve.features.config import Frontend
from semibreve.features.log_mel import LogMel

FORMATS = [
    *(
        ("wav", "WAV", subtype, 22_050)
        for subtype in ["PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE", "IMA_ADPCM", "MS_ADPCM"]
    ),
    *[("wav", "WAVEX", "PCM_24", 96_000), ("flac", "FLAC", "PCM_16", 11_025), ("ogg", "OGG", "VORBIS", 44_100)],
    *[("opus", "OGG", "OPUS", 48_000), ("mp3", "MP3", "MPEG_LAYER_III", 32_000)],
]


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize(("suffix", "container", "subtype", "rate"), FORMATS)
def test_every_format_gives_the_same_tone(suffix, container, subtype, rate, channels):
    samples = np.tile(0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate), (channels, 1)).T
    blocks = []
    decode_clip(
        Clip(write_audio(f"a.{suffix}", samples, rate, format=container, subtype=subtype), None), 8000, blocks.append
    )
    mono = np.concatenate(blocks)
    assert len(mono) == pytest.approx(8000, rel=0.1)
    assert np.abs(np.fft.rfft(mono, 8000)).argmax() == 440
    assert mono[1000:7000].std() == pytest.approx(0.5 / 2**0.5, rel=0.05)


@pytest.mark.parametrize("pooling", [1, 4])
def test_log_mel_matches_torchaudio(pooling):
    samples = torch.from_numpy(np.stack([make_tone(500, 0, 1, 16_000), np.zeros(16_000)])).float()
    power = torchaudio.transforms.MelSpectrogram(16_000, 2048, hop_length=512, n_mels=64)(samples)
    expected = torchaudio.transforms.AmplitudeToDB()(torch.nn.functional.avg_pool1d(power, pooling)).mT
    actual = LogMel(Frontend(16_000, 16_000, 64, 2048, 512, pooling, -100))(samples)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.01)


def test_short_silent_and_long_files_are_all_included(tones):
    write_audio("tones/low/click.wav", [0.5])
    write_audio("tones/low/silence.wav", np.zeros(2000))
    write_audio("tones/Unlabelled/night/long.flac", np.tile(make_tone(500, 0, 6, 16_000), (3, 100)).T, 16_000)
    Path("tones/low/notes.txt").write_text("wind")
    Path("tones/low/._0.wav").write_text("a Mac's metadata")
    store = load_store("tones")
    assert (store.frontend.sample_rate, store.frontend.samples, store.classes) == (
        8000,
        2000,
        ["high", "low", "middle"],
    )
    assert sorted(np.diff(store.offsets)) == [1] * 32 + [2400]
    assert np.isfinite(store.map_features()).all()
    assert pipeline.train_run(prepare_run(method="fixmatch"))["status"] in {"finished", "collapsed"}


def test_a_segment_has_the_features_of_the_same_audio_in_a_file(tones):
    file_store = load_store(write_manifest(make_tone_rows()))
    write_audio("all.wav", np.concatenate([soundfile.read(path, dtype="int16")[0] for path, *_ in make_tone_rows()]))
    rows = [
        ["all.wav", label, fold, index / 4, (index + 1) / 4] for index, (_, label, fold) in enumerate(make_tone_rows())
    ]
    segment_store = load_store(write_manifest(rows, "path,label,fold,start,end", "segments.csv"))
    assert sorted(window.tobytes() for window in segment_store.map_features()) == sorted(
        window.tobytes() for window in file_store.map_features()
    )
    assert segment_store.folds.notes == ["Recordings with segments in more than one fold or split: 1."]


def test_a_labelled_file_that_cannot_be_read_is_never_skipped(tones):
    Path("tones/low/phone.m4a").write_bytes(b"\0\0\0\x20ftypM4A ")
    with pytest.raises(SemibreveError, match=r"phone.m4a: cannot be decoded"):
        prepare_run()
    assert not Path("runs").exists()


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 11)), min_size=8, max_size=80), st.booleans())
def test_generated_folds_test_each_clip_once_and_never_split_a_group(rows, is_grouped):
    rows = [("a", 20), ("a", 21), ("b", 20), ("b", 21), *rows]
    clips = [Clip(Path(), label, group=str(group) if is_grouped else None) for label, group in rows]
    digests = [str(index) for index in range(len(clips))]
    clip_index = ClipIndex(clips, digests, [], "", [])
    is_test = (
        assign_partitions(
            clip_index, get_fold_numbers(clip_index), SharedAudio(digests, digests), is_official=False
        ).partitions
        == Partition.TEST
    )
    assert (is_test.sum(0) == 1).all()
    if is_grouped:
        assert len(set(zip([clip.group for clip in clips], is_test.argmax(0), strict=True))) == len(
            {group for _, group in rows}
        )
    else:
        for label in "abc":
            assert np.ptp(is_test[:, [clip.label == label for clip in clips]].sum(1)) <= 1


def copy_as_flac(path, name):
    return write_audio(name, soundfile.read(path, dtype="int16")[0])


def test_duplicates_in_two_predefined_folds_are_rejected_in_any_format(tones):
    rows = [*make_tone_rows(), [copy_as_flac("tones/high/0.wav", "copy.flac"), "high", "2"]]
    with pytest.raises(
        SemibreveError, match=r"Data leakage: .* 1 set of duplicate clips.*\n.*clips.csv:2: .* = clips.csv:32: "
    ):
        prepare_run(write_manifest(rows))


def test_generated_folds_keep_duplicates_together_and_withhold_unlabelled_ones(tones):
    copy_as_flac("tones/high/0.wav", "tones/high/copy.flac")
    Path("tones/unlabelled").mkdir()
    shutil.copy("tones/high/0.wav", "tones/unlabelled")
    clips = open_dataset("tones").clip_index.clips
    indices = [
        [str(clip.path) for clip in clips].index(f"tones/{name}")
        for name in ("high/0.wav", "high/copy.flac", "unlabelled/0.wav")
    ]
    partitions = sorted(map(tuple, load_store("tones").folds.partitions[:, indices].tolist()))
    assert partitions == [(Partition.TRAIN,) * 3] * 4 + [(Partition.TEST, Partition.TEST, Partition.WITHHELD)]


def test_an_unlabelled_clip_of_a_test_speaker_is_withheld(tones):
    rows = [[path, label, f"speaker {fold}"] for path, label, fold in make_tone_rows()]
    rows.append([write_audio("extra.wav", make_tone(500, 0)), "", "Speaker 1"])
    store = load_store(write_manifest(rows, "path,label,speaker"))
    assert sorted(store.folds.partitions[:, store.labels == -1].ravel()) == [Partition.TRAIN, Partition.WITHHELD]


def test_inspect_describes_without_training(tones):
    write_audio("tones/low/silence.wav", np.zeros(2000))
    lines = [line.split() for line in run_semibreve("inspect", "tones").stdout.splitlines()]
    assert ["low", "11", "0.25", "0.25", "0.25", "2.75"] in lines
    assert ["2", "25", "0", "6", "0"] in lines
    assert ["Silent", "clips:", "1,", "such", "as", "tones/low/silence.wav"] in lines
    assert not Path("runs").exists()
