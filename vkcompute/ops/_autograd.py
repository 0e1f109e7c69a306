"""The graph that operations leave behind for `backward()`."""

from collections.abc import Callable
from itertools import count
from typing import Any, NamedTuple

from .._array import Array
from .._backend import Shape
from .._tape import local
from ._launch import arrays
from ._view import alias

_serial_numbers = count()


class Edge(NamedTuple):
    """From a result to one of its inputs."""

    source: Any  # a Node, or a leaf: the array or parameter whose `grad` is wanted
    shape: Shape
    pull_back: Callable[..., Any]  # takes the result's gradient and the saved values
    saved: list[Any]
    versions: list[int]


class Node:
    """A result's gradient is complete once all later nodes have passed theirs on."""

    __slots__ = ("edges", "serial_number")

    def __init__(self, edges: list[Edge]) -> None:
        self.edges: list[Edge] | None = edges  # None once backward() has freed them
        self.serial_number = next(_serial_numbers)


def source_of(array: Array) -> Any:
    return array if array._requires_grad else array._node


def wants_gradient(value: Any) -> bool:
    return local.tracks_gradients and isinstance(value, Array) and value.requires_grad


def versions_of(saved: list[Any]) -> list[int]:
    return [value._contents.version for value in saved if isinstance(value, Array)]


def record(result: Array, *inputs: tuple[Any, ...]) -> Array:
    """Each entry is an input, its pull-back, and the values that the pull-back needs.

    Nothing is kept for an input that wants no gradient. A pull-back may return the broadcast
    shape, and must hold no array but through the saved values.
    """
    edges = []
    for value, pull_back, *needed in inputs:
        if wants_gradient(value):
            saved = [alias(x) if isinstance(x, Array) else x for x in needed]
            edges.append(Edge(source_of(value), value.shape, pull_back, saved, versions_of(saved)))
    if edges:
        result._node = Node(edges)
    return result


def unchanged(gradient: Array) -> Array:
    return gradient


def detach(x: Any) -> Array:
    return alias(*arrays(x))
