"""Apptainer versions, Slurm partitions and GPUs, through fake executables and mocks."""

import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from helpers import prepare_run, run_semibreve, write_suite
from semibreve import SemibreveError
from semibreve.cli import doctor
from semibreve.planning.shards import Shard
from semibreve.training.hardware import choose_hardware
from semibreve.workflow import apptainer
from semibreve.workflow.builders import build_image
from semibreve.workflow.images import choose_image
from semibreve.workflow.schedule import Scheduler
from semibreve.workflow.slurm import GpuPlacement, choose_gpu_placement, read_partitions

SINFO_OUTPUT = """cpu* up 2-00:00:00 (null)
broken down infinite gpu:4
debug up 30:00 gpu:1
gpu up 1-00:00:00 tmpdisk:100G
gpu up 1-00:00:00 tmpdisk:100G,gpu:a100:4(S:0-1)
long up infinite gpu:v100:2
"""


@pytest.fixture
def install_executable(monkeypatch):
    directory = Path("bin").absolute()
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
    for name in ("TMPDIR", "APPTAINER_TMPDIR", "SINGULARITY_TMPDIR"):
        monkeypatch.delenv(name, raising=False)

    def write_executable(name, script):
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)

    return write_executable


@pytest.mark.parametrize(
    ("version", "expected_options"),
    [
        ("apptainer version 1.4.5", ["--mksquashfs-args=-Xcompression-level 1"]),
        ("apptainer version 1.1.9-1.el8", []),
        ("singularity-ce version 4.1.2-jammy", []),
    ],
)
def test_the_build_uses_only_options_that_the_runtime_has(install_executable, version, expected_options):
    script = f'[ "$1" = --version ] && echo {version} || {{ printf "%s\\n" "$@"; cat apptainer.def; }} > image.sif'
    install_executable("apptainer", script)
    image = choose_image({"builder": "apptainer", "base_image": "localhost/base"})
    build_image(image)
    arguments, _, definition = Path(image.location).read_text().partition("apptainer.def\n")
    assert arguments.splitlines() == ["build", *expected_options, "image.sif"]
    assert "Bootstrap: docker\nFrom: localhost/base\n" in definition
    assert "{{" not in definition


def test_doctor_reports_a_singularity_that_is_too_old(install_executable, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{Path('none.sock').absolute()}")
    install_executable("apptainer", "echo singularity version 3.8.7")
    severity, message = next(doctor._check_containers())
    assert (severity, "singularity 3.8" in message, "Fix:" in message) == ("problem", True, True)


def test_the_build_unpacks_on_a_local_file_system_unless_overridden(install_executable, monkeypatch, tmp_path):
    install_executable("stat", 'case "$*" in *shared*) echo lustre;; *) echo xfs;; esac')
    small, large, shared, scratch = directories = [tmp_path / name for name in ("small", "large", "shared", "scratch")]
    for directory in directories:
        directory.mkdir()
    monkeypatch.setattr(apptainer, "SYSTEM_TEMPORARY_DIRECTORIES", (str(small), str(large)))
    free_bytes = {str(small): 2e9, str(large): 20e9, str(shared): 1e15}
    monkeypatch.setattr("shutil.disk_usage", lambda directory: SimpleNamespace(free=free_bytes[directory]))

    def get_build_directory():
        with apptainer.open_build_environment(shared) as environment:
            assert environment["APPTAINER_TMPDIR"] == environment["SINGULARITY_TMPDIR"]
            return Path(environment["APPTAINER_TMPDIR"])

    assert get_build_directory().parent == large
    assert not list(large.iterdir())
    monkeypatch.setenv("TMPDIR", str(shared))
    assert get_build_directory().parent == large
    monkeypatch.setenv("TMPDIR", str(scratch))
    assert get_build_directory().parent == scratch
    monkeypatch.setenv("SINGULARITY_TMPDIR", str(shared))
    assert get_build_directory() == shared


@pytest.mark.parametrize(
    ("sinfo_output", "requested_partition", "expected"),
    [
        (SINFO_OUTPUT, None, GpuPlacement(True, "gpu")),
        (SINFO_OUTPUT, "cpu", GpuPlacement(False)),
        (SINFO_OUTPUT, "cpu,long", GpuPlacement(True)),
        ("long up infinite gpu:1\nall* up 4:00:00 (null)\nall* up 4:00:00 gpu:2", None, GpuPlacement(True)),
        ("gpu_login* up infinite gpumem:1", None, GpuPlacement(False)),
    ],
)
def test_gpu_jobs_go_to_a_partition_that_has_gpus(install_executable, sinfo_output, requested_partition, expected):
    install_executable("sinfo", f"echo '{sinfo_output}'")
    assert choose_gpu_placement(read_partitions(), requested_partition) == expected


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], ("gpu", True)),
        (["--default-resources", "slurm_partition=cpu"], ("cpu", False)),
    ],
)
def test_the_slurm_profile_requests_gpus_only_on_gpu_partitions(tones, install_executable, flags, expected):
    install_executable("sinfo", f"echo '{SINFO_OUTPUT}'")
    install_executable("sbatch", 'echo "$@" > sbatch_arguments; exit 1')
    for name in ("squeue", "scancel", "scontrol"):
        install_executable(name, "")
    prepare_run()
    flags = ["--slurm-no-account", "--slurm-status-command=squeue", "--retries=0", *flags]
    flags += ["--slurm-init-seconds-before-status-checks=1"]
    run_semibreve("run", write_suite(labels=["100%"]), "--profile=slurm", *flags, status=1, timeout=120)
    arguments = Path("sbatch_arguments").read_text()
    assert (re.search(r" -p (\S+)", arguments)[1], "--gres=gpu:1" in arguments) == expected


@pytest.mark.parametrize(
    ("minutes", "expected"), [(1, [16, 32, 48]), (15, [240, 480, 720]), (300, [300, 600, 720]), (720, [720] * 3)]
)
def test_a_retry_stays_within_the_time_limit(minutes, expected):
    scheduler = Scheduler.__new__(Scheduler)
    scheduler.workflow = SimpleNamespace(is_main_process=False)
    runs = (SimpleNamespace(config=SimpleNamespace(minutes=minutes)),) * (16 if minutes < 30 else 1)
    scheduler.plans = {"plan": SimpleNamespace(shards={"job": Shard("job", runs, ())})}
    wildcards = SimpleNamespace(plan="plan", job="job")
    assert [scheduler.get_runtime_minutes(wildcards, attempt) for attempt in (1, 2, 3)] == expected


def test_a_gpu_without_kernels_is_an_error_that_names_the_fix(monkeypatch):
    def launch_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice")

    return_values = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": "V100",
        "get_device_capability": (7, 0),
    }
    for name, return_value in return_values.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, return_value=return_value: return_value)
    monkeypatch.setattr(torch, "ones", launch_kernel)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    with pytest.raises(SemibreveError, match=r"no kernels for V100 \(sm_70\)\. Fix: pip .*/cu126") as raised:
        choose_hardware("auto", "auto", 1)
    assert ("problem", str(raised.value)) in list(doctor._check_devices())
