"""Attention as products and a softmax, for a block of queries at a time."""

from collections.abc import Iterator, Sequence
from math import inf
from typing import Any, NamedTuple

from .._array.arithmetic import ADD, MULTIPLY, SUBTRACT, WHERE, add_into
from .._array.array import Array, backend_of, tensor_of, wrap
from .._array.autograd import record_jointly
from .._array.backward import summed_to
from .._array.functions import TANH, TANH_GRADIENT
from .._array.matmul import multiply_into, product
from .._array.modes import no_grad
from .._array.operands import activation_type, apply, computed, store, with_rows
from .._base.dtypes import FLOAT32, ElementType
from .._base.tensor import Shape, empty, iota
from .._kernels.attention import QUERY_BLOCK, Attend
from .._kernels.matmul import Matmul
from .._kernels.random import NOISE_STEP
from .._kernels.rows import Softmax, SoftmaxGradient
from ._random import dropout_factors


def _like(x: Array, shape: Shape, type_: ElementType) -> Array:
    """A new array whose axes lie in x's order, so that joining its heads needs no copy."""
    strides = tensor_of(x).layout.strides
    order = [*sorted(range(x.ndim - 1), key=lambda axis: -strides[axis]), x.ndim - 1]
    result = wrap(empty(backend_of(x), tuple(shape[axis] for axis in order), type_))
    return result.transpose([*map(order.index, range(x.ndim))])


class _Block(NamedTuple):
    queries: slice
    keys: slice  # that they can see


def _part_of(mask: Array, block: _Block) -> Array:
    rows, columns = (
        part if n > 1 else slice(None) for part, n in zip(block, mask.shape[-2:], strict=True)
    )
    return mask[..., rows, columns]


class _InBlocks(NamedTuple):
    """Its operands have the axes (..., key heads, heads in a group, positions, features)."""

    op: Attend
    gradient_types: Sequence[ElementType]  # of q, k and v

    @property
    def _factor_type(self) -> ElementType:
        return self.op.rounding or FLOAT32

    def _blocks(self, q: Array, k: Array) -> Iterator[_Block]:
        """The last comes first, since it sees the most keys. Keys start at a whole vec4."""
        # Shorter blocks skip more of the hidden keys, which pays on a processor.
        is_halved = backend_of(q).info is None and not self.op.later and not self.op.dropout_p
        size = QUERY_BLOCK // 2 if is_halved else QUERY_BLOCK
        for start in reversed(range(0, q.shape[-2], size)):
            stop = min(start + size, q.shape[-2])
            keys = self.op.visible_keys(range(start, stop), k.shape[-2])
            yield _Block(slice(start, stop), slice(min(keys.start, keys.stop - 1) & ~3, keys.stop))

    def _scores(self, block: _Block, q: Array, k: Array) -> Array:
        """With a soft cap they are the tanh, which is yet to be multiplied by the cap."""
        op, pair = self.op, (q[..., block.queries, :], k[..., block.keys, :].swapaxes(-1, -2))
        scores = product(*pair, scale=op.scale / (op.softcap or 1), rounding=op.rounding)
        return scores if op.softcap is None else apply(TANH, scores)

    def _probabilities(self, block: _Block, scores: Array, mask: Array | None) -> Array:
        op, backend, (rows, columns) = self.op, backend_of(scores), scores.shape[-2:]
        own = None if mask is None else with_rows(_part_of(mask, block))
        shift = block.queries.start - block.keys.start  # the first query's own key
        if shift + rows - 1 > op.earlier:
            queries = wrap(iota(backend, (rows, 1), (1, 0), shift))
            keys = wrap(iota(backend, (columns,), (1,)))
            is_seen = apply(SUBTRACT, queries, keys, integers=True) <= op.earlier
            window = apply(WHERE, is_seen, 0.0, -inf)
            own = window if own is None else apply(ADD, own, window)
        counts = wrap(iota(backend, (rows, 1), (1, 0), 1 + shift + op.later))
        visible = counts if 1 + shift + op.later < columns else None
        scores = scores if op.softcap is None else apply(MULTIPLY, scores, op.softcap)
        softmax = Softmax(allows_empty=True)
        return computed(softmax, scores.shape, scores, own, visible, type_=self._factor_type)

    def _dropped(self, block: _Block, key: Any, *terms: Array) -> Sequence[Array]:
        if not self.op.dropout_p:
            return terms
        stream = block.queries.start // QUERY_BLOCK * NOISE_STEP % 2**31  # as in attention.glsl
        own = key + stream if isinstance(key, Array) else (key + stream + 2**31) % 2**32 - 2**31
        factors = dropout_factors(terms[0], self.op.dropout_p, own)
        return [apply(MULTIPLY, term, factors) for term in terms]

    def forward(self, q: Array, k: Array, v: Array, mask: Array | None, key: Any) -> Array:
        result = _like(q, (*q.shape[:-1], v.shape[-1]), self._factor_type)
        for block in self._blocks(q, k):
            weights = self._probabilities(block, self._scores(block, q, k), mask)
            (weights,) = self._dropped(block, key, weights)
            target, values = result[..., block.queries, :], v[..., block.keys, :]
            multiply_into(Matmul(rounding=self.op.rounding), target, weights, values)
            del weights
        return result

    def backward(
        self, g: Array, wanted: Sequence[bool], q: Array, k: Array, v: Array, mask: Any, key: Any
    ) -> list[Any]:
        blocks = [*self._blocks(q, k)]
        # Several blocks add to the gradients of keys and values, which takes float32.
        types = (
            self.gradient_types if len(blocks) == 1 else (self.gradient_types[0], FLOAT32, FLOAT32)
        )
        dq, dk, dv = (
            _like(x, x.shape, type_) if is_wanted else None
            for x, type_, is_wanted in zip((q, k, v), types, wanted, strict=False)
        )
        d_mask = wrap(backend_of(q).zeros(mask.shape)) if wanted[3] else None
        adds = blocks[0].keys != slice(0, k.shape[-2])  # Otherwise the first block sets them all.
        for total in (dk, dv) if adds else ():
            if total is not None:
                store(tensor_of(total), 0.0)
        for block in blocks:
            self._add_gradients(block, g, (q, k, v, mask, key), (dq, dk, dv, d_mask), adds)
            adds = True
        return [dq, dk, dv, d_mask]

    def _add_gradients(self, block: _Block, g: Array, inputs: Any, totals: Any, adds: bool) -> None:
        (q, k, v, mask, key), (dq, dk, dv, d_mask), op = inputs, totals, self.op
        scores = self._scores(block, q, k)
        p, capped = self._probabilities(block, scores, mask), scores if op.softcap else None
        del scores
        q, g = q[..., block.queries, :], g[..., block.queries, :]
        dp = product(g, v[..., block.keys, :].swapaxes(-1, -2), rounding=op.rounding)
        weights, dp = self._dropped(block, key, p, dp)
        type_ = self._factor_type if d_mask is None and capped is None else FLOAT32
        ds = computed(SoftmaxGradient(), p.shape, p, dp, type_=type_)
        del p, dp
        if d_mask is not None:
            part = _part_of(d_mask, block)
            add_into(part, summed_to(ds, part.shape))
        ds = ds if capped is None else apply(TANH_GRADIENT, ds, capped)
        if dq is not None:
            to_queries = Matmul(op.scale, rounding=op.rounding)
            multiply_into(to_queries, dq[..., block.queries, :], ds, k[..., block.keys, :])
        for total, a, b, scale in ((dk, ds, q, op.scale), (dv, weights, g, 1.0)):
            if total is not None:  # One product also sums over the heads of a group.
                a, b = (x.reshape(*x.shape[:-3], 1, -1, x.shape[-1]) for x in (a, b))
                target = total[..., block.keys, :]
                multiply_into(Matmul(scale, adds, op.rounding), target, a.swapaxes(-1, -2), b)


def attend_in_blocks(
    op: Attend, q: Array, k: Array, v: Array, mask: Array | None, noise: Any
) -> Array:
    def grouped(x: Array) -> Array:
        groups = min(x.shape[-3], k.shape[-3])
        return x.reshape(*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:])

    blocks = _InBlocks(op, [*map(activation_type, (q, k, v))])
    inputs = grouped(q), grouped(k), grouped(v), None if mask is None else grouped(mask)
    with no_grad():
        result = wrap(tensor_of(blocks.forward(*inputs, noise)))
    return record_jointly(result, inputs, blocks.backward, *inputs, noise)
