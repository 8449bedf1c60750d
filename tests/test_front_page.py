"""What the pages say: summary sentences, the front page's content, reported results and the source link."""

import html
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from scipy import stats
from site_helpers import CORPORA, save_benchmark

from helpers import BIN, make_record, run_command, save_record
from semibreve.leaderboard.ranking import make_overviews
from semibreve.leaderboard.repository import find_repository_url, parse_remote
from semibreve.leaderboard.site import write_site
from semibreve.leaderboard.summaries import describe_overview, describe_table
from semibreve.leaderboard.tables import make_tables
from semibreve.planning.suites import plan_suite
from semibreve.records.publishing import publish_records
from semibreve.records.selection import select_records


@pytest.fixture(autouse=True)
def without_ci_variables(monkeypatch):
    for name in ("GITHUB_REPOSITORY", "CI_PROJECT_URL"):
        monkeypatch.delenv(name, raising=False)


def extract_text(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def read_page(pattern):
    (path,) = Path("public").glob(pattern)
    return path.read_text()


def describe_first_overview():
    return " ".join(describe_overview(make_overviews(make_tables(select_records()))[0]))


def save_scores(accuracies, dataset="birds"):
    """`accuracies` has each method's accuracy on each fold."""
    for method, fold_accuracies in accuracies.items():
        for fold, accuracy in enumerate(fold_accuracies, 1):
            save_record(make_record(method, accuracy, fold, dataset=dataset, folds=len(fold_accuracies), curve=[]))


def test_the_headline_and_the_table_match_an_independent_calculation_from_the_csv():
    for index, corpus in enumerate(CORPORA):
        save_benchmark({"fixmatch": 0.15 + 0.05 * index, "uda": 0.1, "vat": -0.1}, [corpus])
    write_site()
    runs = pd.read_csv("public/results.csv").query("metric == 'accuracy' and labels != '100%'")
    means = 100 * runs.pivot_table("value", "dataset", "method").drop(["esc10", "fsdd"])
    gains = means.fixmatch - means.supervised
    text = extract_text(read_page("index.html"))
    assert (
        f"FixMatch leads on 3 evaluation corpora: {means.fixmatch.mean():.1f}% accuracy on average, "
        f"{gains.mean():.1f} points above the baseline."
    ) in text
    low, high = stats.ttest_1samp(gains, 0).confidence_interval()
    assert f"interval across corpora is {low:+.1f} to {high:+.1f}." in text
    assert f"1 FixMatch {gains.mean():+.1f} [{low:+.1f}, {high:+.1f}] {means.fixmatch.esc50:.1f}" in text
    assert f"UDA is second, {(means.fixmatch - means.uda).mean():.1f} points behind" in text
    assert "2 of 3 methods score better than the baseline" in text
    assert text.index("Evaluation corpora") < text.index("Development corpora")
    assert "ESC-50 contains the clips of ESC-10" in text


def test_a_gain_that_varies_between_two_corpora_is_not_claimed_in_general():
    save_scores({"supervised": [0.5, 0.51, 0.52], "fixmatch": [0.7, 0.72, 0.71]})
    save_scores({"supervised": [0.5, 0.51, 0.52], "fixmatch": [0.55, 0.49, 0.55]}, "frogs")
    assert describe_first_overview().endswith(
        "so 2 corpora do not establish it in general. Taken singly, it is significant on 1 of them."
    )


def test_the_summaries_say_when_the_baseline_leads_or_stands_alone():
    for dataset in ("birds", "frogs"):
        save_scores({"supervised": [0.8, 0.81, 0.82]}, dataset)
    assert describe_first_overview().endswith("It is the only ranked method.")
    for dataset in ("birds", "frogs"):
        save_scores({"vat": [0.5, 0.52, 0.51]}, dataset)
    assert describe_first_overview().startswith("No method beats the baseline on 2 corpora")
    assert describe_table(make_tables(select_records())[0]) == [
        "No method beats the baseline's 81.0% accuracy with 10% of the labels.",
        "Every other ranked row is significantly worse.",
    ]


def test_a_headline_carries_its_caveats_wherever_it_is_shown():
    for method, accuracies in {"supervised": [0.5, 0.6], "uda": [0.7, 0.6]}.items():
        for fold, accuracy in enumerate(accuracies, 1):
            save_record(make_record(method, accuracy, fold))
    write_site()
    assert "Caveats: 2 of 5 folds." in read_page("index.html")
    assert "above the baseline. (not significant, 2 of 5 folds)" in extract_text(read_page("contents.html"))


def test_a_users_own_table_leads_the_front_page_of_a_site_with_published_results():
    save_benchmark({"uda": 0.1}, ["esc10", "fsdd"])
    publish_records(["esc10", "fsdd"])
    shutil.rmtree("runs")
    write_site()
    assert "UDA leads on 2 development corpora" in read_page("index.html")
    data = make_record(folds=1)["data"] | {"copy": "own"}
    for method, accuracy in {"supervised": 0.5, "mine": 0.6}.items():
        save_record(make_record(method, accuracy, data=data, method_title=method.upper()))
    write_site()
    text = extract_text(read_page("index.html"))
    assert (
        "MINE leads with 10% of the labels: 60.0% accuracy, 10.0 points above the baseline. There are too few" in text
    )
    assert "UDA leads on 2 development corpora" in read_page("tracks/tagging.html")
    assert sorted(path.stem for path in Path("public/corpora").iterdir()) == ["birds", "esc10", "fsdd"]


def test_only_a_corpus_with_uneven_classes_shows_macro_f1():
    save_benchmark({"uda": 0.1}, ["esc50", "urbansound8k"])
    write_site()
    assert ["Macro F1" in read_page(f"tables/{name}*.html") for name in ("esc50", "urbansound8k")] == [False, True]
    assert read_page("index.html").count("Macro F1") == 1


def test_a_figure_reported_under_another_recipe_has_the_difference_in_its_row():
    save_benchmark({"fixmatch": 0.1}, ["esc50", "esc10"])
    write_site()
    expected_by_corpus = {
        "esc50": ("56.42", "HuBERT-base", "best epoch"),
        "esc10": ("67.81", "Wide ResNet", "best epoch"),
    }
    for corpus, (reported, *differences) in expected_by_corpus.items():
        (row,) = (row for row in read_page(f"tables/{corpus}*.html").split("<tr") if f">{reported}<" in row)
        assert all(difference in row for difference in differences)
    # No run has the paper's recipe, so none stands beside its table.
    assert (">67.81<" in read_page("paper.html"), "cells/" in read_page("paper.html")) == (True, False)


def test_the_commands_for_adding_a_method_make_a_valid_suite():
    write_site()
    commands = html.unescape(
        re.search(r"<code>(semibreve new-method.*?)</code>", read_page("index.html"), re.DOTALL)[1]
    )
    create_command, _, suite_command, last_command = commands.splitlines()
    run_command("bash", "-c", f"{BIN}/{create_command} && {suite_command}")
    assert {run.config.method.name for run in plan_suite(last_command.split()[-1])} == {"supervised", "my_method"}


@pytest.mark.parametrize(
    ("remote", "expected"),
    [
        ("https://user:token@example.org/lab/board.git", "https://example.org/lab/board"),
        ("git@github.com:lab/board.git", "https://github.com/lab/board"),
        ("ssh://git@gitlab.com/lab/board", "https://gitlab.com/lab/board"),
        ("git@work-alias:lab/board.git", None),
        ("https://example.org/board?token=1", None),
        ("/srv/git/board.git", None),
        ("javascript:alert(1)", None),
    ],
)
def test_a_remote_becomes_a_web_address_without_credentials(remote, expected):
    assert parse_remote(remote) == expected


def test_the_source_link_comes_from_ci_or_the_remote_and_is_otherwise_absent(monkeypatch):
    save_scores({"supervised": [0.5]})
    write_site()
    assert 'href="http' not in read_page("index.html")
    assert "class Supervised" in read_page("methods/supervised.html")
    run_command("git", "init", "--quiet")
    run_command("git", "remote", "add", "origin", "https://example.org/lab/board.git")
    write_site()
    assert '<a href="https://example.org/lab/board">Source</a>' in read_page("index.html")
    monkeypatch.setenv("GITHUB_SERVER_URL", "https://example.com")
    monkeypatch.setenv("GITHUB_REPOSITORY", "lab/fork")
    assert find_repository_url() == "https://example.com/lab/fork"


@pytest.mark.parametrize(("protocol_lag", "is_flagged"), [(0, False), (1, True)])
def test_scores_of_an_earlier_protocol_are_flagged(protocol_lag, is_flagged):
    protocol = make_record()["protocol"] - protocol_lag
    for method in ("supervised", "fixmatch"):
        save_record(make_record(method, protocol=protocol))
    write_site()
    assert (f"Earlier protocol ({protocol})" in Path("public/index.html").read_text()) == is_flagged
