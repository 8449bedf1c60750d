"""Lists, `none`, repeated rows and annotated spans in a manifest, and the `none` rows that `collect` writes."""

import argparse
import logging
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import open_dataset, write_audio
from semibreve import Clip, Event, SemibreveError
from semibreve.cli import collect
from semibreve.data.manifests.reader import read_manifest
from semibreve.data.manifests.writers import encode_csv, make_manifest_cells, make_manifest_rows
from semibreve.tracks.tagging.reader import find_capabilities, read_clips

RAVEN_HEADER = "Selection\tView\tBegin Time (s)\tEnd Time (s)"
OWL_TABLE = f"{RAVEN_HEADER}\tSpecies\n1\tSpectrogram 1\t1\t2\towl\n"


def read_rows(*rows):
    Path("m.csv").write_bytes(encode_csv([["path", "label", "start", "end", "group"], *rows]))
    return read_clips(Path("m.csv"))


def read_cells(*cells):
    return [clip.class_names for clip in read_rows(*([f"{index}.wav", cell] for index, cell in enumerate(cells)))]


def run_collect(files, *options):
    """Return the manifest's rows, for the 10 s recordings a.wav to c.wav and the annotation `files`."""
    for seed, name in enumerate("abc"):
        write_audio(f"field/{name}.wav", np.random.default_rng(seed).normal(0, 0.1, 10_000), 1000)
    for name, text in files.items():
        Path("field", name).write_text(text)
    parser = argparse.ArgumentParser()
    collect.add_arguments(parser)
    collect.main(parser.parse_args(["field", "-o", "clips.csv", *options]))
    return Path("clips.csv").read_text().replace("field/", "").split()[1:]


@pytest.mark.parametrize(
    "cell", ["owl;wren", "wren,owl", "owl; wren;", "owl | wren", "owl, wren", "['wren', 'owl']", "owl;wren;owl"]
)
def test_each_list_syntax_gives_two_labels(cell):
    assert read_cells(cell, "owl", "wren", "None", "[]") == [("owl", "wren"), ("owl",), ("wren",), (), ()]


def test_a_name_keeps_its_comma_beside_lists():
    expected = [("Chirp, tweet",), ("Chirp, tweet", "Dog"), ("Chirp, tweet", "Dog")]
    assert read_cells("Chirp, tweet", "Dog;Chirp, tweet", "['Dog', 'Chirp, tweet']") == expected


def test_an_apostrophe_makes_a_cell_one_class_of_a_single_label_dataset():
    clips = read_rows(["a.wav", "'none"], ["b.wav", "'a,b"], ["c.wav", "'Owl, barn"], ["d.wav", "Owl"])
    assert [clip.label for clip in clips] == ["none", "a,b", "Owl, barn", "Owl"]
    assert find_capabilities(clips) == ("classes",)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["a.wav", "owl;none"]], r"cannot be listed(?s:.*)m\.csv:2: 'owl;none'"),
        ([["a.wav", "Chirp, tweet,Dog"]], r"one class or several(?s:.*)m\.csv:2"),
        ([["a.wav", "none", "", "", "x"], ["a.wav", "owl", 1, 2, "y"]], r"m\.csv:3: .*group is 'y', but 'x'.*m\.csv:2"),
    ],
)
def test_a_contradictory_or_ambiguous_row_is_rejected_with_its_line(rows, message):
    with pytest.raises(SemibreveError, match=message):
        read_rows(*rows)


@given(st.lists(st.sets(st.sampled_from(["owl", "None", "NA", "=x", "1,000 Hz", "Chirp, tweet", "é"])), min_size=1))
def test_written_label_lists_are_read_back(label_sets):
    clips = [Clip(Path(f"{index}.wav"), None, labels=tuple(names)) for index, names in enumerate(label_sets)]
    Path("m.csv").write_bytes(encode_csv(make_manifest_rows([make_manifest_cells(clip, Path()) for clip in clips])))
    assert [set(clip.class_names) for clip in read_manifest(Path("m.csv"))] == label_sets


@given(st.lists(st.text("ab,;|'[]+ 1", max_size=8), min_size=1, max_size=6))
def test_arbitrary_cells_give_names_or_an_error_with_a_line(cells):
    try:
        result = read_cells(*cells)
    except SemibreveError as error:
        result = [(str(error).partition("m.csv:")[2],)]
    assert all(name and name == name.strip() for names in result for name in names)


def test_repeated_rows_are_one_clip():
    clips = read_rows(["a.wav", "owl"], ["./a.wav", "wren"], ["b.wav", "owl"], ["c.wav", ""])
    assert [(clip.label, clip.labels) for clip in clips] == [(None, ("owl", "wren")), (None, ("owl",)), (None, None)]


@pytest.mark.parametrize(("start", "is_multi_label"), [(1.2, True), (1.8, False)])
def test_segments_are_multi_label_only_if_they_mostly_overlap(start, is_multi_label):
    clips = read_rows(["a.wav", "owl", 1, 2], ["a.wav", "wren", start, start + 1])
    assert ("multi_label" in find_capabilities(clips)) == is_multi_label
    assert all(clip.events is None for clip in clips)


@given(
    st.lists(st.tuples(st.sampled_from(["owl", "wren", "none"]), st.integers(0, 20), st.integers(1, 8)), min_size=1),
    st.randoms(),
)
def test_merging_keeps_every_labelled_second_and_adds_no_negative(spans, random):
    rows = [["a.wav", label, start, start + length] for label, start, length in spans]
    random.shuffle(rows)
    actual = set()
    for clip in read_rows(*rows):
        if clip.events is not None or not clip.class_names:
            events = [Event("none", clip.start, clip.end), *(clip.events or ())]
        else:
            events = [Event(name, clip.start, clip.end) for name in clip.class_names]
        assert all(clip.start <= event.start < event.end <= clip.end for event in events)
        actual |= {(event.label, second) for event in events for second in range(int(event.start), int(event.end))}
    assert actual == {(label, second) for _, label, start, end in rows for second in range(start, end)}


def test_collect_reports_a_recording_with_a_table_as_fully_annotated(caplog):
    caplog.set_level(logging.INFO)
    rows = run_collect({"a.txt": OWL_TABLE, "b.txt": "3\t4\towl;wren\n5\t6\tbackground\n"})
    assert rows == ["a.wav,owl,1.0,2.0", "a.wav,none,,", "b.wav,owl;wren,3.0,4.0", "b.wav,none,,", "c.wav,,,"]
    assert "Fully annotated: 2 recordings" in caplog.text
    assert "1 label named `background`" in caplog.text


def test_collect_with_partial_writes_no_negative():
    rows = run_collect({"a.txt": OWL_TABLE, "b.txt": "5\t6\tbackground\n", "c.txt": ""}, "--partial")
    assert rows == ["a.wav,owl,1.0,2.0", "a.wav,,,", "b.wav,background,5.0,6.0", "b.wav,,,", "c.wav,,,"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("b.txt", ""),
        ("b.Table.1.selections.txt", f"{RAVEN_HEADER}\n"),
        ("strong.tsv", "filename\tonset\toffset\tevent_label\nb.wav\t\t\t\n"),
    ],
)
def test_an_empty_annotation_file_makes_its_recording_negative(name, text):
    assert run_collect({"a.txt": OWL_TABLE, name: text})[2:] == ["b.wav,none,,", "c.wav,,,"]


@pytest.mark.parametrize("options", [[], ["--include-predictions"]])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("b.wav.labels.txt", ""),
        ("b.txt", "1\t2\towl [predicted]\n3\t4\towl\n"),
        ("b.txt", f"{RAVEN_HEADER}\tAnnotation\tPredicted Label\n"),
        ("b.txt", f"{RAVEN_HEADER}\tAnnotation\tPredicted Label\n1\tSpectrogram 1\t1\t2\towl\twren\n"),
        ("b.txt", f"{RAVEN_HEADER}\tAnnotation\n1\tSpectrogram 1\t1\t2\t\n"),
        ("b.BirdNET.results.txt", ""),
        ("b.csv", "Start (s),End (s),Scientific name,Common name,Confidence\n"),
        ("b.csv", "Start (s),End (s),Scientific name,Common name,Confidence\n0,3,nocall,nocall,1.0\n"),
    ],
)
def test_the_output_of_a_model_gives_no_negative(name, text, options):
    rows = run_collect({"a.txt": OWL_TABLE, name: text}, *options)
    assert [row for row in rows if "none" in row] == ["a.wav,none,,"]
    assert "b.wav,,," in rows


def test_a_selection_without_a_label_is_not_a_negative():
    rows = run_collect({"a.txt": OWL_TABLE + "2\tSpectrogram 1\t5\t6\t\n"})
    assert rows[:3] == ["a.wav,owl,1.0,2.0", "a.wav,none,0.0,5.0", "a.wav,none,6.0,10.0"]


def test_a_single_annotated_recording_is_cut_between_events_into_folds():
    run_collect({"a.txt": "1\t2\towl\n4\t5\towl\n8\t9\towl\n"})
    dataset = open_dataset("clips.csv")
    spans = sorted((clip.start, clip.end, len(clip.events)) for clip in dataset.clip_index.clips if clip.is_labelled)
    assert spans == [(0, 3, 1), (3, 6.5, 1), (6.5, 10, 1)]
    assert dataset.folds == (1, 2, 3)
