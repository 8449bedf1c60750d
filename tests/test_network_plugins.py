"""The settings and input files of network and augmentation plugins, and the shapes that a network is given."""

import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from helpers import are_weights_equal, make_tones, prepare_run, train_and_load_weights, write_suite
from semibreve import SemibreveError, pipeline
from semibreve.cli import check
from semibreve.cli import list as list_command
from semibreve.execution.method_check import MethodChecker
from semibreve.execution.runner import build_trainer
from semibreve.planning.resolution import plan_run
from semibreve.planning.suites import plan_suite
from semibreve.tracks.registry import TRACKS
from semibreve.workflow.mounts import format_mount_arguments
from semibreve.workflow.plans import make_plan

NETWORK_TEMPLATE = '''"""A linear layer."""
import torch
from torch import nn
from semibreve import Count, InputPath
{header}
class Encoder(nn.Module):
    def __init__(self, bands, *, {arguments}):
        super().__init__()
        self.width, self.linear = hidden, nn.Linear(bands, hidden)
        {statement}
    def forward(self, inputs):
        return {output}
'''
METHOD_TEMPLATE = """from semibreve import InputPath
from .supervised import Supervised
{header}
class Mine(Supervised):
    {attribute}
    def __init__(self, task, *, {arguments}):
        super().__init__(task)
"""
AUGMENTATION_TEMPLATE = """from semibreve import InputPath
{header}
def augment(clips, *, strong, {arguments}):
    return clips * gain
"""


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_network(arguments="hidden: Count = 4", header="", statement="", output="self.linear(inputs.mean(1))"):
    write_file("networks/mine.py", NETWORK_TEMPLATE.format(**locals()))


def write_method(arguments="gain=1.0", header="", attribute=""):
    write_file("methods/mine.py", METHOD_TEMPLATE.format(**locals()))


def write_augmentation(arguments="gain=1.0", header=""):
    write_file("augmentations/mine.py", AUGMENTATION_TEMPLATE.format(**locals()))


def plan(method="supervised", recipe=None, **settings):
    return plan_run("tones", method, recipe=recipe, settings=settings)


@pytest.fixture(autouse=True)
def plugins():
    make_tones(Path("tones"), per_class=5)
    write_network()
    write_method()
    write_augmentation()


def test_settings_reach_the_plugins_and_the_record():
    run = prepare_run(network="mine", hidden=7, augmentation="mine", gain=0)
    assert not build_trainer(run)[0].get_batch(0).labelled[0].any()
    assert train_and_load_weights(run)["network.classifier.weight"].shape == (3, 7)
    record = pipeline.train_run(run)
    assert (record["settings"]["hidden"], record["recipe_changes"]["hidden"]) == (7, 7)


def test_a_setting_changes_the_key_and_the_table_unless_it_is_the_default():
    default, same, changed = plan(network="mine"), plan(network="mine", hidden=4), plan(network="mine", hidden=5)
    assert default.key == same.key != changed.key
    assert default.config.table_key != changed.config.table_key


def test_a_recipe_sets_a_setting_only_for_its_own_network():
    keys = set()
    for hidden in (5, 6):
        write_file("recipes/wide.yaml", f"based_on: quick\nsettings:\n  hidden: {hidden}\n  network: mine\n")
        keys.add(plan(recipe="wide").key)
    assert len(keys) == 2
    assert plan(recipe="wide").config.plugin_settings == {"networks": {"hidden": 6}}
    assert plan(recipe="wide", hidden=4).config.plugin_settings == {}
    shutil.copy("networks/mine.py", "networks/other.py")
    assert plan(recipe="wide", network="other").config.plugin_settings == {}
    write_file("recipes/wide.yaml", "based_on: quick\nsettings:\n  network: mine\n  hidden: 0\n")
    with pytest.raises(SemibreveError, match=r"wide.yaml:4: hidden must be an integer from 1"):
        plan(recipe="wide")


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ("hidden: Count = 4", {"hidden": "many"}, "hidden must be an integer"),
        ("hidden: Count = 4", {"hiden": 5}, "Did you mean 'hidden'"),
        ("hidden: Count = 4", {"hidden": 5, "network": "small_cnn"}, "Unknown setting 'hidden'"),
        ("hidden: Count = 0", {}, "mine.py:7: hidden must be an integer from 1"),
        ("hidden", {}, "mine.py:7: The setting hidden needs a default"),
        ("path: InputPath = str(1)", {}, "mine.py:7: The default of path must be written as a literal"),
        ("path: InputPath = 'absent.pt'", {}, "path of networks/mine.py: absent.pt cannot be read"),
        ("path: InputPath = ''", {}, "contains the working directory"),
        ("hidden=4", {"crop_frames": 7}, "crop_frames must be at least 8"),
    ],
)
def test_an_invalid_setting_fails_at_planning(arguments, settings, message):
    write_network(arguments)
    with pytest.raises(SemibreveError, match=message):
        plan(**{"network": "mine"} | settings)


def test_an_ordinary_argument_or_a_taken_name_keeps_its_default(caplog):
    write_network("hidden=4, activation=nn.ReLU, pooling='mean'", statement="assert pooling == 'mean'")
    run = prepare_run(network="mine", pooling=2)
    build_trainer(run)
    assert run.config.settings["pooling"] == 2
    assert "networks/mine.py:7: pooling keeps its default" in caplog.text


def test_a_subclass_inherits_settings_from_another_file():
    write_file("networks/child.py", "from .mine import Encoder as Base\nclass Encoder(Base):\n    pass\n")
    assert build_trainer(prepare_run(network="child", hidden=9))[1].method.network.width == 9


def test_a_teacher_inherits_settings_only_with_the_network():
    write_method(
        attribute='teachers = {"a": {"method": "supervised"}, "b": {"method": "supervised", "network": "small_cnn"}}'
    )
    teachers = plan("mine", network="mine", hidden=5, crop_frames="none").teachers
    assert teachers["a"].key == plan(network="mine", hidden=5, crop_frames="none").key
    assert teachers["b"].config.plugin_settings == {}


def test_a_suite_sweeps_a_setting_with_a_control_for_each_value():
    methods = [{"method": "fixmatch", "network": "mine", "hidden": [5, 6]}]
    runs = plan_suite(write_suite(methods=methods, labels=["100%"]))
    rows = {(run.config.method.name, run.config.plugin_settings["networks"]["hidden"]) for run in runs}
    assert rows == {(method, hidden) for method in ("fixmatch", "supervised") for hidden in (5, 6)}
    methods = [{"method": "supervised", "network": ["mine", "small_cnn"]}]
    runs = plan_suite(write_suite(methods=methods, labels=["100%"], set={"hidden": 8}))
    assert [run.config.plugin_settings for run in runs] == [{"networks": {"hidden": 8}}, {}]
    with pytest.raises(SemibreveError, match=r"suite.yaml:5: hidden must be an integer"):
        plan_suite(write_suite(set={"network": "mine", "hidden": 0}))


def test_list_shows_each_networks_settings(capsys):
    list_command.main(Namespace(kind="networks"))
    assert " ".join(capsys.readouterr().out.split()).count("mine A linear layer. hidden=4 small_cnn Built in.") == 1


@pytest.mark.parametrize("path", ["weights/a.bin", "weights"])
@pytest.mark.parametrize("declaration", ["constant", "setting"])
@pytest.mark.parametrize(
    ("write_plugin", "selection"),
    [
        (write_network, {"network": "mine"}),
        (write_augmentation, {"augmentation": "mine"}),
        (write_method, {"method": "mine"}),
    ],
)
def test_a_declared_files_content_is_in_the_key(write_plugin, selection, declaration, path):
    if declaration == "constant":
        write_plugin(header=f"INPUT_FILES = [{path!r}]")
    else:
        write_plugin(f"path: InputPath = {path!r}")
    keys = []
    for content in ("old", "new", "old"):
        write_file("weights/a.bin", content)
        keys.append(plan(**selection).key)
    assert keys[0] == keys[2] != keys[1]


def test_a_computed_declaration_is_refused_at_its_line():
    write_network(header="INPUT_FILES = [f'{1}.pt']")
    with pytest.raises(SemibreveError, match=r"mine.py:5: INPUT_FILES must be a list of string literals"):
        plan(network="mine")


@pytest.mark.parametrize("is_during_training", [False, True])
def test_a_file_that_changes_after_planning_gives_no_result(is_during_training):
    write_file("a.bin", "old")
    statement = "__import__('pathlib').Path('a.bin').write_text('new')" if is_during_training else ""
    write_network(header="INPUT_FILES = ['a.bin']", statement=statement)
    run = prepare_run(network="mine")
    if not is_during_training:
        write_file("a.bin", "new")
    with pytest.raises(SemibreveError, match=r"a.bin has changed since this run was planned"):
        pipeline.train_run(run)
    assert not run.is_finished


def test_a_declared_file_outside_the_working_directory_is_mounted(tmp_path):
    write_file(tmp_path / "outside/a.bin", "")
    write_network("hidden=4, path: InputPath | None = None")
    run = prepare_run(network="mine", path=tmp_path / "outside/a.bin")
    assert f"source={tmp_path / 'outside'}" in format_mount_arguments(make_plan([run], None))


@pytest.mark.parametrize(
    ("header", "statement", "expected_line"),
    [
        ("", "torch.load('a' + '.pt')", "FAIL  input files: read but not declared: a.pt (networks/mine.py:10)"),
        (
            "",
            "torch.from_file('a.pt', size=1)",
            "note  input files: named but not declared: a.pt (networks/mine.py:10)",
        ),
        ("INPUT_FILES = ['a.pt']", "import colorsys; torch.load('a.pt')", "ok    input files"),
    ],
)
def test_check_reports_an_undeclared_read(header, statement, expected_line, capsys, monkeypatch):
    monkeypatch.setattr(MethodChecker, "run_checks", lambda _: [])
    torch.save(torch.zeros(1), "a.pt")
    write_network(header=header, statement=statement)
    with pytest.raises(SystemExit) as exit_info:
        check.main(Namespace(name="supervised", set=["network=mine", "hidden=3", "steps=2"]))
    assert expected_line in capsys.readouterr().out
    assert exit_info.value.code == expected_line.startswith("FAIL")


@pytest.mark.parametrize(("crop_frames", "frame_count"), [(None, 64), (16, 16), ("none", 126), (500, 126)])
def test_crop_frames_is_the_length_of_a_view(crop_frames, frame_count):
    settings = {"crop_frames": crop_frames} if crop_frames else {}
    experiment, _ = build_trainer(prepare_run(hop=16, pooling=1, **settings))
    assert experiment.get_batch(0).labelled[0].shape[1] == frame_count


def test_each_crop_frames_value_of_a_recipe_has_its_own_key():
    keys = []
    for settings in ("", "crop_frames: 64", "crop_frames: 32", "crop_frames: none"):
        write_file("recipes/mine.yaml", f"based_on: quick\nsettings: {{{settings}}}")
        keys.append(plan(recipe="mine").key)
    assert keys[0] == keys[1]
    assert len(set(keys)) == 3


def test_a_network_that_accepts_only_the_crop_fails_before_the_first_step():
    write_network(statement="self.linear = nn.Linear(8 * bands, hidden)", output="self.linear(inputs.flatten(1))")
    run = prepare_run(network="mine", crop_frames=8, steps=10**9)
    message = r"networks/mine.py:12: RuntimeError.*views of shape \(4, 8, 16\).*\(2, 32, 16\).*crop_frames=none"
    with pytest.raises(SemibreveError, match=message):
        build_trainer(run)


def test_the_shape_check_changes_no_weights(monkeypatch):
    write_network(
        statement="self.register_buffer('calls', torch.zeros(()))",
        output="self.linear(inputs.mean(1)) + torch.rand(()) + self.calls.add_(1)",
    )
    run = prepare_run(network="mine", crop_frames=8)
    checked_weights = train_and_load_weights(run)
    shutil.rmtree(run.directory)
    monkeypatch.setitem(TRACKS, "tagging", replace(TRACKS["tagging"], check_model=lambda *_: None))
    assert are_weights_equal(checked_weights, train_and_load_weights(run))
