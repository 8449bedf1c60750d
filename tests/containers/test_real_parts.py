"""End-to-end tests with real Apptainer, Podman and Slurm, on ESC-10 outside the working directory."""

import os
import re
import shutil
from pathlib import Path

import pytest

from helpers import BIN, CHECKOUT, make_tones, read_records, run_command, run_semibreve, write_suite

pytestmark = pytest.mark.containers

ISOLATION_CHECK_SOURCE = """
import importlib.util, sys
from .supervised import Supervised

class Isolated(Supervised):
    def after_step(self):
        assert sys.prefix == "/opt/python"
        assert not importlib.util.find_spec("snakemake") and not importlib.util.find_spec("from_the_host")
"""


def read_metrics_and_curves(directory="."):
    return {name: (record["metrics"], record["curve"]) for name, record in read_records(directory).items()}


def write_esc10_suite(**changes):
    return write_suite(datasets=["esc10"], labels=["10%"], set={"steps": 40}, **{"methods": ["fixmatch"]} | changes)


def run_without_container(suite):
    Path("plain").mkdir()
    run_semibreve("run", Path(suite).absolute(), cwd="plain")
    return read_metrics_and_curves("plain")


@pytest.fixture(scope="session")
def built_images():
    """The paths of the images that tests build. They are large, so they are deleted at teardown."""
    yield (images := [])
    for image in images:
        image.unlink()


def test_the_dag_builds_the_image_once_and_trains_in_it(real_data, podman, pip_options, built_images, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", podman)
    config = [
        f"suite={write_esc10_suite()}",
        "base_image=localhost/base",
        "builder=docker",
        f"pip_options={pip_options}",
    ]
    command = [
        BIN / "snakemake",
        "-s",
        CHECKOUT / "Snakefile",
        "--cores",
        "all",
        "--use-singularity",
        "--config",
        *config,
    ]
    assert run_command(*command, "--printshellcmds").text.count("localrule image:") == 1
    (image,) = Path("cache/images").glob("*.sif")
    built_images.append(image.absolute())
    assert {record["image"] for record in read_records().values()} == {image.name}
    assert len(read_metrics_and_curves()) == 3
    assert read_metrics_and_curves() == run_without_container("suite.yaml")

    # A new plugin needs no rebuild, and cannot import the host's packages.
    Path("methods").mkdir()
    Path("methods/isolated.py").write_text(ISOLATION_CHECK_SOURCE)
    Path("from_the_host.py").touch()
    monkeypatch.setenv("PYTHONPATH", os.getcwd())
    write_esc10_suite(methods=["isolated"])
    result = run_command(*command, "--printshellcmds")
    assert (result.text.count("localrule image:"), result.text.count("localrule train:")) == (0, 1)


def test_user_data_with_special_characters_in_its_path_is_mounted(tools, built_images):
    # Apptainer mounts /tmp by itself, so the data must lie elsewhere.
    data_directory = make_tones(tools / "my data, 1:2 'x'")
    try:
        run_semibreve(
            "run",
            write_suite(datasets=[str(data_directory)]),
            "--use-singularity",
            "--config",
            f"image={built_images[0]}",
        )
    finally:
        shutil.rmtree(data_directory)
    assert [record["image"] for record in read_records().values()] == [built_images[0].name] * 2


def test_slurm_shards_short_runs_and_retries_a_killed_one(real_data, tools, built_images, slurm):
    expected = run_without_container(write_esc10_suite())
    Path("methods").mkdir()
    Path("methods/once.py").write_text(
        "import os\nfrom .supervised import Supervised\nclass Once(Supervised):\n    def after_step(self):\n"
        "        if not os.path.exists('killed'):\n            open('killed', 'w'), os.kill(os.getpid(), 9)\n"
    )
    flags = ["--slurm-no-account", "--slurm-status-command=squeue", "--slurm-init-seconds-before-status-checks=5"]
    suite = write_esc10_suite(methods=["once", "fixmatch"])
    image = f"image={built_images[0]}"
    run_semibreve("run", suite, "--profile", "slurm", "--use-singularity", *flags, "--config", image, timeout=900)
    assert expected.items() < read_metrics_and_curves().items()
    assert {record["image"] for record in read_records().values()} == {built_images[0].name}
    # The features job, the shard of four runs, and its retry.
    assert len(re.findall("submit_batch_job", slurm.read_text())) == 3
    jobs = run_command("scontrol", "show", "jobs").stdout
    assert "TimeLimit=01:00:00" in jobs
    assert "TimeLimit=02:00:00" in jobs


def test_slurm_trains_a_shard_in_one_process_and_shows_its_progress(tones, slurm):
    Path("methods").mkdir()
    Path("methods/marker.py").write_text(
        "import os\nfrom .supervised import Supervised\nclass Marker(Supervised):\n"
        "    def after_step(self):\n        open(f'pid{os.getpid()}', 'w')\n"
    )
    flags = ["--slurm-no-account", "--slurm-status-command=squeue", "--slurm-init-seconds-before-status-checks=5"]
    suite = write_suite(methods=["marker"], labels=["100%"], seeds=[0, 1, 2])
    result = run_semibreve("run", suite, "--profile", "slurm", "--retries=0", *flags, timeout=600)
    assert (len(read_records()), len(list(Path().glob("pid*")))) == (6, 1)
    assert re.findall(r"(?m)^\[(\d)/6\] ", result.stderr) == list("123456")


def test_apptainer_alone_builds_the_image(tools, pip_options, built_images, tones, working_directory, monkeypatch):
    """A definition's commands cannot run as a restricted machine's root, so the build runs as `nobody`."""
    for directory in [working_directory, *working_directory.parents[:3]]:
        directory.chmod(0o755)
    Path("bin").mkdir()
    Path("bin/apptainer").write_text(
        f'#!/bin/sh\nreal={shutil.which("apptainer")}\n[ "$1" = build ] || exec $real "$@"\nshift\n'
        'chown -R nobody . "$APPTAINER_TMPDIR"\n'
        'HOME=$PWD exec setpriv --reuid=nobody --regid=nogroup --clear-groups $real build --ignore-subuid "$@"\n'
    )
    Path("bin/apptainer").chmod(0o755)
    monkeypatch.setenv("PATH", f"{working_directory}/bin:{os.environ['PATH']}")
    run_command(
        tools / "apptainer/bin/apptainer", "build", "--mksquashfs-args=-all-root -noD -noF", "base.sif", tools / "base"
    )
    config = ["base_image=base.sif", "builder=apptainer", f"pip_options={pip_options}"]
    run_semibreve("run", write_suite(), "--use-singularity", "--config", *config)
    built_images += Path.cwd().rglob("*.sif")
    assert [record["image"][:10] for record in read_records().values()] == ["semibreve-"] * 2
