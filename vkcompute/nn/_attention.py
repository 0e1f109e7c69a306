"""Attention and rotary positions.

On a GPU, attention is one kernel that stores no scores. Elsewhere, and for what that cannot take,
it is products and a softmax for a block of queries at a time. In both forms the backward pass
computes the probabilities again, so memory is linear in the length.
"""

from collections.abc import Iterator, Sequence
from math import inf, prod
from typing import Any, NamedTuple

from .._array.arithmetic import MULTIPLY, WHERE, add_into
from .._array.array import Array, backend_of, tensor_of, wrap
from .._array.autograd import InPlace, record, record_jointly, wants_gradient
from .._array.backward import summed_to
from .._array.joining import concatenate
from .._array.matmul import multiply_into, narrowed, product
from .._array.modes import mode, no_grad
from .._array.operands import (
    apply,
    arrays,
    as_floats,
    computed,
    converted,
    is_mask,
    store,
    with_rows,
)
from .._array.shapes import broadcast_to
from .._base.checks import finite, flag, up_to_one
from .._base.dtypes import ElementType
from .._base.tensor import Shape, broadcast_shape, broadcasts_to, empty, iota
from .._kernels.attention import QUERY_BLOCK, Attend, AttendGradients, can_fuse
from .._kernels.random import NOISE_STEP
from .._kernels.rows import Rope, Softmax, SoftmaxGradient
from ._random import dropout_factors, dropout_key


def _like(x: Array, shape: Shape) -> Array:
    """A new array whose axes lie in x's order, so that joining its heads needs no copy."""
    strides = tensor_of(x).layout.strides
    order = [*sorted(range(x.ndim - 1), key=lambda axis: -strides[axis]), x.ndim - 1]
    result = wrap(empty(backend_of(x), tuple(shape[axis] for axis in order)))
    return result.transpose([*map(order.index, range(x.ndim))])


class _Block(NamedTuple):
    queries: slice
    keys: slice  # that they can see


class _InBlocks(NamedTuple):
    """Its operands have the axes (..., key heads, heads in a group, positions, features)."""

    scale: float
    is_causal: bool
    dropout_p: float
    autocast: ElementType | None

    def _blocks(self, q: Array, k: Array) -> Iterator[_Block]:
        """The last comes first, since it sees the most keys."""
        for start in reversed(range(0, q.shape[-2], QUERY_BLOCK)):
            stop = min(start + QUERY_BLOCK, q.shape[-2])
            yield _Block(slice(start, stop), slice(stop if self.is_causal else k.shape[-2]))

    def _probabilities(self, block: _Block, q: Array, k: Array, mask: Array | None) -> Array:
        keys = k[..., block.keys, :].swapaxes(-1, -2)
        scores = product(q[..., block.queries, :], keys, scale=self.scale)
        counts = iota(backend_of(q), (scores.shape[-2], 1), (1, 0), 1 + block.queries.start)
        visible = wrap(counts) if self.is_causal else None
        own = None if mask is None else with_rows(_part_of(mask, block))
        return computed(Softmax(allows_empty=True), scores.shape, scores, own, visible)

    def _dropped(self, block: _Block, key: Any, *terms: Array) -> Sequence[Array]:
        if not self.dropout_p:
            return terms
        stream = block.queries.start // QUERY_BLOCK * NOISE_STEP % 2**31  # as in attention.comp
        own = key + stream if isinstance(key, Array) else (key + stream + 2**31) % 2**32 - 2**31
        factors = dropout_factors(terms[0], self.dropout_p, own)
        return [apply(MULTIPLY, term, factors) for term in terms]

    def forward(self, q: Array, k: Array, v: Array, mask: Array | None, key: Any) -> Array:
        result = _like(q, (*q.shape[:-1], v.shape[-1]))
        for block in self._blocks(q, k):
            (weights,) = self._dropped(block, key, self._probabilities(block, q, k, mask))
            weights = narrowed(weights, self.autocast)
            multiply_into(result[..., block.queries, :], weights, v[..., block.keys, :])
            del weights
        return result

    def backward(
        self, g: Array, wanted: Sequence[bool], q: Array, k: Array, v: Array, mask: Any, key: Any
    ) -> list[Any]:
        dq, dk, dv = (
            _like(x, x.shape) if w else None for x, w in zip((q, k, v), wanted, strict=False)
        )
        d_mask = wrap(backend_of(q).zeros(mask.shape)) if wanted[3] else None
        is_set = self.is_causal and k.shape[-2] > q.shape[-2]  # No query sees the last keys.
        for total in (dk, dv) if is_set else ():
            if total is not None:
                store(tensor_of(total), 0.0)
        g = narrowed(g, self.autocast)
        for block in self._blocks(q, k):
            self._add_gradients(block, g, (q, k, v, mask, key), (dq, dk, dv, d_mask), is_set)
            is_set = True
        return [dq, dk, dv, d_mask]

    def _add_gradients(self, block: _Block, g: Array, inputs: Any, totals: Any, adds: bool) -> None:
        (q, k, v, mask, key), (dq, dk, dv, d_mask) = inputs, totals
        p = self._probabilities(block, q, k, mask)
        q, g = q[..., block.queries, :], g[..., block.queries, :]
        weights, dp = self._dropped(
            block, key, p, product(g, v[..., block.keys, :].swapaxes(-1, -2))
        )
        ds = computed(SoftmaxGradient(), p.shape, p, dp)
        del p, dp
        weights, rounded = narrowed(weights, self.autocast), narrowed(ds, self.autocast)
        if dq is not None:
            multiply_into(dq[..., block.queries, :], rounded, k[..., block.keys, :], self.scale)
        for total, a, b, scale in ((dk, rounded, q, self.scale), (dv, weights, g, 1.0)):
            if total is not None:  # One product also sums over the heads of a group.
                a, b = (x.reshape(*x.shape[:-3], 1, -1, x.shape[-1]) for x in (a, b))
                multiply_into(total[..., block.keys, :], a.swapaxes(-1, -2), b, scale, adds)
        if d_mask is not None:
            part = _part_of(d_mask, block)
            add_into(part, summed_to(ds, part.shape))


def _part_of(mask: Array, block: _Block) -> Array:
    rows, columns = (
        part if n > 1 else slice(None) for part, n in zip(block, mask.shape[-2:], strict=True)
    )
    return mask[..., rows, columns]


def _check_shapes(q: Array, k: Array, v: Array) -> None:
    shapes = f"a query of shape {q.shape}, a key of {k.shape} and a value of {v.shape}"
    if not 2 <= q.ndim == k.ndim == v.ndim:
        raise ValueError(f"attention needs the same number of axes, two or more, not {shapes}")
    if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            f"the key must have the query's size and the value's length, but attention got {shapes}"
        )
    batches = zip(q.shape[:-3], k.shape[:-3], v.shape[:-3], strict=True)
    if any(len({*lengths} - {1}) > 1 for lengths in (*batches, k.shape[-3:-2] + v.shape[-3:-2])):
        raise ValueError(
            f"attention needs one batch, and as many key heads as value heads, but got {shapes}"
        )
    if not q.shape[-1]:
        raise ValueError(f"attention needs heads of size 1 or more, not {shapes}")
    most = backend_of(q).widest_row
    if k.shape[-2] > most:
        raise ValueError(f"attention takes up to {most:,} keys on this device, not {k.shape[-2]:,}")


def _additive(mask: Array, scores: Shape) -> Array:
    """With the rank of the scores."""
    if not broadcasts_to(mask.shape, scores):
        raise ValueError(f"a mask of shape {mask.shape} does not fit scores of shape {scores}")
    if is_mask(mask):
        mask = apply(WHERE, mask, 0.0, -inf)
    elif mask.dtype.kind in "iu":
        raise TypeError(
            "attn_mask must be a boolean mask, or floats to add to the scores; for ones and "
            "zeros, pass mask != 0"
        )
    return mask.reshape((1,) * (len(scores) - mask.ndim) + mask.shape)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    enable_gqa: bool = True,
) -> Array:
    """softmax(scale · query @ keyᵀ + mask) @ value, for shapes (..., heads, length, size).

    A boolean mask says which keys each query may see, and `is_causal` limits query i to the keys
    up to i. A query that sees none gets zeros. If the key and value have fewer heads, each serves
    a group of neighbouring query heads. `scale` is 1 / √size by default.
    """
    q, k, v, *mask = arrays(query, key, value, *[attn_mask] * (attn_mask is not None))
    _check_shapes(q, k, v)
    scale = q.shape[-1] ** -0.5 if scale is None else finite("scale", scale)
    op = Attend(scale, flag("is_causal", is_causal), up_to_one("dropout_p", dropout_p))
    if q.ndim == 2:
        own = q[None], k[None], v[None], attn_mask, dropout_p, is_causal, scale
        return scaled_dot_product_attention(*own)[0]
    *batch, groups = broadcast_shape((*q.shape[:-3], 1), k.shape[:-2], v.shape[:-2])
    heads = groups if q.shape[-3] == 1 else q.shape[-3]
    if heads % max(1, groups) or not (flag("enable_gqa", enable_gqa) or groups in (1, heads)):
        raise ValueError(f"{heads} query heads cannot share {groups} key and value heads")
    shape = *batch, heads, q.shape[-2], v.shape[-1]
    mask = [_additive(x, (*shape[:-1], k.shape[-2])) for x in mask]
    if not (prod(shape) and k.shape[-2]):
        no_change = InPlace(lambda total: None)
        return record(
            wrap(backend_of(q).zeros(shape)), *[(x, lambda _: no_change) for x in (q, k, v)]
        )

    q, k, v = inputs = [
        broadcast_to(as_floats(x), (*batch, count, *x.shape[-2:]))
        for x, count in ((q, heads), (k, groups), (v, groups))
    ]
    noise = dropout_key(backend_of(q), None) if op.dropout_p else 0
    # The kernel's largest operands are these, their gradients and the result. To join several
    # batch axes, it may have to repeat the mask along them.
    sizes = [4 * prod(shape), *[4 * prod(batch) * prod(x.shape[-3:]) for x in mask if batch[1:]]]
    sizes += [max(4 * x.size, tensor_of(x).storage.nbytes) for x in inputs + mask]
    is_fused = can_fuse(backend_of(q), max(q.shape[-1], v.shape[-1]), max(sizes), mode.autocast)
    attend = _fused if is_fused and not any(map(wants_gradient, mask)) else _in_blocks
    return attend(op, q, k, v, mask[0] if mask else None, noise).reshape(shape)


def _in_blocks(op: Attend, q: Array, k: Array, v: Array, mask: Array | None, noise: Any) -> Array:
    def grouped(x: Array) -> Array:
        groups = min(x.shape[-3], k.shape[-3])
        return x.reshape(*x.shape[:-3], groups, x.shape[-3] // groups, *x.shape[-2:])

    blocks = _InBlocks(op.scale, op.is_causal, op.dropout_p, mode.autocast)
    inputs = [*map(grouped, (q, k, v))]
    own = None if mask is None else grouped(mask)
    saved: Any = *[narrowed(x, mode.autocast) for x in inputs], own, noise
    with no_grad():
        result = wrap(tensor_of(blocks.forward(*saved)))
    return record_jointly(result, [*inputs, own], blocks.backward, *saved)


def _fused(op: Attend, q: Array, k: Array, v: Array, mask: Array | None, noise: Any) -> Array:
    backend, batch, type_ = backend_of(q), q.shape[:-3], mode.autocast

    def with_one_batch_axis(x: Array) -> Array:
        return broadcast_to(x, (*batch, *x.shape[-3:])).reshape(prod(batch), *x.shape[-3:])

    def new(like: Shape) -> Array:
        """The kernel puts positions before heads, so that joining the heads needs no copy."""
        return wrap(
            tensor_of(wrap(empty(backend, (like[0], like[2], like[1], like[3]))).swapaxes(1, 2))
        )

    def launch(own: Any, outputs: Sequence[Array], *given: Any) -> None:
        tensors = [tensor_of(x) if isinstance(x, Array) else x for x in given]
        backend.launch(own, [*map(tensor_of, outputs)], tensors)

    def pull_back(g: Array, wanted: Sequence[bool], result: Array, *given: Any) -> list[Any]:
        g = with_rows(narrowed(g, type_))
        g = converted(g) if tensor_of(g).storage.nbytes > 4 * g.size else g  # to fit one binding
        along = apply(MULTIPLY, g, result, over=[3])
        gradients = [new(x.shape) for x in given[:3]]
        launch(AttendGradients(op), gradients, *given, g, along)
        return gradients

    inputs = [*map(with_one_batch_axis, (q, k, v))]
    given = [with_rows(narrowed(x, type_)) for x in inputs]
    own = None if mask is None else with_one_batch_axis(with_rows(mask))
    result = new((*given[0].shape[:3], v.shape[-1]))
    statistics = wrap(empty(backend, (*result.shape[:3], 2)))
    launch(op, [result, statistics], *given, own, noise)
    return record_jointly(result, inputs, pull_back, result, *given, own, noise, statistics)


def rope(x: Any, cos: Any, sin: Any) -> Array:
    """Rotary positions, as in Llama: feature i turns with feature i + size / 2.

    `cos` and `sin` are broadcast to x. Their last axis has x's size or, if both halves have the
    same angles, half of that.
    """
    x, cos, sin = map(as_floats, arrays(x, cos, sin))
    size, most = x.shape[-1] if x.ndim else 1, backend_of(x).widest_row
    if size % 2 or size > most:
        raise ValueError(
            f"rope needs a last axis of even size, up to {most:,}, not shape {x.shape}"
        )
    if (
        cos.shape != sin.shape
        or cos.shape[-1:] not in ((size,), (size // 2,))
        or not broadcasts_to(cos.shape[:-1], x.shape[:-1])
    ):
        raise ValueError(f"cos and sin of shapes {cos.shape} and {sin.shape} do not fit {x.shape}")

    def to_table(g: Array, x: Array) -> Array:
        terms = g * x
        return terms if cos_width == size else terms[..., : size // 2] + terms[..., size // 2 :]

    def turned(x: Array) -> Array:
        return concatenate([-x[..., size // 2 :], x[..., : size // 2]], -1)

    cos_width = cos.shape[-1]
    return record(
        computed(Rope(), x.shape, *map(with_rows, (x, cos, sin))),
        (
            x,
            lambda g, cos, sin: computed(
                Rope(gradient=True), g.shape, *map(with_rows, (g, cos, sin))
            ),
            cos,
            sin,
        ),
        (cos, to_table, x),
        (sin, lambda g, x: to_table(g, turned(x)), x),
    )
