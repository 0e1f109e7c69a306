"""From a torch module and one kind of call to a graph, with torch.export."""

import dataclasses
import logging
import threading
import warnings
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..._base.errors import Error
from ..._base.nests import map_nest
from ..._base.tensor import Shape
from .attributes import Snapshot, restoring
from .hazards import Refusal, Watch
from .table import TABLE

Axes = list[list[int]]  # of each input
_Result = TypeVar("_Result")
_lock = threading.RLock()  # A trace borrows the user's module.


class Example(NamedTuple):
    """All that a trace may know of an array."""

    shape: Shape
    dtype: torch.dtype
    requires_grad: bool


class ModelState(NamedTuple):
    """All that a trace may know of the model."""

    training: tuple[tuple[str, bool], ...]  # of each module
    tensors: tuple[
        tuple[tuple[str, ...], Example], ...
    ]  # each parameter and buffer, with its names


@dataclasses.dataclass(frozen=True)
class Slot:
    """Stands for an array in a nest of arguments or results."""

    index: int


class Outputs(dict[str, Any]):
    """In the place of a dataclass, or of transformers' ModelOutput, and read in the same ways."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"the model's output has {[*self]}, but no {name!r}")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return (*self.values(),)[key] if isinstance(key, int | slice) else super().__getitem__(key)


def filled_in(nest: Any, values: Sequence[Any]) -> Any:
    return map_nest(lambda x: values[x.index] if isinstance(x, Slot) else x, nest)


def _is_cache(value: object) -> bool:
    """transformers returns one unasked, and it serves only generation."""
    return type(value).__name__.endswith("Cache")


def _with_slots(value: Any, found: list[Any]) -> Any:
    if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat):
        found.append(value)
        return Slot(len(found) - 1)
    if isinstance(value, list | tuple):
        remake: Any = getattr(value, "_make", list if isinstance(value, list) else tuple)
        return remake([_with_slots(item, found) for item in value])
    if isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        items = (value if isinstance(value, Mapping) else vars(value)).items()
        kind = dict if type(value) is dict else Outputs
        return kind({key: _with_slots(x, found) for key, x in items if not _is_cache(x)})
    if value is None or isinstance(value, int | float | str) or _is_cache(value):
        return None if _is_cache(value) else value
    raise Error(
        f"a converted model cannot return a {type(value).__name__}, only tensors and numbers, or "
        "tuples, lists, dicts and dataclasses of them"
    )


class _Holder(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, inputs: Any = ()) -> Any:
        return self.function(*inputs)


def in_state(
    state: ModelState, snapshots: Sequence[Snapshot], use: Callable[[], _Result]
) -> _Result:
    """Calls `use` while the torch model is in this state, with weights that hold nothing of value.

    All else about it is as in the snapshots, of which the first is the model's own.
    """
    model, modules = snapshots[0].module, [snapshot.module for snapshot in snapshots]
    with _lock, restoring(modules), torch.inference_mode(False), torch.enable_grad():
        for snapshot in snapshots:
            snapshot.restore()
        for name, training in state.training:
            model.get_submodule(name).training = training
        stand_ins: dict[str, torch.Tensor] = {}
        parameters = dict(model.named_parameters(remove_duplicate=False))
        for names, example in state.tensors:
            # The system gives no memory to pages that nothing writes to.
            tensor = torch.empty(example.shape, dtype=example.dtype, device="cpu")
            if names[0] in parameters:
                tensor = torch.nn.Parameter(tensor, example.requires_grad)
            stand_ins |= {f"model.{name}": tensor for name in names}
        holder = _Holder(model, use)
        result: _Result = torch.func.functional_call(holder, stand_ins, tie_weights=False)
        return result


class Trace(NamedTuple):
    exported: torch.export.ExportedProgram
    results: Any  # a nest of slots
    problems: list[tuple[str, str]]


def module_of(node: torch.fx.Node) -> str:
    """The name of the innermost module whose forward pass made this node."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return next((path[6:] for path in reversed(paths) if path.startswith("model.")), "")


@contextmanager
def _quietly() -> Iterator[None]:
    """Without what torch says about itself."""

    def is_news(record: logging.LogRecord) -> bool:
        return "Unable to find user code" not in str(record.msg)

    logger = logging.getLogger(GuardOnDataDependentSymNode.__module__)
    logger.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    finally:
        logger.removeFilter(is_news)


def _export(
    model: torch.nn.Module, arguments: Any, examples: Sequence[Example], watch: Watch, free: Axes
) -> Trace:
    results = []
    inputs = [
        torch.zeros(x.shape, dtype=x.dtype, device="cpu", requires_grad=x.requires_grad)
        for x in examples
    ]

    def forward(tensors: Sequence[torch.Tensor]) -> list[Any]:
        (args, kwargs), found = filled_in(arguments, tensors), list[Any]()
        results.append(_with_slots(model(*args, **kwargs), found))
        return found

    dims = [[dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free]] if free else None
    try:
        exported = torch.export.export(
            _Holder(model, lambda *tensors: watch.run(partial(forward, tensors))),
            (inputs,),
            dynamic_shapes=dims,
            strict=False,
        )
    except Exception as error:
        if watch.guesses_values and watch.problems:  # A guess may have led here.
            raise Refusal(model, watch.problems) from error
        raise
    for node in exported.graph.nodes:
        if str(node.target) == "wrap_with_autocast" and not node.args[2]:
            node.meta["custom"] = {"in_float32": True}  # Its decomposition inherits this.
    decompositions = torch.export.default_decompositions()
    for operation in [x for x in decompositions if str(x) in TABLE]:
        del decompositions[operation]
    return Trace(exported.run_decompositions(decompositions), results[-1], watch.problems)


def free_axes(shapes: Sequence[Shape], earlier: Sequence[Sequence[Shape]]) -> Axes:
    """An image's size is free only once it has changed, since that can make a trace very slow."""
    free = []
    for shape, *others in zip(shapes, *earlier, strict=True):
        changed = [i for i, n in enumerate(shape) if any(other[i] != n for other in others)]
        axes = range(len(shape)) if len(shape) < 4 else {0, *changed}
        free.append([i for i in axes if shape[i] > 1])  # torch fixes the sizes 0 and 1.
    return free


def trace(
    model: torch.nn.Module,
    originals: Container[int | None],
    arguments: Any,
    examples: Sequence[Example],
    free: Axes,
) -> Trace:
    """`arguments` is a pair of args and kwargs, with a slot for each example.

    The graph holds for other sizes along the `free` axes, as far as the model allows.
    """
    with _quietly(), torch.autocast("cpu", enabled=False):
        # Some code cannot take sizes that are symbols, and some stops at a value that it reads.
        # Any other error comes again in the last attempt, which can only find what to refuse.
        for axes in (free, []):
            with suppress(RuntimeError, TypeError, ValueError, AssertionError):
                return _export(model, arguments, examples, Watch(model, originals, False), axes)
        return _export(model, arguments, examples, Watch(model, originals, True), [])


def shape_test(inputs: Sequence[torch.Tensor]) -> Callable[[Sequence[Shape]], bool]:
    """Whether the graph whose placeholders these are also holds for other shapes."""
    sizes: list[Any] = [n for x in inputs for n in x.shape]
    if not any(isinstance(n, torch.SymInt) for n in sizes):
        return lambda shapes: [n for shape in shapes for n in shape] == sizes
    symbols = inputs[0].fake_mode.shape_env  # type: ignore[attr-defined]
    guards = symbols.produce_guards_expression(sizes, ignore_static=False)
    return lambda shapes: bool(
        symbols.evaluate_guards_expression(guards, [n for shape in shapes for n in shape])
    )
