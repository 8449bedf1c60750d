"""Static analysis of a method plugin: its settings and declarations are read from the AST, without importing torch."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from semibreve.core.config import DEFAULT_TRACK, Settings, is_supported_annotation, parse_setting
from semibreve.core.errors import SemibreveError, error_context, make_unknown_name_error, resolve_name
from semibreve.core.plugins import Sources, get_sibling_module, list_plugin_names, read_sources
from semibreve.core.source_hash import hash_sources
from semibreve.planning.dependencies import check_teachers_share_data, is_valid_declaration
from semibreve.tracks.base import Declarations
from semibreve.tracks.registry import TRACKS

VIEW_KINDS = ("plain", "weak", "strong")
BATCH_PARTITIONS = ("labelled", "unlabelled")
OPTIONAL_CAPABILITIES = ("clean", "text")
DECLARED_ATTRIBUTES = ("title", "views", "track", "needs", "teachers", "needs_distinct_views", "multi_label")
DECLARATION_EXAMPLES = {
    "title": '"FixMatch"',
    "needs": '["clean"]',
    "teachers": '{"teacher": {"method": "supervised"}}, with any condition as "when": {"form": ["frozen"]}',
    "needs_distinct_views": "False",
    "multi_label": "True",
}
# A method that calls one of these compares two networks or perturbs its own inputs, so identical views still differ.
PERTURBATION_CALLS = {"Teacher", "add_noise", "fgsm", "input_gradient"}


@dataclass(frozen=True)
class MethodSpec:
    """A method's sources, settings (`annotations` and `defaults`) and declared class attributes."""

    name: str
    sources: Sources
    class_name: str
    summary: str
    #: The kind of each view of an unlabelled clip, from `VIEW_KINDS`.
    unlabelled_views: tuple[str, ...]
    annotations: dict[str, str]
    defaults: Settings
    #: `class_name`, preceded by its base classes in plugin files.
    class_names: tuple[str, ...] = ()
    #: The display name, or "" if the class declares none.
    title: str = ""
    track: str = DEFAULT_TRACK
    #: The dataset capabilities that it requires, in addition to its track's.
    needs: tuple[str, ...] = ()
    teachers: Declarations = field(default_factory=dict)
    #: Whether augmentation is the only difference between its forward passes over one unlabelled clip.
    needs_distinct_views: bool = True
    #: Whether the class itself declares that it trains on multi-label data.
    multi_label: bool = False

    @property
    def uses_unlabelled(self) -> bool:
        return bool(self.unlabelled_views)

    @property
    def requires_augmentation(self) -> bool:
        """Whether its unsupervised loss compares views of a clip that are equal without augmentation."""
        views = self.unlabelled_views
        return self.needs_distinct_views and len(views) > 1 and set(views) != {"plain"}

    @cached_property
    def key(self) -> str:
        return hash_sources(self.sources, "methods")


def _evaluate_literal(node: ast.expr | None, description: str) -> object:
    try:
        return ast.literal_eval(node or "")
    except (ValueError, SyntaxError, TypeError):
        raise SemibreveError(f"{description} must be written as a literal, such as 0.5.") from None


def _read_settings(filename: str, constructor: ast.FunctionDef, inherited: MethodSpec) -> MethodSpec:
    if len(constructor.args.posonlyargs + constructor.args.args) != 2:
        raise SemibreveError(
            f"{filename}:{constructor.lineno}: Settings must be keyword-only: (self, task, *, weight=1.0)."
        )
    # A constructor inherits its parent's settings only through `**kwargs`.
    annotations = dict(inherited.annotations) if constructor.args.kwarg else {}
    defaults = dict(inherited.defaults) if constructor.args.kwarg else {}
    for argument, node in zip(constructor.args.kwonlyargs, constructor.args.kw_defaults, strict=True):
        with error_context(f"{filename}:{argument.lineno}"):
            name = argument.arg
            default = _evaluate_literal(node, f"The default of {name}")
            annotation = ast.unparse(argument.annotation) if argument.annotation else type(default).__name__
            annotation = annotation.removeprefix("semibreve.").removeprefix("typing.")
            if not is_supported_annotation(annotation):
                raise SemibreveError(
                    f"{name} must have a numeric, bool, str or Literal type, optionally `| None`, not {annotation}."
                )
            annotations[name] = annotation
            defaults[name] = parse_setting(name, annotation, default)
    return replace(inherited, annotations=annotations, defaults=defaults)


def _read_unlabelled_views(node: ast.expr | None) -> tuple[str, ...]:
    views = _evaluate_literal(node, "views")
    if not isinstance(views, dict) or not all(isinstance(kinds, list | tuple) for kinds in views.values()):
        raise SemibreveError('views must have the form {"labelled": ["strong"], "unlabelled": ["weak", "strong"]}.')
    for partition, kinds in views.items():
        if partition not in BATCH_PARTITIONS:
            raise make_unknown_name_error("views key", str(partition), BATCH_PARTITIONS)
        for kind in kinds:
            if kind not in VIEW_KINDS:
                raise make_unknown_name_error("view", str(kind), VIEW_KINDS)
    return tuple(views.get("unlabelled", ()))


def _apply_declaration(spec: MethodSpec, name: str, node: ast.expr | None) -> MethodSpec:
    match name, None if name == "views" else _evaluate_literal(node, name):
        case "views", _:
            return replace(spec, unlabelled_views=_read_unlabelled_views(node))
        case "title", str(title):
            return replace(spec, title=" ".join(title.split()))
        case "needs_distinct_views", bool(value):
            return replace(spec, needs_distinct_views=value)
        case "multi_label", bool(value):
            return replace(spec, multi_label=value)
        case "track", track:
            return replace(spec, track=resolve_name("track", str(track), TRACKS))
        case "needs", [*needs]:
            return replace(
                spec, needs=tuple(resolve_name("capability", str(item), OPTIONAL_CAPABILITIES) for item in needs)
            )
        case "teachers", dict(teachers) if all(map(is_valid_declaration, teachers.values())):
            return replace(spec, teachers=teachers)
    raise SemibreveError(f"{name} must have the form {DECLARATION_EXAMPLES[name]}.")


def _read_class(filename: str, node: ast.ClassDef, parent: MethodSpec) -> MethodSpec:
    summary = " ".join((ast.get_docstring(node) or "").partition("\n\n")[0].split())
    spec = replace(parent, class_name=node.name, class_names=(*parent.class_names, node.name), summary=summary)
    # An inherited title would show a variant's results under its parent's name, and a variant may assume one class.
    spec = replace(spec, title="", multi_label=False)
    called_names = {ast.unparse(call.func).rpartition(".")[2] for call in ast.walk(node) if isinstance(call, ast.Call)}
    if called_names & PERTURBATION_CALLS:
        spec = replace(spec, needs_distinct_views=False)
    teachers_line = node.lineno
    for statement in node.body:
        match statement:
            case ast.FunctionDef(name="__init__"):
                spec = _read_settings(filename, statement, spec)
            case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)) if (
                name in DECLARED_ATTRIBUTES
            ):
                with error_context(f"{filename}:{statement.lineno}"):
                    spec = _apply_declaration(spec, name, statement.value)
                if name == "teachers":
                    teachers_line = statement.lineno
    # After the loop, because `track` may follow `teachers`.
    if spec.multi_label and not TRACKS[spec.track].multi_label_variant:
        raise SemibreveError(f"{filename}:{node.lineno}: multi_label does not apply to the {spec.track} track.")
    if TRACKS[spec.track].requires == "classes":
        with error_context(f"{filename}:{teachers_line}"):
            check_teachers_share_data(spec.teachers)
    return spec


def _find_method_classes(module: str, base: MethodSpec) -> Iterator[MethodSpec]:
    """Yield a spec for each subclass of `Method` that `base.sources[module]` defines."""
    specs_by_class = {"Method": base}
    preceding_modules = list(base.sources)[: list(base.sources).index(module)]
    for node in ast.parse(base.sources[module]).body:
        if isinstance(node, ast.ImportFrom) and (sibling := get_sibling_module("methods", node)) in preceding_modules:
            exported = {spec.class_name: spec for spec in _find_method_classes(sibling, base)}
            for alias in node.names:
                if alias.name in exported:
                    specs_by_class[alias.asname or alias.name] = exported[alias.name]
        elif isinstance(node, ast.ClassDef):
            bases = (ast.unparse(expression).rpartition(".")[2] for expression in node.bases)
            if parent := next((specs_by_class[name] for name in bases if name in specs_by_class), None):
                specs_by_class[node.name] = _read_class(f"methods/{module}.py", node, parent)
                yield specs_by_class[node.name]


def read_method(name: str) -> MethodSpec:
    """Return the spec of the last subclass of `Method` in `methods/NAME.py`. `name` is case-insensitive."""
    sources = read_sources("methods", name)
    name = list(sources)[-1]
    base = MethodSpec(name, sources, "Method", "", (), {}, {})
    specs = list(_find_method_classes(name, base))
    if not specs:
        raise SemibreveError(f"methods/{name}.py must define a subclass of semibreve.Method.")
    return specs[-1]


def list_multi_label_methods() -> list[str]:
    """Return the names of the methods that declare `multi_label`. A method that cannot be read is omitted."""
    names = []
    for name in list_plugin_names("methods"):
        with suppress(SemibreveError):
            if read_method(name).multi_label:
                names.append(name)
    return names
