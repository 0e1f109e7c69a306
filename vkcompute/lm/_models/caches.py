"""Where tokens stand, and what a block remembers of the earlier ones.

In a batch, shorter prompts are padded on the left, so all sequences take each *step* together. A
token's *position* is its step less that padding.
"""

from typing import Any, NamedTuple

import numpy as np

from ... import Array, Compute, nn, ops
from ..._array.decoding import attend_to_cache

PIECE = 256  # the most tokens of a sequence that join a cache at once


class Positions(NamedTuple):
    """It is worked out on the host. Without a cache, one row serves the whole batch."""

    indices: Any  # (batch, length). Padding has 0.
    rotary: dict[str, Any]  # by the type of layer, as (batch, length, 2, pairs)
    query_scale: Any = None  # (batch, length, 1, 1)
    # The rest is for tokens that join a cache.
    is_token: Any = None  # (batch, length, 1), if some are padding
    spans: Any = None  # for one token: each sequence's first step, and this one
    visible: Any = None  # for several: by window, their slots and the mask of the keys


class Scoring(NamedTuple):
    """How one layer attends."""

    scale: float
    window: int | None = None  # how many of the latest tokens a query sees
    softcap: float | None = None
    layer_type: str | None = None  # which picks its rotary positions, if it has any


def _rotated(x: Array, table: Array | None) -> Array:
    if table is None:
        return x
    cos, sin, size = table[:, :, :1], table[:, :, 1:], 2 * table.shape[3]
    if size == x.shape[3]:
        return nn.rope(x, cos, sin)
    return ops.concatenate([nn.rope(x[..., :size], cos, sin), x[..., size:]], 3)


class KeyValues:
    """Those of whole sequences, as in training. With `is_shared` they are kept for later layers."""

    def __init__(self, is_shared: bool = False) -> None:
        self._is_shared = is_shared

    def attend(
        self, q: Array, k: Any, v: Any, positions: Positions, scoring: Scoring, dropout_p: float
    ) -> Array:
        """From (batch, length, heads, head size) to (batch, length, width).

        A layer that shares an earlier one's keys and values has None for its own.
        """
        table = positions.rotary.get(scoring.layer_type or "")
        q = _rotated(q, table).swapaxes(1, 2)
        if k is not None:
            k, v = _rotated(k, table).swapaxes(1, 2), v.swapaxes(1, 2)
        k, v, visibility = self._seen(k, v, positions, scoring.window)
        heads = nn.scaled_dot_product_attention(
            q, k, v, dropout_p=dropout_p, scale=scoring.scale, softcap=scoring.softcap, **visibility
        )
        return heads.swapaxes(1, 2).reshape(q.shape[0], q.shape[2], -1)

    def _seen(self, k: Any, v: Any, positions: Positions, window: int | None) -> Any:
        if k is None:
            k, v = self._shared
        elif self._is_shared:
            self._shared: tuple[Array, Array] = k, v
        return k, v, dict(is_causal=True, window=window)


class KeyValueCache(KeyValues):
    """With a window, it is a ring: a new token takes the slot of one that is out of sight."""

    def __init__(
        self, compute: Compute, shape: tuple[int, int, int, int], window: int | None
    ) -> None:
        """The shape is (batch, key heads, steps, head size)."""
        batch, heads, steps, self._size = shape
        self.window, self.capacity = window or 0, min(steps, (window or steps) + PIECE - 1)
        padded = batch, heads, self.capacity, -(-self._size // 4) * 4
        self._arrays = compute.zeros(padded), compute.zeros(padded)

    def take_over(self, smaller: "KeyValueCache") -> None:
        for new, old in zip(self._arrays, smaller._arrays, strict=True):
            new[:, :, : smaller.capacity] = old

    def can_go_back(self, steps_taken: int) -> bool:
        return steps_taken <= self.capacity

    def visible(self, steps: Any, padding: Any) -> tuple[Any, Any]:
        """The slots of these steps, and which of the filled slots each sees."""
        slots = np.arange(min(steps[-1] + 1, self.capacity))
        held = steps[-1] - (steps[-1] - slots) % self.capacity
        ages = steps[:, None] - held
        is_seen = (ages >= 0) & (ages < (self.window or self.capacity))
        is_seen = is_seen & (held >= padding[:, None, None, None])
        return steps % self.capacity, np.where(is_seen, np.float32(0), np.float32(-np.inf))

    def attend(
        self, q: Array, k: Any, v: Any, positions: Positions, scoring: Scoring, dropout_p: float
    ) -> Array:
        if positions.spans is None:
            return super().attend(q, k, v, positions, scoring, dropout_p)
        table = positions.rotary.get(scoring.layer_type or "")
        return attend_to_cache(
            (q, k, v),
            self._arrays,
            table,
            positions.spans,
            scoring.scale,
            scoring.window,
            scoring.softcap,
        )

    def _seen(self, k: Any, v: Any, positions: Positions, window: int | None) -> Any:
        slots, mask = positions.visible[self.window]
        keys, values = (x[:, :, : mask.shape[3], : self._size] for x in self._arrays)
        if k is not None:
            keys[:, :, slots], values[:, :, slots] = k, v
        return keys, values, dict(attn_mask=mask)


class RecurrentState(NamedTuple):
    """Of linear attention. It does not grow with the sequence."""

    last_inputs: Array  # of the convolution
    memory: Array  # (batch, heads, key size, value size)

    def take_over(self, other: "RecurrentState") -> None:
        self.last_inputs[...], self.memory[...] = other

    def can_go_back(self, steps_taken: int) -> bool:
        return False
