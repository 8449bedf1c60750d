"""Defaults and validation at planning: label budgets, identical views, size limits, YAML and unknown settings."""

from pathlib import Path

import pytest

import semibreve as api
from helpers import METHODS, TINY, TRACK_OF, run_semibreve, write_suite
from semibreve import SemibreveError
from semibreve.core.paths import BUNDLED_SUITES, list_documents
from semibreve.core.synonyms import SETTING_SYNONYMS, suggest_settings
from semibreve.planning import run_config, suites
from semibreve.planning.method_spec import read_method
from semibreve.planning.recipes import read_recipe
from semibreve.planning.resolution import plan_run
from semibreve.planning.suites import plan_suite


def write_file(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    return path


def plan_suite_text(text):
    return plan_suite(write_file("suite.yaml", text))


def test_the_default_budget_is_all_labels_for_user_data_and_the_tracks_for_a_corpus(tones):
    assert [str(plan_run(name, "fixmatch").labels) for name in ("tones", "esc10")] == ["100%", "10%"]
    assert str(plan_run("tones", "fixmatch", labels="10%").labels) == "10%"
    runs = plan_suite_text("datasets: [tones, esc10]\nmethods: fixmatch")
    budgets = {(run.config.dataset.name, str(run.labels)) for run in runs if run.config.method.name == "fixmatch"}
    assert budgets == {("tones", "100%"), ("esc10", "10%")}
    clip_counts = api.train("tones", "supervised", **TINY)["clips"]
    assert (clip_counts["labelled"] + clip_counts["test"], clip_counts["unlabelled"]) == (30, 0)


@pytest.mark.parametrize("method", METHODS)
def test_identical_views_are_rejected_unless_the_method_has_another_perturbation(method):
    single_view_methods = {"supervised", "pseudo_label", "noisy_student", "label_propagation"}
    if method in {*single_view_methods, "mean_teacher", "deep_co_training", "vat"}:
        plan_run("esc10", method, recipe="paper")
        return
    for options in ({"recipe": "paper"}, {"settings": {"augment": False}}):
        with pytest.raises(SemibreveError, match=f"{method}:? .*identical.*Set augment=true"):
            plan_run("esc10", method, **options)
    for settings in ({"augment": True}, {"augmentation": "embedding_swap"}):
        plan_run("esc10", method, recipe="paper", settings=settings)


def test_the_view_check_covers_plugins_and_names_the_suite_line():
    source = "from .pi_model import PiModel\nclass Mine(PiModel):\n    {}\n"
    suite = "datasets: esc10\nrecipe: paper\nmethods:\n- vat\n- mine"
    write_file("methods/mine.py", source.format("views = {'unlabelled': ['strong', 'strong']}"))
    with pytest.raises(SemibreveError, match=r"^suite.yaml:5: mine .*augment=true"):
        plan_suite_text(suite)
    for declaration in ("needs_distinct_views = False", "views = {'unlabelled': ['plain', 'plain']}"):
        write_file("methods/mine.py", source.format(declaration))
        assert plan_suite_text(suite)


@pytest.mark.parametrize("name", list_documents(BUNDLED_SUITES))
def test_every_bundled_suite_plans(name):
    assert plan_suite(name)


@pytest.mark.parametrize(
    ("dataset", "method", "setting", "maximum"),
    [
        ("esc10", "fixmatch", "batch_size", 4096),
        ("esc10", "fixmatch", "unlabelled_ratio", 1024),
        ("esc10", "fixmatch", "threads", 1024),
        ("esc10", "comatch", "memory", 2**20),
        ("noisy_speech", "spectral", "batch_size", 1024),
        ("speechocean762", "ctc", "batch_size", 1024),
        ("speechocean762", "ctc", "gru_layers", 16),
        ("speechocean762", "ctc", "width", 2048),
        ("speechocean762", "ctc", "direction_width", 2048),
        ("speechocean762", "ctc", "channels", 1024),
        ("speechocean762", "word_detection", "batch_size", 1024),
        ("speechocean762", "word_detection", "width", 2048),
    ],
)
def test_a_size_is_accepted_up_to_its_maximum(dataset, method, setting, maximum):
    plan_run(dataset, method, settings={setting: maximum})
    with pytest.raises(SemibreveError, match=f"{setting} must be at most {maximum:,}"):
        plan_run(dataset, method, settings={setting: maximum + 1})


def test_invalid_sizes_are_rejected_in_suites_recipes_and_combinations():
    with pytest.raises(SemibreveError, match=r"^suite.yaml:5: batch_size must be at most"):
        plan_suite(write_suite(set={"batch_size": 10**9}))
    write_file("recipes/mine.yaml", "based_on: quick\nsettings:\n  unlabelled_ratio: 1e300")
    with pytest.raises(SemibreveError, match=r"mine.yaml:3: unlabelled_ratio must be at most"):
        plan_run("esc10", "fixmatch", recipe="mine")
    with pytest.raises(SemibreveError, match="batch_size=1000 times unlabelled_ratio=1000 exceeds"):
        plan_run("esc10", "fixmatch", settings={"batch_size": 1000, "unlabelled_ratio": 1000})
    with pytest.raises(SemibreveError, match="must be even, not 65"):
        plan_run("speechocean762", "word_detection", settings={"width": 65})


@pytest.mark.parametrize("null", ["", "null", "~", "{}", "\n  # steps: 5"])
def test_an_empty_settings_mapping_is_accepted(null):
    write_file("recipes/mine.yaml", f"based_on: quick\nsettings: {null}")
    runs = plan_suite_text(f"datasets: esc10\nmethods: fixmatch\nrecipe: mine\nset: {null}")
    assert {run.config.settings["max_steps"] for run in runs} == {4000}


def test_merge_keys_follow_yaml_precedence():
    runs = plan_suite_text(
        "defaults:\n  first: &first {steps: 5, weight: 2}\n  second: &second {steps: 6, weight: 3, ramp: 0.9}\n"
        "datasets: esc10\n"
        "methods:\n- &base {weight: 4, <<: [*first, *second], method: fixmatch}\n- {<<: *base, method: uda}\n"
    )
    settings = {run.config.method.name: run.config.settings | run.config.method_settings for run in runs}
    for method in ("fixmatch", "uda"):
        assert [settings[method][name] for name in ("steps", "weight", "ramp")] == [5, 4, 0.9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("set: {steps: }", "steps in set has no value"),
        ("set:\xa0{steps: 5}: x", "no-break spaces"),
        ("set: {<<: 5}", "takes a mapping"),
        ("set: &loop {<<: *loop}", "Aliases expand past"),
        ("defaults: &unused {steps: 5}", "Unknown key 'defaults'"),
        ("seed: &seeds [1]\nfolds: *seeds", "Did you mean 'seeds'"),
        ("seed_list: *datasets", "Unknown key 'seed_list'"),
        (f"labels: [&a {'1' * 4000}, {'*a,' * 300}]", "Aliases expand past 1,000,000 characters"),
        (f"labels: {'1' * 5000}", "limit of 4,096 characters"),
    ],
    ids=[
        "empty_value",
        "no_break_space",
        "merged_scalar",
        "cycle",
        "unused_anchor",
        "misspelt_key",
        "alias_value",
        "repeated_string",
        "long_string",
    ],
)
def test_invalid_yaml_is_rejected_with_its_line(text, message):
    with pytest.raises(SemibreveError, match=f"^suite.yaml:3: .*{message}"):
        plan_suite_text(f"datasets: &datasets esc10\nmethods: fixmatch\n{text}")


@pytest.mark.parametrize(
    "text",
    [
        "datasets: esc10\nmethods: fixmatch\nseeds: [0, 1]",
        "datasets: [esc10, fsdd]\nmethods: [supervised, {method: uda, steps: [5, 6]}]\nlabels: [5%, 100%]",
        "datasets: speechocean762\nmethods: teacher_student\nseeds: [0, 1]",
    ],
    ids=["controls", "controls_per_sweep", "teachers"],
)
def test_the_run_limit_counts_every_run(monkeypatch, text):
    run_count = len(plan_suite_text(text))
    monkeypatch.setattr(suites, "MAX_RUNS", run_count)
    assert len(plan_suite_text(text)) == run_count
    monkeypatch.setattr(suites, "MAX_RUNS", run_count - 1)
    with pytest.raises(SemibreveError, match=r"^suite.yaml: .*limit of"):
        plan_suite_text(text)


def test_a_suite_over_the_run_limit_is_rejected_before_expansion(monkeypatch):
    monkeypatch.setattr(suites, "make_run_config", lambda *_: pytest.fail("The suite was expanded."))
    with pytest.raises(SemibreveError, match="limit of 200,000 runs"):
        plan_suite_text(f"datasets: esc10\nmethods: fixmatch\nseeds: {list(range(14_000))}")


@pytest.mark.parametrize(
    ("constant", "expected"),
    [
        ("USER_DATA_VERSION", [(True, True, True), (False, False, False), (False, False, False)]),
        ("VALIDATION_SPLIT_VERSION", [(False, False, False), (True, False, True), (False, False, False)]),
    ],
)
def test_a_data_version_invalidates_only_its_runs_and_caches(tones, monkeypatch, constant, expected):
    def get_keys():
        cases = [("tones", {}), ("esc10", {"validation": 0.1}), ("esc10", {})]
        runs = [plan_run(dataset, "supervised", settings=settings) for dataset, settings in cases]
        return [(run.key, run.config.features_directory, run.split_path) for run in runs]

    original_keys = get_keys()
    monkeypatch.setattr(run_config, constant, -1)
    is_changed = [
        tuple(old != new for old, new in zip(*pair, strict=True))
        for pair in zip(original_keys, get_keys(), strict=True)
    ]
    assert is_changed == expected


@pytest.mark.parametrize(
    ("method", "name", "expected"),
    [
        ("fixmatch", "ema", "'averaging'"),
        ("fixmatch", "ema_decay", "'averaging'"),
        ("mean_teacher", "ema_decay", "'averaging' or 'decay'"),
        ("fixmatch", "n_mels", "'bands'"),
        ("fixmatch", "N-Mels", "'bands'"),
        ("fixmatch", "lr", "'learning_rate'"),
        ("fixmatch", "n_fft", "'fft'"),
        ("fixmatch", "hop_length", "'hop'"),
        ("fixmatch", "sr", "'sample_rate'"),
        ("fixmatch", "wd", "'weight_decay'"),
        ("fixmatch", "num_steps", "'steps'"),
        ("fixmatch", "num_train_iter", "'steps'"),
        ("fixmatch", "uratio", "'unlabelled_ratio'"),
        ("fixmatch", "p_cutoff", "'threshold'"),
        ("balanced_match", "threshold", "'first_threshold' or 'last_threshold'"),
        ("fixmatch", "clip_grad", "'gradient_limit'"),
        ("fixmatch", "warmup", "'warm_up'"),
        ("fixmatch", "num_workers", "'threads'"),
        ("fixmatch", "backbone", "'network' or 'encoder'"),
        ("ctc", "backbone", "'network'"),
        ("uda", "T", "'temperature'"),
        ("fixmatch", "lambda_u", "'weight'"),
        ("deep_co_training", "lambda_u", "'agreement_weight'"),
        ("fixmatch", "lerning_rate", "'learning_rate'"),
    ],
)
def test_an_unknown_setting_is_rejected_with_a_suggestion(method, name, expected):
    with pytest.raises(SemibreveError, match=rf"^Unknown setting '{name}'\. Did you mean {expected}\? "):
        api.train("esc10", method, **{name: 1})


@pytest.mark.parametrize(
    ("method", "name"), [("fixmatch", "T"), ("supervised", "p_cutoff"), ("supervised", "weight"), ("ctc", "n_mels")]
)
def test_a_setting_of_another_method_or_track_is_not_suggested(method, name):
    with pytest.raises(SemibreveError, match=rf"^Unknown setting '{name}'\. Choose from: "):
        api.train("esc10", method, **{name: 1})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("methods: fixmatch\nset: {n_mels: 32}", r"^suite.yaml:3: .*Did you mean 'bands'\?"),
        ("methods: [supervised, uda]\nset: {T: 0.5}", r"^suite.yaml:3: .*Did you mean 'temperature'\?"),
        ("methods:\n- {method: fixmatch, p_cutoff: [0.8, 0.9]}", r"^suite.yaml:3: .*Did you mean 'threshold'\?"),
        ("methods: mean_teacher\nrecipe: mine", r"mine.yaml:3: .*Did you mean 'averaging'\?"),
    ],
    ids=["set", "set_of_one_method", "method", "recipe"],
)
def test_a_synonym_in_a_suite_or_recipe_suggests_the_setting(text, message):
    write_file("recipes/mine.yaml", "based_on: quick\nsettings:\n  ema: 0.9")
    with pytest.raises(SemibreveError, match=message):
        plan_suite_text(f"datasets: esc10\n{text}")


def test_a_synonym_on_the_command_line_suggests_the_setting():
    result = run_semibreve("train", "--dataset=esc10", "--method=fixmatch", "--set", "n_mels=32", status=1)
    assert "Unknown setting 'n_mels'. Did you mean 'bands'?" in result.stderr


def test_a_plugin_setting_with_a_similar_name_is_suggested():
    assert suggest_settings("nmels", ["bands", "n_mels"]) == ["n_mels"]
    assert suggest_settings("lambda_u", ["lambda_ulb", "steps"]) == ["lambda_ulb"]


def test_every_synonym_belongs_to_an_existing_setting():
    owners = [*map(read_method, TRACK_OF), *(read_recipe("quick", track) for track in set(TRACK_OF.values()))]
    assert SETTING_SYNONYMS.keys() <= {name for owner in owners for name in owner.annotations}
