"""Operands that share memory. One pass over all of them would race on it."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._base.dtypes import HostArray
from .._base.tensor import Tensor

_FOREIGN = 0  # The owner of memory that NumPy did not allocate, which could be anyone's.


def _owner(array: HostArray) -> int:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return id(array) if array.base is None else _FOREIGN


def plainly_apart(operands: Sequence[Any]) -> bool:
    owners = {
        id(x.storage) if type(x) is Tensor else id(x) if x.base is None else _owner(x)
        for x in operands
    }
    return len(owners) == len(operands) and _FOREIGN not in owners


def _place(memory: Any) -> tuple[Any, ...]:
    """A device tensor is whole here, so it overlaps only another of the same storage."""
    if not isinstance(memory, np.ndarray):
        return (id(memory.storage),)
    return memory.__array_interface__["data"][0], memory.shape, memory.strides, memory.itemsize


def _bounds(place: tuple[Any, ...]) -> tuple[int, int]:
    address, shape, strides, itemsize = place
    extents = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    low = address + sum(extent for extent in extents if extent < 0)
    return low, low + sum(map(abs, extents)) + itemsize


def _overlaps(memories: Sequence[Any], places: Sequence[tuple[Any, ...]]) -> Iterator[list[int]]:
    """Sets of indices, in ascending order, whose memory overlaps."""
    alike = defaultdict(list)
    for index, place in enumerate(places):
        if memories[index].size:
            alike[place].append(index)
    yield from (indices for indices in alike.values() if len(indices) > 1)
    extents = sorted((*_bounds(place), alike[place]) for place in alike if len(place) > 1)
    reaching: list[tuple[int, list[int]]] = []
    for low, high, indices in extents:
        reaching = [(end, others) for end, others in reaching if end > low]
        for _, others in reaching:
            if np.shares_memory(memories[indices[0]], memories[others[0]]):
                yield sorted(indices + others)
        reaching.append((high, indices))


class Overlaps:
    """Remembers its last answer, since a training loop asks the same thing at every step."""

    def __init__(self) -> None:
        self._question: object = None
        self._answer: list[int] = []

    def aliased_gradients(
        self,
        targets: Sequence[Any],
        labels: Sequence[str],
        gradients: Sequence[Any] = (),
        cleared: Sequence[bool] = (),
    ) -> list[int]:
        """The gradients that the update would overwrite while it still needs them.

        `targets` are the arrays that it updates; any overlap among them is an error.
        """
        memories = [*targets, *gradients]
        if plainly_apart(memories):
            return []
        places = [_place(memory) for memory in memories]
        if self._question != (places, cleared):
            aliased: set[int] = set()
            for indices in _overlaps(memories, places):
                shared = [labels[i] for i in indices if i < len(targets)]
                readers = [i - len(targets) for i in indices[len(shared) :]]
                clearing = any(cleared[i] for i in readers)
                if len(shared) > 1:
                    raise ValueError(f"{shared[0]} and {shared[1]} share memory")
                if shared and clearing:
                    raise ValueError(f"clear_grad is on, but a gradient is part of {shared[0]}")
                if shared or clearing:
                    aliased.update(readers)
            self._question, self._answer = (places, cleared), sorted(aliased)
        return self._answer


def _extent(memory: Any) -> tuple[int, int]:
    place = _place(memory)
    return _bounds(place) if len(place) > 1 else (place[0], place[0] + 1)


class Extents:
    """Where a growing list of tensors lies, to find the few that a new one may overlap."""

    def __init__(self) -> None:
        # Ranges that are apart and in order, each with the indices of the tensors in it.
        self._lows: list[int] = []
        self._highs: list[int] = []
        self._members: list[list[int]] = []
        self.count = 0

    def _touched(self, low: int, high: int) -> slice:
        return slice(bisect_right(self._highs, low), bisect_left(self._lows, high))

    def near(self, memory: Any) -> list[int]:
        touched = self._members[self._touched(*_extent(memory))] if memory.size else []
        return [index for members in touched for index in members]

    def append(self, memory: Any) -> None:
        if memory.size:
            low, high = _extent(memory)
            touched = self._touched(low, high)
            self._members[touched] = [[*self.near(memory), self.count]]
            self._lows[touched] = [min([low, *self._lows[touched]])]
            self._highs[touched] = [max([high, *self._highs[touched]])]
        self.count += 1
