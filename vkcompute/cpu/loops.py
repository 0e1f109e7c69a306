"""The fused loops that Numba compiles around the Python rules. Importing this imports Numba.

They take raw addresses, so that one call without the GIL covers any number of tensors. Their
arithmetic is that of the NumPy path, operation for operation.
"""

import hashlib
import inspect
from collections.abc import Callable
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numpy as np
from numba import config, njit, types
from numba.extending import intrinsic, register_jitable
from numba.np.unsafe.ndarray import to_fixed_tuple

from .._backend import AVERAGES, GRADIENTS, MASKS, STATES, WEIGHTS, Rule, Shared

Loop = Callable[..., None]

DISABLED = bool(config.DISABLE_JIT)

_SHARED = len(Shared._fields)
# In NumPy's ABI, an array's data pointer is the first field after the object's header.
_DATA_POINTER = object.__basicsize__
_CACHE_LINE = 64
_F32 = np.float32

_TABLES = types.int64[:, ::1], types.uintp[:, ::1], types.float32[:, ::1], types.float64[::1]
_SIGNATURE = types.void(*_TABLES, types.int64, types.int64)


@intrinsic
def _data(context: Any, array_id: Any, dtype: Any) -> Any:
    """A pointer to the elements of the array with this id(). Python would take a microsecond."""
    pointer = types.CPointer(dtype.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        field = builder.add(arguments[0], context.get_constant(types.uintp, _DATA_POINTER))
        return builder.load(builder.inttoptr(field, context.get_value_type(pointer).as_pointer()))

    return pointer(types.uintp, dtype), generate


@intrinsic
def _address(context: Any, pointer: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], context.get_value_type(types.int64))

    return types.int64(pointer), generate


def _compiled(function: Any, key: tuple[Any, ...], **options: Any) -> Loop:
    # Numba names a cache file after the function, and notices changes to its own file alone.
    function.__qualname__ = (
        f"{function.__name__}_{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}"
    )
    options |= dict(nogil=True, error_model="numpy", _nrt=False)
    try:
        loop: Loop = njit(_SIGNATURE, cache=True, **options)(function)
    except (OSError, RuntimeError, EOFError, UnpicklingError):  # The cache is unusable.
        loop = njit(_SIGNATURE, **options)(function)
    return loop


@cache
def squares_loop(masked: bool) -> Loop:
    """loop(chunks, ids, rows, sums, first, end) gives each chunk's sum of squares, in float64."""

    def sum_squares(chunks: Any, ids: Any, rows: Any, sums: Any, first: int, end: int) -> None:
        for chunk in range(first, end):
            tensor, start, stop, _, row, _ = chunks[chunk]
            factor, total = rows[row, 0], 0.0
            gradient = _data(ids[GRADIENTS, tensor], _F32)
            if masked:
                mask = _data(ids[MASKS, tensor], np.uint8)
            for i in range(start, stop):
                g = np.float64(gradient[i] * factor)
                if masked:
                    g = g if mask[i] else np.float64(0)
                total += g * g
            sums[chunk] = total

    return _compiled(sum_squares, (masked,), fastmath={"reassoc"})


@cache
def _jitable(function: Any) -> Any:
    return register_jitable(error_model="numpy", forceinline=True)(function)


@cache
def update_loop(rule: Rule, present: tuple[bool, ...]) -> Loop:
    """loop(chunks, ids, rows, roots, first, end) updates the chunks. `present` is by operand."""
    apply, scalars_type = _jitable(rule.function), rule.scalars
    scalar_count = len(scalars_type._fields)
    one_state, two_states = (len(present) == STATES + n for n in (1, 2))
    masked, averaged = present[MASKS], present[AVERAGES]
    has_a, has_b, has_c = (*present[STATES:], False, False)[:3]

    def update(chunks: Any, ids: Any, rows: Any, roots: Any, first: int, end: int) -> None:
        for chunk in range(first, end):
            tensor, start, stop, size, row, clear = chunks[chunk]
            s = Shared(*to_fixed_tuple(rows[row], _SHARED))
            scalars = scalars_type(*to_fixed_tuple(rows[row, _SHARED:], scalar_count))
            root = _F32(roots[tensor])
            gradient = _data(ids[GRADIENTS, tensor], _F32)
            weights = _data(ids[WEIGHTS, tensor], _F32)
            # NumPy's arrays start inside a cache line. Moving the cuts makes the loads aligned.
            lead = -_address(weights) % _CACHE_LINE // 4
            start, stop = min(start + lead, size) if start else 0, min(stop + lead, size)
            # The tests of these constants are compiled away.
            if masked:
                mask = _data(ids[MASKS, tensor], np.uint8)
            if averaged:
                average = _data(ids[AVERAGES, tensor], _F32)
            if has_a:
                state_a = _data(ids[STATES, tensor], _F32)
            if has_b:
                state_b = _data(ids[STATES + 1, tensor], _F32)
            if has_c:
                state_c = _data(ids[STATES + 2, tensor], _F32)

            for i in range(start, stop):
                old_w = weights[i]
                old_a = state_a[i] if has_a else None
                old_b = state_b[i] if has_b else None
                old_c = state_c[i] if has_c else None
                g = gradient[i] * s.gradient_factor * root * root
                g = s.max_value if g > s.max_value else -s.max_value if g < -s.max_value else g
                g = g + s.l2 * old_w if s.l2 != 0 else g
                if one_state:
                    w, a = apply(scalars, old_w * s.shrink, g, old_a)
                elif two_states:
                    w, a, b = apply(scalars, old_w * s.shrink, g, old_a, old_b)
                else:
                    w, a, b, c = apply(scalars, old_w * s.shrink, g, old_a, old_b, old_c)

                trained = mask[i] != 0 if masked else True
                weights[i] = w if trained else old_w
                if has_a:
                    state_a[i] = a if trained else old_a
                if has_b:
                    state_b[i] = b if trained else old_b
                if has_c:
                    state_c[i] = c if trained else old_c
                if averaged:
                    mean = old_w if s.start_average != 0 else average[i]
                    average[i] = mean + s.average_rate * (w - mean) if trained else old_w
            if clear:
                for i in range(start, stop):
                    gradient[i] = 0

    rules = Path(inspect.getfile(rule.function)).read_bytes()
    key = (rule.function.__name__, present, Shared._fields, rules)
    return _compiled(update, key)
