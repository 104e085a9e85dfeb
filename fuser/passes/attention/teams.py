"""Sort the exits of some scores into teams. One kernel serves a team, in one walk along one side of the scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from fuser.graph.ir import Node, Value
from fuser.graph.uses import has_effect
from fuser.passes.attention.scores import Exit, Scores, Side


@dataclass
class Team:
    turn: int  # No exit needs the result of another whose turn is the same or later.
    exits: list[Exit] = field(default_factory=list)


def teams_of(scores: Scores, nodes: Sequence[Node]) -> tuple[list[Team], dict[Value, int]]:
    """The teams in order, and for each value that waits for an exit, the first turn that can have it.

    Sums that are rescaled by a running maximum share its turn. An exit with no side, such as the gradient of a bias,
    joins a team of its turn. If there is none it is left to ordinary kernels.
    """
    exits, ready, least = {each.node: each for each in scores.exits}, dict[Value, int](), 0
    running: dict[Value, Node] = {}  # the values that are computed from a running maximum
    teams: dict[tuple[int, Side | None, Node | None], Team] = {}
    for node in nodes:
        turn = max((ready.get(operand, 0) for operand in node.inputs), default=0)
        top = next((running[each] for each in node.inputs if each in running and ready.get(each, 0) == turn), None)
        if exit_ := exits.get(node):
            turn, top = max(turn, least), node if node.attrs.get("kind") == "max" else top
            teams.setdefault((turn, exit_.side, top), Team(turn)).exits.append(exit_)
            turn += 1
        elif "running" in node.attrs and node.inputs[0].node in exits:
            turn, running[node.output] = turn - 1, node.inputs[0].node
        elif has_effect(node):  # It keeps its place, and so cannot wait for a later exit to join an earlier one.
            least = max(least, turn)
        elif top:
            running |= dict.fromkeys(node.outputs, top)
        ready |= dict.fromkeys(node.outputs if turn else (), turn)
    for turn, _, _ in [key for key in teams if key[1] is None]:
        loose = teams.pop((turn, None, None), Team(turn))
        if host := teams.get((turn, Side.COLUMNS, None)) or teams.get((turn, Side.ROWS, None)):
            host.exits += loose.exits
    return sorted((team for key, team in teams.items() if key[1]), key=lambda team: team.turn), ready
