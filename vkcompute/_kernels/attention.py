"""Attention that stores no scores: shaders/attention.comp.

Its operands have the axes (batch, heads, positions, features), with each row in one piece, and its
results lie in memory with positions before heads. Its form on the CPU, and for what it cannot take,
is the composite in nn/_attention.py.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from .._base.dtypes import NUMBER, ElementType
from .elementwise import access, nibbles
from .op import Operand, float_bits
from .tuning import Candidate, Choice

if TYPE_CHECKING:
    from .._vulkan.description import Description
    from .plan import Plan, Region

QUERY_BLOCK = 256  # The composite takes this many at once. Dropout's numbers depend on it.
_RESULT, _OF_QUERIES, _OF_KEYS, _OF_VALUES = 0, 1, 2, 4
_TILE, _RESOLUTION = 64, 2**24
_APPLE = 14, 26  # the ids of MoltenVK and Honeykrisp, where a head above 128 spills registers
# For larger heads, the sums of keys and of values together would not fit in registers.
_LARGEST_HEAD_IN_ONE_PASS = 64


def _forms(description: Description) -> dict[str, Candidate[int]]:
    """Each with the largest head that it fuses."""
    limits, largest = description.limits, 128 if description.driver_id in _APPLE else 256
    fits = min(limits.invocations, limits.workgroup_size[0]) >= 256 and limits.shared_bytes >= 2**15
    fused = {"fused": Candidate(largest)} if fits and description.info.kind != "software" else {}
    return fused | {"in blocks": Candidate(0)}


# Under autocast the composite's products can use matrix units, so it may be the faster there.
ATTENTION, AUTOCAST_ATTENTION = Choice("attention", _forms), Choice("16-bit attention", _forms)


def can_fuse(
    backend: Any, head_size: int, largest_bytes: int, autocast: ElementType | None
) -> bool:
    if backend.info is None or largest_bytes > backend.largest_binding:
        return False
    return bool(head_size <= backend.tuning.choose(AUTOCAST_ATTENTION if autocast else ATTENTION))


class Attend(NamedTuple):
    """From (q, k, v, mask or None, dropout's key), the result and each query's statistics."""

    scale: float
    is_causal: bool
    dropout_p: float

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Any]) -> None:
        _dispatch(self, plan, _RESULT, outputs, [*inputs, None, None, None])


class AttendGradients(NamedTuple):
    """Those of q, k and v, from the inputs of `Attend`, its statistics, the result's gradient, and
    for each query the product of the result and that gradient.
    """

    forward: Attend

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Any]) -> None:
        _dispatch(self.forward, plan, _OF_QUERIES, outputs[:2], inputs)
        together = max(x.layout.shape[-1] for x in outputs) <= _LARGEST_HEAD_IN_ONE_PASS
        for mode in [_OF_KEYS | _OF_VALUES] if together else [_OF_KEYS, _OF_VALUES]:
            _dispatch(self.forward, plan, mode, outputs[1:], inputs)


def _dispatch(
    op: Attend, plan: Plan, mode: int, targets: Sequence[Operand], inputs: Sequence[Any]
) -> None:
    q, k, v, mask, key, statistics, g, along = inputs
    (batch, heads, queries, size), (_, groups, keys, value_size) = q.layout.shape, v.layout.shape
    strided = [x and x.over(x.layout.shape) for x in (q, k, v, g)]
    strided.append(mask and mask.over((batch, heads, queries, keys)))
    is_pushed, kept = key.layout.type is NUMBER, round((1 - op.dropout_p) * _RESOLUTION)
    constants = (
        *(mode, size, value_size, op.is_causal, kept, is_pushed),
        nibbles((x.type if x else NUMBER).code for x in strided),
        nibbles(access(x.type, x.offset, *x.strides[::-1]) if x else 0 for x in strided),
    )
    factor = 1 / (1 - op.dropout_p) if op.dropout_p < 1 else 0.0
    words = [heads, heads // groups, queries, keys, float_bits(op.scale), float_bits(factor), 0]
    words += [word for x in strided for word in ((x.offset, *x.strides[:3]) if x else (0,) * 4)]
    bound = [*targets, q, k, v, g, mask, statistics, along, None if is_pushed else key]
    regions: list[Region | None] = []
    for x in bound:
        (region,) = [None] if x is None else plan.whole(x)  # `can_fuse` has seen to that.
        regions.append(region)
    query_tiles, key_tiles = -(-queries // _TILE), -(-keys // _TILE)
    owners = batch * (groups * key_tiles if mode >= _OF_KEYS else heads * query_tiles)
    scores = batch * heads * query_tiles * key_tiles * _TILE**2
    flop = 4 * scores * (max(_TILE, size) + max(_TILE, value_size))
    numbers = [(key.slot, 6, True)] * is_pushed
    plan.dispatch(
        "attention",
        constants,
        regions,
        owners,
        words,
        traffic=4 * scores,
        flop=flop,
        numbers=numbers,
    )
