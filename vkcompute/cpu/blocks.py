"""Cuts arrays of any strides into blocks that stay in the cache."""

from collections.abc import Iterator
from math import prod

from .._backend import Shape

# A rule's operands and temporaries stay in the cache, and threads seldom contend for the GIL.
BLOCK_ELEMENTS = 65536

Index = tuple[int | slice | None, ...]


def blocks(shape: Shape, elements: int = BLOCK_ELEMENTS) -> Iterator[Index]:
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
