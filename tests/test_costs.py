"""`semibreve measure`, and the costs on the leaderboard."""

import argparse
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from helpers import TINY, make_record, prepare_run, save_record, write_suite
from semibreve import pipeline
from semibreve.cli import measure
from semibreve.core.errors import SemibreveError
from semibreve.execution.step_costs import StepTimer
from semibreve.leaderboard import charts, figures
from semibreve.leaderboard.costs import Costs, load_costs
from semibreve.leaderboard.site import write_site
from semibreve.leaderboard.tables import make_tables
from semibreve.records.costs import RunCost, read_costs, save_costs
from semibreve.records.selection import select_records

pytestmark = pytest.mark.usefixtures("without_packaged_costs")


@pytest.fixture
def without_packaged_costs(monkeypatch):
    monkeypatch.setattr("semibreve.records.costs.get_results_directories", lambda: [Path("results")])


def run_measure(*arguments):
    parser = argparse.ArgumentParser()
    measure.add_arguments(parser)
    measure.main(parser.parse_args(arguments))


def make_cost(record, seconds, **changes):
    identity = {name: record[name] for name in ("entry", "method", "labels", "track", "recipe")}
    values = {"table_title": "Birds", "row_title": record["method"], "is_control": record["method"] == "supervised"}
    values |= {"is_outdated": False, "hardware": "Quiet CPU", "started": "2027", "steps": 10, "trial_count": 3}
    values |= {"step_seconds": seconds / 10, "step_flops": seconds * 1e10, "flops": seconds * 1e11}
    values |= {"seconds": seconds, "min_seconds": 0.9 * seconds, "max_seconds": 1.1 * seconds}
    return RunCost(**identity, **values | changes)


def get_column_values(costs):
    (table,) = make_tables(select_records())
    return {
        column.heading: {
            row.name: column.format(column.values[cell]) for row, cell in table.cells if cell in column.values
        }
        for column in costs.get_columns(table)
    }


def test_measure_interleaves_the_rows_and_counts_what_their_runs_record(tones, monkeypatch):
    steps = {"steps": 30}
    records = [pipeline.train_run(prepare_run(method=method, **steps)) for method in ("supervised", "fixmatch")]
    trial_order = []
    run_trial = StepTimer.run_trial
    monkeypatch.setattr(StepTimer, "run_trial", lambda self: (trial_order.append(id(self)), run_trial(self)))
    run_measure("--trials", "2")
    assert trial_order[:2] == trial_order[2:]
    assert trial_order[0] != trial_order[1]
    costs = {cost.method: cost for cost in read_costs().costs}
    for record in records:
        cost = costs[record["method"]]
        assert (cost.entry, cost.flops, cost.steps) == (record["entry"], record["train_flops"], 30)
        assert 0 < cost.min_seconds <= cost.seconds <= cost.max_seconds
        assert cost.hardware.startswith(record["device"])
    (path,) = Path("results/costs").iterdir()
    assert "tones" not in path.read_text()


def test_a_measured_student_costs_its_teacher_too_and_nothing_is_trained(tones):
    run_measure(write_suite(methods=["noisy_student"], set=TINY), "--trials", "1")
    costs = {cost.method: cost for cost in read_costs().costs if cost.labels == "50%"}
    student = costs["noisy_student"]
    assert student.flops >= student.step_flops * student.steps + costs["supervised"].flops
    assert not list(Path().glob("runs/**/result.json"))


def test_measure_reports_bad_arguments_and_rows_that_cannot_be_planned():
    for arguments, message in {
        (): "no records to measure",
        ("--trials", "0"): "at least 1",
        ("--set", "steps=3"): "only device and threads",
    }.items():
        with pytest.raises(SemibreveError, match=message):
            run_measure(*arguments)
    save_record(make_record())
    with pytest.raises(SemibreveError, match=r"not measured:\s+birds, quick recipe: supervised"):
        run_measure()


def test_a_measurement_gives_old_records_from_several_machines_a_cost():
    records = [make_record(device="A CPU"), make_record("uda", device="B CPU"), make_record("vat", device="B CPU")]
    for record in records:
        save_record(record)
    assert get_column_values(Costs()) == {"Time, s": {"uda": "13", "vat": "13"}}
    save_costs([make_cost(record, seconds) for record, seconds in zip(records, [30, 600, 6000], strict=True)], "Quiet")
    assert get_column_values(load_costs()) == {
        "Time, min": {"supervised": "0.50", "uda": "10.00", "vat": "100.00"},
        "Compute, TFLOP": {"supervised": "3.0", "uda": "60.0", "vat": "600.0"},
    }
    write_site()
    (page,) = Path("public/tables").glob("*.html")
    assert "side by side on Quiet CPU" in page.read_text()
    frame = pd.read_csv(page.with_suffix(".csv")).set_index("method")
    assert frame.train_seconds.to_dict() == {"supervised": 30, "uda": 600, "vat": 6000}


def test_an_edited_method_does_not_inherit_a_measurement():
    old_record = make_record("mine")
    for record in (make_record(), make_record("mine", version=1, device="B CPU")):
        save_record(record)
    costs = Costs([make_cost(make_record(), 30), make_cost(old_record, 60)])
    assert get_column_values(costs)["Time, s"] == {"supervised": "30"}


def test_a_row_with_flops_but_no_time_is_plotted_against_flops_with_its_teachers():
    teacher = {"key": "0" * 16, "method": "t", "train_seconds": 1, "device": "", "threads": 1, "precision": ""}
    records = [
        make_record(train_flops=1e9),
        make_record("uda", train_flops=2e9),
        make_record("vat", train_flops=3e9, teachers=[teacher | {"train_flops": 4e9}]),
        make_record("dash", train_flops=3e9, teachers=[teacher]),
    ]
    for record in records:
        save_record(record)
    (table,) = make_tables(select_records())
    plot = charts.plot_score_vs_cost(table, Costs())
    assert {item.name: item.x for item in plot.items} == {"Supervised": 1, "UDA": 2, "VAT": 7}
    assert "for lack of that cost: Dash." in plot.caption


def test_the_papers_training_time_figure_needs_no_trained_run():
    timings = {("supervised", "100%"): 100, ("mean_teacher", "10%"): 250, ("deep_co_training", "10%"): 1200}
    costs = [
        make_cost(make_record(method, labels=labels, recipe="paper"), t) for (method, labels), t in timings.items()
    ]
    (figure,) = figures.make_paper_figures([], Costs(costs))
    assert "Quiet CPU" in figure.caption
    for text in ("supervised, 100%", "1.7 (1.0×)", "4.2 (2.5×)", "20.0 (12.0×)"):
        assert f">{text}<" in figure.html


def test_a_corrupt_cost_file_is_reported_and_never_overwritten(caplog):
    save_record(make_record())
    path = save_costs([make_cost(make_record(), 30)], "Quiet")
    save_costs([make_cost(make_record("uda"), 30), make_cost(make_record(), 40)], "Quiet")
    assert sorted(cost["seconds"] for cost in json.loads(path.read_text())["costs"]) == [30, 40]
    shutil.copy(path, "results/costs/other.json")
    path.write_text(corrupt_text := path.read_text().replace("40", "-1"))
    with pytest.raises(SemibreveError, match=r"quiet\.json:1: Expected `float` >= 0"):
        save_costs([], "Quiet")
    assert path.read_text() == corrupt_text
    assert len(read_costs().costs) == 2
    write_site()
    assert "quiet.json:1" in caplog.text
