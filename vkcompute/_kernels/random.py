"""Random numbers from a counter and a key; shaders/include/random.glsl is the twin."""

from typing import Any

import numpy as np

_U: Any = np.uint32  # Numba would widen every result.
NOISE_STEP = 0x9E3779B9  # The golden ratio spreads a block's noise evenly.


def scrambled(x: Any) -> Any:
    x = _U(_U(x ^ x >> 16) * _U(0x85EBCA6B))
    x = _U(_U(x ^ x >> 13) * _U(0xC2B2AE35))
    return _U(x ^ x >> 16)


def random_bits(counter: Any, key: Any) -> Any:
    """Both are uint32."""
    return scrambled(scrambled(counter) + key)


def rounding_key(step: float, stream: int) -> Any:
    """Stream 0 is for the weights, and the next ones for the states."""
    return scrambled(_U(4 * int(step) + stream))


def block_noise(block: Any, key: Any) -> Any:
    """The noise for rounding a block's first element. Each next one's is NOISE_STEP more.

    So every element's is uniform and new at each step, for one hash in 256.
    """
    return scrambled(_U(block + key))
