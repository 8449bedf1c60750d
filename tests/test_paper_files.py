"""The LaTeX tables, references and PDF figures for a paper."""

import re
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from helpers import make_record, run_command, save_record
from semibreve.core.errors import SemibreveError
from semibreve.leaderboard.bibliography import Bibliography
from semibreve.leaderboard.site import write_site

UNSAFE_NAME = r"a_$x^2$ & 100% {\input /etc} #~ 鳥"
SCORES = {"supervised": 0.5, "fixmatch": 0.7, "balanced_match": 0.8, UNSAFE_NAME: 0.6}


def save_runs(dataset, budgets=("10%",), scores=SCORES, citation="", **changes):
    for method, score in scores.items():
        for fold, labels in ((fold, labels) for fold in (1, 2) for labels in budgets):
            record = make_record(method, round(score + fold * score / 10, 2), fold, 0, labels, dataset, 2, **changes)
            record["data"]["citation"] = citation
            save_record(record)


def read_rows(name):
    lines = Path("public/paper", name).read_text().splitlines()
    return {cells[0]: cells[1:] for cells in (line.removesuffix(r" \\").split(" & ") for line in lines) if cells[1:]}


def test_methods_are_rows_under_corpora_and_budgets_with_names_that_outlast_the_data():
    save_runs("birds", ["10%", "25%"])
    save_runs("frogs", scores={"supervised": 0.3, "fixmatch": 0.4})
    write_site()
    rows = read_rows("tagging-quick.tex")
    assert rows[""] == [r"\multicolumn{2}{c}{birds}", r"\multicolumn{1}{c}{frogs}"]
    assert rows["Method"] == [r"10\%", r"25\%", r"10\%"]
    assert rows[r"FixMatch~\cite{sohn2020fixmatch}"][2] == r"\textbf{46.0 $\pm$ 2.8}"
    # Its docstring mentions another paper, which is not its source.
    assert rows["Balanced Match"] == [r"\textbf{92.0 $\pm$ 5.7}"] * 2 + [""]
    names = sorted(Path("public/paper").iterdir())
    save_runs("frogs", data_version=1, ended="2028")
    write_site()
    assert sorted(Path("public/paper").iterdir()) == names


def test_gains_are_measured_from_the_chosen_row():
    save_runs("birds")
    save_runs("frogs", scores={"supervised": 0.3, "uda": 0.4})
    write_site(against="FixMatch")
    assert read_rows("tagging-quick-gains.tex")["Supervised"][0].startswith("$-$23.0 {[}")
    text = Path("public/paper/tagging-quick-gains.tex").read_text()
    assert "from FixMatch on the same labels" in text
    assert "for lack of the reference row: frogs" in text
    frame = pd.read_csv("public/paper/tagging-quick-gains.csv").set_index("method")
    assert frame.loc["balanced_match", ["gain", "gain_over"]].tolist() == [pytest.approx(0.115), "fixmatch"]
    with pytest.raises(SemibreveError, match=r"Unknown row 'fixmach'.*fixmatch"):
        write_site(against="fixmach")
    assert Path("public/paper/tagging-quick-gains.tex").read_text() == text


def test_a_reference_holds_only_what_its_citation_states():
    bibliography = Bibliography()
    citations = [
        'D.-H. Lee, A. van den Oord and É. Roy, "The title: 100%", ICML Workshop on X, 2013. More text.',
        'P. Plantinga, "No venue".',
        'J. Zhang et al., "corpus", Interspeech 2021.',
        'J. Zhang et al., "corpus: A subtitle", Interspeech 2021.',
        "Our own recordings {",
    ]
    keys = [key for citation in citations for key in bibliography.add_corpus(citation)]
    assert keys[:4] == ["lee2013title", "plantingano", "zhang2021corpus", "zhang2021corpus"]
    assert [list(fields.values()) for fields in bibliography.entries.values()] == [
        ["D.-H. Lee and A. van den Oord and É. Roy", r"{The title: 100\%}", "ICML Workshop on X", "2013"],
        ["P. Plantinga", "{No venue}"],
        ["J. Zhang and others", "{corpus: A subtitle}", "Interspeech", "2021"],
        [keys[4], r"Our own recordings \textbraceleft{}"],
    ]


def test_a_plain_render_imports_no_matplotlib():
    save_runs("birds")
    script = "import sys; from semibreve.leaderboard.site import write_site; write_site(); print(*sys.modules)"
    assert not {"matplotlib", "torch"} & set(run_command(sys.executable, "-c", script).stdout.split())
    assert not Path("public/figures").exists()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_tables_figures_and_references_compile_into_one_document_without_shrinking():
    scores = SCORES | {f"method_{index}": 0.3 + index / 100 for index in range(21)}
    save_runs("birds", ["1/class", "5%", "10%", "25%", "50%", "75%", "100%"], SCORES, citation=UNSAFE_NAME + "}")
    save_runs(UNSAFE_NAME, scores=scores)
    write_site(with_pdf=True)
    pdf_names = {path.name for path in Path("public/figures").iterdir()}
    assert {f"birds-tagging-quick-{kind}.pdf" for kind in ("cost", "gains", "labels", "time")} <= pdf_names
    assert b"/Type3" not in Path("public/figures/birds-tagging-quick-cost.pdf").read_bytes()
    # Without its scaling, a table that is too wide gives an overfull box.
    for path in Path("public/paper").glob("tagging*.tex"):
        path.write_text(re.sub(r"\\resizebox.*\{!\}", r"\\mbox", path.read_text()))
    latex = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-interaction=nonstopmode", "main"]
    for command in (latex, ["bibtex", "main"], latex, latex):
        log = run_command(*command, cwd="public/paper").stdout.replace("\n", "")
    assert not re.search("Overfull|too large|undefined|Missing character", log), log
    assert all(name in log for name in pdf_names)
