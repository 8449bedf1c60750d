"""Which edits to a plugin change a run's key, and what a run records of the code that made it."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from helpers import CHECKOUT, open_dataset, prepare_run, run_command, run_semibreve
from semibreve import Clip, SemibreveError, Speech, __version__, pipeline
from semibreve.core.fs import hash_json
from semibreve.core.paths import PACKAGE
from semibreve.core.plugins import read_sources
from semibreve.core.source_hash import hash_sources
from semibreve.core.version import find_commit
from semibreve.data.clip_index import hash_clips
from semibreve.data.copies import RECEIPT, RELEASED_TEXT_DIGESTS, fetch_corpus, hash_corpus, load_corpus
from semibreve.planning.method_spec import read_method
from semibreve.planning.recipes import read_recipe
from semibreve.planning.resolution import plan_run
from semibreve.tracks.registry import TRACKS

# It has the constructs whose AST differs between Python versions.
GOLDEN_SOURCE = """
import os, numpy as np
from dataclasses import dataclass
type Pair[T] = tuple[T, T]
@dataclass
class Box[T]:
    size: int = 0x10
async def compute(a, /, b=-1.5e3, *rest, c, d=2j, **more):
    text = f"{a!r:>{b}} {c = } {{x}}" "\\U0001fae9" f"{d:{a}.{b}f}" f""
    match {**more, "k": b"\\xff"}:
        case {"k": None | False, **others} if not others:
            return [x async for x in a if x], ..., lambda *, e, f=u"g": e[1:, ::2]
    try:
        with open(os.sep) as one, open(text) as (two, _):
            del one, two
    except* (OSError, ValueError) as error:
        raise np.AxisError(0) from error
"""
DOCSTRING_EDIT = ('"""', '"""Edited. ')
DATACLASS_HEADER = "from dataclasses import dataclass\n@dataclass\nclass A:\n    "


def hash_text(text, kind="methods"):
    return hash_sources({"plugin": text}, kind)


def write_file(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def write_edited_plugin(path, old, new):
    text = (CHECKOUT / path).read_text()
    assert old in text
    write_file(path, text.replace(old, new, 1))


def write_plugin_with_edited_comments(path):
    """Copy the bundled plugin at `path`, with an edited module docstring and an additional comment."""
    write_edited_plugin(path, *DOCSTRING_EDIT)
    write_file(path, Path(path).read_text() + "# Edited\n")


def test_the_hash_is_pinned_across_python_versions():
    assert hash_text(GOLDEN_SOURCE) == "f2ea221dd9a82b1c"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("x = f(1, 'a')", '"""Doc."""\n# Comment\nx = f(\n    0x1,\n    "a",\n)\n"""Attribute doc."""'),
        ("class A: pass", "class A:\n    'Doc.'\n    title = 'A'"),
        (
            "def f(x, *a, k=1): y = x",
            "from torch import Tensor\ndef f(x: Tensor, *a: int, k: int = 1) -> None: y: int = x",
        ),
        ("class A(Method): x = 1", "from __future__ import annotations\nclass A(Method):\n    y: int\n    x: int = 1"),
        ("x = 1", "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from os import PathLike\nx = 1"),
        ("from os import sep, name\nimport math", "import math\nfrom os import name\nfrom os import sep"),
        (DATACLASS_HEADER + "x: int", DATACLASS_HEADER + "x: float"),
        ("class A:\n    title = 'a'\nx.title()", "class A:\n    title = 'b'\nx.title()"),
    ],
)
def test_an_edit_without_effect_keeps_the_hash(before, after):
    assert hash_text(before) == hash_text(after)


@pytest.mark.parametrize(
    ("template", "values"),
    [
        ("x = {}", ["0", "0.0", "False", "None", "''", "b''", "'0'", "()", "[]", "'# a'", "'# b'"]),
        ("match x:\n    case {}: f()", ["None", "False", "0", "_"]),
        ("x = f'{}'", ["{a}", "{a!r}", "{a:.1f}", "{a=}", "{{a}}", "{a} "]),
        ("x = y[{}]", ["0:", ":0", "::0", ":"]),
        ("if x:\n    f()\n{}g()", ["", "    "]),
        (
            DATACLASS_HEADER + "a: int\n    {}",
            ["", "b: int", "b = 1", "b: int = 1", "b: ClassVar[int] = 1", "title: str = ''"],
        ),
        ("class A(NamedTuple):\n    {}", ["a: int", "a: int; b: int", "b: int; a: int"]),
        ("class A(BaseModel):\n    a: {} = 1", ["int", "float"]),
        ("@f.register\ndef g(x: {}): return 1", ["int", "float"]),
        ("class A:\n    title = '{}'\n    def f(self): return self.title", ["a", "b"]),
        ("class A:\n    title = '{}'\n    folders = [title]", ["a", "b"]),
        ("N = {}\nclass A:\n    title = str(N)\n    width = N", ["1", "2"]),
        ("class A(Enum):\n    title = {}", ["1", "2"]),
        ("class A:\n    development = {}", ["True", "False"]),
        ("from torch.nn import {} as Activation", ["ReLU", "GELU"]),
        ("from {0} import sqrt\nfrom {1} import sqrt", [("math", "numpy"), ("numpy", "math")]),
        ("x = " + "1 + " * 600 + "{}", ["1", "2"]),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_an_edit_with_effect_changes_the_hash(template, values):
    texts = [template.format(*value) if isinstance(value, tuple) else template.format(value) for value in values]
    assert len({*map(hash_text, texts)}) == len(values)


@pytest.mark.parametrize(
    ("path", "old", "new", "is_rerun"),
    [
        ("methods/fixmatch.py", '):\n    """', '):\n    """Edited. ', False),
        ("methods/fixmatch.py", "    views =", "    title = 'FixMatch (ours)'  # Shown\n    views =", False),
        ("methods/fixmatch.py", "weight: Weight", "weight: float", False),
        ("methods/fixmatch.py", "= 0.7", "= 0.8", True),
        ("networks/embedding_head.py", *DOCSTRING_EDIT, False),
        ("networks/embedding_head.py", "nn.ReLU", "nn.GELU", True),
        ("augmentations/embedding_swap.py", "\ndef augment(", "\n# Tuned\ndef augment(", False),
        ("augmentations/embedding_swap.py", "= 12", "= 13", True),
        ("datasets/urbansound8k.py", *DOCSTRING_EDIT, False),
        ("datasets/urbansound8k.py", 'title = "', 'title = "The ', False),
        ("datasets/urbansound8k.py", "non-commercial use", "research", False),
        ("datasets/urbansound8k.py", "J. Salamon", "Justin Salamon", False),
        (
            "datasets/urbansound8k.py",
            "    sizes =",
            "    is_public = shareable = development = True\n    sizes =",
            False,
        ),
        ("datasets/urbansound8k.py", "zenodo.org", "mirror.invalid", False),
        ("datasets/urbansound8k.py", "md5:9", "md5:8", True),
        ("datasets/urbansound8k.py", 'row["class"]', 'row["classID"]', True),
    ],
)
def test_only_an_edit_to_code_changes_a_run_key(path, old, new, is_rerun):
    before = plan_run("urbansound8k", "fixmatch", recipe="pretrained").key
    write_edited_plugin(path, old, new)
    assert (plan_run("urbansound8k", "fixmatch", recipe="pretrained").key != before) == is_rerun


def test_a_combined_corpus_ignores_comments_in_itself_and_its_components():
    before = open_dataset("noisy_speech").key
    write_plugin_with_edited_comments("datasets/noisy_speech.py")
    write_plugin_with_edited_comments("datasets/speechocean762.py")
    assert open_dataset("noisy_speech").key == before
    assert {*open_dataset("noisy_speech").sources} == {"noisy_speech", "speechocean762", "esc10"}


@pytest.mark.parametrize(("checksum", "key_count"), [("md5:0", 1), (None, 2)])
def test_a_url_is_hashed_only_without_a_checksum(checksum, key_count):
    keys = set()
    for url in ("https://one.invalid", "https://two.invalid"):
        write_file(
            "datasets/mine.py",
            f"from semibreve import Archive, Corpus\nURL = {url!r}\nclass Mine(Corpus):\n    title = 'Mine'\n"
            f"    folders = ['mine']\n    sizes = {{1: 2}}\n    archive = Archive(URL + '/a.zip', {checksum!r})",
        )
        keys.add(open_dataset("mine").key)
    assert len(keys) == key_count


def test_an_editable_module_is_hashed_by_its_code(monkeypatch):
    write_file(
        "methods/mine.py", "import lab\nfrom .supervised import Supervised\nclass M(Supervised): x = lab.A.title"
    )
    write_file("packages/lab/__init__.py", "")
    monkeypatch.syspath_prepend(Path("packages").absolute())
    keys = []
    for text in ("class A: title = 1", "# Comment\nclass A:\n    'Doc.'\n    title: int = 1", "class A: title = 2"):
        write_file("packages/lab/__init__.py", text)
        keys.append(read_method("mine").key)
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    "name", ["esc50", "speech_commands", "speechocean762", "synthetic", "urbansound8k", "voicebank"]
)
def test_each_released_corpus_is_matched_to_its_released_receipts(name):
    # After an edit to a plugin that lists the same clips, update its key in `RELEASED_TEXT_DIGESTS`.
    with load_corpus(name) as (corpus, sources):
        assert hash_corpus(corpus, sources) in RELEASED_TEXT_DIGESTS


def test_a_receipt_keyed_by_raw_text_keeps_a_copy_official():
    fetch_corpus("synthetic")
    official = open_dataset("synthetic")
    receipt_path = Path("data/synthetic", RECEIPT)
    receipt_path.write_text(json.dumps({"6f93d0ae63f1b5ac": official.clip_index.key}))
    write_plugin_with_edited_comments("datasets/synthetic.py")
    assert (open_dataset("synthetic").verification, open_dataset("synthetic").key) == ("official", official.key)
    write_edited_plugin("datasets/synthetic.py", "default_rng(0)", "default_rng(1)")
    assert open_dataset("synthetic").verification == "unverified"
    receipt_path.write_text(json.dumps({hash_json(read_sources("datasets", "synthetic")): official.clip_index.key}))
    assert open_dataset("synthetic").verification == "official"


def test_the_key_of_a_speech_clip_is_pinned():
    write_file("a.wav", "noisy")
    write_file("b.wav", "clean")
    speech = Speech(Path("b.wav"), ("café",), (("K", "AE"),), (2.0, 0.4), True, False)
    assert hash_clips([Clip(Path("a.wav"), None, speech=speech)], Path()).key == "b7293d347672d8bf"


def test_a_protocol_reruns_its_recipe_and_those_derived_from_it(monkeypatch):
    def get_keys():
        names = ("quick", "pretrained", "fine_tuned", "paper", "mine")
        return {name: plan_run("esc10", "vat", recipe=name).key for name in names}

    def find_reruns(name, old, new):
        before = get_keys()
        path = Path(f"bundled/workflow/recipes/tagging/{name}.yaml")
        path.write_text(path.read_text().replace(old, new))
        return {name for name, key in get_keys().items() if key != before[name]}

    shutil.copytree(CHECKOUT / "workflow/recipes", "bundled/workflow/recipes")
    monkeypatch.setitem(TRACKS, "tagging", replace(TRACKS["tagging"], recipes_root=Path("bundled/workflow/recipes")))
    write_file("recipes/mine.yaml", "based_on: quick")
    protocol = read_recipe("quick").protocol
    assert find_reruns("quick", f"protocol: {protocol}", "protocol: 100") == {"quick", "mine"}
    assert find_reruns("pretrained", "protocol: 1", "protocol: 100") == {"pretrained", "fine_tuned"}
    assert find_reruns("fine_tuned", "based_on:", "protocol: 101\nbased_on:") == {"fine_tuned"}
    with pytest.raises(SemibreveError, match=r"fine_tuned.yaml:\d+: protocol must exceed the base recipe's 101"):
        find_reruns("pretrained", "protocol: 100", "protocol: 101")


def test_a_run_stores_the_planned_sources_and_versions():
    write_plugin_with_edited_comments("methods/fixmatch.py")
    planned_text = Path("methods/fixmatch.py").read_text()
    plan = pickle.dumps(prepare_run("synthetic", "uda", augmentation="embedding_swap", network="embedding_head"))
    write_file("methods/fixmatch.py", "raise SystemExit")
    run = pickle.loads(plan)
    versions = pipeline.train_run(run)["versions"]
    assert (versions["semibreve"], versions.get("commit")) == (__version__, find_commit(PACKAGE))
    directory = run.directory / "sources"
    assert (directory / "methods/fixmatch.py").read_text() == planned_text
    assert {path.relative_to(directory).as_posix() for path in directory.glob("*/*")} == {
        "methods/fixmatch.py",
        "methods/uda.py",
        "networks/embedding_head.py",
        "augmentations/embedding_swap.py",
        "datasets/synthetic.py",
    }


def test_the_commit_is_not_read_from_an_enclosing_repository():
    run_command("git", "init")
    run_command(
        "git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "commit", "--allow-empty", "-m", "First"
    )
    assert find_commit(Path("src/semibreve").absolute()) == run_command("git", "rev-parse", "HEAD").stdout.strip()
    assert find_commit(Path("vendor/src/semibreve").absolute()) is None
    package_directory = Path("site-packages/semibreve").absolute()
    assert find_commit(package_directory) is None
    origin = {"url": "https://example.invalid/semibreve", "vcs_info": {"vcs": "git", "commit_id": "abc123"}}
    write_file("installed/semibreve-1.0.dist-info/direct_url.json", json.dumps(origin))
    assert find_commit(Path("installed/semibreve").absolute()) == "abc123"


def test_the_version_option_prints_the_version():
    assert run_semibreve("--version").stdout == f"semibreve {__version__}\n"
