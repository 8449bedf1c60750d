"""Nested label budgets for multi-label clips, by iterative stratification."""

import heapq
from collections import Counter, defaultdict, deque
from collections.abc import Sequence

from semibreve.data.splits.budgets import Budget


def select_labelled(strata: Sequence[Sequence[int]], budget: Budget) -> list[int]:
    """Return the indices of the clips that keep their labels.

    The stratum with the fewest selected clips takes its next one, counted as a fraction of its size for a percentage
    `budget`. The order does not depend on the amount, so a smaller budget is a subset of a larger one.

    Args:
        strata: Each clip's classes, with the clips in random order. Clips without a class have a stratum of their own.
        budget: A percentage of all clips, which is exceeded only to give each stratum one; or a minimum per stratum.
    """
    queues = defaultdict[int, deque[int]](deque)
    for index, clip_strata in enumerate(strata):
        for stratum in clip_strata:
            queues[stratum].append(index)
    sizes = {stratum: len(queue) for stratum, queue in queues.items()}
    counts = Counter[int]()
    selected: set[int] = set()
    clip_count = budget.count_labelled(len(strata))
    # Ties go to the rarest stratum.
    heap = sorted((0.0, size, stratum) for stratum, size in sizes.items())
    while heap:
        stored_priority, size, stratum = heapq.heappop(heap)
        if counts[stratum] == size:
            continue
        priority = counts[stratum] / size if budget.is_percentage else counts[stratum]
        if priority == stored_priority:
            if priority and (len(selected) >= clip_count if budget.is_percentage else priority >= budget.amount):
                break
            while (index := queues[stratum].popleft()) in selected:
                pass
            selected.add(index)
            counts.update(strata[index])
        heapq.heappush(heap, (priority, size, stratum))
    return sorted(selected)
