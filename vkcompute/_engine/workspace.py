"""The memory that recordings share for their temporaries, and its planning from lifetimes.

Replays run one after another, so each may use all of a workspace. The exception is what an earlier
one has left there, such as gradients, for as long as that is referred to.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple

from .._base.finalizers import Finalizers, Registry
from .._vulkan.blocks import Span
from .._vulkan.gpu import Gpu
from .._vulkan.intervals import FreeList, Intervals
from .._vulkan.pools import Allocation, Pool
from .._vulkan.transfers import Inbox

_SLAB = 40  # A position is the index of a slab, shifted by this, plus an offset.
# After growing this often, a workspace is mostly things that the program holds on to.
_MOST_GROWTHS = 16
_IS_RELEASED = attrgetter("is_released")


class Lifetime(NamedTuple):
    """Of a range of bytes: the first and the last operation that use it."""

    size: int
    first: int
    last: int


def plan_memory(
    lifetimes: Sequence[Lifetime], holes: Iterable[tuple[int, int]], first_new: int, capacity: int
) -> list[int]:
    """A position for each, in the holes or else in further slabs of this capacity, by best fit.

    It goes backwards in time, larger ranges first. So what outlives the work lies together, and
    leaves one large hole for the next recording.
    """
    free, positions = FreeList(), [0] * len(lifetimes)
    for start, end in holes:
        free.add(start, end)
    events = [(-x.last, 0, -x.size, x.first, i) for i, x in enumerate(lifetimes)]
    events += [(-x.first, 1, -x.size, 0, i) for i, x in enumerate(lifetimes)]
    for _, ends, negative_size, _, i in sorted(events):
        if ends:
            free.add(positions[i], positions[i] - negative_size)
            continue
        while (position := free.take(-negative_size)) is None:
            free.add(first_new << _SLAB, (first_new << _SLAB) + capacity)
            first_new += 1
        positions[i] = position
    return positions


def slab_capacity(lifetimes: Sequence[Lifetime], block_size: int, largest_binding: int) -> int:
    return min(max([4 * block_size, *(x.size for x in lifetimes)]), largest_binding)


def slab_sizes(lifetimes: Sequence[Lifetime], positions: Sequence[int]) -> dict[int, int]:
    """The bytes that these positions need of each slab, by its index."""
    sizes: dict[int, int] = defaultdict(int)
    for position, lifetime in zip(positions, lifetimes, strict=True):
        index, start = divmod(position, 1 << _SLAB)
        sizes[index] = max(sizes[index], start + lifetime.size)
    return sizes


class _Slab:
    """One span of a pool. Once it is released, what is kept in it belongs to the pool itself."""

    def __init__(self, pool: Pool, span: Span) -> None:
        self.pool, self.span = pool, span
        self.kept = Intervals()
        self.is_released = False

    def holes(self) -> list[tuple[int, int]]:
        edges = [0, *chain(*self.kept), self.span.size]
        return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]

    def release(self) -> None:
        self.is_released = True
        self.pool.free([self.span.part(start, end - start) for start, end in self.holes()])


def _give_back(parts: Sequence[tuple[_Slab, int, int]]) -> None:
    for slab, start, end in parts:
        if slab.is_released:
            slab.pool.free([slab.span.part(start, end - start)])
        else:
            slab.kept.remove(start, end)


def _release(slabs: list[_Slab]) -> None:
    while slabs:
        slabs.pop().release()


class Placement:
    """Where each of a recording's ranges lies."""

    def __init__(self, parts: list[tuple[_Slab, int, int]]) -> None:
        self._parts = parts
        self.inbox: Inbox | None = None  # for the scalars that are fed to these ranges
        self.spans = [slab.span.part(start, end - start) for slab, start, end in parts]
        used: dict[_Slab, Intervals] = defaultdict(Intervals)
        for slab, start, end in parts:
            used[slab].add(start, end)
        self._slabs = [*used]
        self._footprint = [(slab, *part) for slab, ranges in used.items() for part in ranges]

    def is_free(self) -> bool:
        for slab, start, end in self._footprint:
            if slab.is_released or slab.kept.overlaps(start, end):
                return False
        return True

    def is_released(self) -> bool:
        return any(map(_IS_RELEASED, self._slabs))

    def keep(self, ranges: slice, finalizers: Finalizers) -> Allocation:
        """Sets these ranges aside until the allocation's last reference goes."""
        allocation, parts = Allocation(self.spans[ranges]), self._parts[ranges]
        for slab, start, end in parts:
            slab.kept.add(start, end)
        finalizers.add(allocation, _give_back, parts)
        return allocation


class Workspace:
    """Call its methods under the device's lock."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._slabs: list[_Slab] = []
        self._growths = 0
        self.in_use = False  # by a replay that is being sent, so that it cannot be released
        self.bindings = Registry[Bindings]()
        gpu.device.finalizers.add(self, _release, self._slabs)

    def place(self, lifetimes: Sequence[Lifetime]) -> Placement:
        """It grows as far as it has to. An empty slab is replaced, rather than added to."""
        pools = self._gpu.pools
        if self._growths > _MOST_GROWTHS:
            self._growths = 0
            _release(self._slabs)
        slabs = sorted(self._slabs, key=lambda slab: not slab.kept)
        occupied = [slab for slab in slabs if slab.kept]
        holes = [
            (i << _SLAB | a, i << _SLAB | b) for i, s in enumerate(occupied) for a, b in s.holes()
        ]
        capacity = slab_capacity(lifetimes, pools.arrays.block_size, self._gpu.largest_binding)
        positions = plan_memory(lifetimes, holes, len(occupied), capacity)
        needs = slab_sizes(lifetimes, positions)
        small = [i for i in sorted(needs) if i >= len(slabs) or needs[i] > slabs[i].span.size]
        self._growths += bool(small and occupied)
        if outgrown := [slabs[i] for i in small if i < len(slabs)]:
            self._slabs[:] = [slab for slab in self._slabs if slab not in outgrown]
            _release(outgrown)
            pools.arrays.release_spare()
        for i in small:
            ((span,),) = pools.take(pools.arrays, [needs[i]])
            slabs[i : i + 1] = [_Slab(pools.arrays, span)]
            self._slabs[:] = [slab for slab in slabs if not slab.is_released]
        places = [divmod(position, 1 << _SLAB) for position in positions]
        pairs = zip(places, lifetimes, strict=True)
        return Placement([(slabs[i], start, start + x.size) for (i, start), x in pairs])

    def release(self) -> None:
        if not self.in_use:
            for bindings in self.bindings.members():
                bindings.recent = []
            _release(self._slabs)


class Bindings:
    """A recording's commands for the places where it has lately run. They go with the workspace."""

    def __init__(self, workspace: Workspace) -> None:
        self.recent: list[Any] = []
        workspace.bindings.add(self)
