"""VoiceBank+DEMAND: 12,396 pairs of noisy and clean sentences, with two test speakers and held-out test noises."""

from collections.abc import Iterator
from pathlib import Path

from semibreve import Archive, Clip, Corpus, Lexicon, Part, Speech, words_of

BITSTREAMS_URL = "https://datashare.ed.ac.uk/server/api/core/bitstreams"
# The bitstream UUID and the SHA-256 of each zip file.
ARCHIVES = {
    "clean_testset_wav": (
        "dec213d3-bf57-4777-9663-c24bdce92d5e",
        "b60bfc2b9df38466d8eb45057c087c6e5dee196c67a0ed7bca628ae2a8611c4e",
    ),
    "noisy_testset_wav": (
        "13c1bfbf-14a6-41db-9b41-8f7310f01ad5",
        "ba4a893f45b627f15209ba30ab584dd495b3680cd6f216dd08d143a257611993",
    ),
    "testset_txt": (
        "09e12592-879e-4749-bf6d-e34cf0d1ddf6",
        "b31edb40b39c8ddc99eda13ea038f51be3065a8b70272c8051ffc2c4294cf1d3",
    ),
    "clean_trainset_28spk_wav": (
        "245452b6-6235-44b6-a6f9-e7eb19797769",
        "dbb13b9ffe752c58764d75de272706a2b467744f33455cec6deb2b12ca01df66",
    ),
    "noisy_trainset_28spk_wav": (
        "ecb5a102-bb00-46d3-8af5-40c79823b837",
        "a656af041f5a8931b02077331281c2b82ebc35b38dc83ff92935015bcd7920b4",
    ),
    "trainset_28spk_txt": (
        "fb55b5de-c2db-4451-ac0a-134e98011ffa",
        "5ec7d6ef99b78a7d039f1ecd6db7d0d5b660877b464de15e1d75de6425fbf3f8",
    ),
}
VALIDATION_SPEAKERS = {"p226", "p287"}


class VoiceBank(Corpus):
    title = "VoiceBank+DEMAND"
    licence = "CC BY 4.0"
    is_public = True
    citation = (
        'C. Valentini-Botinhao, "Noisy speech database for training speech enhancement algorithms and TTS models", '
        "University of Edinburgh, 2017."
    )
    folders = ["voicebank"]
    archive = [Archive(f"{BITSTREAMS_URL}/{uuid}/content", f"sha256:{sha256}") for uuid, sha256 in ARCHIVES.values()]
    sizes = {"train": 11_572, "test": 824}
    offers = ["noise", "clean", "text"]
    lossless = shareable = True

    def clips(self, root: Path) -> Iterator[Clip]:
        """An utterance without a transcript, or with an out-of-vocabulary word, has empty `words`."""
        lexicon = Lexicon()
        for part in ("testset", "trainset_28spk"):
            for path in (root / f"noisy_{part}_wav").glob("p*_*.wav"):
                speaker, transcript = path.stem.partition("_")[0], root / f"{part}_txt" / f"{path.stem}.txt"
                words = words_of(transcript.read_text("latin-1")) if transcript.exists() else ()
                words = words if all(map(lexicon.choices, words)) else ()
                speech = Speech(root / f"clean_{part}_wav" / path.name, words, lexicon.pronounce(words, ""))
                split: Part = (
                    "test" if part == "testset" else "validation" if speaker in VALIDATION_SPEAKERS else "train"
                )
                yield Clip(path, None, split=split, group=speaker, speech=speech)
