"""Selection of method and recipe settings on validation, from a suite to its leaderboard row."""

import json
import re
from dataclasses import fields
from pathlib import Path
from statistics import fmean

import pytest

from helpers import TINY, make_record, read_records, save_record, write_suite
from semibreve import pipeline
from semibreve.leaderboard import formatting
from semibreve.leaderboard.site import write_site
from semibreve.leaderboard.tables import make_tables
from semibreve.planning.method_spec import read_method
from semibreve.planning.resolution import plan_run
from semibreve.planning.suites import plan_suite
from semibreve.records.publishing import publish_records
from semibreve.records.schema import Record, RunIdentity
from semibreve.records.selection import select_records

RATES = [0.001, 0.004]
FIXMATCH_SWEEP = {"method": "fixmatch", "learning_rate": RATES, "threshold": [0.5, 0.9]}


def plan_sweep(methods=(FIXMATCH_SWEEP,), validation=0.1, labels=("10%",), **settings):
    settings |= {"validation": validation}
    return plan_suite(write_suite(datasets=["esc10"], methods=methods, labels=labels, folds=[1, 2], set=settings))


def save_scores(runs, get_scores=lambda run: (0.5, 0.5), **changes):
    """`get_scores` maps a run to its validation and test accuracy."""
    for run in runs:
        validation_accuracy, test_accuracy = get_scores(run)
        planned = json.loads(Record.from_run(run).to_json())
        identity = {field.name for field in fields(RunIdentity)} | {"base_terms"}
        record = make_record(accuracy=test_accuracy, diagnostics={"validation_accuracy": validation_accuracy})
        save_record(record | {name: planned[name] for name in identity & planned.keys()} | changes)


def get_row_names():
    return [[row.name for row in table.rows] for table in make_tables(select_records())]


def test_a_trained_sweep_of_two_rates_and_two_thresholds_gives_one_row(tones):
    runs = plan_suite(write_suite(methods=[FIXMATCH_SWEEP], folds=[1, 2], set=TINY | {"validation": 0.25}))
    pipeline.prepare_features(runs[0].config)
    pipeline.prepare_splits(runs)
    for run in runs:
        pipeline.train_run(run)
    (table,) = make_tables(select_records())
    assert [row.name for row in table.rows] == [
        "supervised (best of 2 on validation)",
        "fixmatch (best of 4 on validation)",
    ]
    assert (table.control is table.rows[0], len(table.candidate_rows)) == (True, 6)
    assert "learning_rate" not in table.title
    records = read_records().values()
    for row, cell in table.cells:
        assert (len(cell.scored_runs), len(cell.candidates)) == (2, 2 * cell.sweep_size)
        for selected in cell.records:
            candidates = [
                record["diagnostics"]["validation_accuracy"]
                for record in records
                if (record["method"], record["labels"], record["fold"])
                == (row.record.method, selected.labels, selected.fold)
            ]
            assert (len(candidates), selected.diagnostics["validation_accuracy"]) == (cell.sweep_size, max(candidates))


def test_each_fold_selects_by_its_own_validation_accuracy_and_gains_are_over_the_tuned_baseline():
    def get_scores(run):
        # The low rate wins on fold 1, on the mean of the folds, and on every test set.
        is_low_rate = run.config.settings["learning_rate"] == RATES[0]
        validation_accuracy = {(1, True): 0.9, (1, False): 0.1, (2, True): 0.5, (2, False): 0.6}[run.fold, is_low_rate]
        is_low_threshold = run.config.method_settings.get("threshold") == 0.5
        offset = 0.2 if run.config.method.name == "fixmatch" else 0
        test_accuracy = (0.7 if is_low_rate else 0.3) + offset - 0.1 * is_low_threshold
        return validation_accuracy + 0.01 * is_low_threshold, test_accuracy

    save_scores(plan_sweep(), get_scores)
    (table,) = make_tables(select_records())
    baseline, fixmatch = (row.cells["10%"] for row in table.rows)
    assert [(run.settings["learning_rate"], run.settings["threshold"]) for run in fixmatch.records] == [
        (0.001, 0.5),
        (0.004, 0.5),
    ]
    assert (baseline.mean, fixmatch.mean, fixmatch.gain.mean) == pytest.approx((fmean([0.7, 0.3]), 0.6, 0.1))
    assert (fixmatch.is_best, fixmatch.train_seconds) == (True, 4 * fixmatch.first_record.train_seconds)
    assert "--set learning_rate=0.001" in formatting.format_command(fixmatch.first_record)
    assert not any(cell.is_ranked for row in table.candidate_rows for cell in row.cells.values())


def test_the_page_of_a_selected_cell_links_to_each_candidate_and_its_failure():
    runs = plan_sweep()
    save_scores(runs[:-1])
    save_scores(runs[-1:], status="diverged", metrics={}, diagnostics={}, error="The loss is NaN")
    write_site()
    cell = make_tables(select_records())[0].rows[1].cells["10%"]
    candidates_table = Path(f"public/cells/{cell.slug}.html").read_text().split("<table")[2]
    links = {text: path for path, text in re.findall(r'<a href="(.*?)">(.*?)</a>', candidates_table)}
    assert set(links) == {f"learning_rate={rate} threshold={threshold}" for rate in RATES for threshold in (0.5, 0.9)}
    assert "The loss is NaN" in Path("public/cells", links["learning_rate=0.004 threshold=0.9"]).read_text()


def test_a_validation_tie_is_not_broken_by_test_accuracy():
    selected_keys = []
    for sign in (1, -1):
        save_scores(plan_sweep(), lambda run, sign=sign: (0.5, 0.5 + sign * (int(run.key, 16) % 40) / 100))
        (table,) = make_tables(select_records())
        selected_keys.append([run.key for _, cell in table.cells for run in cell.records])
    assert selected_keys[0] == selected_keys[1]
    assert [run.method_changes for run in table.control.cells["10%"].records] == [{}, {}]


def test_a_list_in_set_sweeps_every_method_and_survives_publishing():
    save_scores(plan_sweep(["fixmatch", "uda"], learning_rate=RATES))
    publish_records(["esc10"])
    (table,) = make_tables(select_records(scope="published"))
    assert {row.name for row in table.rows} == {
        f"{method} (best of 2 on validation)" for method in ("supervised", "fixmatch", "uda")
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"validation": 0, "learning_rate": [0.001, 0.002]},
        {"validation": [0.1, 0.2]},
        {"steps": [10, 20]},
        {"pool_skew": [1, 10]},
        {"network": ["small_cnn", "wide_resnet"]},
    ],
    ids=str,
)
def test_untunable_or_unvalidated_recipe_settings_keep_separate_tables(settings):
    save_scores(plan_sweep(["fixmatch"], **settings))
    assert get_row_names() == [["supervised", "fixmatch"]] * 2


def test_a_setting_that_all_runs_share_names_the_table():
    save_scores(plan_sweep(["fixmatch"], weight_decay=0.5, learning_rate=RATES))
    (table,) = make_tables(select_records())
    assert table.title == "ESC-10, quick recipe (validation=0.1 weight_decay=0.5)"


def test_candidates_without_a_score_are_counted_and_never_selected():
    runs = plan_sweep()
    diverged = [run for run in runs if run.config.method_settings.get("threshold") == 0.5 and run.fold == 1]
    save_scores([run for run in runs if run not in diverged], lambda run: (0, 0.5))
    save_scores(diverged, status="diverged", metrics={}, diagnostics={})
    cell = make_tables(select_records())[0].rows[1].cells["10%"]
    assert (cell.caveats[-1], cell.is_ranked) == ("2 of 8 candidate runs unscored", True)


def test_a_budget_that_was_not_swept_stays_in_the_row_with_a_caveat():
    save_scores(plan_sweep(["fixmatch"], learning_rate=RATES))
    save_scores(plan_sweep(["fixmatch"], labels=["25%"]))
    (table,) = make_tables(select_records())
    cell = table.rows[1].cells["25%"]
    assert (len(table.rows), cell.caveats[-1], cell.gain.mean) == (2, "2 of 4 candidate runs unscored", 0)


def test_a_candidate_has_the_key_of_the_same_run_outside_a_sweep():
    settings = {"validation": 0.1, "learning_rate": 0.001, "threshold": 0.5}
    assert plan_run("esc10", "fixmatch", settings=settings).key in {run.key for run in plan_sweep()}


def test_records_without_a_table_key_join_the_sweep_of_a_planned_suite():
    runs = plan_sweep()
    save_scores(runs, base_terms=None)
    assert len(make_tables(select_records(runs))) == 1


def test_a_title_comes_from_unchanged_code_then_the_record_then_the_bundled_method(monkeypatch):
    bundled_directory = Path("bundled").absolute()
    for module in ("core.plugins", "leaderboard.titles"):
        monkeypatch.setattr(f"semibreve.{module}.BUNDLED", bundled_directory)
    titles = {"bundled/methods/old.py": "Bundled", "methods/renamed.py": "Renamed", "methods/edited.py": "Unpublished"}
    for path, title in titles.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(f"from semibreve import Method\nclass M(Method):\n    title = {title!r}\n")
    save_record(make_record("old", method_changes={"weight": 2}))
    save_record(make_record("renamed", method_title="Before", source=read_method("renamed").key))
    save_record(make_record("edited"))
    for name in ("first", "second"):
        save_record(make_record(name, method_title="Copied"))
    assert {row.title for row in make_tables(select_records())[0].rows} == {
        "Bundled (weight=2)",
        "Renamed",
        "edited",
        "Copied [first]",
        "Copied [second]",
    }
