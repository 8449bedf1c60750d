"""Training, validation and test splits for the speech tracks."""

from pathlib import Path

import numpy as np

from semibreve.data.splits.budgets import Budget
from semibreve.data.splits.folds import Partition
from semibreve.data.splits.split import Split, shuffle_by_content
from semibreve.features.speech_store import SpeechStore
from semibreve.tracks.base import Splitter


def make_speech_split(store: SpeechStore, budget: Budget, fold: int | None, seed: int) -> Split:
    """Keep the `budget` percentage of the training utterances. With `fold=None`, they include the test utterances."""
    training, validation, test = (
        store.get_partition_indices(partition) for partition in (Partition.TRAIN, Partition.VALIDATION, Partition.TEST)
    )
    if fold is None:
        training = np.union1d(training, test)
        test = test[:0]
    labelled = shuffle_by_content(store.clip_ids, training, f"{fold} {seed}")[: budget.count_labelled(len(training))]
    empty = labelled[:0]
    return Split(labelled=np.sort(labelled), unlabelled=empty, validation=validation, test=test, classes=empty)


def load_splitter(features_directory: Path) -> Splitter:
    """Load the store once, and return `make_speech_split` bound to it."""
    store = SpeechStore.load(features_directory)
    return lambda budget, fold, seed, _: make_speech_split(store, budget, fold, seed)
