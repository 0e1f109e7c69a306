"""Random numbers from a counter and a key; shaders/include/random.glsl is the twin."""

from typing import Any

import numpy as np


def _scrambled(x: Any) -> Any:
    x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
    return x ^ x >> 16


def random_bits(counter: Any, key: Any) -> Any:
    """Both are uint32."""
    return _scrambled(_scrambled(counter) + key)
