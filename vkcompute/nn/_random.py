"""The random numbers of new weights and of dropout."""

from typing import Any

import numpy as np

from .._array import Array, fed_number
from .._dtypes import FLOAT32, INT32
from .._errors import Error
from .._maths import Function, row_major
from .._tape import local
from ..ops._launch import Positions, apply

_RESOLUTION = 2**24  # of RANDOM_BELOW in shaders/include/functions.glsl
_generator = np.random.default_rng()


def manual_seed(seed: int) -> None:
    """Seed the weights of new layers, and every `Dropout` that has no seed of its own."""
    global _generator
    if local.capturing:
        raise Error("manual_seed cannot be replayed; call it outside the captured function")
    _generator = seeded(seed)


def seeded(seed: int) -> np.random.Generator:
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"a seed is a whole number, 0 or more, not {seed!r}")
    return np.random.default_rng(seed)


def generator() -> np.random.Generator:
    return _generator


def dropout_factors(like: Array, p: float, own: np.random.Generator | None) -> Array:
    """0 with probability p, and else 1 / (1 − p). Each replay draws a new key for them."""

    def draw() -> Any:
        return (own or generator()).integers(-(2**31), 2**31, dtype=np.int32)

    tape = local.tape
    key = int(draw()) if tape is None else fed_number(tape, like._compute, INT32, draw)
    positions = Positions(like.shape, row_major(like.shape))
    return apply(
        Function.RANDOM_BELOW,
        positions,
        key,
        round((1 - p) * _RESOLUTION),
        compute=like._compute,
        integers=True,
        dtype=FLOAT32,
        scale=1 / (1 - p) if p < 1 else 0.0,
    )
