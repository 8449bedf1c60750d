"""`semibreve inspect` for a speech dataset."""

import tempfile
from pathlib import Path

from semibreve.core.config import Settings
from semibreve.core.formatting import format_table
from semibreve.data.copies import VERIFICATION_NOTES
from semibreve.data.dataset import Dataset
from semibreve.data.manifests.reader import format_column_mapping
from semibreve.data.manifests.speech import SPEECH_FORMAT
from semibreve.data.splits.folds import Partition
from semibreve.features.speech_extraction import prepare_speech
from semibreve.features.speech_store import SAMPLE_RATE, SpeechStore


def _format_splits(dataset: Dataset, settings: Settings) -> str:
    with tempfile.TemporaryDirectory() as directory:
        prepare_speech(dataset, settings, Path(directory))
        store = SpeechStore.load(Path(directory))
    rows = [["Split", "Utterances", "Minutes", "Speakers", "With clean", "With text", "Misread", "Noises"]]
    for partition in (Partition.TRAIN, Partition.VALIDATION, Partition.TEST):
        utterances = store.get_utterances(store.get_partition_indices(partition))
        counts = [
            len(utterances),
            sum(utterance.sample_count for utterance in utterances) // SAMPLE_RATE // 60,
            len({utterance.speaker for utterance in utterances} - {""}),
            sum(utterance.has_clean for utterance in utterances),
            sum(bool(utterance.words) for utterance in utterances),
            sum(bool(utterance.is_misread) for utterance in utterances),
            len(store.get_partition_indices(partition, noise=True)),
        ]
        rows.append([partition.name.capitalize(), *(f"{count:,}" for count in counts)])
    return format_table(rows)


def print_report(dataset: Dataset, settings: Settings) -> None:
    """Prepare the dataset in a temporary directory, and print the size of each split."""
    if dataset.source == "user":
        print(format_column_mapping(Path(dataset.origin), SPEECH_FORMAT))
    print(
        *filter(None, [VERIFICATION_NOTES.get(dataset.verification or "")]),
        "",
        _format_splits(dataset, settings),
        sep="\n",
    )
