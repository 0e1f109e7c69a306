"""Windows that slide over images: shaders/windows.comp and windows-gradient.comp.

An array of images has the shape (images, channels, height, width), and so has one with a value for
each window. A tap is one element of a window. Convolutions and pooling are built on this.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from .._base.dtypes import NUMBER
from .._base.tensor import Layout, Shape, dense, extent
from .elementwise import nibbles
from .loops import Axis, Slice, slices
from .op import Operand, Strided, absent, float_bits

if TYPE_CHECKING:
    from .plan import Plan

FOLD, DEPTHWISE, MAX, AVERAGE, ADAPTIVE = range(5)
MOST_TAPS = 2**14  # Older lavapipes end an invocation's loops after 65,535 turns.
_ABSENT = dense((1, 1), NUMBER)


class Windows(NamedTuple):
    """Each field has an entry for the vertical axis, and one for the horizontal axis."""

    kernel: Shape
    stride: Shape = 1, 1
    padding: Shape = 0, 0  # before the first pixel. The number of windows says how much is after.
    dilation: Shape = 1, 1

    @property
    def taps(self) -> int:
        return prod(self.kernel)

    @property
    def extent(self) -> Shape:
        return tuple(d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True))

    def overlaps(self, size: Shape, counts: Shape) -> Iterator[tuple[int, Any, Any]]:
        """Each tap, with the indices of the pixels that it falls on, and of those windows."""
        down, across = (
            _overlaps(*axis) for axis in zip(size[-2:], counts[-2:], *self, strict=True)
        )
        for (i, rows, own_rows), (j, columns, own_columns) in product(down, across):
            yield i * self.kernel[1] + j, (..., rows, columns), (..., own_rows, own_columns)


def _overlaps(
    size: int, count: int, kernel: int, stride: int, padding: int, dilation: int
) -> Iterator[tuple[int, slice, slice]]:
    for tap in range(kernel):
        shift = tap * dilation - padding
        first, last = max(0, -(shift // stride)), min(count - 1, (size - 1 - shift) // stride)
        if first <= last:
            pixels = slice(first * stride + shift, last * stride + shift + 1, stride)
            yield tap, pixels, slice(first, last + 1)


class Sweep(NamedTuple):
    """Windows, with what a shader does with them. Each operand is row-major within a plane.

    A plane is all that an operand has for one channel of one image.
    """

    mode: int
    windows: Windows
    tap_stride: int = 0
    counts_padding: bool = False
    divisor: float = 0.0

    def forward(self, plan: Plan, target: Operand, x: Operand, *others: Operand | None) -> None:
        operands, counts = [target, x, *others], target.layout.shape[-2:]
        for part in self.parts(plan, operands):
            grid = self._grid(plan, part, counts)
            self.dispatch(plan, "windows", operands, part, x.layout, counts, *grid)

    def backward(self, plan: Plan, target: Operand, g: Operand, *others: Operand | None) -> None:
        operands, counts = [target, g, *others], g.layout.shape[-2:]
        for part in self.parts(plan, operands):
            grid = self._grid(plan, part, target.layout.shape[-2:])
            self.dispatch(plan, "windows-gradient", operands, part, target.layout, counts, *grid)

    def _grid(self, plan: Plan, part: Slice, places: Shape) -> tuple[int, int, int]:
        (channels, images), taps = part.shape[:2], self.windows.taps
        vec4s = -(-images * prod(places) // 4)
        # A GPU wants many invocations, and a software driver long loops.
        share = max(1, (256 if plan.software else 8) // taps)
        return vec4s * -(-channels // share), vec4s * channels * taps, share

    def parts(self, plan: Plan, operands: Sequence[Operand | None]) -> Iterator[Slice]:
        """Each has some channels of some images. A fifth operand is written, like the first."""
        flat, planes = [absent(2)] * len(operands), []
        for i, x in enumerate(operands):
            if x is not None:
                slot, (shape, strides, offset, type_, *_) = x
                flat[i] = Strided(slot, type_, offset, strides[:2])
                plane = extent(shape[2:], strides[2:])
                if plane > plan.capacity(flat[i]._replace(strides=strides), shape):
                    raise ValueError(
                        f"one channel of one image, of {plane} elements, is more than this device "
                        f"can bind at once, which is {plan.gpu.largest_binding} bytes"
                    )
                planes.append(Axis(plane, tuple(int(i == j) for j in range(len(flat)))))
        images, channels = cast(Operand, operands[0]).layout.shape[:2]
        axes = [Axis(n, tuple(x.strides[i] for x in flat)) for n, i in ((channels, 1), (images, 0))]
        offsets = [x.offset for x in flat]
        yield from slices(plan, axes + planes, flat, offsets, (), (0, 4), cuttable=2)

    def dispatch(
        self,
        plan: Plan,
        shader: str,
        operands: Sequence[Operand | None],
        part: Slice,
        images: Layout,
        counts: Shape,
        invocations: int,
        turns: int,
        share: int = 1,
    ) -> None:
        """There are `turns` in all, in each of which an invocation loads four taps."""
        layouts = [x.layout if x else _ABSENT for x in (*operands, None, None)[:4]]
        words = [part.shape[1], part.shape[0], share, *(*part.offsets, 0, 0)[:4]]
        words += [x.strides[axis] for axis in (0, 1) for x in layouts]
        kernel, stride, padding, dilation = self.windows
        words += [*images.shape[-2:], *counts, *kernel, *(n % 2**32 for n in padding), *dilation]
        words += images.strides[-2], self.tap_stride, self.counts_padding, float_bits(self.divisor)
        constants = plan.workgroup_size, self.mode, nibbles(x.type.code for x in layouts), *stride
        groups = -(-invocations // plan.workgroup_size)
        plan.dispatch(shader, constants, part.regions, groups, words, traffic=48 * turns)
