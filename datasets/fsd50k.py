"""FSD50K: 51,197 Freesound clips with clip-level labels of 200 classes, and the official split.

Its audio is published as multi-part zip files, which are not downloaded: see docs/datasets.md.
"""

import csv
from collections.abc import Iterator
from pathlib import Path

from semibreve import Clip, Corpus, Part

SPLITS: dict[str, Part] = {"train": "train", "val": "validation", "eval": "test"}


class FSD50K(Corpus):
    title = "FSD50K"
    licence = "CC BY 4.0; each clip has its own Creative Commons licence, some non-commercial"
    is_public = True
    citation = 'E. Fonseca et al., "FSD50K: an Open Dataset of Human-Labeled Sound Events", arXiv:2010.00475, 2020.'
    folders = ["FSD50K"]
    offers = ["classes", "multi_label"]
    lossless = True
    sizes = {"train": 36_796, "validation": 4_170, "test": 10_231}
    sample_rate = 44_100
    clip_seconds = 5.0
    evaluation = True

    def clips(self, root: Path) -> Iterator[Clip]:
        for subset in ("dev", "eval"):
            with (root / "FSD50K.ground_truth" / f"{subset}.csv").open(newline="", encoding="utf-8") as file:
                for row in csv.DictReader(file):
                    yield Clip(
                        root / f"FSD50K.{subset}_audio" / f"{row['fname']}.wav",
                        None,
                        split=SPLITS[row["split"] if subset == "dev" else subset],
                        labels=tuple(row["labels"].split(",")),
                    )
