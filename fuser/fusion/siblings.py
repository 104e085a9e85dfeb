"""Find launches that can be made as one: those that do not depend on each other, with no library call between them.

Their loops need not match. Each keeps its own kernel, and takes its own range of the grid.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from fuser.fusion.plan import Fused
from fuser.graph.ir import Node, Value
from fuser.symbolic.sizes import typical

MOST_PARAMETERS = 480  # A launch can take 4 KB of parameters, and each is at most 8 bytes.
# The most bytes of temporaries that one launch makes. Launched apart, each could be freed before the next is made.
MOST_HELD = 1 << 25


def _writes(step: Fused) -> set[Value]:
    return {*step.results, *(node.output.memory for node in step.nodes if node.op == "assign")}


def find_siblings(
    steps: Sequence[Fused | Node],
    kind_of: Callable[[Fused], Hashable | None],
    parameters_of: Callable[[Fused], int],
    may_ride: Callable[[Fused, Fused], bool] = lambda rider, host: False,
) -> list[list[Fused] | Node]:
    """The steps, with launches gathered in lists.

    A launch joins the latest list of its kind, unless it depends on that list or on anything after it. Failing that, it
    joins the earliest list with whose first launch it `may_ride`. One whose kind is None stays alone.
    """
    placed: list[list[Fused] | Node] = []
    # For each kind: where its latest list is in `placed`, and the parameters and bytes that this list has so far.
    latest: dict[Hashable, tuple[int, int, int]] = {}
    # The temporaries: buffers that kernels read, and no unfused op does.
    temporaries = {
        each for step in steps if isinstance(step, Fused) for each in step.buffers if each not in step.results
    }
    temporaries.difference_update(each for step in steps if isinstance(step, Node) for each in step.inputs)
    first_of: dict[int, Fused] = {}
    last_write: dict[Value, int] = {}
    last_use: dict[Value, int] = {}
    viewed_at: dict[Value, int] = {}
    for step in steps:
        if isinstance(step, Node):
            viewed_at |= dict.fromkeys(step.outputs, len(placed))
            placed.append(step)
            latest = latest if step.op == "view" else {}
            continue
        used, written, kind = {each.memory for each in step.buffers}, _writes(step), kind_of(step)
        after = max([-1, *(last_write.get(each, -1) for each in used), *(last_use.get(each, -1) for each in written)])
        after = max([after, *(viewed_at.get(each, -1) for each in step.buffers)])
        place, taken, held = latest.get(kind, (-1, 0, 0))
        adds = sum(typical(each.numel) * each.dtype.itemsize for each in step.results if each in temporaries)
        if place <= after or taken + parameters_of(step) > MOST_PARAMETERS or (adds and held > MOST_HELD):
            open_lists = sorted(latest.items(), key=lambda item: item[1]) if kind is not None else ()
            hosts = (
                (host_kind, state)
                for host_kind, state in open_lists
                if state[0] > after
                and state[1] + parameters_of(step) <= MOST_PARAMETERS
                and may_ride(step, first_of[state[0]])
            )
            kind, (place, taken, held) = next(hosts, (kind, (len(placed), 0, 0)))
            if first_of.setdefault(place, step) is step:
                placed.append([])
        siblings = placed[place]
        assert isinstance(siblings, list)
        siblings.append(step)
        if kind is not None:
            latest[kind] = place, taken + parameters_of(step), held + adds
        last_write |= dict.fromkeys(written, place)
        last_use |= {each: max(place, last_use.get(each, -1)) for each in used}
    return placed
