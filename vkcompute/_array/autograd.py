"""The graph that operations leave behind for `backward()`, and the history of views."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._base.dtypes import FLOAT32
from .._base.tensor import Layout, Shape, Storage, Tensor, empty, strided
from .._engine.backend import Backend
from .._kernels.elementwise import COPY, Elementwise
from .array import Array, Parameter, backend_of, tensor_of, wrap
from .modes import mode, tracks_gradients, versions

_serial_numbers = itertools.count()
CHANGED = (
    "an array that backward() needs was changed in place after it was used, perhaps by an "
    "optimizer's step"
)


class Saved:
    """A value that a derivative needs. It knows if that has changed since."""

    __slots__ = ("__weakref__", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, storage = tensor, tensor.storage
        self.version, others = storage.version, storage.saved or []
        versions.operands += 1  # The next step must raise the version that is noted here.
        if len(others) % 16 == 15:
            others = [reference for reference in others if reference() is not None]
        others.append(weakref.ref(self))
        storage.saved = others

    def is_intact(self) -> bool:
        return self.tensor.storage.version == self.version

    def unpack(self) -> Array:
        return wrap(self.tensor)

    def storages(self) -> list[int]:
        """The serial numbers of those that unpacking it reads."""
        return [self.tensor.storage.serial_number]


def save(array: Array) -> Any:
    checkpoint = mode.checkpoint
    return Saved(tensor_of(array)) if checkpoint is None else checkpoint.save(tensor_of(array))


def preserve_saved(storage: Storage) -> None:
    """Before a write that is itself differentiated: derivatives get copies of what they need."""
    copies: dict[Layout, Tensor] = {}
    references, storage.saved = storage.saved or [], None
    for reference in references:
        if (saved := reference()) is not None and saved.is_intact():
            if (layout := saved.tensor.layout) not in copies:
                copies[layout] = storage.backend.copy(saved.tensor)
            saved.tensor, saved.version = copies[layout], 0


class InPlace(NamedTuple):
    """A gradient that is 0 in most places. It costs only as much as the places that it adds to."""

    add_to: Callable[[Array], object]


class Fused(NamedTuple):
    """A gradient whose kernel can add the sum so far in the same pass."""

    plus: Callable[..., Array]  # takes that sum, if there is one, and makes a new array


class Edge(NamedTuple):
    """From a result to one of its inputs."""

    source: Any  # a Node, or a leaf: the array or parameter whose `grad` is wanted
    shape: Shape
    pull_back: Callable[..., Any]  # takes the result's gradient and the saved values
    saved: list[Any]  # numbers, or what can be unpacked
    is_sparse: bool = False  # whether the pull-back returns a SparseGradient


class Node:
    """A result's gradient is complete once all later nodes have passed theirs on."""

    __slots__ = ("edges", "serial_number")

    def __init__(self, edges: list[Edge]) -> None:
        self.edges: list[Edge] | None = edges  # None once backward() has freed them
        self.serial_number = next(_serial_numbers)


def wants_gradient(value: Any) -> bool:
    return isinstance(value, Array) and value.requires_grad and tracks_gradients()


def record(result: Array, *inputs: tuple[Any, ...]) -> Array:
    """Each entry is an input, its pull-back, and the values that the pull-back needs.

    Nothing is kept for an input that wants no gradient. A pull-back may return the broadcast
    shape, an InPlace or a Fused, and must hold no array but through the saved values.
    """
    if mode.no_grad._is_owned():  # This is tracks_gradients(), which would be one more call.
        return result
    edges = []
    for value, pull_back, *needed in inputs:
        if type(value) is Array and value.requires_grad:
            saved = []
            for x in needed:
                saved.append(save(x) if type(x) is Array else x)
            edges.append(Edge(source_of(value), value.shape, pull_back, saved))
    if edges:
        result._node = Node(edges)
    return result


def record_jointly(
    result: Array, inputs: Sequence[Any], pull_back: Callable[..., list[Any]], *saved: Any
) -> Array:
    """As `record`, where one call gives the gradients of all the inputs.

    `pull_back` takes the result's gradient, which of the inputs want theirs, and the saved values.
    """
    wanted, gradients = [*map(wants_gradient, inputs)], list[Any]()

    def own(index: int, gradient: Array, *values: Any) -> Any:
        if not any(wanted[index + 1 :]):
            gradients[:] = pull_back(gradient, wanted, *values)
        term, gradients[index] = gradients[index], None
        return term

    entries = [(x, partial(own, i)) for i, x in enumerate(inputs) if wanted[i]]
    # The last edge is the first to be taken.
    return record(result, *entries[:-1], *[(*last, *saved) for last in entries[-1:]])


class _LastingNode(Node):
    """No backward pass frees its edges."""

    __slots__ = ("_edges",)

    def __init__(self, edges: list[Edge]) -> None:
        self._edges, self.serial_number = edges, next(_serial_numbers)

    edges: Any = property(lambda self: [*self._edges], lambda self, _: None)


def record_call(
    inputs: Sequence[Array], sparse: Sequence[bool], pull_back: Callable[[Any], list[Any]]
) -> Callable[[Array, Any], Array]:
    """For a function of many results. It returns what records each of them, under a key.

    `pull_back` takes the gradients of those that a backward pass has reached, by their keys, and
    gives those of the inputs. Results that share no work may each have a pass of their own.
    """
    reached: dict[Any, Array] = {}
    nothing = empty(backend_of(inputs[0]), (0,))

    def to_inputs(*_: object) -> list[Any]:
        gradients = reached.copy()
        reached.clear()
        return pull_back(gradients)

    def collect(key: Any, gradient: Array) -> Array:
        reached[key] = gradient
        return wrap(nothing)

    call = record_jointly(wrap(nothing), inputs, to_inputs)
    edges = zip(call._node.edges, sparse, strict=True)
    call._node = _LastingNode([edge._replace(is_sparse=flag) for edge, flag in edges])
    return lambda result, key: record(result, (call, partial(collect, key)))


def unchanged(gradient: Array) -> Array:
    return gradient


def source_of(array: Array) -> Any:
    """Where its gradient goes. After a write to its base, a view's goes straight to that."""
    base = array._base
    if base is not None and base._node is not array._base_node:
        layouts = tensor_of(base).layout, tensor_of(array).layout
        edge = Edge(base._node, base.shape, partial(_from_view, *layouts), [])
        array._node, array._base_node = Node([edge]), base._node
    return array if array._requires_grad else array._node


def view(array: Array, layout: Layout) -> Array:
    """Another layout over the same storage. The caller records its derivative."""
    result = wrap(tensor_of(array).at(layout))
    if tracks_gradients():
        result._base = base_of(array)
        result._base_node = result._base._node
    return result


def base_of(array: Array) -> Array:
    return array if array._base is None else array._base


def rewrite_history(base: Array, *inputs: tuple[Any, ...]) -> None:
    """As `record`, after a write. It keeps a node in any case, so that its views notice."""
    base._node = record(wrap(tensor_of(base)), *inputs)._node or Node([])


def standing_for(parameter: Parameter, data: Array) -> Array:
    """Its weights, as an array whose gradient goes to the parameter."""
    array = wrap(tensor_of(data))
    array._node, array._base_node = parameter if parameter.requires_grad else None, Parameter
    return array


def stands_for_weights(base: Array) -> bool:
    """Whether `standing_for` has made it, even of a frozen parameter."""
    return base._base_node is Parameter


def is_leaf(array: Array) -> bool:
    """Whether its own `grad`, or that of the parameter that it stands for, is wanted."""
    return array._requires_grad or isinstance(array._node, Parameter)


def laid_out(gradient: Array | None, base: Layout, backend: Backend) -> Callable[[Layout], Tensor]:
    """A new gradient for a base, in the base's own layout, so that its views' layouts apply to it.

    It starts from `gradient`, or from 0.
    """
    size = (base.end - base.offset,)
    memory = (
        empty(backend, size) if base.contiguous and gradient is not None else backend.zeros(size)
    )

    def at(layout: Layout) -> Tensor:
        offset = layout.offset - base.offset
        return memory.at(strided(layout.shape, layout.strides, offset, FLOAT32))

    if gradient is not None and base.size:
        backend.launch(Elementwise(COPY), [at(base)], [tensor_of(gradient)])
    return at


def _from_view(base: Layout, own: Layout, gradient: Array) -> Array:
    at = laid_out(None, base, backend_of(gradient))
    if own.size:  # Along a broadcast axis, this sums.
        backend_of(gradient).launch(Elementwise(COPY), [at(own)], [tensor_of(gradient)])
    return wrap(at(base))
