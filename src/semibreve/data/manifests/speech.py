"""Reading a user's manifest for the speech tracks: recordings with clean references, transcripts, or both."""

import re
from dataclasses import replace
from pathlib import Path

from semibreve.core.errors import SemibreveError
from semibreve.data.clip_index import ClipIndex
from semibreve.data.corpus import Capability, Clip, Speech
from semibreve.data.manifests.audio_paths import resolve_audio_path
from semibreve.data.manifests.reader import COLUMNS, SPEAKER_ALIASES, ManifestFormat, read_clips
from semibreve.data.manifests.times import Cells
from semibreve.data.pronunciation import Lexicon, words_of

LEXICON_FILE_NAME = "lexicon.txt"
ADULT_AGE = 18
PATH_HEADER_SUFFIXES = ("", "path", "file", "filename", "audio", "wav")
SPEECH_FORMAT = ManifestFormat(
    {name: aliases for name, aliases in COLUMNS.items() if name != "label"}
    | {
        "path": COLUMNS["path"] | {"audio", "wav", *(f"noisy{suffix}" for suffix in PATH_HEADER_SUFFIXES)},
        "group": SPEAKER_ALIASES,
        "clean": {f"{name}{suffix}" for name in ("clean", "reference") for suffix in PATH_HEADER_SUFFIXES},
        "text": {"prompt", "transcript", "transcription", "sentence"},
        "verdict": set(),
        "correct": {"iscorrect", "right"},
        "misread": {"ismisread", "incorrect", "wrong", "mispronounced"},
        "age": set(),
    },
    ["clean", "text"],
    "a `path` (or `audio`, `noisy`), with a `text` (or `prompt`, `transcript`) or a `clean`",
)
IS_MISREAD_BY_VERDICT = dict.fromkeys("correct right ok good pass".split(), False) | dict.fromkeys(
    "misread incorrect wrong bad fail error mispronounced".split(), True
)
BOOLEAN_VALUES = dict.fromkeys("1 yes y true".split(), True) | dict.fromkeys("0 no n false".split(), False)
# Lower-case missing-value markers of R, pandas and manual entry.
MISSING_VALUES = {"", "na", "n/a", "nan"}


def _parse_is_misread(row: Cells) -> bool | None:
    verdicts = set()
    for column in row.keys() & {"verdict", "correct", "misread"}:
        value = re.sub(r"[.,]0$", "", row[column].lower())
        if value in MISSING_VALUES:
            continue
        if value in IS_MISREAD_BY_VERDICT:
            verdicts.add(IS_MISREAD_BY_VERDICT[value])
        elif value in BOOLEAN_VALUES and column != "verdict":
            verdicts.add(BOOLEAN_VALUES[value] == (column == "misread"))
        elif value in BOOLEAN_VALUES:
            raise SemibreveError(
                f"the verdict {row[column]!r} could mean either. Name the column `correct` or `misread`"
            )
        else:
            raise SemibreveError(f"the verdict {row[column]!r} is neither `correct` nor `misread`")
    if len(verdicts) > 1:
        raise SemibreveError("the row's `verdict`, `correct` and `misread` cells contradict each other")
    return next(iter(verdicts), None)


def _parse_is_child(row: Cells) -> bool | None:
    if (age := row.get("age", "").lower()) in MISSING_VALUES:
        return None
    if (
        not (years := re.match(r"\d{1,3}(?!\d)(\.\d*)?(e[+-]?\d\d?)?", age.replace(",", ".")))
        or "month" in age.partition("y")[0]
    ):
        raise SemibreveError(f"the age {row['age']!r} is not in years")
    return float(years[0]) < ADULT_AGE


def find_lexicon(manifest_path: Path) -> Path | None:
    path = manifest_path.parent / LEXICON_FILE_NAME
    return path if path.is_file() else None


def read_speech_manifest(path: Path, lexicon_path: Path | None = None) -> list[Clip]:
    """Parse the manifest at `path` into clips with `speech` set.

    Pronunciations come from CMUdict, overridden by `lexicon_path` or else by any `lexicon.txt` beside the manifest.
    """
    lexicon = Lexicon(lexicon_path or find_lexicon(path))

    def add_speech_fields(clip: Clip, row: Cells) -> Clip:
        words = words_of(row.get("text", ""))
        if not words and "clean" not in row:
            raise SemibreveError("the row has neither a `text` nor a `clean` file")
        if clip.fold is not None:
            raise SemibreveError(
                "the speech tracks use a fixed split. Set `split` to train, validation or test, and remove `fold`"
            )
        clean = resolve_audio_path(path.parent, row["clean"]) if "clean" in row else None
        phones = lexicon.pronounce(words, str(lexicon_path or path.parent / LEXICON_FILE_NAME))
        return replace(clip, speech=Speech(clean, words, phones, (), _parse_is_misread(row), _parse_is_child(row)))

    return read_clips(path, SPEECH_FORMAT, add_speech_fields)


def describe_speech_clips(clip_index: ClipIndex) -> tuple[tuple[int, ...], tuple[Capability, ...]]:
    """Return the fold numbers, `(1,)` for a fixed split, and the dataset's capabilities."""
    utterances = [clip.speech for clip in clip_index.clips if clip.speech]
    is_available: dict[Capability, bool] = {
        "noise": True,
        "clean": any(speech.clean for speech in utterances),
        "text": any(speech.words for speech in utterances),
    }
    return (1,), tuple(capability for capability in is_available if is_available[capability])
