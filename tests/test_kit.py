"""Writing, checking and listing plugins."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from field_helpers import CALLS, assert_finds_calls, make_recording, parse_rows, write_annotated_recording

from helpers import (
    BIN,
    CHECKOUT,
    METHODS,
    read_records,
    run_command,
    run_semibreve,
    write_audio,
    write_suite,
)
from semibreve import SemibreveError
from semibreve.core.plugins import list_plugin_names
from semibreve.execution.method_check import MethodChecker, find_unused_settings
from semibreve.pipeline import prepare_fixture_run
from semibreve.planning.method_spec import read_method

TEMPLATE = (CHECKOUT / "methods" / "_template.py").read_text()
ENTROPY_LOSS = "entropy(logits_unlabelled.softmax(1)).mean()"


def write_method(text, name="mine"):
    Path("methods").mkdir(exist_ok=True)
    Path(f"methods/{name}.py").write_text(text)
    return name


def get_failed_checks(name):
    checker = MethodChecker(read_method(name), {}, prepare_fixture_run)
    checks = (
        checker.check_losses,
        checker.check_gradients,
        checker.check_unlabelled_clips,
        checker.check_repeatability,
        checker.check_resuming,
    )
    return {finding.name for check in checks if (finding := check()).verdict == "FAIL"}


@pytest.mark.parametrize("name", METHODS)
def test_every_bundled_method_passes_the_checks(name):
    assert get_failed_checks(name) == set()


@pytest.mark.parametrize(
    ("loss_expression", "expected"),
    [
        ("(logits_unlabelled - logits_unlabelled).square().mean()", {"losses", "gradients", "unlabelled clips"}),
        (f"{ENTROPY_LOSS}.detach()", {"gradients", "unlabelled clips"}),
        ("entropy(logits_labelled.softmax(1)).mean()", {"unlabelled clips"}),
        (f"{ENTROPY_LOSS} * __import__('random').random()", {"repeatability", "resuming"}),
        (f"{ENTROPY_LOSS} * len(vars(self).setdefault('seen', []).append(1) or self.seen)", {"resuming"}),
    ],
    ids=["zero", "detached", "ignores the pool", "unseeded RNG", "state in a list"],
)
def test_check_detects_each_kind_of_defect(loss_expression, expected):
    assert get_failed_checks(write_method(TEMPLATE.replace(ENTROPY_LOSS, loss_expression))) == expected


def test_check_reports_an_unused_setting():
    assert [name for name in list_plugin_names("methods") if find_unused_settings(read_method(name))] == []
    write_method(TEMPLATE.replace("self.weight * ", "").replace("*, weight", "*, unused: int = 1, weight"))
    assert "would do nothing: unused, weight\n" in run_semibreve("check", "mine").stdout


def test_an_error_reports_the_line_in_the_plugin():
    write_method(TEMPLATE.replace(ENTROPY_LOSS, "(logits_unlabelled @ logits_unlabelled).mean()"))
    result = run_semibreve("check", "mine", status=1)
    line_number = TEMPLATE[: TEMPLATE.index(ENTROPY_LOSS)].count("\n") + 1
    assert result.stderr.startswith(f"Error: methods/mine.py:{line_number}: RuntimeError")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Task, *, weight", "Task, weight", r"mine.py:\d+: Settings must be keyword-only"),
        ("= 0.1,", "= 1 / 3,", r"mine.py:\d+: The default of weight must be written as a literal"),
        ('["weak"]', '["week"]', r"mine.py:\d+: Unknown view 'week'. Did you mean 'weak'"),
        ("(Method)", "", "must define a subclass"),
        ("def loss", "df loss", r"mine.py:\d+: "),
    ],
)
def test_a_malformed_plugin_is_rejected_without_running_it(old, new, message):
    with pytest.raises(SemibreveError, match=message):
        read_method(write_method(TEMPLATE.replace(old, new)))


def test_list_shows_everything_despite_a_broken_plugin():
    write_method("def (", "broken")
    text = run_semibreve("list").stdout
    assert all(f"\n  {name} " in text for name in [*METHODS, "esc10", "fsdd", "tagging/quick", "paper", "demo"])
    assert "Broken: methods/broken.py:1" in text
    assert "threshold=0.7" in text


@pytest.mark.parametrize("name", ["fixmatch", "../outside", "My Method", "class"])
def test_new_method_overwrites_nothing_and_rejects_invalid_names(name):
    run_semibreve("new-method", name, status=1)
    assert not list(Path().iterdir())


def test_an_installed_package_adds_a_method_without_being_imported(monkeypatch):
    Path("site/lab-1.0.dist-info").mkdir(parents=True)
    Path("site/lab-1.0.dist-info/METADATA").write_text("Name: lab\nVersion: 1.0\n")
    Path("site/lab-1.0.dist-info/entry_points.txt").write_text("[semibreve.methods]\nsure = lab.certain\n")
    Path("site/lab").mkdir()
    Path("site/lab/__init__.py").write_text("raise SystemExit('imported')")
    Path("site/lab/certain.py").write_text(TEMPLATE)
    monkeypatch.setenv("PYTHONPATH", "site")
    assert "\n  sure " in run_semibreve("list", "methods").stdout
    assert run_semibreve("check", "sure").stdout.count("ok    ") == 8


def run_markdown_examples(markdown, monkeypatch):
    """Run the `sh` code blocks of `markdown`, and write each other block to the path in its first line."""
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")
    for language, block in re.findall(r"```(\w*)\n(.*?)```", markdown, re.DOTALL):
        if language == "sh":
            run_command("bash", "-ec", block)
        elif language:
            Path(block.partition("\n")[0].removeprefix("# ")).write_text(block)


def test_the_walk_through_works_as_written(monkeypatch):
    Path("methods").mkdir()
    run_markdown_examples((CHECKOUT / "README.md").read_text().split("\n## ")[1], monkeypatch)
    assert {record["method"] for record in read_records().values()} == {"supervised", "agreement"}
    assert "agreement" in Path("public/index.html").read_text()


def test_a_wheel_runs_in_any_directory_with_the_users_plugins(tones, tmp_path, monkeypatch):
    run_command(BIN / "hatchling", "build", "--target", "wheel", "--directory", tmp_path / "dist", cwd=CHECKOUT)
    shutil.unpack_archive(*(tmp_path / "dist").iterdir(), tmp_path / "installed", "zip")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"))
    result = run_command(sys.executable, "-c", "from semibreve.core.paths import BUNDLED; print(BUNDLED)")
    assert result.stdout.strip() == str(tmp_path / "installed/semibreve/bundled")
    run_semibreve("new-method", "mine")
    run_semibreve("run", write_suite(methods=["mine"], labels=["100%"]))
    assert Path("public/methods/mine.html").exists()


def test_the_tutorial_works_as_written(monkeypatch):
    for seed, name in enumerate(["field/marsh/0", "field/marsh/1", "field/wood/0", "field/wood/1", "check/0"]):
        write_annotated_recording(name, seed=seed)
    write_audio("field/wood/night.wav", make_recording(CALLS[:2], 30, seed=10))
    write_audio("survey/0.wav", make_recording(seed=11))
    write_audio("survey/1.wav", make_recording([], seed=12))
    run_markdown_examples((CHECKOUT / "docs" / "tutorial.md").read_text(), monkeypatch)
    assert "mean_teacher" in Path("public/index.html").read_text()
    rows = parse_rows(Path("calls.csv").read_text())
    assert {row["path"] for row in rows} == {"survey/0.wav"}
    assert_finds_calls([(row["start"], row["end"], row["label"]) for row in rows])
    assert len(parse_rows(Path("field/review.txt").read_text(), "\t")) == 2 * len(CALLS) + 2
    assert {row["guess"] for row in parse_rows(Path("next.csv").read_text())[:2]} == {"owl", "wren"}
    assert len(list(Path("runs").glob("*/quick/*/*nofold*/model.npz"))) == 2
