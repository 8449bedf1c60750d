"""Tables, exports and publishing, from records."""

import json
import re
import shutil
import xml.etree.ElementTree as ET
from dataclasses import fields
from itertools import product
from pathlib import Path

import jsonschema
import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import semibreve as api
from helpers import (
    CHECKOUT,
    make_record,
    make_tone_rows,
    prepare_run,
    run_command,
    run_semibreve,
    save_record,
    write_manifest,
)
from semibreve import SemibreveError, pipeline
from semibreve.leaderboard import formatting
from semibreve.leaderboard.exports import to_latex, to_markdown
from semibreve.leaderboard.site import write_site
from semibreve.leaderboard.tables import make_tables
from semibreve.records.io import Records
from semibreve.records.locations import is_leaderboard_current
from semibreve.records.publishing import check_published, publish_records
from semibreve.records.schema import Record
from semibreve.records.selection import select_records

UNSAFE_NAME = '=1+1 <script>alert(1)</script> ../../x & 50% $_{a}^\\b # ~ | "q" 鳥\x07'


def save_runs(methods, folds=range(1, 6), seeds=(0,), **changes):
    rng = np.random.default_rng(0)
    for (method, accuracy), fold, seed in product(methods.items(), folds, seeds):
        save_record(make_record(method, round(accuracy + rng.normal(0, 0.02), 2), fold, seed, **changes))


def build_index_page():
    write_site()
    return Path("public/index.html").read_text()


def get_cells():
    return {
        (row.name, cell.first_record.labels): cell
        for table in make_tables(select_records())
        for row, cell in table.cells
    }


def test_the_page_matches_an_independent_calculation_from_the_csv():
    save_runs({"supervised": 0.6, "fixmatch": 0.8, "uda": 0.79}, seeds=(0, 1, 2))
    shutil.rmtree(make_record("uda", fold=2, seed=1)["path"])
    page = build_index_page()
    frame = pd.read_csv("public/results.csv").query("metric == 'accuracy'")
    scores = 100 * frame.pivot(index=["fold", "seed"], columns="method", values="value").dropna()
    assert len(scores) == 14
    for method in scores:
        (row,) = re.findall(rf'<tr[^>]*><th scope="row"><a href="methods/{method}.html">.*?</tr>', page, re.DOTALL)
        text = re.sub(r"<.*?>", "", row)
        folds = scores[method].groupby("fold").mean()
        assert f"{folds.mean():.1f} ± {folds.std():.1f}" in text
        assert re.search(rf'data-value="{frame[frame.method == method].train_seconds.mean():g}">\d', row)
        assert ('class="tied"' in row) == (method != "supervised")
        if method != "supervised":
            gains = (scores[method] - scores["supervised"]).groupby("fold").mean()
            low, high = stats.ttest_1samp(gains, 0).confidence_interval()
            assert f"{gains.mean():+.1f} [{low:+.1f}, {high:+.1f}]" in text
    assert api.load_results().value.tolist() == pytest.approx(pd.read_csv("public/results.csv").value.tolist())


def test_an_incomplete_cell_has_caveats_and_is_unranked():
    save_runs({"supervised": 0.6, "fixmatch": 0.7})
    save_runs({"partial": 0.9}, folds=[1, 2])
    save_runs({"single": 0.9}, folds=[1])
    save_runs({"unstable": 0.9})
    save_record(make_record("unstable", seed=1, status="diverged", metrics={}, error="The loss reached nan"))
    actual = {name: (cell.caveats, cell.is_best) for (name, _), cell in get_cells().items()}
    assert actual == {
        "supervised": ([], False),
        "fixmatch": ([], True),
        "partial": (["2 of 5 folds"], False),
        "single": (["1 of 5 folds", "single run"], False),
        "unstable": (["1 diverged"], False),
    }
    assert ">1 of 5 folds, single run<" in build_index_page()
    assert pd.read_csv("public/unscored.csv").method.tolist() == ["unstable"]


def test_only_runs_with_equal_keys_are_aggregated():
    save_runs({"fixmatch": 0.2}, ended="2026", version=1)
    save_runs({"fixmatch": 0.9}, ended="2026", version=1, method_changes={"threshold": 0.5})
    save_runs({"fixmatch": 0.8}, folds=[1, 2])
    save_runs({"fixmatch": 0.4}, method_changes={"threshold": 0.9})
    save_runs({"fixmatch": 0.6}, recipe_changes={"steps": 5})
    save_runs({"fixmatch": 0.1}, data_version=1, ended="2025")
    actual = [
        (table.title, row.name, round(cell.mean, 1), len(cell.records))
        for table in make_tables(select_records())
        for row, cell in table.cells
    ]
    assert actual == [
        ("birds, quick recipe", "fixmatch", 0.8, 2),
        ("birds, quick recipe", "fixmatch (threshold=0.9)", 0.4, 5),
        ("birds, quick recipe (steps=5)", "fixmatch", 0.6, 5),
    ]
    page = build_index_page()
    assert "The settings of FixMatch are shown side by side" in page
    assert '<span class="caveat">not run</span>' in page
    assert "Not shown: 15 local records" in Path("public/contents.html").read_text()


def test_scores_of_an_edited_method_are_marked_outdated():
    save_runs({"supervised": 0.5})
    save_runs({"fixmatch": 0.8}, version=1)
    assert [cell.caveats for cell in get_cells().values()] == [[], ["method edited since"]]


def test_the_reproduction_command_pins_the_thread_count_and_precision():
    record = msgspec.convert(make_record(threads=2), Record)
    assert formatting.format_command(record).endswith("--fold 1 --seed 0 --recipe quick --set threads=2")
    for precision in ("bf16", "fp32"):
        pinned = msgspec.convert(make_record(settings={"precision": "auto"}, precision=precision), Record)
        assert f"--set precision={precision}" in formatting.format_command(pinned)
    assert formatting.format_command(record, on_all_data=True).endswith("--fold none --recipe quick")


def test_exact_halves_round_consistently():
    assert [formatting.format_percent(correct_count / 80) for correct_count in (19, 23, 27)] == ["23.8", "28.8", "33.8"]


def test_training_times_use_one_hardware_configuration():
    save_runs({"supervised": 0.6, "uda": 0.7}, train_seconds=100)
    save_runs({"uda": 0.7}, seeds=[1], train_seconds=1, device="GPU")
    save_runs({"vat": 0.7}, train_seconds=1, threads=8)
    assert {name: cell.train_seconds for (name, _), cell in get_cells().items()} == {
        "supervised": 100,
        "uda": 100,
        "vat": None,
    }


def test_a_sweep_is_selected_on_validation_per_fold_and_seed():
    save_runs({"supervised": 0.5}, diagnostics={"validation_accuracy": 0.5})
    for fold in range(1, 6):
        for threshold, test_accuracy, validation_accuracy in [(0.5, 0.9, 0.6), (0.9, 0.6, 0.7 if fold > 1 else 0.1)]:
            changes = {
                "method_changes": {"threshold": threshold},
                "diagnostics": {"validation_accuracy": validation_accuracy},
            }
            save_record(make_record("fixmatch", test_accuracy, fold, train_seconds=10, **changes))
    cells_by_key = get_cells()
    selected = cells_by_key["fixmatch (best of 2 on validation)", "10%"]
    assert (selected.mean, selected.is_best, selected.train_seconds) == (pytest.approx((0.9 + 4 * 0.6) / 5), True, 20)
    assert len(cells_by_key) == 2
    assert "Ablation" not in build_index_page()
    assert len(list(Path("public/cells").iterdir())) == 4


def test_an_invalid_record_is_reported_by_file_and_line_and_the_rest_render():
    save_runs({"supervised": 0.6})
    truncated_path = save_record(make_record("truncated"))
    truncated_path.write_text('{\n"schema": 1,\n"key": oops')
    Path("results").mkdir()
    lines = [make_record("valid"), make_record(accuracy=7.0), {"schema": 2}, make_record(labels="many"), []]
    Path("results/birds-quick.jsonl").write_text("\n".join(map(json.dumps, lines)))
    stderr = run_semibreve("board").stderr
    assert re.findall(r"leaderboard: (\S+): ", stderr) == [
        *(f"results/birds-quick.jsonl:{line_number}" for line_number in (2, 3, 4, 5)),
        f"{truncated_path}:3",
    ]
    assert {name for name, _ in get_cells()} == {"supervised", "valid"}
    assert "5 invalid records" in Path("public/index.html").read_text()


@given(
    st.sampled_from(sorted(make_record())), st.sampled_from([None, -1, 0, 1e308, "", "x", [], [[]], {}, {"a": 1}, True])
)
def test_a_record_with_any_corrupt_field_is_rejected_or_renders(field, value):
    shutil.rmtree("runs", ignore_errors=True)
    save_runs({"uda": 0.7}, folds=[1, 2])
    save_record(make_record()).write_text(json.dumps(make_record() | {field: value}))
    assert "uda" in build_index_page()


def test_names_are_escaped_in_every_output_format(working_directory):
    scores = make_record()["per_class"]["a"]
    save_runs(
        {UNSAFE_NAME: 0.7, "supervised": 0.5},
        dataset=UNSAFE_NAME,
        per_class={UNSAFE_NAME: scores, "b": scores},
        notes=[UNSAFE_NAME],
    )
    build_index_page()
    files = [path for path in working_directory.parent.rglob("*.*") if path.is_file() and "runs" not in path.parts]
    files = [path for path in files if path.parent.name != ".public.build"]
    assert all(re.fullmatch(r"public/(\w+/)?[\w.-]+", str(path.relative_to(working_directory))) for path in files)
    for path in files:
        if path.suffix in {".html", ".svg", ".md"}:
            assert "<script>alert" not in path.read_text()
        if path.suffix == ".svg":
            assert UNSAFE_NAME[:20] in "".join(ET.parse(path).getroot().itertext()) or "losses" in path.name
        if path.suffix == ".csv":
            assert not re.search(r'(^|,)"?=', path.read_text(), re.MULTILINE)
    assert set(pd.read_csv("public/results.csv").method) == {"'" + UNSAFE_NAME, "supervised"}
    assert UNSAFE_NAME in set(api.load_results().method)
    (cell,) = (cell for (name, _), cell in get_cells().items() if name == UNSAFE_NAME)
    assert (
        run_command("bash", "-c", f"printf '%s\\n' {formatting.format_command(cell.first_record)}").stdout.splitlines()[
            3
        ]
        == UNSAFE_NAME
    )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_exports_compile():
    save_runs({UNSAFE_NAME: 0.7, "[x]*": 0.69, "crème_2": 0.4, "supervised": 0.5}, dataset=UNSAFE_NAME + " ÿ×ß")
    build_index_page()
    fragment, standalone = sorted(Path("public/tables").glob("*.tex"), key=str)
    Path("paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage[T1]{fontenc}\usepackage{booktabs,graphicx}"
        rf"\begin{{document}}Text.\input{{{fragment}}}\end{{document}}"
    )
    for document in (standalone, Path("paper.tex")):
        log = run_command("pdflatex", "-halt-on-error", "-no-shell-escape", "-interaction=nonstopmode", document).stdout
        assert all(float(points) < 30 for points in re.findall(r"Overfull .hbox \(([\d.]+)pt", log))
        assert Path(document.name).with_suffix(".pdf").stat().st_size


def test_the_site_is_rebuilt_when_its_inputs_change_and_preserves_user_files():
    save_runs({"supervised": 0.5, "uda": 0.7})
    build_index_page()
    assert is_leaderboard_current([])
    Path("public/methods/mine.html").write_text("mine")
    shutil.rmtree(Path(make_record("uda")["path"]).parent)
    assert not is_leaderboard_current([])
    build_index_page()
    assert sorted(path.name for path in Path("public/methods").iterdir()) == ["mine.html", "supervised.html"]


def publish_and_count():
    return {path: len(records) for path, records in publish_records(["birds"]).added.items()}


def test_publishing_is_idempotent_and_rows_show_their_provenance():
    save_runs({"supervised": 0.5})
    assert publish_and_count() == {Path("results/birds-quick.jsonl"): 5}
    shutil.rmtree("runs")
    save_runs({"uda": 0.7})
    assert [row.provenance for row in make_tables(select_records())[0].rows] == ["published", "local"]
    save_runs({"supervised": 0.9})
    assert sum(publish_and_count().values()) == 5
    assert (publish_and_count(), check_published()) == ({}, 10)
    assert make_tables(select_records(scope="published"))[0].control.cells["10%"].mean < 0.6


def test_user_data_is_published_only_by_name_and_without_paths(tones, working_directory):
    Path("home/ann").mkdir(parents=True)
    manifest = working_directory / write_manifest(make_tone_rows("../../tones"), name="home/ann/clips.csv")
    pipeline.train_run(prepare_run(manifest, "fixmatch"))
    Path("methods").mkdir()
    Path("methods/leaky.py").write_text(
        "from semibreve import Method\nclass M(Method):\n  def loss(s, b, p): open('/home/ann/a b/c')"
    )
    with pytest.raises(SemibreveError):
        pipeline.train_run(prepare_run(manifest, "leaky"))
    assert "Held back 2 records of 'clips'" in run_semibreve("publish").stdout
    assert not Path("results").exists()
    run_semibreve("publish", "--dataset", "clips")
    text = Path("results/clips-quick.jsonl").read_text()
    assert not re.search(r"\bann\b|home|/tmp|runs/", text)
    schema = json.loads((CHECKOUT / "docs/record.schema.json").read_text())
    for line in text.splitlines():
        jsonschema.validate(json.loads(line), schema)
    assert check_published() == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metrics": {"accuracy": 0.99}}, "does not follow from its confusion"),
        ({"seed": 5}, "key does not follow"),
        ({"path": "/home/ann/runs"}, "local path"),
        ({"dataset": "other"}, "belongs in results/other-quick"),
        ({"fold": 9}, "fold 9"),
    ],
)
def test_an_invalid_published_record_is_rejected(change, message):
    Path("results").mkdir()
    Path("results/birds-quick.jsonl").write_text("\n" + json.dumps(make_record(path="") | change))
    with pytest.raises(SemibreveError, match=f"birds-quick.jsonl:2: .*{message}"):
        check_published()


def test_the_documented_schema_matches_the_record_class_and_the_written_fields(tones):
    assert json.loads((CHECKOUT / "docs/record.schema.json").read_text()) == msgspec.json.schema(Record)
    record = pipeline.train_run(prepare_run(method="fixmatch"))
    assert record.keys() <= {field.name for field in fields(Record)}
    assert Records().add(json.dumps(record).encode(), "x")


def test_exports_show_the_shared_pairs_and_footnote_the_other_runs():
    for fold in range(1, 6):
        save_record(make_record("supervised", 0.8, fold, seed=0))
        save_record(make_record("supervised", 0.6, fold, seed=1))
        save_record(make_record("uda", 0.75, fold, seed=0))
    (table,) = make_tables(select_records())
    assert "| Supervised (a) | 10% | **80.0 ± 0.0** |  |" in to_markdown(table)
    assert "| UDA | 10% | 75.0 ± 0.0 | −5.0 \\[−5.0, −5.0\\] |" in to_markdown(table)
    assert r"& $-$5.0 {[}$-$5.0, $-$5.0] \\" in to_latex(table)
    assert r"(a) All 10 runs: 70.0 $\pm$ 0.0." in to_latex(table)
    assert "over the 5 (fold, seed) pairs that the rows share" in build_index_page()


def test_the_published_results_are_valid(monkeypatch):
    monkeypatch.chdir(CHECKOUT)
    assert check_published() > 0


def test_the_best_epoch_is_shown_beside_the_reported_score_and_is_unranked():
    paper_fields = {"dataset": "esc10", "recipe": "paper"}
    for fold in range(1, 6):
        for method, final_accuracy, best_accuracy in [("supervised", 0.6, 0.62), ("mean_teacher", 0.5, 0.9)]:
            best_epoch = {"over_clips": best_accuracy + fold / 100, "over_batches": best_accuracy + 0.05}
            save_record(make_record(method, final_accuracy, fold, best_epoch=best_epoch, **paper_fields))
    write_site()
    (table_path,) = Path("public/tables").glob("*.html")
    for path, heading in [(table_path, "Under the paper's scoring rule"), (Path("public/paper.html"), "<h2>ESC-10")]:
        page = path.read_text().partition(heading)[2].partition("</table>")[0]
        rows = [re.findall(r">(\d+\.\d+)<", row) for row in page.split("<tr>") if "10% of" in row]
        assert rows[:2] == [["67.81", "67.0", "65.0", "60.0"], ["72.97", "95.0", "93.0", "50.0"]]
    assert [name for (name, _), cell in get_cells().items() if cell.is_best] == ["supervised"]
    assert set(pd.read_csv("public/results.csv").metric) == {"accuracy", "macro_f1"}
