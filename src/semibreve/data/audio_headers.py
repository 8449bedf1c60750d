"""Consistency checks between a file's header and its content, which libsndfile does not make or report."""

import os
import re
from pathlib import Path
from typing import BinaryIO

RIFF_SIZE_MODULUS = 2**32
# A WAV file written to a pipe declares a size near the largest possible.
UNKNOWN_WAV_BYTES = 0x7FFF0000
TAG_SIGNATURES = (b"ID3", b"TAG", b"APETAGEX")
OGG_HEADER_BYTES = 27
OGG_MAX_PAGE_BYTES = 65_307
OGG_END_OF_STREAM = 4
# In libsndfile's log: the declared and the available size of the data chunk.
SIZE_MISMATCH = re.compile(r"^ *(?:data|SSND|riff|Riff size|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
RIFF_SIZE = re.compile(r"^RIFF : (\d+)", re.MULTILINE)


def is_data_truncated(parser_log: str) -> bool:
    """Return whether libsndfile's `parser_log` reports fewer bytes of samples than the header declares."""
    sizes = ((int(declared), int(available)) for declared, available in SIZE_MISMATCH.findall(parser_log))
    return any(
        available + 1 < declared and not UNKNOWN_WAV_BYTES <= declared < RIFF_SIZE_MODULUS
        for declared, available in sizes
    )


def _is_metadata_or_padding(file: BinaryIO, byte_count: int) -> bool:
    """Classify the `byte_count` bytes from the file's position to its end."""
    header = file.read(8)
    is_chunk = re.match(rb"[\w ]{4}", header) and int.from_bytes(header[4:], "little") <= byte_count
    if byte_count < 8 or is_chunk or header.startswith(TAG_SIGNATURES):
        return True
    return not any(header) and not any(block.strip(b"\0") for block in iter(lambda: file.read(1 << 16), b""))


def find_undeclared_wav_data(path: Path, parser_log: str) -> range | None:
    """Return the byte range of the samples of a WAV file that has more than it declares, and None for any other.

    A recorder that loses power leaves an outdated size, and a size above 4 GiB overflows its 32 bits.
    """
    file_size = os.stat(path).st_size
    if not (riff_size := RIFF_SIZE.search(parser_log)):
        return None
    if file_size <= int(riff_size[1]) + 8 and "\ndata : 0\n" not in parser_log:
        return None
    with path.open("rb") as file:
        file.seek(12)
        while len(header := file.read(8)) == 8:
            declared_size, offset = int.from_bytes(header[4:], "little"), file.tell()
            if header[:4] == b"data":
                break
            file.seek(offset + declared_size + declared_size % 2)
        else:
            return None
        available_size = file_size - offset
        size = declared_size + max(0, available_size - declared_size) // RIFF_SIZE_MODULUS * RIFF_SIZE_MODULUS
        file.seek(offset + size + size % 2)
        if not _is_metadata_or_padding(file, file_size - file.tell()):
            size = available_size
    return range(offset, offset + size) if size > declared_size else None


def inspect_ogg_pages(path: Path) -> tuple[bool, bool]:
    """Return whether an Ogg file is truncated, and whether it chains several streams."""
    with path.open("rb") as file:
        first_header = file.read(OGG_HEADER_BYTES)
        file.seek(max(0, file.seek(0, os.SEEK_END) - OGG_MAX_PAGE_BYTES))
        tail = file.read()
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    if len(page) < OGG_HEADER_BYTES:
        return True, False
    body_offset = OGG_HEADER_BYTES + page[26]
    is_complete = len(page) >= body_offset + sum(page[OGG_HEADER_BYTES:body_offset])
    serial_number = slice(14, 18)
    return not (is_complete and page[5] & OGG_END_OF_STREAM), page[serial_number] != first_header[serial_number]
