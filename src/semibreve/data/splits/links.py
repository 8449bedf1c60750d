"""Links between clips, as pairs of indices, and their connected components."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

from semibreve.core.grouping import group_by
from semibreve.data.corpus import Clip

type Link = tuple[int, int]


def link_equal_keys(keys: Iterable[tuple[int, Hashable]]) -> Iterator[Link]:
    """Link each index to the first one with the same key. A falsy key links nothing."""
    first_indices: dict[Hashable, int] = {}
    return ((first_indices[key], index) for index, key in keys if key and first_indices.setdefault(key, index) != index)


def link_overlapping_segments(
    clips: Sequence[Clip], recordings: Sequence[str], indices: Iterable[int]
) -> Iterator[Link]:
    """Link the clips at `indices` that overlap in time within one recording."""
    latest_ends: dict[str, tuple[float, int]] = {}
    for index in sorted(indices, key=lambda index: clips[index].start):
        clip = clips[index]
        recording = recordings[index]
        latest = latest_ends.get(recording, (0.0, index))
        if clip.start < latest[0]:
            yield latest[1], index
        latest_ends[recording] = max(latest, (clip.end or math.inf, index))


def find_connected_components(indices: Sequence[int], links: Iterable[Link]) -> list[list[int]]:
    """Group `indices` into the connected components of the graph with edges `links`, by union-find."""
    parents = {index: index for index in indices}

    def find_root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for first, second in links:
        parents[find_root(first)] = find_root(second)
    return list(group_by(indices, find_root).values())
