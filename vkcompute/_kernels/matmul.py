"""Matrix products. matmul_kernels.py has the kernels to choose from."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import chain, pairwise
from math import inf, prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import FLOAT32, INT32, NUMBER, ElementType, HostArray, widened
from .._base.tensor import Shape, strided
from . import matmul_kernels as kernels
from .elementwise import COPY, Elementwise, nibbles, plan_elementwise
from .loops import Slice, at_rank, axes_of, merged, slices
from .matmul_cpu import multiply_on_cpu
from .matmul_kernels import AS_FLOAT32, Tiling
from .nf4 import Quantized
from .op import Operand, Strided, absent, float_bits
from .tuning import Choice

if TYPE_CHECKING:
    from .plan import Plan, Region


# As in shaders/include/matmul.glsl.
_NOWHERE, _ALONG_INNER, _ALONG_OUTER = range(3)
_TARGET, _A, _B, _BIAS, _LOW_A, _LOW_B, _RESIDUAL = range(7)
TERM, GATE, ROW_GROUPS, INNER_GROUPS = range(4)
# The last loops, which follow those of the batch, and the two that each operand steps along.
_ROWS, _COLUMNS, _INNER, _RANK = range(-4, 0)
_AXES = {
    _TARGET: (_ROWS, _COLUMNS),
    _A: (_ROWS, _INNER),
    _B: (_INNER, _COLUMNS),
    _BIAS: (_ROWS, _COLUMNS),
    _LOW_A: (_ROWS, _RANK),
    _LOW_B: (_RANK, _COLUMNS),
    _RESIDUAL: (_ROWS, _COLUMNS),
}
_OUTER_AND_INNER = {_A: _AXES[_A], _B: (_COLUMNS, _INNER), _BIAS: _AXES[_BIAS]}
_OUTER_AND_INNER |= {_LOW_A: _AXES[_LOW_A], _LOW_B: (_COLUMNS, _RANK)}

_FEW_ROWS, _SHORT, _NARROW, _ENOUGH_TILES = 4, 32, 32, 64
# A product with few results, such as a weight's gradient, is split along its inner axis until it
# has about this many large tiles. Matrix units finish a tile too soon for as many parts to pay.
_TILES_AFTER_A_SPLIT, _TILES_AFTER_A_SPLIT_ON_UNITS = 256, 128
_SHORTEST_PART, _MOST_PARTS = 256, 32  # One pass of the elementwise shader adds up that many.
_PARTS_WORTH_A_COPY = 8  # of a bias, a residual or the sum so far


class Matmul(NamedTuple):
    """output = scale · (a @ b + low_a @ low_b) + bias + residual. It sums in float32.

    The inputs are (a, b, bias, low_a, low_b, residual), of which the last four may be None or left
    out. The low-rank pair are matrices, and the residual has the output's strides. All four factors
    are first rounded to `rounding`, but for nf4 weights in the kernel for few rows.

    Integers in the place of the bias are a label for each row. Rows from the first negative one on
    are not needed, and their product may be left 0.

    With `adds`, the output's own values are the residual. With `ignores_batch`, a matrix's result
    has the same bits however many others are beside it.

    `role` gives the bias another job. As a GATE, its silu multiplies the product. For the other
    two it holds whole int32 offsets, at each of which a group ends. With ROW_GROUPS each group of
    a's rows has its own matrix in b. With INNER_GROUPS each group of the inner axis has its own
    matrix in the output.
    """

    scale: float = 1.0
    adds: bool = False
    rounding: ElementType | None = None
    ignores_batch: bool = False
    role: int = TERM

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Any]) -> None:
        if self.role in (ROW_GROUPS, INNER_GROUPS):
            return _plan_groups(plan, self, *outputs, *inputs)
        shape, operands = _loops([*outputs, *inputs, *[None] * 4][:7])
        kernel = _kernel_for(plan, self, shape, operands)
        parts = _part_count(plan, self, kernel, shape, operands)
        if parts > 1 or _needs_wide_sums(plan, kernel, shape, operands):
            return _plan_in_parts(plan, self, shape, operands, parts)
        return _multiply(plan, self, shape, operands)

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        given: list[Any] = [*inputs, None, None, None, None]
        (target,), (a, b, bias, low_a, low_b, residual) = outputs, given[:6]
        result = (
            widened(target) if self.adds or target.itemsize == 4 else np.empty(target.shape, "f4")
        )
        with np.errstate(all="ignore"):
            if self.role in (ROW_GROUPS, INNER_GROUPS):
                self._groups_on_cpu(result, a, b, bias)
            elif bias is not None and bias.dtype.kind == "i":
                count = np.count_nonzero(np.broadcast_to(bias, (len(a), 1)) >= 0)
                if count:
                    self._multiply(result[:count], a[:count], b, self.adds)
                if not self.adds:
                    result[count:] = 0
            else:
                self._multiply(result, a, b, self.adds)
            if low_a is not None:
                self._multiply(result, low_a, low_b, adds=True)
            if self.role == GATE:
                result *= (gate := widened(bias)) / (1 + np.exp(-gate))
            elif bias is not None and bias.dtype.kind != "i":
                result += bias
            if residual is not None:
                result += residual
            if result is not target:
                target[...] = result

    def _multiply(self, result: HostArray, a: HostArray, b: Any, adds: bool) -> None:
        multiply_on_cpu(result, a, b, self.scale, adds, self.rounding)

    def _groups_on_cpu(self, result: HostArray, a: HostArray, b: Any, offsets: HostArray) -> None:
        for group, (start, end) in enumerate(pairwise([0, *offsets.tolist()])):
            if start == end and self.role == INNER_GROUPS:
                result[group] = 0
            elif self.role == INNER_GROUPS:
                self._multiply(result[group], a[:, start:end], b[start:end], adds=False)
            elif start < end:
                own = b.matrix(group) if type(b) is Quantized else b[group]
                self._multiply(result[start:end], a[start:end], own, adds=False)


LARGE = Choice("large product", kernels.for_large, Matmul())
SMALL = Choice("small product", kernels.for_small, Matmul())
SHORT = Choice("short product", kernels.for_short, Matmul())
NARROW = Choice("narrow product", kernels.for_narrow, Matmul())
FEW = Choice("product of few rows", kernels.for_few_rows, Matmul())
ONE_ROW = Choice("product of one row", kernels.for_one_row, Matmul())
FEW_OF_NF4 = Choice("nf4 product of few rows", kernels.for_few_rows_of_nf4)
# By the name of the factors' type.
IN_16_BITS = {
    dtype: Choice(f"{dtype} product", partial(kernels.for_16_bits, dtype), Matmul())
    for dtype in ("float16", "bfloat16")
}
NARROW_IN_16_BITS = {
    dtype: Choice(f"narrow {dtype} product", partial(kernels.for_narrow_16_bits, dtype), Matmul())
    for dtype in IN_16_BITS
}


def _loops(given: Sequence[Any]) -> tuple[Shape, list[Strided]]:
    """The batch's axes, then rows, columns, inner and rank, with each operand's strides."""
    *batch, rows, columns = given[_TARGET].layout.shape
    rank = given[_LOW_A].layout.shape[-1] if given[_LOW_A] else 1
    shape, operands = (*batch, rows, columns, given[_A].layout.shape[-1], rank), []
    for operand, axes in zip(given, _AXES.values(), strict=True):
        if operand is None:
            operands.append(absent(len(shape)))
            continue
        x = operand.over((*batch, *(shape[axis] for axis in axes)))
        own = dict(zip(axes, x.strides[-2:], strict=True))
        last = (own.get(axis, 0) for axis in (_ROWS, _COLUMNS, _INNER, _RANK))
        operands.append(x._replace(strides=(*x.strides[:-2], *last)))
    return shape, operands


def _units_type(op: Matmul, operands: Sequence[Strided]) -> str | None:
    """The 16-bit type in which the product is exact, if there is one."""
    factors = [operands[i].type for i in (_A, _B, _LOW_A, _LOW_B) if operands[i].has_memory]
    types = {op.rounding} if op.rounding else {x for x in factors if x.block_elements == 1}
    return types.pop().dtype.name if len(types) == 1 and FLOAT32 not in types else None


def _for_plain_rows(op: Matmul, shape: Shape, operands: Sequence[Strided]) -> Choice[Tiling] | None:
    """The kernels for a weight whose rows lie in whole pieces of eight, as a linear layer's do."""
    a, b = operands[_A], operands[_B]
    starts = b.offset, *b.strides[:_INNER]
    if b.strides[_INNER] != 1 or any(n % 8 for n in (shape[_INNER], *starts)):
        return None
    if b.type.block_elements > 1:
        return FEW_OF_NF4
    is_plain = a.type is FLOAT32 and a.strides[_INNER] == 1 and op.role != INNER_GROUPS
    return ONE_ROW if is_plain and not op.rounding and shape[_INNER] % 16 == 0 else None


def _kernel_for(plan: Plan, op: Matmul, shape: Shape, operands: Sequence[Strided]) -> Tiling:
    rows, columns, choose = shape[_ROWS], shape[_COLUMNS], plan.gpu.tuning.choose
    if op.role == ROW_GROUPS:
        rows = -(-rows // prod(shape[:_ROWS]))  # of an average group
    if rows <= (1 if plan.software else _FEW_ROWS):
        if (choice := _for_plain_rows(op, shape, operands)) is not None:
            kernel = choose(choice)
            if kernel is not AS_FLOAT32 and not _may_be_cut(plan, kernel, shape, operands):
                return kernel
        # A software driver unpacks nf4 quickly only if all its lanes have work.
        return choose(SMALL if plan.software and operands[_B].type.block_elements > 1 else FEW)
    if (dtype := _units_type(op, operands)) is not None:
        choices = IN_16_BITS if min(rows, columns) > _NARROW else NARROW_IN_16_BITS
        if (kernel := choose(choices[dtype])) is not AS_FLOAT32:
            return kernel
    if columns <= _NARROW < rows:
        return choose(NARROW)
    if plan.software:
        return choose(LARGE if rows > 16 else SHORT if rows > _FEW_ROWS else SMALL)
    if rows <= _SHORT:
        return choose(SHORT)
    tiles = choose(LARGE).tiles(shape[_ROWS:_RANK] if op.ignores_batch else shape[:_RANK])
    return choose(LARGE if min(rows, columns) > 64 and tiles >= _ENOUGH_TILES else SMALL)


def _may_be_cut(plan: Plan, kernel: Tiling, shape: Shape, operands: Sequence[Strided]) -> bool:
    """Whether its inner axis may take several dispatches."""
    is_large = any(plan.capacity(operands[i], shape) < inf for i in (_A, _B))
    return is_large or shape[_INNER] > kernel.longest_inner


def _needs_wide_sums(plan: Plan, kernel: Tiling, shape: Shape, operands: Sequence[Strided]) -> bool:
    """A 16-bit target cannot hold the sums from one dispatch to the next."""
    return operands[_TARGET].type is not FLOAT32 and _may_be_cut(plan, kernel, shape, operands)


def _is_term(op: Matmul, bias: ElementType) -> bool:
    """Such a bias is added once. Any other goes with each part of the inner axis."""
    return op.role == TERM and bias.is_shader_float


def _terms(op: Matmul, operands: Sequence[Strided]) -> list[Strided]:
    bias, residual = operands[_BIAS], operands[_TARGET if op.adds else _RESIDUAL]
    terms = [bias] if _is_term(op, bias.type) else []
    return [*terms, residual] if residual.has_memory else terms


def _plan_groups(
    plan: Plan, op: Matmul, target: Operand, a: Operand, b: Operand, offsets: Operand
) -> None:
    """The groups are a batch, along which the operands that they share do not move."""
    groups, whole = offsets.layout.size, target.layout.shape
    stack = target._replace(layout=target.layout.broadcast((groups, *whole[-2:])))
    ends = offsets._replace(layout=strided((groups, 1, 1), (1, 0, 0), 0, INT32))
    shape, operands = _loops([stack, a, b, ends, None, None, None])
    if _needs_wide_sums(plan, _kernel_for(plan, op, shape, operands), shape, operands):
        sums = plan.allocate(whole, FLOAT32, "partial products")
        _plan_groups(plan, op, sums, a, b, offsets)
        plan_elementwise(Elementwise(COPY), plan, whole, [x.over(whole) for x in (target, sums)])
    else:
        _multiply(plan, op, shape, operands, plan.whole(offsets)[0])


def _part_count(
    plan: Plan, op: Matmul, kernel: Tiling, shape: Shape, operands: Sequence[Strided]
) -> int:
    *batch, rows, columns, inner, _ = shape
    if plan.software or op.ignores_batch or prod(batch) > 1 or rows <= _FEW_ROWS:
        return 1
    if kernel.is_on_units:
        wanted = _TILES_AFTER_A_SPLIT_ON_UNITS // kernel.tiles(shape[:_RANK])
        if kernel.has_layers and wanted <= 2:  # Those are a split already.
            return 1
    else:
        wanted = _TILES_AFTER_A_SPLIT // (-(-rows // 128) * -(-columns // 128))
    parts, terms = min(wanted, inner // _SHORTEST_PART), len(_terms(op, operands))
    if parts < (_PARTS_WORTH_A_COPY if terms else 2):
        return 1
    return min(parts, _MOST_PARTS - 1 - terms)


def _plan_in_parts(
    plan: Plan, op: Matmul, shape: Shape, operands: Sequence[Strided], parts: int
) -> None:
    """Split-K: parts of the inner axis run side by side, and are added in a fixed order."""
    results, inner, terms = shape[:_INNER], shape[_INNER], _terms(op, operands)
    length = min(inner, -(-inner // (32 * parts)) * 32)  # Whole strips keep the loads aligned.
    whole, rest = divmod(inner, length)
    nothing, has_pair = absent(len(shape)), operands[_LOW_A].has_memory
    stack = (whole + (rest > 0) + has_pair + len(terms), *results)
    layers = plan.allocate(stack, FLOAT32, "partial products").over(stack)
    of_each_part = nothing if _is_term(op, operands[_BIAS].type) else operands[_BIAS]

    def multiply(layer: int, count: int, inner: int, a: Strided, b: Strided, start: int) -> None:
        """`count` parts of this length, from inner index `start`, into the layers from this one."""
        target = layers._replace(offset=layer * prod(results), strides=(*layers.strides, 0, 0))
        given = [target]
        for x in (a, b, of_each_part, nothing, nothing, nothing):
            step = x.strides[_INNER]
            given.append(
                x._replace(offset=x.offset + start * step, strides=(length * step, *x.strides))
            )
        _multiply(plan, op._replace(adds=False), (count, *results, inner, 1), given)

    multiply(0, whole, length, operands[_A], operands[_B], 0)
    if rest:
        multiply(whole, 1, rest, operands[_A], operands[_B], whole * length)
    if has_pair:
        pair = [
            x._replace(strides=(*x.strides[:-2], x.strides[_RANK], 0))
            for x in operands[_LOW_A:_RESIDUAL]
        ]
        multiply(whole + (rest > 0), 1, shape[_RANK], pair[0], pair[1], 0)
    for index, term in enumerate(terms, stack[0] - len(terms)):
        layer = layers._replace(offset=index * prod(results), strides=layers.strides[1:])
        own = term._replace(strides=term.strides[:_INNER])
        plan_elementwise(Elementwise(COPY), plan, results, (layer, own))
    target = operands[_TARGET]._replace(strides=(0, *operands[_TARGET].strides[:_INNER]))
    plan_elementwise(Elementwise(COPY), plan, stack, (target, layers))


def _has_vec4s(offset: int, strides: Shape, axis: int) -> bool:
    others = (stride for i, stride in enumerate(strides, -len(strides)) if i != axis)
    return strides[axis] == 1 and not any(n % 4 for n in (offset, *others))


def _vec4_axis(op: Matmul, operand: int, offset: int, strides: Shape) -> int:
    outer, inner = _OUTER_AND_INNER.get(operand, (_COLUMNS, _INNER))
    if operand in (_BIAS, _RESIDUAL):
        return _NOWHERE
    # A group may start anywhere on the axis that is grouped.
    grouped = {ROW_GROUPS: _ROWS, INNER_GROUPS: _INNER}.get(op.role)
    for axis, along in ((inner, _ALONG_INNER), (outer, _ALONG_OUTER)):
        if axis != grouped and _has_vec4s(offset, strides, axis):
            return along
    return _NOWHERE


def _multiply(
    plan: Plan, op: Matmul, shape: Shape, operands: Sequence[Strided], ends: Region | None = None
) -> None:
    kernel, all_axes = _kernel_for(plan, op, shape, operands), axes_of(shape, operands)
    longest = [inf] * 4 + [kernel.longest_inner]
    for batch, offsets in at_rank(merged(all_axes[:_ROWS]), [x.offset for x in operands], 2):
        axes = batch + all_axes[_ROWS:]
        strides = list(zip(*(axis.strides for axis in axes), strict=True))
        for part in slices(plan, axes, operands, offsets, longest, cuttable=5):
            if ends is not None:  # A group starts where the one before it ends.
                part.regions[_BIAS], part.offsets[_BIAS] = ends, part.corner[1]
            _dispatch(plan, op, kernel, part, [x.type for x in operands], strides)


def _dispatch(
    plan: Plan,
    op: Matmul,
    kernel: Tiling,
    part: Slice,
    types: list[ElementType],
    strides: list[Shape],
) -> None:
    shape, regions, offsets = part.shape, part.regions.copy(), part.offsets.copy()
    if resumes := part.corner[_INNER] > 0:  # An earlier dispatch has added the other terms.
        types[_LOW_A] = types[_LOW_B] = NUMBER
        types[_BIAS] = NUMBER if _is_term(op, types[_BIAS]) else types[_BIAS]
    if resumes or op.adds:
        for own in (types, regions, offsets):
            own[_RESIDUAL] = own[_TARGET]  # type: ignore[assignment]
    rank = 0 if types[_LOW_A] is NUMBER else shape[_RANK]
    constants = (
        kernel.workgroup_size,
        *kernel.blocks,
        nibbles([*(x.code for x in types), op.role]),
        nibbles(map(partial(_vec4_axis, op), range(7), offsets, strides)),
        (op.rounding or FLOAT32).code,
        shape[_INNER] % kernel.depth != 0 or op.role == INNER_GROUPS,
        shape[_COLUMNS] % 4 != 0,
        rank,
        *kernel.constants,
    )
    words = [*shape[1:_RANK], float_bits(op.scale), strides[_TARGET][_ROWS]]
    words += [(offsets[_RESIDUAL] - offsets[_TARGET]) % 2**32, *offsets[:_LOW_A]]
    words += [own[axis] for axis in (0, 1) for own in strides[:_LOW_A]]
    words += offsets[_LOW_A:_RESIDUAL]
    steps = {i: [strides[i][axis] for axis in axes] for i, axes in _OUTER_AND_INNER.items()}
    tiles = busy = kernel.tiles(shape[:_RANK])
    groups, rows, depth = shape[1], shape[_ROWS], shape[_INNER] + rank
    # Offsets need no strides. In their place go the rows or inner indices before this slice.
    if op.role == ROW_GROUPS:  # As `find_group` counts them.
        across, down = -(-shape[_COLUMNS] // kernel.width), rows // kernel.height + groups
        tiles, busy, steps[_BIAS] = across * down, across * min(down, rows), [part.corner[_ROWS], 0]
    elif op.role == INNER_GROUPS:
        depth, steps[_BIAS] = depth // groups + kernel.depth, [part.corner[_INNER], 0]
    words += chain(*steps.values())
    results = busy * kernel.height * kernel.width  # A tile costs as much if it is ragged.
    loads_of_b = busy * kernel.width * depth if kernel.height < 32 else 0
    plan.dispatch(
        kernel.shader,
        constants,
        regions,
        tiles,
        words,
        traffic=4 * (results + loads_of_b),
        flop=2 * results * depth,
        by_address=kernel.by_address,
    )
