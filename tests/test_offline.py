"""`semibreve pack`, the job archive and `semibreve merge`."""

import json
import re
import shutil
import sys
import zipfile
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from helpers import TINY, are_weights_equal, run_command, train_and_load_weights, write_suite
from semibreve import SemibreveError, pipeline
from semibreve.cli import merge, pack
from semibreve.offline.merging import merge_runs_archive
from semibreve.planning.suites import plan_suite

# The job may import only what torch and NumPy bring, and what its archive holds.
RESTRICTED_LAUNCHER = """
import runpy, sys
from importlib.machinery import PathFinder
from importlib.metadata import packages_distributions
TORCH_DISTRIBUTIONS = {"torch", "numpy", "sympy", "mpmath", "networkx", "typing_extensions", "setuptools"}
forbidden_names = {name for name, owners in packages_distributions().items() if not TORCH_DISTRIBUTIONS & set(owners)}
class Finder:
    def find_spec(name, *_):
        if name in forbidden_names and not PathFinder.find_spec(name, sys.path[:1]):
            raise ModuleNotFoundError(name, name=name)
sys.meta_path.insert(0, Finder)
# Python 3.12 has no lazy imports.
sys.set_lazy_imports_filter(lambda importer, *_: not str(importer).startswith("semibreve"))
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
GATED_METHOD_SOURCE = """import os, time, semibreve, tqdm
from .fixmatch import FixMatch
class Gated(FixMatch):
    def after_step(self):
        assert os.path.isdir("tones") or all(m.__file__.startswith(os.getcwd()) for m in (semibreve, tqdm))
        if os.path.exists("../slow"):
            os.unlink("../slow")
            os.kill(int(open(f"/proc/{os.getppid()}/stat").read().split()[3]), 15)
            time.sleep(2)
"""
METADATA = json.dumps({"content": "runs"})


def run_job(*arguments):
    return run_command(sys.executable, "-c", RESTRICTED_LAUNCHER, "job.zip", "--processes=1", *arguments, cwd="remote")


def pack_suite(suite, output_path="remote/job.zip"):
    pack.main(Namespace(suite=suite, output=Path(output_path), skip_published=False))


def test_a_job_resumes_after_a_stop_and_its_merged_runs_equal_local_ones(tones, capsys):
    Path("methods").mkdir()
    Path("methods/gated.py").write_text(GATED_METHOD_SOURCE)
    suite = write_suite(methods=["gated"], set=TINY)
    runs = plan_suite(suite)
    pack_suite(suite)
    assert "0 of 3 runs finished" in run_job("--minutes=0.0001").stdout
    Path("remote/slow").touch()
    assert re.search("[0-2] of 3 runs finished", run_job().stdout)
    assert merge_runs_archive(Path("remote/job-runs.zip"))["unfinished"] == 1

    pack_suite(suite)
    result = run_job()
    assert "Resuming from step 1 of 4" in result.stderr
    assert re.search(r"\[\d/\d\] gated, tones, 50%, fold 1, seed 0: [\d.]+%", result.stderr)
    merge.main(Namespace(archives=[Path("remote/job-runs.zip")] * 2))
    assert "merged 0 finished runs" in capsys.readouterr().out.splitlines()[-2]
    assert all(run.is_complete(requires_model=True) for run in runs)
    assert not [path for name in ("failure.json", "checkpoint.pt") for path in Path("runs").rglob(name)]
    with pytest.raises(SemibreveError, match="no runs left"):
        pack_suite(suite)

    merged_weights = [torch.load(run.directory / "weights.pt", weights_only=True) for run in runs]
    shutil.rmtree("runs")
    assert all(map(are_weights_equal, merged_weights, map(train_and_load_weights, runs), strict=True))


def test_pack_overwrites_no_other_file(tones):
    Path("notes.zip").write_text("notes")
    with pytest.raises(SemibreveError, match="is not a job archive"):
        pack_suite(write_suite(), "notes.zip")
    assert Path("notes.zip").read_text() == "notes"


def test_merge_keeps_a_run_that_finished_locally(tones):
    run = plan_suite(write_suite())[0]
    expected = pipeline.prepare_and_train(run)
    with zipfile.ZipFile("job-runs.zip", "w") as archive:
        archive.writestr("job.json", METADATA)
        archive.writestr(f"{run.directory}/result.json", "{}")
    assert merge_runs_archive(Path("job-runs.zip")) == {"kept": 1}
    assert pipeline.train_run(run) == expected


@pytest.mark.parametrize(
    ("members", "damage", "message"),
    [
        ({"job.json": json.dumps({"content": "job"})}, bytes, "This is a job"),
        ({"job.json": "[]"}, bytes, "not the output of a job"),
        ({"runs/a/b/c/d/../../../../../methods/x.py": ""}, bytes, "outside a run directory"),
        ({"/runs/a/b/c/d/e": ""}, bytes, "outside a run directory"),
        ({"methods/a/b/c/d/e": ""}, bytes, "outside a run directory"),
        ({}, lambda content: content[:-30], "truncated or damaged"),
        ({"runs/a/b/c/e/log.txt": "original"}, lambda content: content.replace(b"original", b"modified"), "checksum"),
    ],
)
def test_merge_rejects_an_invalid_archive_before_writing(members, damage, message):
    path = Path("job-runs.zip")
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in ({"job.json": METADATA, "runs/a/b/c/d/log.txt": ""} | members).items():
            archive.writestr(name, text)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SemibreveError, match=message):
        merge_runs_archive(path)
    assert list(Path().iterdir()) == [path]
