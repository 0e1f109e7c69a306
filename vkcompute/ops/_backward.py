"""Reverse-mode differentiation: one walk over the graph, from the latest node to the earliest."""

from heapq import heappop, heappush
from typing import Any

from .._array import Array
from .._backend import Shape
from .._dtypes import FLOAT32
from .._errors import Error
from .._maths import Formula, Function
from .._parameter import Parameter
from .._tape import no_grad, refuse_reading
from ._autograd import Node, source_of, versions_of
from ._launch import apply, arrays, empty, row_major_copy, run
from ._view import View, alias


def _summed_to(gradient: Array, shape: Shape) -> Array:
    """Undoes broadcasting."""
    if gradient.shape == shape:
        return gradient
    lengths = (1,) * (gradient.ndim - len(shape)) + shape
    axes = [axis for axis, n in enumerate(gradient.shape) if n != lengths[axis]]
    return (apply(Function.COPY, gradient, over=axes) if axes else gradient).reshape(shape)


def _first_gradient(result: Array, given: Any) -> Array:
    if given is None:
        if result.size != 1:
            raise ValueError(
                f"backward() needs one number, such as a sum or mean, or else the gradient of "
                f"this array of shape {result.shape}"
            )
        return run(Formula(Function.COPY), empty(result._compute, result.shape), result.shape, 1.0)
    gradient = arrays(result, given)[1]
    if gradient.shape != result.shape:
        raise ValueError(f"the gradient has shape {gradient.shape}, and the array {result.shape}")
    return row_major_copy(gradient, FLOAT32)


def _check_graph(root: Any) -> None:
    """Before any of it is freed."""
    waiting, seen = [root], {id(root)}
    while waiting:
        if not isinstance(node := waiting.pop(), Node):
            continue
        if node.edges is None:
            raise Error("backward() has already run through this result; compute it again")
        for edge in node.edges:
            if versions_of(edge.saved) != edge.versions:
                raise Error(
                    "an array that backward() needs was changed in place after it was used, "
                    "perhaps by an optimizer's step"
                )
            if id(edge.source) not in seen:
                seen.add(id(edge.source))
                waiting.append(edge.source)


def _leaf_gradients(root: Any, first: Array) -> list[tuple[Any, Array]]:
    gradients: dict[int, tuple[Any, Array]] = {}
    waiting: list[tuple[int, Node]] = []

    def send(source: Any, gradient: Array) -> None:
        if id(source) in gradients:
            gradient = apply(Function.ADD, gradients[id(source)][1], gradient)
        elif isinstance(source, Node):
            heappush(waiting, (-source.serial_number, source))
        gradients[id(source)] = source, gradient

    send(root, first)
    while waiting:
        node = heappop(waiting)[1]
        gradient, edges, node.edges = gradients.pop(id(node))[1], node.edges or [], None
        while edges:
            edge = edges.pop()
            if (pulled := edge.pull_back(gradient, *edge.saved)) is not None:
                send(edge.source, _summed_to(pulled, edge.shape))
    return list(gradients.values())


def _check_accumulator(leaf: Any, gradient: Array) -> None:
    if leaf.grad is not None and arrays(gradient, leaf.grad)[1].shape != gradient.shape:
        raise ValueError(f"the grad of {leaf} has shape {leaf.grad.shape}; set it to None")


def _accumulate(leaf: Any, gradient: Array, adopted: set[int]) -> None:
    old = leaf.grad
    if isinstance(leaf, Parameter) and not isinstance(leaf.data, Array):
        refuse_reading("the gradient of a NumPy parameter")
        leaf.grad = gradient.numpy() if old is None else old + gradient.numpy()
    elif type(old) is Array and old.dtype == FLOAT32:
        run(Formula(Function.ADD), old, old.shape, old, gradient)
        old._contents.changed()
    elif old is not None:
        leaf.grad = apply(Function.ADD, *arrays(old, gradient))
    elif isinstance(gradient, View) or id(gradient._contents) in adopted:
        leaf.grad = row_major_copy(gradient)
    else:
        adopted.add(id(gradient._contents))
        leaf.grad = alias(gradient)


def backward(result: Array, given: Any) -> None:
    if not result.requires_grad:
        raise Error(
            "this array has no gradient to pass on: nothing that it came from has requires_grad, "
            "or it was made under no_grad() or returned by a captured function"
        )
    root = source_of(*arrays(result))
    _check_graph(root)
    with no_grad():
        leaves = _leaf_gradients(root, _first_gradient(result, given))
        for leaf, gradient in leaves:
            _check_accumulator(leaf, gradient)
        adopted: set[int] = set()
        for leaf, gradient in leaves:
            _accumulate(leaf, gradient, adopted)
