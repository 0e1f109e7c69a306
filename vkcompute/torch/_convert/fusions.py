"""Formulas that models spell out, and for which we have one kernel.

A pattern is a name, which binds what it meets; a number; or a tuple of an operation and the
patterns of its arguments.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from math import isclose, pi, sqrt
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ... import nn
from ..._array.array import Array
from . import layers

Bound = dict[str, Any]
Rewrite = tuple[Callable[..., Any], tuple[Any, ...]] | None


def _name(node: Node) -> str:
    return str(node.target).removeprefix("aten.").partition(".")[0]


def _matches(pattern: Any, value: Any, bound: Bound) -> Iterator[Bound]:
    if isinstance(pattern, str):
        if bound.get(pattern, value) == value:
            yield bound | {pattern: value}
    elif isinstance(pattern, list):
        if isinstance(value, list | tuple) and len(value) == len(pattern):
            if not pattern:
                yield bound
            for first in _matches(pattern[0], value[0], bound) if pattern else ():
                yield from _matches(pattern[1:], value[1:], first)
    elif not isinstance(pattern, tuple):
        if isinstance(value, int | float) and isclose(value, pattern, rel_tol=1e-7):
            yield bound
    elif isinstance(value, Node) and _name(value) == pattern[0] and not value.kwargs:
        yield from _matches([*pattern[1:]], value.args, bound)
        if pattern[0] in ("add", "mul"):
            yield from _matches([*pattern[1:]], value.args[::-1], bound)


def _shape(node: Any) -> Sequence[Any] | None:
    """Of a tensor of floats."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value.shape if isinstance(value, torch.Tensor) and value.is_floating_point() else None


def _same(a: Sequence[Any] | None, b: Sequence[Any] | None) -> bool:
    """For all sizes of the inputs. A plain comparison of symbols would tie the graph to these."""
    if a is None or b is None or len(a) != len(b):
        return False
    return all(statically_known_true(m == n) for m, n in zip(a, b, strict=True))


def _rms_norm(_: Node, x: Node, eps: Any, weight: Any = None) -> Rewrite:
    width = (_shape(x) or [])[-1:]
    if not (width and isinstance(eps, float) and (weight is None or _same(_shape(weight), width))):
        return None
    return layers.rms_norm, (x, [-1], weight, eps)


def _rope(node: Node, x: Node, cos: Any, sin: Any, half: Any, end: Any, axis: Any) -> Rewrite:
    shape, angles = _shape(x), _shape(cos)
    if not (shape and angles and isinstance(half, int) and isinstance(end, int)):
        return None
    fits = _same(shape, _shape(node)) and _same(angles, _shape(sin)) and end >= 2 * half
    fits = fits and _same([shape[-1], angles[-1]], [2 * half] * 2) and axis in (-1, len(shape) - 1)
    return (nn.rope, (x, cos, sin)) if fits else None


def _residual(node: Node, product: Any, residual: Any) -> Rewrite:
    if not (isinstance(product, Node) and _name(product) == "linear" and len(product.users) == 1):
        return None
    if not _same(_shape(product), _shape(residual)) or _in_float32(product) != _in_float32(node):
        return None
    return layers.linear, (*(*product.args, None)[:3], residual)


def _in_float32(node: Node) -> bool:
    return "in_float32" in node.meta.get("custom", {})


_CUBIC = "mul", ("add", "x", ("mul", ("pow", "x", 3), 0.044715)), sqrt(2 / pi)
_UNIT_SQUARES = "mul", "x", ("rsqrt", ("add", ("mean", ("pow", "x", 2), [-1], True), "eps"))
_TURNED = [("neg", ("slice", "x", "axis", "half", "end")), ("slice", "x", "axis", 0, "half")]
_FUSIONS: list[tuple[Any, Callable[..., Rewrite]]] = [
    (
        ("mul", ("mul", "x", 0.5), ("add", ("tanh", _CUBIC), 1)),
        lambda _, x: (nn.gelu, (x, "tanh")),
    ),
    (("mul", "weight", _UNIT_SQUARES), _rms_norm),
    (_UNIT_SQUARES, _rms_norm),
    (
        ("mul", ("silu", "gate"), "up"),
        lambda _, gate, up: (nn.swiglu, (gate, up)) if _same(_shape(gate), _shape(up)) else None,
    ),
    (("add", ("mul", "x", "cos"), ("mul", ("cat", _TURNED, -1), "sin")), _rope),
    (("add", "product", "residual"), _residual),
]


def _changes_nothing(node: Node) -> bool:
    """No operation here writes to its input, so a copy is as good as the original."""
    if _name(node) in ("alias", "clone", "_to_copy"):
        source: Any = node.args[0]
        return bool(source.meta["val"].dtype == node.meta["val"].dtype)
    return False


def fuse(graph: torch.fx.Graph, constants: set[Node]) -> None:
    """What a fusion has replaced stays in the graph, unused. It may add to the constants."""
    for node in [*graph.nodes]:
        if _name(node) == "_assert_tensor_metadata":
            graph.erase_node(node)
        elif node not in constants and _changes_nothing(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    for node in [x for x in reversed(graph.nodes) if x not in constants]:
        rewrites = (
            rewrite(node, **bound)
            for pattern, rewrite in _FUSIONS
            for bound in _matches(pattern, node, {})
        )
        if found := next(filter(None, rewrites), None):
            node.target, node.args = found
        elif _name(node) == "scaled_dot_product_attention" and constants & {*node.args[3:4]}:
            with graph.inserting_before(node):
                mask = graph.call_function(_simplified, (node.args[3],))
            node.update_arg(3, mask)
            node.target = _attention_with_known_mask
            constants.add(mask)


def update_statistics_in_place(graph: torch.fx.Graph, updates: dict[Node, Node]) -> None:
    """`updates` has the new value of each buffer. Those that BatchNorm can write itself go."""
    for node in graph.nodes:
        if _name(node) == "_native_batch_norm_legit_functional":
            buffers = node.args[3:5]
            if all(
                x in updates
                and len(x.users) == 1
                and (updates[x].target, updates[x].args) == (operator.getitem, (node, place))
                for place, x in enumerate(buffers, 3)
            ):
                node.target = layers.batch_norm_in_place
                for x in buffers:
                    del updates[x]


def _attention_with_known_mask(
    q: Array, k: Array, v: Array, mask: Any, *args: Any, **options: Any
) -> Array:
    """`mask` is what `_simplified` has returned."""
    if not isinstance(mask, str):
        return layers.attention(q, k, v, mask, *args, **options)
    return layers.attention(q, k, v, None, args[0] if args else 0.0, True, **options)


def _simplified(mask: torch.Tensor) -> torch.Tensor | str | None:
    """transformers spells out causal masks for an export. Without one, half the work goes."""
    if mask.dtype != torch.bool or mask.ndim < 2:
        return mask
    if mask.all():
        return None
    is_causal = min(mask.shape[-2:]) > 1 and torch.equal(mask, torch.ones_like(mask).tril())
    return "causal" if is_causal else mask
