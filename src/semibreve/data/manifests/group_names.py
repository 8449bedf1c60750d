"""Canonical names for groups (sites or speakers), so that two spellings of one group cannot span two folds."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from semibreve.core.grouping import group_by
from semibreve.data.corpus import Clip

ACCENTS = re.compile("[\u0300-\u036f]")
LEADING_ZEROS = re.compile(r"(?<![\d.,])0+(?=\d)")


def normalize_group_name(text: str) -> str | None:
    name = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return re.sub(r"^(\d+)[.,]0$", r"\1", name) or None


def get_group_key(spelling: str) -> str:
    """Strip case, accents, spaces, punctuation and leading zeros. Numbers stay separate: `1-2` is not `12`."""
    name = normalize_group_name(spelling) or ""
    text = LEADING_ZEROS.sub("", ACCENTS.sub("", unicodedata.normalize("NFKD", name)))
    spaced = "".join(" " if unicodedata.category(character)[0] in "CPZ" else character for character in text)
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(spaced.split())) or name


def merge_group_spellings(clips: Sequence[Clip]) -> list[Clip]:
    """Return `clips` with one canonical name for all groups that share a `get_group_key`.

    A false merge only makes the folds coarser, whereas a missed merge causes data leakage.
    """
    names = sorted({clip.group for clip in clips if clip.group})
    canonical_names = {name: first for first, *others in group_by(names, get_group_key).values() for name in others}
    return [
        replace(clip, group=canonical_names[clip.group]) if clip.group in canonical_names else clip for clip in clips
    ]
