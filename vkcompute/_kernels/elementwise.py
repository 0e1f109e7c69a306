"""A function of up to three broadcast inputs, with a reduction: shaders/elementwise.comp."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from .._base.dtypes import FLOAT32, INT32, NUMBER, ElementType, HostArray
from .._base.slices import PART_ELEMENTS, blocks
from .._base.tensor import Shape, broadcast_shape
from .loops import Axis, at_rank, axes_of, merged, slices
from .op import Operand, Strided, absent, float_bits

if TYPE_CHECKING:
    from .plan import Plan


SUM, MAX, MIN = range(3)
_REDUCTIONS = np.add, np.maximum, np.minimum
_SCATTERED, _ONE_VEC4, _REPEATED = range(3)  # as in shaders/include/operands.glsl
_OPERANDS = _RANK = 4
_NO_LOOP = Axis(1, (0,) * _OPERANDS)
_FIRST_OFFSET = 7  # among the words of the push constants
_ARITHMETIC = np.add, np.subtract, np.multiply, np.divide
_INT32 = np.iinfo(np.int32)


class Function(NamedTuple):
    """Its case in shaders/include/functions.glsl, and its twin in NumPy."""

    code: int
    numpy: Callable[..., Any]


COPY = Function(0, lambda x: x)
ADD = Function(1, np.add)


class Elementwise(NamedTuple):
    """target = scale · reduction(function(inputs)), computed in int32 or else in float32.

    It reduces over the axes along which the target has a stride of 0, and then the target is of
    floats or int32. The scale is for a target of float32.
    """

    function: Function
    integers: bool = False
    reduction: int = SUM
    scale: float = 1.0

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        shape = broadcast_shape(*(x.layout.shape for x in (*outputs, *inputs)))
        plan_elementwise(self, plan, shape, [x.over(shape) for x in (*outputs, *inputs)])

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        target = _unrepeated(outputs[0])
        shape = broadcast_shape(outputs[0].shape, *[np.shape(x) for x in inputs])
        axes = tuple([axis for axis, n in enumerate(shape) if target.shape[axis] != n])
        with np.errstate(all="ignore"):
            if not axes and self._writes_directly(target, inputs):
                values = None
                self.function.numpy(*inputs, out=target, dtype=np.float32)
            elif prod(shape) <= PART_ELEMENTS:
                values = self._reduced(inputs, shape, axes)
            else:
                values = self._reduced_in_parts(inputs, shape, axes, target)
            if values is not None:
                target[...] = values
            if self.scale != 1:
                target *= self.scale

    def _writes_directly(self, target: HostArray, inputs: Sequence[Any]) -> bool:
        """Whether NumPy can do it in one pass, with no temporary."""
        floats = all(
            type(x) is float or getattr(x, "dtype", None) == np.float32 for x in (target, *inputs)
        )
        return floats and not self.integers and self.function.numpy in _ARITHMETIC

    def _reduced(self, inputs: Sequence[Any], shape: Shape, axes: Shape) -> Any:
        dtype = np.int32 if self.integers else np.float32
        values = self.function.numpy(*[_converted(x, dtype) for x in inputs])
        if not axes:
            return values
        # NumPy adds pairwise only along the last axis.
        wide = np.float64 if self.reduction == SUM and not self.integers else dtype
        values = np.broadcast_to(values, shape)
        return _REDUCTIONS[self.reduction].reduce(values, axes, wide, keepdims=True)

    def _reduced_in_parts(
        self, inputs: Sequence[Any], shape: Shape, axes: Shape, target: HostArray
    ) -> Any:
        """So that no operand is widened whole. Without a reduction it fills the target itself."""
        totals = np.empty(target.shape, np.float64) if axes else target
        inputs = [np.broadcast_to(x, shape) if np.ndim(x) else x for x in inputs]
        for block in blocks(shape, PART_ELEMENTS):
            index = tuple(slice(i, i + 1) if isinstance(i, int) else cast(slice, i) for i in block)
            parts = [x[index] if np.ndim(x) else x for x in inputs]
            own = np.broadcast_to(0, shape)[index].shape
            values = self._reduced(parts, own, axes)
            total = totals[tuple(slice(None) if a in axes else i for a, i in enumerate(index))]
            goes_on = any(i.start for a, i in enumerate(index) if a in axes)
            total[...] = _REDUCTIONS[self.reduction](total, values) if goes_on else values
        return None if not axes else totals.astype(np.int64) if self.integers else totals


def _unrepeated(values: HostArray) -> HostArray:
    """With a length of 1 where the stride is 0, for NumPy to broadcast."""
    if 0 not in values.strides:
        return values
    return values[tuple(slice(None if stride else 1) for stride in values.strides)]


def _converted(operand: Any, dtype: Any) -> Any:
    if not isinstance(operand, np.ndarray):
        return dtype(operand)
    values = _unrepeated(operand)
    if values.itemsize == 8 and dtype is np.int32:
        values = values.clip(_INT32.min, _INT32.max)
    return values.astype(dtype, copy=False)


def plan_elementwise(op: Elementwise, plan: Plan, shape: Shape, given: Sequence[Strided]) -> None:
    """`given` has the target and then the inputs."""
    operands = [*given, *[absent(len(shape))] * 3][:_OPERANDS]
    axes = merged(axes_of(shape, operands))
    reduced = [index for index, axis in enumerate(axes) if axis.strides[0] == 0]
    if not reduced:
        return _dispatch(op, plan, axes, _NO_LOOP, operands)
    # A GPU wants many invocations, and a software driver long loops.
    longest, last, target = 256 if plan.software else 32, reduced[-1], operands[0]
    is_short = len(reduced) == 1 and axes[last].length <= longest
    if is_short and target.type.is_integer == op.integers:
        return _dispatch(op, plan, axes[:last] + axes[last + 1 :], axes[last], operands)
    partials = _reduce_partly(op, plan, axes, last, longest, operands)
    target = target._replace(strides=tuple(axis.strides[0] for axis in axes))
    shape = partials.layout.shape
    plan_elementwise(op._replace(function=COPY), plan, shape, (target, partials.over(shape)))


def _partial_count(length: int, longest: int) -> int:
    """Whole vec4s of partial results, and if it can be, with no elements left over."""
    if length <= longest:
        return 1
    least = -(-length // (4 * longest)) * 4
    even = (length // n for n in range(longest, longest // 4, -1) if length % (4 * n) == 0)
    return next(even, least)


def _reduce_partly(
    op: Elementwise,
    plan: Plan,
    axes: list[Axis],
    reduced: int,
    longest: int,
    operands: list[Strided],
) -> Operand:
    """Partial result i takes elements i, i + count, and so on, so that neighbours load together."""
    length, strides = axes[reduced]
    count = _partial_count(length, longest)
    steps, left_over = divmod(length, count)
    shape = tuple(count + left_over if i == reduced else a.length for i, a in enumerate(axes))
    scratch = plan.allocate(shape, INT32 if op.integers else FLOAT32)
    partials, op = scratch.over(shape), op._replace(scale=1.0)

    axes = [Axis(n, (s, *own[1:])) for (n, own), s in zip(axes, partials.strides, strict=True)]
    axes[reduced] = axes[reduced]._replace(length=count)
    loop = Axis(steps, tuple(count * stride for stride in strides))
    _dispatch(op, plan, merged(axes), loop, [partials, *operands[1:]])
    if left_over:
        axes[reduced] = axes[reduced]._replace(length=left_over)
        rest = [
            x._replace(offset=x.offset + steps * stride)
            for x, stride in zip(operands, loop.strides, strict=True)
        ]
        rest[0] = partials._replace(offset=count * partials.strides[reduced])
        _dispatch(op, plan, merged(axes), _NO_LOOP, rest)
    return scratch


def access(type_: ElementType, offset: int, last_stride: int, *other_strides: int) -> int:
    """How four neighbours along the last axis lie in memory."""
    if last_stride == 0:
        return _REPEATED
    aligned = last_stride == 1 and not any(n % 4 for n in (offset, *other_strides))
    return _ONE_VEC4 if aligned and type_.code <= INT32.code else _SCATTERED


def nibbles(values: Iterable[int]) -> int:
    """One specialization constant with four bits for each operand."""
    return sum(value << 4 * operand for operand, value in enumerate(values))


def _dispatch(
    op: Elementwise, plan: Plan, all_axes: list[Axis], loop: Axis, operands: list[Strided]
) -> None:
    size, loops = plan.workgroup_size, loop.length > 1
    rank = _RANK if len(all_axes) > 2 else max(1, len(all_axes))
    per_invocation = max(1, (128 if plan.software else 2) // loop.length)
    types = nibbles(x.type.code for x in operands)
    numbers = [
        (x.slot, _FIRST_OFFSET + i, op.integers)
        for i, x in enumerate(operands)
        if x.type is NUMBER and x.slot >= 0
    ]
    for axes, offsets in at_rank(all_axes, [x.offset for x in operands], _RANK):
        strides = list(zip(*(axis.strides for axis in (axes[-1], *axes[:-1], loop)), strict=True))
        for part in slices(plan, [*axes, loop], operands, offsets, cuttable=_RANK + 1):
            *shape, steps = part.shape
            accesses = nibbles(
                access(x.type, offset, *own)
                for x, offset, own in zip(operands, part.offsets, strides, strict=True)
            )
            vec4s = prod(shape[:-1]) * -(-shape[-1] // 4)
            constants = size, op.function.code, op.integers, op.reduction if loops else SUM, loops
            words = [vec4s, per_invocation, *shape[1:], steps, float_bits(op.scale)]
            words += chain(part.offsets, *(axis.strides for axis in axes))
            words += [part.corner[-1] > 0, *loop.strides[1:]]
            plan.dispatch(
                "elementwise",
                (*constants, rank, types, accesses),
                part.regions,
                -(-vec4s // (size * per_invocation)),
                words,
                traffic=32 * vec4s * steps,  # One to four operands move whole.
                kind="elementwise, strided" if max(axes[-1].strides) > 1 else None,
                numbers=numbers,
            )
