"""Reading a user's tagging dataset: class directories or a manifest."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from semibreve.core.errors import SemibreveError, raise_if_errors
from semibreve.data.class_directories import read_class_directories
from semibreve.data.clip_index import ClipIndex
from semibreve.data.corpus import Capability, Clip
from semibreve.data.manifests.multi_label import merge_rows
from semibreve.data.manifests.reader import read_manifest
from semibreve.data.splits.folds import get_fold_numbers

MAX_CLASSES = 2_000


def read_clips(path: Path) -> list[Clip]:
    """Read the clips of the class directories or the manifest at `path`."""
    return read_class_directories(path) if path.is_dir() else merge_rows(read_manifest(path))


def describe_clips(clip_index: ClipIndex) -> tuple[tuple[int, ...], tuple[Capability, ...]]:
    """Validate the labels, and return the fold numbers and the dataset's capabilities."""
    _check_labels(clip_index)
    return get_fold_numbers(clip_index), find_capabilities(clip_index.clips)


def find_capabilities(clips: Sequence[Clip]) -> tuple[Capability, ...]:
    if any(clip.events for clip in clips):
        return "classes", "multi_label", "events"
    return ("classes", "multi_label") if any(clip.labels is not None for clip in clips) else ("classes",)


def _normalize_label(label: str) -> str:
    """Remove likely typos and export artefacts: case, width, non-printing characters, final punctuation and `.0`."""
    printable = "".join(filter(str.isprintable, re.sub(r"\x1b\[[\d;]*m", "", unicodedata.normalize("NFKC", label))))
    return re.sub(r"^(\d+)\.0$|(?<=\w)[.,;]$", r"\1", printable.casefold())


def _check_labels(clip_index: ClipIndex) -> None:
    clips = clip_index.clips
    examples = {name: clip.location or clip.path for clip in clips for name in clip.class_names}
    examples |= {event.label: event.location for clip in clips for event in clip.events or ()}
    if not examples:
        raise SemibreveError("No clip has a class: every label is empty or `none`.")
    if len(examples) == 1 and not any(clip.labels == () or clip.events for clip in clips):
        raise SemibreveError(
            f"At least two classes need labelled clips, or one class and negative examples. Found: {min(examples)}. "
            "Unlabelled audio is not a negative example: in a manifest, label audio without the class `none`, "
            "or use `semibreve collect` on fully annotated recordings."
        )
    if len(examples) > MAX_CLASSES:
        raise SemibreveError(f"There are {len(examples):,} classes, which exceeds the limit of {MAX_CLASSES:,}.")
    spellings = defaultdict(list)
    for label, location in sorted(examples.items()):
        spellings[_normalize_label(label)].append(f"{label!r} ({location})")
    raise_if_errors(
        [" and ".join(labels) for labels in spellings.values() if len(labels) > 1],
        "These labels could be one class or two. Make their spellings identical or clearly distinct:",
    )
    raise_if_errors(
        [
            f"{label!r} ({location})"
            for label, location in sorted(examples.items())
            if label.endswith("?") and any(len(other) > 1 for other in examples)
            if (base_label := label.rstrip("? ")) in examples or not base_label
        ],
        "These labels end in `?` and would become separate classes. Resolve them, or leave them empty:",
    )
