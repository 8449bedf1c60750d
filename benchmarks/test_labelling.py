"""Labelling: the speed and memory of `predict`, and whether `suggest` outperforms random sampling."""

import os
import shutil
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy import stats

import semibreve
from benchmarks.test_commands import PRINT_PEAK_RSS, benchmark_command
from helpers import PITCHES, make_tone, write_audio, write_manifest
from semibreve import pipeline
from semibreve.core.formatting import format_count
from semibreve.data.splits.split import Split
from semibreve.features.store import PRESENT, FeatureStore
from semibreve.inference.sampling import select_likely_events, select_uncertain_windows
from semibreve.planning.resolution import plan_run

SAMPLE_RATE = 44_100


def make_predict_command(*arguments):
    """Return a command that runs `semibreve predict`, then prints its peak RSS."""
    code = f"import sys; sys.argv[1:] = {['predict', *arguments]!r}; from semibreve.cli.main import main; main()"
    return sys.executable, "-c", code + PRINT_PEAK_RSS


@pytest.fixture
def model_path():
    for label, pitch in PITCHES.items():
        for clip_index in range(3):
            write_audio(f"tones/{label}/{clip_index}.wav", make_tone(pitch, clip_index, 5, SAMPLE_RATE), SAMPLE_RATE)
    return semibreve.train("tones", "supervised", fold="none", steps=2)["path"]


@pytest.mark.parametrize("hours", [1, 10])
def test_long_recording(benchmark, report, model_path, hours):
    one_minute_samples = np.random.default_rng(0).integers(-9000, 9000, 60 * SAMPLE_RATE, np.int16)
    with soundfile.SoundFile("long.wav", "w", SAMPLE_RATE, 1) as file:
        for _ in range(60 * hours):
            file.write(one_minute_samples)
    os.sync()
    seconds, peak_kilobytes = benchmark_command(
        benchmark, *make_predict_command(model_path, "long.wav", "--output=labels.csv")
    )
    os.remove("long.wav")
    assert Path("labels.csv").read_text().count("\n") == 1 + 720 * hours
    report(
        f"predict, {hours} h at 44.1 kHz", 3600 * hours / seconds, "× real time", minimum=300, detail=f"{seconds:.1f} s"
    )
    report(f"predict, {hours} h at 44.1 kHz: memory", int(peak_kilobytes) / 1e6, "GB", maximum=1)


def test_many_short_files(benchmark, report, model_path):
    for index in range(2000):
        write_audio(f"clips/{index}.wav", make_tone(440, index, 5, SAMPLE_RATE), SAMPLE_RATE)
    seconds, _ = benchmark_command(benchmark, *make_predict_command(model_path, "clips", "--output=labels.csv"))
    shutil.rmtree("clips")
    report("predict, 2,000 files of 5 s", 10_000 / seconds, "× real time", detail=f"{seconds:.1f} s")


def train_detector(sample_rate, window_seconds):
    """Return the directory of a multi-label run with the default features for `window_seconds`."""
    rows = []
    for index, (label, pitch) in enumerate([*PITCHES.items()] * 2):
        path = write_audio(f"field/{index}.wav", make_tone(pitch, index, 3, sample_rate), sample_rate)
        rows += [[path, "none", "", ""], [path, label, 1, 1.5]]
    manifest = write_manifest(rows, "path,label,start,end")
    return semibreve.train(manifest, "supervised", fold="none", steps=2, clip_seconds=window_seconds)["path"]


@pytest.mark.parametrize(
    ("sample_rate", "channel_count", "window_seconds", "file_count"),
    [(16_000, 1, 1, 1), (44_100, 1, 0.5, 1), (48_000, 1, 0.5, 600), (48_000, 1, 0.5, 7200), (48_000, 2, 0.5, 600)],
)
def test_detection(benchmark, report, sample_rate, channel_count, window_seconds, file_count):
    """Ten hours, in one file or in `file_count` links to one."""
    run = train_detector(sample_rate, window_seconds)
    block = np.random.default_rng(0).integers(-9000, 9000, (5 * sample_rate, channel_count), np.int16)
    Path("audio").mkdir()
    with soundfile.SoundFile("audio/0.wav", "w", sample_rate, channel_count) as file:
        for _ in range(7200 // file_count):
            file.write(block)
    for index in range(1, file_count):
        os.link("audio/0.wav", f"audio/{index}.wav")
    os.sync()
    start_times = os.times()
    seconds, peak_kilobytes = benchmark_command(benchmark, *make_predict_command(run, "audio", "--output=calls.csv"))
    cpu_seconds = sum(os.times()[2:4]) - sum(start_times[2:4])
    shutil.rmtree("audio")
    files = format_count(file_count, "file")
    name = f"detect, 10 h in {files}, {sample_rate / 1000:g} kHz x {channel_count}, {window_seconds} s"
    report(name, 36_000 / seconds, "× real time", minimum=500, detail=f"{seconds:.1f} s, {cpu_seconds:.1f} s of CPU")
    report(f"{name}: memory", int(peak_kilobytes) / 1e6, "GB", maximum=1)


def compare_suggested_with_random(dataset, fold, seed, clip_count=20):
    """Return the test accuracies after adding `clip_count` suggested, or random, clips to two labels per class."""
    run = plan_run(dataset, "supervised", labels="2/class", fold=str(fold), seed=str(seed))
    model = semibreve.load(pipeline.prepare_and_train(run))
    split, store = Split.load(run.split_path), FeatureStore.load(run.config.features_directory)
    # A corpus has one window for each clip.
    suggested_indices, _ = select_uncertain_windows(model.stored, store, split.unlabelled, clip_count)
    accuracies = []
    for added_indices in (
        suggested_indices,
        np.random.default_rng(seed).choice(split.unlabelled, clip_count, replace=False),
    ):
        shutil.rmtree(run.directory)
        labelled, unlabelled = np.union1d(split.labelled, added_indices), np.setdiff1d(split.unlabelled, added_indices)
        replace(split, labelled=labelled, unlabelled=unlabelled).save(run.split_path)
        accuracies.append(100 * pipeline.train_run(run)["metrics"]["accuracy"])
    return accuracies


@pytest.mark.parametrize(("dataset", "fold_count"), [("esc10", 5), ("fsdd", 6)])
def test_suggestions_against_random_clips(benchmark, report, dataset, fold_count):
    if not os.environ.get("SEMIBREVE_DATA"):
        pytest.skip("SEMIBREVE_DATA names no directory of real audio")
    fold_seed_pairs = [(seed % fold_count + 1, seed) for seed in range(fold_count)]
    suggested_accuracies, random_accuracies = zip(
        *benchmark.pedantic(lambda: [compare_suggested_with_random(dataset, *pair) for pair in fold_seed_pairs]),
        strict=True,
    )
    low, high = stats.ttest_rel(suggested_accuracies, random_accuracies).confidence_interval()
    means = statistics.fmean(suggested_accuracies), statistics.fmean(random_accuracies)
    detail = (
        f"{means[0]:.1f} against {means[1]:.1f}%, 95% interval {low:+.1f} to {high:+.1f}, {len(fold_seed_pairs)} seeds"
    )
    report(f"suggest on {dataset}", means[0] - means[1], "points", detail=detail)


def count_suggested_events(fold, count=20):
    """Return the fractions of `count` suggested windows, and of all windows, that hold an event in a sparse pool.

    The pool is the test fold of the soundscapes: its recordings without events, and as many again with events.
    """
    run = plan_run("soundscapes", "supervised", labels="20%", fold=str(fold), settings={"steps": 1000})
    model = semibreve.load(pipeline.prepare_and_train(run, requires_model=True))
    test_clips, store = Split.load(run.split_path).test, FeatureStore.load(run.config.features_directory)
    is_empty = (store.targets.clip_targets[test_clips] != PRESENT).all(1)
    candidates, _ = store.get_windows(np.r_[test_clips[is_empty], test_clips[~is_empty][: is_empty.sum()]])
    candidates.sort()
    has_event = (store.targets.window_targets == PRESENT).any(1)
    suggested, _ = select_likely_events(model.stored, store, candidates, count)
    return has_event[suggested].mean(), has_event[candidates].mean()


def test_suggested_events_against_random_windows(benchmark, report):
    if not os.environ.get("SEMIBREVE_DATA"):
        pytest.skip("SEMIBREVE_DATA names no directory of real audio")
    suggested, random = 100 * np.mean(benchmark.pedantic(lambda: list(map(count_suggested_events, (1, 2, 3)))), 0)
    report("suggest on soundscapes", suggested, "% with an event", detail=f"against {random:.1f}% at random, 3 folds")
