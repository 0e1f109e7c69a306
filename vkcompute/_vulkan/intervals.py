"""Sets of byte ranges: one to test for overlaps, and one to allocate from."""

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator


class Intervals:
    """Disjoint half-open ranges, kept as a sorted list of starts and ends. Neighbours merge."""

    __slots__ = ("_edges",)

    def __init__(self) -> None:
        self._edges: list[int] = []

    def __iter__(self) -> Iterator[tuple[int, int]]:
        edges = iter(self._edges)
        return zip(edges, edges, strict=True)

    def __bool__(self) -> bool:
        return bool(self._edges)

    def add(self, start: int, end: int) -> None:
        self._assign(start, end, inside=True)

    def remove(self, start: int, end: int) -> None:
        self._assign(start, end, inside=False)

    def overlaps(self, start: int, end: int) -> bool:
        first = bisect_right(self._edges, start)
        return first % 2 == 1 or (first < len(self._edges) and self._edges[first] < end)

    def _assign(self, start: int, end: int, inside: bool) -> None:
        # A point is in the set when an odd number of edges lie before it.
        first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
        edges = [start] if first % 2 != inside else []
        if last % 2 != inside:
            edges.append(end)
        self._edges[first:last] = edges


class FreeList:
    """Free ranges, handed out best fit. Neighbours merge."""

    __slots__ = ("_by_size", "_ends", "_starts")

    def __init__(self) -> None:
        self._by_size: list[tuple[int, int]] = []  # the size and start of each, in order
        self._ends: dict[int, int] = {}  # by start
        self._starts: dict[int, int] = {}  # by end

    def take(self, size: int) -> int | None:
        """Returns the start, or None if no range is large enough."""
        index = bisect_left(self._by_size, (size, 0))
        if index == len(self._by_size):
            return None
        free, start = self._by_size.pop(index)
        end = self._ends.pop(start)
        if free > size:
            self._ends[start + size], self._starts[end] = end, start + size
            insort(self._by_size, (free - size, start + size))
        else:
            del self._starts[end]
        return start

    def add(self, start: int, end: int) -> None:
        by_size = self._by_size
        if (before := self._starts.pop(start, None)) is not None:
            del by_size[bisect_left(by_size, (start - before, before))]
            start = before
        if (after := self._ends.pop(end, None)) is not None:
            del by_size[bisect_left(by_size, (after - end, end))]
            end = after
        self._ends[start], self._starts[end] = end, start
        insort(by_size, (end - start, start))
