"""Which runs are compared, and in what order they are shown."""

import io
import shutil
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import pandas as pd
import pytest

from helpers import CHECKOUT, make_record, save_record
from semibreve.leaderboard.exports import make_results_frame, make_table_frame, to_csv, to_text
from semibreve.leaderboard.ranking import make_overviews
from semibreve.leaderboard.tables import make_tables
from semibreve.records.publishing import publish_records
from semibreve.records.selection import select_records


def save_cell(method, accuracy, seed=0, folds=(1, 2), **changes):
    for fold in folds:
        save_record(make_record(method, accuracy, fold, seed, folds=2, **changes))


def publish_and_delete_runs():
    publish_records(["birds"])
    shutil.rmtree("runs")


def get_cells():
    (table,) = make_tables(select_records())
    return {row.name: cell for row, cell in table.sort_column("10%")}


def get_best_names():
    return [name for name, cell in get_cells().items() if cell.is_best]


def get_overall_ranking():
    (overview,) = make_overviews(make_tables(select_records()))
    return [
        (entry.method, entry.gains[0] and round(entry.gains[0].mean, 9), entry.is_outdated)
        for entry in overview.entries
        if entry.rank
    ]


def test_published_orders_and_means_agree_with_gains_computed_from_the_runs(monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    selection = select_records(scope="published")
    runs = make_results_frame(selection)
    tables = make_tables(selection)
    gains = {}
    for table in tables:
        exported = pd.read_csv(io.StringIO(to_csv(make_table_frame(table))))
        table_runs = runs[(runs.terms == table.first_record.terms) & (runs.metric == table.primary_metric.name)]
        names = {row.record.entry: row.name for row in table.rows}
        for budget, column in table_runs.groupby("labels"):
            scores = column.pivot(index=["fold", "seed"], columns="entry", values="value").dropna()
            means = scores.groupby("fold").mean().mean().rename(names)
            expected = gains[table.slug, budget] = means - means[table.control.name]
            actual = exported[(exported.labels == budget) & (exported.metric == table.primary_metric.name)].set_index(
                "method"
            )
            assert actual["mean"].to_dict() == pytest.approx(means.to_dict())
            assert actual.gain.fillna(0).to_dict() == pytest.approx(expected.to_dict())
            signed_gains = (table.primary_metric.sign * expected[actual.index]).round(9)
            assert signed_gains.drop(table.control.name).is_monotonic_decreasing
            best = {row.name for row, cell in table.sort_column(budget) if cell.is_best}
            assert len(actual) == 1 or best == set(signed_gains.index[signed_gains == signed_gains.max()])
    assert gains["esc10-quick-0628356834db9991", "10%"]["mean_teacher"] == pytest.approx(-0.005)
    overviews = [overview for overview in make_overviews(tables) if len(overview.tables) > 1]
    assert len(overviews) >= 2
    for overview in overviews:
        entries = [entry for entry in overview.entries if entry.rank]
        expected = [
            fmean(gains[table.slug, table.main_budget][entry.method] for table in overview.groups[0].tables)
            for entry in entries
        ]
        assert [entry.gains[0].mean if entry.gains[0] else 0 for entry in entries] == pytest.approx(expected, abs=1e-8)
        assert all(higher >= lower - 1e-9 for higher, lower in pairwise(expected))


def test_the_current_protocol_comes_before_a_fuller_earlier_one():
    protocol = make_record()["protocol"]
    for method in ("supervised", "fixmatch", "uda"):
        save_cell(method, 0.5, protocol=protocol - 1, terms="0" * 16)
    publish_and_delete_runs()
    save_cell("supervised", 0.6, seed=1)
    overviews = make_overviews(make_tables(select_records()))
    assert [(overview.tables[0].first_record.protocol, len(overview.entries)) for overview in overviews] == [
        (protocol, 1),
        (protocol - 1, 3),
    ]


def test_a_seed_that_another_row_lacks_does_not_affect_the_ranking():
    for method, accuracies in {"supervised": [0.5, 0.5], "fixmatch": [0.6, 0.9], "uda": [0.7]}.items():
        for seed, accuracy in enumerate(accuracies):
            save_cell(method, accuracy, seed)
    cells = get_cells()
    assert list(cells) == ["supervised", "uda", "fixmatch"]
    assert (get_best_names(), cells["fixmatch"].is_tied) == (["uda"], False)
    assert (cells["fixmatch"].gain.mean, cells["fixmatch"].all_runs.gain.mean) == pytest.approx((0.1, 0.25))


def test_a_row_on_other_seeds_is_unranked_and_the_rest_are_still_compared():
    for seed in (0, 1):
        save_cell("supervised", 0.5, seed)
    save_cell("adamatch", 0.9, seed=0)
    save_cell("fixmatch", 0.6, seed=1)
    save_cell("uda", 0.7, seed=1)
    assert (get_best_names(), get_cells()["adamatch"].caveats) == (["uda"], ["other seeds, unranked"])


@pytest.mark.parametrize(
    "changes",
    [
        {"status": "unfinished"},
        {"status": "failed"},
        {"status": "diverged"},
        {"status": "unfinished", "seed": 7},
        {"status": "unfinished", "version": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("method", ["supervised", "fixmatch"])
def test_a_local_run_without_a_score_changes_no_published_score(method, changes):
    for name, accuracy in {"supervised": 0.5, "fixmatch": 0.8, "uda": 0.7}.items():
        save_cell(name, accuracy)
    publish_and_delete_runs()
    save_cell(method, 0, folds=[1], metrics={}, ended="2028", **changes)
    (best,) = (cell for cell in get_cells().values() if cell.is_best)
    assert (best.first_record.method, best.mean, best.gain.mean) == ("fixmatch", pytest.approx(0.8), pytest.approx(0.3))


def test_a_local_score_stays_until_the_next_version_has_one():
    save_cell("fixmatch", 0.8, version=1)
    save_cell("fixmatch", 0, status="failed", metrics={}, ended="2028")
    assert {cell.mean for cell in get_cells().values()} == {0.8, None}
    shutil.rmtree(Path(make_record("fixmatch")["path"]).parent)
    save_cell("fixmatch", 0.6, ended="2028")
    assert {cell.mean for cell in get_cells().values()} == {0.6}


def test_the_overall_ranking_takes_the_current_version_and_never_mixes_two():
    for dataset in ("birds", "frogs"):
        save_cell("supervised", 0.5, dataset=dataset)
        save_cell("uda", 0.7, dataset=dataset)
        save_cell("fixmatch", 0.9, dataset=dataset, version=1)
    publish_records(["birds", "frogs"])
    shutil.rmtree("runs")
    save_cell("fixmatch", 0.6, dataset="birds")
    assert get_overall_ranking() == [("fixmatch", 0.4, True), ("uda", 0.2, False), ("supervised", None, False)]
    save_cell("fixmatch", 0.6, dataset="frogs")
    assert get_overall_ranking() == [("uda", 0.2, False), ("fixmatch", 0.1, False), ("supervised", None, False)]


def test_a_method_that_lacks_a_corpus_is_unranked_and_a_sparse_corpus_is_omitted():
    for dataset in ("birds", "frogs"):
        for method, accuracy in {"supervised": 0.5, "fixmatch": 0.6, "uda": 0.8, "vat": 0.4}.items():
            save_cell(method, accuracy, dataset=dataset)
    for method, accuracy in {"supervised": 0.1, "fixmatch": 0.9}.items():
        save_cell(method, accuracy, dataset="sparse")
    save_cell("partial", 0.99, dataset="birds")
    (overview,) = make_overviews(make_tables(select_records()))
    ranks = [(entry.method, entry.rank) for entry in overview.entries]
    assert ranks == [("uda", 1), ("fixmatch", 2), ("supervised", 3), ("vat", 4), ("partial", None)]
    assert [table.first_record.dataset for table in overview.omitted_tables] == ["sparse"]


def test_development_corpora_have_their_own_mean_and_do_not_affect_the_rank():
    for dataset, is_development in {"a": True, "b": False, "c": False}.items():
        data = make_record(dataset=dataset, folds=2)["data"] | {
            "development": is_development,
            "evaluation": not is_development,
        }
        for method, accuracy in {"supervised": 0.5, "uda": 0.6, "tuned": 0.99 if is_development else 0.55}.items():
            save_cell(method, accuracy, dataset=dataset, data=data)
    (overview,) = make_overviews(make_tables(select_records()))
    assert [(group.role, len(group.tables)) for group in overview.groups] == [("evaluation", 2), ("development", 1)]
    assert [entry.method for entry in overview.entries] == ["uda", "tuned", "supervised"]
    assert [gain.mean for gain in overview.entries[1].gains] == pytest.approx([0.05, 0.49])


def test_gains_can_be_measured_from_any_row():
    for method, accuracy in {"supervised": 0.5, "fixmatch": 0.8, "uda": 0.7}.items():
        save_cell(method, accuracy)
    (table,) = make_tables(select_records())
    rebased = table.with_reference(table.rows[2])
    gains = {row.name: cell.gain and round(cell.gain.mean, 9) for row, cell in rebased.cells}
    assert (gains, rebased.control.name) == ({"supervised": -0.2, "fixmatch": 0.1, "uda": None}, "uda")


def test_two_versions_of_a_method_are_not_a_sweep():
    diagnostics = {"validation_accuracy": 0.5}
    save_cell("fixmatch", 0.9, version=1, diagnostics=diagnostics)
    publish_and_delete_runs()
    save_cell("fixmatch", 0.6, diagnostics=diagnostics)
    assert [cell.is_ranked for cell in get_cells().values()] == [True, True]


def test_a_sweep_without_validation_is_an_unranked_ablation():
    for labels in ("10%", "25%"):
        save_cell("supervised", 0.5, labels=labels)
        save_cell("uda", 0.6, labels=labels)
        save_cell("fixmatch", 0.7, labels=labels)
        for threshold, accuracy in {0.5: 0.8, 0.7: 0.9}.items():
            save_cell("fixmatch", accuracy, labels=labels, method_changes={"threshold": threshold})
    cells = get_cells()
    sweep = ["fixmatch", "fixmatch (threshold=0.5)", "fixmatch (threshold=0.7)"]
    assert (list(cells), get_best_names()) == (["supervised", "uda", *sweep], ["uda"])
    assert all(cells[name].caveats == ["ablation, unranked"] and not cells[name].is_tied for name in sweep)
    assert [cells[name].gain.mean for name in sweep] == pytest.approx([0.2, 0.3, 0.4])
    assert get_overall_ranking()[0] == ("fixmatch", 0.2, False)


def save_enhancement_cell(method, metrics, **changes):
    save_cell(method, 0, track="enhancement", control="spectral", metrics=metrics, **changes)


def test_a_numeric_sweep_of_a_speech_method_is_an_ablation():
    save_enhancement_cell("spectral", {"pesq": 2.0})
    save_enhancement_cell("mimic", {"pesq": 2.1}, method_changes={"layers": "2"})
    for weight in (0.1, 0.3):
        save_enhancement_cell("mimic", {"pesq": 2.2 + weight}, method_changes={"weight": weight})
    assert get_best_names() == ["mimic (layers=2)"]


def test_a_run_without_pesq_does_not_change_the_primary_metric():
    save_enhancement_cell("spectral", {"pesq": 2.0, "estoi": 0.8})
    save_enhancement_cell("mimic", {"pesq": 2.5, "estoi": 0.7})
    save_enhancement_cell("joint", {"estoi": 0.9})
    save_enhancement_cell("unpaired", {"pesq": 3.0, "estoi": 0.1}, uncomputed={"pesq": 9})
    (table,) = make_tables(select_records())
    assert (table.primary_metric.name, get_best_names()) == ("pesq", ["mimic"])
    assert get_cells()["joint"].caveats == ["PESQ not computed for 2 runs"]
    assert "90.0" in to_text(table, Path("table.tex"))
