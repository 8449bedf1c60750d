"""Which changes invalidate a run's key, and validation of suites."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import CHECKOUT, make_tone, make_tone_rows, prepare_run, write_audio, write_manifest, write_suite
from semibreve import SemibreveError, pipeline
from semibreve.core.config import build_dataclass, format_settings, parse_setting
from semibreve.data.splits.budgets import Budget
from semibreve.features.config import FeatureSettings
from semibreve.planning.method_spec import read_method
from semibreve.planning.resolution import plan_run
from semibreve.planning.suites import plan_suite


def get_run_key(dataset="tones", method="fixmatch", settings=None, **options):
    return plan_run(dataset, method, settings=settings, **options).key


def copy_bundled_method(name):
    Path("methods").mkdir(exist_ok=True)
    return Path(shutil.copy(CHECKOUT / "methods" / f"{name}.py", "methods"))


def test_every_input_that_affects_results_changes_the_key(tones):
    keys = [
        get_run_key(),
        get_run_key(seed="1"),
        get_run_key(fold="2"),
        get_run_key(labels="25%"),
        get_run_key(method="uda"),
    ]
    keys += [get_run_key(method="vat"), get_run_key(method="vat", recipe="paper")]
    changes = {"threshold": 0.9, "steps": 7, "bands": 32, "precision": "fp32", "validation": 0.1, "mixup": 1}
    keys += [get_run_key(settings={name: value}) for name, value in changes.items()]
    assert len(set(keys)) == len(keys)


def test_hardware_settings_and_equivalent_literals_keep_the_key(tones):
    equivalent_settings = {
        "device": "cpu",
        "threads": 3,
        "checkpoint_seconds": 5,
        "threshold": "7e-1",
        "max_steps": "4000.0",
    }
    assert (
        get_run_key()
        == get_run_key(settings=equivalent_settings)
        == get_run_key("./tones/", labels=" 100.0 %", seed="00")
    )
    assert get_run_key("esc10") == get_run_key("ESC10", "FixMatch", {"precision": "Auto"}, recipe="Quick")


def test_editing_a_plugin_changes_its_key_and_its_importers_keys(tones):
    names = ["fixmatch", "uda", "mean_teacher"]
    original_keys = [get_run_key(method=name) for name in names]
    path = copy_bundled_method("fixmatch")
    assert original_keys == [get_run_key(method=name) for name in names]
    path.write_text(path.read_text().replace(">=", ">"))
    is_unchanged = [old_key == get_run_key(method=name) for old_key, name in zip(original_keys, names, strict=True)]
    assert is_unchanged == [False, False, True]


def test_a_run_executes_the_source_that_was_hashed(tones):
    path = copy_bundled_method("supervised")
    run = prepare_run()
    path.write_text("raise SystemExit")
    assert pipeline.train_run(run)["steps"] == 4


def test_editing_a_label_or_a_file_reruns_but_moving_does_not(tones):
    rows = make_tone_rows()
    manifest = write_manifest(rows)
    pipeline.train_run(prepare_run(manifest))
    Path("moved").mkdir()
    tones.rename("moved/tones")
    Path(manifest).rename("moved/renamed.csv")
    shutil.rmtree("cache")
    assert prepare_run("moved/renamed.csv").is_finished
    rows[0][1] = "low"
    assert not prepare_run(write_manifest(rows, name="moved/edited.csv")).is_finished
    # The same size and modification time must not hide an edit.
    path = Path("moved/tones/low/0.wav")
    file_stat = path.stat()
    os.utime(write_audio(path, make_tone(310, 99)), ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    assert not prepare_run("moved/renamed.csv").is_finished


@pytest.mark.parametrize(
    ("change", "line", "message"),
    [
        ({"methods": ["fixmach"]}, 2, "Did you mean 'fixmatch'"),
        ({"methods": ["dct"]}, 2, "Did you mean 'deep_co_training'"),
        ({"datasets": ["esc-10"]}, 1, "Did you mean 'esc10'"),
        ({"methods": [{"method": "fixmatch", "treshold": 0.9}]}, 2, "Did you mean 'threshold'"),
        ({"methods": [{"method": "fixmatch", "threshold": [0.9, 95]}]}, 2, "from 0 to 1"),
        ({"labels": [0.1]}, 3, "Did you mean '10%'"),
        ({"labels": ["4 per class"]}, 3, "Did you mean '4/class'"),
        ({"labels": ["150%"]}, 3, "up to 100"),
        ({"labels": []}, 3, "must be a list"),
        ({"folds": [6]}, 4, "no fold '6'"),
        ({"set": {"step": 5}}, 5, "Did you mean 'steps'"),
        ({"set": {"steps": 0}}, 5, "steps must be an integer"),
        ({"seed": [1]}, 6, "Did you mean 'seeds'"),
        ({"seeds": [-1]}, 6, "at least 0"),
        ({"recipe": "papper"}, 6, "Did you mean 'paper'"),
    ],
)
def test_an_invalid_suite_value_is_rejected_with_its_line(tones, change, line, message):
    with pytest.raises(SemibreveError, match=f"^suite.yaml:{line}: .*{message}"):
        plan_suite(write_suite(**change))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("datasets: [a\nmethods: b", "not valid YAML"),
        ("datasets: tones\ndatasets: esc10", "Duplicate key 'datasets'"),
        ("a: " + "[" * 5000, "nesting depth exceeds 10"),
        (
            "a: &a [x,x,x,x,x,x,x,x,x]\n"
            + "".join(f"{b}: &{b} [{f'*{a},' * 9}]\n" for a, b in zip("abcdefg", "bcdefgh", strict=True)),
            "Aliases",
        ),
        (
            f"datasets: esc10\nmethods: fixmatch\nseeds: {list(range(999))}\n"
            f"labels: [{','.join(f'{n}%' for n in range(1, 99))}]",
            "limit",
        ),
    ],
    ids=["empty", "syntax", "duplicate_key", "deep", "aliases", "large"],
)
def test_a_malformed_or_oversized_suite_is_rejected(text, message):
    Path("suite.yaml").write_text(text)
    with pytest.raises(SemibreveError, match=message):
        plan_suite("suite.yaml")


def test_the_paper_suite_matches_the_reported_grid():
    runs = plan_suite("paper")
    assert len(runs) == (5 + 10 + 5) * (3 * 3 + 1)
    schedules = {
        run.config.method.name: [run.config.settings[name] for name in ("batch_size", "learning_rate", "epochs")]
        for run in runs
    }
    assert schedules == {
        "supervised": [64, 3e-3, 100],
        "mean_teacher": [64, 1e-3, 200],
        "deep_co_training": [100, 5e-4, 300],
    }
    frame_counts = {
        run.config.dataset.name: build_dataclass(FeatureSettings, run.config.settings).resolve([], []).frames
        for run in runs
    }
    assert frame_counts == {"esc10": 431, "urbansound8k": 173, "speech_commands": 32}


@given(st.text(max_size=12) | st.from_regex(r"\A[0-9.,]{1,6} ?(%|/class)\Z"))
def test_a_budget_is_rejected_or_round_trips(text):
    try:
        budget = Budget.parse(text)
    except SemibreveError:
        return
    assert Budget.parse(str(budget)) == budget


@given(st.floats(0, 1) | st.none())
def test_a_formatted_setting_round_trips(value):
    assert parse_setting("x", "Share | None", format_settings({"x": value}).removeprefix("x=")) == value


def test_editing_imported_code_that_is_not_installed_changes_the_key(monkeypatch):
    Path("lab/losses").mkdir(parents=True)
    Path("lab/losses/__init__.py").write_text("from scales import SCALE\nimport scipy")
    Path("methods").mkdir()
    Path("methods/mine.py").write_text("import losses\nfrom .supervised import Supervised\nclass M(Supervised): pass")
    monkeypatch.syspath_prepend(Path("lab").absolute())
    keys = []
    for scale in (1, 500, 1):
        Path("lab/scales.py").write_text(f"SCALE = {scale}")
        keys.append(read_method("mine").key)
    assert keys[0] == keys[2] != keys[1]
    assert "scipy" not in read_method("mine").sources["mine"]
