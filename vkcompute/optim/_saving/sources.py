"""Saved tensors, read a bounded piece at a time."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._base.dtypes import INT32, DType, HostArray
from ..._base.tensor import Shape
from ..._kernels.update.formats import TOP_LEVEL, scale_for
from ..._kernels.update.numpy_formats import unpacked
from ...learning._packed import CODES, SCALES, scales_shape


class Source(NamedTuple):
    """`parts` gives the tensor's elements in order."""

    shape: Shape
    parts: Callable[[], Iterable[HostArray]]


def _values(codes: Source, dtype: DType, scales: HostArray | None) -> Iterator[HostArray]:
    start = 0
    for part in codes.parts():
        yield unpacked(np.ascontiguousarray(part, dtype).reshape(-1), scales, start)
        start += part.size


def _checked_scales(source: Source, codes: Source, signed: bool, name: str) -> HostArray:
    scales = np.concatenate([[], *(part.reshape(-1) for part in source.parts())])
    valid = (scales >= 0) & (scales <= scale_for(TOP_LEVEL, signed))
    if source.shape != scales_shape(codes.shape) or not valid.all():
        raise ValueError(f"the scales of {name} do not fit its codes")
    return scales.astype(INT32.dtype)


def with_codes_unpacked(saved: Mapping[str, Source]) -> dict[str, Source]:
    """Each state as floats. Packing those again in the same format gives the same codes."""
    sources, left = {}, dict(saved)
    for key in saved:
        name, _, stored_as = key.partition(".")
        if stored_as in CODES:
            codes, dtype, scales = left.pop(key), CODES[stored_as], None
            if dtype.itemsize == 1:
                own = left.pop(f"{name}.{SCALES}")
                scales = _checked_scales(own, codes, dtype.kind == "i", name)
            sources[name] = Source(codes.shape, partial(_values, codes, dtype, scales))
    return sources | left
