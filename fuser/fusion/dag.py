"""A dependency graph whose vertices can be merged, kept in a valid order throughout.

The order bounds every search to the vertices between two ends, as in Pearce and Kelly's algorithm, so merging
neighbours takes time that does not grow with the graph.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterable


class Dag:
    def __init__(self) -> None:
        self.rank: dict[int, int] = {}
        self._before: dict[int, set[int]] = {}
        self._after: dict[int, set[int]] = {}
        self._merged_into: list[int] = []
        # For a vertex, a descendant that `can_merge` has found. A search that reaches it can stop. So for a mask that
        # every layer reads, each search goes back only one layer.
        self._descendant: dict[int, int] = {}

    def add(self, before: Iterable[int]) -> int:
        vertex = len(self._merged_into)
        self._merged_into.append(vertex)
        self.rank[vertex], self._before[vertex], self._after[vertex] = vertex, set(map(self.find, before)), set()
        for each in self._before[vertex]:
            self._after[each].add(vertex)
        return vertex

    def find(self, vertex: int) -> int:
        """What `vertex` is now part of."""
        while (parent := self._merged_into[vertex]) != vertex:
            self._merged_into[vertex] = self._merged_into[parent]
            vertex = parent
        return vertex

    def in_order(self) -> list[int]:
        return sorted(self.rank, key=self.rank.__getitem__)

    def _reach(self, start: int, edges: dict[int, set[int]], within: Callable[[int], bool]) -> set[int]:
        found, pending = set(), [start]
        while pending:
            for each in edges[pending.pop()]:
                if each not in found and within(self.rank[each]):
                    found.add(each)
                    pending.append(each)
        return found

    def _between(self, first: int, second: int) -> tuple[set[int], set[int]]:
        """Of the vertices ranked between the two: those that follow `first`, and those that precede `second`."""
        low, high = self.rank[first], self.rank[second]
        return (
            self._reach(first, self._after, lambda rank: rank < high),
            self._reach(second, self._before, lambda rank: rank > low),
        )

    def can_merge(self, first: int, second: int) -> bool:
        """Whether no path between them goes through a third vertex. `first` is the one ranked lower."""
        known, self._descendant[first] = self._descendant.get(first), second
        witness = None if known is None else self.find(known)
        pending = [(-self.rank[each], each) for each in self._before[second] - {first}]
        seen = set(self._before[second])
        heapq.heapify(pending)
        while pending and -pending[0][0] > self.rank[first]:
            vertex = heapq.heappop(pending)[1]
            if vertex == witness or vertex in self._after[first]:
                return False
            for each in self._before[vertex] - seen:
                seen.add(each)
                heapq.heappush(pending, (-self.rank[each], each))
        del self._descendant[first]
        return True

    def merge(self, first: int, second: int) -> None:
        """`second` takes in `first`."""
        following, preceding = (sorted(each, key=self.rank.__getitem__) for each in self._between(first, second))
        ranks = sorted(self.rank[each] for each in (*following, *preceding, first, second))
        del ranks[len(preceding)], self.rank[first]
        self.rank.update(zip([*preceding, second, *following], ranks))
        self._merged_into[first] = second
        for edges, reverse in ((self._before, self._after), (self._after, self._before)):
            for each in edges.pop(first):
                reverse[each].discard(first)
                if each != second:
                    reverse[each].add(second)
                    edges[second].add(each)
