"""Operations on whole rows, along the last axis: the shaders that include rows.glsl.

An input is broadcast to the output's shape, and may be None where it says so.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import inf, prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import FLOAT32, HostArray
from .._base.tensor import Shape
from .elementwise import COPY, Elementwise, access, nibbles, plan_elementwise
from .loops import Axis, Slice, at_rank, axes_of, merged, slices
from .op import Operand, Strided, absent, float_bits, in_float32

if TYPE_CHECKING:
    from .plan import Plan

# Older lavapipes end an invocation's loops after 65,535 turns.
WIDEST_ROW, _WIDEST_FOR_ONE, _MOST_ROWS = 2**18, 2**14, 2**20
_FORWARD, _INPUT_GRADIENT, _PARAMETER_GRADIENTS = range(3)
_MOST_PARTS = 32  # that one pass of the elementwise shader adds up
_LOWEST = np.finfo(np.float32).min


def _team(plan: Plan, rows: int, width: int) -> int:
    """The invocations that share a row. In a software driver, barriers cost more than they save."""
    if plan.software:
        return 1 if rows >= 16 and width <= _WIDEST_FOR_ONE else plan.workgroup_size
    return min(plan.workgroup_size, 1 << (-(-width // 16) - 1).bit_length())


def four_operands(shape: Shape, operands: Sequence[Operand | None]) -> list[Strided]:
    return [absent(len(shape)) if x is None else x.over(shape) for x in (*operands, None, None)[:4]]


def _parts(
    plan: Plan,
    shape: Shape,
    operands: Sequence[Strided],
    targets: Sequence[int] = (0,),
    within_a_row: Sequence[Axis] = (),
) -> Iterator[tuple[list[Axis], Slice]]:
    """Each has three axes of rows, and then whole rows. The caller has limited their width.

    `within_a_row` is for operands that a row's columns do not simply step through.
    """
    *outer, columns = axes_of(shape, operands)
    for rows, offsets in at_rank(merged(outer), [x.offset for x in operands], 3):
        axes = [*rows, *(within_a_row or [columns])]
        for part in slices(
            plan, axes, operands, offsets, [inf, inf, _MOST_ROWS], targets, cuttable=3
        ):
            yield [*rows, columns], part._replace(shape=(*part.shape[:3], columns.length))


def dispatch_rows(
    plan: Plan,
    shader: str,
    axes: Sequence[Axis],
    part: Slice,
    operands: Sequence[Strided],
    constants: Sequence[int],
    *,
    epsilon: float = 0.0,
    geometry: tuple[int, int] | None = None,
    also_aligned: int = 0,
    extra: tuple[int, int] | None = None,
) -> None:
    """`geometry` is the size of a team and the number of workgroups.

    `extra` takes the place of the offsets of a fifth and a sixth operand.
    """
    size, rows, width = plan.workgroup_size, prod(part.shape[:3]), part.shape[3]
    team = _team(plan, rows, width)
    team, groups = geometry or (team, -(-rows * team // size))
    strides = [axis.strides[:4] for axis in axes]
    accesses = nibbles(
        access(x.type, offset, own[3], *own[:3], also_aligned)
        for x, offset, own in zip(operands, part.offsets, zip(*strides, strict=True), strict=False)
    )
    fifth, sixth = (*part.offsets[4:], 0, 0)[:2]
    statistics, total = extra or (fifth // 2, sixth)
    words = [rows, *part.shape[1:3], width, float_bits(epsilon), statistics, any(part.corner)]
    words += [*part.offsets[:4], *(stride for own in strides for stride in own)]
    words.append(total)
    constants = size, team, nibbles(x.type.code for x in operands[:4]), accesses, *constants
    plan.dispatch(shader, constants, part.regions, groups, words, traffic=24 * rows * width)


def as_floats(inputs: Sequence[Any]) -> list[Any]:
    return [None if x is None else x.astype(np.float32, copy=False) for x in inputs]


def _row_dots(a: HostArray, b: HostArray) -> Any:
    return np.einsum("...i,...i->...", a, b)[..., None]


class Softmax(NamedTuple):
    """From (x, mask or None, visible or None), the softmax of x + mask.

    `visible` is an iota with the number of each row's columns that count. With `allows_empty`, a
    row in which all are −inf gives zeros.
    """

    logarithm: bool = False
    allows_empty: bool = False

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        _plan_softmax(self, plan, outputs, inputs)

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (y,), (x, mask), visible = outputs, as_floats(inputs[:2]), inputs[2]
        with np.errstate(all="ignore"):
            x = x if mask is None else np.add(x, mask, out=y)
            if visible is not None:
                is_visible = np.arange(y.shape[-1]) < visible
                limits = np.where(is_visible, np.float32(inf), np.float32(-inf))
                # A visible NaN turns infinite here, and NaN again when the largest is subtracted.
                x = np.fmin(x, limits, out=y)
            largest = x.max(-1, keepdims=True, initial=_LOWEST if self.allows_empty else -inf)
            np.subtract(x, largest, out=y)
            total = np.exp(y, out=None if self.logarithm else y).sum(-1, keepdims=True)
            if self.logarithm:
                y -= np.log(total)
            else:
                y *= 1 / np.where(total == 0, np.float32(1), total)


class SoftmaxGradient(NamedTuple):
    """From the result of `Softmax` and its gradient, that of x."""

    logarithm: bool = False

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        _plan_softmax(self, plan, outputs, inputs)

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (result,), (y, g) = outputs, as_floats(inputs)
        with np.errstate(all="ignore"):
            if self.logarithm:
                np.subtract(g, np.exp(y) * g.sum(-1, keepdims=True), out=result)
            else:
                np.subtract(g, _row_dots(g, y), out=result)
                result *= y


def _plan_softmax(
    op: Softmax | SoftmaxGradient, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]
) -> None:
    shape, is_gradient = outputs[0].layout.shape, isinstance(op, SoftmaxGradient)
    operands = four_operands(shape, [*outputs, *inputs])
    constants = is_gradient, op.logarithm, isinstance(op, Softmax) and op.allows_empty
    for axes, part in _parts(plan, shape, operands):
        dispatch_rows(plan, "softmax", axes, part, operands, constants)


def _with_statistics(shape: Shape, operands: Sequence[Any], statistics: Operand) -> list[Strided]:
    """A row's two numbers count as if they were spread over its columns."""
    layout = statistics.layout
    return [
        *four_operands(shape, operands),
        Strided(statistics.slot, layout.type, layout.offset, (2, 0)),
    ]


class Normalize(NamedTuple):
    """From (x, weight or None, bias or None), the result and each row's statistics.

    x is a matrix. The statistics are its mean, or 0 without `centres`, and one over its deviation.
    """

    centres: bool
    epsilon: float
    adds_one: bool = False  # to the weight

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        shape = outputs[0].layout.shape
        constants = _FORWARD, self.centres, 1, False, self.adds_one
        operands = _with_statistics(shape, [outputs[0], *inputs], outputs[1])
        for axes, part in _parts(plan, shape, operands, targets=(0, 4)):
            dispatch_rows(plan, "layer-norm", axes, part, operands, constants, epsilon=self.epsilon)

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (y, statistics), (x, weight, bias) = outputs, as_floats(inputs)
        mean, factor = statistics[:, :1], statistics[:, 1:]
        with np.errstate(all="ignore"):
            mean[...] = 0
            if self.centres:
                mean += x[:, :1] + np.subtract(x, x[:, :1], out=y).mean(1, keepdims=True)
            np.subtract(x, mean, out=y)
            factor[...] = 1 / np.sqrt(_row_dots(y, y) / x.shape[1] + self.epsilon)
            y *= factor
            if weight is not None:
                y *= 1 + weight if self.adds_one else weight
            if bias is not None:
                y += bias


def _standardized(x: HostArray, statistics: HostArray) -> Any:
    result = x - statistics[:, :1]
    result *= statistics[:, 1:]
    return result


class NormalizeGradient(NamedTuple):
    """From (x, weight or None, the result's gradient, statistics), that of x.

    A fifth input, row-major and of float32, is added to it.
    """

    centres: bool
    adds_one: bool = False

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        shape = outputs[0].layout.shape
        operands = _with_statistics(shape, [*outputs, *inputs[:3]], inputs[3])
        operands += [x.over(shape) for x in inputs[4:]]
        constants = _INPUT_GRADIENT, self.centres, 1, len(inputs) > 4, self.adds_one
        for axes, part in _parts(plan, shape, operands):
            dispatch_rows(plan, "layer-norm", axes, part, operands, constants)

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (result,), (x, weight, g, statistics, *total) = outputs, as_floats(inputs)
        with np.errstate(all="ignore"):
            weight = 1 if weight is None else 1 + weight if self.adds_one else weight
            np.multiply(g, weight, out=result)
            along = _standardized(x, statistics)
            along *= _row_dots(result, along) / x.shape[1]
            if self.centres:
                result -= result.mean(1, keepdims=True)
            result -= along
            result *= statistics[:, 1:]
            for term in total:
                result += term


class NormalizeParameterGradients(NamedTuple):
    """From (x, the result's gradient, statistics), two rows: the weight's and the bias's."""

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        (x, g, statistics), (rows, width) = inputs, inputs[0].layout.shape
        team, rows_a_part = (1, 1024) if plan.software else (8, 128)
        count = min(_MOST_PARTS, -(-rows // rows_a_part), plan.gpu.largest_binding // (8 * width))
        partials = outputs[0] if count == 1 else plan.allocate((count, 2, width), FLOAT32)
        operands = _with_statistics((rows, width), [None, x, None, g], statistics)
        geometry = team, count * -(-width * team // (4 * plan.workgroup_size))
        for axes, part in _parts(plan, (rows, width), operands, targets=()):
            part.regions[0] = plan.whole(partials)[0]
            constants = _PARAMETER_GRADIENTS, False, count
            dispatch_rows(plan, "layer-norm", axes, part, operands, constants, geometry=geometry)
        if count > 1:
            stack = partials.layout.shape
            plan_elementwise(
                Elementwise(COPY), plan, stack, [x.over(stack) for x in (*outputs, partials)]
            )

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (result,), (x, g, statistics) = outputs, as_floats(inputs)
        with np.errstate(all="ignore"):
            terms = _standardized(x, statistics)
            terms *= g
            result[0], result[1] = terms.sum(0, np.float64), g.sum(0, np.float64)


class Rope(NamedTuple):
    """From (x, cos, sin), each row turned. The tables have a row's width, or half of that."""

    gradient: bool = False

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        *outer, width = shape = outputs[0].layout.shape
        table = *outer, inputs[1].layout.shape[-1]
        operands = [x.over(shape) for x in (*outputs, inputs[0])]
        operands += [x.over(table) for x in inputs[1:]]
        steps, half = tuple(x.strides[-1] for x in operands), width // 2
        # From the first half of a row to the second. A table of half the width serves both.
        jumps = tuple(half * step if i < 2 or table == shape else 0 for i, step in enumerate(steps))
        for axes, part in _parts(plan, shape, operands, (0,), [Axis(2, jumps), Axis(half, steps)]):
            constants = self.gradient, table != shape
            dispatch_rows(plan, "rope", axes, part, operands, constants, also_aligned=half)

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        half = outputs[0].shape[-1] // 2
        y, x, cos, sin = ((z[..., :half], z[..., -half:]) for z in (*outputs, *as_floats(inputs)))
        with np.errstate(all="ignore"):
            sin = (-sin[1], -sin[0]) if self.gradient else sin
            np.subtract(x[0] * cos[0], x[1] * sin[0], out=y[0])
            np.add(x[1] * cos[1], x[0] * sin[1], out=y[1])


class SwigluGradient(NamedTuple):
    """From (gate, up, the gradient of silu(gate) · up), which are matrices, both gradients.

    A row of the output has the gate's, and then up's.
    """

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        shape = inputs[0].layout.shape
        operands = [outputs[0].over(outputs[0].layout.shape), *(x.over(shape) for x in inputs)]
        within = Axis(2, (shape[1], 0, 0, 0)), Axis(shape[1], tuple(x.strides[1] for x in operands))
        for axes, part in _parts(plan, shape, operands, (0,), within):
            dispatch_rows(plan, "swiglu-gradient", axes, part, operands, (), also_aligned=shape[1])

    @in_float32
    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (of_gate, of_up), (gate, up, g) = np.split(outputs[0], 2, 1), as_floats(inputs)
        with np.errstate(all="ignore"):
            opening = np.negative(gate)
            np.exp(opening, out=opening)
            opening += 1
            np.reciprocal(opening, out=opening)
            np.multiply(g, opening, out=of_up)
            slope = np.subtract(1, opening, out=opening)
            slope *= gate
            slope += 1
            slope *= up
            np.multiply(of_up, slope, out=of_gate)
            of_up *= gate
