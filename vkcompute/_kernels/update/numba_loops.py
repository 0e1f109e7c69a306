"""The fused loops that Numba compiles around the Python rules. Importing this imports Numba.

They take raw addresses, so that one call without the GIL covers any number of tensors. Their
arithmetic is that of the NumPy path, operation for operation.
"""

import hashlib
import logging
from collections.abc import Callable
from functools import cache
from inspect import getfile
from pathlib import Path
from pickle import UnpicklingError
from types import FunctionType
from typing import Any

import numpy as np
from numba import config, njit, types
from numba.core.errors import NumbaError
from numba.np.unsafe.ndarray import to_fixed_tuple

from .. import random
from ..random import block_noise, rounding_key
from . import formats as number_formats
from . import numba_formats, numba_pointers
from .numba_formats import ACCESS, spread_factors
from .numba_pointers import CACHE_LINE, address, data, fetch_block, inlined, scratch
from .rule import (
    AVERAGES,
    COMMON_SCALARS,
    GRADIENTS,
    MASKS,
    SCALED_BLOCK,
    STATES,
    WEIGHTS,
    CommonScalars,
    Rule,
)

Loop = Callable[..., None]

DISABLED = bool(config.DISABLE_JIT)

_INLINED = number_formats, random, numba_formats, numba_pointers
_WHOLE_CHUNK = 2**30
_F32 = np.float32

# loop(chunks, tensors, ids, rows, roots, numbers, first, end) takes the chunks from first to end.
# compiled.py makes the first three. `numbers` are the chunks' sums, or the tensors' step sizes.
_TABLES = *[types.int64[:, ::1]] * 2, types.uintp[:, ::1], types.float32[:, ::1]
_SIGNATURE = types.void(*_TABLES, *[types.float64[::1]] * 2, types.int64, types.int64)


@cache
def _sources(*functions: Any) -> list[bytes]:
    return [Path(getfile(code)).read_bytes() for code in (*_INLINED, *functions)]


def _compiled(function: Any, key: tuple[Any, ...] | None, *calls: Any, **options: Any) -> Loop:
    """With a key, it is cached on disk. `calls` are any further functions that it inlines."""
    # Numba names a cache file after the function, and notices changes to its own file alone.
    digest = hashlib.sha256(
        repr((key, CommonScalars._fields, _sources(*calls))).encode()
    ).hexdigest()
    function.__qualname__ = f"{function.__name__}_{digest[:16]}"
    options |= dict(nogil=True, error_model="numpy", _nrt=False)
    try:
        loop: Loop = njit(_SIGNATURE, cache=key is not None, **options)(function)
    except (OSError, RuntimeError, EOFError, UnpicklingError):  # The cache is unusable.
        loop = njit(_SIGNATURE, **options)(function)
    return loop


@cache
def squares_loop(gradient_format: str, masked: bool) -> Loop:
    """It gives each chunk's sum of squares, in float64."""
    load, _ = ACCESS[gradient_format]
    piece = _WHOLE_CHUNK if gradient_format == "float32" else SCALED_BLOCK

    def sum_squares(
        chunks: Any, tensors: Any, ids: Any, rows: Any, roots: Any, sums: Any, first: int, end: int
    ) -> None:
        buffer = scratch()
        for chunk in range(first, end):
            tensor, start, stop = chunks[chunk]
            _, _, _, row, _, _, _ = tensors[tensor]
            factor, total = rows[row, 0], 0.0
            if masked:
                mask = data(ids[MASKS, tensor], np.uint8)
            for at in range(start, stop, piece):
                count = min(piece, stop - at)
                gradient = load(ids[GRADIENTS, tensor], 0, at, count, buffer)
                for i in range(count):
                    g = np.float64(gradient[i] * factor)
                    if masked:
                        g = g if mask[at + i] else np.float64(0)
                    total += g * g
            sums[chunk] = total

    return _compiled(sum_squares, (gradient_format, masked), fastmath={"reassoc"})


_jitable = cache(inlined)


@cache
def update_loop(rule: Rule, formats: tuple[str | None, ...], measures: bool) -> Loop | None:
    """It updates the chunks, or only `measures` them for a whole-tensor rule.

    `formats` is by operand. None if Numba cannot compile a user's rule.
    """
    if not isinstance(rule.function, FunctionType):
        return None
    apply, scalars_type, states = _jitable(rule.function), rule.scalars, len(rule.states)
    scalar_count = len(scalars_type._fields)
    no_state, one_state, two_states = (states == n for n in range(3))
    masked, averaged = bool(formats[MASKS]), bool(formats[AVERAGES])
    state_formats = (*formats[STATES:], None, None, None)[:3]
    has_a, has_b, has_c = map(bool, state_formats)
    gives_direction, factored = rule.step_size is not None, rule.factored and has_b
    (load_g, _), (load_w, store_w) = ACCESS[formats[GRADIENTS]], ACCESS[formats[WEIGHTS]]
    (load_a, store_a), (load_b, store_b), (load_c, store_c) = map(ACCESS.__getitem__, state_formats)
    gradient_type = _F32 if formats[GRADIENTS] == "float32" else np.uint16
    # The columns of the states and their scales. Where there is none, any will do.
    a_at, b_at, c_at = (STATES + k if name else 0 for k, name in enumerate(state_formats))
    a_scales, b_scales, c_scales = (
        STATES + states + k if name in ("int8", "uint8") else 0
        for k, name in enumerate(state_formats)
    )
    g_size, w_size = (4 if formats[column] == "float32" else 2 for column in (GRADIENTS, WEIGHTS))
    unpacked = set(formats) <= {None, "bool", "float32"} and not factored
    piece = _WHOLE_CHUNK if unpacked else SCALED_BLOCK

    # The tests of the constants above are compiled away.
    def update(
        chunks: Any,
        tensors: Any,
        ids: Any,
        rows: Any,
        roots: Any,
        numbers: Any,
        first: int,
        end: int,
    ) -> None:
        g_buffer, w_buffer, a_buffer, b_buffer, c_buffer = (
            scratch(),
            scratch(),
            scratch(),
            scratch(),
            scratch(),
        )
        for chunk in range(first, end):
            tensor, start, stop = chunks[chunk]
            size, height, width, row, clear, stochastic, noise = tensors[tensor]
            s = CommonScalars(*to_fixed_tuple(rows[row], COMMON_SCALARS))
            scalars = scalars_type(*to_fixed_tuple(rows[row, COMMON_SCALARS:], scalar_count))
            root, own = _F32(roots[tensor]), ids[:, tensor]
            step_size = _F32(0 if measures else numbers[tensor])
            w_squares = u_squares = counted = _F32(0)
            if unpacked and not measures:
                # NumPy's arrays start inside a cache line. Moving the cuts makes the loads aligned.
                lead = -address(data(own[WEIGHTS], _F32)) % CACHE_LINE // 4
                start, stop = min(start + lead, size) if start else 0, min(stop + lead, size)
            w_key, a_key = rounding_key(s.step, 0), rounding_key(s.step, 1)
            b_key, c_key = rounding_key(s.step, 2), rounding_key(s.step, 3)
            if masked:
                mask = data(own[MASKS], np.uint8)
            if averaged:
                average = data(own[AVERAGES], _F32)

            for at in range(start, stop, piece):
                n = min(piece, stop - at)
                gradient = load_g(own[GRADIENTS], own[0], at, n, g_buffer)
                weights = load_w(own[WEIGHTS], own[0], at, n, w_buffer)
                state_a = load_a(own[a_at], own[a_scales], at, n, a_buffer)
                state_b = load_b(own[b_at], own[b_scales], at, n, b_buffer)
                if factored:
                    state_a, state_b = a_buffer, b_buffer
                    spread_factors(own[a_at], own[b_at], height, width, at, n, state_a, state_b)
                state_c = load_c(own[c_at], own[c_scales], at, n, c_buffer)

                for i in range(n):
                    old_w = weights[i]
                    old_a = state_a[i] if has_a else None
                    old_b = state_b[i] if has_b else None
                    old_c = state_c[i] if has_c else None
                    g = gradient[i] * s.gradient_factor * root * root
                    g = s.max_value if g > s.max_value else -s.max_value if g < -s.max_value else g
                    g = g + s.l2 * old_w if s.l2 != 0 else g
                    w = old_w if gives_direction else old_w * s.shrink
                    if no_state:
                        w = apply(scalars, w, g)
                    elif one_state:
                        w, a = apply(scalars, w, g, old_a)
                    elif two_states:
                        w, a, b = apply(scalars, w, g, old_a, old_b)
                    else:
                        w, a, b, c = apply(scalars, w, g, old_a, old_b, old_c)

                    trained = mask[at + i] != 0 if masked else True
                    if measures:
                        w_squares += old_w * old_w if trained else _F32(0)
                        u_squares += w * w if trained else _F32(0)
                        counted += _F32(1) if trained else _F32(0)
                        continue
                    if gives_direction:
                        w = old_w * s.shrink - step_size * w
                    weights[i] = w if trained else old_w
                    if has_a:
                        state_a[i] = a if trained else old_a
                    if has_b:
                        state_b[i] = b if trained else old_b
                    if has_c:
                        state_c[i] = c if trained else old_c
                    if averaged:
                        mean = old_w if s.start_average != 0 else average[at + i]
                        average[at + i] = mean + s.average_rate * (w - mean) if trained else old_w

                if not unpacked and not measures:
                    block = noise + at // SCALED_BLOCK
                    w_noise, a_noise = block_noise(block, w_key), block_noise(block, a_key)
                    b_noise, c_noise = block_noise(block, b_key), block_noise(block, c_key)
                    fetch_block(own[GRADIENTS], at + SCALED_BLOCK, g_size)
                    store_w(own[WEIGHTS], own[0], at, n, weights, stochastic != 0, w_noise)
                    store_a(own[a_at], own[a_scales], at, n, state_a, True, a_noise)
                    fetch_block(own[WEIGHTS], at + SCALED_BLOCK, w_size)
                    store_b(own[b_at], own[b_scales], at, n, state_b, True, b_noise)
                    store_c(own[c_at], own[c_scales], at, n, state_c, True, c_noise)
            if measures:
                numbers[3 * chunk], numbers[3 * chunk + 1] = w_squares, u_squares
                numbers[3 * chunk + 2] = counted
            elif clear:
                stored = data(own[GRADIENTS], gradient_type)
                for i in range(start, stop):
                    stored[i] = 0

    if rule.source is None:
        sums: dict[str, Any] = dict(fastmath={"reassoc"}) if measures else {}
        return _compiled(update, (apply.__name__, formats, measures), rule.function, **sums)
    try:
        return _compiled(update, None)
    except NumbaError as error:
        log = logging.getLogger("vkcompute")
        log.warning("%s runs in NumPy, since Numba cannot compile its Python rule", rule.shader)
        log.debug("%s", error)
        return None
