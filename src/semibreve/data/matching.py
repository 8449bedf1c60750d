"""Finding the clips that contain the same audio, from their fingerprints, in O(n log n) of the anchor count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from semibreve.data.fingerprint import ANCHOR, SAMPLE_RATE, WORD_COUNT

#: Unrelated anchors differ in about half of their 96 bits.
MAX_BIT_ERRORS = 24
#: The sum, over the matched anchors, of MAX_BIT_ERRORS less their errors; and the same for a clip with one anchor.
MIN_EVIDENCE, MIN_SINGLE_ANCHOR_EVIDENCE = 32, 22
#: In samples. Resampling and lossy coding move an anchor by a few.
MAX_JITTER = 24
#: Where two clips overlap, this share of the anchors must match.
MIN_MATCHED_SHARE = 0.2
#: And this share of their amplitude must match or have the same peak frequency: a lossy codec moves the anchors of a
#: steady tone. A shared background under different sounds stays below it.
MIN_CONSISTENT_AMPLITUDE = 0.6
#: A word is compared with at most this many indexed anchors, so that n copies of one clip cost O(n).
MAX_BUCKET_SIZE = 4
#: A looped sound matches at every period. This many of a pair's offsets are verified.
MAX_OFFSETS = 3
QUERY_BATCH_SIZE = 1 << 20


@dataclass(frozen=True, slots=True)
class Match:
    """The clip `reference` starts `offset` seconds after the start of the clip `query`, or before it if negative."""

    reference: int
    query: int
    offset: float


def _count_bit_errors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.asarray(np.bitwise_count(first["words"] ^ second["words"]).sum(1))


def _is_covered(anchors: np.ndarray, others: np.ndarray, offset: int, min_evidence: int) -> bool:
    """Whether `others` account for `anchors`, whose positions are `offset` samples earlier."""
    expected = anchors["position"] + offset
    nearest = others[((others["position"][:-1] + others["position"][1:]) // 2).searchsorted(expected)]
    bit_errors = _count_bit_errors(anchors, nearest)
    is_matched = (np.abs(nearest["position"] - expected) <= MAX_JITTER) & (bit_errors <= MAX_BIT_ERRORS)
    is_consistent = is_matched | (np.abs(nearest["peak_bin"] - anchors["peak_bin"]) <= 1)
    return bool(
        (MAX_BIT_ERRORS - bit_errors[is_matched]).sum() >= min_evidence
        and is_matched.sum() >= MIN_MATCHED_SHARE * len(anchors)
        and anchors["amplitude"][is_consistent].sum() >= MIN_CONSISTENT_AMPLITUDE * anchors["amplitude"].sum()
    )


def _is_same_audio(reference: np.ndarray, query: np.ndarray, offset: int) -> bool:
    """Whether two clips agree where they overlap, with `reference` starting `offset` samples into `query`."""
    min_evidence = MIN_EVIDENCE if min(len(reference), len(query)) > 1 else MIN_SINGLE_ANCHOR_EVIDENCE
    start = max(int(reference["position"][0]) + offset, int(query["position"][0])) - MAX_JITTER
    end = min(int(reference["position"][-1]) + offset, int(query["position"][-1])) + MAX_JITTER
    reference = reference[slice(*reference["position"].searchsorted([start - offset, end - offset]))]
    query = query[slice(*query["position"].searchsorted([start, end]))]
    if not len(reference) or not len(query):
        return False
    return _is_covered(reference, query, offset, min_evidence) and _is_covered(query, reference, -offset, min_evidence)


def _concatenate_anchors(fingerprints: Sequence[np.ndarray], clips: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """The anchors of `clips`, and the clip index of each."""
    anchors = np.frombuffer(b"".join(fingerprints[clip].tobytes() for clip in clips), ANCHOR)
    return anchors, np.repeat(np.array(clips, np.int32), [len(fingerprints[clip]) for clip in clips])


def _batch_clips(fingerprints: Sequence[np.ndarray]) -> Iterator[list[int]]:
    batch_numbers = np.cumsum([len(fingerprint) for fingerprint in fingerprints]) // QUERY_BATCH_SIZE
    for batch in np.split(np.arange(len(fingerprints)), np.flatnonzero(np.diff(batch_numbers)) + 1):
        yield batch.tolist()


def _find_candidates(fingerprints: Sequence[np.ndarray], references: Sequence[int]) -> np.ndarray:
    """Rows of (reference clip, query clip, offset in samples), one for each pair of similar anchors."""
    indexed, indexed_clips = _concatenate_anchors(fingerprints, references)
    rows = [np.zeros((0, 3), np.int64)]
    for word in range(WORD_COUNT):
        order = indexed["words"][:, word].argsort(stable=True)
        keys = indexed["words"][order, word]
        for batch in _batch_clips(fingerprints):
            anchors, clips = _concatenate_anchors(fingerprints, batch)
            # Sorted queries make the binary search read memory in order.
            queries = anchors["words"][:, word].argsort()
            values = anchors["words"][queries, word]
            slots = keys.searchsorted(values)
            for _ in range(MAX_BUCKET_SIZE):
                is_hit = (slots < len(keys)) & (keys.take(slots, mode="clip") == values)
                queries, values, slots = queries[is_hit], values[is_hit], slots[is_hit]
                is_other_clip = indexed_clips[order[slots]] != clips[queries]
                first, second = order[slots[is_other_clip]], queries[is_other_clip]
                offsets = anchors["position"][second] - indexed["position"][first]
                is_similar = _count_bit_errors(indexed[first], anchors[second]) <= MAX_BIT_ERRORS
                rows.append(np.stack([indexed_clips[first], clips[second], offsets], 1)[is_similar])
                slots = slots + 1
    return np.concatenate(rows)


def find_matches(fingerprints: Sequence[np.ndarray], references: Sequence[int]) -> list[Match]:
    """Find the clips that share audio with one of `references`.

    Args:
        fingerprints: The `ANCHOR` records of each clip.
        references: Indices of the clips to look for, in ascending order.

    Returns:
        At most one match per ordered pair. Many copies of one clip are connected, but not pair by pair.
    """
    if not any(len(fingerprints[clip]) for clip in references):
        return []
    candidates = _find_candidates(fingerprints, references)
    candidates = candidates[np.lexsort(candidates.T[::-1])]
    # A run of rows with one pair and nearly one offset is one alignment, and its length is that alignment's votes.
    steps = np.diff(candidates, axis=0, prepend=-1)
    starts = np.flatnonzero(steps[:, :2].any(1) | (steps[:, 2] > MAX_JITTER))
    votes = np.diff(starts, append=len(candidates))
    attempts: dict[tuple[int, int], int] = {}
    matches = []
    for reference, query, offset in candidates[(starts + votes // 2)[(-votes).argsort(stable=True)]].tolist():
        attempt_count = attempts.get((reference, query), 0)
        if attempt_count < MAX_OFFSETS:
            attempts[reference, query] = attempt_count + 1
            if _is_same_audio(fingerprints[reference], fingerprints[query], offset):
                attempts[reference, query] = MAX_OFFSETS
                matches.append(Match(reference, query, offset / SAMPLE_RATE))
    return matches
