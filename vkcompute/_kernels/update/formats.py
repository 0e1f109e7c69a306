"""Low-precision storage; formats.glsl and states.glsl in shaders/include/ are the twins.

Each function works on arrays, and under Numba on single numbers.

A value's level is its float32 bits without the last 20, so there are eight levels to an octave.
An 8-bit code is a level minus its block's scale, which puts the block's largest value at the top
code; code 0 is exactly 0. Levels are the same in every block, so a value that has not changed is
stored again with no error, and stochastic rounding moves the others without bias.

A signed value more than 16 octaves below the top becomes 0. A positive one, which is some rule's
divisor, stops at 32 octaves below. Either way a step can only shrink. What is not finite has a
code of its own, and leaves its neighbours alone: −128 reads as NaN, and 255 as infinity.
"""

from typing import Any

import numpy as np

_U: Any = np.uint32  # Numba would widen every result.
_I: Any = np.int32
_F: Any = np.float32

TOP_LEVEL = 0x7F7
_NOT_FINITE = 0x800  # as a level
_MAGNITUDE, _INFINITE = 0x7FFFFFFF, 0x7F800000
_FLOAT16_BIAS = 112 << 23
_FLOAT16_SMALLEST_NORMAL = _FLOAT16_BIAS + (1 << 23)
HALFWAY = _U(2**31)  # As noise, it rounds to the nearest.


def select(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition, a, b)


def _bits(x: Any) -> Any:
    return _F(x).view(np.uint32)


def _float(bits: Any) -> Any:
    return _U(bits).view(np.float32)


def _round_off(bits: Any, count: int, stochastic: bool, noise: Any) -> Any:
    to_even = _U((1 << count - 1) - 1 + (bits >> count & 1))
    return _U(bits + (_U(noise >> 32 - count) if stochastic else to_even)) >> count


def from_bfloat16(halves: Any) -> Any:
    return _float(_U(halves) << 16)


def to_bfloat16(x: Any, stochastic: bool, noise: Any) -> Any:
    bits = _bits(x)
    halves = _U(_round_off(bits, 16, stochastic, noise))
    return np.uint16(select(_U(bits & _MAGNITUDE) > _U(_INFINITE), _U(0x7FC0), halves))


def from_float16(halves: Any) -> Any:
    magnitude = _U(halves & 0x7FFF)
    bits = _U((magnitude << 13) + _FLOAT16_BIAS)
    bits = select(magnitude < _U(0x400), _bits(_F(_I(magnitude)) * _F(2**-24)), bits)
    bits = select(magnitude >= _U(0x7C00), _U(bits | _INFINITE), bits)
    return _float(bits | _U(halves & 0x8000) << 16)


def to_float16(x: Any, stochastic: bool, noise: Any) -> Any:
    bits = _bits(x)
    magnitude, normal = _U(bits & _MAGNITUDE), _U(_FLOAT16_SMALLEST_NORMAL)
    halves = _U(_round_off(_U(magnitude - _U(_FLOAT16_BIAS)), 13, stochastic, noise))
    steps = _float(np.minimum(magnitude, normal)) * _F(2**24)
    if stochastic:
        subnormal = _U(_round_off(_U(_I(steps * _F(2**20))), 20, True, noise))
    else:
        subnormal = _U(_I(np.rint(steps)))
    halves = select(magnitude < normal, subnormal, np.minimum(halves, _U(0x7C00)))
    halves = select(magnitude > _U(_INFINITE), _U(0x7E00), halves)
    return np.uint16(halves | bits >> 16 & 0x8000)


def from_codes(codes: Any, scale: Any, signed: bool) -> Any:
    code = _I(codes)
    bits = _U(_U(_I(np.abs(code)) + scale) << 20 | _U(code) & _U(0x80000000))
    bits = select(code == (-128 if signed else 255), _U(0x7FC00000 if signed else _INFINITE), bits)
    return _float(select(code != 0, bits, _U(0)))


def to_levels(x: Any, signed: bool, noise: Any) -> Any:
    bits = _bits(x)
    magnitude = _U(bits & _MAGNITUDE)
    level = _I(np.minimum(_U(_round_off(magnitude, 20, True, noise)), _U(TOP_LEVEL)))
    if signed:
        level = select(bits != magnitude, _I(-level), level)
    else:
        level = np.maximum(level, _I(np.minimum(magnitude, _U(1))))
    return select(magnitude >= _U(_INFINITE), _I(_NOT_FINITE), level)


def finite_size(level: Any, signed: bool) -> Any:
    return _I((_I(np.abs(level)) if signed else level) & ~_NOT_FINITE)


def scale_for(top_level: Any, signed: bool) -> Any:
    return np.maximum(_I(top_level - (127 if signed else 254)), _I(0))


def to_codes(level: Any, scale: Any, signed: bool) -> Any:
    if signed:
        code = _I(level - np.minimum(np.maximum(level, _I(-scale)), scale))
    else:
        code = np.minimum(level, np.maximum(_I(level - scale), _I(1)))
    return select(level == _NOT_FINITE, _I(-128 if signed else 255), code)
