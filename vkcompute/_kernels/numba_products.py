"""Compiled loops for 16-bit and nf4 weights, which read them where they lie.

They take a *job*: an array of the numbers below, among which arrays are raw addresses.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types
from numba.extending import register_jitable

from .._base.dtypes import PACKED_NF4, ElementType
from . import nf4
from .numba_pointers import SCRATCH_FLOATS, at_address, fetch_ahead, inlined, moved, scratch
from .numba_teams import Loop, all_done, compiled, first_run, next_run
from .update import formats, numba_formats

# Row i of the weight starts at element FIRST + i · PITCH. The result has a pitch of its own.
WEIGHT, FIRST, PITCH, HEIGHT, WIDTH, RESULT, RESULT_PITCH, FACTOR, FACTOR_ROWS = range(9)
CHUNKS = 128  # that a team divides the weight's rows into
_AHEAD = 1024  # elements
_in_any_order = register_jitable(error_model="numpy", fastmath={"reassoc", "contract"})
_PAIRS, _PAIRS_IN_A_BLOCK = nf4.PAIRS.view(np.float32).reshape(256, 2), nf4.SHARING_A_SCALE // 2


def _decoder(type_: ElementType) -> Any:
    """decode(address, first, count, target) widens so many elements. Those of nf4 are whole 64s."""
    if type_.block_elements == 1:
        widen = numba_formats.ACCESS[type_.dtype.name].decode

        def decode_floats(address: int, first: int, count: int, target: Any) -> None:
            source = moved(at_address(address, np.uint16), first)
            for i in range(count):
                target[i] = widen(source[i], 0)

        return inlined(decode_floats)

    size, block_bytes, is_packed = type_.block_elements, type_.block_bytes, type_ is PACKED_NF4

    def decode_codes(address: int, first: int, count: int, target: Any) -> None:
        for done in range(0, count, 2 * _PAIRS_IN_A_BLOCK):
            block, within = divmod(first + done, size)
            start = address + block * block_bytes
            word = at_address(start + size // 2, np.uint32)[0]
            if is_packed:  # nf4.py describes the fields.
                word = np.uint32((word >> 24 << 23) + ((word >> within // 64 * 6 & 63) << 20))
            scale, codes = (
                np.uint32(word).view(np.float32),
                at_address(start + within // 2, np.uint8),
            )
            own = moved(target, done)
            for i in range(_PAIRS_IN_A_BLOCK):
                own[2 * i], own[2 * i + 1] = _PAIRS[codes[i], 0], _PAIRS[codes[i], 1]
            for i in range(2 * _PAIRS_IN_A_BLOCK):
                own[i] *= scale

    return inlined(decode_codes)


def _compiled(function: Any, signature: Any, type_: ElementType) -> Loop:
    return compiled(function, signature, (type_.code,), (formats, numba_formats, nf4))


@cache
def widening_loop(type_: ElementType) -> Loop:
    """The result is the weight in float32."""
    decode = _decoder(type_)

    def widen(job: Any) -> bool:
        for row in range(job[HEIGHT]):
            target = moved(at_address(job[RESULT], np.float32), row * job[RESULT_PITCH])
            decode(job[WEIGHT], job[FIRST] + row * job[PITCH], job[WIDTH], target)
        return True

    return _compiled(widen, types.boolean(types.int64[::1]), type_)


@cache
def product_loop(type_: ElementType) -> Loop:
    """For a `Team`. It adds factor @ weight.T to the result, for a row-major factor of few rows."""
    decode, is_quantized = _decoder(type_), type_.block_elements > 1
    widen = numba_formats.ACCESS["bfloat16" if is_quantized else type_.dtype.name].decode

    @_in_any_order
    def one_row(job: Any, first: int, end: int) -> None:
        """It reads the weight straight through, which memory serves the fastest."""
        x, y = at_address(job[FACTOR], np.float32), at_address(job[RESULT], np.float32)
        for column in range(first, end):
            w = moved(at_address(job[WEIGHT], np.uint16), job[FIRST] + column * job[PITCH])
            for k in range(0, job[WIDTH], SCRATCH_FLOATS):
                fetch_ahead(moved(w, k + _AHEAD))
            total = np.float32(0)
            for i in range(job[WIDTH]):
                total += x[i] * widen(w[i], 0)
            y[column] += total

    @_in_any_order
    def few_rows(job: Any, first: int, end: int) -> None:
        """Each piece of four of the weight's rows is widened once."""
        w0, w1, w2, w3 = scratch(), scratch(), scratch(), scratch()
        pitch, width = job[PITCH], job[WIDTH]
        for column in range(first, end, 4):
            for k in range(0, width, SCRATCH_FLOATS):
                count, at = min(SCRATCH_FLOATS, width - k), job[FIRST] + column * pitch + k
                for row, target in enumerate((w0, w1, w2, w3)):
                    decode(job[WEIGHT], at + row * pitch, count, target)
                for row in range(job[FACTOR_ROWS]):
                    x = moved(at_address(job[FACTOR], np.float32), row * width + k)
                    s0 = s1 = s2 = s3 = np.float32(0)
                    for i in range(count):
                        s0, s1 = s0 + x[i] * w0[i], s1 + x[i] * w1[i]
                        s2, s3 = s2 + x[i] * w2[i], s3 + x[i] * w3[i]
                    y = moved(at_address(job[RESULT], np.float32), row * job[RESULT_PITCH])
                    for i, total in enumerate((s0, s1, s2, s3)):
                        y[column + i] += total

    def multiply(job: Any, progress: Any, role: int) -> Any:
        first, end = first_run(progress, CHUNKS, role)
        while first < end:
            start, stop = job[HEIGHT] // 4 * first // CHUNKS, job[HEIGHT] // 4 * end // CHUNKS
            if job[FACTOR_ROWS] == 1 and not is_quantized:
                one_row(job, 4 * start, 4 * stop)
            else:
                few_rows(job, 4 * start, 4 * stop)
            first, end = next_run(progress, CHUNKS, end - first, role)
        return all_done(progress, CHUNKS, role)

    signature = types.boolean(types.int64[::1], types.int64[::1], types.int64)
    return _compiled(multiply, signature, type_)
