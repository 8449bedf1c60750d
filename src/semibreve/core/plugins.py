"""Plugin discovery, source reading and loading.

A plugin is executed from the source that was hashed into its key, never from the file or its bytecode:
editing the file while runs are queued cannot store new results under an old key.
"""

import ast
import builtins
import importlib.util
import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import Any

from semibreve.core.errors import SemibreveError, resolve_name
from semibreve.core.fs import hash_file, hash_json
from semibreve.core.paths import BUNDLED
from semibreve.core.source_hash import IMPORTED_CODE_COMMENT, hash_code

# A library's version is recorded, not hashed.
UNHASHED_PACKAGES = {"semibreve", "torch", "torchaudio", "numpy", "__main__", *sys.stdlib_module_names}
SITE_DIRECTORY_NAMES = {"site-packages", "dist-packages"}

#: Source text by module name, in dependency order: the plugin's own module is last.
type Sources = dict[str, str]


@cache
def _find_entry_point_files(kind: str) -> dict[str, Path]:
    """Return the file of each entry point in the group `semibreve.KIND`, without importing it or its parents."""
    files = {}
    for entry_point in entry_points(group=f"semibreve.{kind}"):
        top_level_name, *submodule_names = entry_point.module.split(".")
        if spec := importlib.util.find_spec(top_level_name):
            roots = (spec.submodule_search_locations or []) if submodule_names else []
            candidates = [Path(root, *submodule_names).with_suffix(".py") for root in roots]
            files[entry_point.name] = next(filter(Path.is_file, candidates), Path(spec.origin or entry_point.module))
    return files


def find_plugin_files(kind: str) -> dict[str, Path]:
    """Return the files of the plugins of `kind`, such as `methods`, by name.

    Precedence, highest first: the working directory, the bundled plugins, the installed entry points.
    """
    return _find_entry_point_files(kind) | {
        path.stem: path
        for directory in (BUNDLED / kind, Path(kind))
        for path in sorted(directory.glob("*.py"))
        if not path.name.startswith(".")
    }


def list_plugin_names(kind: str) -> list[str]:
    """Return the sorted names of the plugins of `kind`, without the private modules, which start with `_`."""
    return sorted(name for name in find_plugin_files(kind) if not name.startswith("_"))


def get_sibling_module(kind: str, node: ast.ImportFrom) -> str | None:
    """`x` for `from .x import ...` or `from methods.x import ...`; empty for `from . import x`."""
    package, _, module = (node.module or "").partition(".")
    if node.level:
        return package
    return module if package == kind else None


def _find_imported_siblings(kind: str, tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and (module := get_sibling_module(kind, node)) is not None:
            yield from [module] if module else (alias.name for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".")[1] for alias in node.names if alias.name.startswith(f"{kind}."))


def _find_editable_files(package: str) -> dict[str, Path]:
    """The files of a top-level package or module by relative path, or none if it is an installed library."""
    spec = importlib.util.find_spec(package)
    if not spec or not SITE_DIRECTORY_NAMES.isdisjoint(Path(spec.origin or "").parts):
        return {}
    roots = [Path(root) for root in spec.submodule_search_locations or []]
    if not roots:
        return {f"{package}/": Path(spec.origin or "")}
    # The first root takes precedence, as it does on import.
    editable_roots = [root for root in reversed(roots) if SITE_DIRECTORY_NAMES.isdisjoint(root.parts)]
    return {
        f"{package}/{path.relative_to(root).as_posix()}": path
        for root in editable_roots
        for path in sorted(root.rglob("*.py"))
    }


def _read_editable_code(tree: ast.Module, seen_packages: set[str]) -> Sources:
    """Return the source of each module that `tree` imports transitively from outside the installed libraries."""
    names: set[str] = set()
    sources: Sources = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    packages = sorted({name.partition(".")[0] for name in names} - seen_packages)
    seen_packages.update(packages)
    for package in packages:
        for name, path in _find_editable_files(package).items():
            try:
                text = importlib.util.decode_source(path.read_bytes())
                sources |= _read_editable_code(ast.parse(text), seen_packages) | {name: text}
            except (SyntaxError, ValueError):
                # A file that does not parse, such as a compiled extension, is represented by its digest.
                sources[name] = f"digest = {hash_file(path)!r}"
    return sources


def read_sources(kind: str, name: str) -> Sources:
    """Return the sources of the plugin `name` of `kind` and of the plugins that it imports, in dependency order."""
    files = find_plugin_files(kind)
    seen_modules: set[str] = set()
    sources: Sources = {}
    editable_sources: Sources = {}
    seen_packages = {kind, *UNHASHED_PACKAGES}

    def read_module(module: str) -> None:
        seen_modules.add(module)
        try:
            text = importlib.util.decode_source(files[module].read_bytes())
            tree = ast.parse(text)
        except SyntaxError as error:
            raise SemibreveError(f"{files[module]}:{error.lineno or 1}: {error.msg}") from None
        except UnicodeError:
            raise SemibreveError(f"{files[module]} is not UTF-8 text.") from None
        except OSError as error:
            raise SemibreveError(f"{files[module]}: {error.strerror}.") from None
        for sibling in _find_imported_siblings(kind, tree):
            if sibling in files and sibling not in seen_modules:
                read_module(sibling)
        editable_sources.update(_read_editable_code(tree, seen_packages))
        sources[module] = text

    name = resolve_name(kind.removesuffix("s"), name, list_plugin_names(kind))
    read_module(name)
    if editable_sources:
        sources[name] += f"\n{IMPORTED_CODE_COMMENT}{hash_code(editable_sources | sources, kind)}\n"
    return sources


def load_plugin(kind: str, sources: Sources) -> ModuleType:
    """Execute `sources` in order, as the modules of a new package, and return the last.

    The package is private to this call, so runs in one process can use different versions of a plugin.
    """
    package = module = ModuleType(f"semibreve_{kind}_{hash_json(sources)}")
    package.__path__ = []

    def import_module(
        name: str, scope: Any = None, local_scope: Any = None, fromlist: Sequence[str] = (), level: int = 0
    ) -> Any:
        top_level_name, _, submodule = name.partition(".")
        # `datasets` is also the name of a library, so only `methods` can be imported by its absolute name.
        if not level and not top_level_name == kind == "methods":
            return builtins.__import__(name, scope, local_scope, fromlist, level)
        sibling = name if level else submodule
        if sibling and sibling not in vars(package):
            raise ModuleNotFoundError(f"No module named '{kind}.{sibling}'")
        return getattr(package, sibling) if sibling and fromlist else package

    # dataclasses and pickle look a class's module up by its name.
    sys.modules[package.__name__] = package
    for name, text in sources.items():
        module = ModuleType(f"{package.__name__}.{name}")
        module.__package__ = package.__name__
        module.__file__ = f"{kind}/{name}.py"
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": import_module}
        sys.modules[module.__name__] = module
        setattr(package, name, module)
        linecache.cache[module.__file__] = (len(text), None, text.splitlines(keepends=True), module.__file__)
        exec(compile(text, module.__file__, "exec", dont_inherit=True), vars(module))
    return module


def format_plugin_error(error: BaseException, **modules: Iterable[str]) -> str:
    """Format `error` on one line, prefixed with the `path:line` of its innermost plugin frame.

    `modules` gives the plugins' module names by kind, as in `methods=["fixmatch"]`.
    """
    files = {f"{kind}/{name}.py" for kind, names in modules.items() for name in names}
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename in files]
    location = f"{frames[-1].filename}:{frames[-1].lineno}: " if frames else ""
    message = f"{location}{type(error).__name__}: {error}"
    if frames and isinstance(error, ModuleNotFoundError):
        message += ". Install it, or put it beside the plugin as _NAME.py and write `from ._NAME import ...`"
    return message
