"""AST passes that remove what cannot change a plugin's results: docstrings, annotations and metadata.

Each pass is conservative. It keeps any construct that might have a run-time effect, which costs at most a rerun.
"""

import ast
import copy
from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from itertools import groupby

#: Packages whose import order has no effect. `sys.stdlib_module_names` would differ between Python versions.
ORDER_INDEPENDENT_PACKAGES = frozenset(
    """
    __future__ collections contextlib copy csv dataclasses enum functools itertools json math numpy operator os pathlib
    random re semibreve statistics sys torch torchaudio typing wave
    """.split()
)
#: The lower-case names that annotations need imported.
ANNOTATION_MODULES = {"annotations", "nn", "np", "npt", "semibreve", "torch", "typing"}
#: Base classes that ignore the annotations in a subclass's body.
ANNOTATION_IGNORING_BASES = {"Corpus", "Method", "Module", "object"}
DATACLASS_MARKERS = ("ClassVar", "InitVar", "KW_ONLY")


class AnnotationUse(Enum):
    """How a class uses the annotations in its body at run time."""

    NONE = auto()
    #: They declare fields, whose types are ignored, as in a dataclass or a named tuple.
    FIELD_NAMES = auto()
    #: An unknown base class or decorator may validate or convert by them.
    FIELD_TYPES = auto()


def _get_last_name(node: ast.expr) -> str:
    """`c` for `a.b.c`, `a.b.c(...)` or `a.b.c[...]`."""
    match node:
        case ast.Call(func=inner) | ast.Subscript(value=inner):
            return _get_last_name(inner)
        case ast.Attribute(attr=name) | ast.Name(id=name):
            return name
    return ""


class _AnnotationRemover(ast.NodeTransformer):
    """Removes annotations, docstrings and statements without effect. Visit a base class before its subclasses."""

    def __init__(self) -> None:
        self.plain_classes = set(ANNOTATION_IGNORING_BASES)
        self.annotation_use = AnnotationUse.NONE

    def _classify_class(self, node: ast.ClassDef) -> AnnotationUse:
        bases = [base for base in node.bases if not ast.unparse(base).startswith(("nn.", "torch."))]
        unknown_names = {*map(_get_last_name, [*bases, *node.decorator_list])} - self.plain_classes
        if node.keywords or unknown_names - {"dataclass", "NamedTuple"}:
            return AnnotationUse.FIELD_TYPES
        return AnnotationUse.FIELD_NAMES if unknown_names else AnnotationUse.NONE

    def _visit_scope(self, node: ast.AST, annotation_use: AnnotationUse) -> ast.AST:
        outer_use = self.annotation_use
        self.annotation_use = annotation_use
        self.generic_visit(node)
        self.annotation_use = outer_use
        return node

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        annotation_use = self._classify_class(node)
        if annotation_use is AnnotationUse.FIELD_TYPES:
            self.plain_classes.discard(node.name)
        else:
            self.plain_classes.add(node.name)
        return self._visit_scope(node, annotation_use)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        # `functools.singledispatch` chooses a registered function by its annotations.
        if "register" not in map(_get_last_name, node.decorator_list):
            node.returns = None
            node.type_params = []
            for argument in ast.iter_child_nodes(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
        return self._visit_scope(node, AnnotationUse.NONE)

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | None:
        if self.annotation_use is AnnotationUse.NONE:
            return node.value and ast.Assign([node.target], node.value)
        if self.annotation_use is AnnotationUse.FIELD_NAMES:
            annotation = ast.unparse(node.annotation)
            node.annotation = ast.Constant(" ".join(marker for marker in DATACLASS_MARKERS if marker in annotation))
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else node

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_If(self, node: ast.If) -> ast.AST | None:
        if _get_last_name(node.test) == "TYPE_CHECKING" and not node.orelse:
            return None
        return self.generic_visit(node)


def _walk_all(nodes: Sequence[ast.AST]) -> Iterator[ast.AST]:
    return (descendant for node in nodes for descendant in ast.walk(node))


def _find_loaded_names(nodes: Sequence[ast.AST]) -> set[str]:
    return {node.id for node in _walk_all(nodes) if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store)}


def _find_accessed_attributes(trees: Sequence[ast.Module]) -> set[str]:
    """The names that are read from an object or imported from a module. A call, as of `str.title()`, is not a read."""
    names: set[str] = set()
    callees: set[ast.AST] = set()
    for node in _walk_all(trees):
        match node:
            case ast.Call(func=ast.Name("getattr"), args=[_, ast.Constant(str(name)), *_]):
                names.add(name)
            case ast.Call(func=function):
                callees.add(function)
            case ast.Attribute(attr=name, ctx=ast.Load()) if node not in callees:
                names.add(name)
            case ast.ImportFrom(names=aliases):
                names.update(alias.name for alias in aliases)
    return names


def _remove_assignments(body: list[ast.stmt], names: Collection[str]) -> list[ast.expr]:
    """Remove `names` from the assignments in `body`, in place, and return the values that are left without a target."""
    values = []
    for statement in list(body):
        if isinstance(statement, ast.Assign):
            statement.targets = [target for target in statement.targets if getattr(target, "id", None) not in names]
            if not statement.targets:
                body.remove(statement)
                values.append(statement.value)
    return values


def _find_unused_attributes(node: ast.ClassDef, candidates: set[str]) -> set[str]:
    """Those of `candidates` that no other statement of the class body depends on."""
    statements = [
        statement
        for statement in node.body
        if not (
            isinstance(statement, ast.Assign)
            and all(getattr(target, "id", "") in candidates for target in statement.targets)
        )
    ]
    # A method's body cannot see the class scope, but its defaults can.
    expressions = [statement.args if isinstance(statement, ast.FunctionDef) else statement for statement in statements]
    used_names = candidates & _find_loaded_names(expressions)
    return _find_unused_attributes(node, candidates - used_names) if used_names else candidates


def _is_enum(node: ast.ClassDef) -> bool:
    return any(_get_last_name(base).endswith(("Enum", "Flag")) for base in node.bases)


def _remove_metadata(trees: Sequence[ast.Module], attribute_names: Collection[str]) -> None:
    """Remove the class attributes in `attribute_names` that no code reads, and the constants that only they use."""
    accessed_names = _find_accessed_attributes(trees)
    removed_values = {}
    for tree in trees:
        classes = [node for node in tree.body if isinstance(node, ast.ClassDef) and not _is_enum(node)]
        removed_values[tree] = [
            value
            for node in classes
            for value in _remove_assignments(
                node.body, _find_unused_attributes(node, {*attribute_names} - accessed_names)
            )
        ]
    for tree, values in removed_values.items():
        while names := _find_loaded_names(values):
            values = _remove_assignments(tree.body, names - accessed_names - _find_loaded_names(trees))


def _is_library_import(node: ast.stmt) -> bool:
    match node:
        case ast.Import(names=aliases):
            return all(alias.name.partition(".")[0] in ORDER_INDEPENDENT_PACKAGES for alias in aliases)
        case ast.ImportFrom(module=str(module), names=[alias, *_], level=0):
            return module.partition(".")[0] in ORDER_INDEPENDENT_PACKAGES and alias.name != "*"
    return False


def _split_imports(statements: Iterator[ast.stmt], loaded_names: set[str]) -> Iterator[tuple[str, ast.stmt]]:
    """One statement per bound name, without the types that only annotations can have used."""
    for statement in statements:
        assert isinstance(statement, ast.Import | ast.ImportFrom)
        for alias in statement.names:
            name = alias.asname or alias.name.partition(".")[0]
            is_type = name in ANNOTATION_MODULES or (name[0].isupper() and not alias.asname)
            if name in loaded_names or not is_type:
                single_import = copy.copy(statement)
                single_import.names = [alias]
                yield name, single_import


def _normalize_imports(tree: ast.Module) -> None:
    """Sort each sequence of library imports by bound name. The sort is stable, so the last binding takes effect."""
    loaded_names = _find_loaded_names([tree])
    body: list[ast.stmt] = []
    for is_import, statements in groupby(tree.body, _is_library_import):
        if is_import:
            body += [node for _, node in sorted(_split_imports(statements, loaded_names), key=lambda pair: pair[0])]
        else:
            body += statements
    tree.body = body


def normalize_modules(trees: Sequence[ast.Module], metadata_attributes: Collection[str]) -> None:
    """Normalize `trees` in place. They are the modules of one plugin, each after those that it imports."""
    remover = _AnnotationRemover()
    for tree in trees:
        remover.visit(tree)
    _remove_metadata(trees, metadata_attributes)
    for tree in trees:
        _normalize_imports(tree)
