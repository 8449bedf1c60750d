"""ESC-50: 2,000 environmental recordings in 50 classes and 5 official folds."""

import csv
from collections.abc import Iterator
from pathlib import Path

from semibreve import Archive, Clip, Corpus


class ESC50(Corpus):
    title = "ESC-50"
    licence = "CC BY-NC 3.0"
    is_public = True
    citation = 'K. J. Piczak, "ESC: Dataset for Environmental Sound Classification", ACM Multimedia 2015.'
    folders = ["ESC-50", "ESC-50-master"]
    # GitHub may repack a commit, so the metadata CSV is checked instead of the archive's bytes.
    archive = Archive(
        "https://github.com/karolpiczak/ESC-50/archive/33c8ce9eb2cf0b1c2f8bcf322eb349b6be34dbb6.zip",
        members={"meta/esc50.csv": "sha256:ca660da60191a97de289983a05821c9382d852a38a2ba8428980816b68cf6246"},
    )
    sizes = dict.fromkeys(range(1, 6), 400)
    sample_rate = 44_100
    clip_seconds = 5.0
    evaluation = True

    def clips(self, root: Path) -> Iterator[Clip]:
        with (root / "meta" / "esc50.csv").open(encoding="utf-8-sig", newline="") as table:
            for row in csv.DictReader(table):
                path = root / "audio" / row["filename"]
                yield Clip(path, row["category"], fold=int(row["fold"]), group=row["src_file"])
