"""Selecting the container image. It contains only libraries, so editing the engine or a plugin needs no rebuild."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from semibreve.core.errors import SemibreveError, make_unknown_name_error
from semibreve.core.fs import hash_file, hash_json
from semibreve.core.paths import BUNDLED, CACHE

IMAGES_DIRECTORY = CACHE / "images"
DEFAULT_BASE_IMAGE = "docker.io/library/python:3.15-slim"
BUILDERS = ("auto", "docker", "apptainer")
BUILD_FILES = [
    *(BUNDLED / "containers" / name for name in ("Dockerfile", "apptainer.def", "requirements.txt")),
    BUNDLED / "requirements.lock",
]


@dataclass(frozen=True)
class Image:
    #: Stored in each record's `image` field.
    name: str
    #: A file path, or a URI that Apptainer pulls.
    location: str
    #: The base image. None for a prebuilt image.
    base: str | None = None
    builder: str = "auto"
    pip_options: str = ""

    @property
    def needs_build(self) -> bool:
        return self.base is not None and not os.path.exists(self.location)


def _resolve_prebuilt_image(path_or_uri: str) -> Image:
    if "://" in path_or_uri:
        return Image(path_or_uri, path_or_uri)
    path = Path(path_or_uri).expanduser().resolve()
    if not path.exists():
        raise SemibreveError(f"image={path_or_uri!r} does not exist. Pass a .sif file, or a URI such as docker://NAME.")
    # Snakemake puts the location into a shell command unquoted, so use a symlink with a shell-safe name.
    link = IMAGES_DIRECTORY / f"ready-{hash_json(str(path))}.sif"
    if not link.is_symlink():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return Image(path.name, str(link))


def choose_image(config: Mapping[str, str]) -> Image:
    """Return the prebuilt `config["image"]`, or else an image named by the hash of its build inputs."""
    if "image" in config:
        return _resolve_prebuilt_image(config["image"])
    base = config.get("base_image", DEFAULT_BASE_IMAGE)
    builder = config.get("builder", "auto")
    if builder not in BUILDERS:
        raise make_unknown_name_error("builder", builder, BUILDERS)
    pip_options = config.get("pip_options", "")
    name = f"semibreve-{hash_json(base, pip_options, list(map(hash_file, BUILD_FILES)))}.sif"
    return Image(name, str(IMAGES_DIRECTORY / name), base, builder, pip_options)
