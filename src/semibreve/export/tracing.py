"""Tracing a predictor into a graph of ATen operations and the constant tensors that they read.

Running the graph needs neither the plugin that was traced nor any code from the model file.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from semibreve.core.errors import SemibreveError
from semibreve.export.operations import Operation

#: A graph node: the operation's name, its positional and keyword arguments, and the names of its results.
type Node = tuple[str, list[Any], dict[str, Any], list[str]]

INPUT, OUTPUT = "input", "output"
TORCH_ENUM_TYPES = (torch.dtype, torch.layout, torch.memory_format)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


class _Tracer(TorchDispatchMode):
    def __init__(self, constants: dict[str, Tensor], inputs: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.constants = constants
        self.nodes: list[Node] = []
        self.names_by_id = {id(tensor): name for name, tensor in (constants | {INPUT: inputs}).items()}
        # `id()` is unique only among live objects, so keep a reference to every result.
        self.live_results: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Returning True would import `torch._dynamo`, which takes a second."""
        return False

    def encode_argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) not in self.names_by_id:
                self.names_by_id[id(value)] = name = f"constant{len(self.constants)}"
                self.constants[name] = value
            return {"tensor": self.names_by_id[id(value)]}
        if isinstance(value, tuple | list):
            return [self.encode_argument(item) for item in value]
        if isinstance(value, TORCH_ENUM_TYPES):
            return {"torch": str(value).removeprefix("torch.")}
        return str(value) if isinstance(value, torch.device) else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "aten":
            raise SemibreveError(f"{func} is not an ATen operation")
        arguments = self.encode_argument(args)
        keywords = {key: self.encode_argument(value) for key, value in (kwargs or {}).items()}
        result = func(*args, **(kwargs or {}))
        if not all(item is None or isinstance(item, Tensor) for item in _as_list(result)):
            raise SemibreveError("it converts a tensor to a Python scalar, as `.item()` and `if` do")
        result_names = [f"step{len(self.nodes)}.{index}" for index in range(len(_as_list(result)))]
        self.names_by_id.update(zip(map(id, _as_list(result)), result_names, strict=True))
        self.live_results.append(result)
        self.nodes.append((func.__name__, arguments, keywords, result_names))
        return result


def _find_input_names(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _find_input_names(item)
    elif isinstance(value, dict) and "tensor" in value:
        yield value["tensor"]


def _decode_argument(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [_decode_argument(item, tensors) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    if not isinstance(member := vars(torch).get(value["torch"]), TORCH_ENUM_TYPES):
        raise SemibreveError(f"{value['torch']} is not a torch dtype, layout or memory format")
    return member


def _verify_data_flow(nodes: Sequence[Node], constants: Iterable[str]) -> None:
    """Every tensor must be defined before it is read, and the last operation must produce the output."""
    defined = {*constants, INPUT}
    for index, (name, arguments, keywords, result_names) in enumerate(nodes):
        if undefined := set(_find_input_names([*arguments, *keywords.values()])) - defined:
            raise SemibreveError(f"operation {index} ({name}) reads the undefined tensor {min(undefined)!r}")
        defined.update(result_names)
    if not nodes or nodes[-1][3] != [OUTPUT]:
        raise SemibreveError("its last operation does not produce the output")


class TracedGraph:
    """An executable graph: `steps` are its nodes in execution order. It accepts only the traced input shape."""

    def __init__(self, steps: Sequence[Node], constants: Mapping[str, Tensor]) -> None:
        self.steps = steps
        self.constants = constants
        self.operations = [Operation(name) for name, *_ in steps]
        _verify_data_flow(steps, constants)
        last_use_indices = {
            name: index
            for index, (_, arguments, keywords, _) in enumerate(steps)
            for name in _find_input_names([*arguments, *keywords.values()])
        }
        #: For each node, the tensors that no later node reads.
        self.names_to_free = [list[str]() for _ in steps]
        for name, index in last_use_indices.items():
            self.names_to_free[index].append(name)

    @torch.no_grad()
    def __call__(self, inputs: Tensor) -> Tensor:
        tensors = {**self.constants, INPUT: inputs}
        for index, (operation, (_, arguments, keywords, result_names), names_to_free) in enumerate(
            zip(self.operations, self.steps, self.names_to_free, strict=True)
        ):
            try:
                result = operation(
                    _decode_argument(arguments, tensors),
                    {name: _decode_argument(value, tensors) for name, value in keywords.items()},
                )
                tensors.update(zip(result_names, _as_list(result), strict=True))
            except (RuntimeError, ValueError, IndexError, TypeError, AttributeError) as error:
                reason = str(error).partition("\n")[0].rstrip(".")
                raise SemibreveError(f"the model's operation {index} ({operation.name}) failed: {reason}") from None
            for name in names_to_free:
                del tensors[name]
        return tensors[OUTPUT]


@torch.no_grad()
def trace_function(function: Callable[[Tensor], Tensor], inputs: Tensor, constants: dict[str, Tensor]) -> list[Node]:
    """Trace `function` on zeros shaped like `inputs`, verify the graph on `inputs`, and return its nodes.

    The other tensors that it reads, such as weights, are added to `constants`.
    """
    example_inputs = torch.zeros_like(inputs)
    with _Tracer(constants, example_inputs) as tracer:
        outputs = function(example_inputs)
    nodes: list[Node] = [*tracer.nodes, ("alias.default", [tracer.encode_argument(outputs)], {}, [OUTPUT])]
    if not torch.allclose(TracedGraph(nodes, constants)(inputs.clone()), function(inputs), atol=1e-5):
        raise SemibreveError("it is non-deterministic, is stateful, or computes outside PyTorch")
    return nodes
