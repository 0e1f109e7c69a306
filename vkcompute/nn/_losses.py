"""Losses. Each is one pass over its input, and so is its gradient."""

from collections.abc import Sequence
from functools import partial
from itertools import chain
from math import inf
from typing import Any, NamedTuple

import numpy as np

from .._array.arithmetic import (
    DIFFERENCE_TIMES,
    DIVIDE,
    LESS_EQUAL,
    MAXIMUM,
    MULTIPLY,
    MULTIPLY_ADD,
    SQUARED_DIFFERENCE,
    SUBTRACT,
    WHERE,
)
from .._array.array import Array, backend_of, tensor_of, wrap
from .._array.autograd import Fused, record, record_jointly, wants_gradient
from .._array.functions import SIGMOID
from .._array.indexing import gathered
from .._array.matmul import checked_low_rank, matmul, multiply_into
from .._array.modes import mode
from .._array.operands import (
    activation_type,
    apply,
    arrays,
    as_floats,
    as_row_major,
    computed,
    float_type,
    is_integer,
    operands,
    run,
    type_of,
)
from .._array.ranges import check_indices
from .._array.reductions import cumsum, one_over
from .._array.shapes import reshaped
from .._base.checks import choice, constant, integers, positive, up_to_one
from .._base.dtypes import FLOAT16, FLOAT32, INT32, ElementType
from .._base.tensor import broadcasts_to, empty, iota
from .._kernels.cross_entropy import CrossEntropy
from .._kernels.elementwise import Elementwise, Function
from .._kernels.index import Scatter
from .._kernels.matmul import Matmul

# A piece of the logits has up to 64 MB, and whole tiles of the largest product kernel.
_MOST_LOGITS, _FEWEST_PIECES, _TILE_ROWS = 2**24, 8, 128
_LIFT = 2.0**14  # Without this factor, small probabilities would vanish in float16.


def _check_reduction(reduction: str) -> None:
    choice("reduction", reduction, ("mean", "sum", "none"))


def _checked_labels(labels: Array, classes: int, ignore_index: int) -> Array:
    """The labels as flat int32. Ignored ones are negative, and so the kernel skips them."""
    (ignored,) = integers("ignore_index", [ignore_index])
    check_indices(tensor_of(labels), classes, "label", ignored)
    flat = as_row_major(labels, INT32)
    flat = flat if flat.ndim == 1 else flat.reshape(labels.size)
    return apply(WHERE, flat == ignored, -1, flat, integers=True) if ignored >= 0 else flat


def _count(labels: Array) -> Array:
    return apply(LESS_EQUAL, 0, labels, over=[0], integers=True)


def cross_entropy(
    logits: Any,
    labels: Any,
    *,
    weight: Any = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Array:
    """−log softmax(logits)[label]. The classes are the last axis, and `labels` has the others.

    A label equal to `ignore_index` adds nothing, and does not count in the mean. `weight` has a
    factor for each class, and the mean is then over the labels' weights. `label_smoothing` is the
    share of the target that is spread evenly over all classes.
    """
    _check_reduction(reduction)
    op = CrossEntropy(up_to_one("label_smoothing", label_smoothing))
    if weight is None:
        logits, labels = arrays(logits, labels)
    else:
        logits, labels, weight = arrays(logits, labels, weight)
    if not logits.ndim or logits.shape[:-1] != labels.shape or not logits.shape[-1]:
        raise ValueError(
            f"logits of shape {logits.shape} do not fit labels of shape {labels.shape}; they need "
            "the labels' shape and then an axis of classes"
        )
    classes = logits.shape[-1]
    if weight is not None and weight.shape != (classes,):
        raise ValueError(
            f"weight needs one number for each of {classes} classes, not shape {weight.shape}"
        )
    if wants_gradient(weight):
        raise ValueError("the class weights get no gradient; detach() them")
    weights = None if weight is None else as_row_major(weight, FLOAT32)
    flat = _checked_labels(labels, classes, ignore_index)
    logits = logits if logits.ndim == 2 else logits.reshape(-1, classes)
    rows = as_row_major(logits, FLOAT32 if is_integer(logits) else type_of(logits))

    type_ = activation_type(logits)

    def pull_back(g: Array, rows: Array, flat: Array, weights: Array | None) -> Array:
        return computed(op, rows.shape, rows, flat, as_row_major(g, FLOAT32), weights, type_=type_)

    def through_mean(g: Array, divisor: Array, *saved: Any) -> Array:
        factors = empty(backend_of(g), saved[1].shape)
        run(Elementwise(DIVIDE), factors, g, divisor)
        return pull_back(wrap(factors), *saved)

    losses = computed(op, flat.shape, rows, flat, None, weights)
    if reduction != "mean":
        record(losses, (logits, pull_back, rows, flat, weights))
        return losses.sum() if reduction == "sum" else losses.reshape(labels.shape)
    if weights is None:
        divisor = _count(flat)
    else:
        own = gathered(weights.detach(), apply(MAXIMUM, flat, 0, integers=True), 0)
        divisor = apply(WHERE, flat >= 0, own, 0.0, over=[0])
    mean = reshaped(apply(DIVIDE, losses, divisor, over=[0], scale=1.0 if flat.size else inf), ())
    return record(mean, (logits, through_mean, divisor, rows, flat, weights))


def linear_cross_entropy(
    hidden: Any,
    weight: Any,
    labels: Any,
    ignore_index: int = -100,
    *,
    reduction: str = "mean",
    softcap: float | None = None,
    low_rank: Any = None,
) -> Array:
    """`cross_entropy(hidden @ weight.T, labels)`, whose logits are never whole in memory.

    Rows with an ignored label get no logits. `weight` has a row for each class. `low_rank` changes
    the logits as it would in `ops.matmul`. With `softcap`, a logit x then becomes softcap ·
    tanh(x / softcap).
    """
    _check_reduction(reduction)
    cap = 0.0 if softcap is None else positive("softcap", constant("softcap", softcap))
    hidden, weight, labels = arrays(hidden, weight, labels)
    if weight.ndim != 2 or hidden.shape != (*labels.shape, weight.shape[1]) or not weight.size:
        raise ValueError(
            f"hidden of shape {hidden.shape} does not fit a weight of shape {weight.shape} and "
            f"labels of shape {labels.shape}; it needs the labels' axes and then the weight's last"
        )
    pairs = [(hidden, weight)]
    if low_rank is not None:
        down, up, scale = checked_low_rank(hidden, weight.T, low_rank)
        pairs.append((matmul(hidden, down) * scale, up.T))
    flat, type_ = _checked_labels(labels, len(weight), ignore_index), float_type(is_product=True)
    places = _targets_first(flat) if flat.size > _TILE_ROWS else None
    backend, terms, is_summed = backend_of(hidden), [], reduction != "none"
    make = partial(empty, backend) if flat.size else backend.zeros
    for x, table in pairs:
        rows = as_floats(x.detach()).reshape(-1, table.shape[1])
        rows = rows if places is None else _moved(rows, places, type_)
        d_rows = wrap(make(rows.shape)) if wants_gradient(x) else None
        d_table = wrap(make(table.shape)) if wants_gradient(table) and is_summed else None
        terms.append(_Term(rows, as_floats(table.detach()), d_rows, d_table))
    flat = flat if places is None else _moved(flat[:, None], places, INT32)[:, 0]
    losses = _in_pieces(terms, flat, cap)
    if not is_summed:
        return _for_each_row(losses, pairs, terms, flat, places, cap).reshape(labels.shape)

    def scaled(g: Array, gradient: Array) -> Fused:
        def plus(*total: Array) -> Array:  # In place, since it may be the largest of all arrays.
            function = MULTIPLY_ADD if total else MULTIPLY
            run(Elementwise(function), tensor_of(gradient), gradient, g, *total)
            return gradient

        return Fused(plus)

    edges = []
    for (x, table), (_, _, d_rows, d_table) in zip(pairs, terms, strict=True):
        if d_rows is not None:
            d_rows = (d_rows if places is None else gathered(d_rows, places, 0)).reshape(x.shape)
        edges += [(x, scaled, d_rows), (table, scaled, d_table)]
    total = record(losses.sum(), *edges)
    # Without labels the mean is NaN, and the gradients are 0, as in torch.
    return total if reduction == "sum" else _mean(total, _count(flat).reshape(()))


def _for_each_row(
    losses: Array,
    pairs: Sequence[tuple[Array, Array]],
    terms: Sequence["_Term"],
    labels: Array,
    places: Array | None,
    cap: float,
) -> Array:
    """The losses in their first order. A row's gradient is known already, up to its own factor.

    That of a table is a sum over the rows, and so takes the logits once more.
    """
    shapes = [x.shape for x, _ in pairs]

    def pull_back(g: Array, wanted: Sequence[bool], labels: Array, places: Any, *saved: Any) -> Any:
        terms = [_Term(*saved[i : i + 4]) for i in range(0, len(saved), 4)]
        gradients: list[Array | None] = []
        make = partial(empty, backend_of(g)) if g.size else backend_of(g).zeros
        tables = [
            x._replace(d_rows=None, d_table=wrap(make(x.table.shape)) if is_wanted else None)
            for x, is_wanted in zip(terms, wanted[1::2], strict=True)
        ]
        if any(wanted[1::2]):
            factors = g[:, None] if places is None else _moved(g[:, None], places, FLOAT32)
            _in_pieces(tables, labels, cap, factors)
        for shape, (_, _, d_rows, _), table in zip(shapes, terms, tables, strict=True):
            if d_rows is not None:
                d_rows = d_rows if places is None else gathered(d_rows, places, 0)
                d_rows = apply(MULTIPLY, d_rows, g[:, None]).reshape(shape)
            gradients += d_rows, table.d_table
        return gradients

    losses = losses if places is None else gathered(losses, places[:, 0], 0)
    return record_jointly(losses, [*chain(*pairs)], pull_back, labels, places, *chain(*terms))


def _targets_first(labels: Array) -> Array:
    """A new place for each row, as a column. Those that are ignored come last."""
    is_target = labels >= 0
    before = cumsum(is_target) - 1
    positions = wrap(iota(backend_of(labels), labels.shape, (1,)))
    last = apply(SUBTRACT, before + labels.size, positions, integers=True)
    return apply(WHERE, is_target, before, last, integers=True)[:, None]


def _moved(rows: Array, places: Array, type_: ElementType) -> Array:
    target = empty(backend_of(rows), rows.shape, type_)
    backend_of(rows).launch(Scatter(0, unique=True), [target], [tensor_of(rows), tensor_of(places)])
    return wrap(target)


class _Term(NamedTuple):
    """A product rows @ table.T that adds to the logits, with room for the gradients it needs."""

    rows: Array
    table: Array
    d_rows: Array | None
    d_table: Array | None


def _in_pieces(
    terms: Sequence[_Term], labels: Array, softcap: float, factors: Array | None = None
) -> Array:
    """The losses. The gradients of their sum are found while each piece of the logits is at hand.

    With more rows than a tile, the ignored ones come last, and the products skip their tiles.
    `factors` is a column, which weights each row's part in the tables' gradients.
    """
    backend, rounding, classes = backend_of(labels), mode.autocast, len(terms[0].table)
    has_gradients = any(x.d_rows is not None or x.d_table is not None for x in terms)
    losses, lift = wrap(empty(backend, labels.shape)), _LIFT if rounding is FLOAT16 else 1.0
    most = min(_MOST_LOGITS // classes, -(-labels.size // _FEWEST_PIECES))
    step, pitch = max(1, most // _TILE_ROWS) * _TILE_ROWS, -(-classes // 4) * 4

    def for_each_class(count: int, type_: ElementType) -> Array:
        """Its rows start at whole vec4s."""
        return wrap(empty(backend, (count, pitch), type_))[:, :classes]

    for start in range(0, labels.size, step):
        own, backwards = slice(start, start + step), Matmul(1 / lift, rounding=rounding)
        needed = [labels[own, None]] if labels.size > _TILE_ROWS else []
        logits, outputs = for_each_class(len(labels[own]), FLOAT32), [losses[own]]
        for index, (rows, table, _, _) in enumerate(terms):
            forwards = Matmul(rounding=rounding, adds=index > 0)
            multiply_into(forwards, logits, rows[own], table.T, *needed)
        if has_gradients:
            outputs.insert(0, for_each_class(len(logits), rounding or FLOAT32))
        inputs = [tensor_of(logits), tensor_of(labels[own]), None, None]
        backend.launch(
            CrossEntropy(scale=lift, softcap=softcap), [*map(tensor_of, outputs)], inputs
        )
        del logits, inputs
        for rows, table, d_rows, d_table in terms:
            if d_rows is not None:
                multiply_into(backwards, d_rows[own], outputs[0], table, *needed)
            if d_table is not None:  # All of its rows are needed if the piece's first is.
                adding, first = backwards._replace(adds=start > 0), [x[:1] for x in needed]
                weighted = rows[own] if factors is None else rows[own] * factors[own]
                multiply_into(adding, d_table, outputs[0].T, weighted, *first)
        del outputs
    return losses


def _mean(total: Array, count: Array) -> Array:
    def pull_back(g: Array, count: Array) -> Array:
        return apply(DIVIDE, g, apply(MAXIMUM, count, 1.0))

    return record(apply(DIVIDE, total, count), (total, pull_back, count))


def _softplus(x: Any) -> Any:
    return np.logaddexp(x, np.float32(0))


SOFTPLUS = Function(49, _softplus)
BINARY_CROSS_ENTROPY = Function(45, lambda x, t, w: (1 - t) * _softplus(x) + w * t * _softplus(-x))
BINARY_CROSS_ENTROPY_SLOPE = Function(
    46, lambda x, t, w: (1 - t) * SIGMOID.numpy(x) - w * t * SIGMOID.numpy(-x)
)


def binary_cross_entropy_with_logits(
    logits: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Array:
    """−target · log sigmoid(logits) − (1 − target) · log sigmoid(−logits). It does not overflow.

    `weight` multiplies each loss, and `pos_weight` its first term. Both are broadcast.
    """
    _check_reduction(reduction)
    x, target, *factors = operands(
        *arrays(logits, target), *(1.0 if w is None else w for w in (weight, pos_weight))
    )
    if x.shape != target.shape:
        raise ValueError(f"the logits have shape {x.shape}, and the target {target.shape}")
    for name, factor in zip(("weight", "pos_weight"), factors, strict=True):
        if isinstance(factor, Array) and not broadcasts_to(factor.shape, x.shape):
            raise ValueError(f"a {name} of shape {factor.shape} does not fit logits of {x.shape}")
    if wants_gradient(factors[1]):
        raise ValueError("pos_weight gets no gradient; detach() it")

    def to_target(g: Array, x: Array, positive: Any) -> Array:
        at_0, at_1 = (apply(BINARY_CROSS_ENTROPY, x, t, positive) for t in (0.0, 1.0))
        return apply(DIFFERENCE_TIMES, at_1, at_0, g)

    losses = record(
        apply(BINARY_CROSS_ENTROPY, x, target, factors[1]),
        (x, lambda g, *own: g * apply(BINARY_CROSS_ENTROPY_SLOPE, *own), x, target, factors[1]),
        (target, to_target, x, factors[1]),
    )
    losses = losses if weight is None else losses * factors[0]
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


def mse_loss(prediction: Any, target: Any, *, reduction: str = "mean") -> Array:
    """(prediction − target)², for two arrays of the same shape."""
    _check_reduction(reduction)
    a, b = arrays(prediction, target)
    if a.shape != b.shape:
        raise ValueError(f"the prediction has shape {a.shape}, and the target {b.shape}")
    scale = one_over(a.size) if reduction == "mean" else 1.0

    def pull_back(g: Array, own: Array, other: Array) -> Array:
        return apply(DIFFERENCE_TIMES, own, other, g, scale=2 * scale)

    axes = range(0 if reduction == "none" else a.ndim)
    loss = apply(SQUARED_DIFFERENCE, a, b, over=axes, scale=scale)
    record(loss, (a, pull_back, a, b), (b, pull_back, b, a))
    return loss if reduction == "none" else loss.reshape(())
