"""Missing values, label lists, encodings, merged cells and oversized workbooks."""

import logging
import zipfile
from pathlib import Path

import openpyxl
import pytest

from helpers import make_tone_rows, open_dataset
from semibreve import SemibreveError
from semibreve.data.corpus import Clip
from semibreve.data.manifests.reader import read_manifest
from semibreve.data.manifests.writers import make_manifest_cells, make_manifest_rows, write_csv

SHEET_MEMBER = "xl/worksheets/sheet1.xml"


def read_labels(text, encoding="utf-8"):
    Path("m.csv").write_text(text, encoding)
    return [clip.label for clip in read_manifest(Path("m.csv"))]


def open_with_labels(labels):
    rows = (f"{path}\t{labels[index % len(labels)]}" for index, (path, *_) in enumerate(make_tone_rows()))
    Path("m.tsv").write_text("\n".join(["path\tlabel", *rows]))
    return open_dataset("m.tsv")


def write_workbook(rows, merged_ranges=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for merged in merged_ranges:
        workbook.active.merge_cells(merged)
    workbook.save("m.xlsx")
    return Path("m.xlsx")


def test_an_unquoted_na_among_quoted_cells_is_a_missing_value():
    text = '"","path","label"\n"1","a.wav","owl"\n"2","b.wav",NA\n"3","c.wav","NA"\n"4","d.wav","a NA b"\n'
    assert read_labels(text) == ["owl", None, "NA", "a NA b"]


@pytest.mark.parametrize("marker", ["NA", "#N/A", "nan", "NULL", "#REF!"])
def test_a_possible_missing_value_is_rejected_unless_escaped(marker):
    with pytest.raises(SemibreveError, match=f"missing values.*\n  m.csv:3: '{marker}'"):
        read_labels(f"path,label\na.wav,owl\nb.wav,{marker}\n")
    write_csv(Path("out.csv"), [make_manifest_rows([make_manifest_cells(Clip(Path("a.wav"), marker), Path())])])
    assert [clip.label for clip in read_manifest(Path("out.csv"))] == [marker]


def test_na_among_two_letter_codes_is_a_class():
    assert read_labels("path,label\na.wav,EU\nb.wav,NA\n") == ["EU", "NA"]


def test_a_legacy_encoding_is_reported_with_its_line(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("semibreve"), "propagate", True)
    read_labels("path,label\na.wav,owl\nb.wav,čížek\n", "cp1250")
    assert "m.csv:3: The encoding is not UTF-8, so the file is read as Windows-1252, which gives 'èížek'" in caplog.text


def test_stray_quotation_marks_in_an_unused_column_do_not_drop_rows():
    with pytest.raises(SemibreveError, match=r"m\.csv:2: .*quotation mark"):
        read_labels('path,label,note\na.wav,owl,"faint\nb.wav,wren,\nc.wav,owl,loud"\n')
    assert read_labels('path,label,note\na.wav,owl,"faint,\nlike b.wav"\n') == ["owl"]


@pytest.mark.parametrize(
    "labels",
    [
        ["owl, wren", "owl"],
        ["owl + wren", "owl", "wren"],
        ["Chirp, tweet", "owl, wren", "wren, owl"],
    ],
)
def test_a_cell_that_could_be_a_list_or_a_name_is_rejected(tones, labels):
    with pytest.raises(SemibreveError, match=r"several labels(?s:.*)m\.tsv:\d+: ") as raised:
        open_with_labels(labels)
    assert repr(labels[0]) in str(raised.value)


def test_class_names_with_commas_are_accepted(tones):
    labels = ["Bee, wasp, etc.", "Wren, House", "Wren, Carolina", "1,000 Hz", "Hairy/Downy", "Hairy"]
    assert {clip.label for clip in open_with_labels(labels).clip_index.clips} == set(labels)


def test_a_merged_cell_applies_to_each_of_its_rows():
    rows = [["Survey"], ["file", "species"], ["a.wav", "owl"], ["b.wav"], [], ["c.wav"], ["d.wav"]]
    clips = read_manifest(write_workbook(rows, ["A1:B1", "B3:B6"]))
    assert [clip.label for clip in clips] == ["owl", "owl", "owl", None]


@pytest.mark.parametrize(
    ("content", "repeat_count", "message"),
    [
        (b"<c/>", 20_000, "limit of 16,384 cells"),
        (b"<c/>", 11_000_000, "limit of 10,000,000 cells"),
        (b'</row><row><c r="XFD1"/>', 1_000, "limit of 10,000,000 cells"),
        (b'<mergeCell ref="A1:A1000000"/>', 11, "limit of 10,000,000 cells"),
        (b'<c t="s"><v>99</v></c>', 1, "cannot be read as an .xlsx"),
    ],
)
def test_an_oversized_or_invalid_sheet_is_rejected(content, repeat_count, message):
    with (
        zipfile.ZipFile(write_workbook([["path", "label"]])) as source,
        zipfile.ZipFile("bad.xlsx", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as target,
    ):
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"</row>", content * repeat_count + b"</row>"))
    with pytest.raises(SemibreveError, match=rf"bad\.xlsx.*{message}"):
        read_manifest(Path("bad.xlsx"))


def test_a_corrupt_compressed_stream_is_rejected():
    path = write_workbook([["path", "label"]])
    content = path.read_bytes()
    offset = content.index(SHEET_MEMBER.encode()) + len(SHEET_MEMBER)
    path.write_bytes(content[:offset] + b"\xff" * 8 + content[offset + 8 :])
    with pytest.raises(SemibreveError, match=r"m\.xlsx cannot be read"):
        read_manifest(path)
