"""Find the runs in a list of tokens: the stretches that repeat with some period, as `abcabcabc` does with period 3."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy

STAMP_COST = 4  # Tracing a stamp takes about as long as tracing so many nodes.
LEAST_GAIN = 8  # A run must save this many nodes, to pay for starting AOTAutograd once more.
PERIODS_TRIED, LONGEST_MULTIPLE = 24, 16


def _periods(tokens: list[int]) -> list[tuple[int, int]]:
    """Periods to try: the commonest distances between two occurrences of the same few tokens.

    Three tokens in a row may recur within a period, as where a step calls one function four times. Twelve seldom do.
    A period that may be too short to pay for a stamp is also tried as a multiple. Each comes with that factor.
    """
    distances = Counter[int]()
    for length in (3, 12):
        latest: dict[tuple[int, ...], int] = {}
        for place, few in enumerate(zip(*(tokens[first:] for first in range(length)))):
            distances[place - latest.get(few, place)] += 1
            latest[few] = place
    common = [each for each, _ in distances.most_common(PERIODS_TRIED) if each]
    short = [each for each in common if each <= 2 * STAMP_COST]
    return [
        *((each, 1) for each in common),
        *((LONGEST_MULTIPLE // each * each, LONGEST_MULTIPLE // each) for each in short),
    ]


def _needs_a_multiple(block: Sequence[int], factor: int, weight: int) -> bool:
    """Whether it is `factor` copies of something light. A longer block means more to trace at the ends of its run."""
    return weight <= 2 * STAMP_COST * factor and list(block) == list(block[: len(block) // factor]) * factor


def runs_in(given: Sequence[int], weight_before: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Each is a start, an end and a period. None overlap, and the one that saves most is taken first.

    `weight_before` has, for each place, how many nodes must be traced for the tokens before it.
    """
    tokens, periods = numpy.array(given), _periods(list(given))
    while True:
        best, most = (0, 0, 0), LEAST_GAIN - 1
        for period, factor in periods:
            alike = (tokens[:-period] == tokens[period:]) & (tokens[period:] >= 0)
            edges = numpy.flatnonzero(numpy.diff(alike, prepend=False, append=False)).reshape(-1, 2)
            for start, stop in edges[edges[:, 1] - edges[:, 0] >= period].tolist():
                count = (stop - start) // period + 1
                weight = weight_before[start + period] - weight_before[start]
                gain = (count - 1) * weight - count * STAMP_COST
                if gain > most and (factor == 1 or _needs_a_multiple(given[start : start + period], factor, weight)):
                    best, most = (start, stop + period, period), gain
        if not best[2]:
            return
        yield best
        tokens[best[0] : best[1]] = -1
