"""Lays out a piece of a convolution in scratch memory, as the operands of a matrix product.

The unfolded matrix has a column for each window. Its elements are in the order (kernel's column,
kernel's row, channel), so neighbouring windows can overlap in memory. Then a pixel is copied once
for each of the kernel's rows, where im2col copies it for each tap. This is Cho and Brand's
memory-efficient convolution (MEC), with all the rows of windows in one product.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from .._base.dtypes import ElementType
from .._base.tensor import Shape
from .copies import Fill
from .elementwise import COPY, Elementwise
from .op import Operand
from .views import grouped, part, permuted, view
from .windows import Windows

if TYPE_CHECKING:
    from .plan import Plan


def _cuts(length: int, most: int) -> list[slice]:
    """The fewest slices of up to `most` that cover the length, all nearly equal."""
    step = -(-length // -(-length // max(1, most)))
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


class Piece(NamedTuple):
    """Whole images, or whole rows of windows in one image, or some windows of one row."""

    pixels: tuple[slice, ...]  # the index of what it needs of the images
    results: tuple[slice, ...]
    windows: Windows  # as seen from those pixels


def pieces(x: Shape, y: Shape, windows: Windows, depth: int, limit: int) -> Iterator[Piece]:
    """A window takes `depth` elements. A piece has at most `limit`, unless one window has more."""
    (images, outputs, height, width), channels = y, slice(None)
    most = limit // max(depth, outputs)
    whole_images = min(most // (height * width), limit // prod(x[1:]))
    rows, columns = _cuts(height, most // width), _cuts(width, most)
    for own_images, *own in product(_cuts(images, whole_images), rows, columns):
        pixels, padding = [], []
        for i, (cut, size) in enumerate(zip(own, x[2:], strict=True)):
            first = cut.start * windows.stride[i] - windows.padding[i]
            end = first + (cut.stop - cut.start - 1) * windows.stride[i] + windows.extent[i]
            start = min(max(0, first), size - 1)  # It is never empty.
            stop = size if len(rows) == len(columns) == 1 else max(start + 1, min(end, size))
            pixels.append(slice(start, stop))
            padding.append(start - first)
        seen = windows._replace(padding=tuple(padding))
        yield Piece((own_images, channels, *pixels), (own_images, channels, *own), seen)


def copy(plan: Plan, target: Operand, source: Operand) -> None:
    """Unlike `Copy`, it moves 16-bit floats four at a time."""
    Elementwise(COPY).plan(plan, [target], [source])


class Grid(NamedTuple):
    """The columns of a product: one for each window, and after each row of windows some spares.

    Overlapping windows pass through those spare columns on their way to the next row.
    """

    images: int
    rows: int
    columns: int
    pitch: int  # from one row to the next

    @property
    def length(self) -> int:
        """In whole vec4s."""
        return -(-((self.images * self.rows - 1) * self.pitch + self.columns) // 4) * 4

    def allocate(self, plan: Plan, channels: int, type_: ElementType, purpose: str) -> Operand:
        """A matrix with a row for each channel."""
        return plan.allocate((channels, self.length), type_, purpose)

    def as_images(self, matrix: Operand) -> Operand:
        shape = self.images, matrix.layout.shape[0], self.rows, self.columns
        return view(matrix, shape, (self.rows * self.pitch, self.length, self.pitch, 1))

    def gathered(self, plan: Plan, images: Operand) -> Operand:
        """Their matrix, with 0 in the spare columns."""
        matrix = self.allocate(plan, images.layout.shape[1], images.layout.type, "gathered")
        if self.length > prod(self[:3]):
            Fill().plan(plan, [matrix], [])
        copy(plan, self.as_images(matrix), images)
        return matrix


def _overlapping_pitch(windows: Windows, width: int, rows: int, count: int) -> int | None:
    """The pitch of a `Grid` whose windows overlap. None if they cannot, or would waste much."""
    kernel, stride, before, dilation = (field[1] for field in windows)
    span = (count - 1) * stride + kernel
    shared = max(0, min(before, span - before - width))  # One row's last zeros start the next.
    pitch = max(count, -(-(span - shared) // stride))
    wastes_little = rows == 1 or 2 * pitch <= 3 * count
    return pitch if dilation == 1 and kernel >= stride and wastes_little else None


def unfolded_depth(x: Shape, y: Shape, windows: Windows) -> int:
    """The elements that the unfolded matrix takes for each window."""
    if (pitch := _overlapping_pitch(windows, x[3], y[0] * y[2], y[3])) is None:
        return x[1] * windows.taps
    return -(-x[1] * windows.kernel[0] * windows.stride[1] * pitch // y[3])


def unfolded(
    plan: Plan, x: Operand, counts: Shape, windows: Windows, groups: int, upside_down: bool = False
) -> tuple[Grid, Operand]:
    """A matrix for each group. With `upside_down`, the kernel's rows are in reverse order."""
    (images, channels, *size), (rows, columns) = x.layout.shape, counts
    (height, width), share = windows.kernel, channels // groups
    depth = windows.taps * share
    pitch = _overlapping_pitch(windows, size[1], images * rows, columns)
    grid, step, spacing = Grid(images, rows, columns, pitch or columns), depth, depth
    if pitch:  # Copy each column of pixels as if it were a window.
        spacing, stride = height * share, windows.stride[1]
        step, columns = stride * spacing, min(pitch * stride, (columns - 1) * stride + width)
        windows = windows._replace(kernel=(height, 1), stride=(windows.stride[0], 1))
    run = -(-((grid.length - 1) * step + depth) // 4) * 4
    Fill().plan(plan, [memory := plan.allocate((groups, run), x.layout.type, "unfolded")], [])

    line, source = grid.pitch * step, grouped(x, groups, 1)
    shape, strides = (images, groups, share, rows, columns), (rows * line, run, 1, line, spacing)
    for tap, pixels, own in windows.overlaps(x.layout.shape, (rows, columns)):
        row, column = divmod(tap, windows.kernel[1])
        place = column * height + (height - 1 - row if upside_down else row)
        sides = part(view(memory, shape, strides, place * share), own), part(source, pixels)
        copy(plan, *(permuted(side, 0, 1, 3, 4, 2) for side in sides))
    return grid, view(memory, (groups, depth, grid.length), (run, 1, step))
