"""Norms of gradients, block by block and in float64."""

from collections.abc import Sequence
from math import hypot, inf, isnan, nan, sqrt

import numpy as np

from ..._base.dtypes import DType, HostArray
from ..._base.slices import blocks


def combined(norms: Sequence[float]) -> float:
    return nan if any(map(isnan, norms)) else hypot(*norms)


def tensor_norm(gradient: HostArray, mask: HostArray | None, factor: float, dtype: DType) -> float:
    """The norm of the gradient as the update sees it: in `dtype`, unscaled and masked."""
    norms = []
    for index in blocks(gradient.shape):
        g = gradient[index].astype(dtype, copy=False)
        if mask is not None:
            g = np.where(mask[index], g, 0)
        norms.append(_block_norm(g if abs(factor) == 1 else g * factor))
    return combined(norms)


def _block_norm(g: HostArray) -> float:
    if g.itemsize < 8:
        return sqrt(np.square(g, dtype=np.float64).sum())
    # The squares of float64 values have no wider type to go to.
    largest = float(np.abs(g).max())
    return largest * sqrt(np.square(g / largest).sum()) if 0 < largest < inf else largest
