"""Finding the files that plugins read without declaring them, for `semibreve check`."""

import ast
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from semibreve.core.paths import PACKAGE
from semibreve.data.path_hash import is_hashed_name
from semibreve.execution.method_check import CheckResult
from semibreve.execution.trials import PLUGIN_KINDS
from semibreve.planning.run_config import RunConfig

PSEUDO_FILE_SYSTEMS = ("/dev", "/proc", "/sys")
CODE_SUFFIXES = {".py", ".pyc"}

#: The `file:line` at which each file was first read, by absolute path.
type FileReads = dict[Path, str]


def _locate_plugin_frame(frame: FrameType | None) -> str | None:
    """Return the `file:line` of the innermost plugin frame, unless an import or Semibreve is what reads."""
    while frame and not frame.f_code.co_filename.startswith(("<frozen importlib", str(PACKAGE))):
        if frame.f_code.co_filename.partition("/")[0] in PLUGIN_KINDS:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return None


@contextmanager
def record_file_reads() -> Iterator[FileReads]:
    """Yield a mapping that collects the files that plugin code opens for reading through Python's I/O."""
    reads: FileReads = {}
    written_paths: set[Path] = set()
    is_recording = True

    def handle_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not is_recording or isinstance(arguments[0], int):
            return
        if location := _locate_plugin_frame(sys._getframe().f_back):
            name, _, flags = arguments
            path = Path(os.path.abspath(os.fsdecode(name)))
            if flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
                written_paths.add(path)
            elif path not in written_paths:
                reads.setdefault(path, location)

    # An audit hook cannot be removed, so it is disabled afterwards.
    sys.addaudithook(handle_event)
    try:
        yield reads
    finally:
        is_recording = False


def _find_named_files(config: RunConfig) -> FileReads:
    """Return the files that a string literal or a setting names. Native readers, as in safetensors, raise no event."""
    names = {
        node.value: f"{kind}/{module}.py:{node.lineno}"
        for kind in config.sources.keys() & PLUGIN_KINDS
        for module, text in config.sources[kind].items()
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    }
    for settings in (config.method_settings, *config.plugin_settings.values()):
        names |= {value: f"the setting {name}" for name, value in settings.items() if isinstance(value, str)}
    return {Path(os.path.abspath(name)): location for name, location in names.items() if os.path.isfile(name)}


def _is_library_file(path: Path) -> bool:
    library_directories = [*site.getsitepackages(), sysconfig.get_path("stdlib"), *PSEUDO_FILE_SYSTEMS]
    return path.suffix in CODE_SUFFIXES or any(map(path.is_relative_to, library_directories))


def _is_covered(path: Path, declared_path: str) -> bool:
    """Whether the hash of `declared_path` covers the file at the absolute `path`."""
    root = Path(os.path.abspath(declared_path))
    return any(
        file.is_relative_to(directory) and all(map(is_hashed_name, file.relative_to(directory).parts))
        for file, directory in [(path, root), (path.resolve(), root.resolve())]
    )


def check_input_files(reads: FileReads, configs: Sequence[RunConfig]) -> CheckResult:
    """Fail if `reads` has a file that none of `configs` declares. A file that a plugin only names gives a note."""
    declared_paths = {path for config in configs for path in config.input_files}

    def format_undeclared(files: FileReads) -> str:
        return ", ".join(
            f"{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path} ({location})"
            for path, location in files.items()
            if path.is_file()
            and not _is_library_file(path)
            and not any(_is_covered(path, declared_path) for declared_path in declared_paths)
        )

    advice = "List each in INPUT_FILES, or annotate its setting as InputPath, so that a change to it reruns the run"
    if undeclared_text := format_undeclared(reads):
        return CheckResult("input files", "FAIL", f"read but not declared: {undeclared_text}. {advice}")
    named_files = {path: location for config in configs for path, location in _find_named_files(config).items()}
    if undeclared_text := format_undeclared(named_files):
        return CheckResult("input files", "note", f"named but not declared: {undeclared_text}. {advice}")
    return CheckResult("input files", "ok", "no plugin reads an undeclared file")
