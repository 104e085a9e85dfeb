"""The minimum cut, against every possible cut of small networks."""

import itertools
import math
import random

from fuser.passes.partition.flow import Network


def test_the_cut_is_the_cheapest_and_then_the_nearest_to_the_sinks():
    draw = random.Random(0)
    for _ in range(200):
        sources, inner, sinks = [0, 1], range(2, 7), [7, 8]
        pairs = [pair for pair in itertools.permutations(range(9), 2) if draw.random() < 0.3]
        edges = {pair: draw.choice([1, 2, 3, 5, *[None] * (pair[0] not in sources)]) for pair in pairs}
        network = Network()
        network.sources.update(sources)
        for pair, capacity in edges.items():
            network.add_edge(*pair, capacity)

        def price(behind, edges=edges):
            crossing = (it for (start, end), it in edges.items() if start not in behind and end in behind)
            return sum(each or math.inf for each in crossing), len(behind)

        sides = ({*sinks, *some} for count in range(6) for some in itertools.combinations(inner, count))
        assert network.behind_the_cut(sinks) == min(sides, key=price)
