"""Pooling over one to three axes, built from that of images, and the positions of the largest."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from .._array.array import Array
from .._array.indexing import take, take_along_axis
from .._array.operands import arrays
from .._base.dtypes import HostArray
from .._kernels.windows import Windows
from . import _pooling
from ._images import per_axis, window_counts

Sizes = Sequence[int] | int


def _as_images(
    pool: Callable[..., Array], axes: int, x: Array, sizes: list[Any], neutral: Sequence[Any]
) -> Array:
    """A line is an image of one column. A volume is pooled in its slices, and then across them.

    `neutral` has those sizes that leave an axis as it is.
    """
    if x.ndim - axes not in (1, 2):
        raise ValueError(f"pooling over {axes} axes cannot take an input of shape {x.shape}")
    sizes = [per_axis("a size", own, axes, least=0) for own in sizes]
    if axes > 1:
        y = pool(x.reshape(prod(x.shape[:-3]), *x.shape[-3:]), *[own[-2:] for own in sizes])
        x = y.reshape(*x.shape[:-2], *y.shape[-2:])
    if axes != 2:
        before, length, after = x.shape[:-axes], x.shape[-axes], x.shape[x.ndim - axes + 1 :]
        lines = x.reshape(*before, length, prod(after))
        y = pool(lines, *[(own[0], n) for own, n in zip(sizes, neutral, strict=True)])
        x = y.reshape(*before, y.shape[-2], *after)
    return x


def max_pool(
    axes: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Array:
    def pool(images: Array, *sizes: Any) -> Array:
        return _pooling.max_pool(images, *sizes, ceil_mode=ceil_mode)  # type: ignore[misc]

    sizes = [kernel_size, stride or kernel_size, padding, dilation]
    return _as_images(pool, axes, x, sizes, (1, 1, 0, 1))


def average_pool(
    axes: int,
    x: Array,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    divisors = iter([divisor_override, divisor_override and 1])  # A given one divides only once.

    def pool(images: Array, kernel: Sizes, stride: Sizes, padding: Sizes) -> Array:
        options = ceil_mode, count_include_pad, next(divisors)
        return _pooling.average_pool(images, kernel, stride, padding, *options)

    return _as_images(pool, axes, x, [kernel_size, stride or kernel_size, padding], (1, 1, 0))


def adaptive_average_pool(axes: int, x: Array, output_size: Sizes) -> Array:
    return _as_images(_pooling.adaptive_average_pool, axes, x, [output_size], [None])


def _largest(x: Array, windows: list[HostArray]) -> tuple[Array, Array]:
    """With their flat positions. For each of the last axes, a row has one window's positions."""
    indices: Any = None
    stride = 1
    for axis, taps in reversed([*enumerate(windows, x.ndim - len(windows))]):
        length, winners = x.shape[axis], take(x.detach(), taps, axis).argmax(axis + 1)
        starts = np.arange(0, taps.size, taps.shape[1]).reshape(-1, *[1] * (x.ndim - axis - 1))
        found = take(taps.reshape(-1), winners + starts)
        indices = (
            found if indices is None else found * stride + take_along_axis(indices, found, axis)
        )
        x, stride = take_along_axis(x, found, axis), stride * length
    return x, indices


def max_pool_with_indices(
    axes: int,
    x: Any,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> tuple[Array, Array]:
    (x,), windows = arrays(x), []
    given = kernel_size, stride or kernel_size, padding, dilation
    sizes = [per_axis("a size", own, axes, least=0) for own in given]
    for length, size, step, margin, gap in zip(x.shape[-axes:], *sizes, strict=True):
        line = Windows((1, size), (1, step), (0, margin), (1, gap))
        count = window_counts((1, length), line, line.padding, ceil_mode)[1]
        taps = np.arange(count)[:, None] * step - margin + np.arange(size) * gap
        is_inside = (taps >= 0) & (taps < length)
        first = np.take_along_axis(taps, is_inside.argmax(1)[:, None], 1)
        windows.append(np.where(is_inside, taps, first).clip(0, length - 1))
    return _largest(x, windows)


def adaptive_max_pool(axes: int, x: Array, output_size: Sizes) -> tuple[Array, Array]:
    windows, sizes = [], per_axis("output_size", output_size, axes)
    for length, bins in zip(x.shape[-axes:], sizes, strict=True):
        starts = np.arange(bins)[:, None] * length // bins
        ends = -(-np.arange(1, bins + 1)[:, None] * length // bins)
        windows.append(np.minimum(starts + np.arange((ends - starts).max()), ends - 1))
    return _largest(x, windows)
