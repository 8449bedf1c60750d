"""speechocean762: 5,000 English sentences read by 250 learners, half of them children, with a rating for each phone."""

import json
from collections.abc import Iterator
from pathlib import Path

from semibreve import Archive, Clip, Corpus, Part, Speech, without_stress, words_of

# Raters gave each phone a score from 0 to 2. A sentence is misread if any phone's mean score is below this.
MISPRONOUNCED = 0.5
VALIDATION_EVERY, ADULT_AGE = 8, 18


def table(path: Path) -> dict[str, str]:
    return dict(line.strip().split(maxsplit=1) for line in path.read_text("utf-8").splitlines() if line.strip())


class Speechocean762(Corpus):
    title = "speechocean762"
    licence = "CC BY 4.0"
    is_public = True
    citation = (
        'J. Zhang et al., "speechocean762: An Open-Source Non-native English Speech Corpus For Pronunciation '
        "Assessment\", Interspeech 2021. Its phones were scored by the corpus's five raters."
    )
    folders = ["speechocean762"]
    archive = Archive(
        "https://www.openslr.org/resources/101/speechocean762.tar.gz",
        "sha256:876c34b828c2ebcc35ba2ff1ba5947d50e6b0162fc4a4af91db0942422b3bdd5",
    )
    sizes = {"train": 2_180, "validation": 320, "test": 2_500}
    offers = ["text"]
    lossless = shareable = True

    def clips(self, root: Path) -> Iterator[Clip]:
        """Every eighth training speaker, in order of age, is held out for validation."""
        scores = json.loads((root / "resource" / "scores.json").read_bytes())
        for part in ("train", "test"):
            files, speakers, ages = (table(root / part / name) for name in ("wav.scp", "utt2spk", "spk2age"))
            by_age = sorted(ages, key=lambda speaker: (int(ages[speaker]), speaker))
            held = by_age[VALIDATION_EVERY // 2 :: VALIDATION_EVERY]
            for name, file in files.items():
                words, speaker = scores[name]["words"], speakers[name]
                # Some releases give a word's phones as one string.
                phones = [w["phones"].split() if isinstance(w["phones"], str) else w["phones"] for w in words]
                ratings = tuple(float(rating) for word in words for rating in word["phones-accuracy"])
                speech = Speech(
                    words=tuple("".join(words_of(word["text"])) for word in words),
                    phones=tuple(map(without_stress, phones)),
                    ratings=ratings,
                    is_misread=min(ratings) < MISPRONOUNCED,
                    is_child=int(ages[speaker]) < ADULT_AGE,
                )
                split: Part = "test" if part == "test" else "validation" if speaker in held else "train"
                yield Clip(root / file, None, split=split, group=speaker, speech=speech)
