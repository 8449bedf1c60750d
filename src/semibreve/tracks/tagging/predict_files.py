"""`semibreve predict` with a tagger."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import BinaryIO, cast

from semibreve.core.errors import SemibreveError
from semibreve.core.formatting import escape_formula
from semibreve.core.fs import atomic_write
from semibreve.data.manifests.writers import get_output_paths, raise_if_exists, write_csv
from semibreve.tracks.prediction import PredictRequest, collect_errors, track_progress
from semibreve.tracks.tagging.model_file import StoredModel
from semibreve.tracks.tagging.output_formats import (
    CSV_HEADER,
    SCORES_HEADER,
    SUFFIX_BY_FORMAT,
    RavenTable,
    format_csv_rows,
    format_label_track,
    format_score_chunks,
)
from semibreve.tracks.tagging.predictor import Tagger
from semibreve.tracks.tagging.spans import (
    Granularity,
    OutputOptions,
    Recording,
    ScoredRecording,
    compute_score_rows,
    make_spans,
)


def _iterate_csv_tables(
    model: StoredModel, results: Iterable[ScoredRecording], options: OutputOptions, *, with_times: bool
) -> Iterator[Iterable[Sequence[str]]]:
    if options.scores:
        yield [[*SCORES_HEADER, *map(escape_formula, model.classes)]]
        for scored in results:
            yield from format_score_chunks(scored.recording.name, *compute_score_rows(model, scored))
    else:
        yield [[*CSV_HEADER, "start", "end"] if with_times else CSV_HEADER]
        for scored in results:
            yield format_csv_rows(make_spans(model, scored, options), with_times=with_times)


def _open_output(path: Path | None) -> AbstractContextManager[BinaryIO]:
    return atomic_write(path) if path else nullcontext(sys.stdout.buffer)


def _get_annotation_paths(recordings: Sequence[Recording], output: Path | None, output_format: str) -> dict[str, Path]:
    """Return each recording's file in the directory `output`, or nothing if `output` is one file or standard output."""
    names = [recording.name for recording in recordings]
    holds_all = output_format == "raven" or len(names) == 1
    if holds_all and (not output or (output.suffix and not output.is_dir())):
        raise_if_exists(output)
        return {}
    if not output:
        raise SemibreveError(f"--format={output_format} writes one file per recording. Pass a directory as --output.")
    paths = get_output_paths(names, output, SUFFIX_BY_FORMAT[output_format])
    for path in paths.values():
        raise_if_exists(path)
    return paths


def _write_annotations(
    model: StoredModel,
    results: Iterable[ScoredRecording],
    options: OutputOptions,
    output_format: str,
    path: Path | None,
    problems: list[str],
) -> None:
    with _open_output(path) as file:
        table = RavenTable(model.frontend.sample_rate) if output_format == "raven" else None
        if table:
            file.write(table.header)
        for scored in results:
            spans = make_spans(model, scored, options)
            with collect_errors(name := scored.recording.name, problems):
                file.write(table.format_rows(name, scored.audio_info, spans) if table else format_label_track(spans))


def tag_files(model: Tagger, request: PredictRequest, problems: list[str]) -> int:
    """Write predictions for `request.files`, append per-file errors to `problems`, and return the recording count."""
    stored = model.stored
    output_format = request.format or "csv"
    options = OutputOptions(
        cast("Granularity", request.per or "auto"), request.merge, request.threshold, request.scores
    )
    if options.scores and output_format != "csv":
        raise SemibreveError(f"--scores writes CSV, not --format={output_format}.")
    recordings = model.scan_files(
        request.files,
        options.per,
        problems,
        needs_times=options.merge or output_format != "csv",
        channel=request.channel,
    )
    if not recordings:
        return 0
    with track_progress(sum(recording.seconds for recording in recordings)) as on_progress:
        results = model.score_recordings(recordings, problems, on_progress)
        if output_format == "csv":
            with_times = stored.is_multi_label or any(recording.is_long for recording in recordings)
            write_csv(request.output, _iterate_csv_tables(stored, results, options, with_times=with_times))
        elif paths := _get_annotation_paths(recordings, request.output, output_format):
            for scored in results:
                _write_annotations(stored, [scored], options, output_format, paths[scored.recording.name], problems)
        else:
            _write_annotations(stored, results, options, output_format, request.output, problems)
    return len(recordings)
