"""Static analysis of the plugins that recipe settings select, such as a network, without importing them."""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from semibreve.core.config import CONSTRAINED_TYPES, Settings, Value, is_supported_annotation, parse_setting
from semibreve.core.errors import SemibreveError, error_context, make_unknown_name_error
from semibreve.core.plugins import Sources, find_plugin_files, get_sibling_module, list_plugin_names, read_sources
from semibreve.tracks.base import PluginKind
from semibreve.tracks.registry import TRACKS

type Definition = ast.ClassDef | ast.FunctionDef


@dataclass(frozen=True)
class PluginSetting:
    annotation: str
    default: Value
    #: The `file:line` of its argument.
    location: str


@dataclass(frozen=True)
class PluginSpec:
    """A plugin's sources, and its settings: the keyword-only arguments of its class or function."""

    kind: PluginKind
    name: str
    sources: Sources
    summary: str
    settings: dict[str, PluginSetting]

    @property
    def filename(self) -> str:
        return f"{self.kind.directory}/{self.name}.py"

    @property
    def annotations(self) -> dict[str, str]:
        return {name: setting.annotation for name, setting in self.settings.items()}

    @property
    def defaults(self) -> Settings:
        return {name: setting.default for name, setting in self.settings.items()}


def _find_definition(
    directory: str, sources: Sources, module: str, name: str, before_line: float
) -> tuple[str, Definition] | None:
    """Return the module and definition that `name` refers to at `before_line` of `module`, following imports."""
    preceding_modules = list(sources)[: list(sources).index(module)]
    for node in reversed([node for node in ast.parse(sources[module]).body if node.lineno < before_line]):
        if isinstance(node, ast.ClassDef | ast.FunctionDef) and node.name == name:
            return module, node
        if isinstance(node, ast.ImportFrom) and (sibling := get_sibling_module(directory, node)) in preceding_modules:
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return _find_definition(directory, sources, sibling, alias.name, float("inf"))
    return None


def _find_signatures(
    directory: str, sources: Sources, module: str, definition: Definition
) -> Iterator[tuple[str, ast.arguments]]:
    """Yield the module and arguments of `definition`, after any that it inherits. `__init__` inherits by `**kwargs`."""
    if isinstance(definition, ast.FunctionDef):
        yield module, definition.args
        return
    signatures = [
        node.args for node in definition.body if isinstance(node, ast.FunctionDef) and node.name == "__init__"
    ]
    if not signatures or signatures[-1].kwarg:
        for base in reversed(definition.bases):
            if parent := _find_definition(directory, sources, module, ast.unparse(base), definition.lineno):
                yield from _find_signatures(directory, sources, *parent)
    if signatures:
        yield module, signatures[-1]


def _read_setting(argument: ast.arg, default_node: ast.expr | None, location: str) -> PluginSetting | None:
    """Return None for an ordinary argument, such as `activation=nn.ReLU`, which keeps its default."""
    name = argument.arg
    if default_node is None:
        raise SemibreveError(f"The setting {name} needs a default.")
    annotation = ast.unparse(argument.annotation) if argument.annotation else ""
    annotation = annotation.removeprefix("semibreve.").removeprefix("typing.")
    is_declared_setting = annotation.removesuffix(" | None") in CONSTRAINED_TYPES
    try:
        default = ast.literal_eval(default_node)
        annotation = annotation or type(default).__name__
        if default is None:
            annotation = annotation.removesuffix(" | None") + " | None"
        if is_supported_annotation(annotation):
            return PluginSetting(annotation, parse_setting(name, annotation, default), location)
    except SemibreveError:
        if is_declared_setting:
            raise
    except (ValueError, TypeError):
        if is_declared_setting:
            raise SemibreveError(f"The default of {name} must be written as a literal.") from None
    return None


def read_plugin(kind: PluginKind, name: str) -> PluginSpec:
    sources = read_sources(kind.directory, name)
    tree = ast.parse(sources[name])
    if not (entry_point := _find_definition(kind.directory, sources, name, kind.entry_point, float("inf"))):
        raise SemibreveError(f"{find_plugin_files(kind.directory)[name]}:1: It must define {kind.entry_point}.")
    settings = {}
    for module, signature in _find_signatures(kind.directory, sources, *entry_point):
        for argument, default_node in zip(signature.kwonlyargs, signature.kw_defaults, strict=True):
            location = f"{kind.directory}/{module}.py:{argument.lineno}"
            if argument.arg not in kind.reserved_arguments:
                with error_context(location):
                    settings[argument.arg] = _read_setting(argument, default_node, location)
    summary = " ".join((ast.get_docstring(tree) or "").partition("\n\n")[0].split())
    return PluginSpec(kind, name, sources, summary, {name: setting for name, setting in settings.items() if setting})


def select_plugins(track: str, settings: Mapping[str, object]) -> list[PluginSpec]:
    """Return the spec of each plugin that the parsed `settings` of `track` name."""
    plugins = []
    for kind in TRACKS[track].plugin_kinds:
        name = settings[kind.setting]
        plugin_names = list_plugin_names(kind.directory)
        if name in plugin_names:
            plugins.append(read_plugin(kind, str(name)))
        elif name is not None and name not in kind.built_in_names:
            raise make_unknown_name_error(kind.setting, str(name), [*kind.built_in_names, *plugin_names])
    return plugins


def assign_plugin_settings(plugins: list[PluginSpec], reserved_names: Mapping[str, str]) -> dict[str, PluginSpec]:
    """Return the plugin that owns each setting name. `reserved_names`, then earlier plugins, take precedence."""
    return {name: plugin for plugin in reversed(plugins) for name in plugin.settings if name not in reserved_names}


def get_plugin_annotations(owners: Mapping[str, PluginSpec]) -> dict[str, str]:
    """Return the annotation of each setting in `owners`, the result of `assign_plugin_settings`."""
    return {name: plugin.settings[name].annotation for name, plugin in owners.items()}
