"""The recipe settings that a sweep may tune on a validation split."""

from semibreve.core.config import Settings

#: Optimiser and regularisation settings. Those of the data, the network and the schedule's length define a table.
TUNABLE_SETTINGS = frozenset(
    {
        "averaging",
        "batch_size",
        "encoder_learning_rate",
        "gradient_limit",
        "label_smoothing",
        "learning_rate",
        "mixup",
        "optimizer",
        "unlabelled_ratio",
        "warm_up",
        "weight_decay",
    }
)


def get_table_changes(recipe_changes: Settings, settings: Settings) -> Settings:
    """Return the `recipe_changes` that define a table: all of them, or the untunable ones if `validation` is set."""
    if not settings.get("validation"):
        return recipe_changes
    return {name: value for name, value in recipe_changes.items() if name not in TUNABLE_SETTINGS}
