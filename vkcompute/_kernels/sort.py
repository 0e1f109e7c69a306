"""The order of each row's elements: shaders/sort.comp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import INT32, HostArray
from .._base.errors import Error
from .loops import Axis, slices
from .op import Operand

if TYPE_CHECKING:
    from .plan import Plan

_WAYS = 16  # runs that a pass merges. A router's 256 experts then take two passes.
_WAYS_FOR_ONE = 256


class Argsort(NamedTuple):
    """For each row of a matrix, the positions of as many of its first elements as the output holds.

    The matrix is row-major, of float32 or int32. Equal elements keep their order, and NaN is the
    largest.
    """

    descending: bool = False

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Operand]) -> None:
        (rows, width), count = inputs[0].layout.shape, outputs[0].layout.shape[1]
        most, size = plan.gpu.largest_binding // 8, plan.workgroup_size
        if width > most:
            raise Error(f"this device sorts up to {most:,} elements in a line, not {width:,}")
        operands = [x.over(x.layout.shape) for x in (outputs[0], inputs[0])]
        axes = [Axis(rows, (count, width)), Axis(count, (1, 0)), Axis(width, (0, 1))]
        offsets, kind = [x.offset for x in operands], (operands[1].type.is_integer, self.descending)
        for part in slices(plan, axes, operands, offsets, [most // width], cuttable=1):
            own, source, before = part.shape[0], part.regions[1], (part.offsets[1], width, 1)
            for number, (length, run) in enumerate(passes := _passes(width, count)):
                if is_last := number == len(passes) - 1:
                    target, after = part.regions[0], (part.offsets[0], length, run)
                else:
                    pairs = plan.allocate((own, length, 2), INT32, ("runs", number % 2))
                    target, after = plan.whole(pairs)[0], (0, length, run)
                items = own * (length if count == 1 else before[1])
                plan.dispatch(
                    "sort",
                    (size, _WAYS, number == 0, is_last, *kind, count == 1),
                    [target, source],
                    -(-items // size),
                    [own, *after, *before],
                    traffic=16 * own * before[1] * _WAYS * before[2].bit_length(),
                )
                source, before = target, after

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[HostArray]) -> None:
        (target,), (x,) = outputs, inputs
        if self.descending and target.shape[1] == 1:
            target[:, 0] = x.argmax(1)
            return
        # With its position in the low half each key is unique, so a quick sort is stable too.
        keys = _keys(x).astype(np.int64)
        keys = (-keys if self.descending else keys) * 2**31 + np.arange(x.shape[1])
        if (count := target.shape[1]) < x.shape[1]:
            keys = np.partition(keys, count - 1, 1)[:, :count]
        target[...] = np.sort(keys, 1) & 2**31 - 1


def _keys(x: HostArray) -> Any:
    if x.dtype.kind == "i":
        return x
    sizes = np.minimum(x.view(np.int32) & 0x7FFFFFFF, 0x7F800001)
    return np.where(x < 0, -sizes, sizes)


def _passes(width: int, count: int) -> list[tuple[int, int]]:
    """After each pass, the length of a row and of its sorted runs. The last run may be shorter."""
    passes, run = list[tuple[int, int]](), 1
    while not passes or width > run:
        whole, rest = divmod(width, (_WAYS if count > 1 else _WAYS_FOR_ONE) * run)
        run = min(_WAYS * run, count)
        passes.append((width := whole * run + min(rest, run), run))
    return passes
