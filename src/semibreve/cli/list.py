"""`semibreve list`. Plugins are parsed, not executed, so it is fast, and an invalid plugin does not hide the others."""

import argparse
import ast
import textwrap
from collections.abc import Iterator
from pathlib import Path

from semibreve.core.config import DEFAULT_TRACK, format_settings
from semibreve.core.errors import SemibreveError
from semibreve.core.paths import BUNDLED_SUITES, RECIPES, list_documents
from semibreve.core.plugins import list_plugin_names, read_sources
from semibreve.planning.method_spec import MethodSpec, read_method
from semibreve.planning.plugin_spec import read_plugin
from semibreve.planning.recipes import Recipe, read_recipe
from semibreve.tracks.registry import TRACKS

PLUGIN_KINDS = {kind.directory: kind for track in TRACKS.values() for kind in track.plugin_kinds}
KINDS = ["methods", *PLUGIN_KINDS, "datasets", "recipes", "suites"]
NAME_WIDTH = 28


def _find_documents(kind: str) -> dict[str, Path]:
    """Return the suite or recipe files by name. Only a bundled recipe's name has a `TRACK/` prefix."""
    if kind == "suites":
        return list_documents(BUNDLED_SUITES)
    bundled_paths = {
        f"{track.name}/{name}": path
        for track in TRACKS.values()
        for name, path in list_documents(track.recipe_directory).items()
    }
    return bundled_paths | list_documents(RECIPES)


def _read_listed_recipe(name: str) -> Recipe:
    """Read `TRACK/NAME`, or a user's recipe `NAME` in the first track in which it is valid."""
    track, _, name = name.rpartition("/")
    errors = []
    for candidate_track in [track] if track else TRACKS:
        try:
            return read_recipe(name, candidate_track)
        except SemibreveError as error:
            errors.append(error)
    raise errors[0]


def _read_comments(name: str, kind: str) -> str:
    lines = _find_documents(kind)[name].read_text("utf-8", "replace").splitlines()
    return " ".join(line.lstrip("# ") for line in lines if line.startswith("#"))


def _format_summary(method: MethodSpec) -> str:
    summary = f"{method.summary} (also multi-label)" if method.multi_label else method.summary
    return summary if method.track == DEFAULT_TRACK else f"({method.track}) {summary}"


def _describe_item(kind: str, name: str) -> Iterator[str]:
    match kind:
        case "methods":
            method = read_method(name)
            yield from (_format_summary(method), format_settings(method.defaults))
        case "datasets":
            yield (ast.get_docstring(ast.parse(read_sources(kind, name)[name])) or "").partition("\n\n")[0]
        case "recipes":
            recipe = _read_listed_recipe(name)
            yield _read_comments(name, kind)
            yield from map(format_settings, [recipe.settings, *recipe.plugin_settings.values()])
        case "suites":
            yield _read_comments(name, kind)
        case _ if name in list_plugin_names(kind):
            plugin = read_plugin(PLUGIN_KINDS[kind], name)
            yield from (plugin.summary, format_settings(plugin.defaults))
        case _:
            yield "Built in."


def _list_names(kind: str) -> list[str]:
    if kind in {"recipes", "suites"}:
        return list(_find_documents(kind))
    built_in_names = PLUGIN_KINDS[kind].built_in_names if kind in PLUGIN_KINDS else ()
    return sorted({*built_in_names, *list_plugin_names(kind)})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", nargs="?", choices=KINDS, help="what to list (default: all)")


def main(arguments: argparse.Namespace) -> None:
    for kind in [arguments.kind] if arguments.kind else KINDS:
        print(kind.capitalize())
        for name in _list_names(kind):
            try:
                paragraphs = list(_describe_item(kind, name))
            except SemibreveError as error:
                paragraphs = [f"Broken: {error}"]
            lines = [line for paragraph in paragraphs for line in textwrap.wrap(paragraph, 90, break_long_words=False)]
            print(f"  {name:{NAME_WIDTH - 3}} " + f"\n{'':{NAME_WIDTH}}".join(lines))
        print()
