"""From a stored tagging run back to its dataset, features and split."""

import json
from dataclasses import replace

import numpy as np

from semibreve.core.errors import SemibreveError
from semibreve.core.fs import hash_json
from semibreve.core.paths import RESULT
from semibreve.data.dataset import Dataset, DatasetReader, open_dataset
from semibreve.data.splits.split import Split
from semibreve.features.store import FeatureStore
from semibreve.pipeline import prepare_data
from semibreve.planning.resolution import plan_run
from semibreve.planning.run_config import Run
from semibreve.records.schema import Record
from semibreve.tracks.tagging.predictor import Tagger
from semibreve.tracks.tagging.reader import find_capabilities, read_clips

SPLIT_NAMES = ("labelled", "unlabelled", "validation", "test")


class IrreproducibleRunError(SemibreveError):
    """The current code gives other features or another split than a stored run had."""


def open_clips(name_or_path: str) -> Dataset:
    """Open a tagging dataset without the checks that training needs: it may have one class, or one recording."""
    return open_dataset(name_or_path, DatasetReader(read_clips, lambda index: ((), find_capabilities(index.clips))))


def plan_control_run(model: Tagger, origin: str | None = None) -> Run:
    """Plan the baseline run with `model`'s budget, fold, seed and recipe.

    It has the same features and split, and needs none of the user's plugins. `origin` overrides the dataset's path.
    """
    path = model.path.with_name(RESULT)
    try:
        record = json.loads(path.read_bytes())
        grid_point = {name: str(record[name]) for name in ("labels", "fold", "seed", "recipe")}
        origin = origin or record["data"]["origin"]
        return plan_run(origin, record["control"], **grid_point, settings=record["recipe_changes"])
    except (ValueError, KeyError, TypeError) as error:
        raise SemibreveError(f"{path} is not a valid run record: {error}") from None


def restore_data(model: Tagger, record: Record, origin: str | None = None) -> tuple[Run, FeatureStore, Split]:
    """Return a run on `record`'s data, with its features and split. They are prepared again if the cache is gone."""
    run = plan_control_run(model, origin)
    config = run.config
    if config.dataset.key != record.data.key:
        raise SemibreveError(
            f"{record.data.origin} has changed since the run was trained: its key is {config.dataset.key}, "
            f"not {record.data.key}. Restore its audio and labels, or train again."
        )
    # The recipe's defaults may have changed since, and may differ by method.
    run = replace(run, config=replace(config, settings={name: record.settings.get(name) for name in config.settings}))
    prepare_data(run)
    store = FeatureStore.load(run.config.features_directory)
    split = Split.load(run.split_path)
    split = replace(split, unlabelled=split.unlabelled[np.diff(store.offsets)[split.unlabelled] > 0])
    checks = {
        "features": store.frontend == model.stored.frontend,
        "labelled clips": hash_json(store.clip_ids[split.labelled].tolist()) == record.labelled_key,
        "split sizes": all(len(getattr(split, name)) == record.clips.get(name) for name in SPLIT_NAMES),
    }
    if mismatches := [name for name, is_equal in checks.items() if not is_equal]:
        raise IrreproducibleRunError(
            f"This version of Semibreve does not reproduce the {' or '.join(mismatches)} of {model.path.parent}. "
            "Train the run again, or use the version that trained it."
        )
    return run, store, split
