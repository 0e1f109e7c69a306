"""Pooling over the last two axes, with its derivatives."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from .._array.array import Array, backend_of, tensor_of, wrap
from .._array.autograd import record
from .._array.operands import activation_type, arrays, computed, float_type, is_integer
from .._base.checks import count, flag, integers
from .._base.dtypes import INT32
from .._base.tensor import Shape, empty
from .._kernels.pooling import (
    AdaptiveAveragePool,
    AveragePool,
    MaxPool,
    MaxPoolGradient,
    longest_overlap,
)
from .._kernels.windows import MOST_TAPS, Windows
from ._images import packed, per_axis, window_counts
from ._module import Module

_Pair = int | Sequence[int]
_MOST_TAPS_IN_ONE_PASS = 256  # Larger windows are pooled across, and then down.


def _images(x: Any) -> tuple[Array, Shape]:
    """With four axes, and the lengths before its last two."""
    (x,) = arrays(x)
    if x.ndim not in (3, 4) or 0 in x.shape[-3:]:
        raise ValueError(
            f"pooling needs an input of shape ([batch,] channels, height, width), not {x.shape}"
        )
    if is_integer(x):
        raise TypeError(f"pooling is in float32; convert the input of {x.dtype} with astype")
    return x.reshape(prod(x.shape[:-3]), *x.shape[-3:]), x.shape[:-2]


def _windows(kernel: Any, stride: Any, padding: Any, dilation: Any = 1) -> Windows:
    """As in torch, a stride that is None or empty is the kernel's size."""
    kernel = per_axis("kernel_size", kernel, 2)
    has_stride = stride is not None and integers("stride", stride)
    stride = per_axis("stride", stride, 2) if has_stride else kernel
    padding = per_axis("padding", padding, 2, least=0)
    if any(2 * p > k for p, k in zip(padding, kernel, strict=True)):
        raise ValueError(f"padding must be at most half of kernel_size {kernel}, not {padding}")
    if max(kernel) > MOST_TAPS:
        raise ValueError(f"kernel_size must be at most {MOST_TAPS} on each axis, not {kernel}")
    return Windows(kernel, stride, padding, per_axis("dilation", dilation, 2))


def _passes(x: Array, windows: Windows, ceil_mode: Any) -> list[tuple[Windows, Shape]]:
    """The windows of each, and the shape of its result."""
    counts = window_counts(x.shape[2:], windows, windows.padding, flag("ceil_mode", ceil_mode))
    shape = *x.shape[:2], *counts
    if windows.taps <= _MOST_TAPS_IN_ONE_PASS:
        return [(windows, shape)]
    pairs = [*zip(Windows((1, 1)), windows, strict=True)]
    across = Windows(*((plain[0], own[1]) for plain, own in pairs))
    down = Windows(*((own[0], plain[1]) for plain, own in pairs))
    return [(across, (*x.shape[:3], counts[1])), (down, shape)]


def _largest(x: Array, windows: Windows, shape: Shape) -> Array:
    backend, size, type_ = backend_of(x), x.shape, activation_type(x)
    y, winners = empty(backend, shape, float_type(x)), empty(backend, shape, INT32)
    if y.size:
        backend.launch(MaxPool(windows), [y, winners], [tensor_of(packed(x))])

    def pull_back(g: Array, winners: Array) -> Array:
        return computed(MaxPoolGradient(windows), size, packed(g), winners, type_=type_)

    return record(wrap(y), (x, pull_back, wrap(winners)))


def max_pool(
    x: Any, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any
) -> Array:
    """As torch's max_pool2d. The first of equal elements gets the gradient."""
    y, leading = _images(x)
    for windows, shape in _passes(y, _windows(kernel, stride, padding, dilation), ceil_mode):
        y = _largest(y, windows, shape)
    return y.reshape(*leading, *y.shape[2:])


def _averaged(x: Array, op: AveragePool | AdaptiveAveragePool, shape: Shape) -> Array:
    size, gradient, type_ = x.shape, op._replace(gradient=True), activation_type(x)
    y = computed(op, shape, packed(x), type_=float_type(x))
    return record(y, (x, lambda g: computed(gradient, size, packed(g), type_=type_)))


def _divisor(value: Any) -> int | None:
    if value is not None and integers("divisor_override", [value]) == (0,):
        raise ValueError("divisor_override must not be 0")
    return None if value is None else int(value)


def average_pool(
    x: Any,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: Any,
    count_include_pad: Any,
    divisor_override: Any,
) -> Array:
    """As torch's avg_pool2d."""
    (y, leading), divisor = _images(x), _divisor(divisor_override) or 0
    counts_padding = flag("count_include_pad", count_include_pad)
    for windows, shape in _passes(y, _windows(kernel, stride, padding), ceil_mode):
        y = _averaged(y, AveragePool(windows, counts_padding, divisor), shape)
        divisor = int(divisor != 0)  # A given one divides only once.
    return y.reshape(*leading, *y.shape[2:])


def _sizes(sizes: Any) -> tuple[int | None, ...]:
    given = tuple(sizes) if np.iterable(sizes) else (sizes, sizes)
    if len(given) != 2:
        raise ValueError(f"output_size must be one integer or two, not {sizes}")
    return tuple(n if n is None else count("output_size", n, least=1) for n in given)


def adaptive_average_pool(x: Any, sizes: Any) -> Array:
    """As torch's adaptive_avg_pool2d. A size of None keeps that axis as it is."""
    y, leading = _images(x)
    (*front, height, width), (down, across) = y.shape, _sizes(sizes)
    down, across = down or height, across or width
    if not height % down and not width % across:
        y = y.reshape(*front, down, height // down, across, width // across).mean((3, 5))
        return y.reshape(*leading, down, across)
    for pair in ((height, down), (width, across)):
        if longest_overlap(max(pair), min(pair)) > MOST_TAPS // 2 or prod(pair) >= 2**30:
            raise ValueError(
                f"an axis of {pair[0]} is too long to be pooled to {pair[1]} uneven parts"
            )
    y = _averaged(y, AdaptiveAveragePool(), (*front, height, across))
    y = _averaged(y, AdaptiveAveragePool(), (*front, down, across))
    return y.reshape(*leading, down, across)


class MaxPool2d(Module):
    """The largest element of each window. The stride is the kernel's size by default."""

    def __init__(
        self,
        kernel_size: _Pair,
        stride: _Pair | None = None,
        padding: _Pair = 0,
        dilation: _Pair = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        if flag("return_indices", return_indices):
            raise ValueError("MaxPool2d does not return indices; return_indices must be False")
        windows = _windows(kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = windows
        self.ceil_mode = flag("ceil_mode", ceil_mode)

    def forward(self, x: Any) -> Array:
        windows = self.kernel_size, self.stride, self.padding, self.dilation
        return max_pool(x, *windows, self.ceil_mode)

    def _arguments(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"


class AvgPool2d(Module):
    """The average of each window. The stride is the kernel's size by default."""

    def __init__(
        self,
        kernel_size: _Pair,
        stride: _Pair | None = None,
        padding: _Pair = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        self.kernel_size, self.stride, self.padding, _ = _windows(kernel_size, stride, padding)
        self.ceil_mode = flag("ceil_mode", ceil_mode)
        self.count_include_pad = flag("count_include_pad", count_include_pad)
        self.divisor_override = _divisor(divisor_override)

    def forward(self, x: Any) -> Array:
        options = self.ceil_mode, self.count_include_pad, self.divisor_override
        return average_pool(x, self.kernel_size, self.stride, self.padding, *options)

    def _arguments(self) -> str:
        return f"{self.kernel_size}, stride={self.stride}, padding={self.padding}"


class AdaptiveAvgPool2d(Module):
    """Averages an image of any size to `output_size`. A length of None keeps that axis."""

    def __init__(self, output_size: int | Sequence[int | None] | None) -> None:
        self.output_size = _sizes(output_size)

    def forward(self, x: Any) -> Array:
        return adaptive_average_pool(x, self.output_size)

    def _arguments(self) -> str:
        return str(self.output_size)
