"""SPRSound: children's lung sounds with timed events. No patient is in two splits.

A `Normal` event is a breath without an adventitious sound, so it is background. A `Poor Quality` record has no event
annotation, so it is no negative example: it is unlabelled in training, and is not scored.
"""

import json
from collections.abc import Iterator
from pathlib import Path

from semibreve import Archive, Clip, Corpus, Event, Part

#: Each split's annotations and audio. 2022's intra-subject test set shares patients with training, and is not used.
DIRECTORIES: dict[Part, tuple[str, str]] = {
    "train": ("BioCAS2022/train2022_json", "BioCAS2022/train2022_wav"),
    "validation": ("BioCAS2022/test2022_json/inter_test_json", "BioCAS2022/test2022_wav"),
    "test": ("BioCAS2023/test2023_json", "BioCAS2023/test2023_wav"),
}
#: `Wheeze+Crackle` does not say which kind of crackle, so the two kinds are one class.
CLASSES_BY_TYPE = {
    "Normal": [],
    "Rhonchi": ["Rhonchi"],
    "Wheeze": ["Wheeze"],
    "Stridor": ["Stridor"],
    "Coarse Crackle": ["Crackle"],
    "Fine Crackle": ["Crackle"],
    "Wheeze+Crackle": ["Wheeze", "Crackle"],
}


class SPRSound(Corpus):
    title = "SPRSound"
    licence = "CC BY 4.0"
    is_public = True
    citation = (
        'Q. Zhang et al., "SPRSound: Open-Source SJTU Paediatric Respiratory Sound Database", '
        "IEEE Transactions on Biomedical Circuits and Systems 16(5), 2022."
    )
    folders = ["SPRSound", "SPRSound-main"]
    # GitHub may repack a commit, so the content is checked instead of the archive's bytes.
    archive = Archive(
        "https://github.com/SJTU-YONGFU-RESEARCH-GRP/SPRSound/archive/bca1e51422a42a042441010081519610ef3845d0.zip"
    )
    content = "d33041f810f86eda"
    offers = ["classes", "multi_label", "events"]
    sizes = {"train": 1_949, "validation": 347, "test": 784}
    sample_rate = 8_000
    clip_seconds = 1.0
    evaluation = True

    def clips(self, root: Path) -> Iterator[Clip]:
        """A file name starts with the patient's number. Event times are in milliseconds."""
        for split, (annotation_directory, audio_directory) in DIRECTORIES.items():
            for path in sorted((root / annotation_directory).glob("[!.]*.json")):
                record = json.loads(path.read_bytes())
                events = tuple(
                    Event(name, float(event["start"]) / 1000, float(event["end"]) / 1000)
                    for event in record["event_annotation"]
                    for name in CLASSES_BY_TYPE[event["type"]]
                )
                is_annotated = record["record_annotation"] != "Poor Quality"
                patient = path.name.partition("_")[0]
                # A few test files lack the number, so their patients may be in the training set.
                if patient and (is_annotated or split == "train"):
                    yield Clip(
                        root / audio_directory / f"{path.stem}.wav",
                        None,
                        split=split,
                        group=patient,
                        events=events if is_annotated else None,
                    )
