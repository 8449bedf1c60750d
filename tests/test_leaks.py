"""Data leakage: no audio, recording or group is shared between the training set and a held-out set."""

import math
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st
from speech_helpers import RATE, make_speech_rows, prepare_speech_run, write_pairs

from helpers import make_tone, make_tone_rows, prepare_run, write_audio, write_manifest
from semibreve import SemibreveError, pipeline
from semibreve.data.fingerprint import Fingerprinter
from semibreve.data.matching import find_matches
from semibreve.data.splits.folds import Partition
from semibreve.data.splits.relations import Relations, encode_spans
from semibreve.data.splits.split import Split
from semibreve.features.store import FeatureStore


def compute_fingerprint(samples, sample_rate, block_length=1 << 20):
    fingerprinter = Fingerprinter(sample_rate)
    for start in range(0, len(samples), block_length):
        fingerprinter.update(np.ascontiguousarray(samples[start : start + block_length], np.float32))
    return fingerprinter.compute()


def get_partitions_by_path(dataset):
    run = prepare_run(dataset)
    partitions = FeatureStore.load(run.config.features_directory).folds.partitions
    return {
        str(clip.path): partitions[:, index].tolist() for index, clip in enumerate(run.config.dataset.clip_index.clips)
    }


def make_recording(seed, sample_rate=8000):
    """Four seconds, with a low call from 0.5 to 1.5 s and a high one from 2 to 3 s."""
    samples = 0.02 * np.random.default_rng(seed).normal(size=4 * sample_rate)
    for start, pitch in [(sample_rate // 2, 400), (2 * sample_rate, 1700)]:
        samples[start : start + sample_rate] += make_tone(pitch, [pitch, seed], 1, sample_rate)
    return samples


@given(st.integers(0, 99), st.integers(1, 20_000), st.floats(0.05, 2), st.sampled_from([8000, 16_000, 44_100]))
def test_an_excerpt_is_located_at_any_offset_gain_and_rate(seed, start, gain, sample_rate):
    recording = make_recording(seed)
    excerpt = soxr.resample(gain * recording[start : start + 6000], 8000, sample_rate)
    signals = [(excerpt, sample_rate), (make_recording(seed + 1), 8000), (recording, 8000, 3001)]
    (match,) = find_matches([compute_fingerprint(*signal) for signal in signals], [0])
    assert (match.query, match.offset) == (2, pytest.approx(start / 8000, abs=0.003))


def test_different_calls_over_one_background_do_not_match():
    background = 0.01 * np.random.default_rng(0).normal(size=16_000)
    clips = [background + np.pad(make_tone(pitch, pitch, 0.5), 6000) for pitch in (700, 1100, 1500)]
    assert find_matches([compute_fingerprint(clip, 8000) for clip in clips], [0, 1, 2]) == []


def test_real_utterances_of_one_word_do_not_match(real_data):
    paths = sorted((real_data / "free-spoken-digit-dataset").glob("recordings/*.wav"))
    assert find_matches([compute_fingerprint(*soundfile.read(path)) for path in paths], range(len(paths))) == []


def test_real_clips_match_their_lossy_copies(real_data):
    signals = [soundfile.read(path) for path in sorted((real_data / "ESC-10").glob("*/1-*-A.ogg"))[::8]]
    signals += [soundfile.read(write_audio("copy.mp3", samples / 2, rate)) for samples, rate in signals]
    count = len(signals) // 2
    matches = find_matches([compute_fingerprint(*signal) for signal in signals], range(count))
    assert sorted((match.reference, match.query) for match in matches) == [
        (index, count + index) for index in range(count)
    ]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(1, 4), st.integers(0, 2)), min_size=1))
def test_find_leaks_equals_the_pairwise_definition(rows):
    """A row is a recording, a start, a length, and a kind: 0 for unlabelled, 1 for training or 2 for test."""
    rows = [(recording, start, start + length, kind) for recording, start, length, kind in rows]
    kinds = np.array([kind for *_, kind in rows])
    unrelated = np.zeros(len(rows), int)
    spans = encode_spans([(index, recording, start, end) for index, (recording, start, end, _) in enumerate(rows)])
    training_recordings = {recording for recording, *_, kind in rows if kind == 1}
    test_spans = [
        (recording, start, end) if recording in training_recordings else (recording, 0, math.inf)
        for recording, start, end, kind in rows
        if kind == 2
    ]
    expected = [
        kind == 0
        and any(
            recording == test_recording and test_start < end and start < test_end
            for test_recording, test_start, test_end in test_spans
        )
        for recording, start, end, kind in rows
    ]
    assert Relations(kinds > 0, unrelated, unrelated, unrelated, spans).find_leaks(kinds == 2).tolist() == expected


def test_generated_folds_keep_near_duplicates_together(tones):
    for path in sorted(tones.glob("*/*.wav")):
        samples, _ = soundfile.read(path)
        write_audio(path.with_name(f"{path.stem}_quiet.wav"), samples / 2)
        write_audio(path.with_name(f"{path.stem}_trimmed.wav"), samples[1:])
    partitions = get_partitions_by_path("tones")
    for path, clip_partitions in partitions.items():
        assert clip_partitions == partitions[path.replace("_quiet", "").replace("_trimmed", "")]
        assert sorted(clip_partitions) == [Partition.TRAIN] * 4 + [Partition.TEST]


def test_a_near_duplicate_in_another_predefined_fold_is_withheld(tones):
    copy = write_audio("copy.wav", soundfile.read("tones/high/0.wav")[0][3:] / 2)
    partitions = get_partitions_by_path(write_manifest([*make_tone_rows(), [copy, "high", 2]]))
    assert partitions["tones/high/0.wav"] == partitions["copy.wav"][::-1] == [Partition.TEST, Partition.WITHHELD]


def test_clips_cut_from_an_unlabelled_recording_are_held_out_with_it():
    for seed in range(5):
        recording = make_recording(seed)
        write_audio(f"cut/unlabelled/{seed}.wav", recording)
        write_audio(f"cut/low/{seed}.wav", recording[4003:12_003])
        write_audio(f"cut/high/{seed}.wav", recording[16_001:24_001] / 2)
    partitions = get_partitions_by_path("cut")
    for seed in range(5):
        assert partitions[f"cut/low/{seed}.wav"] == partitions[f"cut/high/{seed}.wav"]
        expected = [
            Partition.WITHHELD if partition == Partition.TEST else Partition.TRAIN
            for partition in partitions[f"cut/low/{seed}.wav"]
        ]
        assert partitions[f"cut/unlabelled/{seed}.wav"] == expected


@pytest.mark.parametrize("suffix", ["flac", "mp3"])
def test_segments_of_a_recording_and_of_its_copy_are_held_out_together(suffix):
    rows = []
    for seed in range(5):
        recording = make_recording(seed, 44_100)
        rows.append([write_audio(f"{seed}.wav", recording, 44_100), "low", 0.1, 0.9])
        rows.append([write_audio(f"{seed}.{suffix}", recording, 44_100), "high", 2.5, 3.3])
    partitions = get_partitions_by_path(write_manifest(rows, "path,label,start,end"))
    assert [partitions[f"{seed}.wav"] for seed in range(5)] == [partitions[f"{seed}.{suffix}"] for seed in range(5)]


def test_overlapping_segments_of_two_copies_in_different_splits_are_rejected():
    rows = []
    for seed, label in enumerate("ab"):
        rows.append([write_audio(f"{seed}.wav", make_recording(seed)), label, "train", 0.5, 1.5])
        rows.append([write_audio(f"{seed}.flac", make_recording(seed)), label, "test", 0.51, 1.51])
    with pytest.raises(SemibreveError, match=r"Data leakage: .* duplicate clips"):
        prepare_run(write_manifest(rows, "path,label,split,start,end"))


@pytest.mark.parametrize(("fraction", "outside_classes"), [(0.01, 0), (0.25, 0), (0.5, 0), (0.25, 0.3)])
def test_validation_holds_out_whole_groups_with_their_unlabelled_clips(tones, fraction, outside_classes):
    rows = [[path, label, f"s{int(Path(path).stem) // 2}"] for path, label, _ in make_tone_rows()]
    rows += [[write_audio(f"extra{index}.wav", make_tone(500, index)), "", f"s{index}"] for index in range(5)]
    run = prepare_run(write_manifest(rows, "path,label,speaker"), validation=fraction, outside_classes=outside_classes)
    split = Split.load(run.split_path)
    groups = np.array([clip.group for clip in run.config.dataset.clip_index.clips])
    group_sets = [
        set(groups[indices]) for indices in (split.validation, split.test, np.union1d(split.labelled, split.unlabelled))
    ]
    assert len(group_sets[0]) == math.ceil(4 * fraction)
    assert sorted(group for group_set in group_sets for group in group_set) == [f"s{index}" for index in range(5)]


def test_validation_is_rejected_with_one_training_group(tones):
    with pytest.raises(SemibreveError, match=r"validation=0\.2 cannot be held out"):
        prepare_run(write_manifest(make_tone_rows(), "path,label,speaker"), validation=0.2)


def test_a_trimmed_copy_of_test_speech_in_training_is_rejected():
    rows = make_speech_rows()
    noisy, clean = (
        write_audio(f"copy_{index}.wav", soundfile.read(rows[7][index])[0][5:] / 2, RATE) for index in (0, 1)
    )
    with pytest.raises(SemibreveError, match=r"(?s)Data leakage: these duplicate utterances.*copy_0\.wav"):
        prepare_speech_run("ctc", dataset=write_pairs([*rows, [noisy, clean, rows[7][2], "s0", "train"]]))


@pytest.mark.parametrize("name", ["features.f16", "index.npz", "checksums.json", "split"])
@pytest.mark.parametrize("is_zeroed", [False, True])
def test_a_damaged_cache_file_is_logged_and_rebuilt(tones, caplog, name, is_zeroed):
    run = prepare_run()
    path = run.split_path if name == "split" else run.config.features_directory / name
    original = path.read_bytes()
    middle = len(original) // 2
    path.write_bytes(original[:middle] + (bytes(100) + original[middle + 100 :] if is_zeroed else b""))
    pipeline.prepare_features(run.config)
    pipeline.prepare_splits([run])
    assert path.read_bytes() == original
    assert [record.args for record in caplog.records if record.levelname == "WARNING"] == [(path,)]
