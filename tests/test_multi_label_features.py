"""Windows, targets and segment context, from annotation files and manifests to a feature store."""

import argparse
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import load_store, open_dataset, write_audio, write_manifest
from semibreve import Clip, Event, SemibreveError
from semibreve.cli import collect, inspect
from semibreve.data.audio import scan_audio
from semibreve.data.segments import widen_segments
from semibreve.data.splits.duplicates import make_folds
from semibreve.data.splits.folds import Partition
from semibreve.features.config import Frontend
from semibreve.features.store import ABSENT, PRESENT, UNKNOWN
from semibreve.features.targets import make_targets
from semibreve.features.window_length import find_sound_duration
from semibreve.features.windowing import Windower, make_extractor

RATE = 4000
PITCHES = {"owl": 300, "wren": 1500}
FRONTEND = Frontend(RATE, RATE, 16, 128, 64, 1, -80, window_hop=RATE // 2)
HEADER = "path,label,start,end"


def write_recording(path, calls, seconds=8):
    samples = np.random.default_rng(list(path.encode())).normal(0, 0.02, round(seconds * RATE))
    for start, end, name in calls:
        indices = np.arange(round(start * RATE), round(end * RATE))
        samples[indices] += 0.2 * np.sin(2 * np.pi * PITCHES[name] * indices / RATE)
    return write_audio(path, samples, RATE, subtype="FLOAT")


def collect_recordings(calls_by_name):
    for name, calls in calls_by_name.items():
        write_recording(f"field/{name}.wav", calls)
        rows = [["Selection", "Begin Time (s)", "End Time (s)", "Species"], *([1, *call] for call in calls)]
        Path(f"field/{name}.Table.1.selections.txt").write_text(
            "".join("\t".join(map(str, row)) + "\n" for row in rows)
        )
    parser = argparse.ArgumentParser()
    collect.add_arguments(parser)
    collect.main(parser.parse_args(["field", "-o", "clips.csv"]))
    return "clips.csv"


def run_inspect(dataset, capsys):
    inspect.main(argparse.Namespace(dataset=dataset, speech=False))
    return " ".join(capsys.readouterr().out.split())


def find_tones(store, name):
    """Return whether each window has frames that are loud in the band of the class's pitch."""
    band_index = store.frontend.count_bands_below(PITCHES[name])
    features = store.map_features().astype(np.float32)
    levels = features[..., band_index - 1 : band_index + 1].max(2) - np.median(features, axis=2)
    return (levels > 15).sum(1) > 5


@pytest.mark.parametrize(("seconds", "expected_count"), [(0.3, 1), (1.001, 1), (1.2, 2), (40.3, 80)])
def test_overlapping_windows_equal_slices_of_the_recording(seconds, expected_count):
    samples = np.random.default_rng(0).normal(0, 0.1, round(seconds * RATE)).astype(np.float32)
    extractor = make_extractor(FRONTEND)
    batches = []
    windower = Windower(extractor, batches.append, averages_power=True)
    for _ in range(2):
        windower.add_clip(Clip(write_audio("a.wav", samples, RATE, subtype="FLOAT"), None), crop=False)
    windower.flush()
    padded = torch.from_numpy(np.pad(samples, (0, RATE), "reflect" if seconds > 1 else "constant"))
    expected = extractor(padded.unfold(0, RATE, RATE // 2)[:expected_count]).half()
    assert windower.window_counts == [expected_count] * 2
    assert torch.equal(torch.cat(batches), expected.repeat(2, 1, 1))


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 99), st.integers(1, 30)), max_size=6))
def test_window_targets_follow_the_overlap_with_each_event(spans):
    spans = [(name, start, min(start + length, 100)) for name, start, length in spans]
    events = tuple(Event(name, 5 + start / 10, 5 + end / 10) for name, start, end in spans)
    clips = [Clip(Path("a.wav"), None, start=5, end=15, events=events), Clip(Path("b.wav"), None)]
    targets = make_targets(clips, "ab", [10, 1], [19, 1], FRONTEND)
    expected = np.full((20, 2), ABSENT)
    expected[19] = UNKNOWN
    for name, start, end in spans:
        overlaps = [len(set(range(start, end)) & set(range(5 * index, 5 * index + 10))) for index in range(19)]
        assert 2 * max(overlaps) >= min(end - start, 10)
        for index, overlap in enumerate(overlaps):
            if overlap and expected[index, "ab".index(name)] != PRESENT:
                expected[index, "ab".index(name)] = PRESENT if 2 * overlap >= min(end - start, 10) else UNKNOWN
    assert targets.window_targets.tolist() == expected.tolist()
    assert targets.clip_targets.tolist() == [[int(name in clips[0].labels) for name in "ab"], [UNKNOWN] * 2]


def test_a_partly_annotated_segment_has_the_classes_of_the_segments_that_overlap_it():
    clips = [
        Clip(Path("a.wav"), None, start=0, end=3, labels=("a",)),
        Clip(Path("a.wav"), None, start=2, end=3, labels=("b",)),
    ]
    targets = make_targets(clips, "ab", [3, 1], [5, 1], FRONTEND)
    assert targets.window_targets.T.tolist() == [[1] * 6, [0, 0, 0, 1, 1, 1]]
    assert not targets.has_events.any()


def test_one_species_has_unmarked_audio_and_an_empty_table_as_negatives(capsys):
    calls = [(1.0, 2.0, "owl"), (5.0, 6.0, "owl")]
    manifest = collect_recordings({"a": calls, "b": calls, "c": calls, "empty": []})
    store = load_store(manifest, labels="100%")
    assert open_dataset(manifest).capabilities == ("classes", "multi_label", "events")
    assert (store.classes, store.frontend.seconds, store.frontend.window_hop_seconds) == (["owl"], 1, 0.5)
    assert store.frontend.frames <= 64
    assert store.targets.window_targets[:, 0].tolist() == find_tones(store, "owl").tolist()
    assert store.targets.window_targets.sum() == 18
    for partitions in store.folds.partitions:
        assert store.targets.clip_targets[partitions == Partition.TEST].any()
    report = run_inspect(manifest, capsys)
    assert "Fully annotated: 4 clips, 32 s. The 81% outside" in report
    assert "owl 6 1.00 1.00 1.00 6.00" in report


def test_overlapping_calls_are_targets_of_one_window_and_background_has_none():
    calls = [(1.0, 2.0, "owl"), (3.0, 4.0, "wren"), (6.0, 7.0, "owl"), (6.0, 7.0, "wren")]
    store = load_store(collect_recordings(dict.fromkeys("abc", calls)), labels="100%")
    targets = store.targets.window_targets
    assert targets.T.tolist() == [find_tones(store, name).tolist() for name in ("owl", "wren")]
    assert store.window_starts[targets.all(1)].tolist() == [5.5, 6, 6.5] * 3
    assert store.window_starts[~targets.any(1)].tolist() == [0, 2, 4, 4.5, 5, 7] * 3
    assert store.targets.events[:4].tolist() == [(0, 0, 1, 2), (0, 0, 6, 7), (0, 1, 3, 4), (0, 1, 6, 7)]


def test_several_labels_in_a_cell_are_two_classes(capsys):
    cells = ["owl", "wren", "owl,wren", "wren,owl"] * 3
    for index, cell in enumerate(cells):
        write_recording(f"audio/{index}.wav", [(0.2, 0.8, name) for name in cell.split(",")], seconds=1)
    Path("clips.tsv").write_text(
        "filename\tlabel\n" + "".join(f"{index}.wav\t{cell}\n" for index, cell in enumerate(cells))
    )
    store = load_store("clips.tsv", labels="100%")
    assert store.classes == ["owl", "wren"]
    assert store.targets.clip_targets.T.tolist() == [find_tones(store, name).tolist() for name in store.classes]
    assert "0 clips without a class, 6 with one, 6 with several" in run_inspect("clips.tsv", capsys)


def test_an_event_past_the_end_of_its_recording_is_rejected_with_its_line():
    rows = [
        [write_recording(name, []), label, *times]
        for name in ("a.wav", "b.wav")
        for label, times in [("none", ("", "")), ("owl", (1, 2))]
    ]
    with pytest.raises(SemibreveError, match=r"clips\.csv:6: .*b\.wav: 'owl' is from 7 to 9 s"):
        load_store(write_manifest([*rows, ["b.wav", "owl", 7, 9]], HEADER))


@pytest.mark.parametrize("background", ["background", "Rauschen"])
def test_short_segments_are_not_padded_and_background_does_not_set_the_window(background):
    calls = [(0.05, 0.75, "owl"), (7.2, 7.9, "wren")]
    rows = []
    for name in ("a.wav", "b.wav", "c.wav"):
        write_recording(name, calls)
        rows += [[name, label, start, end] for start, end, label in [*calls, (2, 6, background)]]
    store = load_store(write_manifest(rows, HEADER), labels="100%")
    assert (store.frontend.seconds, store.targets) == (1, None)
    assert store.map_features().max(2).min() > store.frontend.floor_db + 20
    window_labels = np.repeat(store.labels, np.diff(store.offsets))
    for name in PITCHES:
        assert (window_labels == store.classes.index(name)).tolist() == find_tones(store, name).tolist()


def test_one_long_event_and_a_background_class_do_not_set_the_window():
    events = [*(Event("owl", start, start + 0.8) for start in range(2)), Event("owl", 5, 55), Event("noise", 0, 0.1)]
    assert find_sound_duration([Clip(Path("a.wav"), None, events=tuple(events))], []) == (pytest.approx(0.8), True)


def test_context_avoids_another_class_and_background_never_includes_one():
    path = write_recording("a.wav", [])
    spans = [("owl", 2, 2.4), ("wren", 2.5, 2.9), ("background", 3, 3.3), ("owl", 3.4, 4.4), ("owl", 6, 6.2)]
    widened = widen_segments([Clip(path, label, start=start, end=end) for label, start, end in spans], 1)
    expected = [(1.5, 2.5), (2.4, 3.4), (2.9, 3.4), (3.4, 4.4), (5.6, 6.6)]
    assert [(clip.start, clip.end) for clip in widened] == [pytest.approx(span) for span in expected]


@pytest.mark.parametrize("has_fold_column", [False, True])
def test_context_is_never_shared_between_folds(has_fold_column):
    write_recording("a.wav", [], seconds=12)
    generator = np.random.default_rng(0)
    starts = np.cumsum(generator.uniform(0.35, 1.2, 12)).round(3)
    rows = [
        ["a.wav", ["owl", "wren", ""][index % 3], start, start + 0.3, index % 2 + 1]
        for index, start in enumerate(starts)
    ]
    dataset = open_dataset(write_manifest(rows, HEADER + (",fold" if has_fold_column else ",note")))
    clips = dataset.clip_index.clips
    folds = make_folds(dataset.clip_index, dataset.folds, scan_audio(dataset.clip_index), is_corpus=False)
    widened = widen_segments(clips, 1, folds)
    for clip, context in zip(clips, widened, strict=True):
        assert context.start < clip.start < clip.end < context.end or context.end - context.start == pytest.approx(1)
    for partitions in folds.partitions:
        for (first, first_partition), (second, second_partition) in combinations(
            zip(widened, partitions, strict=True), 2
        ):
            if {first_partition, second_partition} == {Partition.TRAIN, Partition.TEST}:
                assert min(first.end, second.end) - max(first.start, second.start) < 1e-6
