"""Counters for the whole process."""

from __future__ import annotations

import threading
from collections import Counter
from dataclasses import dataclass

from fuser.runtime.toolchain import counters

_lock = threading.Lock()
_counts: Counter[str] = Counter()


@dataclass(frozen=True)
class Stats:
    graphs: int
    groups: int  # Groups that share a kernel or a launch are counted separately.
    kernels_compiled: int
    cache_hits: int  # kernels that were found already built, in memory or on disk
    graphs_cached: int  # those of `graphs` whose programs were found on disk


def count_graph(groups: int, is_cached: bool = False) -> None:
    with _lock:
        _counts.update(graphs=1, groups=groups, cached=int(is_cached))


def stats() -> Stats:
    """What this process has compiled so far."""
    with _lock:
        return Stats(
            _counts["graphs"], _counts["groups"], counters.kernels_compiled, counters.cache_hits, _counts["cached"]
        )
