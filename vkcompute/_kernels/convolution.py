"""Convolutions and their gradients as matrix products, a bounded piece at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import FLOAT32, ElementType, HostArray, rounded, widened
from .._base.slices import PART_ELEMENTS
from . import depthwise
from .copies import Copy, Fill
from .depthwise import is_depthwise
from .elementwise import ADD, COPY, Elementwise
from .matmul import Matmul
from .op import Operand, in_float32
from .unfolding import Grid, Piece, copy, pieces, unfolded, unfolded_depth
from .views import grouped, part, permuted, reshaped, view
from .windows import FOLD, Sweep, Windows

if TYPE_CHECKING:
    from .plan import Plan

# The most elements of a piece. A GPU needs enough to fill it, and a processor its cache to hold it.
_PIECE_ON_A_GPU, _PIECE_IN_SOFTWARE = 2**23, 2**21
_MANY_WINDOWS = 512  # With this many in an image, a product for each image wastes few columns.
_WIDEST_TO_FLIP = 16  # Each of a kernel's columns takes a dispatch.


def _pieces(plan: Plan, x: Operand, y: Operand, windows: Windows, depth: int) -> list[Piece]:
    limit = _PIECE_IN_SOFTWARE if plan.software else _PIECE_ON_A_GPU
    limit = min(limit, plan.gpu.largest_binding // 8)
    return [*pieces(x.layout.shape, y.layout.shape, windows, depth, limit)]


def _unfolded_pieces(
    plan: Plan, x: Operand, y: Operand, windows: Windows, groups: int, upside_down: bool = False
) -> Iterator[tuple[Piece, Grid, Operand]]:
    """Each piece, with its grid and its unfolded matrix, which overwrites the one before."""
    depth = unfolded_depth(x.layout.shape, y.layout.shape, windows)
    for piece in _pieces(plan, x, y, windows, depth):
        pixels, counts = part(x, piece.pixels), part(y, piece.results).layout.shape[2:]
        yield piece, *unfolded(plan, pixels, counts, piece.windows, groups, upside_down)


def _matrices(x: Operand, groups: int, axis: int) -> Operand:
    """Of row-major images or weights: for each group, a matrix with a row for each channel."""
    shape = x.layout.shape
    return grouped(reshaped(x, (*shape[: axis + 1], prod(shape[axis + 1 :]))), groups, axis)


def _transposed(matrices: Operand) -> Operand:
    return permuted(matrices, 0, 2, 1)


def _needs_no_unfolding(windows: Windows, x: Operand, y: Operand) -> bool:
    """Whether each image is its own unfolded matrix, and is worth a product of its own."""
    images, _, *size = x.layout.shape
    is_pointwise = windows[:3] == Windows((1, 1))[:3] and x.layout.shape[2:] == y.layout.shape[2:]
    return is_pointwise and (images == 1 or prod(size) >= _MANY_WINDOWS)


def _convolve(
    plan: Plan,
    product: Matmul,
    windows: Windows,
    y: Operand,
    x: Operand,
    weight: Operand,
    term: Operand | None,
    flips: bool = False,
) -> None:
    """The weight has an axis for its groups. The term, which is added, has y's shape."""
    groups, outputs, *filter_ = weight.layout.shape
    ordered = plan.allocate((groups, outputs, *filter_[::-1]), weight.layout.type)
    # No stride is negative, so a flip goes column by column, and leaves the rows to `unfolded`.
    columns = [slice(i, i + 1) for i in range(filter_[-1])] if flips else [slice(None)]
    for to, own in zip(columns, reversed(columns), strict=True):
        source = permuted(part(weight, (own,)), 0, 1, 4, 3, 2)
        copy(plan, part(ordered, (to, slice(None), slice(None))), source)
    filters = reshaped(ordered, (groups, outputs, prod(filter_)))
    for piece, grid, taps in _unfolded_pieces(plan, x, y, windows, groups, flips):
        results = grid.allocate(plan, y.layout.shape[1], FLOAT32, "results")
        product.plan(plan, [grouped(results, groups, 0)], [filters, taps])
        target, *terms = (part(own, piece.results) for own in (y, term) if own)
        Elementwise(ADD if terms else COPY).plan(plan, [target], [grid.as_images(results), *terms])


def _fold(
    plan: Plan,
    product: Matmul,
    windows: Windows,
    result: Operand,
    g: Operand,
    filters: Operand,
    total: Any,
) -> None:
    """The images' gradient by col2im: each tap gets its own, and each pixel adds those up."""
    groups, channels, taps = filters.layout.shape[0], result.layout.shape[1], windows.taps
    all_pieces = _pieces(plan, result, g, windows, channels * taps)
    if part(g, all_pieces[0].results).layout.shape[2:] != g.layout.shape[2:]:
        (Copy() if total else Fill()).plan(plan, [result], [total])
        total = result  # The pieces share pixels, so each adds its own.
    for piece in all_pieces:
        images, _, rows, columns = (own := part(g, piece.results)).layout.shape
        grid = Grid(images, rows, columns, pitch=columns)
        of_taps = grid.allocate(plan, channels * taps, FLOAT32, "taps")
        right = grouped(grid.gathered(plan, own), groups, 0)
        product.plan(plan, [grouped(of_taps, groups, 0)], [_transposed(filters), right])
        source = grouped(grid.as_images(of_taps), channels, 1)
        so_far = total and part(total, piece.pixels)
        sweep = Sweep(FOLD, piece.windows, tap_stride=grid.length)
        sweep.backward(plan, part(result, piece.pixels), source, None, so_far)


def _host_pieces(
    x: HostArray, y: HostArray, windows: Windows
) -> Iterator[tuple[HostArray, HostArray, Windows]]:
    """Views of x and y for each piece, with its windows."""
    for piece in pieces(x.shape, y.shape, windows, x.shape[1] * windows.taps, PART_ELEMENTS):
        yield x[piece.pixels], y[piece.results], piece.windows


def _host_unfolded(x: HostArray, y: HostArray, windows: Windows, groups: int) -> HostArray:
    source = x.swapaxes(0, 1)
    result = np.zeros((len(source), windows.taps, len(x), *y.shape[2:]), np.float32)
    for tap, pixels, own in windows.overlaps(x.shape, y.shape):
        result[:, tap][own] = source[pixels]
    return result.reshape(groups, -1, y[:, 0].size)


def _host_matrices(y: HostArray, groups: int) -> HostArray:
    return y.swapaxes(0, 1).reshape(groups, -1, y[:, 0].size)


class Convolve(NamedTuple):
    """From (x, weight, bias or None), the result. All operands are row-major."""

    windows: Windows
    groups: int
    rounding: ElementType | None = None  # of the factors of its products

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Any]) -> None:
        (y,), (x, weight, bias), groups = outputs, inputs, self.groups
        product = Matmul(rounding=self.rounding)
        if is_depthwise(weight.layout.shape, groups):
            return depthwise.plan_forward(plan, self.windows, y, x, weight, bias)
        if _needs_no_unfolding(self.windows, x, y):
            filters, *terms = (_matrices(own, groups, 0) for own in (weight, bias) if own)
            target, right = (_matrices(own, groups, 1) for own in (y, x))
            return product.plan(plan, [target], [filters, right, *terms])
        term = bias and view(bias, y.layout.shape, (0, 1, 0, 0))
        return _convolve(plan, product, self.windows, y, x, grouped(weight, groups, 0), term)

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (result,), (images, weight, bias) = outputs, inputs
        filters = rounded(weight, self.rounding).reshape(self.groups, -1, weight[0].size)
        with np.errstate(all="ignore"):
            for x, y, windows in _host_pieces(images, result, self.windows):
                target = y.swapaxes(0, 1)
                taps = _host_unfolded(rounded(x, self.rounding), y, windows, self.groups)
                target[...] = (filters @ taps).reshape(target.shape)
            if bias is not None:
                result += widened(bias)[:, None, None]


class ImageGradient(NamedTuple):
    """From (the result's gradient, weight, x's gradient so far or None), that of x."""

    windows: Windows
    groups: int
    rounding: ElementType | None = None  # of the factors of its products

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Any]) -> None:
        (result,), (g, weight, total), groups = outputs, inputs, self.groups
        product = Matmul(rounding=self.rounding)
        if is_depthwise(weight.layout.shape, groups):
            return depthwise.plan_image_gradient(plan, self.windows, result, g, weight, total)
        windows, filters = self.windows, _matrices(weight, groups, 0)
        if _needs_no_unfolding(windows, result, g):
            target, *rest = (_matrices(own, groups, 1) for own in (result, g, total) if own)
            return product.plan(plan, [target], [_transposed(filters), *rest])
        if max(windows.stride) > 1 or windows.kernel[1] > _WIDEST_TO_FLIP:
            return _fold(plan, product, windows, result, g, filters, total)
        # It is itself a convolution, whose kernel is flipped and has its channels swapped.
        padding = (n - 1 - own for n, own in zip(windows.extent, windows.padding, strict=True))
        windows = windows._replace(padding=tuple(padding))
        swapped = permuted(grouped(weight, groups, 0), 0, 2, 1, 3, 4)
        return _convolve(plan, product, windows, result, g, swapped, total, flips=True)

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (result,), (gradient, weight, total) = outputs, inputs
        filters = (
            rounded(weight, self.rounding).reshape(self.groups, -1, weight[0].size).swapaxes(1, 2)
        )
        result[...] = 0 if total is None else total
        with np.errstate(all="ignore"):
            for x, g, windows in _host_pieces(result, gradient, self.windows):
                taps = filters @ _host_matrices(rounded(g, self.rounding), self.groups)
                taps = taps.reshape(-1, windows.taps, len(g), *g.shape[2:])
                for tap, pixels, own in windows.overlaps(x.shape, g.shape):
                    x.swapaxes(0, 1)[pixels] += taps[:, tap][own]


class WeightGradient(NamedTuple):
    """From (the result's gradient, x), that of the weight."""

    windows: Windows
    groups: int
    rounding: ElementType | None = None  # of the factors of its products

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        (result,), (g, x), groups = outputs, inputs, self.groups
        if is_depthwise(result.layout.shape, groups):
            return depthwise.plan_weight_gradient(plan, self.windows, result, g, x)
        # They are summed transposed, since then the right factor is read along its inner axis.
        _, channels, *filter_ = (target := grouped(result, groups, 0)).layout.shape
        sums = plan.allocate((groups, prod(filter_), channels), FLOAT32)
        for i, (piece, grid, taps) in enumerate(_unfolded_pieces(plan, x, g, self.windows, groups)):
            right = grouped(grid.gathered(plan, part(g, piece.results)), groups, 0)
            Matmul(adds=i > 0, rounding=self.rounding).plan(
                plan, [sums], [taps, _transposed(right)]
            )
        sums = reshaped(sums, (groups, *filter_[::-1], channels))
        return copy(plan, permuted(target, 0, 2, 3, 4, 1), permuted(sums, 0, 3, 2, 1, 4))

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        (result,), (gradient, images) = outputs, inputs
        result[...] = 0
        with np.errstate(all="ignore"):
            for x, g, windows in _host_pieces(images, gradient, self.windows):
                taps = _host_unfolded(rounded(x, self.rounding), g, windows, self.groups)
                matrices = _host_matrices(rounded(g, self.rounding), self.groups)
                result += (matrices @ taps.swapaxes(1, 2)).reshape(result.shape)
