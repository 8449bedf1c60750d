"""Speech from speechocean762, to be mixed with ESC-10's sounds, coloured noise and babble.

Training, validation and test share no speaker and no noise recording.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from semibreve import Clip, Corpus, Part, Speech

# The measures of speech quality are slow to compute, so only this many utterances per speaker are scored.
SENTENCES = {"validation": 5, "test": 2}


class NoisySpeech(Corpus):
    title = "Noisy speech (speechocean762 with ESC-10)"
    licence = "CC BY 4.0 (speech) and CC BY 3.0 (noise)"
    is_public = True
    citation = (
        'Speech: J. Zhang et al., "speechocean762", Interspeech 2021. Noise: K. J. Piczak, "ESC: Dataset for '
        'Environmental Sound Classification", ACM Multimedia 2015, and the recordists that ESC-10 names.'
    )
    parts = ["speechocean762", "esc10"]
    sizes = {"train": 2_180, "validation": 80, "test": 250}
    offers = ["noise", "clean", "text"]
    shareable = True

    def combine(self, *parts: Sequence[Clip]) -> Iterator[Clip]:
        sentences, sounds = parts
        taken = Counter[str | None]()
        for clip in sorted(sentences, key=lambda clip: clip.path.stem):
            taken[clip.group] += 1
            if clip.split == "train" or taken[clip.group] <= SENTENCES[str(clip.split)]:
                yield clip
        for clip in sounds:
            split: Part = "test" if clip.fold == 5 else "validation" if clip.fold == 4 else "train"
            yield replace(clip, label=None, fold=None, split=split, speech=Speech(is_noise=True))
