"""Locating, verifying and fetching the local copy of a corpus."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from semibreve.core.errors import SemibreveError, raise_if_errors
from semibreve.core.fs import hash_json, lock_directory, write_json
from semibreve.core.paths import DATA, get_corpus_directories
from semibreve.core.plugins import Sources, format_plugin_error, load_plugin, read_sources
from semibreve.core.source_hash import hash_sources
from semibreve.data.clip_index import ClipIndex, hash_clips
from semibreve.data.corpus import Archive, Clip, Corpus

# Written into each fetched copy. It maps the plugin's `hash_corpus` to the content key of the fetched clips.
RECEIPT = ".semibreve.json"
# Earlier receipts are keyed by a digest of the plugin's raw text. These are the released digests of the bundled
# corpora without a `content` key, by `hash_corpus` of the plugin that lists the same clips today.
RELEASED_TEXT_DIGESTS = {
    "cf3fde64519eaea5": "49a1a3a0d1dcf127",  # esc50
    "fd40d7f5bd72c812": "d4f8841c667ab8cd",  # speech_commands
    "d188b624367834d5": "0ddf52203761e67e",  # speechocean762
    "d03008fdef6ac965": "6f93d0ae63f1b5ac",  # synthetic
    "a7836265df4d3d31": "40e3754f8f0d9acf",  # urbansound8k
    "04979e9ed046869d": "98ba3550e1299b2a",  # voicebank
}
VERIFICATION_NOTES = {
    "altered": "This copy differs from the official corpus, so its scores are not comparable with published ones.",
    "unverified": "This copy has the official number of clips, but its content was not checked against the archive.",
    "lossy": "This copy is in a lossy format, so its scores are not comparable with those on the official corpus.",
}
LOSSY_SUFFIXES = {".mp3", ".ogg", ".opus"}
IS_PUBLIC_DECLARATION = re.compile(r"^[ \t]+is_public *= *(True|False) *(#.*)?\n", re.MULTILINE)

type Verification = Literal["official", "unverified", "altered", "lossy"]


@contextmanager
def load_corpus(name: str) -> Iterator[tuple[Corpus, Sources]]:
    """Yield the `Corpus` instance and sources of plugin `name`. Plugin errors are reported with their line number."""
    sources = read_sources("datasets", name)
    try:
        module = load_plugin("datasets", sources)
        classes = [
            value
            for value in vars(module).values()
            if isinstance(value, type) and issubclass(value, Corpus) and value.__module__ == module.__name__
        ]
        if not classes:
            raise SemibreveError(f"datasets/{name}.py must define a subclass of semibreve.Corpus.")
        yield classes[-1](), sources
    except (SemibreveError, OSError):
        raise
    except (Exception, SystemExit) as error:
        raise SemibreveError(f"Dataset {name}: {format_plugin_error(error, datasets=sources)}") from None


def get_public_title(name: str) -> str | None:
    """The title of corpus `name` if its own class and all its parts declare `is_public`, else None.

    A private corpus may subclass a public one to reuse its reader, so an inherited value does not count.
    """
    try:
        with load_corpus(name) as (corpus, _):
            is_public = vars(type(corpus)).get("is_public") is True and all(map(get_public_title, corpus.parts))
            return corpus.title if is_public else None
    except SemibreveError:
        return None


def _find_copy(corpus: Corpus) -> Path | None:
    candidates = (directory / name for directory in get_corpus_directories() for name in corpus.folders)
    return next((path for path in candidates if path.is_dir()), None)


def _index_copy(corpus: Corpus, root: Path) -> ClipIndex:
    heading = f"{root} is an incomplete copy of {corpus.title}. Complete it, or move it away to fetch it again:"
    try:
        clips = list(corpus.clips(root))
    except FileNotFoundError as error:
        raise SemibreveError(f"{heading}\n  {error.filename} is missing") from None
    for clip in clips:
        if clip.is_labelled and (clip.labels is not None) != ("multi_label" in corpus.offers):
            raise SemibreveError(
                f"{corpus.title}: {clip}: A clip has `labels` or `events` if `offers` has 'multi_label', "
                "and otherwise a `label`."
            )
    clip_index = hash_clips(clips, root)
    errors = list(corpus.shortfall(clips))
    if clip_index.missing:
        errors += [f"{len(clip_index.missing):,} of {len(clips):,} listed files are missing", *clip_index.missing]
    raise_if_errors(errors, heading)
    return clip_index


def hash_corpus(corpus: Corpus, sources: Sources) -> str:
    """A key over a dataset plugin's code and archives. A URL counts only where no checksum identifies the archive."""
    archives = [
        [archive.checksum, dict(archive.members)] if archive.checksum or archive.members else archive.url
        for archive in _get_archives(corpus)
    ]
    return hash_json(hash_sources(sources, "datasets"), archives)


def _read_receipt(root: Path) -> dict[str, str]:
    """Return the receipt in `root`. A missing, truncated or otherwise malformed file counts as an empty receipt."""
    try:
        receipt = json.loads((root / RECEIPT).read_bytes())
    except (FileNotFoundError, ValueError):
        return {}
    return receipt if isinstance(receipt, dict) else {}


def _read_fetched_key(root: Path, plugin_key: str, sources: Sources) -> str | None:
    """Return the content key that the receipt in `root` records for this plugin, or None if there is none."""
    receipt = _read_receipt(root)
    # Receipts that are keyed by raw text predate `is_public`.
    text_digest = hash_json({name: IS_PUBLIC_DECLARATION.sub("", text) for name, text in sources.items()})
    receipt_keys = [plugin_key, RELEASED_TEXT_DIGESTS.get(plugin_key), text_digest]
    return next((receipt[key] for key in receipt_keys if key in receipt), None)


def verify_copy(corpus: Corpus, sources: Sources) -> tuple[str, Verification, ClipIndex | None]:
    """Return the dataset key, the local copy's verification status, and its clip index (None if there is no copy)."""
    # Runs are keyed before any download, so the official content needs a key in advance.
    key = corpus.content or hash_corpus(corpus, sources)
    if not (root := _find_copy(corpus)):
        return key, "official", None
    clip_index = _index_copy(corpus, root)
    official_key = corpus.content or _read_fetched_key(root, key, sources)
    if clip_index.key == official_key:
        return key, "official", clip_index
    is_lossy = corpus.lossless and any(clip.path.suffix.lower() in LOSSY_SUFFIXES for clip in clip_index.clips)
    return clip_index.key, "lossy" if is_lossy else "altered" if official_key else "unverified", clip_index


def _get_archives(corpus: Corpus) -> Sequence[Archive]:
    return [corpus.archive] if isinstance(corpus.archive, Archive) else corpus.archive or []


def fetch_corpus(name: str) -> None:
    """Download or generate corpus `name` into `data/`, unless a local copy exists. The copy is created atomically."""
    with load_corpus(name) as (corpus, sources):
        for part in corpus.parts:
            fetch_corpus(part)
        if corpus.parts or _find_copy(corpus):
            return
        install_hint = (
            f"put an unpacked copy named {corpus.folders[0]} in {DATA}/ or in the directory set by SEMIBREVE_DATA"
        )
        if not corpus.archive and not corpus.synthetic and not corpus.derived_from:
            raise SemibreveError(f"{corpus.title} cannot be downloaded: {install_hint}.")
        work_directory = DATA / ".fetching" / name
        with lock_directory(work_directory):
            if _find_copy(corpus):
                return
            staging_directory = work_directory / "unpacked"
            shutil.rmtree(staging_directory, ignore_errors=True)
            staging_directory.mkdir()
            try:
                _stage_copy(corpus, sources, staging_directory).rename(DATA / corpus.folders[0])
            except SemibreveError as error:
                source = ", ".join(archive.url for archive in _get_archives(corpus)) or "its plugin"
                raise SemibreveError(
                    f"Could not fetch {corpus.title} from {source}: {error}\nTo install it manually, {install_hint}."
                ) from None
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)


def _fetch_official_clips(name: str) -> list[Clip]:
    fetch_corpus(name)
    with load_corpus(name) as (corpus, sources):
        _, verification, clip_index = verify_copy(corpus, sources)
    if verification != "official" or not clip_index:
        raise SemibreveError(f"it is derived from {corpus.title}, whose local copy is {verification}.")
    return clip_index.clips


def _remove_files(paths: Iterable[Path]) -> None:
    for path in paths:
        path.unlink(missing_ok=True)


def _stage_copy(corpus: Corpus, sources: Sources, staging_directory: Path) -> Path:
    """Create and verify a copy inside `staging_directory`, and return its root."""
    root = staging_directory
    archives = {
        staging_directory.with_name(f"archive{index}"): archive for index, archive in enumerate(_get_archives(corpus))
    }
    if archives:
        from semibreve.data.download import download_archive, unpack_archive
    # If a download fails, the completed and partial files are kept, so that the next call resumes.
    for path, archive in archives.items():
        download_archive(archive, path)
    try:
        for path, archive in archives.items():
            root = unpack_archive(archive, path, staging_directory)
        if corpus.derived_from:
            corpus.derive(root, *map(_fetch_official_clips, corpus.derived_from))
        elif not archives:
            corpus.generate(root)
        clip_index = _index_copy(corpus, root)
        if corpus.content not in {None, clip_index.key}:
            raise SemibreveError(f"the content key is {clip_index.key}, but the official key is {corpus.content}.")
    except SemibreveError:
        _remove_files(archives)
        raise
    write_json(root / RECEIPT, {hash_corpus(corpus, sources): clip_index.key})
    _remove_files(archives)
    return root
