"""Attention and rotary positions.

On a GPU, attention is one kernel that stores no scores. Elsewhere, and for what that cannot take,
it is the composite in _attention_in_blocks.py. In both forms the backward pass computes the
probabilities again, so memory is linear in the length.
"""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

from .._array.arithmetic import WHERE
from .._array.array import Array, backend_of, tensor_of, wrap
from .._array.autograd import InPlace, record, record_jointly, wants_gradient
from .._array.joining import concatenate
from .._array.modes import mode
from .._array.operands import (
    activation_type,
    apply,
    arrays,
    as_floats,
    computed,
    converted,
    float_type,
    is_mask,
    with_rows,
)
from .._array.shapes import broadcast_to
from .._base.checks import constant, count, flag, positive, up_to_one
from .._base.dtypes import ElementType
from .._base.tensor import Shape, broadcast_shape, broadcasts_to, empty
from .._kernels.attention import ALL_KEYS, Attend, AttendGradients, can_fuse
from .._kernels.rows import Rope
from ._attention_in_blocks import attend_in_blocks
from ._random import dropout_key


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


def _settings(
    size: int, dropout_p: Any, is_causal: Any, scale: Any, window: Any, softcap: Any
) -> Attend:
    reach = ALL_KEYS if window is None else min(ALL_KEYS, count("window", window, least=1) - 1)
    return Attend(
        scale=size**-0.5 if scale is None else constant("scale", scale),
        earlier=reach,
        later=0 if flag("is_causal", is_causal) else reach,
        softcap=None if softcap is None else positive("softcap", constant("softcap", softcap)),
        dropout_p=up_to_one("dropout_p", dropout_p),
        rounding=mode.autocast,
    )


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
    window: int | None = None,
    softcap: float | None = None,
) -> Array:
    """softmax(scale · query @ keyᵀ + mask) @ value, for shapes (..., heads, length, size).

    A boolean mask says which keys each query may see. `is_causal` limits query i to the keys up to
    i, and `window` to those that are less than that far from i. A query that sees none gets zeros.
    If the key and value have fewer heads, each serves a group of neighbouring query heads. `scale`
    is 1 / √size by default. With `softcap`, a score s becomes softcap · tanh(s / softcap) before
    the mask is added.
    """
    mask = [] if attn_mask is None else [attn_mask]
    q, k, v, *mask = arrays(query, key, value, *mask)
    _check_shapes(q, k, v)
    op = _settings(q.shape[-1], dropout_p, is_causal, scale, window, softcap)
    if q.ndim == 2:
        return _attend(op, q[None], k[None], v[None], mask, enable_gqa)[0]
    return _attend(op, q, k, v, mask, enable_gqa)


def _attend(op: Attend, q: Array, k: Array, v: Array, mask: list[Array], enable_gqa: bool) -> Array:
    *batch, groups = broadcast_shape((*q.shape[:-3], 1), k.shape[:-2], v.shape[:-2])
    heads = groups if q.shape[-3] == 1 else q.shape[-3]
    if heads % max(1, groups) or not (flag("enable_gqa", enable_gqa) or groups in (1, heads)):
        raise ValueError(f"{heads} query heads cannot share {groups} key and value heads")
    shape = *batch, heads, q.shape[-2], v.shape[-1]
    mask = [_additive(x, (*shape[:-1], k.shape[-2])) for x in mask]
    if not (prod(shape) and k.shape[-2]):
        no_change = InPlace(lambda total: None)
        zeros = wrap(backend_of(q).zeros(shape, float_type(is_product=True)))
        return record(zeros, *[(x, lambda _: no_change) for x in (q, k, v)])

    q, k, v = inputs = [
        broadcast_to(as_floats(x), (*batch, own, *x.shape[-2:]))
        for x, own in ((q, heads), (k, groups), (v, groups))
    ]
    noise = dropout_key(backend_of(q), None) if op.dropout_p else 0
    # The kernel's largest operands are these, their gradients and the result. To join several
    # batch axes, it may have to repeat the mask along them.
    sizes = [
        4 * prod(own[:-1]) * -(-own[-1] // 4) * 4 for own in (shape, q.shape, k.shape, v.shape)
    ]
    sizes += [4 * prod(batch) * prod(x.shape[-3:]) for x in mask if batch[1:]]
    sizes += [max(4 * x.size, tensor_of(x).storage.nbytes) for x in inputs + mask]
    is_fused = can_fuse(backend_of(q), max(q.shape[-1], v.shape[-1]), max(sizes), op)
    attend = _fused if is_fused and not any(map(wants_gradient, mask)) else attend_in_blocks
    return attend(op, q, k, v, mask[0] if mask else None, noise).reshape(shape)


def _fused(op: Attend, q: Array, k: Array, v: Array, mask: Array | None, noise: Any) -> Array:
    backend, batch, types = backend_of(q), q.shape[:-3], [*map(activation_type, (q, k, v))]

    def with_one_batch_axis(x: Array) -> Array:
        return broadcast_to(x, (*batch, *x.shape[-3:])).reshape(prod(batch), *x.shape[-3:])

    def new(like: Shape, type_: ElementType) -> Array:
        """The kernel puts positions before heads, so that joining the heads needs no copy."""
        memory = wrap(empty(backend, (like[0], like[2], like[1], -(-like[3] // 4) * 4), type_))
        return wrap(tensor_of(memory.swapaxes(1, 2)[..., : like[3]]))

    def launch(own: Any, outputs: Sequence[Array], *given: Any) -> None:
        tensors = [tensor_of(x) if isinstance(x, Array) else x for x in given]
        backend.launch(own, [*map(tensor_of, outputs)], tensors)

    def pull_back(g: Array, wanted: Sequence[bool], *saved: Any) -> list[Any]:
        g = with_rows(g)
        g = converted(g) if tensor_of(g).storage.nbytes > 4 * g.size else g  # to fit one binding
        gradients = [new(x.shape, type_) for x, type_ in zip(saved, types, strict=False)]
        launch(AttendGradients(op), gradients, *saved, g)
        return gradients

    inputs = [*map(with_one_batch_axis, (q, k, v))]
    own = None if mask is None else with_one_batch_axis(with_rows(mask))
    given = *map(with_rows, inputs), own, noise
    result = new((*inputs[0].shape[:3], v.shape[-1]), float_type(is_product=True))
    statistics = wrap(empty(backend, (*result.shape[:3], 2)))
    launch(op, [result, statistics], *given)
    return record_jointly(result, inputs, pull_back, *given, result, statistics)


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

    def to_x(g: Array, *tables: Array) -> Array:
        return computed(Rope(gradient=True), g.shape, *map(with_rows, (g, *tables)), type_=type_)

    cos_width, type_ = cos.shape[-1], activation_type(x)
    return record(
        computed(Rope(), x.shape, *map(with_rows, (x, cos, sin)), type_=float_type(x)),
        (x, to_x, cos, sin),
        (cos, to_table, x),
        (sin, lambda g, x: to_table(g, turned(x)), x),
    )
