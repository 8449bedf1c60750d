"""`semibreve predict` for a reading model."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from semibreve.core.errors import SemibreveError
from semibreve.core.formatting import escape_formula
from semibreve.core.grouping import group_by
from semibreve.data.corpus import Clip
from semibreve.data.inputs import find_files
from semibreve.data.manifests.reader import SUFFIXES
from semibreve.data.manifests.speech import find_lexicon, read_speech_manifest
from semibreve.data.manifests.writers import escape_path, write_csv
from semibreve.data.pronunciation import words_of
from semibreve.tracks.prediction import PredictRequest, collect_errors
from semibreve.tracks.reading.predictor import Verifier, load_lexicon
from semibreve.tracks.reading.prompt import Prompt
from semibreve.tracks.reading.verdicts import Verdict, summarise_readings

WORD_HEADER = ["path", "verdict", "word", "start", "end", "score"]
SUMMARY_COLUMNS = ["attempted_words", "correct_words", "seconds", "correct_words_per_minute", "problem_words"]

type Table = list[list[object]]


def _list_readings(request: PredictRequest, errors: list[str]) -> list[tuple[Clip, Prompt]]:
    """Pair each recording with `--prompt`, or each row of the speech manifests with its `text`."""
    manifest_paths = [Path(name) for name in request.files if Path(name).suffix.lower() in SUFFIXES]
    if request.prompt is not None:
        prompt = Prompt(words_of(request.prompt), load_lexicon(request.lexicon))
        return [(Clip(Path(path), None), prompt) for path in find_files(request.files, errors)]
    if len(manifest_paths) < len(request.files):
        raise SemibreveError(
            'A reading model requires --prompt "...": the text that was to be read. '
            "Or pass a manifest with `path` and `text` columns."
        )
    readings = []
    for path in manifest_paths:
        lexicon_path = request.lexicon or find_lexicon(path)
        lexicon = load_lexicon(lexicon_path)
        for clip in read_speech_manifest(path, lexicon_path):
            with collect_errors(str(clip), errors):
                readings.append((clip, Prompt(clip.speech.words if clip.speech else (), lexicon)))
    return readings


def _format_file_columns(clip: Clip, verdict: Verdict) -> list[object]:
    return [escape_path(str(clip.path)), "misread" if verdict.is_misread else "correct"]


def _format_summary(verdicts: Iterable[Verdict]) -> list[object]:
    summary = summarise_readings(verdicts)
    rate = summary.correct_words_per_minute
    problem_words = (f"{entry.word} {entry.misread_count}/{entry.attempt_count}" for entry in summary.problem_words)
    return [
        summary.attempted_word_count,
        summary.correct_word_count,
        f"{summary.seconds:.2f}",
        "" if math.isnan(rate) else f"{rate:.1f}",
        escape_formula("; ".join(problem_words)),
    ]


def _tabulate_words(results: Iterable[tuple[Clip, Verdict]]) -> Iterator[Table]:
    """Times are from the start of the file, also for a manifest's segment."""
    yield [[*WORD_HEADER]]
    for clip, verdict in results:
        yield [
            [
                *_format_file_columns(clip, verdict),
                escape_formula(word.word),
                *(f"{clip.start + seconds:.2f}" for seconds in (word.start, word.end)),
                f"{word.score:.4f}",
            ]
            for word in verdict.words
        ]


def _tabulate_files(results: Iterable[tuple[Clip, Verdict]]) -> Iterator[Table]:
    yield [["path", "verdict", *SUMMARY_COLUMNS]]
    for clip, verdict in results:
        yield [[*_format_file_columns(clip, verdict), *_format_summary([verdict])]]


def _tabulate_speakers(results: Iterable[tuple[Clip, Verdict]]) -> Iterator[Table]:
    """Readings without a `speaker` are summarised together, in a row with an empty name."""
    results_by_speaker = group_by(results, lambda result: result[0].group or "")
    yield [["speaker", "readings", *SUMMARY_COLUMNS]]
    yield [
        [escape_formula(speaker), len(group), *_format_summary(verdict for _, verdict in group)]
        for speaker, group in results_by_speaker.items()
    ]


TABULATORS = {"auto": _tabulate_words, "file": _tabulate_files, "speaker": _tabulate_speakers}


def verify_files(model: Verifier, request: PredictRequest, errors: list[str]) -> int:
    """Write CSV by word, file or speaker, append per-file errors to `errors`, and return the number of readings."""
    if (unit := request.per or "auto") not in TABULATORS:
        raise SemibreveError(f"A reading model takes --per file or --per speaker, not --per {unit}.")
    readings = _list_readings(request, errors)

    def verify_readings() -> Iterator[tuple[Clip, Verdict]]:
        for clip, prompt in readings:
            with collect_errors(str(clip), errors):
                yield clip, model.verify_clip(clip, prompt, request.channel)

    if readings:
        write_csv(request.output, TABULATORS[unit](verify_readings()))
    return len(readings)
