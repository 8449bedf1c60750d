"""Finding the recording that an annotation file, or one of its rows, refers to."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from semibreve.core.errors import SemibreveError
from semibreve.data.manifests.audio_paths import MAX_REPORTED_CANDIDATES, normalize_file_name, resolve_audio_path

ANNOTATION_SUFFIX = re.compile(r"[ _-](labels?|annotations?|selections?)$")
LOSSLESS_SUFFIXES = (".wav", ".flac")


class RecordingIndex:
    """The recordings under `root`, by file name. Recorders reuse names, so directory names disambiguate."""

    def __init__(self, root: Path, paths: Sequence[Path]) -> None:
        self._root = root
        self._by_absolute_path = {os.path.abspath(path): path for path in paths}
        self._by_name: dict[str, dict[Path, Path]] = defaultdict(dict)
        # Of two formats of one recording, the lossless one is indexed last, so the stem maps to it.
        for path in sorted(paths, key=lambda path: path.suffix.lower() in LOSSLESS_SUFFIXES):
            for name in (path.stem, path.name):
                self._by_name[normalize_file_name(name)][path.parent] = path
        self._directory_names = {
            parent: self._get_directory_names(parent) for parent in {path.parent for path in paths}
        }
        self._known_names = set[str]().union(*self._directory_names.values())

    def _get_directory_names(self, directory: Path) -> set[str]:
        return set(map(normalize_file_name, directory.relative_to(self._root).parts))

    def _find_by_name(self, name: str, directory: Path, cell_directories: Sequence[str] = ()) -> Path | None:
        """`directory` contains the annotation file. `cell_directories` are the parents in the row's path cell."""
        candidates = self._by_name.get(name, {})
        hints = [name for name in cell_directories if name in self._known_names]
        if not hints and directory in candidates:
            return candidates[directory]
        # A recording that is missing at one site must not be replaced by another site's file of the same name.
        annotation_directory_names = self._get_directory_names(directory)
        required = set(hints[-1:]) or annotation_directory_names & self._known_names
        scores = {
            path: (len(names.intersection(hints)), len(names & annotation_directory_names), parent == directory)
            for parent, path in candidates.items()
            if required <= (names := self._directory_names[parent])
        }
        best_score = max(scores.values(), default=None)
        matches = [path for path, score in scores.items() if score == best_score]
        if len(matches) > 1:
            raise SemibreveError(
                f"the recording could be {' or '.join(map(str, matches[:MAX_REPORTED_CANDIDATES]))}. "
                "Move the annotation file into its recording's directory"
            )
        return matches[0] if matches else None

    def find_by_annotation_name(self, annotation_path: Path) -> Path | None:
        """`dawn.txt`, `dawn_labels.txt` and `dawn.Table.1.selections.txt` all refer to `dawn.wav`."""
        name = normalize_file_name(annotation_path.name)
        while name := name.rpartition(".")[0]:
            for candidate in (name, ANNOTATION_SUFFIX.sub("", name)):
                if path := self._find_by_name(candidate, annotation_path.parent):
                    return path
        return None

    def find_by_cell(self, annotation_path: Path, cell: str) -> Path | None:
        """`cell` is a file name or a path, possibly from another machine or with another format's suffix."""
        directory = annotation_path.parent
        cell_path = PureWindowsPath(normalize_file_name(cell))
        return (
            self._by_absolute_path.get(os.path.abspath(resolve_audio_path(directory, cell)))
            or self._find_by_name(cell_path.name, directory, cell_path.parts[:-1])
            or self._find_by_name(cell_path.stem, directory, cell_path.parts[:-1])
        )
