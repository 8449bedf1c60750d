"""Building the container image: with Docker or Podman if a service is reachable, otherwise with Apptainer alone."""

import logging
import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import docker
import requests

from semibreve.core.errors import SemibreveError
from semibreve.core.fs import lock_directory
from semibreve.workflow.apptainer import find_runtime, open_build_environment
from semibreve.workflow.images import BUILD_FILES, Image

# The engine may send no response for minutes while it exports several gigabytes.
ENGINE_TIMEOUT_SECONDS = 3600

log = logging.getLogger(__name__)


def connect_container_engine() -> docker.DockerClient | None:
    """Connect to Docker or Podman at `DOCKER_HOST` or the default socket. Return None if it is unreachable."""
    try:
        return docker.from_env(timeout=ENGINE_TIMEOUT_SECONDS)
    except docker.errors.DockerException:
        return None


def _export_docker_archive(engine: docker.DockerClient, image: Image, context_directory: Path) -> None:
    """Build the Dockerfile, and export the result to `image.tar` in `context_directory`."""
    tag = f"semibreve:{Path(image.name).stem.removeprefix('semibreve-')}"
    build_arguments = {"BASE": image.base or "", "PIP_OPTIONS": image.pip_options}
    events = engine.api.build(
        str(context_directory), tag, buildargs=build_arguments, network_mode="host", forcerm=True, decode=True
    )
    for event in events:
        if "error" in event:
            raise SemibreveError(f"The image build failed: {event['error'].strip()}")
        if line := event.get("stream", "").rstrip():
            log.info("%s", line)
    with (context_directory / "image.tar").open("wb") as archive:
        archive.writelines(engine.api.get_image(tag))
    # Only the archive is needed. `force=True` because Podman can leave a build container that references the image.
    with suppress(docker.errors.APIError):
        engine.api.remove_image(tag, force=True)


def _prepare_build_source(image: Image, context_directory: Path) -> list[str]:
    """Write the build's source into `context_directory`, and return the positional arguments of `apptainer build`."""
    engine = None if image.builder == "apptainer" else connect_container_engine()
    if engine:
        try:
            _export_docker_archive(engine, image, context_directory)
        except (docker.errors.DockerException, requests.RequestException) as error:
            raise SemibreveError(f"The container engine failed: {error}") from None
        return ["image.sif", "docker-archive:image.tar"]
    if image.builder == "docker":
        raise SemibreveError(
            "builder=docker, but no Docker or Podman service is reachable. "
            "Start one and set DOCKER_HOST, or remove `builder`."
        )
    base = image.base or ""
    bootstrap_agent, base = ("localimage", os.path.abspath(base)) if os.path.exists(base) else ("docker", base)
    template_values = {"AGENT": bootstrap_agent, "BASE": base, "PIP_OPTIONS": f"--quiet {image.pip_options}"}
    # `--build-arg` would do this, but needs Apptainer 1.2 or SingularityCE 4.0.
    definition_path = context_directory / "apptainer.def"
    definition_path.write_text(
        re.sub(r"\{\{ (\w+) \}\}", lambda match: template_values[match[1]], definition_path.read_text())
    )
    return ["image.sif", definition_path.name]


def build_image(image: Image) -> None:
    """Build `image` under a lock, unless it exists, and move it to `image.location` atomically."""
    image_path = Path(image.location).absolute()
    context_directory = image_path.with_name("building")
    with lock_directory(image_path.parent):
        if not image.needs_build:
            return
        if not (runtime := find_runtime()):
            raise SemibreveError("Neither apptainer nor singularity is on PATH. See `semibreve doctor`.")
        shutil.rmtree(context_directory, ignore_errors=True)
        context_directory.mkdir()
        try:
            for path in BUILD_FILES:
                shutil.copy(path, context_directory)
            command = [runtime.path, "build", *runtime.build_options, *_prepare_build_source(image, context_directory)]
            with open_build_environment(context_directory) as environment:
                result = subprocess.run(command, cwd=context_directory, env=environment, check=False)
            if result.returncode:
                raise SemibreveError(
                    f"`apptainer build` failed with exit status {result.returncode}: see its output above. "
                    "Build the image on another machine, and pass it with `--config image=FILE`."
                )
            (context_directory / "image.sif").replace(image_path)
        finally:
            shutil.rmtree(context_directory, ignore_errors=True)
