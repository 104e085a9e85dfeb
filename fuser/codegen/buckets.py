"""Turn a scheduler, written as if sizes were known, into a decision tree over the sizes that are not.

The scheduler asks questions. One that the facts cannot answer is answered both ways, in separate runs. Every input
follows exactly one path of the tree, by construction.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from fuser.formulas import to_formula
from fuser.kernel.ir import Buffer
from runtime.formula import Formula
from runtime.program import Choice, Variant
from symbolic import sizes
from symbolic.facts import Answer, Facts
from symbolic.sizes import Size


class _Undecided(Exception):
    def __init__(self, condition: Formula) -> None:
        self.condition = condition


class Questions:
    def __init__(self, facts: Facts, answers: dict[Formula, bool]) -> None:
        self.facts, self._answers = facts, answers

    def _all(self, parts: Iterable[tuple[Answer, Formula]]) -> bool:
        parts = list(parts)
        if any(answer is False for answer, _ in parts):
            return False
        unknown = list(dict.fromkeys(formula for answer, formula in parts if answer is None))
        if not unknown:
            return True
        condition = unknown[0] if len(unknown) == 1 else ("and", *unknown)
        if condition not in self._answers:
            raise _Undecided(condition)
        return self._answers[condition]

    def holds(self, condition: Formula) -> bool:
        return self._all([(condition if isinstance(condition, bool) else None, condition)])

    def at_most(self, size: Size | Sequence[Size], limit: int) -> bool:
        every = size if isinstance(size, Sequence) else [size]
        return self._all((self.facts.at_most(each, limit), ("<=", to_formula(each), limit)) for each in every)

    def divisible(self, every: Iterable[Size], divisor: int) -> bool:
        return self._all(
            (self.facts.divisible(each, divisor), ("==", ("mod", to_formula(each), divisor), 0)) for each in every
        )

    def aligned(self, buffers: Iterable[Buffer]) -> bool:
        """To 16 bytes."""
        addresses = [("address", name) for name in sorted({each.name for each in buffers if not each.fresh})]
        return not addresses or self._all([(None, ("not", ("&", ("|", *addresses), 15)))])


def decision_tree(facts: Facts, schedule: Callable[[Questions], Variant]) -> Choice | Variant:
    def grow(answers: dict[Formula, bool]) -> Choice | Variant:
        try:
            return schedule(Questions(facts, answers))
        except _Undecided as undecided:
            condition = undecided.condition
        then, otherwise = (grow({**answers, condition: answer}) for answer in (True, False))
        return then if then == otherwise else Choice(condition, then, otherwise)

    return grow({})


def greatest(every: Iterable[Size], facts: Facts) -> list[Size]:
    """Those that no other is known to reach."""
    kept: list[Size] = []
    for size in sorted(every, key=lambda size: (-sizes.typical(size), sizes.show(size))):
        if not any(facts.at_most(size, other) for other in kept):
            kept.append(size)
    return kept
