"""UrbanSound8K: 8,732 city sounds of up to 4 s, in 10 imbalanced classes and 10 official folds."""

import csv
from collections.abc import Iterator
from pathlib import Path

from semibreve import Archive, Clip, Corpus


class UrbanSound8K(Corpus):
    title = "UrbanSound8K"
    licence = "Creative Commons, for non-commercial use"
    is_public = True
    citation = (
        'J. Salamon, C. Jacoby and J. P. Bello, "A Dataset and Taxonomy for Urban Sound Research", ACM Multimedia 2014.'
    )
    folders = ["UrbanSound8K"]
    archive = Archive(
        "https://zenodo.org/records/1203745/files/UrbanSound8K.tar.gz", "md5:9aa69802bbf37fb986f71ec1483a196e"
    )
    sizes = dict(enumerate([873, 888, 925, 990, 936, 823, 838, 806, 816, 837], 1))
    sample_rate = 22_050
    clip_seconds = 4.0
    evaluation = True

    def clips(self, root: Path) -> Iterator[Clip]:
        """The metadata's `start` and `end` refer to the source recording: the files are already segmented."""
        with (root / "metadata" / "UrbanSound8K.csv").open(encoding="utf-8-sig", newline="") as table:
            for row in csv.DictReader(table):
                path = root / "audio" / f"fold{row['fold']}" / row["slice_file_name"]
                yield Clip(path, row["class"], fold=int(row["fold"]), group=row["fsID"])
