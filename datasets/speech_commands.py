"""Speech Commands v0.02: 105,829 utterances of 35 words, with the official validation and test lists."""

from collections.abc import Iterator
from pathlib import Path

from semibreve import Archive, Clip, Corpus

WORDS = """
    backward bed bird cat dog down eight five follow forward four go happy house learn left marvin nine no off on one
    right seven sheila six stop three tree two up visual wow yes zero
""".split()


class SpeechCommands(Corpus):
    title = "Speech Commands"
    licence = "CC BY 4.0"
    is_public = True
    citation = 'P. Warden, "Speech Commands: A Dataset for Limited-Vocabulary Speech Recognition", 2018.'
    folders = ["speech_commands_v0.02", "SpeechCommands/speech_commands_v0.02"]
    archive = Archive(
        "https://storage.googleapis.com/download.tensorflow.org/data/speech_commands_v0.02.tar.gz",
        "sha256:af14739ee7dc311471de98f5f9d2c9191b18aedfe957f4a6ff791c709868ff58",
    )
    sizes = {"train": 84_843, "validation": 9_981, "test": 11_005}
    sample_rate = 16_000
    clip_seconds = 1.0
    evaluation = True

    def clips(self, root: Path) -> Iterator[Clip]:
        """Files in neither list form the training split. A file name starts with its speaker ID."""
        validation, test = (set((root / f"{name}_list.txt").read_text().split()) for name in ("validation", "testing"))
        present = {f"{word}/{path.name}" for word in WORDS for path in (root / word).glob("[!.]*.wav")}
        for name in sorted(present | validation | test):
            word, _, file = name.partition("/")
            yield Clip(
                root / name,
                word,
                split="test" if name in test else "validation" if name in validation else "train",
                group=file.partition("_")[0],
            )
