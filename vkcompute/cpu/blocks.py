"""Cuts arrays of any strides into blocks that stay in the cache."""

from collections.abc import Iterator
from math import prod

from .._backend import Shape

# A rule's operands and temporaries of this length fit a core's second-level cache together.
BLOCK_ELEMENTS = 32768

Index = tuple[int | slice | None, ...]


def blocks(shape: Shape) -> Iterator[Index]:
    """Indices that cover the shape once. Each gives a view of at least one dimension."""
    if not shape:
        yield (None,)
        return
    row = prod(shape[1:])
    if row > BLOCK_ELEMENTS:
        yield from ((i, *rest) for i in range(shape[0]) for rest in blocks(shape[1:]))
    elif row:
        rows = BLOCK_ELEMENTS // row
        yield from ((slice(i, i + rows),) for i in range(0, shape[0], rows))
