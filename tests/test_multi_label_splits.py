"""Folds, label budgets and validation sets of multi-label datasets."""

from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from semibreve import Clip, Event, SemibreveError
from semibreve.data.clip_index import ClipIndex
from semibreve.data.splits.budgets import Budget, SplitSettings
from semibreve.data.splits.folds import Partition, SharedAudio, assign_partitions, get_fold_numbers
from semibreve.features.config import Frontend
from semibreve.features.store import MULTI_LABEL, UNLABELLED, FeatureStore
from semibreve.features.targets import list_classes, make_targets
from semibreve.tracks.tagging.splits import make_split

FRONTEND = Frontend(8000, 8000, 16, 256, 128, 1, -80, window_hop=4000)
FREQUENCIES = {"common": 0.5, "frequent": 0.3, "occasional": 0.15}
SEEDS = st.integers(0, 10_000)


def make_store(seed, group_count=None, clip_count=100):
    """Five clips have the class `rare`, and the last ten are unlabelled."""
    generator = np.random.default_rng(seed)
    clips = []
    for index in range(clip_count + 10):
        labels = [name for name, frequency in FREQUENCIES.items() if generator.random() < frequency]
        labels += ["rare"] if index < 5 else []
        group = f"site{index % group_count}" if group_count else None
        clips.append(
            Clip(Path(f"{index}.wav"), None, group=group, labels=tuple(labels) if index < clip_count else None)
        )
    clips = [clips[index] for index in generator.permutation(len(clips))]
    digests = [clip.path.stem for clip in clips]
    clip_index = ClipIndex(clips, digests, [], "", [])
    folds = assign_partitions(
        clip_index, get_fold_numbers(clip_index), SharedAudio(digests, digests), is_official=False
    )
    classes = list_classes(clips)
    targets = make_targets(clips, classes, [1] * len(clips), [1] * len(clips), FRONTEND)
    labels = np.array([MULTI_LABEL if clip.is_labelled else UNLABELLED for clip in clips])
    indices = np.arange(len(clips) + 1)
    return FeatureStore(Path(), FRONTEND, classes, labels, indices[:-1], indices, folds, targets=targets), clips


def get_split(store, budget, seed=0, validation=0, pool_skew=1):
    return make_split(store, Budget.parse(budget), 1, seed, SplitSettings(validation, pool_skew, 0))


def count_classes(clips, indices):
    return Counter(name for index in indices for name in clips[index].labels or ["none"])


@given(SEEDS, st.sampled_from([None, 10, 20]))
def test_folds_keep_groups_whole_and_spread_a_rare_class(seed, group_count):
    store, clips = make_store(seed, group_count)
    is_test = store.folds.partitions == Partition.TEST
    assert is_test.sum(0).tolist() == [int(clip.is_labelled) for clip in clips]
    for partitions, test_mask in zip(store.folds.partitions, is_test, strict=True):
        assert count_classes(clips, np.flatnonzero(test_mask))["rare"] == 1
        assert 10 <= test_mask.sum() <= 30
        test_groups = {clips[index].group for index in np.flatnonzero(test_mask)} - {None}
        assert not test_groups & {clips[index].group for index in np.flatnonzero(partitions == Partition.TRAIN)}


@given(SEEDS)
def test_budgets_are_nested_and_have_their_stated_size(seed):
    store, clips = make_store(seed)
    everything = get_split(store, "100%", seed)
    totals = count_classes(clips, everything.labelled)
    assert not any(clips[index].is_labelled for index in everything.unlabelled)
    percentages = [get_split(store, f"{amount}%", seed) for amount in (1, 10, 25, 50)]
    counts = [get_split(store, f"{amount}/class", seed) for amount in (1, 2, 6)]
    for splits in (percentages, counts):
        for smaller, larger in pairwise([*splits, everything]):
            assert set(smaller.labelled) <= set(larger.labelled)
            assert sorted([*smaller.labelled, *smaller.unlabelled]) == sorted([*larger.labelled, *larger.unlabelled])
    assert count_classes(clips, percentages[0].labelled).keys() == totals.keys()
    for amount, split in zip((10, 25, 50), percentages[1:], strict=True):
        assert len(split.labelled) == pytest.approx(amount * len(everything.labelled) / 100, abs=0.5)
    for amount, split in zip((1, 2, 6), counts, strict=True):
        selected = count_classes(clips, split.labelled)
        assert all(selected[name] >= min(amount, total) for name, total in totals.items())
        assert len(split.labelled) <= amount * len(totals)


def test_each_seed_labels_other_clips():
    store, _ = make_store(0)
    assert len({tuple(get_split(store, "10%", seed).labelled) for seed in range(3)}) == 3


@given(SEEDS, st.sampled_from([None, 20]))
def test_validation_holds_out_whole_groups_and_leaves_each_class_in_training(seed, group_count):
    store, clips = make_store(seed, group_count)
    split = get_split(store, "100%", validation=0.25)
    assert 0.1 <= len(split.validation) / (len(split.validation) + len(split.labelled)) <= 0.4
    assert count_classes(clips, split.labelled).keys() >= set(store.classes)
    held_out = {clips[index].group or index for index in split.validation}
    assert not held_out & {clips[index].group or index for index in [*split.labelled, *split.unlabelled, *split.test]}


def test_pool_skew_is_refused():
    with pytest.raises(SemibreveError, match="pool_skew=4 need one class per clip"):
        get_split(make_store(0)[0], "10%", pool_skew=4)


@pytest.mark.parametrize("site_count", [2, 3])
def test_reviewed_segments_of_another_site_are_never_a_whole_test_fold(site_count):
    events = (Event("owl", 1, 2),)
    clips = [
        Clip(Path(f"{site}-{index}.wav"), None, group=f"site{site}", labels=("owl",), events=events)
        for site in range(site_count)
        for index in range(3)
    ]
    clips += [Clip(Path(f"{index}.wav"), None, group="new", start=5, end=6, labels=("owl",)) for index in range(4)]
    digests = [clip.path.stem for clip in clips]
    clip_index = ClipIndex(clips, digests, [], "", [])
    fold_numbers = get_fold_numbers(clip_index)
    folds = assign_partitions(clip_index, fold_numbers, SharedAudio(digests, digests), is_official=False)
    assert (folds.partitions[:, :-4] == Partition.TEST).sum(1).tolist() == [3] * site_count
