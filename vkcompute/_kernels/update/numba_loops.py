"""The fused loops that Numba compiles around the Python rules. Importing this imports Numba.

They take raw addresses, so that one call without the GIL covers any number of tensors. Their
arithmetic is that of the NumPy path, operation for operation.
"""

import logging
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import NumbaError
from numba.np.unsafe.ndarray import to_fixed_tuple

from .. import random
from ..numba_pointers import (
    CACHE_LINE,
    address,
    as_integers,
    data,
    fetch_ahead,
    inlined,
    moved,
    scratch,
)
from ..numba_teams import Loop, all_done, compiled, first_run, next_run
from ..random import block_noise, rounding_key
from . import formats as number_formats
from . import numba_formats
from . import rule as rule_module
from .formats import finite_size
from .numba_formats import ACCESS, noise_at, pack, spread_factors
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

_INLINED = number_formats, random, numba_formats, rule_module
_WHOLE_CHUNK = 2**30
_F32, _I32 = np.float32, np.int32

# loop(chunks, tensors, ids, rows, roots, numbers, progress, role) is run by a `Team`, and returns
# whether all the chunks are done. `numbers` are the chunks' sums, or the tensors' step sizes.
_TABLES = *[types.int64[:, ::1]] * 2, types.uintp[:, ::1], types.float32[:, ::1]
_SIGNATURE = types.boolean(*_TABLES, *[types.float64[::1]] * 2, types.int64[::1], types.int64)


def _compiled(function: Any, key: tuple[Any, ...] | None, *calls: Any, **options: Any) -> Loop:
    """`calls` are any further functions that it inlines."""
    return compiled(function, _SIGNATURE, key, (*_INLINED, *calls), **options)


@cache
def squares_loop(gradient_format: str, masked: bool) -> Loop:
    """It gives each chunk's sum of squares, in float64."""
    stored_type, decode, *_ = ACCESS[gradient_format]

    def sum_squares(
        chunks: Any,
        tensors: Any,
        ids: Any,
        rows: Any,
        roots: Any,
        sums: Any,
        progress: Any,
        role: int,
    ) -> Any:
        first, end = first_run(progress, len(chunks), role)
        while first < end:
            for chunk in range(first, end):
                tensor, start, stop = chunks[chunk]
                _, _, _, row, _, _, _ = tensors[tensor]
                factor, total = rows[row, 0], 0.0
                gradient = moved(data(ids[GRADIENTS, tensor], stored_type), start)
                if masked:
                    mask = moved(data(ids[MASKS, tensor], np.uint8), start)
                for i in range(stop - start):
                    g = np.float64(decode(gradient[i], 0) * factor)
                    if masked:
                        g = g if mask[i] else np.float64(0)
                    total += g * g
                sums[chunk] = total
            first, end = next_run(progress, len(chunks), end - first, role)
        return all_done(progress, len(chunks), role)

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
    (g_type, decode_g, *_), (w_type, decode_w, encode_w, *_) = (
        ACCESS[formats[x]] for x in (GRADIENTS, WEIGHTS)
    )
    a_type, decode_a, encode_a, a_codes, a_signed = ACCESS[state_formats[0]]
    b_type, decode_b, encode_b, b_codes, b_signed = ACCESS[state_formats[1]]
    c_type, decode_c, encode_c, c_codes, c_signed = ACCESS[state_formats[2]]
    # The columns of the states and their scales. Where there is none, any will do.
    a_at, b_at, c_at = (STATES + k if name else 0 for k, name in enumerate(state_formats))
    a_scales, b_scales, c_scales = range(STATES + states, STATES + states + 3)
    # Rounding, scales and spread factors all go by blocks.
    by_blocks = factored or not {*formats[WEIGHTS:]} <= {None, "float32"}
    piece = SCALED_BLOCK if by_blocks else _WHOLE_CHUNK

    # The tests of the constants above are compiled away.
    def update(
        chunks: Any,
        tensors: Any,
        ids: Any,
        rows: Any,
        roots: Any,
        numbers: Any,
        progress: Any,
        role: int,
    ) -> Any:
        a_buffer, b_buffer = scratch(), scratch()
        a_levels = as_integers(a_buffer)
        b_levels = as_integers(b_buffer)
        c_levels = as_integers(scratch())
        first, end = first_run(progress, len(chunks), role)
        chunk = first
        while chunk < end:
            tensor, start, stop = chunks[chunk]
            size, height, width, row, clear, stochastic, noise = tensors[tensor]
            s = CommonScalars(*to_fixed_tuple(rows[row], COMMON_SCALARS))
            scalars = scalars_type(*to_fixed_tuple(rows[row, COMMON_SCALARS:], scalar_count))
            root, own = _F32(roots[tensor]), ids[:, tensor]
            is_treated = True
            if by_blocks:  # Only these loops are slow enough for a copy without that to pay.
                is_treated = (
                    s.gradient_factor != 1 or root != 1 or s.max_value < np.inf or s.l2 != 0
                )
            step_size = _F32(0 if measures else numbers[tensor])
            w_squares = u_squares = counted = _F32(0)
            if not by_blocks and not measures:
                # NumPy's arrays start inside a cache line. Moving the cuts makes the loads aligned.
                lead = -address(data(own[WEIGHTS], _F32)) % CACHE_LINE // 4
                start, stop = min(start + lead, size) if start else 0, min(stop + lead, size)
            w_key, a_key = rounding_key(s.step, 0), rounding_key(s.step, 1)
            b_key, c_key = rounding_key(s.step, 2), rounding_key(s.step, 3)

            for at in range(start, stop, piece):
                n, block = min(piece, stop - at), at // SCALED_BLOCK
                gradient = moved(data(own[GRADIENTS], g_type), at)
                weights = moved(data(own[WEIGHTS], w_type), at)
                state_a = moved(data(own[a_at], a_type), at)
                state_b = moved(data(own[b_at], b_type), at)
                state_c = moved(data(own[c_at], c_type), at)
                if factored:
                    state_a, state_b = a_buffer, b_buffer
                    spread_factors(own[a_at], own[b_at], height, width, at, n, state_a, state_b)
                if masked:
                    mask = moved(data(own[MASKS], np.uint8), at)
                if averaged:
                    average = moved(data(own[AVERAGES], _F32), at)
                a_scale = data(own[a_scales], _I32)[block] if a_codes else _I32(0)
                b_scale = data(own[b_scales], _I32)[block] if b_codes else _I32(0)
                c_scale = data(own[c_scales], _I32)[block] if c_codes else _I32(0)
                w_noise = block_noise(noise + block, w_key)
                a_noise = block_noise(noise + block, a_key)
                b_noise = block_noise(noise + block, b_key)
                c_noise = block_noise(noise + block, c_key)
                a_top = b_top = c_top = _I32(0)
                if by_blocks:  # These loops are too long for the processor to look ahead itself.
                    fetch_ahead(gradient), fetch_ahead(weights)
                    if has_a and not factored:
                        fetch_ahead(state_a)
                    if has_b and not factored:
                        fetch_ahead(state_b)

                for i in range(n):
                    old_w = decode_w(weights[i], 0)
                    old_a = decode_a(state_a[i], a_scale) if has_a else None
                    old_b = decode_b(state_b[i], b_scale) if has_b else None
                    old_c = decode_c(state_c[i], c_scale) if has_c else None
                    g = decode_g(gradient[i], 0)
                    if is_treated:
                        g, limit = g * s.gradient_factor * root * root, s.max_value
                        g = limit if g > limit else -limit if g < -limit else g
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

                    trained = mask[i] != 0 if masked else True
                    if measures:
                        w_squares += old_w * old_w if trained else _F32(0)
                        u_squares += w * w if trained else _F32(0)
                        counted += _F32(1) if trained else _F32(0)
                        continue
                    if gives_direction:
                        w = old_w * s.shrink - step_size * w
                    weights[i] = encode_w(
                        _F32(w if trained else old_w), stochastic != 0, noise_at(w_noise, i)
                    )
                    if has_a and not factored:
                        new_a = encode_a(_F32(a if trained else old_a), True, noise_at(a_noise, i))
                        if a_codes:
                            a_levels[i], a_top = new_a, max(a_top, finite_size(new_a, a_signed))
                        else:
                            state_a[i] = new_a
                    if has_b and not factored:
                        new_b = encode_b(_F32(b if trained else old_b), True, noise_at(b_noise, i))
                        if b_codes:
                            b_levels[i], b_top = new_b, max(b_top, finite_size(new_b, b_signed))
                        else:
                            state_b[i] = new_b
                    if has_c:
                        new_c = encode_c(_F32(c if trained else old_c), True, noise_at(c_noise, i))
                        if c_codes:
                            c_levels[i], c_top = new_c, max(c_top, finite_size(new_c, c_signed))
                        else:
                            state_c[i] = new_c
                    if averaged:
                        mean = old_w if s.start_average != 0 else average[i]
                        average[i] = mean + s.average_rate * (w - mean) if trained else old_w

                if a_codes and not measures:
                    pack(
                        a_levels,
                        n,
                        a_top,
                        a_signed,
                        state_a,
                        moved(data(own[a_scales], _I32), block),
                    )
                if b_codes and not measures:
                    pack(
                        b_levels,
                        n,
                        b_top,
                        b_signed,
                        state_b,
                        moved(data(own[b_scales], _I32), block),
                    )
                if c_codes and not measures:
                    pack(
                        c_levels,
                        n,
                        c_top,
                        c_signed,
                        state_c,
                        moved(data(own[c_scales], _I32), block),
                    )
            if measures:
                numbers[3 * chunk], numbers[3 * chunk + 1] = w_squares, u_squares
                numbers[3 * chunk + 2] = counted
            elif clear:
                stored = data(own[GRADIENTS], g_type)
                for i in range(start, stop):
                    stored[i] = 0
            chunk += 1
            if chunk == end:
                first, end = next_run(progress, len(chunks), end - first, role)
                chunk = first
        return all_done(progress, len(chunks), role)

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
