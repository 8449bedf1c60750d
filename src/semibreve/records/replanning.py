"""From a record back to a run."""

from collections.abc import Mapping

from semibreve.data.dataset import open_dataset
from semibreve.data.splits.budgets import Budget
from semibreve.planning.method_spec import read_method
from semibreve.planning.recipes import read_recipe
from semibreve.planning.resolution import DatasetOpener, make_run_config
from semibreve.planning.run_config import Run
from semibreve.records.schema import Record


def plan_record(record: Record, overrides: Mapping[str, str], opener: DatasetOpener = open_dataset) -> Run:
    """Plan the run of `record` with the current code, defaults and data, so its key may differ from the record's."""
    dataset = opener(record.data.origin, record.track_spec.data.reader)
    settings = {**record.recipe_changes, **record.method_changes, **overrides}
    recipe = read_recipe(record.recipe, record.track)
    config = make_run_config(dataset, recipe, read_method(record.method), settings, opener)
    return Run(config, Budget.parse(record.labels), record.fold, record.seed)
