"""Random numbers from a counter and a key; shaders/include/random.glsl is the twin."""

from typing import Any

import numpy as np

_U: Any = np.uint32  # Numba would widen every result.


def scrambled(x: Any) -> Any:
    x = _U(_U(x ^ x >> 16) * _U(0x85EBCA6B))
    x = _U(_U(x ^ x >> 13) * _U(0xC2B2AE35))
    return _U(x ^ x >> 16)


def random_bits(counter: Any, key: Any) -> Any:
    """Both are uint32."""
    return scrambled(scrambled(counter) + key)


def first_counter(noise: int, step: float, stream: int) -> Any:
    """Element i of a tensor is rounded with scrambled(this + i), as in update.glsl."""
    return _U((4 * noise + np.int64(scrambled(_U(4 * int(step) + stream)))) & 0xFFFFFFFF)
