"""How the compiled loops load and store an element of each format."""

from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
from numba.extending import overload

from .. import random
from ..numba_pointers import data, inlined, moved
from . import formats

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
def noise_at(first: Any, i: int) -> Any:
    return _U(first + _U(_U(i) * _U(random.NOISE_STEP)))


class Access(NamedTuple):
    """`decode(stored, scale)` gives a float32, and `encode(value, stochastic, noise)` the reverse.

    For 8-bit codes that is a level, which `pack` stores once the block's largest is known.
    """

    dtype: Any
    decode: Any
    encode: Any
    has_codes: bool = False
    is_signed: bool = False


@inlined
def _from_float32(stored: Any, scale: Any) -> Any:
    return stored


@inlined
def _to_float32(value: Any, stochastic: bool, noise: Any) -> Any:
    return value


@inlined
def _from_float16(stored: Any, scale: Any) -> Any:
    return formats.from_float16(stored)


@inlined
def _from_bfloat16(stored: Any, scale: Any) -> Any:
    return formats.from_bfloat16(stored)


@inlined
def _from_int8(stored: Any, scale: Any) -> Any:
    return formats.from_codes(stored, scale, True)


@inlined
def _to_int8(value: Any, stochastic: bool, noise: Any) -> Any:
    return formats.to_levels(value, True, noise)


@inlined
def _from_uint8(stored: Any, scale: Any) -> Any:
    return formats.from_codes(stored, scale, False)


@inlined
def _to_uint8(value: Any, stochastic: bool, noise: Any) -> Any:
    return formats.to_levels(value, False, noise)


@inlined
def pack(levels: Any, count: int, top: Any, signed: bool, codes: Any, scale_at: Any) -> None:
    scale = scale_at[0] = formats.scale_for(top, signed)
    for i in range(count):
        codes[i] = formats.to_codes(levels[i], scale, signed)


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
ACCESS: dict[str | None, Access] = {
    **dict.fromkeys([None, "float32"], Access(np.float32, _from_float32, _to_float32)),
    "float16": Access(np.uint16, _from_float16, formats.to_float16),
    **dict.fromkeys(["bfloat16", "int16"], Access(np.uint16, _from_bfloat16, formats.to_bfloat16)),
    "int8": Access(np.int8, _from_int8, _to_int8, has_codes=True, is_signed=True),
    "uint8": Access(np.uint8, _from_uint8, _to_uint8, has_codes=True),
}
