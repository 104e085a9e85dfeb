"""Turn a scheduler, written as if sizes were known, into a decision tree over the sizes that are not.

The scheduler asks questions. One that the facts cannot answer is answered both ways, in separate runs. Every input
follows exactly one path of the tree, by construction.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence

from fuser.graph.formulas import to_formula
from fuser.groups.buffer import Buffer
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Choice, Variant
from fuser.symbolic import sizes
from fuser.symbolic.facts import Answer, Facts
from fuser.symbolic.sizes import Size

MOST_RUNS = 500  # of a scheduler. Several kernels in turn, each with sizes of its own, would need millions.


class _TooManyRuns(Exception):
    pass


class _Undecided(Exception):
    def __init__(self, condition: Formula) -> None:
        self.condition = condition


def _implies(one: Formula, other: Formula) -> bool:
    match one, other:
        case ("<=", a, int(low)), ("<=", b, int(high)):
            return a == b and low <= high
        case ("==", ("mod", a, int(many)), 0), ("==", ("mod", b, int(few)), 0):
            return a == b and many % few == 0
        case ("not", ("&", ("|", *all_of), 15)), ("not", ("&", ("|", *some), 15)):
            return set(some) <= set(all_of)
    return one == other


class Questions:
    """If `is_frugal`, the whole tree was too large, and a scheduler should skip the questions that only tune."""

    def __init__(self, facts: Facts, answers: dict[Formula, bool], is_frugal: bool = False) -> None:
        self.facts, self._answers, self.is_frugal = facts, answers, is_frugal
        self._has_missed = False

    def _hoped(self, parts: Iterable[tuple[Answer, Formula]]) -> bool:
        """For a question where the code for a no is right for every input. If frugal, one no answers all later ones."""
        parts = list(parts)
        known = [answer for answer, _ in parts]
        if False in known or (self.is_frugal and self._has_missed):
            return all(known)
        self._has_missed |= not (holds := self._all(parts))
        return holds

    def _all(self, parts: Iterable[tuple[Answer, Formula]]) -> bool:
        parts = [(self._implied(formula) if answer is None else answer, formula) for answer, formula in parts]
        if any(answer is False for answer, _ in parts):
            return False
        unknown = list(dict.fromkeys(formula for answer, formula in parts if answer is None))
        if not unknown:
            return True
        condition = unknown[0] if len(unknown) == 1 else ("and", *unknown)
        if condition not in self._answers:
            raise _Undecided(condition)
        return self._answers[condition]

    def _implied(self, question: Formula) -> Answer:
        """The answer, if earlier ones imply it. This keeps the tree from having leaves that no input can reach."""
        for earlier, answer in self._answers.items():
            is_several = isinstance(earlier, tuple) and earlier[0] == "and"
            if not answer and not is_several and _implies(question, earlier):
                return False
            if answer and any(_implies(each, question) for each in (earlier[1:] if is_several else [earlier])):  # type: ignore[index]
                return True
        return None

    def holds(self, condition: Formula) -> bool:
        return self._all([(condition if isinstance(condition, bool) else None, condition)])

    def hopes(self, condition: Formula) -> bool:
        """`holds`, where the code for a no is right whether or not it does."""
        return self._hoped([(condition if isinstance(condition, bool) else None, condition)])

    def at_most(self, size: Size | Sequence[Size], limit: int) -> bool:
        every = size if isinstance(size, Sequence) else [size]
        return self._all((self.facts.at_most(each, limit), ("<=", to_formula(each), limit)) for each in every)

    def fits(self, every: Iterable[Size], limit: int) -> bool:
        """`at_most`, where the code for a no serves smaller sizes too."""
        return self._hoped((self.facts.at_most(each, limit), ("<=", to_formula(each), limit)) for each in every)

    def divisible(self, every: Iterable[Size], divisor: int) -> bool:
        return self._hoped(
            (self.facts.divisible(each, divisor), ("==", ("mod", to_formula(each), divisor), 0)) for each in every
        )

    def aligned(self, buffers: Iterable[Buffer]) -> bool:
        """Whether every buffer starts at a multiple of 16 bytes."""
        addresses = [("address", name) for name in sorted({each.name for each in buffers if not each.fresh})]
        return not addresses or self._hoped([(None, ("not", ("&", ("|", *addresses), 15)))])


def decision_tree(facts: Facts, schedule: Callable[[Questions], Variant]) -> Choice | Variant:
    runs = itertools.count()

    def grow(answers: dict[Formula, bool], is_frugal: bool) -> Choice | Variant:
        if not is_frugal and next(runs) > MOST_RUNS:
            raise _TooManyRuns
        try:
            return schedule(Questions(facts, answers, is_frugal))
        except _Undecided as undecided:
            condition = undecided.condition
        then, otherwise = (grow({**answers, condition: answer}, is_frugal) for answer in (True, False))
        return then if then == otherwise else Choice(condition, then, otherwise)

    try:
        return grow({}, is_frugal=False)
    except _TooManyRuns:
        return grow({}, is_frugal=True)


def greatest(every: Iterable[Size], facts: Facts) -> list[Size]:
    """Leave out each size that is known to be at most another."""
    kept: list[Size] = []
    for size in sorted(every, key=lambda size: (-sizes.typical(size), sizes.show(size))):
        if not any(facts.at_most(size, other) for other in kept):
            kept.append(size)
    return kept
