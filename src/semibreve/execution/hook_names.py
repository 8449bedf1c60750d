"""Static detection of a misspelt hook or declaration, which Python would accept and nothing would use."""

import ast
import difflib
from collections.abc import Iterator

from torch import nn

from semibreve.planning.method_spec import DECLARED_ATTRIBUTES, MethodSpec
from semibreve.training.method import Method

HOOK_NAMES = frozenset({*DECLARED_ATTRIBUTES, *(name for name in vars(Method) if not name.startswith("_"))})
MIN_SIMILARITY = 0.75
#: What other frameworks, such as Lightning and USB, call each hook.
HOOK_SYNONYMS = {
    "loss": "training_step train_step compute_loss",
    "after_step": "on_train_batch_end after_train_step on_step_end post_step",
    "before_round": "on_train_epoch_start on_train_epoch_end on_epoch_start on_epoch_end before_epoch after_epoch",
    "get_parameter_groups": "configure_optimizers param_groups",
}


def _iterate_definitions(class_node: ast.ClassDef) -> Iterator[tuple[str, int]]:
    """Yield the name and line of each function and class attribute, and of each instance attribute for a round."""
    for statement in class_node.body:
        match statement:
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), _, ast.expr()):
                yield name, statement.lineno
    for node in ast.walk(class_node):
        match node:
            # `round_steps` is the only declaration that an instance can make.
            case ast.Attribute(ast.Name("self"), name, ast.Store()) if _find_similar_name(name, {"round_steps"}):
                yield name, node.lineno


def _find_similar_name(name: str, candidates: set[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name.lower(), sorted(candidates), 1, MIN_SIMILARITY)), None)


def find_misspelt_hooks(plugin: MethodSpec) -> list[str]:
    """Describe each name that a class of `plugin` defines, that nothing reads, and that resembles a hook.

    The hooks are those of `Method`, and the functions that the plugin or a parent class defines and calls.
    """
    trees = {module: ast.parse(text) for module, text in plugin.sources.items()}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    read_names = {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)}
    function_names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    hooks = (function_names & read_names) | HOOK_NAMES
    # A string may be an argument of `getattr`.
    read_names |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    hooks_by_synonym = {synonym: hook for hook, synonyms in HOOK_SYNONYMS.items() for synonym in synonyms.split()}
    messages = []
    for module, tree in trees.items():
        classes = (node for node in tree.body if isinstance(node, ast.ClassDef) and node.name in plugin.class_names)
        for name, line in (definition for node in classes for definition in _iterate_definitions(node)):
            if name in read_names | hooks or hasattr(nn.Module, name):
                continue
            if hook := hooks_by_synonym.get(name) or _find_similar_name(name, hooks):
                messages.append(f"methods/{module}.py:{line}: {name} is never used. Did you mean {hook}?")
    return messages
