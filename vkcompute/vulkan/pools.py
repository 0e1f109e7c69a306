"""Sub-allocation of tensors from blocks.

Every block fits in one binding, so a dispatch can reach all the tensors in it. A tensor that is
larger than a block is split over several.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import inf, prod

from .._backend import SCALED_BLOCK, Shape
from .._dtypes import DType
from .._errors import OutOfMemoryError
from .blocks import ALIGNMENT, Block, Heaps, Span, readable
from .description import Limits, MemoryType
from .device import Device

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
    """A split must not part float32 elements that share a scale."""
    unit = 4 * SCALED_BLOCK
    return min(limits.storage_range, limits.allocation_size, _LARGEST_BLOCK) // unit * unit


def split(size: int, largest: int) -> list[int]:
    """The sizes of the spans that hold `size` bytes."""
    whole, rest = divmod(padded(size), largest)
    return [largest] * whole + [rest] * (rest > 0)


class Storage:
    """A tensor in Vulkan memory, in row-major order. It is freed with its last reference."""

    __slots__ = (
        "__weakref__",
        "base",
        "dtype",
        "layout",
        "nbytes",
        "pool",
        "shape",
        "size",
        "spans",
    )

    def __init__(
        self,
        pool: "Pool",
        spans: tuple[Span, ...],
        shape: Shape,
        dtype: DType,
        base: "Storage | None" = None,
    ) -> None:
        self.base = base  # the owner of the spans, if this only borrows them
        self.pool = pool
        self.spans = spans
        self.shape = shape
        self.dtype = dtype
        self.size = prod(shape)
        self.nbytes = self.size * dtype.itemsize
        # Equal layouts can take each other's place in a recording.
        self.layout = (spans, shape, dtype, pool)

    def __reduce__(self) -> str:
        raise TypeError("device memory cannot be copied or pickled this way")

    def __del__(self) -> None:
        device = self.pool.device
        # After the shutdown at exit, this module's names may be gone.
        if device.refusal is None and self.base is None:
            device.discard(partial(self.pool.free, self.spans))

    @property
    def owner(self) -> "Storage":
        return self if self.base is None else self.base.owner

    def alias(self, shape: Shape, dtype: DType) -> "Storage":
        """Another tensor over the first bytes of this one."""
        spans = tuple(span for _, span in self.pieces(0, prod(shape) * dtype.itemsize))
        return Storage(self.pool, spans, shape, dtype, self)

    def from_element(self, element: int) -> Span:
        """From this element to the end of the span that holds it."""
        index, skipped = divmod(element * self.dtype.itemsize, self.spans[0].size)
        span = self.spans[index]
        return span.part(skipped, span.size) if skipped else span

    def pieces(self, start: int, size: int) -> Iterator[tuple[slice, Span]]:
        """The spans that hold these bytes of the tensor, each with its share of them.

        `start` is a multiple of the alignment.
        """
        done = 0
        while done < size:
            # All the spans of a tensor but its last have the same size.
            index, skipped = divmod(start + done, self.spans[0].size)
            span = self.spans[index].part(skipped, padded(size - done))
            yield slice(done, min(done + span.size, size)), span
            done += span.size


class Pool:
    """Hands out spans, first fit, and keeps its blocks, so that a steady loop needs no new ones.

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
        self._block_size = min(block_size, padded(sizes[types[0].heap] // 16), self._largest)
        self._blocks: list[Block] = []
        self._spilled: list[Block] = []

    @property
    def has_spilled(self) -> bool:
        return bool(self._spilled)

    @property
    def spare_bytes(self) -> int:
        """Those of the empty blocks at home."""
        return sum(block.size for block in self._blocks if not block.bytes_in_use)

    def allocate(self, tensors: Sequence[tuple[Shape, DType]], spill: bool) -> list[Storage] | None:
        """Place the tensors side by side, as far as the size of a block allows.

        Only with `spill` may they lie outside the home heaps.
        """
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in tensors]
        splits = [split(size, self._largest) for size in sizes]
        spans: list[Span] = []
        pieces_in_order = [size for pieces in splits for size in pieces]
        try:
            for run in self._runs(pieces_in_order):
                if (place := self._take(sum(run), spill)) is None:
                    return None
                block, offset = place
                for size in run:
                    spans.append(Span(block, offset, size))
                    offset += size
        finally:
            if len(spans) < len(pieces_in_order):
                self.free(spans)
        remaining = iter(spans)
        return [
            Storage(self, tuple(next(remaining) for _ in pieces), shape, dtype)
            for pieces, (shape, dtype) in zip(splits, tensors, strict=True)
        ]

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
        room = limit = min(self._largest, _LARGEST_RUN)
        for size in sizes:
            if run and size > room:
                yield run
                run, room = [], limit
            run.append(size)
            room -= size
        if run:
            yield run

    def _take(self, size: int, spill: bool) -> tuple[Block, int] | None:
        # While there is room, a small tensor does not pin a block that was made for a large one.
        place = _first_fit(self._blocks, size, max(self._block_size, 4 * size))
        place = place or self._make_room(size)
        if place is None and spill:
            place = self._spill(size)
        if place is None:
            return None
        block, offset = place
        block.free.remove(offset, offset + size)
        block.bytes_in_use += size
        self.bytes_in_use += size
        self._peak_bytes = max(self._peak_bytes, self.bytes_in_use)
        return place

    def _make_room(self, size: int) -> tuple[Block, int] | None:
        """Blocks are given back only to make way for a larger one, so that a loop settles."""
        allowed = _SLACK * max(self._peak_bytes, self.bytes_in_use + size) + self._block_size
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
            place = self._grow(size, self._blocks) or place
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
                    return block, 0
        return None

    def _block_sizes(self, size: int) -> Iterator[int]:
        """Ever smaller, for a nearly full heap. A large request gets exactly what it needs."""
        wish = self._block_size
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
    for block in blocks:
        if size <= block.size - block.bytes_in_use and block.size <= largest:
            for start, end in block.free:
                if end - start >= size:
                    return block, start
    return None
