"""Formulas that models spell out, and for which we have one kernel.

A pattern is a name, which binds what it meets; a constant; a list of patterns; or a tuple of an
operation and the patterns of its arguments. Each result remembers the patterns that it has matched.
A formula's first operations have run by the time that it is recognized, but they leave the backward
pass, and a capture drops them.
"""

from collections import defaultdict
from collections.abc import Callable
from math import isclose, pi, sqrt
from typing import Any

import torch

from ... import nn
from ..._base.tensor import broadcasts_to
from .._tensors import tensors_in
from . import layers
from .fused import fused
from .tensor import DeviceTensor, is_constant

Bound = dict[str, Any]


def _rms_norm(x: Any, eps: Any, weight: Any = None) -> Any:
    fits = weight is None or getattr(weight, "shape", None) == x.shape[-1:]
    return fits and isinstance(eps, float) and (layers.rms_norm, x, x.shape[-1:], weight, eps)


def _rope(x: Any, cos: Any, sin: Any, half: Any) -> Any:
    shape = getattr(cos, "shape", ())
    fits = isinstance(half, int) and shape[-1:] == x.shape[-1:] == (2 * half,)
    fits = fits and getattr(sin, "shape", ()) == shape and broadcasts_to(shape, x.shape)
    return fits and (nn.rope, x, cos, sin)


def _swiglu(gate: Any, up: Any) -> Any:
    return gate.shape == getattr(up, "shape", None) and (nn.swiglu, gate, up)


_CUBIC = "mul", ("add", "x", ("mul", ("pow", "x", 3), 0.044715)), sqrt(2 / pi)
_UNIT_SQUARES = "mul", "x", ("rsqrt", ("add", ("mean", ("pow", "x", 2), -1, True), "eps"))
_HALVES = [("getitem", "x", [..., [*ends, None]]) for ends in (("half", None), (None, "half"))]
_TURNED = "cat", [("neg", _HALVES[0]), _HALVES[1]], -1
# Each with what gives our function and its arguments, or False if they do not fit it.
_FUSIONS: list[tuple[Any, Callable[..., Any]]] = [
    (("mul", ("mul", "x", 0.5), ("add", ("tanh", _CUBIC), 1)), lambda x: (nn.gelu, x, "tanh")),
    (("mul", "weight", _UNIT_SQUARES), _rms_norm),
    (_UNIT_SQUARES, _rms_norm),
    (("mul", ("silu", "gate"), "up"), _swiglu),
    (("add", ("mul", "x", "cos"), ("mul", _TURNED, "sin")), _rope),
]
_PATTERNS: dict[str, dict[int, Any]] = defaultdict(dict)  # by the operation, and then by id


def _register(pattern: Any) -> None:
    if isinstance(pattern, tuple):
        _PATTERNS[pattern[0]][id(pattern)] = pattern
    for part in pattern if isinstance(pattern, tuple | list) else ():
        _register(part)


_register([pattern for pattern, _ in _FUSIONS])


def _state(*values: Any) -> object:
    """A formula holds only if nothing was written to, and no checkpoint starts in its middle."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    states = [(x.memory.writes, x.requires_grad) for x in tensors_in(values)]
    is_watched = values[0].retains_grad or bool(values[0]._backward_hooks)
    return id(hooks and hooks[0]), torch.is_grad_enabled(), states, is_watched


def _joined(a: Bound, b: Bound) -> list[Bound]:
    pairs = [(a[name], b[name]) for name in a.keys() & b.keys()]
    agree = all(x is y or (type(x) is type(y) is int and x == y) for x, y in pairs)
    return [a | b] if agree else []


def _matches(pattern: Any, value: Any, bound: Bound) -> list[Bound]:
    if isinstance(pattern, str):
        return _joined(bound, {pattern: value})
    if isinstance(pattern, tuple):
        known = (getattr(value, "matches", None) or {}).get(id(pattern), ())
        unchanged = [names for names, then in known if then == _state(value, names)]
        return [x for names in unchanged for x in _joined(bound, names)]
    if isinstance(pattern, list):
        value = [value.start, value.stop, value.step] if isinstance(value, slice) else value
        found = [bound] if isinstance(value, list | tuple) and len(value) == len(pattern) else []
        for i, part in enumerate(pattern):
            found = [x for earlier in found for x in _matches(part, value[i], earlier)]
        return found
    are_numbers = isinstance(value, int | float) and isinstance(pattern, int | float)
    is_equal = value is pattern or (are_numbers and isclose(value, pattern, rel_tol=1e-7))
    return [bound] if is_equal else []


def _is_for_the_device(tensors: list[DeviceTensor]) -> bool:
    types = {x.dtype for x in tensors}
    agree = len(types) == 1 or torch.is_autocast_enabled("cpu")
    return agree and all(x.is_floating_point for x in types) and not all(map(is_constant, tensors))


def with_fusions(call: Any, name: str, operands: list[Any], run: Callable[[], Any]) -> Any:
    """The result of `run`, or of our kernel where this operation completes a formula."""
    if (name := name[2:-2] if name.startswith("__") else name) not in _PATTERNS:
        return run()
    orders = [operands, operands[::-1]] if name in ("add", "mul") else [operands]
    found = {
        key: [bound for order in orders for bound in _matches([*pattern[1:]], order, {})]
        for key, pattern in _PATTERNS[name].items()
    }
    for x in tensors_in(operands):  # Else a chain of results would keep all its operands alive.
        x.matches = None
    rewrites = (
        _is_for_the_device(tensors_in(bound)) and rewrite(**bound)
        for pattern, rewrite in _FUSIONS
        for bound in found.get(id(pattern), ())
    )
    result = fused(call, *chosen) if (chosen := next(filter(None, rewrites), None)) else run()
    if isinstance(result, DeviceTensor):
        call.matched[id(result)] = result
        result.matches = {key: [(x, _state(result, x)) for x in found[key]] for key in found}
    return result
