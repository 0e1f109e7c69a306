"""Convolutions as matrix products, a bounded piece at a time.

For each piece, the taps of its windows are unfolded (im2col) to a matrix in scratch memory, with a
row for each channel and tap and a column for each window. The images' gradient takes the way back.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import ElementType, HostArray, widened
from .._base.slices import PART_ELEMENTS
from .._base.tensor import Shape, strided
from . import depthwise
from .copies import Copy, Fill
from .depthwise import is_depthwise
from .matmul import Matmul
from .op import Operand
from .windows import UNFOLD, Sweep, Windows

if TYPE_CHECKING:
    from .plan import Plan

# The most elements of a piece. A GPU needs enough to fill it, and a processor its cache to hold it.
_PIECE_ON_A_GPU, _PIECE_IN_SOFTWARE = 2**23, 2**21
_MANY_WINDOWS = 512  # With this many in an image, a product for each image wastes few columns.


def _cuts(length: int, most: int) -> list[range]:
    """As few as may be, and of nearly the same length."""
    step = -(-length // -(-length // max(1, most)))
    return [range(start, min(start + step, length)) for start in range(0, length, step)]


class _Piece(NamedTuple):
    """Whole images, or whole rows of windows in one image, or some windows of one row."""

    images: range
    rows: range
    columns: range

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self))

    @property
    def is_first(self) -> bool:
        return not any(own.start for own in self)

    def pixels(self, windows: Windows, size: Shape, counts: Shape) -> tuple[Any, Windows]:
        """The rows and columns of pixels that it needs, and its windows as seen from those."""
        if self.shape[1:] == counts[-2:]:
            return [*map(range, size[-2:])], windows
        ranges, padding = [], []
        for i, own in enumerate(self[1:]):
            first, last = (n * windows.stride[i] - windows.padding[i] for n in (own[0], own[-1]))
            start = min(max(0, first), size[i - 2] - 1)  # It is never empty.
            ranges.append(range(start, max(start + 1, min(last + windows.extent[i], size[i - 2]))))
            padding.append(start - first)
        return ranges, windows._replace(padding=tuple(padding))


def _pieces(x: Shape, y: Shape, windows: Windows, limit: int) -> Iterator[_Piece]:
    """None has more than `limit` elements unfolded, unless one window has."""
    (images, outputs, height, width), unfolded = y, x[1] * windows.taps
    most = limit // max(unfolded, outputs)
    whole_images = min(most // (height * width), limit // prod(x[1:]))
    cuts = _cuts(images, whole_images), _cuts(height, most // width), _cuts(width, most)
    return map(_Piece._make, product(*cuts))


def _view(x: Operand, shape: Shape, strides: Shape) -> Operand:
    return Operand(x.slot, strided(shape, strides, x.layout.offset, x.layout.type))


def _part(x: Operand, images: range, rows: range, columns: range) -> Operand:
    shape, strides, offset, type_, *_ = x.layout
    offset += images.start * strides[0] + rows.start * strides[2] + columns.start * strides[3]
    shape = len(images), shape[1], len(rows), len(columns)
    return Operand(x.slot, strided(shape, strides, offset, type_))


def _transposed(x: Operand) -> Operand:
    return _view(x, *((*own[:-2], own[-1], own[-2]) for own in x.layout[:2]))


def _scratch(plan: Plan, piece: _Piece, depth: int, type_: ElementType, purpose: str) -> Operand:
    """Of the shape (images, depth, rows, columns), with all the piece's windows side by side."""
    images, rows, columns = piece.shape
    run = -(-images * rows * columns // 4) * 4
    memory = plan.allocate((depth * run,), type_, purpose)
    return _view(memory, (images, depth, rows, columns), (rows * columns, run, columns, 1))


def _by_tap(unfolded: Operand, windows: Windows) -> tuple[Sweep, Operand]:
    (images, depth, *counts), (first, run, *rest) = unfolded.layout[:2]
    shape = images, depth // windows.taps, windows.taps, *counts
    own = _view(unfolded, shape, (first, windows.taps * run, run, *rest))
    return Sweep(UNFOLD, windows, tap_stride=run), own


def _matrices(x: Operand, groups: int, joined: bool) -> Operand:
    """One for each image and group, with a column for each window. Or else one for each group."""
    (images, depth, *counts), (first, run, *_) = x.layout[:2]
    batch, columns = (1, images * prod(counts)) if joined else (images, prod(counts))
    shape = batch, groups, depth // groups, columns
    return _view(x, shape, (first, depth // groups * run, run, 1))


def _filters(weight: Operand, groups: int) -> Operand:
    """One matrix for each group, with a row for each output channel."""
    rows, columns = weight.layout.shape[0] // groups, prod(weight.layout.shape[1:])
    return _view(weight, (1, groups, rows, columns), (0, rows * columns, columns, 1))


class _Layer(NamedTuple):
    """What a convolution and its gradients share. x and y may be the gradients of those."""

    plan: Plan
    windows: Windows
    x: Operand
    y: Operand

    @property
    def is_pointwise(self) -> bool:
        """Whether the images are their own unfolded matrices."""
        same_size = self.x.layout.shape[2:] == self.y.layout.shape[2:]
        return same_size and self.windows[:3] == Windows((1, 1))[:3]

    @property
    def joins_images(self) -> bool:
        images, _, *counts = self.y.layout.shape
        return images > 1 and prod(counts) < _MANY_WINDOWS

    def pieces(self) -> Iterator[_Piece]:
        limit = _PIECE_IN_SOFTWARE if self.plan.software else _PIECE_ON_A_GPU
        limit = min(limit, self.plan.gpu.largest_binding // 8)
        return _pieces(self.x.layout.shape, self.y.layout.shape, self.windows, limit)

    def pixels(self, piece: _Piece) -> tuple[Operand, Windows]:
        ranges, windows = piece.pixels(self.windows, self.x.layout.shape, self.y.layout.shape)
        return _part(self.x, piece.images, *ranges), windows

    def for_taps(self, piece: _Piece) -> Operand:
        depth = self.x.layout.shape[1] * self.windows.taps
        return _scratch(self.plan, piece, depth, self.x.layout.type, "unfolded")

    def unfolded(self, piece: _Piece) -> Operand:
        if self.is_pointwise and len(piece.images) == 1:
            return _part(self.x, *piece)
        (pixels, windows), result = self.pixels(piece), self.for_taps(piece)
        sweep, target = _by_tap(result, windows)
        sweep.forward(self.plan, target, pixels)
        return result

    def for_outputs(self, piece: _Piece, joined: bool) -> Operand:
        """The piece's part of y, or else scratch memory where that lies in the wrong order."""
        if not joined or len(piece.images) == 1:
            return _part(self.y, *piece)
        return _scratch(self.plan, piece, self.y.layout.shape[1], self.y.layout.type, "outputs")

    def gathered(self, piece: _Piece, joined: bool) -> Operand:
        if (result := self.for_outputs(piece, joined)).slot != self.y.slot:
            Copy().plan(self.plan, [result], [_part(self.y, *piece)])
        return result


def _host_pieces(
    x: HostArray, y: HostArray, windows: Windows
) -> Iterator[tuple[HostArray, HostArray, Windows]]:
    """Views of x and y for each piece, with its windows."""
    for piece in _pieces(x.shape, y.shape, windows, PART_ELEMENTS):
        ranges, own = piece.pixels(windows, x.shape, y.shape)
        images, *slices = (slice(r.start, r.stop) for r in (*piece, *ranges))
        yield x[images, :, slices[2], slices[3]], y[images, :, slices[0], slices[1]], own


def _host_unfolded(x: HostArray, y: HostArray, windows: Windows, groups: int) -> HostArray:
    source = widened(x).swapaxes(0, 1)
    result = np.zeros((len(source), windows.taps, len(x), *y.shape[2:]), np.float32)
    for tap, pixels, own in windows.overlaps(x.shape, y.shape):
        result[:, tap][own] = source[pixels]
    return result.reshape(groups, -1, y[:, 0].size)


def _host_matrices(y: HostArray, groups: int) -> HostArray:
    return widened(y).swapaxes(0, 1).reshape(groups, -1, y[:, 0].size)


class Convolve(NamedTuple):
    """From (x, weight, bias or None), the result. All operands are row-major."""

    windows: Windows
    groups: int

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Any]) -> None:
        (y,), (x, weight, bias), groups = outputs, inputs, self.groups
        if is_depthwise(weight.layout.shape, groups):
            return depthwise.plan_forward(plan, self.windows, y, x, weight, bias)
        layer, filters = _Layer(plan, self.windows, x, y), _filters(weight, groups)
        terms, joined = [_filters(bias, groups)] if bias else [], layer.joins_images

        def multiply(target: Operand, taps: Operand) -> None:
            result, right = (_matrices(own, groups, joined) for own in (target, taps))
            Matmul().plan(plan, [result], [filters, right, *terms])

        if layer.is_pointwise and not joined:
            return multiply(y, x)
        for piece in layer.pieces():
            multiply(target := layer.for_outputs(piece, joined), layer.unfolded(piece))
            if target.slot != y.slot:
                Copy().plan(plan, [_part(y, *piece)], [target])
        return None

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (result,), (images, weight, bias) = outputs, inputs
        filters = widened(weight).reshape(self.groups, -1, weight[0].size)
        with np.errstate(all="ignore"):
            for x, y, windows in _host_pieces(images, result, self.windows):
                target = y.swapaxes(0, 1)
                taps = _host_unfolded(x, y, windows, self.groups)
                target[...] = (filters @ taps).reshape(target.shape)
            if bias is not None:
                result += widened(bias)[:, None, None]


class ImageGradient(NamedTuple):
    """From (the result's gradient, weight, x's gradient so far or None), that of x."""

    windows: Windows
    groups: int

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Any]) -> None:
        (result,), (g, weight, total), groups = outputs, inputs, self.groups
        if is_depthwise(weight.layout.shape, groups):
            return depthwise.plan_image_gradient(plan, self.windows, result, g, weight, total)
        layer, filters = _Layer(plan, self.windows, result, g), _filters(weight, groups)
        joined = layer.joins_images

        def multiply(*operands: Operand | None) -> None:
            target, *rest = (_matrices(own, groups, joined) for own in operands if own)
            Matmul().plan(plan, [target], [_transposed(filters), *rest])

        if layer.is_pointwise and not joined:
            return multiply(result, g, total)
        pieces = [*layer.pieces()]
        if pieces[0].shape[1:] != g.layout.shape[2:]:  # They share pixels, so each adds its own.
            (Copy() if total else Fill()).plan(plan, [result], [total])
            total = result
        for piece in pieces:
            multiply(taps := layer.for_taps(piece), layer.gathered(piece, joined))
            pixels, windows = layer.pixels(piece)
            sweep, source = _by_tap(taps, windows)
            so_far = total and layer._replace(x=total).pixels(piece)[0]
            sweep.backward(plan, pixels, source, None, so_far)
        return None

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (result,), (gradient, weight, total) = outputs, inputs
        filters = widened(weight).reshape(self.groups, -1, weight[0].size).swapaxes(1, 2)
        result[...] = 0 if total is None else total
        with np.errstate(all="ignore"):
            for x, g, windows in _host_pieces(result, gradient, self.windows):
                taps = filters @ _host_matrices(g, self.groups)
                taps = taps.reshape(-1, windows.taps, len(g), *g.shape[2:])
                for tap, pixels, own in windows.overlaps(x.shape, g.shape):
                    x.swapaxes(0, 1)[pixels] += taps[:, tap][own]


class WeightGradient(NamedTuple):
    """From (the result's gradient, x), that of the weight."""

    windows: Windows
    groups: int

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        (result,), (g, x), groups = outputs, inputs, self.groups
        if is_depthwise(result.layout.shape, groups):
            return depthwise.plan_weight_gradient(plan, self.windows, result, g, x)
        layer, target = _Layer(plan, self.windows, x, g), _filters(result, groups)
        for piece in layer.pieces():
            factors = layer.gathered(piece, joined=True), layer.unfolded(piece)
            left, right = (_matrices(own, groups, joined=True) for own in factors)
            Matmul(adds=not piece.is_first).plan(plan, [target], [left, _transposed(right)])
        return None

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        (result,), (gradient, images) = outputs, inputs
        result[...] = 0
        with np.errstate(all="ignore"):
            for x, g, windows in _host_pieces(images, gradient, self.windows):
                taps = _host_unfolded(x, g, windows, self.groups).swapaxes(1, 2)
                result += (_host_matrices(g, self.groups) @ taps).reshape(result.shape)
