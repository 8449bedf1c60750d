"""Sentences that say who leads a table or an overview, by how much, and with what confidence."""

from collections.abc import Iterable, Sequence

from semibreve.core.grouping import group_by
from semibreve.leaderboard.cells import SINGLE_RUN, Cell
from semibreve.leaderboard.comparison import compute_gain
from semibreve.leaderboard.descriptions import load_descriptions
from semibreve.leaderboard.formatting import format_budget, get_warnings
from semibreve.leaderboard.ranking import CorpusGroup, Overview, OverviewEntry
from semibreve.leaderboard.rows import Row
from semibreve.leaderboard.statistics import Difference, average_over_corpora
from semibreve.leaderboard.tables import Table
from semibreve.tracks.metrics import MetricSpec

MAX_LISTED_NAMES = 3
CORPUS_NOUNS = {"evaluation": "evaluation corpora", "development": "development corpora", "other": "corpora"}


def join_names(names: Sequence[str], max_count: int = MAX_LISTED_NAMES) -> str:
    """Join `names` as in "A, B and C". More than `max_count` are shortened to "A, B and 5 others"."""
    if len(names) > max_count:
        names = [*names[: max_count - 1], f"{len(names) - max_count + 1} others"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _format_distance(metric: MetricSpec, value: float) -> str:
    unit = "points" if metric.unit == "%" else metric.unit
    return f"{metric.format_value(abs(value))} {unit}".rstrip()


def _format_offset(metric: MetricSpec, gain: Difference) -> str:
    offset = f"{_format_distance(metric, gain.mean)} {'below' if gain.mean < 0 else 'above'} the baseline"
    return offset if metric.higher_is_better else f"{offset} (lower is better)"


def _format_score(metric: MetricSpec, value: float | None) -> str:
    return f"{metric.format_with_unit(value or 0)} {metric.inline_title}"


def _format_bounds(metric: MetricSpec, interval: tuple[float, float]) -> str:
    return " to ".join(metric.format_value(bound, "+") for bound in interval)


def _describe_interval(metric: MetricSpec, gain: Difference) -> str:
    if not (interval := gain.confidence_interval):
        return "There are too few runs to give that difference an interval."
    conclusion = "" if gain.is_significant else ", so it is not significant"
    return f"The 95% interval of that difference is {_format_bounds(metric, interval)}{conclusion}."


def _describe_all_labels(table: Table) -> list[str]:
    cell = table.all_labels_cell
    if cell is None or not cell.is_ranked:
        return []
    return [f"With all labels, the baseline reaches {cell.metric.format_with_unit(cell.mean or 0)}."]


def _get_ranked_cells(table: Table) -> list[tuple[Row, Cell]]:
    """The ranked cells at the main budget, best first. The control comes first among equals."""
    ranked = ((row, cell) for row, cell in table.sort_column(table.main_budget) if cell.is_ranked)
    return sorted(ranked, key=lambda pair: -pair[1].signed_mean)


def _describe_caveats(cells: Iterable[Cell]) -> list[str]:
    """The caveats of a leader's `cells`. Other sentences already explain a single run."""
    caveats = dict.fromkeys(caveat for cell in cells for caveat in cell.caveats if caveat != SINGLE_RUN)
    return [f"Caveats: {', '.join(caveats)}."] if caveats else []


def get_headline_qualifiers(table: Table) -> list[str]:
    """The short labels that must accompany the first sentence of `describe_table`, where it stands alone."""
    qualifiers = []
    for _, cell in _get_ranked_cells(table)[:1]:
        if cell.gain and not cell.gain.is_significant:
            qualifiers.append("not significant")
        qualifiers += cell.caveats
    return [*qualifiers, *get_warnings(table)]


def describe_table(table: Table) -> list[str]:
    """Sentences on the ranked cells at the main budget of `table`. The first is the headline."""
    metric = table.primary_metric
    ranked = _get_ranked_cells(table)
    if not ranked:
        return ["No row has a complete set of scores yet."]
    row, cell = ranked[0]
    score = _format_score(metric, cell.mean)
    context = f" with {format_budget(table.main_budget)}" if table.has_budget_columns else ""
    remarks = [*_describe_all_labels(table), *_describe_caveats([cell])]
    if len(ranked) == 1:
        return [f"{row.title} scores {score}{context}. It is the only ranked row.", *remarks]
    if row.is_control:
        sentences = [f"No method beats the baseline's {score}{context}."]
    elif cell.gain:
        sentences = [
            f"{row.title} leads{context}: {score}, {_format_offset(metric, cell.gain)}.",
            _describe_interval(metric, cell.gain),
        ]
        if len(cell.compared_runs) == 1 and cell.gain.confidence_interval:
            sentences.append("It comes from a single run, so it ignores the variation between seeds.")
    else:
        sentences = [f"{row.title} leads{context}: {score}."]
    tied = [other.title for other, other_cell in ranked if other_cell.is_tied and other is not row]
    if not tied:
        sentences.append("Every other ranked row is significantly worse.")
    else:
        sentences.append(f"{join_names(tied)} {'is' if len(tied) == 1 else 'are'} not significantly worse.")
    return [*sentences, *remarks]


def describe_corpora(group: CorpusGroup) -> str:
    """The one corpus of `group` by name, or several by count and role, as in "3 evaluation corpora"."""
    if len(group.tables) == 1:
        return group.tables[0].first_record.data.title
    return f"{len(group.tables)} {CORPUS_NOUNS.get(group.role, 'datasets')}"


def _describe_confidence(overview: Overview, leader: OverviewEntry, gain: Difference) -> list[str]:
    tables = overview.groups[0].tables
    if len(tables) == 1 or not (interval := gain.confidence_interval):
        return [_describe_interval(overview.metric, gain)]
    corpus_gains = filter(None, (leader.cells[table.slug].gain for table in tables))
    positive_count = sum(item.is_significant and overview.metric.sign * item.mean > 0 for item in corpus_gains)
    corpus_count = len(tables)
    count_words = {0: "neither", 2: "both"} if corpus_count == 2 else {0: "none", corpus_count: "each"}
    conclusion = "" if gain.is_significant else f", so {corpus_count} corpora do not establish it in general"
    return [
        f"The gain's 95% interval across corpora is {_format_bounds(overview.metric, interval)}{conclusion}.",
        f"Taken singly, it is significant on {count_words.get(positive_count, positive_count)} of them.",
    ]


def _describe_runner_up(overview: Overview, ranked: Sequence[OverviewEntry]) -> str:
    """The leader was selected post hoc, so the test is corrected for its comparison with every other entry."""
    leader, runner_up, *_ = ranked
    slugs = (table.slug for table in overview.groups[0].tables)
    gaps = (compute_gain(leader.cells[slug], runner_up.cells[slug]) for slug in slugs)
    gap = average_over_corpora(list(filter(None, gaps)))
    margin = gap.compute_margin(len(ranked) - 1)
    verdict = "significant" if margin is not None and abs(gap.mean) > margin + 1e-12 else "not significant"
    return f"{runner_up.title} is second, {_format_distance(overview.metric, gap.mean)} behind, which is {verdict}."


def describe_overview(overview: Overview) -> list[str]:
    """Sentences on the first corpus group of `overview`. The first is the headline."""
    metric = overview.metric
    group = overview.groups[0]
    ranked = [entry for entry in overview.entries if entry.rank]
    leader = ranked[0]
    score = _format_score(metric, leader.means[0]) + (" on average" if len(group.tables) > 1 else "")
    corpora = describe_corpora(group)
    if len(ranked) == 1:
        return [f"{leader.title} scores {score} on {corpora}. It is the only ranked method."]
    if leader.is_control:
        sentences = [f"No method beats the baseline on {corpora}, where it has {score}."]
    elif gain := leader.gains[0]:
        sentences = [
            f"{leader.title} leads on {corpora}: {score}, {_format_offset(metric, gain)}.",
            *_describe_confidence(overview, leader, gain),
        ]
    else:
        sentences = [f"{leader.title} leads on {corpora}: {score}."]
    if not ranked[1].is_control:
        sentences.append(_describe_runner_up(overview, ranked))
    gains = [entry.gains[0] for entry in ranked if entry.gains[0]]
    if len(gains) > 1 and not leader.is_control:
        above_count = sum(metric.sign * gain.mean > 1e-12 for gain in gains)
        verb = "scores" if above_count == 1 else "score"
        sentences.append(f"In all, {above_count} of {len(gains)} methods {verb} better than the baseline.")
    return sentences + _describe_caveats(leader.cells[table.slug] for table in group.tables)


def collect_warnings(overview: Overview, *, is_shared: bool) -> list[tuple[str, str]]:
    """The (label, explanation) of each warning that all tables of `overview` share, or of each that only some have."""
    warnings = ((item, table) for table in overview.tables for item in get_warnings(table).items())
    items = []
    for (label, explanation), pairs in group_by(warnings, lambda pair: pair[0]).items():
        if (len(pairs) == len(overview.tables)) == is_shared:
            corpora = join_names([table.first_record.data.title for _, table in pairs])
            items.append((label if is_shared else f"{corpora}: {label}", explanation))
    return items


def describe_recipe(table: Table) -> str:
    """Empty for a recipe that is not bundled, or whose network was changed."""
    record = table.first_record
    if record.recipe_changes.keys() & {"network", "encoder", "fine_tune"}:
        return ""
    return load_descriptions().recipes.get(record.track, {}).get(record.recipe, "")
