"""Reads and writes stretches of weights and states in any of their formats, with NumPy."""

from typing import Any

import numpy as np

from ..._base.dtypes import HostArray
from ..random import NOISE_STEP, block_noise
from . import formats
from .rule import SCALED_BLOCK


def noise_for(first_block: int, key: Any, start: int, like: HostArray) -> HostArray:
    """For the elements of a tensor from `start` on."""
    first, skipped = divmod(start, SCALED_BLOCK)
    blocks = np.arange(first, -(-(start + like.size) // SCALED_BLOCK), dtype=np.uint32)
    steps = np.arange(SCALED_BLOCK, dtype=np.uint32) * np.uint32(NOISE_STEP)
    noise: HostArray = block_noise(blocks + np.uint32(first_block), key)[:, None] + steps
    return noise.reshape(-1)[skipped : skipped + like.size].reshape(like.shape)


def _each_elements(scales: HostArray, start: int, count: int) -> HostArray:
    first, skipped = divmod(start, SCALED_BLOCK)
    end = -(-(start + count) // SCALED_BLOCK)
    return np.repeat(scales[first:end], SCALED_BLOCK)[skipped : skipped + count]


def unpacked(codes: HostArray, scales: HostArray | None, start: int = 0) -> HostArray:
    """`codes` are a state's elements from `start` on, and `scales` all of its scales."""
    if scales is None:
        values = formats.from_bfloat16(codes.view(np.uint16))
    else:
        own = _each_elements(scales, start, codes.size).reshape(codes.shape)
        values = formats.from_codes(codes, own, codes.dtype == np.int8)
    return np.asarray(values)


def pack(
    values: HostArray, codes: HostArray, scales: HostArray | None, start: int, noise: Any
) -> None:
    """With scales, the values are flat and `start` begins a block."""
    if scales is None:
        codes.view(np.uint16)[...] = formats.to_bfloat16(values, True, noise)
        return
    signed = codes.dtype == np.int8
    levels = formats.to_levels(values, signed, noise)
    tops = np.maximum.reduceat(
        formats.finite_size(levels, signed), np.arange(0, len(levels), SCALED_BLOCK)
    )
    scales[start // SCALED_BLOCK :][: len(tops)] = formats.scale_for(tops, signed)
    codes[...] = formats.to_codes(levels, _each_elements(scales, start, len(levels)), signed)


def rounded_at_random(values: HostArray, dtype: Any, noise: HostArray) -> HostArray:
    narrow = formats.to_float16 if dtype.name == "float16" else formats.to_bfloat16
    rounded: HostArray = narrow(values, True, noise).view(dtype.newbyteorder("="))
    return rounded
