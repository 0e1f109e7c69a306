"""Cuts tensors into the table of chunks that shaders/include/table.glsl describes."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from .._backend import MOST_STATES, SCALED_BLOCK, Memory
from .._dtypes import HostArray
from .blocks import Block
from .description import Description
from .pools import largest_block

# The words of a chunk: its length, its row of scalars, its slot, each operand's offset, that of
# its random numbers, and that of each state's scales.
CHUNK_WORDS = 14
CHUNK_BYTES = 4 * CHUNK_WORDS
_SLOT = 2
_FIRST_OFFSET = 3
_NOISE = 10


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


def pieces(operands: Sequence[Memory], start: int, stop: int) -> Iterator[Piece]:
    """Cut these elements wherever any operand passes into another block."""
    while start < stop:
        elements, quads = stop - start, []
        blocks: list[Block | None] = []
        for operand in operands:
            if operand is None:
                blocks.append(None)
                quads.append(0)
                continue
            block, offset, size = operand.from_element(start)
            elements = min(elements, size // operand.dtype.itemsize)
            blocks.append(block)
            quads.append(offset // (4 * operand.dtype.itemsize))
        yield Piece(tuple(blocks), elements, tuple(quads))
        start += elements


def scale_places(
    scales: Sequence[Memory], element: int
) -> tuple[tuple[Block | None, ...], list[int]]:
    """Where each state's scale for this element is. A piece's scales all lie in one block, since
    they pass into the next only where their codes do."""
    spans = [s and s.from_element(element // SCALED_BLOCK) for s in scales]
    spans += [None] * (MOST_STATES - len(spans))
    return tuple(span and span.block for span in spans), [
        span.offset // 4 if span else 0 for span in spans
    ]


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
    short[:, _FIRST_OFFSET:_NOISE] += position[:, None] * (chunk_elements // 4)
    short[:, _NOISE:] += position[:, None] * (chunk_elements // SCALED_BLOCK)
    if next_slots:
        short[:, _SLOT] += position
    return short
