"""`semibreve doctor`: checks the environment, and suggests a fix for each problem."""

import argparse
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import Literal

from semibreve.core.devices import VISIBLE_DEVICES_VARIABLE, get_visible_gpus
from semibreve.core.errors import SemibreveError
from semibreve.core.paths import BUNDLED, get_corpus_directories
from semibreve.core.plugins import list_plugin_names
from semibreve.data.copies import VERIFICATION_NOTES
from semibreve.data.dataset import open_corpus

LIBRARIES = ("torch", "torchaudio", "numpy", "av", "soundfile", "soxr", "snakemake", "pandas", "jinja2")
MIN_FREE_GB = 1
RECOMMENDED_FREE_GB = 30

type CheckResult = tuple[Literal["ok", "note", "problem"], str]


def _check_versions() -> Iterator[CheckResult]:
    yield "ok", f"Python {platform.python_version()}"
    lines = (BUNDLED / "requirements.lock").read_text(encoding="utf-8").splitlines()
    locked_versions = {name: rest.split()[0] for name, _, rest in (line.partition("==") for line in lines) if rest}
    for name in LIBRARIES:
        try:
            version = metadata.version(name)
        except metadata.PackageNotFoundError:
            yield "problem", f"{name} is missing. Fix: pip install {name}=={locked_versions[name]}"
        else:
            if version.partition("+")[0] == locked_versions[name]:
                yield "ok", f"{name} {version}"
            else:
                yield (
                    "note",
                    f"{name} {version} is not the tested version. Fix: pip install {name}=={locked_versions[name]}",
                )


def _check_devices() -> Iterator[CheckResult]:
    try:
        import torch
        import torchaudio  # noqa: F401

        from semibreve.training.hardware import choose_hardware, verify_gpu
    except (ImportError, OSError) as error:
        yield "problem", f"torch cannot be imported ({error}). Fix: install torch and torchaudio from the same index."
        return
    cpu = choose_hardware("cpu", "auto", os.cpu_count() or 1)
    yield "ok", f"{cpu.name}, {cpu.threads} cores, {cpu.precision}"
    if torch.cuda.is_available():
        for device_index in range(torch.cuda.device_count()):
            try:
                verify_gpu(device_index)
            except SemibreveError as error:
                yield "problem", str(error)
            else:
                yield "ok", torch.cuda.get_device_name(device_index)
    elif gpus := get_visible_gpus():
        fix = f"correct {VISIBLE_DEVICES_VARIABLE}, install a driver for CUDA {torch.version.cuda}, or set device=cpu"
        yield "problem", f"torch cannot use the GPU {', '.join(gpus)}. Fix: {fix}."
    else:
        yield "note", "No GPU: runs train on the CPU."


def _check_containers() -> Iterator[CheckResult]:
    from semibreve.workflow.apptainer import find_runtime
    from semibreve.workflow.builders import connect_container_engine

    runtime = find_runtime()
    if runtime and not runtime.is_supported:
        fix = "install Apptainer, or SingularityCE 3.9 or later"
        yield "problem", f"{runtime} has no --mount, which --use-singularity needs. Fix: {fix}."
    elif runtime:
        yield "ok", str(runtime)
        yield "ok", "Docker or Podman builds the image" if connect_container_engine() else "Apptainer builds the image"
    else:
        yield "note", "No Apptainer, so --use-singularity cannot work. Fix: install apptainer, e.g. from conda-forge."
    if sbatch := shutil.which("sbatch"):
        yield "ok", f"{sbatch}, for --profile slurm"


def _check_datasets() -> Iterator[CheckResult]:
    try:
        yield "ok", f"Corpora are searched for in {' and '.join(map(str, get_corpus_directories()))}"
    except SemibreveError as error:
        yield "problem", f"{error} Fix: correct or unset it."
        return
    for name in list_plugin_names("datasets"):
        try:
            dataset = open_corpus(name)
        except SemibreveError as error:
            yield "note", f"{name}: {' '.join(str(error).splitlines()[:2])}"
            continue
        if dataset.clip_index:
            note = VERIFICATION_NOTES.get(dataset.verification or "", "")
            yield "ok", f"{name}: {len(dataset.clip_index.clips):,} clips. {note}".rstrip()
        else:
            yield "ok", f"{name}: no local copy; its first run fetches one"


def _check_disk_space() -> Iterator[CheckResult]:
    free_gb = shutil.disk_usage(os.curdir).free / 1e9
    if not os.access(os.curdir, os.W_OK):
        yield "problem", "The working directory is not writable. Fix: change to another."
    elif free_gb < RECOMMENDED_FREE_GB:
        fix = "free disk space, or symlink data/, cache/ and runs/ to a larger disk"
        yield "problem" if free_gb < MIN_FREE_GB else "note", f"Only {free_gb:.1f} GB free. Fix: {fix}."
    else:
        yield "ok", f"{free_gb:.0f} GB free"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Exits with status 1 if a check finds a problem."


def main(_: argparse.Namespace) -> None:
    severities = set()
    checks = {
        "Versions": _check_versions,
        "Devices": _check_devices,
        "Containers": _check_containers,
        "Data": _check_datasets,
        "Space": _check_disk_space,
    }
    for title, check in checks.items():
        print(title)
        for severity, message in check():
            print(f"  {severity:8}{message}")
            severities.add(severity)
    sys.exit(int("problem" in severities))
