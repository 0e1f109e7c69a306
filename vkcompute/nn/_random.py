"""The random numbers of new weights and of dropout."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._array.array import Array, backend_of, wrap
from .._array.functions import cos, log, sqrt
from .._array.modes import mode, refuse_in_static
from .._array.operands import apply, converted
from .._base.dtypes import FLOAT32, INT32
from .._base.errors import Error
from .._base.tensor import iota, row_major
from .._engine.backend import Backend
from .._kernels.elementwise import Function
from .._kernels.random import NOISE_STEP, random_bits

_RESOLUTION = 2**24  # of RANDOM_BELOW in shaders/include/functions.glsl
_generator = np.random.default_rng()
_rank_bits = 0

RANDOM_24_BITS = Function(61, lambda i, key: random_bits(i.astype("u4"), key.astype("u4")) >> 8)
RANDOM_BELOW = Function(14, lambda i, key, limit: RANDOM_24_BITS.numpy(i, key) < limit)


def manual_seed(seed: int) -> None:
    """Seed the weights of new layers, and every `Dropout` that has no seed of its own."""
    global _generator
    refuse_in_static("call manual_seed")
    _generator = seeded(seed)


def vary_dropout_by_rank(rank: int) -> None:
    """Ranks that use one seed still get the same new weights, but drop different elements."""
    global _rank_bits
    _rank_bits = rank * NOISE_STEP % 2**31


def seeded(seed: int) -> np.random.Generator:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"a seed is a whole number, 0 or more, not {seed!r}")
    return np.random.default_rng(seed)


def generator() -> np.random.Generator:
    return _generator


def dropout_key(backend: Backend, own: np.random.Generator | None) -> Array | int:
    """A new key for random numbers. In a capture it is data, and a static replay draws it anew."""

    def draw(_: object = None) -> Any:
        key = (own or generator()).integers(-(2**31), 2**31, dtype=np.int32)
        return np.array(key ^ np.int32(_rank_bits))

    def new_key() -> Array | int:
        if (capture := mode.capture) is None:
            return int(draw())
        return wrap(backend.fed((), INT32, draw) if capture.is_static else backend.upload(draw()))

    return new_key() if mode.checkpoint is None else mode.checkpoint.remembered(new_key)


def uniform(backend: Backend, size: Sequence[int]) -> Array:
    """From 0 to just below 1."""
    shape = tuple(size)
    positions, key = wrap(iota(backend, shape, row_major(shape))), dropout_key(backend, None)
    return apply(
        RANDOM_24_BITS, positions, key, integers=True, type_=FLOAT32, scale=1 / _RESOLUTION
    )


def normal(backend: Backend, size: Sequence[int]) -> Array:
    """Box and Muller's transform."""
    radius = sqrt(abs(2 * log(1 - uniform(backend, size))))
    return radius * cos(np.pi * uniform(backend, size))


def integers(backend: Backend, low: int, high: int, size: Sequence[int]) -> Array:
    if high - low > _RESOLUTION:
        raise Error("on the device, random integers can take at most 2²⁴ values")
    return converted(uniform(backend, size) * (high - low), INT32) + low


def dropout_factors(like: Array, p: float, key: Array | int) -> Array:
    """0 with probability p, and else 1 / (1 − p)."""
    positions = wrap(iota(backend_of(like), like.shape, row_major(like.shape)))
    limit = round((1 - p) * _RESOLUTION)
    scale = 1 / (1 - p) if p < 1 else 0.0
    return apply(RANDOM_BELOW, positions, key, limit, integers=True, type_=FLOAT32, scale=scale)
