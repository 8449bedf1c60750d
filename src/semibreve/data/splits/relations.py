"""The groups, duplicates and recordings that clips share, as arrays, and the leakage that follows from them."""

from __future__ import annotations

__lazy_modules__ = ["numpy"]

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

#: Longer than any recording, in microseconds.
TIMELINE_LENGTH = 10**12

#: A clip's index, a recording's key, and the start and end in seconds of the clip's audio in that recording.
type Span = tuple[int, Hashable, float, float]


def encode_keys(keys: Iterable[Hashable]) -> np.ndarray:
    """Return one integer code per key, counted from 1 in order of first appearance. None becomes 0."""
    codes: dict[Hashable, int] = {None: 0}
    return np.array([codes.setdefault(key, len(codes)) for key in keys], np.int64)


def encode_components(components: Iterable[Sequence[int]], clip_count: int) -> np.ndarray:
    """Return each clip's 1-based component index, with shape `(clip_count,)`. A clip in no component has 0."""
    codes = [0] * clip_count
    for code, component in enumerate(components, 1):
        for index in component:
            codes[index] = code
    return np.array(codes, np.int64)


def encode_spans(spans: Sequence[Span]) -> np.ndarray:
    """Return shape `(4, span_count)`: the clip index, the recording's code, and the start and end in microseconds."""
    clips, recordings, starts, ends = zip(*spans, strict=True)
    times = (1e6 * np.array([starts, ends])).clip(0, TIMELINE_LENGTH - 1).round().astype(np.int64)
    return np.vstack([clips, encode_keys(recordings), times])


def _shares_code(codes: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.asarray((codes > 0) & np.isin(codes, codes[mask]))


@dataclass(frozen=True)
class Relations:
    """All arrays but `spans` have one value per clip. A code of 0 relates a clip to no other."""

    is_labelled: np.ndarray
    groups: np.ndarray
    #: Labelled clips with one code contain the same audio.
    duplicates: np.ndarray
    #: Labelled clips with one code are held out together.
    components: np.ndarray
    #: From `encode_spans`. A clip that was cut from another file has a span in that file too.
    spans: np.ndarray

    @classmethod
    def from_independent_clips(cls, is_labelled: np.ndarray) -> Relations:
        indices = np.arange(len(is_labelled))
        unrelated = np.zeros_like(indices)
        spans = encode_spans([(index, index, 0, 1) for index in indices.tolist()])
        return cls(is_labelled, unrelated, unrelated, (indices + 1) * is_labelled, spans)

    def _find_overlapping_clips(self, is_held_out: np.ndarray) -> np.ndarray:
        """Return the indices of the clips with a span that overlaps a held-out span.

        A recording without labelled training clips is held out whole.
        """
        clips, recordings, starts, ends = self.spans
        is_held_out_span = is_held_out[clips]
        has_labelled_training_span = _shares_code(recordings, self.is_labelled[clips] & ~is_held_out_span)
        # All recordings lie on one timeline, so that one sort and one binary search serve them all.
        origins = recordings * TIMELINE_LENGTH
        held_out_starts = (origins + np.where(has_labelled_training_span, starts, 0))[is_held_out_span]
        held_out_ends = (origins + np.where(has_labelled_training_span, ends, TIMELINE_LENGTH))[is_held_out_span]
        order = held_out_starts.argsort()
        latest_ends = np.maximum.accumulate(np.append(0, held_out_ends[order]))
        return np.asarray(clips[latest_ends[held_out_starts[order].searchsorted(origins + ends)] > origins + starts])

    def find_leaks(self, is_held_out: np.ndarray) -> np.ndarray:
        """Return a mask of the other clips to exclude from training, with shape `(clip_count,)`.

        These are duplicates of held-out clips, and unlabelled clips of a held-out group or recording.

        Args:
            is_held_out: Shape `(clip_count,)`, true for the test and validation clips.
        """
        is_duplicate = _shares_code(self.duplicates, is_held_out)
        is_related = _shares_code(self.groups, is_held_out)
        is_related[self._find_overlapping_clips(is_held_out | is_duplicate)] = True
        return np.asarray((is_duplicate | (is_related & ~self.is_labelled)) & ~is_held_out)
