"""A minimum cut of a network, by augmenting paths that are searched for backwards from each sink in turn.

A search stops at the nearest source, so it stays within a layer or a step however many of those there are. One that
finds no source has found vertices behind the cut, and no later search enters those.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable


class Network:
    def __init__(self) -> None:
        self.sources: set[int] = set()
        self._room: defaultdict[int, dict[int, float]] = defaultdict(dict)  # of each edge, by its end and its start

    def add_edge(self, start: int, end: int, capacity: int | None = None) -> None:
        """An edge with no capacity cannot be cut."""
        self._room[end][start] = math.inf if capacity is None else capacity
        self._room[start].setdefault(end, 0)

    def behind_the_cut(self, sinks: Iterable[int]) -> set[int]:
        """The vertices on the sinks' side of a minimum cut. Of equal cuts, it is the one that is nearest to them."""
        behind: set[int] = set()
        for sink in sinks:
            while sink not in behind:
                source, following = self._search(sink, behind)
                if source is None:
                    behind.update(following)
                else:
                    self._fill(source, following)
        return behind

    def _search(self, sink: int, behind: set[int]) -> tuple[int | None, dict[int, int]]:
        """The nearest source from which more can flow, if any, and the next step to `sink` from each vertex seen."""
        following, queue = {sink: sink}, [sink]
        for end in queue:
            if end in self.sources:
                return end, following
            for start, room in self._room[end].items():
                if room and start not in following and start not in behind:
                    following[start] = end
                    queue.append(start)
        return None, following

    def _fill(self, start: int, following: dict[int, int]) -> None:
        path = []
        while (end := following[start]) != start:
            path.append((start, end))
            start = end
        amount = min(self._room[end][start] for start, end in path)
        assert amount < math.inf, "no cut separates the sources from the sinks"
        for start, end in path:
            self._room[end][start] -= amount
            self._room[start][end] += amount
