"""Attention that stores no scores: shaders/attention.comp and attention-cooperative.comp.

Its operands have the axes (batch, heads, positions, features), with each row in one piece. Its
results lie in memory with positions before heads, and their rows take whole vec4s. Its form on the
CPU, and for what it cannot take, is the composite in nn/_attention_in_blocks.py.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import FLOAT16, FLOAT32, NUMBER, ElementType, HostArray, named_type
from .elementwise import access, nibbles
from .matrix_units import INTEL_DRIVERS, MatrixUnits, in_order, units_for
from .op import Operand, float_bits
from .tuning import Candidate, Choice, Trial

if TYPE_CHECKING:
    from .._vulkan.description import Description
    from .plan import Plan, Region

QUERY_BLOCK = 256  # The composite takes this many at once. Dropout's numbers depend on it.
ALL_KEYS = 2**30  # as the number of keys that a query sees to one side
_RESULT, _OF_QUERIES, _OF_KEYS, _OF_VALUES = 0, 1, 2, 4
_PRODUCTS = {_RESULT: 2, _OF_QUERIES: 3, _OF_KEYS: 3, _OF_VALUES: 2, _OF_KEYS | _OF_VALUES: 4}
_TILE, _RESOLUTION = 64, 2**24
_APPLE = 14, 26  # the ids of MoltenVK and Honeykrisp, where a head above 128 spills registers


class Form(NamedTuple):
    largest_head: int  # that it fuses
    # For larger heads, the sums of keys and of values together would not fit in registers.
    largest_head_in_one_pass: int = 64
    units: MatrixUnits | None = None


def _forms(description: Description) -> dict[str, Candidate[Form]]:
    limits, largest = description.limits, 128 if description.driver_id in _APPLE else 256
    fits = min(limits.invocations, limits.workgroup_size[0]) >= 256 and limits.shared_bytes >= 2**15
    is_fused = fits and description.info.kind != "software"
    fused = {"fused": Candidate(Form(largest))} if is_fused else {}
    return fused | {"in blocks": Candidate(Form(0))}


def _forms_in_16_bits(dtype: str, description: Description) -> dict[str, Candidate[Form]]:
    found, units = {}, units_for(description, dtype)
    # A subgroup sums up to four matrices of a tile.
    if units and _TILE**2 * units.lanes <= 4 * 256 * units.m * units.n:
        # Intel's lanes have half the registers of the others'.
        form = Form(256, 64 if description.driver_id in INTEL_DRIVERS else 128, units)
        found[units.label] = Candidate(form, partial(_trials, dtype))
    return in_order(description, found, _forms(description))


class Attend(NamedTuple):
    """From (q, k, v, mask or None, dropout's key), the result and each query's statistics.

    A query sees the key at its own position, `earlier` keys before that, and `later` ones after.
    """

    scale: float
    earlier: int = ALL_KEYS
    later: int = ALL_KEYS
    softcap: float | None = None
    dropout_p: float = 0.0
    rounding: ElementType | None = None  # of the factors of its products

    def visible_keys(self, queries: range, keys: int) -> range:
        """Those that some of these queries see."""
        return range(max(0, queries.start - self.earlier), min(keys, queries.stop + self.later))

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Any]) -> None:
        _dispatch(self, plan, _RESULT, outputs, [*inputs, None, None, None, None])


class AttendGradients(NamedTuple):
    """Those of q, k and v, from the inputs of `Attend`, its outputs and the result's gradient."""

    forward: Attend

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Any]) -> None:
        along = plan.allocate(outputs[0].layout.shape[:3], FLOAT32)
        _dispatch(self.forward, plan, _OF_QUERIES, [outputs[0], along], [*inputs, None])
        most = plan.gpu.tuning.choose(_choice(self.forward.rounding)).largest_head_in_one_pass
        together = max(x.layout.shape[-1] for x in outputs) <= most
        for mode in [_OF_KEYS | _OF_VALUES] if together else [_OF_KEYS, _OF_VALUES]:
            _dispatch(self.forward, plan, mode, outputs[1:], [*inputs, along])


ATTENTION = Choice("attention", _forms)
# By the name of autocast's type.
IN_16_BITS = {
    dtype: Choice(f"{dtype} attention", partial(_forms_in_16_bits, dtype), Attend(1 / 8, later=0))
    for dtype in ("float16", "bfloat16")
}


def _choice(rounding: ElementType | None) -> Choice[Form]:
    return ATTENTION if rounding is None else IN_16_BITS[rounding.dtype.name]


def can_fuse(backend: Any, head_size: int, largest_bytes: int, op: Attend) -> bool:
    if backend.info is None or largest_bytes > backend.largest_binding:
        return False
    return bool(head_size <= backend.chosen(_choice(op.rounding)).largest_head)


def _dispatch(
    op: Attend, plan: Plan, mode: int, targets: Sequence[Operand], inputs: Sequence[Any]
) -> None:
    q, k, v, mask, key, result, statistics, g, along = inputs
    (batch, heads, queries, size), (_, groups, keys, value_size) = q.layout.shape, v.layout.shape
    strided = [x and x.over(x.layout.shape) for x in (q, k, v, g, None, result)]
    strided[4] = mask and mask.over((batch, heads, queries, keys))
    is_pushed, kept = key.layout.type is NUMBER, round((1 - op.dropout_p) * _RESOLUTION)
    units = plan.gpu.tuning.choose(_choice(op.rounding)).units
    constants = (
        *(mode, size, value_size, op.softcap is not None, kept, is_pushed),
        nibbles((x.type if x else NUMBER).code for x in strided),
        nibbles(access(x.type, x.offset, *x.strides[::-1]) if x else 0 for x in strided),
        *(x.layout.type.code for x in targets),
        (op.rounding or FLOAT32).code,
        *(units.constants if units else ()),
    )
    factor = 1 / (1 - op.dropout_p) if op.dropout_p < 1 else 0.0
    words = [heads, heads // groups, queries, keys, float_bits(op.scale), float_bits(factor), 0]
    for x in strided[:5]:
        words += (x.offset, *x.strides[:3]) if x else (0,) * 4
    words += op.earlier, op.later, float_bits(op.softcap or 0)
    bound = [*targets, q, k, v, g, mask, result, statistics, along, None if is_pushed else key]
    regions: list[Region | None] = []
    for x in bound:
        (region,) = [None] if x is None else plan.whole(x)  # `can_fuse` has seen to that.
        regions.append(region)
    owners = batch * (
        groups * -(-keys // _TILE) if mode >= _OF_KEYS else heads * -(-queries // _TILE)
    )
    seen = [op.visible_keys(range(i, i + _TILE), keys) for i in range(0, queries, _TILE)]
    tiles = sum(max(0, -(-own.stop // _TILE) - own.start // _TILE) for own in seen)
    scores = batch * heads * tiles * _TILE**2
    plan.dispatch(
        f"attention-cooperative-{units.variant}" if units else "attention",
        constants,
        regions,
        owners,
        words,
        traffic=8 * scores,
        flop=_PRODUCTS[mode] * scores * (max(_TILE, size) + max(_TILE, value_size)),
        numbers=[(key.slot, 6, True)] if is_pushed else [],
    )


def _trials(dtype: str, op: Attend) -> Iterator[Trial]:
    """One causal head of each usual size, in two ragged tiles, forward and backward."""
    for size in (64, 128):
        yield from _trials_of_a_head(named_type(dtype), op, 70, size)


def _trials_of_a_head(type_: ElementType, op: Attend, length: int, size: int) -> Iterator[Trial]:
    values = np.random.default_rng(0).standard_normal((4, 1, 1, length, size), np.float32)
    given = [*values.astype(type_.dtype)]
    q, k, v, g = (x.astype(np.float32) for x in given)

    def flipped(x: HostArray) -> HostArray:
        return x.swapaxes(2, 3)

    scores = np.where(np.tri(length, dtype=bool), q @ flipped(k) * op.scale, np.float32(-np.inf))
    weights = np.exp(scores - (largest := scores.max(3, keepdims=True)))
    weights *= (factors := 1 / weights.sum(3, keepdims=True))
    outputs = [weights @ v, np.concatenate([largest, factors], 3)]
    slopes = weights * (g @ flipped(v) - (g * outputs[0]).sum(3, keepdims=True)) * op.scale
    gradients = [slopes @ k, flipped(slopes) @ q, flipped(weights) @ g]
    outputs[0], *gradients = (x.astype(type_.dtype) for x in (outputs[0], *gradients))
    op, inputs = op._replace(rounding=type_), [*given[:3], None, 0]
    tolerance = 4e-3 if type_ is FLOAT16 else 3e-2  # The weights and the slopes are rounded too.
    yield Trial(op, inputs, outputs, tolerance)
    yield Trial(AttendGradients(op), [*inputs, *outputs, given[3]], gradients, tolerance)
