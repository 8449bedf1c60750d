"""The Free Spoken Digit Dataset: 3,000 digits by six speakers.

Its official test set shares every speaker with training, so each of our six folds holds out one speaker instead.
"""

from collections.abc import Iterator
from itertools import product
from pathlib import Path

from semibreve import Archive, Clip, Corpus

SPEAKERS = ["george", "jackson", "lucas", "nicolas", "theo", "yweweler"]
COMMIT = "d6938f9bf1545aa66d8489fc9f1385a7abd64282"


class FreeSpokenDigits(Corpus):
    title = "Free Spoken Digit Dataset"
    licence = "CC BY-SA 4.0"
    is_public = True
    citation = (
        "Z. Jackson and contributors, Free Spoken Digit Dataset, github.com/Jakobovski/free-spoken-digit-dataset."
    )
    folders = ["free-spoken-digit-dataset", "free-spoken-digit-dataset-master"]
    archive = Archive(f"https://github.com/Jakobovski/free-spoken-digit-dataset/archive/{COMMIT}.zip")
    content = "0d012ba4240e72df"
    sizes = dict.fromkeys(range(1, 7), 500)
    sample_rate = 8_000
    clip_seconds = 1.0
    # The same STFT window and hop durations as the paper uses for Speech Commands, at half the sample rate.
    recipes = {"paper": {"fft": 1024, "hop": 256}}
    development = True

    def clips(self, root: Path) -> Iterator[Clip]:
        for (fold, speaker), digit, take in product(enumerate(SPEAKERS, 1), range(10), range(50)):
            yield Clip(root / "recordings" / f"{digit}_{speaker}_{take}.wav", str(digit), fold=fold, group=speaker)
