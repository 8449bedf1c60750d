"""Manifest parsing: file formats, times, groups, paths, errors and size limits."""

import csv
import io
import os
import random
import unicodedata
import zipfile
from datetime import time
from pathlib import Path

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import (
    BIN,
    make_tone,
    make_tone_rows,
    open_dataset,
    run_command,
    run_semibreve,
    write_audio,
    write_manifest,
)
from semibreve import SemibreveError
from semibreve.data.manifests.reader import read_manifest
from semibreve.data.manifests.times import TimeParser
from semibreve.data.manifests.writers import escape_label

HEADER = ["path", "label", "fold"]
RENAMED_LABELS = {"high": "01", "low": "NA", "middle": "crème brûlée, 1"}


def write_table(rows, header=HEADER, encoding="utf-8", preamble="", name="saved.csv", **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    Path(name).write_bytes((preamble + text.getvalue()).encode(encoding))
    return name


def write_workbook(rows):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("Clips")
    for row in [
        ["Field work"],
        [],
        [None, *HEADER],
        *([None, path, 1 if label == "01" else label, int(fold)] for path, label, fold in rows),
    ]:
        sheet.append(row)
    for cell in sheet["C"]:
        cell.number_format = "00"
    workbook.save("saved.xlsx")
    return "saved.xlsx"


WRITERS = {
    "semicolons": lambda rows: write_table(rows, delimiter=";"),
    "tabs": lambda rows: write_table(rows, delimiter="\t", name="saved.tsv"),
    "excel utf-8": lambda rows: write_table(rows, encoding="utf-8-sig", lineterminator="\r\n"),
    "excel ansi": lambda rows: write_table(rows, encoding="cp1252", delimiter=";", preamble="sep=;\r\n"),
    "excel unicode text": lambda rows: write_table(rows, encoding="utf-16", delimiter="\t", name="saved.txt"),
    "old mac": lambda rows: write_table(rows, lineterminator="\r"),
    "quoted": lambda rows: write_table(rows, quoting=csv.QUOTE_ALL),
    "title": lambda rows: write_table(rows, preamble="Field work, spring\n\n"),
    "empty rows": lambda rows: write_table([[], *rows[:4], ["", "", ""], *rows[4:], []]),
    "index": lambda rows: write_table([[index, *row] for index, row in enumerate(rows)], ["", *HEADER]),
    "column aliases": lambda rows: write_table(rows, ["File Name", " CATEGORY", "Fold"]),
    "spaces": lambda rows: write_table([[f" {cell} " for cell in row] for row in rows]),
    "backslashes": lambda rows: write_table([[".\\" + path.replace("/", "\\"), *rest] for path, *rest in rows]),
    "absolute": lambda rows: write_table([[os.path.abspath(path), *rest] for path, *rest in rows]),
    "decimal folds": lambda rows: write_table([[*row[:2], f"{row[2]}.0"] for row in rows]),
    "shuffled": lambda rows: write_table(random.Random(0).sample(rows, len(rows))),
    "columns swapped": lambda rows: write_table([row[::-1] for row in rows], HEADER[::-1]),
    "workbook": write_workbook,
}


@pytest.mark.parametrize("variant", WRITERS)
def test_file_format_variants_give_the_same_dataset(tones, variant):
    rows = [[path, RENAMED_LABELS[label], fold] for path, label, fold in make_tone_rows()]
    expected = open_dataset(write_table(rows, name="clean.csv"))
    actual = open_dataset(WRITERS[variant](rows))
    assert (actual.key, actual.folds) == (expected.key, (1, 2))
    assert {clip.label for clip in actual.clip_index.clips} == set(RENAMED_LABELS.values())


@given(st.text(st.characters(min_codepoint=0x80, codec="utf-8"), min_size=1, max_size=4))
def test_utf_8_is_never_misdetected(non_ascii):
    (clip,) = read_manifest(Path(write_table([["a.wav", label := f"a{non_ascii}z"]], HEADER[:2])))
    assert clip.label == unicodedata.normalize("NFC", " ".join(label.split()))


@given(
    st.lists(st.text('ab,;"\t|01é', min_size=1).filter(lambda text: text == " ".join(text.split()) != ""), min_size=1),
    st.sampled_from(",;\t"),
)
def test_labels_round_trip(labels, delimiter):
    rows = [[f"{index}.wav", escape_label(label)] for index, label in enumerate(labels)]
    name = write_table(rows, HEADER[:2], delimiter=delimiter)
    assert [clip.label for clip in read_manifest(Path(name))] == labels


@given(st.binary(max_size=200), st.sampled_from([b"", b"path,label,start,fold\n"]), st.sampled_from([".csv", ".xlsx"]))
def test_arbitrary_bytes_raise_only_semibreve_error(content, header, suffix):
    Path("noise" + suffix).write_bytes(header + content)
    with pytest.raises(SemibreveError, match="noise"):
        open_dataset("noise" + suffix)


def test_optional_columns_are_parsed():
    rows = [["a.wav", "dog", "Train", "Ann", "1,5", "2,25"], ["a.wav", "", "", "", "", ""]]
    labelled, unlabelled = read_manifest(
        Path(write_table(rows, ["file", "class", "split", "Speaker", "start", "end"], delimiter=";"))
    )
    assert (labelled.split, labelled.group, labelled.start, labelled.end) == ("train", "ann", 1.5, 2.25)
    assert (unlabelled.label, unlabelled.start, unlabelled.end, unlabelled.location) == (None, 0, None, "saved.csv:3")


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Start,End", "1:04,1:09"),
        ("Start (mm:ss),Stop (mm:ss)", "01:04.0,01:09.0"),
        ("From,To", "0:01:04,00:01:09"),
        ("Start,Duration", "64,5"),
        ("onset,offset", "64,69"),
        ("offset,duration", "64,5"),
        ("start,end,length", "64,69,600"),
    ],
)
def test_time_span_formats_give_the_same_clip(header, cells):
    write_audio("a.wav", make_tone(300, 0, seconds=70))
    Path("m.csv").write_text(f"Recording,Species,Site,{header}\na.wav,wren,Alder,{cells}\n")
    (clip,) = read_manifest(Path("m.csv"))
    assert (clip.label, clip.group, clip.start, clip.end) == ("wren", "alder", 64, 69)


@given(st.integers(0, 48 * 3600 * 100))
def test_clock_times_round_trip(hundredths):
    minutes, seconds = divmod(hundredths / 100, 60)
    for text in (f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:05.2f}", f"{minutes:.0f}:{seconds:05.2f}"):
        assert TimeParser([{"start": text}], Path).parse_seconds(text) == pytest.approx(hundredths / 100)


def test_excel_h_mm_time_is_parsed_as_m_ss_unless_ambiguous():
    workbook = openpyxl.Workbook()
    for row in [["path", "label", "start", "end"], ["a.wav", "wren", time(0, 4), time(0, 9)]]:
        workbook.active.append(row)
    for cell in workbook.active[2][2:]:
        cell.number_format = "h:mm"
    workbook.save("m.xlsx")
    write_audio("a.wav", make_tone(300, 0, seconds=10))
    assert [(clip.start, clip.end) for clip in read_manifest(Path("m.xlsx"))] == [(4, 9)]
    write_audio("a.wav", make_tone(300, 0, seconds=600, rate=1000), 1000)
    with pytest.raises(SemibreveError, match=r"m\.xlsx:2: '0:04' could start with hours or minutes"):
        read_manifest(Path("m.xlsx"))


@pytest.mark.parametrize(
    ("spellings", "expected_count"),
    [
        (["North Wood", "north_wood", "NorthWood", "North-Wood.", "north\u200bwood"], 1),
        (["Site 01", "site1", "SITE #1", "Ｓｉｔｅ １"], 1),
        (["7", "007", "7.0"], 1),
        (["Étang", "Etang"], 1),
        (["St John's", "St. John’s", "st johns"], 1),
        (["plot 1-2", "plot 1_2", "plot 12", "plot 102", "plot 1"], 4),
        (["51.05", "51.5", "515"], 3),
        (["?", "#", "A+", "A"], 4),
        (["किला", "कोला", "北", "南"], 4),
    ],
)
def test_group_spellings_are_merged_regardless_of_row_order(spellings, expected_count):
    rows = [[f"{index}.wav", "owl", name] for index, name in enumerate(spellings)]
    forward_clips, reversed_clips = (
        read_manifest(Path(write_table(ordered_rows, ["path", "label", "site"]))) for ordered_rows in (rows, rows[::-1])
    )
    assert len({clip.group for clip in forward_clips}) == expected_count
    assert [clip.group for clip in forward_clips] == [clip.group for clip in reversed(reversed_clips)]


def test_a_small_group_does_not_form_a_separate_fold(tones):
    rows = [[path, label, index % 3 if index else "lone"] for index, (path, label, _) in enumerate(make_tone_rows())]
    assert open_dataset(write_manifest(rows, "path,label,site")).folds == (1, 2, 3)


def test_audacity_and_raven_labels_are_collected_into_a_manifest():
    for index, name in enumerate(["north/dawn.WAV", "north/dawn.2.wav", "south/dawn.wav", "south/dusk.wav"]):
        write_audio(f"field/{name}", make_tone(300, index, seconds=4), format="WAV")
    Path("field/north/dawn.txt").write_text("0,5\t1,5\twren\n\\\t100\t900\n1.0\t3.0\trobin\n3\t4\t\n")
    Path("field/north/CONFIG.TXT").write_text("Gain: high")
    raven = "Selection\tView\tBegin Time (s)\tEnd Time (s)\tBegin File\tSpecies\n"
    raven += "1\tWaveform 1\t0\t1\tdawn.wav\twren\n1\tSpectrogram 1\t0\t1\tdawn.wav\twren\n"
    table = Path("field/south/dawn.Table.1.selections.txt")
    table.write_text(raven + "2\tSpectrogram 1\t2\t3\tdawn.wav\trobin\n")
    assert "CONFIG.TXT" in run_semibreve("collect", "field", "--partial", "--output", "clips.csv").stderr
    assert Path("clips.csv").read_text().split() == [
        "path,label,start,end,group",
        "field/north/dawn.2.wav,,,,north",
        *("field/north/dawn.WAV,wren,0.5,1.5,north", "field/north/dawn.WAV,robin,1.0,3.0,north"),
        "field/north/dawn.WAV,,,,north",
        *("field/south/dawn.wav,wren,0.0,1.0,south", "field/south/dawn.wav,robin,2.0,3.0,south"),
        *("field/south/dawn.wav,,,,south", "field/south/dusk.wav,,,,south"),
    ]
    report = run_semibreve("inspect", "clips.csv").stdout
    assert all(line in report for line in ["'group' as the group", "in 2 groups", "one of another class: 2."])
    table.write_text(raven + "2\tSpectrogram 1\t5\t6\tdusk.wav\trobin\n")
    assert "selections.txt:4: the table covers several files" in run_semibreve("collect", "field", status=1).stderr


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,kind\na.wav,dog", r"m.csv:1: No header row names a `path`"),
        ("file,filename,label\na,b,dog", r"m.csv:1: 'file' and 'filename' could each be the path"),
        ("path,label,start_ms\na.wav,dog,10", r"m.csv:1: 'start_ms' is not in seconds"),
        ("path,label\n\na.wav,dog,cat", r"m.csv:3: the row has 3 cells, but the header has 2"),
        ('path,label\na.wav,"dog\nb.wav,cat', r"m.csv:2: .*quotation mark"),
        ("Survey, 2026\nsite,name,kind\nx,a.wav,dog", r"m.csv:2: No header .* contains: site, name, kind"),
        ("file,species,class\na.wav,wren,aves", r"m.csv:1: 'species' and 'class' could each be the label"),
        ("path,label,offset\na.wav,dog,3", r"m.csv:1: 'offset' could be a start or an end"),
        ("path,label,start,end\na.wav,dog,3,", r"m.csv:2: the row has a start but no end"),
        ("path,label,start,end\na.wav,dog,,3", r"m.csv:2: the row has an end but no start"),
        ("path,label,site\na.wav,dog,x\na.wav,cat,\nb.wav,dog,", r"no group.*\n  m.csv:4: b.wav$"),
        (
            "path,label\ntones/low/1.wav,dog\ntones/low/2.wav,dog?",
            r"would become separate classes.*\n  'dog\?' \(m.csv:3\)",
        ),
        ("path,label\ntones/low/1.wav,dog\ntones/low/2.wav,dog.", r"'dog' \(m.csv:2\) and 'dog\.'"),
        ("path,label\ntones/low/1.wav,dog\ntones/low/2.wav,ｄｏｇ", r"could be one class or two"),
        ("path,label\n,dog", r"m.csv:2: the path is empty"),
        ("path,label,start,end\na.wav,dog,3,2", r"m.csv:2: the end \(2 s\) is not after"),
        ("path;label;start\na.wav;dog;1,500", r"m.csv:2: '1,500' could be seconds or thousands"),
        ("path,label,split\na.wav,dog,trian", r"m.csv:2: the split 'trian'"),
        ("path,label,fold\na.wav,dog,1\nb.wav,dog,1.5", r"m.csv:3: '1.5'"),
        ("path,label\ntones/low/1.wav,Dog\ntones/low/2.wav,dog", r"'Dog' \(m.csv:2\) and 'dog' \(m.csv:3\)"),
        ("path,label\ntones/low/1.wav,dog\ntones/low/2.wav,dog\u200b", r"'dog' \(m.csv:2\) and 'dog.u200b'"),
        ("path,label\ntones/low/1.wav,cat\ntones/low/1.wav,none", r":2: .*the file is `none` at .*:3"),
        ("path,label\ntones/low/1.wav,cat", r"At least two classes"),
        ("path,label,fold\ntones/low/1.wav,cat,1\ntones/low/2.wav,dog,", r"no fold.*\n  m.csv:3"),
    ],
)
def test_invalid_or_ambiguous_input_is_reported_with_its_line(tones, text, message):
    Path("m.csv").write_text(text)
    with pytest.raises(SemibreveError, match=message):
        open_dataset("m.csv")


def test_missing_and_corrupt_files_are_reported_together(tones):
    Path("tones/high/1.wav").unlink()
    Path("tones/high/3.wav").write_text("not audio")
    Path("tones/low/0.wav").write_bytes(Path("tones/low/0.wav").read_bytes()[:44])
    write_audio("tones/low/1.wav", make_tone(300, 0) * float("nan"), subtype="FLOAT")
    with pytest.raises(SemibreveError) as raised:
        open_dataset(write_manifest(make_tone_rows()))
    lines = str(raised.value).splitlines()[1:]
    assert [line.split(": ")[0].strip() for line in lines] == [f"clips.csv:{line}" for line in (3, 5, 12, 13)]
    assert all(
        map(str.__contains__, lines, ["no such file", "cannot be decoded", "no samples", "not numbers"], strict=True)
    )


def test_paths_are_relative_to_the_manifest(tones):
    Path("sheets").mkdir()
    expected = open_dataset(write_manifest(make_tone_rows()))
    assert open_dataset(write_manifest(make_tone_rows("../tones"), name="sheets/clips.csv")).key == expected.key


def test_bare_file_names_resolve_in_subdirectories_unless_ambiguous():
    for path in ["audio/North Wood/0600.WAV", "audio/pond/0600.WAV", "audio/pond/~0700.WAV"]:
        write_audio(path, make_tone(300, 0), format="WAV")

    def resolve_paths(*rows):
        return [clip.path.as_posix() for clip in read_manifest(Path(write_table(rows, ["file", "species", "site"])))]

    north = ["0600.wav", "owl", "north_wood"]
    pond = ["0600.WAV", "frog", "Pond"]
    assert resolve_paths(north, pond) == ["audio/North Wood/0600.WAV", "audio/pond/0600.WAV"]
    assert resolve_paths(["~0700.WAV", "frog", ""]) == ["audio/pond/~0700.WAV"]
    with pytest.raises(SemibreveError, match=r"saved\.csv:2: audio/North Wood/0600\.WAV or audio/pond/0600\.WAV"):
        resolve_paths(["0600.WAV", "owl", ""])
    # A missing file must not resolve to a same-named file of another site or in a subdirectory.
    assert resolve_paths(pond, ["~0700.WAV", "owl", "marsh"])[1] == "~0700.WAV"
    write_audio("beside.wav", make_tone(300, 0))
    assert resolve_paths(["beside.wav", "owl", ""], ["~0700.WAV", "frog", ""]) == ["beside.wav", "~0700.WAV"]


def test_a_site_matches_its_directory_by_group_key():
    directories = {"Site 01": "site1", "Étang": "etang", "1-2": "1_2", "12.0": "12"}
    for directory in directories.values():
        write_audio(f"{directory}/0600.wav", make_tone(300, 0))
    manifest = write_table([["0600.wav", "owl", site] for site in directories], ["file", "species", "site"])
    assert [clip.path.parent.name for clip in read_manifest(Path(manifest))] == list(directories.values())


def write_too_many_rows(path):
    path.write_text("path,label\n" + "a.wav,dog\n" * 1_100_000)


def write_too_many_bytes(path):
    with path.open("wb") as file:
        file.truncate(10**10)


def write_oversized_workbook(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zip_file:
        zip_file.writestr("xl/sharedStrings.xml", bytes(201 * 10**6))


@pytest.mark.parametrize(
    ("name", "write_manifest_file", "message"),
    [
        ("a.csv", write_too_many_rows, "limit of 1,000,000 rows"),
        ("a.csv", write_too_many_bytes, "limit of 200 MB"),
        ("a.xlsx", write_oversized_workbook, "limit of 200 MB"),
    ],
)
def test_an_oversized_manifest_is_rejected_within_a_memory_limit(name, write_manifest_file, message):
    write_manifest_file(Path(name))
    result = run_command("prlimit", f"--data={300 * 10**6}", BIN / "semibreve", "inspect", name, status=1)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
