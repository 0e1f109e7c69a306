"""What an operation is, and the operands that its plan sees."""

import array
from collections.abc import Callable, Sequence
from functools import wraps
from math import lcm
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np

from .._base.dtypes import IOTA, NUMBER, ElementType, HostArray
from .._base.tensor import Layout, Shape, dense
from .._vulkan.blocks import ALIGNMENT

Number = int | float
_OnCpu = TypeVar("_OnCpu", bound=Callable[..., None])


class Strided(NamedTuple):
    """An operand as a nest of loops sees it: one stride for each loop."""

    slot: int
    type: ElementType
    offset: int
    strides: Shape

    @property
    def has_memory(self) -> bool:
        return self.type is not NUMBER and self.type is not IOTA


class Operand(NamedTuple):
    slot: int
    layout: Layout

    def over(self, shape: Shape) -> Strided:
        """Broadcast to loops of this shape."""
        layout = self.layout
        return Strided(self.slot, layout.type, layout.offset, layout.broadcast(shape).strides)


NUMBER_LAYOUT = dense((), NUMBER)


def alignment(type_: ElementType) -> int:
    """A binding may start at each multiple of this many elements."""
    return type_.elements_in(lcm(ALIGNMENT, type_.block_bytes))


def absent(rank: int) -> Strided:
    """Takes the place of an operand that a shader is not given."""
    return Strided(-1, NUMBER, 0, (0,) * rank)


class Op(Protocol):
    """An operation without its operands. It writes to any number of outputs.

    An operand is a tensor, a number, or None for one that is switched off. Operations that are
    equal do the same work, so most are NamedTuples, and their plans are cached.
    """

    def plan(self, plan: Any, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Adds its Vulkan commands to a Plan. Tensors come as Operands."""

    def on_cpu(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> None:
        """Tensors come as NumPy arrays."""


class SingleUse:
    """The base of operations whose plans are not cached, since they hold much or seldom recur."""

    data: object  # all that decides its work

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.data == other.data


def in_float32(on_cpu: _OnCpu) -> _OnCpu:
    """For a form on the CPU that works in its outputs: those of 16 bits are rounded at the end."""

    @wraps(on_cpu)
    def rounding_once(op: Any, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        wide = [np.empty(x.shape, np.float32) if x.itemsize == 2 else x for x in outputs]
        on_cpu(op, wide, inputs)
        for target, values in zip(outputs, wide, strict=True):
            if target is not values:
                with np.errstate(over="ignore"):
                    target[...] = values

    return cast(_OnCpu, rounding_once)


def float_bits(value: float) -> int:
    return array.array("I", array.array("f", [value]).tobytes())[0]
