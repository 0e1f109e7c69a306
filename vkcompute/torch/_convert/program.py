"""Running an exported graph on our arrays."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ..._array.array import Array, tensor_of, wrap
from ..._array.autograd import preserve_saved, record, unchanged
from ..._array.modes import autocast, no_grad, outside_capture
from ..._array.operands import converted
from ..._array.shapes import broadcast_to
from ..._base.dtypes import operand_values
from ..._base.nests import map_nest
from ..._base.tensor import Shape
from ..._engine.backend import Backend
from .._tensors import as_numpy
from . import fusions
from .elementwise import as_type
from .hazards import Refusal
from .table import IN_FLOAT32, TABLE, unsupported
from .tracing import Trace, filled_in, module_of, shape_test

_IGNORED = ("dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking")
_SHAPES_KEPT = 4
_SIZES = ("aten.sym_size.int", "aten.sym_numel.default")


class _Step(NamedTuple):
    node: Node
    function: Callable[..., Any]
    arguments: Any  # args and kwargs, with nodes for values
    last_uses: list[Node]


def _constant_nodes(graph: torch.fx.Graph, inputs: list[Node], known: Iterable[Node]) -> set[Node]:
    constants = {*known}
    for node in graph.nodes:
        sources, tags = node.all_input_nodes, getattr(node.target, "tags", ())
        is_size = str(node.target) in _SIZES and sources[0] in inputs
        is_plain = node.op == "call_function" and torch.Tag.nondeterministic_seeded not in tags
        if is_size or (is_plain and constants.issuperset(sources)):
            constants.add(node)
    return constants


def _needed(graph: torch.fx.Graph, results: Sequence[Any]) -> list[Node]:
    needed = {x for x in results if isinstance(x, Node)}
    for node in reversed(graph.nodes):
        if node in needed or str(node.target).startswith("aten._assert"):
            needed |= {node, *node.all_input_nodes}
    return [node for node in graph.nodes if node in needed]


@cache
def _makes_arrays(function: Callable[..., Any]) -> bool:
    return inspect.isfunction(function) and "backend" in inspect.signature(function).parameters


def _function_for(node: Node) -> Callable[..., Any]:
    """It takes the backend, and the node's arguments."""
    name, value = str(node.target), node.meta.get("val")
    target: Any = node.target
    function = TABLE.get(name, target)
    dtype = value.dtype if isinstance(value, torch.Tensor) else None
    casts_first, makes_arrays = node.kwargs.get("dtype") is not None, _makes_arrays(function)
    rounds = name == "aten._to_copy.default" and dtype in (torch.float16, torch.bfloat16)
    if name in IN_FLOAT32 or "in_float32" in node.meta.get("custom", {}):
        function = autocast(enabled=False)(function)

    def call(backend: Backend, *args: Any, **kwargs: Any) -> Any:
        if makes_arrays:
            kwargs["backend"] = backend
        elif casts_first and dtype is not None:
            args = as_type(args[0], dtype), *args[1:]
        result = function(*args, **kwargs)
        if rounds:
            return result.astype(str(dtype).removeprefix("torch."))
        return result if dtype is None else as_type(result, dtype)

    return call


def _uploaded(backend: Backend, value: Any) -> Any:
    """Of a constant that repeats along an axis, as masks do, only one slice goes."""
    if not isinstance(value, torch.Tensor):
        return value
    shape = tuple(value.shape)
    for axis, length in enumerate(shape[:-1]):
        if length > 1 and torch.equal(value, (first := value.narrow(axis, 0, 1)).expand_as(value)):
            value = first
    return broadcast_to(wrap(backend.upload(*operand_values(as_numpy(value)))), shape)


class Program:
    """What depends only on the inputs' shapes, such as positions, is a constant.

    torch works it out once for each shape. All the rest runs on the device.
    """

    def __init__(self, model: torch.nn.Module, trace: Trace) -> None:
        exported, self._results = trace.exported, trace.results
        graph, signature = exported.graph, exported.graph_signature
        nodes = {node.name: node for node in graph.nodes}
        self._inputs = [nodes[name] for name in signature.user_inputs]
        self.fits = shape_test([node.meta["val"] for node in self._inputs])
        names = signature.inputs_to_parameters | signature.inputs_to_buffers
        self._state = {nodes[key]: name.removeprefix("model.") for key, name in names.items()}
        self._tensors = {
            nodes[key]: exported.constants[name].detach().clone()
            for key, name in signature.inputs_to_lifted_tensor_constants.items()
        }
        problems = [*trace.problems]

        constants = _constant_nodes(graph, self._inputs, self._tensors)
        fusions.fuse(graph, constants)
        self._outputs, self._updates = [], dict[Node, Node]()
        by_name = {f"model.{name}": node for node, name in self._state.items()}
        for spec, node in zip(signature.output_specs, graph.output_node().args[0], strict=True):
            if spec.kind.name == "USER_OUTPUT":
                self._outputs.append(node)
            elif spec.target in by_name:
                self._updates[by_name[spec.target]] = node
            elif spec.kind.name not in ("USER_INPUT_MUTATION", "TOKEN"):
                problems.append((f"state in {spec.target}, which is no buffer", ""))
        fusions.update_statistics_in_place(graph, self._updates)
        needed = _needed(graph, [*self._outputs, *self._updates.values()])
        self._constant_nodes = [node for node in needed if node in constants]
        computed = [x for x in needed if x not in constants and x.op == "call_function"]
        problems += [(what, module_of(node)) for node in computed if (what := unsupported(node))]
        if problems:
            raise Refusal(model, problems)

        self._steps: list[_Step] = []
        later = {*self._outputs, *self._updates.values(), *self._updates}
        for node in reversed(computed):
            last_uses = [x for x in node.all_input_nodes if x not in later]
            later.update(last_uses)
            kwargs = {key: x for key, x in node.kwargs.items() if key not in _IGNORED}
            self._steps.append(_Step(node, _function_for(node), (node.args, kwargs), last_uses))
        self._steps.reverse()
        self._uploads = [node for node in self._constant_nodes if node in later]
        self._constants_for = lru_cache(_SHAPES_KEPT)(self._constants)

    def _constants(self, backend: Backend, shapes: tuple[Shape, ...]) -> dict[Node, Any]:
        values: dict[Node, Any] = {
            node: torch.empty(shape, device="meta")
            for node, shape in zip(self._inputs, shapes, strict=True)
        }
        with torch.no_grad():
            for node in self._constant_nodes:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                target: Any = node.target
                values[node] = (
                    self._tensors[node] if node in self._tensors else target(*args, **kwargs)
                )
                if str(target).startswith("aten.empty"):  # What it holds might not fit int32.
                    values[node].zero_()
        return {node: map_nest(partial(_uploaded, backend), values[node]) for node in self._uploads}

    def run(self, backend: Backend, state: Mapping[str, Array], inputs: Sequence[Array]) -> Any:
        constants = outside_capture(
            partial(self._constants_for, backend, tuple(x.shape for x in inputs))
        )
        values = {node: state[name] for node, name in self._state.items()} | constants
        values.update(zip(self._inputs, inputs, strict=True))
        taken = {tensor_of(x).storage for x in values.values() if isinstance(x, Array)}
        find = values.__getitem__
        for node, function, arguments, last_uses in self._steps:
            args, kwargs = map_arg(arguments, find)
            values[node] = function(backend, *args, **kwargs)
            del args, kwargs
            for used in last_uses:
                del values[used]

        def own(node: Any) -> Any:
            """The caller may write to a result, and a buffer's old value may be another's new."""
            x = values[node] if isinstance(node, Node) else node
            if not isinstance(x, Array):
                return x
            tensor = tensor_of(x)
            is_shared = tensor.storage in taken or tensor.nbytes > tensor.storage.nbytes
            taken.add(tensor.storage)
            return record(converted(x), (x, unchanged)) if is_shared else x

        results = [*map(own, self._outputs)]
        with no_grad():
            for node, new in [(node, own(new)) for node, new in self._updates.items()]:
                preserve_saved(tensor_of(values[node]).storage)
                values[node][...] = new
        return filled_in(self._results, results)
