"""The docs against the published records, the bundled suites and each other."""

import re
from pathlib import Path

import pytest

from helpers import CHECKOUT
from semibreve.leaderboard import formatting, literature, pages
from semibreve.leaderboard.tables import make_tables
from semibreve.planning.suites import plan_suite
from semibreve.records.io import read_published_keys
from semibreve.records.pending import read_pending
from semibreve.records.selection import select_records
from semibreve.tracks.metrics import ACCURACY

PAGES = [*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/*.md")]
GAIN_PATTERN = r"[+−][\d.]+ \[[+−][\d.]+, [+−][\d.]+\]"


def collect_formatted_scores(table, row):
    scores = set()
    for cell in row.cells.values():
        means = pages.compute_metric_means(row.record.track_spec, (run.metrics for run in cell.scored_runs.values()))
        scores |= {metric.format_value(value) for metric, value in means.items() if metric not in table.metrics}
        for variant in filter(None, [*cell.by_metric.values(), cell.all_runs]):
            scores |= {variant.metric.format_value(variant.mean), formatting.format_gain(variant)}
    for result in literature.compute_best_epoch_rows(table):
        if result.row is row:
            scores |= {ACCURACY.format_value(result.over_clips), ACCURACY.format_value(result.over_batches)}
            scores.add(f"{result.reported or 0:.2f}")
    return scores


@pytest.mark.parametrize("name", ["README.md", "docs/results.md"])
def test_each_documented_result_is_in_a_leaderboard_table(name, monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    tables = make_tables(select_records(scope="published"))
    checked_count = 0
    text = re.sub(r"<!-- in no record -->\n\n(\|.*\n)+", "", Path(name).read_text())
    for line in re.findall(r"^\|.*", text, re.MULTILINE):
        label, *cells = (cell.strip() for cell in line.strip("|").split("|"))
        documented_scores = {cell for cell in cells if re.fullmatch(rf"\d+\.\d+|{GAIN_PATTERN}", cell)}
        method_names = {word for cell in (label, *cells) for word in re.findall(r"`(\w+)`", cell)}
        candidates = []
        for table in tables:
            rows = [row for row in table.rows if row.record.method in method_names] or table.rows
            candidates.append({score for row in rows for score in collect_formatted_scores(table, row)})
        assert any(documented_scores <= table_scores for table_scores in candidates), line
        checked_count += len(documented_scores)
    assert checked_count > 5


def test_documented_pending_counts_match_the_leaderboard(monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    text = Path("docs/results.md").read_text().partition("## Not run")[2]
    documented = {
        suite: (int(runs), int(hours)) for suite, runs, hours in re.findall(r"`(\w+)` \| (\d+) \| (\d+)", text)
    }
    backlogs = read_pending(read_published_keys()).backlogs
    assert documented == {
        backlog.suite: (backlog.run_count, round(sum(backlog.seconds_by_hardware.values()) / 3600))
        for backlog in backlogs
    }


def test_the_bundled_suites_have_their_documented_sizes():
    rows = re.findall(r"^\| ((?:`\w+`,? )+)\| ([\d, ]+) \|", (CHECKOUT / "docs/suites.md").read_text(), re.MULTILINE)
    sizes = {
        name: int(size)
        for names, run_counts in rows
        for name, size in zip(re.findall(r"\w+", names), run_counts.split(", "), strict=True)
    }
    assert sizes == {path.stem: len(plan_suite(path.stem)) for path in (CHECKOUT / "workflow/suites").iterdir()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves_to_a_page_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in {
            re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
        }
