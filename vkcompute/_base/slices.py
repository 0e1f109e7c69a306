"""Cuts arrays of any strides into pieces of bounded size."""

from collections.abc import Iterable, Iterator
from math import prod

import numpy as np

from .dtypes import DType, HostArray
from .tensor import Shape

# A rule's operands and temporaries stay in the cache, and threads seldom contend for the GIL.
BLOCK_ELEMENTS = 65536
PART_ELEMENTS = 2**20  # that move at a time, where a whole copy would be too much
# A partial read or write of a tensor starts at a multiple of this many elements.
WRITE_ALIGNMENT = 256

_Index = tuple[int | slice | None, ...]


def blocks(shape: Shape, elements: int = BLOCK_ELEMENTS) -> Iterator[_Index]:
    """Indices that cover the shape once, in order. Each gives a view of at least one dimension."""
    if not shape:
        yield (None,)
        return
    row = prod(shape[1:])
    if row > elements:
        yield from ((i, *rest) for i in range(shape[0]) for rest in blocks(shape[1:], elements))
    elif row:
        rows = elements // row
        yield from ((slice(i, min(i + rows, shape[0])),) for i in range(0, shape[0], rows))


def in_whole_blocks(parts: Iterable[HostArray], dtype: DType) -> Iterator[tuple[int, HostArray]]:
    """The same elements, cut where a partial write may start, each piece with its position."""
    start, left_over = 0, np.empty(0, dtype)
    for part in parts:
        with np.errstate(over="ignore"):
            values = np.concatenate([left_over, part.astype(dtype, copy=False).ravel()])
        if whole := len(values) - len(values) % WRITE_ALIGNMENT:
            yield start, values[:whole]
        start, left_over = start + whole, values[whole:]
    if len(left_over):
        yield start, left_over
