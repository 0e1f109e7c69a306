"""How the compiled loops load and store each format.

A loader gives a pointer to `count` elements as float32, from element `start` of the array with
this id. It unpacks them into `buffer` if they are stored otherwise; its storer then packs them.
"""

from types import FunctionType
from typing import Any

import numpy as np
from numba.extending import overload

from .. import random
from . import formats
from .numba_pointers import as_integers, data, inlined, moved
from .rule import SCALED_BLOCK

_U: Any = np.uint32

for _module in (formats, random):
    for _function in vars(_module).values():
        if isinstance(_function, FunctionType) and _function is not formats.select:
            inlined(_function)


@overload(formats.select, jit_options={"forceinline": True})
def _select(condition: Any, a: Any, b: Any) -> Any:
    def choose(condition: Any, a: Any, b: Any) -> Any:
        return a if condition else b

    return choose


@inlined
def _noise(first: Any, i: int) -> Any:
    return _U(first + _U(_U(i) * _U(random.NOISE_STEP)))


@inlined
def _load_nothing(array: Any, scales: Any, start: int, count: int, buffer: Any) -> Any:
    return buffer


@inlined
def _load_float32(array: Any, scales: Any, start: int, count: int, buffer: Any) -> Any:
    return moved(data(array, np.float32), start)


@inlined
def _store_nothing(
    array: Any, scales: Any, start: int, count: int, values: Any, stochastic: bool, noise: Any
) -> None:
    pass


@inlined
def _load_float16(array: Any, scales: Any, start: int, count: int, buffer: Any) -> Any:
    halves = moved(data(array, np.uint16), start)
    for i in range(count):
        buffer[i] = formats.from_float16(halves[i])
    return buffer


@inlined
def _store_float16(
    array: Any, scales: Any, start: int, count: int, values: Any, stochastic: bool, noise: Any
) -> None:
    halves = moved(data(array, np.uint16), start)
    for i in range(count):
        halves[i] = formats.to_float16(values[i], stochastic, _noise(noise, i))


@inlined
def _load_bfloat16(array: Any, scales: Any, start: int, count: int, buffer: Any) -> Any:
    halves = moved(data(array, np.uint16), start)
    for i in range(count):
        buffer[i] = formats.from_bfloat16(halves[i])
    return buffer


@inlined
def _store_bfloat16(
    array: Any, scales: Any, start: int, count: int, values: Any, stochastic: bool, noise: Any
) -> None:
    halves = moved(data(array, np.uint16), start)
    for i in range(count):
        halves[i] = formats.to_bfloat16(values[i], stochastic, _noise(noise, i))


@inlined
def _unpack(codes: Any, scales: Any, start: int, count: int, buffer: Any, signed: bool) -> Any:
    codes, scale = moved(codes, start), data(scales, np.int32)[start // SCALED_BLOCK]
    for i in range(count):
        buffer[i] = formats.from_codes(codes[i], scale, signed)
    return buffer


@inlined
def _pack(
    codes: Any, scales: Any, start: int, count: int, values: Any, signed: bool, noise: Any
) -> None:
    codes, levels, top = moved(codes, start), as_integers(values), np.int32(0)
    for i in range(count):
        level = formats.to_levels(values[i], signed, _noise(noise, i))
        levels[i], top = level, max(top, formats.finite_size(level, signed))
    scale = formats.scale_for(top, signed)
    data(scales, np.int32)[start // SCALED_BLOCK] = scale
    for i in range(count):
        codes[i] = formats.to_codes(levels[i], scale, signed)


@inlined
def _load_int8(array: Any, scales: Any, start: int, count: int, buffer: Any) -> Any:
    return _unpack(data(array, np.int8), scales, start, count, buffer, True)


@inlined
def _store_int8(
    array: Any, scales: Any, start: int, count: int, values: Any, stochastic: bool, noise: Any
) -> None:
    _pack(data(array, np.int8), scales, start, count, values, True, noise)


@inlined
def _load_uint8(array: Any, scales: Any, start: int, count: int, buffer: Any) -> Any:
    return _unpack(data(array, np.uint8), scales, start, count, buffer, False)


@inlined
def _store_uint8(
    array: Any, scales: Any, start: int, count: int, values: Any, stochastic: bool, noise: Any
) -> None:
    _pack(data(array, np.uint8), scales, start, count, values, False, noise)


@inlined
def spread_factors(
    rows: Any, columns: Any, height: int, width: int, start: int, count: int, a: Any, b: Any
) -> None:
    """Fills the buffers `a` and `b` with the factor of each element's row, and of its column."""
    row, column = divmod(start, width)
    done = 0
    while done < count:
        length = min(count - done, width - column)
        by_row = data(rows, np.float32)[row]
        by_column = moved(data(columns, np.float32), row // height * width + column)
        for i in range(length):
            a[done + i], b[done + i] = by_row, by_column[i]
        row, column, done = row + 1, 0, done + length


# By the name of the array's type.
ACCESS: dict[str | None, tuple[Any, Any]] = {
    None: (_load_nothing, _store_nothing),
    "float32": (_load_float32, _store_nothing),
    "float16": (_load_float16, _store_float16),
    "bfloat16": (_load_bfloat16, _store_bfloat16),
    "int16": (_load_bfloat16, _store_bfloat16),
    "int8": (_load_int8, _store_int8),
    "uint8": (_load_uint8, _store_uint8),
}
