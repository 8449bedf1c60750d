"""The files that plugins declare as inputs. Their content is part of a run's key."""

import ast
from collections.abc import Iterator, Mapping
from pathlib import Path

from semibreve.core.config import Settings
from semibreve.core.errors import SemibreveError, error_context
from semibreve.core.plugins import Sources
from semibreve.data.path_hash import hash_path

DECLARATION_NAME = "INPUT_FILES"

#: The content hash of each declared file or directory, by path as declared.
type InputFiles = dict[str, str]


def _find_declared_paths(kind: str, sources: Sources) -> Iterator[tuple[str, str]]:
    """Yield the `file:line` and the path of each item of each module's `INPUT_FILES`."""
    for module, text in sources.items():
        if DECLARATION_NAME not in text:
            continue
        tree = ast.parse(text)
        for node in ast.walk(tree):
            match node:
                case (
                    ast.Assign(targets=[ast.Name(name)])
                    | ast.AnnAssign(target=ast.Name(name))
                    | ast.AugAssign(target=ast.Name(name))
                ) if name == DECLARATION_NAME:
                    items = node.value.elts if isinstance(node.value, ast.List | ast.Tuple) else [node]
                    for item in items:
                        location = f"{kind}/{module}.py:{item.lineno}"
                        if not (isinstance(item, ast.Constant) and isinstance(item.value, str)):
                            raise SemibreveError(
                                f'{location}: {name} must be a list of string literals, such as ["weights/mine.pt"].'
                            )
                        yield location, item.value


def hash_input_files(kind: str, sources: Sources, annotations: Mapping[str, str], settings: Settings) -> InputFiles:
    """Hash the paths in a plugin's `INPUT_FILES`, and those in its `settings` that are annotated as `InputPath`."""
    declarations = list(_find_declared_paths(kind, sources))
    for name, annotation in annotations.items():
        if annotation.startswith("InputPath") and settings[name] is not None:
            declarations.append((f"The setting {name} of {kind}/{list(sources)[-1]}.py", str(settings[name])))
    input_files = {}
    for location, path in declarations:
        with error_context(location):
            if Path.cwd().is_relative_to(Path(path).resolve()):
                raise SemibreveError(f"The input path {path!r} contains the working directory, where runs write.")
            input_files[path] = hash_path(Path(path))
    return input_files


def verify_input_files(input_files: InputFiles) -> None:
    """Raise if a file differs from when it was hashed, so that its results are never stored under the old key."""
    for path, digest in input_files.items():
        if hash_path(Path(path)) != digest:
            raise SemibreveError(f"{path} has changed since this run was planned. Repeat the command.")
