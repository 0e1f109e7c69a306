"""The dispatches of shaders/elementwise.comp."""

from collections.abc import Sequence
from functools import cache
from itertools import chain
from math import prod

from ..._backend import Shape
from ..._dtypes import FLOAT32, INT32, DType
from ..._maths import INPUT_TYPES, Formula, Function, Input, Strided, row_major
from .boxes import Axis, at_rank, axes_of, merged
from .launcher import Launcher, float_bits

_NUMBER, _POSITION = len(INPUT_TYPES), len(INPUT_TYPES) + 1
_SCATTERED, _ONE_QUAD, _REPEATED = range(3)
_OPERANDS = 4
_RANK = 4
_NO_LOOP = Axis(1, (0,) * _OPERANDS)


@cache
def _type(dtype: DType) -> int:
    return INPUT_TYPES.index(dtype.name)


def apply(launcher: Launcher, formula: Formula, shape: Shape, given: Sequence[Input]) -> None:
    operands, types = [], []
    for x in (*given, 0, 0, 0)[:_OPERANDS]:
        if isinstance(x, Strided):
            operands.append(x)
            types.append(_POSITION if x.memory is None else _type(x.memory.dtype))
        else:
            bits = int(x) % 2**32 if formula.integers else float_bits(x) if x else 0
            operands.append(Strided(None, bits, (0,) * len(shape)))
            types.append(_NUMBER)
    axes = merged(axes_of(shape, operands))
    reduced = [index for index, axis in enumerate(axes) if axis.strides[0] == 0]
    if not reduced:
        _run(launcher, formula, axes, _NO_LOOP, operands, types)
        return

    # A GPU wants many invocations, and a software driver long loops.
    longest, last = 256 if launcher.software else 32, reduced[-1]
    target = operands[0]
    if (
        len(reduced) == 1
        and axes[last].length <= longest
        and (target.memory.dtype == INT32) == formula.integers
    ):
        _run(launcher, formula, axes[:last] + axes[last + 1 :], axes[last], operands, types)
        return
    partials = _reduce_partly(launcher, formula, axes, last, longest, operands, types)
    target = target._replace(strides=tuple(axis.strides[0] for axis in axes))
    formula = formula._replace(function=Function.COPY)
    apply(launcher, formula, partials.memory.shape, (target, partials))


def _partial_count(length: int, longest: int) -> int:
    """Whole quads of partial results, and if it can be, with no elements left over."""
    if length <= longest:
        return 1
    least = -(-length // (4 * longest)) * 4
    even = (length // n for n in range(longest, longest // 4, -1) if length % (4 * n) == 0)
    return next(even, least)


def _reduce_partly(
    launcher: Launcher,
    formula: Formula,
    axes: list[Axis],
    reduced: int,
    longest: int,
    operands: list[Strided],
    types: list[int],
) -> Strided:
    """Partial result i takes elements i, i + count, and so on, so that neighbours load together."""
    length, strides = axes[reduced]
    count = _partial_count(length, longest)
    steps, left_over = divmod(length, count)
    shape = tuple(count + left_over if i == reduced else a.length for i, a in enumerate(axes))
    (memory,) = launcher.backend.allocate([(shape, INT32 if formula.integers else FLOAT32)])
    partials = Strided(memory, 0, row_major(shape))

    formula, types = formula._replace(scale=1.0), [_type(memory.dtype), *types[1:]]
    axes = [Axis(n, (s, *own[1:])) for (n, own), s in zip(axes, partials.strides, strict=True)]
    axes[reduced] = axes[reduced]._replace(length=count)
    loop = Axis(steps, tuple(count * stride for stride in strides))
    _run(launcher, formula, merged(axes), loop, [partials, *operands[1:]], types)
    if left_over:
        axes[reduced] = axes[reduced]._replace(length=left_over)
        rest = [
            x._replace(offset=x.offset + steps * stride)
            for x, stride in zip(operands, loop.strides, strict=True)
        ]
        rest[0] = partials._replace(offset=count * partials.strides[reduced])
        _run(launcher, formula, merged(axes), _NO_LOOP, rest, types)
    return partials


def _access(type_: int, offset: int, strides: Shape) -> int:
    *outer, last, loop = strides
    if last == 0:
        return _REPEATED
    aligned = last == 1 and not any(n % 4 for n in (offset, loop, *outer))
    return _ONE_QUAD if aligned and type_ in (_type(FLOAT32), _type(INT32)) else _SCATTERED


def _fields(values: Sequence[int]) -> int:
    return sum(value << 4 * operand for operand, value in enumerate(values))


def _run(
    launcher: Launcher,
    formula: Formula,
    all_axes: list[Axis],
    loop: Axis,
    operands: list[Strided],
    types: list[int],
) -> None:
    size, memories = launcher.workgroup_size, [operand.memory for operand in operands]
    rank = _RANK if len(all_axes) > 2 else max(1, len(all_axes))
    per_invocation = max(1, (128 if launcher.software else 2) // loop.length)
    loops = loop.length > 1
    for axes, offsets in at_rank(all_axes, [operand.offset for operand in operands], _RANK):
        strides = list(zip(*(axis.strides for axis in (*axes, loop)), strict=True))
        for box in launcher.boxes([*axes, loop], memories, offsets):
            *shape, steps = box.shape
            accesses = [*map(_access, types, box.offsets, strides)]
            quads = prod(shape[:-1]) * -(-shape[-1] // 4)
            constants = (size, formula.function, formula.integers, formula.reduction * loops, loops)
            words = [quads, per_invocation, *shape[1:], steps, float_bits(formula.scale)]
            words += chain(box.offsets, *(axis.strides for axis in axes))
            words += [box.corner[-1] > 0, *loop.strides[1:]]
            launcher.dispatch(
                "elementwise",
                (*constants, rank, _fields(types), _fields(accesses)),
                box,
                -(-quads // (size * per_invocation)),
                words,
                32 * quads * steps * box.seconds_per_byte,  # one to four operands move whole
                "elementwise, strided" if max(axes[-1].strides) > 1 else None,
            )
