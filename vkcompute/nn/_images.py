"""What convolutions and pooling share: checks of their arguments, and arrays as images."""

from typing import Any

from .._array.array import Array, tensor_of, wrap
from .._array.operands import converted, is_integer
from .._base.checks import count, integers
from .._base.dtypes import FLOAT32
from .._base.tensor import Shape
from .._kernels.windows import Windows

_LONGEST = 2**30  # of an axis with its padding, so that shaders' indices stay within int32


def per_axis(name: str, value: Any, axes: int, least: int = 1) -> Shape:
    """One integer serves for all the axes."""
    given = integers(name, value)
    if len(given) not in (1, axes):
        raise ValueError(f"{name} must be one integer, or one for each of {axes} axes, not {value}")
    return tuple(count(name, n, least) for n in given) * (axes // len(given))


def window_counts(size: Shape, windows: Windows, after: Shape, ceil_mode: bool = False) -> Shape:
    """How many fit, with this padding after the image. With `ceil_mode` the last may jut out."""
    counts = []
    for length, extent, stride, before, end in zip(
        size, windows.extent, windows.stride, windows.padding, after, strict=True
    ):
        if max(padded := before + length + end, stride) > _LONGEST:
            raise ValueError(f"a stride, or a length with its padding, must be at most {_LONGEST}")
        fitting = (padded - extent + (stride - 1 if ceil_mode else 0)) // stride + 1
        if ceil_mode and (fitting - 1) * stride >= before + length:
            fitting -= 1  # As in torch, no window starts after the image.
        counts.append(fitting)
        if fitting < 1:
            raise ValueError(
                f"a window that spans {extent} does not fit an axis of {length}, which is {padded} "
                "with its padding"
            )
    return tuple(counts)


def packed(x: Array) -> Array:
    """As row-major floats, with no history."""
    if is_integer(x):
        return converted(x, FLOAT32)
    return wrap(tensor_of(x)) if tensor_of(x).layout.contiguous else converted(x)
