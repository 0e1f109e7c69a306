"""Sub-allocation from blocks.

Every block fits in one binding, so a dispatch can reach all the tensors in it. An allocation that
is larger than a block is split over several.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import inf

from .._base.errors import OutOfMemoryError
from .._base.slices import WRITE_ALIGNMENT
from .blocks import ALIGNMENT, Block, Heaps, Span, readable
from .description import Limits, MemoryType
from .logical_device import Device

# Offsets past 2 GiB overflow the signed arithmetic of some shader compilers.
_LARGEST_BLOCK = 2**31
# Tensors allocated together share a block up to this size, which a fragmented heap can still give.
_LARGEST_RUN = 2**30
_MEBIBYTE = 2**20
# A pool may hold this many times the most that was ever in use, before it gives blocks back.
_SLACK = 1.5


def padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def largest_block(limits: Limits) -> int:
    """A partial write, or the elements that share an 8-bit scale, start at a multiple of `unit`."""
    unit = 4 * WRITE_ALIGNMENT
    return min(limits.storage_range, limits.allocation_size, _LARGEST_BLOCK) // unit * unit


def split(size: int, largest: int) -> list[int]:
    """The sizes of the spans that hold `size` bytes."""
    whole, rest = divmod(padded(size), largest)
    return [largest] * whole + ([rest] if rest else [])


_ADDRESS = struct.Struct("<II").pack


class Allocation:
    """The spans that hold one tensor's bytes. All but the last are as large as a block can be."""

    __slots__ = ("__weakref__", "across_the_bus", "addresses", "is_staging", "spans")

    def __init__(self, spans: Sequence[Span], is_staging: bool = False) -> None:
        self.spans = spans
        # 64 bits for each span: its offset, and above that a number that names its block for good.
        # As bytes, those of a thousand tensors are quick to join and to compare.
        self.addresses = b""
        for block, offset, _ in spans:
            self.addresses += _ADDRESS(offset, block.serial_number)
        # What spills is allocated last.
        self.across_the_bus = bool(spans) and spans[-1].block.across_the_bus
        # The host writes to these without waiting, so they must outlive the work that uses them.
        self.is_staging = is_staging

    def pieces(self, start: int, size: int) -> list[tuple[slice, Span]]:
        """The spans that hold these bytes, each with its share of them.

        `start` is a multiple of the alignment.
        """
        if size and not start and size <= self.spans[0].size < size + ALIGNMENT:
            return [(slice(0, size), self.spans[0])]
        pieces, done = [], 0
        while done < size:
            index, skipped = divmod(start + done, self.spans[0].size)
            span = self.spans[index].part(skipped, padded(size - done))
            pieces.append((slice(done, min(done + span.size, size)), span))
            done += span.size
        return pieces


class Pool:
    """Hands out spans and keeps its blocks, so that a steady loop needs no new ones.

    A freed span can be handed out at once, even if queued work still uses it: all work runs in
    order on one queue. Whoever writes to a span from the host must first see that it is idle.
    """

    def __init__(
        self,
        device: Device,
        heaps: Heaps,
        types: list[MemoryType],
        home: set[int],
        block_size: int,
        wait: Callable[[int], None],
    ) -> None:
        """`types` are in order of preference. To use a heap outside `home` is to spill."""
        self.device = device
        self.bytes_in_use = 0
        self._peak_bytes = 0
        self._heaps = heaps
        self._types = types
        self._home = home
        sizes = device.description.heap_sizes
        self.capacity = sum(sizes[heap] for heap in {type_.heap for type_ in types})
        self._wait = wait  # for a submission
        self._largest = largest_block(device.limits)
        self.block_size = min(block_size, padded(sizes[types[0].heap] // 16), self._largest)
        self._blocks: list[Block] = []
        self._spilled: list[Block] = []

    @property
    def has_spilled(self) -> bool:
        return bool(self._spilled)

    @property
    def spare_bytes(self) -> int:
        """The bytes of the empty blocks in the home heaps."""
        return sum(block.size for block in self._blocks if not block.bytes_in_use)

    def allocate(self, sizes: Sequence[int], spill: bool) -> list[list[Span]] | None:
        """Place these sizes side by side, as far as the size of a block allows.

        Only with `spill` may they lie outside the home heaps.
        """
        splits = [split(size, self._largest) for size in sizes]
        spans: list[Span] = []
        pieces_in_order = [size for pieces in splits for size in pieces]
        try:
            for run in self._runs(pieces_in_order):
                if (whole := self.take(sum(run), spill)) is None:
                    return None
                spans += map(whole.part, accumulate(run, initial=0), run)
        finally:
            if len(spans) < len(pieces_in_order):
                self.free(spans)
        remaining = iter(spans)
        return [[next(remaining) for _ in pieces] for pieces in splits]

    def free(self, spans: Sequence[Span]) -> None:
        for block, offset, size in spans:
            block.free.add(offset, offset + size)
            block.bytes_in_use -= size
            self.bytes_in_use -= size

    def release_spare(self, spilled_too: bool = False) -> None:
        """Give empty blocks back to the driver, once the device is done with them."""
        self._release_empty(self._blocks)
        if spilled_too:
            self._release_empty(self._spilled)

    def _release_empty(self, blocks: list[Block]) -> None:
        for block in [block for block in blocks if not block.bytes_in_use]:
            self._wait(block.last_use)
            blocks.remove(block)
            self._heaps.destroy_block(block)

    def _runs(self, sizes: list[int]) -> Iterator[list[int]]:
        run: list[int] = []
        left = limit = min(self._largest, _LARGEST_RUN)
        for size in sizes:
            if run and size > left:
                yield run
                run, left = [], limit
            run.append(size)
            left -= size
        if run:
            yield run

    def take(self, size: int, spill: bool = False, may_grow: bool = True) -> Span | None:
        """One span of a size that is padded, and fits in a block."""
        # While there is room, a small tensor does not pin a block that was made for a large one.
        place = _first_fit(self._blocks, size, max(self.block_size, 4 * size))
        if place is None and may_grow:
            place = self._find_or_grow(size)
        if place is None and spill:
            place = self._spill(size)
        if place is None:
            return None
        block, offset = place
        block.bytes_in_use += size
        self.bytes_in_use += size
        if self.bytes_in_use > self._peak_bytes:
            self._peak_bytes = self.bytes_in_use
        return Span(block, offset, size)

    def _find_or_grow(self, size: int) -> tuple[Block, int] | None:
        """Blocks are given back only to make way for a larger one, so that a loop settles."""
        allowed = _SLACK * max(self._peak_bytes, self.bytes_in_use + size) + self.block_size
        if sum(block.size for block in self._blocks) + size <= allowed:
            return self._grow(size, self._blocks) or _first_fit(self._blocks, size)
        if (place := _first_fit(self._blocks, size)) is not None:
            return place
        self.release_spare()
        return self._grow(size, self._blocks)

    def _spill(self, size: int) -> tuple[Block, int] | None:
        place = _first_fit(self._spilled, size)
        starts_anew = not any(block.bytes_in_use for block in self._spilled)
        # Other programs may have given memory back. A budget says so without a failed allocation.
        if self._spilled and (place is None or (starts_anew and self._heaps.heeds_budget)):
            self._heaps.forget_refusals()
            if (at_home := self._grow(size, self._blocks)) is not None:
                if place is not None:
                    place[0].free.add(place[1], place[1] + size)
                return at_home
        if place is None:
            self._release_empty(self._spilled)
            place = self._grow(size, self._spilled)
        return place

    def _grow(self, size: int, blocks: list[Block]) -> tuple[Block, int] | None:
        spills = blocks is self._spilled
        for type_ in (t for t in self._types if (t.heap not in self._home) == spills):
            for wish in self._block_sizes(size):
                if (block := self._heaps.create_block(wish, type_)) is not None:
                    if spills:
                        self._heaps.note_spill()
                    blocks.append(block)
                    return _first_fit([block], size)
        return None

    def _block_sizes(self, size: int) -> Iterator[int]:
        """Ever smaller, for a nearly full heap. A large request gets exactly what it needs."""
        wish = self.block_size
        while wish >= 2 * size:
            yield wish
            if wish <= _MEBIBYTE:
                return  # Smaller blocks would use up the count of allocations.
            wish = padded(wish // 2)
        yield size

    def out_of_memory(self, size: int) -> OutOfMemoryError:
        return OutOfMemoryError(
            f"cannot allocate {readable(size)} on {self.device.description.info.name}; "
            f"in use: {self._heaps.usage(self._types)}"
        )


def _first_fit(blocks: list[Block], size: int, largest: float = inf) -> tuple[Block, int] | None:
    """Takes the range from the block's free list."""
    for block in blocks:
        fits = size <= block.size - block.bytes_in_use and block.size <= largest
        if fits and (start := block.free.take(size)) is not None:
            return block, start
    return None
