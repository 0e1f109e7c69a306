"""Reading and writing at positions that an array gives: shaders/index.comp and add-to-rows.comp.

The indices have the rank of the table, and are broadcast along its other axes. On Vulkan an index
that is out of range is skipped.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import INT32, HostArray
from .._base.tensor import Shape
from .elementwise import access, nibbles
from .loops import Axis, Slice, at_rank, axes_of, merged, slices
from .op import Operand, Strided

if TYPE_CHECKING:
    from .plan import Plan


_GATHER, _LINK, _SCATTER, _SCATTER_ADD = range(4)
# Linking compares every index with every other.
_LINKED_AT_ONCE = 1024
_MOST_POSITIONS = 2**20  # of add-to-rows.comp, which walks a list of one in 256 of them


def _numpy_index(shape: Shape, indices: HostArray, axis: int) -> tuple[Any, ...]:
    if indices.size == indices.shape[axis]:
        return (*[slice(None)] * axis, indices.reshape(-1))
    others = np.indices([1 if i == axis else n for i, n in enumerate(shape)], sparse=True)
    return (*others[:axis], indices, *others[axis + 1 :])


def _plan(
    op: Gather | Scatter, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]
) -> None:
    """The loops are two other axes, the positions, a last axis, and the table's rows."""
    gathers, axis, indices = isinstance(op, Gather), op.axis, inputs[1]
    table = (inputs if gathers else outputs)[0]
    shape = tuple(
        indices.layout.shape[i] if i == axis else n for i, n in enumerate(table.layout.shape)
    )
    operands = [x.over(table.layout.shape if x is table else shape) for x in (outputs[0], *inputs)]
    others = axes_of(shape, operands)
    count, strides = others.pop(axis)
    table_at = 1 if gathers else 0  # among the operands
    positions = Axis(count, tuple(0 if i == table_at else s for i, s in enumerate(strides)))
    row_strides = tuple(s if i == table_at else 0 for i, s in enumerate(strides))
    rows = Axis(table.layout.shape[axis], row_strides)
    # Four neighbours share an invocation if they share an index.
    has_last = any(n > 1 for n in shape[axis + 1 :])
    others = merged(others)
    last = others.pop() if has_last and not others[-1].strides[2] else Axis(1, (0, 0, 0))
    for outer, offsets in at_rank(others, [x.offset for x in operands], 2):
        axes = [*outer, positions, last, rows]
        sums_rows = isinstance(op, Scatter) and op.adds and not op.unique
        if sums_rows and outer[0].length * outer[1].length == 1 and not operands[0].type.is_integer:
            _add_to_rows(plan, axes[2:], operands, offsets)
            continue
        longest = [] if isinstance(op, Gather) else _longest_for_links(plan, outer, op.unique)
        for part in slices(plan, axes, operands, offsets, longest, cuttable=5, touches_little=True):
            if isinstance(op, Gather):
                _dispatch(plan, _GATHER, axes, part, operands, None)
            else:
                links = _link(plan, axes, part, operands, op.unique)
                _dispatch(plan, _SCATTER_ADD if op.adds else _SCATTER, axes, part, operands, links)


def _add_to_rows(
    plan: Plan, axes: list[Axis], operands: list[Strided], offsets: Sequence[int]
) -> None:
    """An embedding's gradient: three dispatches for as many positions as scratch memory takes."""
    size, words = plan.workgroup_size, plan.gpu.largest_binding // 4
    width = min(axes[1].length, words)
    longest = [min(_MOST_POSITIONS, words // max(3, width)), width, words]
    for part in slices(plan, axes, operands, offsets, longest, cuttable=3):
        count, width, rows = part.shape
        shapes = {"latest": (rows,), "links": (count, 3), "partials": (count, width)}
        scratch = [plan.whole(plan.allocate(x, INT32, name))[0] for name, x in shapes.items()]
        plan.fill(scratch[0], 0)
        own = [count, width, part.corner[2], rows, 0, 0, 0, *part.offsets, 0]
        own += [stride for axis in axes for stride in (*axis.strides, 0)]
        types, vec4s = nibbles(x.type.code for x in operands), count * -(-width // 4)
        accesses = nibbles(
            access(x.type, part.offsets[i], *(axes[axis].strides[i] for axis in (1, 0, 2)))
            for i, x in enumerate(operands[:2])
        )
        for stage, (items, traffic) in enumerate([(count, 1024), (vec4s, 48), (vec4s, 48)]):
            constants, regions = (size, stage, types, accesses), [*part.regions, None, *scratch]
            plan.dispatch(
                "add-to-rows", constants, regions, -(-items // size), own, traffic=items * traffic
            )


def _longest_for_links(plan: Plan, outer: Sequence[Axis], unique: bool) -> list[float]:
    """The links of a slice must fit in one binding."""
    words = plan.gpu.largest_binding // 4
    first, second = (axis.length if axis.strides[2] else 1 for axis in outer)
    count = words if unique else min(_LINKED_AT_ONCE, words)
    if first * second == 1:
        return [inf, inf, count]
    second = min(second, words // count)
    return [words // count // second, second if outer[1].strides[2] else inf, count]


def _link(
    plan: Plan, axes: list[Axis], part: Slice, operands: list[Strided], unique: bool
) -> Operand:
    lines = (n if axis.strides[2] else 1 for n, axis in zip(part.shape[:2], axes, strict=False))
    links = plan.allocate((*lines, part.shape[2]), INT32, "links")
    if unique or part.shape[2] == 1:  # as for one token of a key-value cache
        plan.fill(plan.whole(links)[0], 0)
        return links
    regions = [*plan.whole(links), *part.regions[1:]]
    own = part._replace(shape=(*links.layout.shape, 1, 1), regions=regions)
    _dispatch(plan, _LINK, axes, own, operands, links)
    return links


def _dispatch(
    plan: Plan,
    mode: int,
    axes: list[Axis],
    part: Slice,
    operands: list[Strided],
    links: Operand | None,
) -> None:
    size, (*outer, count, width, rows) = plan.workgroup_size, part.shape
    vec4s = prod(outer) * count * -(-width // 4)
    link_strides = (0, 0, 0) if links is None else links.layout.strides
    accesses = nibbles(
        access(
            x.type, offset, axes[3].strides[i], *(axis.strides[i] for axis in (*axes[:3], axes[4]))
        )
        for i, (x, offset) in enumerate(zip(operands[:2], part.offsets, strict=False))
    )
    words = [vec4s, outer[1], count, width, part.corner[4], rows, 0, *part.offsets, 0]
    for axis, link_stride in zip(axes, (*link_strides, 0, 0), strict=True):
        words += [*axis.strides, link_stride]
    constants = (
        size,
        mode,
        operands[0].type.is_integer,
        nibbles(x.type.code for x in operands),
        accesses,
    )
    regions = [*part.regions, links and plan.whole(links)[0]]
    traffic = vec4s * (4 * count if mode == _LINK else 48)
    plan.dispatch("index", constants, regions, -(-vec4s // size), words, traffic=traffic)


class Gather(NamedTuple):
    """output[..., i, ...] = table[..., indices[..., i, ...], ...], from inputs (table, indices)."""

    axis: int

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        _plan(self, plan, outputs, inputs)

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        table, indices = inputs
        outputs[0][...] = table[_numpy_index(table.shape, indices, self.axis)]


class Scatter(NamedTuple):
    """The reverse of `Gather`, into a table, from inputs (values, indices).

    Of equal indices the last one counts or, with `adds`, all are added in their order. With
    `unique`, the caller knows that there are none.
    """

    axis: int
    adds: bool = False
    unique: bool = False

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        _plan(self, plan, outputs, inputs)

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        (table,), (values, indices) = outputs, inputs
        index = _numpy_index(table.shape, indices, self.axis)
        with np.errstate(all="ignore"):
            if self.adds:
                np.add.at(table, index, values)
            else:
                table[index] = values


class FirstEqual(NamedTuple):
    """For each of a list of int32 indices, the first position that has the same one.

    The second output has the indices, with −1 in the place of each repeat.
    """

    @staticmethod
    def fits(count: int, largest_binding: int) -> bool:
        return 32 * count <= largest_binding

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        count, size = inputs[0].layout.size, plan.workgroup_size
        bits = count.bit_length() + 1  # The hash table is at most half full.
        operands = inputs[0], plan.allocate((1 << bits, 2), INT32), *outputs
        regions = [plan.whole(x)[0] for x in operands]
        plan.fill(regions[1], 0)
        for looks_up in (False, True):
            groups, words = -(-count // size), [count, bits]
            plan.dispatch(
                "first-equal", (size, looks_up), regions, groups, words, traffic=128 * count
            )

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        _, firsts, places = np.unique(inputs[0], return_index=True, return_inverse=True)
        outputs[0][...] = firsts[places]
        outputs[1][...] = np.where(outputs[0] == np.arange(len(places)), inputs[0], -1)
