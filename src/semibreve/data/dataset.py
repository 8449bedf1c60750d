"""Opening a dataset by plugin name, directory or manifest, and keying it by its content."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from semibreve.core.config import Settings
from semibreve.core.errors import SemibreveError, error_context, resolve_name
from semibreve.core.fs import hash_json
from semibreve.core.plugins import Sources, list_plugin_names
from semibreve.data.clip_index import ClipIndex, hash_clips
from semibreve.data.copies import Verification, fetch_corpus, hash_corpus, load_corpus, verify_copy
from semibreve.data.corpus import Capability, Clip, Corpus


@dataclass(frozen=True)
class DatasetReader:
    """How a track reads a user's directory or manifest."""

    read_clips: Callable[[Path], list[Clip]]
    #: Validates the clips, and returns their fold numbers and capabilities.
    describe_clips: Callable[[ClipIndex], tuple[tuple[int, ...], tuple[Capability, ...]]]


@dataclass(frozen=True)
class Dataset:
    """The dataset metadata that planning needs. `clip_index` is None until the dataset has been fetched."""

    name: str
    #: A plugin's name, or the path of a directory or manifest.
    origin: str
    key: str
    folds: tuple[int, ...]
    title: str
    #: A corpus has a fixed protocol. A user's data is prepared with all data checks, and keeps all its labels.
    source: Literal["corpus", "user"]
    #: How a corpus's local copy compares with the official one.
    verification: Verification | None = None
    capabilities: Sequence[Capability] = ("classes",)
    shareable: bool = False
    licence: str = ""
    citation: str = ""
    synthetic: bool = False
    development: bool = False
    evaluation: bool = False
    settings: Settings = field(default_factory=dict)
    recipes: Mapping[str, Settings] = field(default_factory=dict)
    #: The source text of its plugin, and of the plugins that it is combined from.
    sources: Sources = field(default_factory=dict, repr=False, compare=False)
    clip_index: ClipIndex | None = field(default=None, repr=False, compare=False)
    #: The reader of a user's data, or None for a corpus.
    reader: DatasetReader | None = field(default=None, repr=False, compare=False)

    @property
    def is_multi_label(self) -> bool:
        return "multi_label" in self.capabilities

    @property
    def crop_clips(self) -> bool:
        """Whether each clip is cropped to one window, as in a corpus's protocol, rather than split into several."""
        return self.source == "corpus" and not self.is_multi_label

    def __getstate__(self) -> dict[str, Any]:
        """Omit `clip_index`, which can be large, from the pickle that jobs receive."""
        return vars(self) | {"clip_index": None}

    def load_clip_index(self) -> ClipIndex:
        """Return the clip index, fetching the corpus if necessary. Raises if the content no longer matches `key`."""
        if self.clip_index:
            return self.clip_index
        if self.reader:
            reopened = open_dataset(self.origin, self.reader)
        else:
            fetch_corpus(self.origin)
            reopened = open_corpus(self.origin)
        if reopened.key != self.key or not reopened.clip_index:
            raise SemibreveError(f"{self.origin} changed after the runs were planned. Repeat the command.")
        return reopened.clip_index


def open_dataset(name_or_path: str, reader: DatasetReader, base_directory: Path = Path()) -> Dataset:
    """Open a plugin by name, or a directory or manifest relative to `base_directory` or the working directory.

    `reader` parses a user's data, and is not used for a plugin.
    """
    names = list_plugin_names("datasets")
    if name_or_path in names:
        return open_corpus(name_or_path)
    for path in (base_directory / os.path.expanduser(name_or_path), Path(name_or_path)):
        if name_or_path and os.path.exists(path):
            return _open_user_dataset(path, reader)
    if os.sep in name_or_path or Path(name_or_path).suffix:
        raise SemibreveError(f"There is no directory or manifest {name_or_path!r}.")
    try:
        name = resolve_name("dataset", name_or_path, names)
    except SemibreveError as error:
        raise SemibreveError(f"{error} The path of a directory or manifest is also accepted.") from None
    return open_corpus(name)


def _open_user_dataset(path: Path, reader: DatasetReader) -> Dataset:
    clip_index = hash_clips(reader.read_clips(path), path)
    name = path.resolve().name if path.is_dir() else path.stem
    origin = os.path.join(os.curdir, os.path.relpath(path.parent.resolve() / path.name))
    if clip_index.missing:
        from semibreve.data.audio import scan_audio

        # Decoding is left to the features job, unless the user has files to repair anyway.
        scan_audio(clip_index)
    with error_context(str(path)):
        folds, capabilities = reader.describe_clips(clip_index)
    return Dataset(
        name,
        origin,
        clip_index.key,
        folds,
        name,
        "user",
        capabilities=capabilities,
        clip_index=clip_index,
        reader=reader,
    )


def _verify_parts(corpus: Corpus, sources: Sources) -> tuple[str, Verification, ClipIndex | None]:
    """The equivalent of `verify_copy` for a corpus that is combined from `corpus.parts`."""
    parts = list(map(open_corpus, corpus.parts))
    clip_index = None
    if len(clips := [part.clip_index.clips for part in parts if part.clip_index]) == len(parts):
        clip_index = hash_clips(list(corpus.combine(*clips)), Path(*corpus.parts))
    mismatches = (part.verification for part in parts if part.verification and part.verification != "official")
    return (
        hash_json(hash_corpus(corpus, sources), [part.key for part in parts]),
        next(mismatches, "official"),
        clip_index,
    )


def _collect_sources(corpus: Corpus, sources: Sources) -> Sources:
    """`sources`, with those of the corpora that `corpus` is combined from."""
    for name in corpus.parts:
        with load_corpus(name) as (part, part_sources):
            sources = _collect_sources(part, part_sources) | sources
    return sources


def open_corpus(name: str) -> Dataset:
    """Open the dataset plugin `name`, and verify any local copy. Nothing is downloaded."""
    with load_corpus(name) as (corpus, sources):
        key, verification, clip_index = (_verify_parts if corpus.parts else verify_copy)(corpus, sources)
        audio_settings: Settings = {"sample_rate": corpus.sample_rate, "clip_seconds": corpus.clip_seconds}
        return Dataset(
            name=name,
            origin=name,
            key=key,
            folds=tuple(fold for fold in corpus.sizes if isinstance(fold, int)) or (1,),
            title=corpus.title,
            source="corpus",
            verification=verification,
            capabilities=tuple(corpus.offers),
            shareable=corpus.shareable,
            licence=corpus.licence,
            citation=corpus.citation,
            synthetic=corpus.synthetic,
            development=corpus.development,
            evaluation=corpus.evaluation and not corpus.development,
            settings={setting: value for setting, value in audio_settings.items() if value},
            recipes=dict(corpus.recipes),
            sources=_collect_sources(corpus, sources),
            clip_index=clip_index,
        )
