"""Merging a multi-label manifest's rows into clips.

Rows with one span are one clip. A `none` row declares its span fully annotated, so the timed rows in it are its events.
"""

import math
import os
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from semibreve.core.errors import raise_if_errors
from semibreve.core.grouping import group_by
from semibreve.data.corpus import Clip, Event
from semibreve.data.manifests.label_lists import NO_CLASS

#: Segments of two classes are simultaneous if they share more than this fraction of the shorter one.
MIN_OVERLAP_FRACTION = 0.5


def _get_end(row: Clip) -> float:
    return row.end or math.inf


def _has_simultaneous_classes(rows: Sequence[Clip]) -> bool:
    """Whether two of one file's single-label `rows`, which are sorted by start, label the same audio differently."""
    # Per class, the row that ends last.
    active_rows: dict[str | None, Clip] = {}
    for row in rows:
        active_rows = {label: other for label, other in active_rows.items() if _get_end(other) > row.start}
        for label, other in active_rows.items():
            overlap = min(_get_end(row), _get_end(other)) - row.start
            shorter = min(_get_end(row) - row.start, _get_end(other) - other.start)
            if label != row.label and (overlap == math.inf or overlap > MIN_OVERLAP_FRACTION * shorter):
                return True
        active_rows[row.label] = max(row, active_rows.get(row.label, row), key=_get_end)
    return False


def _merge_assignments(clip: Clip, row: Clip, errors: list[str]) -> Clip:
    """Return `clip`, with the fold, split and group of `row` where it has none. A conflict is appended to `errors`."""
    for column in ("fold", "split", "group"):
        value, row_value = getattr(clip, column), getattr(row, column)
        if value is None and row_value is not None:
            clip = replace(clip, **{column: row_value})
        elif row_value not in {None, value}:
            errors.append(f"{row}: its {column} is {row_value!r}, but {value!r} for the same audio at {clip.location}")
    return clip


def _merge_annotated_spans(rows: Sequence[Clip], errors: list[str]) -> list[Clip]:
    """Merge the overlapping ones of one file's `none` rows, which are sorted by start."""
    spans: list[Clip] = []
    for row in rows:
        if spans and row.start < _get_end(spans[-1]):
            spans[-1] = replace(_merge_assignments(spans[-1], row, errors), end=max(spans[-1], row, key=_get_end).end)
        else:
            spans.append(row)
    return spans


def _merge_file_rows(rows: Sequence[Clip], errors: list[str]) -> list[Clip]:
    """Merge one file's labelled `rows`, which are sorted by start."""
    spans = _merge_annotated_spans([row for row in rows if not row.class_names], errors)
    span_ends = list(map(_get_end, spans))
    events: list[list[Event]] = [[] for _ in spans]
    clips: dict[tuple[float, float | None], Clip] = {}
    for row in filter(lambda row: row.class_names, rows):
        if row.end is None and spans and not spans[0].start and spans[0].end is None:
            errors.append(f"{row}: it has a class and no times, but the file is `{NO_CLASS}` at {spans[0].location}")
            continue
        covered_until = row.start
        index = bisect_right(span_ends, row.start)
        while row.end and index < len(spans) and spans[index].start < row.end:
            start, end = max(row.start, spans[index].start), min(row.end, span_ends[index])
            events[index] += [Event(name, start, end, row.location) for name in row.class_names]
            spans[index] = _merge_assignments(spans[index], row, errors)
            if start <= covered_until:
                covered_until = end
            index += 1
        if covered_until < _get_end(row):
            clip = _merge_assignments(clips.get((row.start, row.end), row), row, errors)
            clips[row.start, row.end] = replace(clip, label=None, labels=(*clip.class_names, *row.class_names))
    annotated = (replace(span, events=tuple(span_events)) for span, span_events in zip(spans, events, strict=True))
    return [*annotated, *clips.values()]


def merge_rows(rows: Sequence[Clip]) -> list[Clip]:
    """Return the clips that a manifest's `rows` describe. Those of a single-label manifest are its rows."""
    labelled_rows = sorted((row for row in rows if row.is_labelled), key=lambda row: row.start)
    rows_by_file = group_by(labelled_rows, lambda row: os.path.abspath(row.path)).values()
    if all(row.labels is None for row in rows) and not any(map(_has_simultaneous_classes, rows_by_file)):
        return list(rows)
    errors: list[str] = []
    clips = [clip for file_rows in rows_by_file for clip in _merge_file_rows(file_rows, errors)]
    raise_if_errors(errors, "These rows contradict another:")
    if not any(clip.events for clip in clips):
        clips = [replace(clip, events=None) for clip in clips]
    return clips + [row for row in rows if not row.is_labelled]
