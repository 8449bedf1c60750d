"""`collect` on Raven, Audacity, BirdNET and DCASE files, and on the output of `predict`."""

import argparse
from pathlib import Path

import numpy as np
import pytest

from helpers import write_audio
from semibreve import SemibreveError
from semibreve.cli import collect as collect_command
from semibreve.data.audio import AudioInfo
from semibreve.data.manifests.label_files import collect_annotations
from semibreve.data.manifests.reader import read_manifest
from semibreve.tracks.tagging.output_formats import RavenTable, format_label_track
from semibreve.tracks.tagging.spans import Span

RAVEN_HEADER = "Selection\tView\tChannel\tBegin Time (s)\tEnd Time (s)"
SPANS = [Span("a.wav", "owl", 0.9, 0, 2), Span("a.wav", "wren", 0.8, 2, 6), Span("a.wav", "owl", 0.7, 6, 10)]
PREDICTIONS = {
    "audacity": format_label_track(SPANS).decode(),
    "raven": (RavenTable.header + RavenTable(1000).format_rows("a.wav", AudioInfo("", 10, 1000), SPANS)).decode(),
}
PREDICTED_LABELS = [("a.wav", span.label, span.start, span.end) for span in SPANS]
BIRDNET_FILES = {
    "a.BirdNET.selection.table.txt": f"{RAVEN_HEADER}\tCommon Name\tSpecies Code\tConfidence\tBegin Path\t"
    "File Offset (s)\n1\tSpectrogram 1\t1\t9.0\t12.0\tTawny Owl\ttawowl1\t0.31\t/mnt/a.wav\t9.0\n"
    "2\tSpectrogram 1\t1\t0\t3\tnocall\tnocall\t1.0\t/mnt/b.wav\t0\n",
    "a.BirdNET.results.csv": "Start (s),End (s),Scientific name,Common name,Confidence,File\n"
    "9.0,12.0,Strix aluco,Tawny Owl,0.3100,a.wav\n",
    "BirdNET_Kaleidoscope.csv": "INDIR,FOLDER,IN FILE,OFFSET,DURATION,scientific_name,common_name,confidence\n"
    "/mnt,x,a.wav,9.0,3.0,Strix aluco,Tawny Owl,0.3100\n",
    "a.BirdNET.results.txt": "9.0\t12.0\tTawny Owl\t0.3100\n",
}


def write_recordings(*names):
    for name in names:
        write_audio(f"field/{name}", np.zeros(10_000), 1000)


def write_file(name, text):
    path = Path("field", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def format_raven(columns, *rows):
    lines = ("\t".join(map(str, [index, "Spectrogram 1", 1, *row])) for index, row in enumerate(rows, 1))
    return "\n".join([f"{RAVEN_HEADER}\t{columns}", *lines]) + "\n"


def collect_labels(*label_columns, **options):
    clips = collect_annotations(Path("field"), label_columns, **options).clips
    return [
        (clip.path.relative_to("field").as_posix(), clip.label, clip.start, clip.end) for clip in clips if clip.label
    ]


def collect_notes():
    return "\n".join(collect_annotations(Path("field")).notes)


@pytest.fixture(autouse=True)
def recordings(working_directory):
    write_recordings("a.wav", "b.wav")


@pytest.mark.parametrize(
    ("column", "prefix"), [("Begin File", ""), ("Begin Path", "D:\\survey\\"), ("Begin Path", "/Volumes/card/")]
)
def test_raven_selections_are_located_by_file_and_offset(column, prefix):
    rows = [(4, 5, f"{prefix}a.wav", 1, "owl"), (15, 16.5, f"{prefix}B.WAV", 2, "wren")]
    write_file("survey.txt", format_raven(f"{column}\tFile Offset (s)\tSpecies", *rows))
    assert collect_labels() == [("a.wav", "owl", 1, 2), ("b.wav", "wren", 2, 3.5)]


def test_a_selection_across_two_files_labels_both():
    columns = "Begin File\tEnd File\tFile Offset (s)\tSpecies"
    write_file("survey.txt", format_raven(columns, (9, 12, "a.wav", "b.wav", 9, "owl")))
    assert collect_labels() == [("a.wav", "owl", 9, 10), ("b.wav", "owl", 0, 2)]


def test_concatenated_raven_tables_count_from_each_file():
    rows = [(1, 2, "a.wav", "owl"), (5, 6, "a.wav", "owl"), (3, 4, "b.wav", "wren")]
    write_file("survey.txt", format_raven("Begin File\tSpecies", *rows))
    assert collect_labels() == [("a.wav", "owl", 1, 2), ("a.wav", "owl", 5, 6), ("b.wav", "wren", 3, 4)]


@pytest.mark.parametrize(
    ("columns", "rows", "message"),
    [
        ("Begin File\tSpecies", [(1, 2, "a.wav", "owl"), (5, 6, "b.wav", "owl")], "3: the table covers several"),
        ("Begin File\tSpecies", [(5, 6, "b.wav", "owl")], "2: the table covers several"),
        ("File Offset (s)\tSpecies", [(1, 2, 1, "owl"), (5, 6, 2, "owl")], "3: .* later file"),
        ("File Offset (s)\tSpecies", [(1, 2, 1, "owl"), (5, 6, "", "owl")], "3: .* lacks its file or its offset"),
        ("Species", [(11, 12, "owl")], "2: the label ends at 12 s, but field/a.wav ends at 10 s"),
        ("Species", [(1, 60, "owl")], "2: the label ends at 60 s"),
        ("Species", [(2, 1, "owl")], r"2: the end \(1 s\) is before"),
        ("Species", [(1, 2, "owl"), (3, 4, "NA")], "3: 'NA'"),
        ("Bird", [(1, 2, "owl")], "1: no label column.*--label-column"),
        ("Species\tAnnotation", [(1, 2, "owl", "song")], "1: 'Species' and 'Annotation'.*--label-column"),
    ],
)
def test_an_ambiguous_or_invalid_raven_table_is_rejected_with_its_line(columns, rows, message):
    write_file("a.txt", format_raven(columns, *rows))
    with pytest.raises(SemibreveError, match=f"a.txt:{message}"):
        collect_labels()


@pytest.mark.parametrize("row", ["#REF!\t4\twren", "3\t4\ttawny\towl"])
def test_a_malformed_audacity_row_is_rejected_with_its_line(row):
    write_file("a.txt", f"1\t2\towl\n{row}\n")
    with pytest.raises(SemibreveError, match=r"a\.txt:2: "):
        collect_labels()


def test_quotation_marks_do_not_join_raven_rows():
    rows = [(1, 2, '"faint', "owl"), (3, 4, "", "wren"), (5, 6, '6" dish', "owl")]
    write_file("a.txt", format_raven("Notes\tSpecies", *rows))
    assert collect_labels() == [("a.wav", "owl", 1, 2), ("a.wav", "wren", 3, 4), ("a.wav", "owl", 5, 6)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", format_raven("Common Name", (1, 2, "owl"))),
        ("a.selections", format_raven("Annotation\tSpecies", (1, 2, "", "owl"))),
        ("a.Table.1.selections.txt", "1.000000\t2.000000\towl\n\\\t100\t900\n"),
        ("a.txt", format_raven("Species\tConfidence", (1, 2, "owl", 0.8))),
        ("a.labels.txt", "1.000000\t2.000000\towl\n"),
        ("a_labels.lab", "1.0 2.0 owl\n"),
        ("tables/a.Table.1.selections.txt", format_raven("Species", (1, 2, "owl"))),
        ("metadata/strong.tsv", "filename\tonset\toffset\tevent_label\na.wav\t1\t2\towl\nb.wav\t\t\t\n"),
        ("meta.txt", "audio/street/a.wav\tstreet\t1.0\t2.0\towl\tmixture\n"),
        ("a.csv", "onset,offset,event_label\n1,2,owl\n"),
    ],
)
def test_the_format_is_detected_from_the_content(name, text):
    write_file(name, text)
    assert collect_labels() == [("a.wav", "owl", 1, 2)]
    assert not collect_notes()


def test_the_label_column_option_takes_the_first_column_that_a_table_has():
    write_file("a.txt", format_raven("Species\tAnnotation", (1, 2, "owl", "song")))
    write_file("b.txt", format_raven("Bird", (1, 2, "wren")))
    parser = argparse.ArgumentParser()
    collect_command.add_arguments(parser)
    collect_command.main(parser.parse_args("field --label-column species --label-column Bird -o out.csv".split()))
    assert [clip.label for clip in read_manifest(Path("out.csv"))] == ["owl", None, "wren", None]
    with pytest.raises(SemibreveError, match=r"b\.txt:1: no column matches"):
        collect_labels("Species")


def test_point_labels_get_a_window_and_small_overruns_are_trimmed():
    write_file("a.txt", "1\t3\towl\n5\t5\towl\n10\t10\towl\n")
    write_file("b.txt", "9.5\t10.4\twren\n")
    expected = [("a.wav", "owl", 1, 3), ("a.wav", "owl", 4, 6), ("a.wav", "owl", 8, 10), ("b.wav", "wren", 9.5, 10)]
    assert collect_labels() == expected


def test_directory_names_disambiguate_same_named_recordings():
    write_recordings("audio/north/c.wav", "audio/south/c.wav", "audio/north/d.wav")
    write_file("tables/south/c.txt", "1\t2\towl\n")
    write_file("tables/south/d.txt", "1\t2\twren\n")
    assert collect_labels() == [("audio/south/c.wav", "owl", 1, 2)]
    assert "d.txt: skipped 1 label" in collect_notes()
    write_file("tables/c.txt", "1\t2\towl\n")
    with pytest.raises(SemibreveError, match=r"tables/c\.txt: the recording could be .*north.* or .*south"):
        collect_labels()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("z.txt", "1\t2\towl\n"),
        ("a.txt", "Gain: high\n"),
        ("a.TextGrid", "File type"),
        ("all.tsv", "filename\tonset\toffset\tevent_label\nz.wav\t1\t2\towl\n"),
        ("clips.csv", "path,label,start,end\na.wav,owl,1,2\n"),
    ],
)
def test_a_skipped_file_is_reported_and_is_an_error_if_no_label_remains(name, text):
    write_file(name, text)
    with pytest.raises(SemibreveError, match=f"No labels were collected.*\n.*{name}"):
        collect_labels()
    write_file("b.txt", "1\t2\twren\n")
    assert collect_labels() == [("b.wav", "wren", 1, 2)]
    assert name in collect_notes()


@pytest.mark.parametrize("name", BIRDNET_FILES)
def test_birdnet_output_is_skipped_unless_requested(name):
    write_file("a.txt", format_raven("Species", (1, 2, "owl")))
    write_file(name, BIRDNET_FILES[name])
    assert collect_labels() == collect_labels("Species") == [("a.wav", "owl", 1, 2)]
    assert "--include-predictions" in collect_notes()
    assert collect_labels(include_predictions=True) == [("a.wav", "owl", 1, 2), ("a.wav", "Tawny Owl", 9, 10)]


UNMARKED_TRACK = "0.000000\t2.000000\towl\n2.000000\t6.000000\twren\n6.000000\t10.000000\towl\n"
UNMARKED_TABLE = format_raven(
    "Annotation\tConfidence", *((span.start, span.end, span.label, "0.9000") for span in SPANS)
)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", PREDICTIONS["audacity"]),
        ("a.txt", PREDICTIONS["raven"]),
        ("a.wav.labels.txt", UNMARKED_TRACK),
        ("a.txt", UNMARKED_TRACK),
        ("a.wav.Table.1.selections.txt", UNMARKED_TABLE),
    ],
)
def test_output_of_predict_is_skipped_unless_requested(name, text):
    write_file(name, text)
    with pytest.raises(SemibreveError, match="skipped 3 model predictions"):
        collect_labels()
    assert collect_labels(include_predictions=True) == PREDICTED_LABELS


@pytest.mark.parametrize(
    ("output_format", "predicted", "corrected"), [("audacity", "wren [predicted]", "robin"), ("raven", "wren", "robin")]
)
def test_only_the_corrected_rows_of_a_prediction_file_are_collected(output_format, predicted, corrected):
    write_file("a.wav.labels.txt", PREDICTIONS[output_format].replace(predicted, corrected, 1))
    assert collect_labels() == [("a.wav", "robin", 2, 6)]


def test_a_gapless_track_with_manual_boundaries_is_not_a_prediction():
    write_file("a.txt", "0.000000\t2.137415\towl\n2.137415\t10.000000\twren\n")
    assert collect_labels() == [("a.wav", "owl", 0, 2.137415), ("a.wav", "wren", 2.137415, 10)]


def test_a_raven_sequence_table_is_rejected_as_a_manifest():
    write_file("a.txt", format_raven("File\tFile Offset (s)\tSpecies", (4, 5, "a.wav", 1, "owl")))
    with pytest.raises(SemibreveError, match=r"a\.txt:1: This is a Raven selection table.*semibreve collect"):
        read_manifest(Path("field/a.txt"))


@pytest.mark.parametrize(
    "text",
    [
        format_raven("Notes\tFile\tSpecies", (1, 2, '"faint', "a.wav", "owl"), (1, 2, 'faint"', "a.wav", "owl")),
        "filename\tonset\toffset\tevent_label\na.wav\t1\t2\towl\n",
    ],
)
def test_a_table_with_times_per_file_is_read_as_a_manifest(text):
    write_file("a.txt", text)
    assert [(clip.label, clip.start, clip.end) for clip in read_manifest(Path("field/a.txt"))] == [("owl", 1, 2)]


def test_a_raven_cell_with_a_line_break_is_refused_with_its_line():
    write_recordings("a.wav")
    write_file("a.selections.txt", format_raven("Notes\tSpecies", [1, 2, '"faint\ncall"', "owl"]))
    with pytest.raises(SemibreveError, match=r"a\.selections\.txt:2: the row ends inside a quoted cell"):
        collect_annotations(Path("field"))
