"""One new token's attention to a cache of keys and values: shaders/attention-cached.comp."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._base.dtypes import HostArray
from .._base.errors import Error
from .loops import axes_of, slices
from .op import Operand, float_bits

if TYPE_CHECKING:
    from .plan import Plan

_LARGEST_HEAD = 1024
# Older lavapipes end an invocation's loops after 65,535 turns, and it takes two for each vec4.
_MOST_VEC4S_EACH = 2**14


class AttendToCache(NamedTuple):
    """From (q, k or None, v or None, rotary or None, spans), the outputs (result, keys, values).

    q, k and v are (batch, 1, heads, size) of float32, and the result has its heads joined. The
    caches are (batch, key heads, capacity, size), with the size padded to whole vec4s, and step i
    is at slot i % capacity. They get k and v. `rotary` is (batch, 1, 2, pairs), the cosines and
    sines that turn q and k. A row of `spans` has the first step of its sequence, and this step.
    """

    scale: float
    window: int  # the most steps that it sees, up to the capacity
    softcap: float | None = None

    def plan(self, plan: Plan, outputs: Sequence[Operand], inputs: Sequence[Any]) -> None:
        (heads, size), shape = inputs[0].layout.shape[2:], outputs[1].layout.shape
        caches, group_size = [x.over(shape) for x in outputs[1:]], heads // shape[1]
        vec4s, workgroup = self.window * shape[3] // 4, plan.workgroup_size
        while plan.software and workgroup < 256 and vec4s > workgroup * _MOST_VEC4S_EACH:
            workgroup *= 2
        if size > _LARGEST_HEAD or shape[2] * shape[3] > plan.capacity(caches[0], shape):
            raise Error(f"this device cannot cache {shape[2]:,} tokens for heads of size {size:,}")
        pairs = inputs[3].layout.shape[3] if inputs[3] else 0
        constants = workgroup, size, pairs, inputs[1] is not None, self.softcap is not None
        new = [(x or inputs[0]).layout for x in inputs[:3]]
        whole = [x and plan.whole(x)[0] for x in (outputs[0], *inputs)]
        axes, offsets = axes_of(shape, caches), [x.offset for x in caches]
        for part in slices(plan, axes, caches, offsets, (), (0, 1), cuttable=2):
            words = [*part.corner[:2], part.shape[1], *(x.offset for x in new)]
            words.append(part.offsets[0] // 4)
            for axis in (0, 1):
                words += [*(x.strides[2 * axis] for x in new), caches[0].strides[axis] // 4]
            words += group_size, heads, shape[2], self.window
            words += float_bits(self.scale), float_bits(self.softcap or 0)
            groups = part.shape[0] * part.shape[1] * group_size
            regions = [whole[0], *part.regions, *whole[1:]]
            plan.dispatch(
                "attention-cached", constants, regions, groups, words, traffic=32 * groups * vec4s
            )

    def on_cpu(self, outputs: Sequence[HostArray], inputs: Sequence[Any]) -> None:
        (q, k, v, rotary, spans), (batch, _, _, size) = inputs, inputs[0].shape
        keys, values = (cache[..., :size] for cache in outputs[1:])
        capacity, step = keys.shape[2], int(spans[0, 1])
        if k is not None:
            slot = step % capacity
            keys[:, :, slot], values[:, :, slot] = _turned(k, rotary)[:, 0], v[:, 0]
        used = min(step + 1, capacity)
        queries = _turned(q, rotary).reshape(batch, keys.shape[1], -1, size)
        with np.errstate(all="ignore"):
            scores = queries @ keys[:, :, :used].swapaxes(2, 3)
            scores *= self.scale
            if self.softcap is not None:
                scores = self.softcap * np.tanh(scores / self.softcap)
            if used > self.window or spans[:, 0].any():
                ages = (step - np.arange(used)) % capacity
                is_seen = ages < (step + 1 - spans[:, :1]).clip(1, self.window)
                scores = np.where(is_seen[:, None, None], scores, np.float32(-np.inf))
            scores -= scores.max(3, keepdims=True)
            np.exp(scores, out=scores)
            sums = scores @ values[:, :, :used]
            np.divide(sums, scores.sum(3, keepdims=True), out=outputs[0].reshape(sums.shape))


def _turned(x: HostArray, rotary: HostArray | None) -> HostArray:
    if rotary is None:
        return x
    pairs, cos, sin = rotary.shape[3], rotary[:, :, :1], rotary[:, :, 1:]
    first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], 3)
