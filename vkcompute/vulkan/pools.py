"""Sub-allocation of tensors from blocks.

Every block fits in one binding, so a dispatch can reach all the tensors in it. A tensor that is
larger than a block is split over several.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

from .._backend import SCALED_BLOCK, Shape
from .._dtypes import DType
from .._errors import OutOfMemoryError
from .blocks import ALIGNMENT, Block, Heaps, Span, readable
from .description import Limits, MemoryFlags, MemoryType
from .device import Device

# Offsets past 2 GiB overflow the signed arithmetic of some shader compilers.
_LARGEST_BLOCK = 2**31
# Tensors allocated together share a block up to this size, which a fragmented heap can still give.
_LARGEST_RUN = 2**30
_MEBIBYTE = 2**20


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
            device.discard(partial(self.pool.free, self.spans), self.nbytes >= _MEBIBYTE)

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
    """Hands out spans, first fit.

    A freed span can be handed out at once, even if queued work still uses it: all work runs in
    order on one queue. Whoever writes to a span from the host must first see that it is idle.
    """

    def __init__(
        self,
        device: Device,
        heaps: Heaps,
        types: list[MemoryType],
        block_size: int,
        is_idle: Callable[[Block], bool],
    ) -> None:
        self.device = device
        self.bytes_in_use = 0
        self._heaps = heaps
        self._types = types
        self._best_heap = types[0].heap
        self.capacity = sum(device.description.heap_sizes[h] for h in {t.heap for t in types})
        self._is_idle = is_idle
        self._largest = largest_block(device.limits)
        heap_share = device.description.heap_sizes[types[0].heap] // 16
        self._block_size = min(block_size, padded(heap_share), self._largest)
        self._blocks: list[Block] = []
        self._empty: list[Block] = []

    def allocate(self, tensors: Sequence[tuple[Shape, DType]], spill: bool) -> list[Storage] | None:
        """Place the tensors side by side, as far as the size of a block allows.

        Only with `spill` may a new block come from a heap other than the best.
        """
        sizes = [prod(shape) * dtype.itemsize for shape, dtype in tensors]
        splits = [split(size, self._largest) for size in sizes]
        spans: list[Span] = []
        for run in self._runs([size for pieces in splits for size in pieces]):
            place = self._take(sum(run), spill)
            if place is None:
                self.free(spans)
                return None
            block, offset = place
            for size in run:
                spans.append(Span(block, offset, size))
                offset += size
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
            if block.bytes_in_use == 0:
                self._empty.append(block)
        self.trim()

    def trim(self, keep_spare: bool = True) -> None:
        """Give idle, empty blocks back to the driver. A spare one saves asking for it again."""
        for block in list(self._empty):
            if keep_spare and block.size == self._block_size:
                keep_spare = False
            elif self._is_idle(block):
                self._empty.remove(block)
                self._blocks.remove(block)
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
        place = (
            self._first_fit(size, best=True)
            or self._grow(size, best=True)
            or self._first_fit(size, best=False)
            or (self._grow(size, best=False) if spill else None)
        )
        if place is None:
            return None
        block, offset = place
        if block in self._empty:
            self._empty.remove(block)
        block.free.remove(offset, offset + size)
        block.bytes_in_use += size
        self.bytes_in_use += size
        return place

    def _first_fit(self, size: int, best: bool) -> tuple[Block, int] | None:
        for block in self._blocks:
            # A small tensor must not pin a block that was made for a large one.
            fitting = block.size <= max(self._block_size, 2 * size)
            if fitting and (block.type.heap == self._best_heap) == best:
                for start, end in block.free:
                    if end - start >= size:
                        return block, start
        return None

    def _grow(self, size: int, best: bool) -> tuple[Block, int] | None:
        for type_ in (t for t in self._types if (t.heap == self._best_heap) == best):
            for wish in self._block_sizes(size):
                if (block := self._heaps.create_block(wish, type_)) is not None:
                    if MemoryFlags.DEVICE_LOCAL in self._types[0].flags & ~type_.flags:
                        self._heaps.note_spill()
                    self._blocks.append(block)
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
