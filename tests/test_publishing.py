"""Which records `publish` releases, path redaction, and the contents of `public/`."""

import json
import shutil
from dataclasses import asdict, fields
from pathlib import Path

import pytest

from helpers import CHECKOUT, make_record, open_dataset, run_semibreve, save_record, write_suite
from semibreve.data.copies import get_public_title
from semibreve.leaderboard.site import Site, write_site
from semibreve.planning.method_spec import read_method
from semibreve.planning.suites import plan_suite
from semibreve.records.publishing import check_published, publish_records
from semibreve.records.redaction import redact_paths, redact_settings
from semibreve.records.schema import Record, RunIdentity
from semibreve.workflow.reports import format_summary

PRIVATE_CORPUS = "from .esc10 import ESC10\nclass Ward(ESC10):\n    title, content = 'Ward', None\n"


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def make_corpus_record(dataset, title, method="supervised", **changes):
    record = make_record(method, dataset=dataset, **changes)
    record["data"]["title"] = title
    return record


def save_planned_records(runs):
    for run in runs:
        planned = asdict(Record.from_run(run))
        save_record(make_record() | {field.name: planned[field.name] for field in fields(RunIdentity)})


def read_site():
    return {str(path): path.read_bytes() for path in Path("public").rglob("*") if path.is_file()}


def site_contains(text):
    return any(text in name or text.encode() in content for name, content in read_site().items())


def test_only_a_corpus_that_declares_itself_public_is_released():
    write_file("datasets/ward.py", PRIVATE_CORPUS)
    save_record(make_corpus_record("esc10", "ESC-10"))
    for dataset in ("ward", "deleted", "fsdd"):
        save_record(make_corpus_record(dataset, "Ward"))
    result = publish_records([])
    assert (list(result.added), result.held_back) == (
        [Path("results/esc10-quick.jsonl")],
        {"ward": 1, "deleted": 1, "fsdd": 1},
    )
    key = open_dataset("ward").key
    write_file("datasets/ward.py", PRIVATE_CORPUS + "    is_public = True\n")
    assert list(publish_records([]).added) == [Path("results/ward-quick.jsonl")]
    assert open_dataset("ward").key == key


def test_every_bundled_corpus_of_recordings_is_public():
    assert [path.stem for path in (CHECKOUT / "datasets").glob("*.py") if not get_public_title(path.stem)] == [
        "synthetic"
    ]


def test_a_dry_run_writes_nothing_and_a_suite_limits_what_is_published():
    save_planned_records(plan_suite(write_suite(datasets=["esc10"], methods=["uda", "vat"])))
    suite = write_suite(datasets=["esc10"], methods=["uda"])
    output = run_semibreve("publish", "--suite", suite, "--dry-run").stdout
    assert "Would add 3 records to results/esc10-quick.jsonl" in output
    assert ("uda" in output, "vat" in output, Path("results").exists()) == (True, False, False)
    run_semibreve("publish", "--suite", suite)
    assert check_published() == 3


@pytest.mark.parametrize(
    "path",
    [
        "/home/ann/w.pt",
        "/scratch/ann lee/o'neil/w.pt",
        "/scratch/ann/12:30/w.pt",
        "file:///scratch/ann/w.pt",
        "FILE://host/ann/w.pt",
        "file:%2F%2F%2Fscratch%2Fann%2Fw.pt",
        "~/ann/w.pt",
        "~ann/w.pt",
        "$HOME/ann/w.pt",
        "../../ann/w.pt",
        r"C:\Users\ann\w.pt",
        r"C:\\Users\\ann lee\\w.pt",
        "d:/ann/w.pt",
        r"\\server\ann\w.pt",
        r"%USERPROFILE%\ann\w.pt",
    ],
)
def test_a_local_path_keeps_its_file_name_only(path):
    for template in ["{}", "weights={},strict", "store:{}", 'No such file: "{}"', "Loaded ({}) in 2 s"]:
        assert redact_paths(template.format(path)) == template.format("…/w.pt")
    assert redact_settings({"weights": path}) == {"weights": "…/w.pt"}


@pytest.mark.parametrize("path", ["/home/ann", "/Users/ann.lee", "/scratch/lee ann/", "~ann", r"C:\Users\ann"])
def test_a_directory_name_is_redacted(path):
    assert redact_settings({"cache": path}) == {"cache": "…"}


def test_text_without_a_local_path_is_unchanged():
    texts = ["at 4/class, https://a.org/home/c and runs/a/b", "facebook/wav2vec2", "…/w.pt", "a / b // 2", "</s>", "~5"]
    texts += [path.read_text() for path in (CHECKOUT / "methods").glob("*.py")]
    assert list(map(redact_paths, texts)) == texts


def test_no_field_of_a_published_record_contains_a_local_path():
    text = "from file:///home/ann/w.pt"
    changes = {name: {"weights": text} for name in ("settings", "method_changes", "network", "frontend", "versions")}
    save_record(make_corpus_record("esc10", "ESC-10", notes=[text], error=text, image=r"C:\ann\image.sif", **changes))
    publish_records([])
    published = Path("results/esc10-quick.jsonl").read_text()
    assert ("ann" in published, published.count("from …/w.pt"), check_published()) == (False, 7, 1)


def test_the_summary_and_its_latex_contain_only_the_suites_runs():
    save_planned_records(plan_suite(write_suite(datasets=["esc10"], methods=["uda", "vat"], seeds=[0, 1])))
    write_site(plan_suite(write_suite(datasets=["esc10"], methods=["uda"])))
    summary = format_summary()
    latex = Path(summary.partition("In LaTeX: ")[2].splitlines()[0]).read_text()
    for text in (summary, latex):
        assert ("uda" in text.lower(), "vat" in text.lower(), "single run" in text.lower()) == (True, False, True)
    assert "methods/vat.html" in Path("public/index.html").read_text()


@pytest.fixture
def private_site():
    """A site with a published run, a private run and a user's own files."""
    save_record(make_corpus_record("esc10", "ESC-10"))
    publish_records([])
    save_record(make_record("secret_method", dataset="secret_data"))
    write_site()
    for name in ("CNAME", ".git/refs/heads/main", "methods/mine.html"):
        write_file(f"public/{name}", "mine")
    assert site_contains("secret")


def assert_site_is_public():
    assert not site_contains("secret")
    assert [Path("public", name).read_text() for name in ("CNAME", ".git/refs/heads/main", "methods/mine.html")] == [
        "mine"
    ] * 3


def test_an_interrupted_build_changes_nothing(private_site, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    original_files = read_site()
    save_record(make_record("secret_too"))
    with monkeypatch.context() as patch:
        patch.setattr(Site, "_render_front_page", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            write_site()
    assert read_site() == original_files
    write_site(scope="published")
    assert_site_is_public()


def test_pages_missing_from_the_inventory_are_removed(private_site):
    write_file("public/.semibreve.json", json.dumps({"files": []}))
    write_file("public/cells/.page.html.0123abcd.partial", "secret")
    write_site(scope="published")
    assert_site_is_public()


@pytest.mark.parametrize("is_recreated", [False, True])
def test_a_kill_between_the_two_renames_loses_no_file(private_site, is_recreated):
    shutil.copytree("public", ".public.build/new")
    Path("public").rename(".public.build/old")
    if is_recreated:
        Path("public").mkdir()
    write_site(scope="published")
    assert_site_is_public()


def test_a_symlinked_output_directory_stays_a_symlink(private_site, tmp_path):
    Path("public").rename(tmp_path / "www")
    Path("public").symlink_to(tmp_path / "www")
    write_site(scope="published")
    assert Path("public").is_symlink()
    assert_site_is_public()


def test_the_published_site_shows_neither_unpublished_code_nor_paths_in_code():
    source = "from .supervised import Supervised\nclass Mine(Supervised):\n    weights = '/home/secret/w.pt'\n"
    write_file("methods/mine.py", source)
    save_record(make_corpus_record("esc10", "ESC-10", "mine", source=read_method("mine").key))
    publish_records([])
    write_site(scope="published")
    assert (site_contains("…/w.pt"), site_contains("secret")) == (True, False)
    write_file("methods/mine.py", source + "    secret_idea = 1\n")
    write_site(scope="published")
    assert not site_contains("secret")
