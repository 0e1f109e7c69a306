"""Sets of byte ranges, for free lists and for hazards between commands."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator


class Intervals:
    """Disjoint half-open ranges, kept as a sorted list of starts and ends. Neighbours merge."""

    __slots__ = ("_edges",)

    def __init__(self) -> None:
        self._edges: list[int] = []

    def __iter__(self) -> Iterator[tuple[int, int]]:
        edges = iter(self._edges)
        return zip(edges, edges, strict=True)

    def add(self, start: int, end: int) -> None:
        self._assign(start, end, inside=True)

    def remove(self, start: int, end: int) -> None:
        self._assign(start, end, inside=False)

    def overlaps(self, start: int, end: int) -> bool:
        first = bisect_right(self._edges, start)
        return first % 2 == 1 or first < bisect_left(self._edges, end)

    def _assign(self, start: int, end: int, inside: bool) -> None:
        # A point is in the set when an odd number of edges lie before it.
        first, last = bisect_left(self._edges, start), bisect_right(self._edges, end)
        self._edges[first:last] = [start] * (first % 2 != inside) + [end] * (last % 2 != inside)
