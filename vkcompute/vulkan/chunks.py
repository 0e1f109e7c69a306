"""Cuts tensors into the table of chunks that shaders/include/table.glsl describes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._dtypes import HostArray
from .blocks import Block
from .description import Description
from .pools import Storage, largest_block

# The words of a chunk: its length, its row of scalars, its slot, then each operand's offset.
CHUNK_WORDS = 10
CHUNK_BYTES = 4 * CHUNK_WORDS
_SLOT = 2
_FIRST_OFFSET = 3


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
        roomy = min(limits.invocations, limits.workgroup_size[0]) >= 256
        size, elements = 256 if roomy else 128, 4096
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


def chunk_table(entries: Sequence[Sequence[int]]) -> HostArray:
    table = np.zeros((len(entries), CHUNK_WORDS), np.uint32)
    table[:, : len(entries[0])] = entries
    return table


def cut(table: HostArray, chunk_elements: int, next_slots: bool = False) -> HostArray:
    """Cut long chunks into short ones, which with `next_slots` take consecutive slots."""
    counts = -(-table[:, 0].astype(np.int64) // chunk_elements)
    short = np.repeat(table, counts, axis=0)
    firsts = np.repeat(counts.cumsum() - counts, counts)
    position = (np.arange(len(short)) - firsts).astype(np.uint32)
    short[:, 0] = np.minimum(short[:, 0] - position * chunk_elements, chunk_elements)
    short[:, _FIRST_OFFSET:] += position[:, None] * (chunk_elements // 4)
    if next_slots:
        short[:, _SLOT] += position
    return short
