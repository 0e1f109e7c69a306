"""Cuts tensors into the table of chunks that shaders/include/table.glsl describes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._dtypes import HostArray
from .blocks import Block
from .description import Description
from .pools import Storage, largest_block

# The words of a chunk: its length, its row of scalars, then an offset for each operand.
CHUNK_WORDS = 8
CHUNK_BYTES = 4 * CHUNK_WORDS
_FIRST_OFFSET = 2


class Geometry(NamedTuple):
    workgroup_size: int
    chunk_elements: int
    chunks_per_dispatch: int


def geometry(description: Description) -> Geometry:
    limits = description.limits
    if description.info.kind == "software":
        # One SIMD vector of invocations in a long loop: the set-up of each is what costs.
        size, elements = 8, 16384
    else:
        size, elements = min(256, limits.invocations, limits.workgroup_size[0]), 4096
    most = min(limits.workgroup_count[0], largest_block(limits) // CHUNK_BYTES)
    return Geometry(size, elements, most)


class Piece(NamedTuple):
    """A stretch of a tensor over which each operand stays within one block."""

    blocks: tuple[Block | None, ...]
    elements: int
    quads: tuple[int, ...]  # where it starts in each block


def pieces(operands: Sequence[Storage | None]) -> Iterator[Piece]:
    """The operands have one shape, and the first is never None."""
    assert operands[0] is not None
    start, end = 0, operands[0].size
    while start < end:
        elements, quads = end - start, []
        blocks: list[Block | None] = []
        for operand in operands:
            if operand is None:
                blocks.append(None)
                quads.append(0)
                continue
            itemsize = operand.dtype.itemsize
            # All the spans of a tensor but its last have the same size.
            index, skipped = divmod(start * itemsize, operand.spans[0].size)
            block, offset, size = operand.spans[index]
            elements = min(elements, (size - skipped) // itemsize)
            blocks.append(block)
            quads.append((offset + skipped) // (4 * itemsize))
        yield Piece(tuple(blocks), elements, tuple(quads))
        start += elements


def chunk_table(entries: Sequence[Sequence[int]], chunk_elements: int) -> HostArray:
    """Each entry is a chunk of any length. It is repeated until its copies are short enough."""
    long = np.array(entries, np.int64)
    counts = -(-long[:, 0] // chunk_elements)
    table = np.zeros((counts.sum(), CHUNK_WORDS), np.int64)
    table[:, : long.shape[1]] = np.repeat(long, counts, axis=0)
    skipped = (np.arange(len(table)) - np.repeat(counts.cumsum() - counts, counts)) * chunk_elements
    table[:, 0] = np.minimum(table[:, 0] - skipped, chunk_elements)
    table[:, _FIRST_OFFSET:] += skipped[:, None] // 4
    return table.astype(np.uint32)
