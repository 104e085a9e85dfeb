"""Process-wide counts of the builds that ran a compiler and those that did not."""

import threading


class Counters:
    def __init__(self) -> None:
        self.kernels_compiled = 0
        self.cache_hits = 0
        self._lock = threading.Lock()

    def count_compilation(self) -> None:
        with self._lock:
            self.kernels_compiled += 1

    def count_hit(self) -> None:
        with self._lock:
            self.cache_hits += 1


counters = Counters()
