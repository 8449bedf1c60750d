"""Reading a user's directory with one subdirectory per class (torchvision's `DatasetFolder` layout)."""

import os
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from semibreve.core.errors import SemibreveError, raise_if_errors
from semibreve.data.clip_index import MAX_CLIPS
from semibreve.data.corpus import Clip, Part

UNLABELLED = {"unlabelled", "unlabeled"}
SPLITS: dict[str, Part] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
ANNOTATION_SUFFIXES = {".txt", ".csv", ".tsv", ".tab", ".xlsx", ".lab", ".ann", ".labels", ".selections"}
# Any other suffix is treated as audio, so that a recording in an unsupported format is reported, not skipped.
NON_AUDIO_SUFFIXES = {
    *ANNOTATION_SUFFIXES,
    *".md .rtf .pdf .doc .docx .html .xls .ods .json .xml .yaml .yml .log .ini .db".split(),
    *".png .jpg .jpeg .gif .svg .textgrid .eaf .cue .m3u .asd .pkf .reapeaks .sfk .aup3".split(),
    *".py .ipynb .sh .npy .npz .md5".split(),
}
NON_AUDIO_NAMES = {"readme", "license", "licence", "icon\r"}


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX", "~$", "@eaDir"))


def _is_recording(name: str) -> bool:
    stem, suffix = os.path.splitext(name.lower())
    return not _is_hidden(name) and suffix not in NON_AUDIO_SUFFIXES and stem + suffix not in NON_AUDIO_NAMES


def _list_subdirectories(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if path.is_dir() and not _is_hidden(path.name))


def _raise_error(error: OSError) -> None:
    raise error


def walk_files(directory: Path, on_error: Callable[[OSError], None] = _raise_error) -> Iterator[Path]:
    """Yield every non-hidden file under `directory` in sorted order. `on_error` is `os.walk`'s `onerror`."""
    visited = set()
    for parent, subdirectories, files in os.walk(directory, onerror=on_error, followlinks=True):
        visited.add(os.path.realpath(parent))
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if not _is_hidden(name) and os.path.realpath(os.path.join(parent, name)) not in visited
        ]
        yield from (Path(parent, name) for name in sorted(files) if not _is_hidden(name))


def find_recordings(directory: Path, on_error: Callable[[OSError], None] = _raise_error) -> Iterator[Path]:
    """Yield the files of `walk_files(directory, on_error)` that are not known to be non-audio."""
    return (path for path in walk_files(directory, on_error) if _is_recording(path.name))


def _iter_clips(root: Path, split: Part | None = None) -> Iterator[Clip]:
    raise_if_errors(
        [str(path) for path in sorted(root.iterdir()) if path.is_file() and _is_recording(path.name)],
        f"{root} must contain one subdirectory per class. Move these files into one, or into unlabelled/, "
        "or pass a manifest instead of the directory:",
    )
    subdirectories = _list_subdirectories(root)
    # Require both, because `train` alone is a plausible class name.
    has_split_directories = split is None and {"train", "test"} <= {
        SPLITS.get(directory.name.lower()) for directory in subdirectories
    }
    for directory in subdirectories:
        name = unicodedata.normalize("NFC", directory.name.strip())
        if name.lower() in UNLABELLED:
            yield from (Clip(path, None, split=split) for path in find_recordings(directory))
        elif not has_split_directories:
            yield from (Clip(path, name, split=split) for path in find_recordings(directory))
        elif name.lower() in SPLITS:
            yield from _iter_clips(directory, SPLITS[name.lower()])
        elif any(find_recordings(directory)):
            raise SemibreveError(
                f"{directory} is a sibling of train/ and test/, but is neither a split nor unlabelled/."
            )


def read_class_directories(root: Path) -> list[Clip]:
    """The clips in `root/CLASS/`, or in `root/SPLIT/CLASS/`, and in `unlabelled/`."""
    clips = []
    for clip in _iter_clips(root):
        clips.append(clip)
        if len(clips) > MAX_CLIPS:
            raise SemibreveError(f"{root} contains more than the limit of {MAX_CLIPS:,} clips.")
    if not clips:
        raise SemibreveError(f"{root} contains no recordings. Expected one subdirectory of audio files per class.")
    return clips
