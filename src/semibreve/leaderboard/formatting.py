"""Formats scores, captions and warnings, identically for every output format."""

import shlex
from typing import NamedTuple

from semibreve.core.config import format_settings
from semibreve.core.formatting import format_count, format_duration
from semibreve.data.copies import VERIFICATION_NOTES
from semibreve.data.splits.budgets import ALL_LABELS, Budget
from semibreve.features.encoders import describe_encoder
from semibreve.leaderboard.cells import Cell
from semibreve.leaderboard.descriptions import load_descriptions
from semibreve.leaderboard.statistics import Difference
from semibreve.leaderboard.tables import Table
from semibreve.planning.recipes import get_bundled_protocol
from semibreve.records.pending import Backlog
from semibreve.records.schema import Record
from semibreve.tracks.metrics import ACCURACY, MetricSpec

MINUS = "\N{MINUS SIGN}"


def format_percent(fraction: float | None) -> str:
    return ACCURACY.format_value(fraction)


def format_budget(budget: str) -> str:
    """Spell out a label budget, as in "10% of the labels" or "4 labels per class"."""
    parsed = Budget.parse(budget)
    if parsed == ALL_LABELS:
        return "all labels"
    return (
        f"{budget} of the labels" if parsed.is_percentage else f"{format_count(int(parsed.amount), 'label')} per class"
    )


def format_score(cell: Cell) -> str:
    mean = cell.metric.format_value(cell.mean)
    return mean if cell.std is None else f"{mean} ± {cell.metric.format_value(cell.std)}"


class GainParts(NamedTuple):
    mean: str
    interval: str
    #: `better` or `worse` if the interval excludes zero, and otherwise empty.
    direction: str
    sort_value: float


def format_gain_parts(gain: Difference, metric: MetricSpec) -> GainParts:
    interval = "(no interval)"
    if bounds := gain.confidence_interval:
        interval = f"[{', '.join(metric.format_value(bound, '+') for bound in bounds)}]"
    direction = ""
    if gain.is_significant:
        direction = "better" if metric.sign * gain.mean > 0 else "worse"
    return GainParts(metric.format_value(gain.mean, "+"), interval, direction, round(gain.mean, 5))


def format_gain(cell: Cell) -> str:
    return " ".join(format_gain_parts(cell.gain, cell.metric)[:2]) if cell.gain else ""


def format_all_runs(cell: Cell, *, with_gain: bool = True) -> str:
    """The score and gain over all runs of `cell`, if it has more than its column shares."""
    if not (all_runs := cell.all_runs):
        return ""
    summary = ", ".join(filter(None, [format_score(all_runs), format_gain(all_runs) if with_gain else ""]))
    return f"all {len(all_runs.measured_runs)} runs: {summary}"


def describe_shared_pairs(table: Table) -> list[str]:
    """A sentence for each column whose statistics exclude some runs."""
    pairs = {
        cell.first_record.labels: cell.shared_pairs for _, cell in table.cells if cell.all_runs and cell.shared_pairs
    }
    return [
        f"At {budget}, scores, gains and ranks are over the {format_count(len(shared), '(fold, seed) pair')} "
        "that the rows share."
        for budget, shared in pairs.items()
    ]


def get_warnings(table: Table) -> dict[str, str]:
    """The limitations of `table`, as a mapping from a short label to its explanation."""
    record = table.first_record
    data = record.data
    warnings = {}
    if record.protocol < (protocol := get_bundled_protocol(record.recipe, record.track) or 0):
        warnings[f"earlier protocol ({record.protocol})"] = (
            f"The {record.recipe} recipe has changed since these runs, and is now protocol {protocol}. "
            "Repeating them gives other scores, and other gains."
        )
    if data.synthetic:
        warnings["synthetic"] = "This audio is synthetic. The scores do not predict performance on real audio."
    if data.development:
        warnings["development results"] = (
            "Scores may be optimistic: Semibreve's defaults were chosen, and its own balanced_match developed, on "
            "these clips."
        )
    if not data.is_user_data and (overlap := load_descriptions().overlaps.get(data.origin)):
        warnings["overlap"] = overlap
    if description := describe_encoder(table.first_record.settings):
        warnings["pretrained"] = f"{description} These scores are not ranked with those of training from scratch."
    if table.first_record.settings.get("validation"):
        warnings["validation labels"] = "The validation clips are labels beyond the budget."
    if swept_methods := sorted(
        {table.method_titles[row.record.method] for row, cell in table.cells if cell.is_ablation}
    ):
        warnings["ablation"] = (
            f"The settings of {', '.join(swept_methods)} are shown side by side and not ranked, "
            "because none was selected on a validation split."
        )
    if data.copy in VERIFICATION_NOTES:
        warnings[f"{data.copy} copy"] = VERIFICATION_NOTES[data.copy]
    return warnings


def format_caption(table: Table) -> str:
    sampling_unit = "folds" if any(len(cell.fold_means) > 1 for _, cell in table.cells) else "seeds"
    has_std = any(cell.std is not None for _, cell in table.cells)
    suffix = f", mean ± standard deviation over {sampling_unit}" if has_std else ""
    if table.has_budget_columns:
        return f"Test {table.primary_metric.inline_title} of the final model in {table.primary_metric.unit}{suffix}."
    return f"Test scores of the final model{suffix}. {table.first_record.track_spec.leaderboard.legend}"


def format_legend(table: Table) -> list[str]:
    """Sentences that explain the notation of an exported table."""
    cells = [cell for _, cell in table.cells]
    reference = table.control.title if table.control else table.first_record.control
    lines = {
        f"A gain is over {reference} on the same labels, folds and seeds.": any(cell.gain for cell in cells),
        "The best at each budget is in bold.": any(cell.is_best for cell in cells),
        "A dagger marks scores that are not significantly different from it at the 95% level.": any(
            metric_cell.is_tied and not metric_cell.is_best for cell in cells for metric_cell in cell.by_metric.values()
        ),
        "A sweep's settings are selected on validation clips, for each fold and seed.": bool(table.candidate_rows),
    }
    return [line for line, applies in lines.items() if applies]


def format_costs(backlog: Backlog) -> str:
    costs = backlog.seconds_by_hardware.items()
    return "; ".join(f"about {format_duration(seconds)} on {hardware}" for hardware, seconds in costs)


def format_command(record: Record, *, on_all_data: bool = False) -> str:
    """The command that reproduces `record`. With `on_all_data`, it trains the method on every clip and label."""
    changes = record.recipe_changes | record.method_changes
    if record.device.endswith("CPU") and not on_all_data:
        # The number of threads changes the rounding, and so the score.
        changes |= {"threads": record.threads}
    if record.precision and "precision" in record.settings and not on_all_data:
        # `auto` selects another precision on other hardware.
        changes |= {"precision": record.precision}
    run_flags = {"fold": "none"} if on_all_data else {"labels": record.labels, "fold": record.fold, "seed": record.seed}
    flags = {"dataset": record.data.origin, "method": record.method, **run_flags, "recipe": record.recipe}
    arguments = [token for flag, value in flags.items() for token in (f"--{flag}", str(value))]
    overrides = [
        token for name, value in sorted(changes.items()) for token in ("--set", format_settings({name: value}))
    ]
    return shlex.join(["semibreve", "train", *arguments, *overrides])
