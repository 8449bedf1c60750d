"""Labelled, unlabelled, validation and test splits for tagging."""

import logging
import math
from collections import Counter
from pathlib import Path

import numpy as np

from semibreve.core.config import build_dataclass
from semibreve.core.errors import SemibreveError
from semibreve.core.fs import hash_json
from semibreve.core.grouping import group_by
from semibreve.data.splits.budgets import Budget, SplitSettings
from semibreve.data.splits.folds import Partition
from semibreve.data.splits.split import Split, shuffle_by_content
from semibreve.data.splits.stratification import select_labelled
from semibreve.features.store import PRESENT, UNLABELLED, FeatureStore
from semibreve.tracks.base import Splitter

log = logging.getLogger(__name__)


#: The stratum of the labelled clips without a class.
NO_CLASS_STRATUM = -1


def _get_strata(store: FeatureStore, clip_indices: np.ndarray) -> list[list[int]]:
    """Return the class indices of each of the labelled clips at `clip_indices`."""
    if not store.targets:
        return [[label] for label in store.labels[clip_indices].tolist()]
    is_present = store.targets.clip_targets[clip_indices] == PRESENT
    return [np.flatnonzero(row).tolist() or [NO_CLASS_STRATUM] for row in is_present]


def _select_task_classes(store: FeatureStore, outside_fraction: float) -> np.ndarray:
    """Return the sorted indices of the in-distribution classes, which are the same for every fold and seed."""
    class_count = len(store.classes) - math.ceil(outside_fraction * len(store.classes) - 1e-9)
    if class_count < 2:
        raise SemibreveError(
            f"outside_classes={outside_fraction:g} leaves fewer than two of the {len(store.classes)} classes."
        )
    return np.sort(np.argsort([hash_json("outside", name) for name in store.classes])[:class_count])


def _check_budget(budget: Budget, fold: int | None, class_sizes: dict[str, int]) -> None:
    if not any(class_sizes.values()):
        raise SemibreveError(f"Fold {fold} has no training clip of the task's classes.")
    if not budget.is_percentage:
        if budget.amount > (max_size := max(class_sizes.values())):
            raise SemibreveError(f"{budget} is too many: fold {fold}'s largest class has {max_size} training clips.")
        if small_classes := [name for name, size in class_sizes.items() if size < budget.amount]:
            log.warning(
                "Fold %s has fewer than %s for %s, so all their training clips are labelled.",
                fold,
                budget,
                ", ".join(small_classes),
            )


def _hold_out_validation(
    store: FeatureStore, clip_indices: np.ndarray, fold: int | None, fraction: float
) -> np.ndarray:
    """Select whole groups and recordings of `clip_indices`, as near to `fraction` of each class as possible."""
    strata = dict(zip(clip_indices.tolist(), _get_strata(store, clip_indices), strict=True))
    component_codes = store.folds.relations.components.tolist()
    components = group_by(
        shuffle_by_content(store.clip_ids, clip_indices, f"validation {fold}").tolist(), component_codes.__getitem__
    ).values()
    remaining_counts = Counter(label for labels in strata.values() for label in labels)
    deficits = {label: math.ceil(fraction * count) for label, count in remaining_counts.items()}
    selected: list[int] = []
    oversized_components = []
    for component in components:
        class_counts = Counter(label for index in component for label in strata[index])
        if any(count >= remaining_counts[label] for label, count in class_counts.items()):
            continue
        if sum(abs(deficits[label] - count) - abs(deficits[label]) for label, count in class_counts.items()) >= 0:
            if class_counts.keys() != {NO_CLASS_STRATUM}:
                oversized_components.append(component)
            continue
        selected += component
        for label, count in class_counts.items():
            remaining_counts[label] -= count
            deficits[label] -= count
    if any(strata[index] != [NO_CLASS_STRATUM] for index in selected):
        return np.sort(selected)
    if not oversized_components:
        raise SemibreveError(
            f"validation={fraction:g} cannot be held out of fold {fold}: each group or recording among its training "
            "clips contains all the clips of some class. Add groups, or give the manifest a `split` column."
        )
    return np.sort(selected + min(oversized_components, key=len))


def _apply_multi_label_budget(
    store: FeatureStore, training: np.ndarray, budget: Budget, fold: int | None, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labelled and the unlabelled ones of the clips at `training`."""
    candidates = shuffle_by_content(store.clip_ids, training[store.labels[training] != UNLABELLED], f"{fold} {seed}")
    strata = _get_strata(store, candidates)
    class_sizes = Counter(label for labels in strata for label in labels)
    _check_budget(budget, fold, {name: class_sizes[label] for label, name in enumerate(store.classes)})
    labelled = np.sort(candidates[select_labelled(strata, budget)])
    return labelled, np.setdiff1d(training, labelled)


def make_split(store: FeatureStore, budget: Budget, fold: int | None, seed: int, settings: SplitSettings) -> Split:
    """Return the split of `store` for one run. With `fold=None`, every clip is a training clip.

    Each class's clips are shuffled by `fold` and `seed` alone, so a smaller `budget` is a subset of a larger one.
    """
    partitions = (
        np.full(len(store.labels), Partition.TRAIN)
        if fold is None
        else store.folds.partitions[store.folds.numbers.index(fold)]
    )
    if store.targets:
        if settings.outside_classes or settings.pool_skew != 1:
            raise SemibreveError(
                f"outside_classes={settings.outside_classes:g} and pool_skew={settings.pool_skew:g} need one class per "
                "clip. For a multi-label dataset, leave them at 0 and 1."
            )
        classes = np.arange(len(store.classes))
        is_in_task = store.labels != UNLABELLED
    else:
        classes = _select_task_classes(store, settings.outside_classes)
        is_in_task = np.isin(store.labels, classes)
    training = np.flatnonzero(partitions == Partition.TRAIN)
    validation, test = (
        np.flatnonzero(is_in_task & (partitions == partition)) for partition in (Partition.VALIDATION, Partition.TEST)
    )
    if fold is not None and not len(test):
        raise SemibreveError(f"Fold {fold} has no test clip of the task's classes.")
    if settings.validation and not len(validation):
        validation = _hold_out_validation(store, training[is_in_task[training]], fold, settings.validation)
        # Whole components, so that their clips of classes outside the task leave the pool too.
        relations = store.folds.relations
        is_held_out = np.isin(relations.components, relations.components[validation])
        training = training[~(is_held_out | relations.find_leaks(is_held_out))[training]]
    if store.targets:
        return Split(*_apply_multi_label_budget(store, training, budget, fold, seed), validation, test, classes)
    indices_by_class = [training[store.labels[training] == label] for label in classes]
    _check_budget(
        budget,
        fold,
        {store.classes[label]: len(indices) for label, indices in zip(classes, indices_by_class, strict=True)},
    )
    ranks = np.argsort([hash_json("skew", fold, seed, store.classes[label]) for label in classes]) / (len(classes) - 1)
    labelled = []
    unlabelled = [training[~is_in_task[training]]]
    for indices, rank in zip(indices_by_class, ranks.tolist(), strict=True):
        labelled_indices, remaining_indices = np.split(
            shuffle_by_content(store.clip_ids, indices, f"{fold} {seed}"), [budget.count_labelled(len(indices))]
        )
        labelled.append(labelled_indices)
        unlabelled.append(remaining_indices[: round(len(remaining_indices) * settings.pool_skew**-rank)])
    return Split(np.sort(np.concatenate(labelled)), np.sort(np.concatenate(unlabelled)), validation, test, classes)


def load_splitter(features_directory: Path) -> Splitter:
    """Load the store once, and return `make_split` bound to it."""
    store = FeatureStore.load(features_directory)
    return lambda budget, fold, seed, settings: make_split(
        store, budget, fold, seed, build_dataclass(SplitSettings, settings)
    )
