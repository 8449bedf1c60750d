"""ESC-10: 400 environmental recordings in 10 classes and 5 official folds."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from semibreve import Archive, Clip, Corpus

CLASSES = [
    *("Dog bark", "Rain", "Sea waves", "Baby cry", "Clock tick"),
    *("Person sneeze", "Helicopter", "Chainsaw", "Rooster", "Fire crackling"),
]
CLIPS_PER_CLASS_AND_FOLD = 8


class ESC10(Corpus):
    title = "ESC-10"
    licence = "CC BY 3.0"
    is_public = True
    citation = 'K. J. Piczak, "ESC: Dataset for Environmental Sound Classification", ACM Multimedia 2015.'
    folders = ["ESC-10", "ESC-10-master"]
    # GitHub may repack a commit, so the content is checked instead of the archive's bytes.
    archive = Archive("https://github.com/karolpiczak/ESC-10/archive/553c8f1743b9dba6b282e1323c3ca8fa76923448.zip")
    content = "3f88648d46d25954"
    sizes = dict.fromkeys(range(1, 6), 80)
    sample_rate = 44_100
    clip_seconds = 5.0
    development = True

    def clips(self, root: Path) -> Iterator[Clip]:
        """A file name such as `1-100032-A.ogg` encodes the fold, the source recording and the take."""
        for number, label in enumerate(CLASSES, 1):
            for path in (root / f"{number:03} - {label}").glob("[1-5]-*.ogg"):
                yield Clip(path, label, fold=int(path.name[0]))

    def shortfall(self, clips: Sequence[Clip]) -> list[str]:
        found = Counter((clip.label, clip.fold) for clip in clips)
        return [
            f"{label} has {found[label, fold]} clips in fold {fold}, not {CLIPS_PER_CLASS_AND_FOLD}"
            for label in CLASSES
            for fold in self.sizes
            if found[label, fold] != CLIPS_PER_CLASS_AND_FOLD
        ]
