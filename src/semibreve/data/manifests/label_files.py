"""Collecting the recordings and annotation files under a directory into clips."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from operator import attrgetter
from pathlib import Path

from semibreve.core.errors import SemibreveError, error_context, raise_if_errors
from semibreve.core.formatting import format_count
from semibreve.core.grouping import group_by
from semibreve.data.audio import open_clip
from semibreve.data.class_directories import ANNOTATION_SUFFIXES, find_recordings, walk_files
from semibreve.data.corpus import Clip
from semibreve.data.manifests.annotations import AnnotationFile, UnknownFormatError, read_annotation_file
from semibreve.data.manifests.coverage import Interval, find_cut_points, find_gaps
from semibreve.data.manifests.label_lists import parse_label_lists
from semibreve.data.manifests.label_names import check_missing_values, parse_label
from semibreve.data.manifests.recording_index import RecordingIndex
from semibreve.data.manifests.times import Cells, TimeParser

UNSUPPORTED_SUFFIXES = {".textgrid", ".eaf", ".aup3", ".xls", ".ods", ".json", ".xml"}
# The length of BirdNET's window, which is padded past the end of a recording.
MAX_OVERRUN_SECONDS = 3.0
BACKGROUND_LABEL = "background"
MIN_PART_SECONDS = 0.05
DEFAULT_POINT_WINDOW_SECONDS = 1.0
OFFSET_TOLERANCE_SECONDS = 0.01
SEQUENCE_HINT = "In Raven, add the measurements `Begin File` and `File Offset (s)`, and save the table again"


@dataclass(frozen=True)
class CollectedAnnotations:
    #: The manifest's rows: each labelled segment, and each recording as `none` if fully annotated, else unlabelled.
    clips: list[Clip]
    #: One message for each file, or set of rows, that was skipped or adjusted.
    notes: list[str]
    annotated_count: int


def _parse_span(row: Cells, time_parser: TimeParser) -> tuple[float, float]:
    """The start and end in seconds, which are equal for a point label."""
    if "start" not in row or not row.keys() & {"end", "duration"}:
        raise SemibreveError("the label lacks a start or an end")
    start = time_parser.parse_seconds(row["start"])
    end = time_parser.parse_seconds(row["end"]) if "end" in row else start + time_parser.parse_seconds(row["duration"])
    if end < start:
        raise SemibreveError(f"the end ({end:g} s) is before the start ({start:g} s)")
    return start, end


def _check_sequence_times(
    path: Path, rows: dict[int, Cells], time_parser: TimeParser, *, names_other_file: bool
) -> None:
    """Raise if a Raven table covers a file sequence, but does not locate each selection within one file.

    `names_other_file` says that the table is named after a recording that none of its selections is in.
    """
    starts_by_file: dict[str, list[tuple[float, int]]] = {}
    required_columns = {column for row in rows.values() for column in row} & {"path", "file_offset"}
    for line, row in rows.items():
        with error_context(f"{path}:{line}"):
            start, _ = _parse_span(row, time_parser)
            if not required_columns <= row.keys():
                raise SemibreveError(f"the selection lacks its file or its offset. {SEQUENCE_HINT}")
            if "file_offset" not in row:
                starts_by_file.setdefault(row.get("path", ""), []).append((start, line))
            elif (
                "path" not in row
                and abs(start - time_parser.parse_seconds(row["file_offset"])) > OFFSET_TOLERANCE_SECONDS
            ):
                raise SemibreveError(f"the selection is in a later file of a sequence. {SEQUENCE_HINT}")
    ranges = sorted((min(starts), max(starts)) for starts in starts_by_file.values())
    # Files of a sequence never overlap in time. If these do, each file's times start from 0.
    is_sequential = all(last[0] < first[0] for (_, last), (first, _) in pairwise(ranges))
    if is_sequential and (len(ranges) > 1 or (ranges and names_other_file)):
        (_, line), _ = ranges[-1]
        raise SemibreveError(
            f"{path}:{line}: the table covers several files, so `Begin Time (s)` does not count from the start of "
            f"{rows[line]['path']}. {SEQUENCE_HINT}"
        )


class SegmentReader:
    """Converts annotation rows to clips of the indexed recordings, and accumulates `notes` and `errors`."""

    def __init__(self, index: RecordingIndex) -> None:
        self.notes: list[str] = []
        self.errors: list[str] = []
        #: The recordings that a person's annotation file covers.
        self.annotated_paths: set[Path] = set()
        #: Per recording, the selections without a label. They are neither events nor negative examples.
        self.unresolved_spans = defaultdict[Path, list[Interval]](list)
        self._index = index
        self._durations: dict[Path, float] = {}

    def get_duration(self, path: Path) -> float:
        if path not in self._durations:
            with error_context(str(path)), open_clip(Clip(path, None)) as (file, frame_count):
                self._durations[path] = frame_count / file.samplerate
        return self._durations[path]

    def _fit_to_recordings(self, clip: Clip, end: float, next_path: Path | None) -> list[Clip]:
        """End `clip` at `end`, or at the end of its recording and continue it in `next_path`."""
        duration = self.get_duration(clip.path)
        overrun = end - duration
        parts = [replace(clip, end=round(min(end, duration), 6))]
        if next_path and next_path != clip.path and overrun >= MIN_PART_SECONDS:
            if clip.start < duration and overrun <= self.get_duration(next_path):
                continuation = replace(clip, path=next_path, start=0.0, end=round(overrun, 6))
                return [*parts, continuation] if duration - clip.start >= MIN_PART_SECONDS else [continuation]
            raise SemibreveError(f"the selection does not fit into {clip.path} and {next_path}")
        if overrun > MAX_OVERRUN_SECONDS or (clip.start >= duration and overrun > OFFSET_TOLERANCE_SECONDS):
            raise SemibreveError(f"the label ends at {end:g} s, but {clip.path} ends at {duration:g} s")
        return parts

    def read_segments(self, annotations: AnnotationFile) -> Iterator[Clip]:
        """A point label yields a clip whose end is not after its start."""
        path = annotations.path
        rows = {line: row for line, row in annotations.rows.items() if row.get("label", "").strip()}
        if unlabelled_count := sum("start" in row for line, row in annotations.rows.items() if line not in rows):
            self.notes.append(f"{path}: skipped {format_count(unlabelled_count, 'row')} with an empty label.")

        @cache
        def find_recording(cell: str) -> Path | None:
            with error_context(str(path)):
                return self._index.find_by_cell(path, cell) if cell else self._index.find_by_annotation_name(path)

        time_parser = TimeParser(annotations.rows.values(), lambda cell: find_recording(cell) or path)
        if annotations.is_raven:
            cells = {row.get("path", "") for row in rows.values() if "file_offset" not in row}
            names_other_file = len(cells) == 1 and find_recording("") not in {None, *map(find_recording, cells)}
            _check_sequence_times(path, rows, time_parser, names_other_file=names_other_file)
        missing_counts: Counter[str] = Counter()
        # Selections that all lack a label may be an energy detector's.
        is_exhaustive = not annotations.is_model_output and bool(rows or not unlabelled_count)
        if is_exhaustive and not annotations.rows:
            if recording := find_recording(""):
                self.annotated_paths.add(recording)
            else:
                self.notes.append(f"{path}: skipped, because it has no labels and no recording matches its name.")
        for line, row in annotations.rows.items():
            if line not in rows and (not is_exhaustive or not row.keys() & {"path", "start"}):
                continue
            if not (recording := find_recording(row.get("path", ""))):
                missing_counts[row.get("path", "")] += 1
                continue
            if is_exhaustive:
                self.annotated_paths.add(recording)
            # A DCASE table lists a recording without events by its name alone.
            if line not in rows and "start" not in row:
                continue
            try:
                start, end = _parse_span(row, time_parser)
                if "file_offset" in row:
                    offset = time_parser.parse_seconds(row["file_offset"])
                    start, end = offset, round(offset + (end - start), 6)
                label = parse_label(row["label"]) if line in rows else None
                clip = Clip(recording, label, start=start, location=f"{path}:{line}")
                next_path = find_recording(row["end_path"]) if "end_path" in row else None
                for part in self._fit_to_recordings(clip, end, next_path):
                    if is_exhaustive:
                        self.annotated_paths.add(part.path)
                    if label:
                        yield part
                    else:
                        self.unresolved_spans[part.path].append((part.start, part.end or part.start))
            except SemibreveError as error:
                if line in rows:
                    self.errors.append(f"{path}:{line}: {error}")
        for cell, count in missing_counts.items():
            reason = f"the recording {cell!r} was not found" if cell else "no recording matches the file's name"
            self.notes.append(f"{path}: skipped {format_count(count, 'label')}, because {reason}.")
        check_missing_values((f"{path}:{line}", row["label"].strip()) for line, row in rows.items())

    def expand_points(self, clips: Sequence[Clip]) -> list[Clip]:
        """Centre a window on each point label. Its length is the median duration in its class, or else overall."""
        regions = [clip for clip in clips if (clip.end or 0) > clip.start]
        points = [clip for clip in clips if (clip.end or 0) <= clip.start]

        def compute_median_duration(group: Sequence[Clip]) -> float:
            return statistics.median((clip.end or 0) - clip.start for clip in group)

        medians = {
            label: compute_median_duration(group)
            for label, group in group_by(regions, attrgetter("class_names")).items()
        }
        default = compute_median_duration(regions) if regions else DEFAULT_POINT_WINDOW_SECONDS
        for point in points:
            duration = self.get_duration(point.path)
            window = min(medians.get(point.class_names, default), duration)
            start = min(max(point.start - window / 2, 0.0), duration - window)
            regions.append(replace(point, start=round(start, 6), end=round(start + window, 6)))
        if points:
            self.notes.append(f"Centred a window on {format_count(len(points), 'point label')}.")
        return regions


def _make_negative_rows(reader: SegmentReader, segments: Sequence[Clip]) -> Iterator[Clip]:
    """Yield the `none` rows of the fully annotated recordings."""
    segments_by_path = group_by((clip for clip in segments if clip.class_names), attrgetter("path"))
    recording_counts = Counter(
        name for clips in segments_by_path.values() for name in {name for clip in clips for name in clip.class_names}
    )
    for path in sorted(reader.annotated_paths):
        try:
            duration = round(reader.get_duration(path), 6)
        except SemibreveError as error:
            reader.notes.append(f"Not used as negative examples: {error}")
            continue
        excluded_spans = list(reader.unresolved_spans[path])
        if set(recording_counts.values()) == {1}:
            events = [(clip.start, clip.end or 0) for clip in segments_by_path.get(path, [])]
            if cut_points := find_cut_points(events, duration):
                excluded_spans += zip(cut_points, cut_points, strict=True)
                reader.notes.append(
                    f"No class is in two recordings, so {path} is cut into {len(cut_points) + 1} spans to make folds."
                )
        if excluded_spans:
            yield from (
                Clip(path, None, start=start, end=end, labels=()) for start, end in find_gaps(excluded_spans, duration)
            )
        else:
            yield Clip(path, None, labels=())


def _drop_background_labels(reader: SegmentReader, segments: Sequence[Clip]) -> list[Clip]:
    """Return `segments`, with `background` as `none`. In a fully annotated recording both are redundant."""
    if count := sum(clip.label is not None and clip.label.casefold() == BACKGROUND_LABEL for clip in segments):
        reader.notes.append(
            f"Read {format_count(count, 'label')} named `{BACKGROUND_LABEL}` as `none`. "
            "If the recordings have calls that are not marked, pass --partial."
        )
    segments = [
        replace(clip, label=None, labels=()) if (clip.label or "").casefold() == BACKGROUND_LABEL else clip
        for clip in segments
    ]
    return [clip for clip in segments if clip.class_names or clip.path not in reader.annotated_paths]


def collect_annotations(
    root: Path, label_columns: Sequence[str] = (), *, include_predictions: bool = False, is_partial: bool = False
) -> CollectedAnnotations:
    """Read every annotation file under `root` into clips of the recordings there.

    `label_columns` are candidate label headers, in order of priority. Model predictions are skipped unless
    `include_predictions` is set. A recording with a person's annotation file is fully annotated, unless `is_partial`.
    Raises if a file is malformed, or if skipping left no label at all.
    """
    if not (audio_paths := list(find_recordings(root))):
        raise SemibreveError(f"{root} contains no recordings.")
    reader = SegmentReader(RecordingIndex(root, audio_paths))
    segments: list[Clip] = []
    model_output_paths = []
    for path in walk_files(root):
        if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
            reader.notes.append(f"Skipped: {path} is in an unsupported format. Export any labels in it as text.")
        if path.suffix.lower() not in ANNOTATION_SUFFIXES:
            continue
        try:
            annotations = read_annotation_file(path, label_columns, needs_predictions=include_predictions)
            if annotations.prediction_lines and not include_predictions:
                rows = {line: row for line, row in annotations.rows.items() if line not in annotations.prediction_lines}
                annotations = replace(annotations, rows=rows)
                reader.notes.append(
                    f"{path}: skipped {format_count(len(annotations.prediction_lines), 'model prediction')}. "
                    "If you have verified them, pass --include-predictions."
                )
            elif annotations.is_model_output:
                model_output_paths.append(path)
            segments += reader.read_segments(annotations)
        except UnknownFormatError as error:
            reader.notes.append(f"Skipped: {error}")
        except SemibreveError as error:
            reader.errors.append(str(error))
    raise_if_errors(reader.errors, "These annotations cannot be read:")
    if not segments:
        raise_if_errors(reader.notes, f"No labels were collected from {root}:")
    # Raven lists a selection once for each view.
    segments = list(dict.fromkeys(replace(clip, location="") for clip in parse_label_lists(segments)))
    segments = reader.expand_points(segments)
    negative_rows = []
    if reader.annotated_paths and not is_partial:
        segments = _drop_background_labels(reader, segments)
        negative_rows = list(_make_negative_rows(reader, segments))
    if model_output_paths and not is_partial:
        reader.notes.append(
            f"No negative examples come from {format_count(len(model_output_paths), 'file')} that a model wrote, "
            f"such as {model_output_paths[0]}. If you have checked a whole recording, label its unlabelled row `none`."
        )
    annotated_paths = {row.path for row in negative_rows}
    clips = {*segments, *negative_rows, *(Clip(path, None) for path in audio_paths if path not in annotated_paths)}
    return CollectedAnnotations(
        sorted(clips, key=lambda clip: (clip.path, not clip.class_names, clip.start, clip.end or 0, clip.class_names)),
        reader.notes,
        len(annotated_paths),
    )
