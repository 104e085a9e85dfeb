"""Find the instructions that need nothing but constants, so that they can be run once instead of at every call."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from fuser.runtime.plan.accesses import access_of, written
from fuser.runtime.plan.tasks import Access
from fuser.runtime.program.records import Call, Conform, Instruction, Launch, Program, Result, Tensor, View, uses_in
from fuser.runtime.program.values import DType

# A result much larger than its operands, such as dequantised weights, is not kept. But one that only rearranges an
# operand of its own type may be padded.
MOST_GROWTH = 1 << 20  # bytes
MOST_PADDING = 4  # times


class Known(NamedTuple):
    nbytes: int
    dtype: DType | None


class Split(NamedTuple):
    once: tuple[Instruction, ...]
    at_each_call: tuple[Instruction, ...]
    kept: tuple[str, ...]  # the constants, and the results of `once`, that a call needs


def split(program: Program, constants: Mapping[str, Known], can_run: Callable[[Instruction], bool]) -> Split:
    """`constants` has the tensors that are the same at every call. Only what `can_run` is run once."""
    accesses = [access_of(each, program.kernels) for each in program.instructions]
    known, fresh, early, late = dict(constants), _must_be_fresh(program, accesses), [], []
    for instruction, access in zip(program.instructions, accesses):
        results = {*getattr(instruction, "results", ()), *access.allocates}
        if (
            _is_pure(instruction, access)
            and can_run(instruction)
            and all(name in known for name in access.uses)
            and fresh.isdisjoint(access.defines)
            and (access.base or _is_worth_keeping(results, [known[name] for name in access.reads]))
        ):
            early.append(instruction)
            made = sum(each.weight for each in results)
            dtypes = {each.name: each.dtype for each in access.allocates}
            for name in access.defines:
                known[name] = known[access.base] if access.base else Known(made, dtypes.get(name))
        else:
            late.append((instruction, access))
    needed = {*(name for _, access in late for name in access.uses), *uses_in(program.outputs)}
    return Split(tuple(early), tuple(each for each, _ in late), tuple(name for name in known if name in needed))


def needed_for(names: Iterable[str], instructions: Sequence[Instruction], program: Program) -> tuple[Instruction, ...]:
    """Those of the instructions, which must be pure, without which the names could not be computed."""
    needed, found = set(names), []
    for instruction in reversed(instructions):
        if not needed.isdisjoint((access := access_of(instruction, program.kernels)).defines):
            found.append(instruction)
            needed.update(access.uses)
    return tuple(reversed(found))


class Identities:
    """Numbers the values of several programs by how they are made, so that the programs can share the equal ones."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(self, how_it_is_made: Hashable) -> int:
        return self._numbers.setdefault(how_it_is_made, len(self._numbers))

    def within(self, once: Sequence[Instruction], given: Mapping[str, Hashable], program: Program) -> dict[str, int]:
        """`given` has what tells each constant from all others."""
        found = {name: self.of(each) for name, each in given.items()}
        for each in once:
            if isinstance(each, View):
                layout = each.result.dtype, each.result.shape, each.result.strides, each.offset
                found[each.result.name] = self.of((found[each.base], layout))
            elif isinstance(each, Launch):
                made = [result.name for result in each.results]
                operands = tuple(found.get(str(a), repr(a)) for a in each.arguments if a not in made)
                found |= {name: self.of((each.kernel, operands, each.arguments.index(name))) for name in made}
            else:
                found |= {name: self.of(object()) for name in access_of(each, program.kernels).defines}
        return found


def _is_worth_keeping(results: set[Tensor | Result], operands: Sequence[Known]) -> bool:
    dtypes = {each.dtype for each in results if isinstance(each, Tensor)}
    allowed = sum(each.nbytes * (MOST_PADDING if dtypes == {each.dtype} else 1) for each in operands)
    return sum(each.weight for each in results) <= MOST_GROWTH + allowed


def _is_pure(instruction: Instruction, access: Access) -> bool:
    if isinstance(instruction, Conform):
        return True
    is_plain = type(instruction) in (Launch, View) or (type(instruction) is Call and instruction.contained)
    return is_plain and not (access.writes or access.ordered or access.barrier)


def _must_be_fresh(program: Program, accesses: Sequence[Access]) -> set[str]:
    """The values that each call needs its own copy of: those that it writes, returns, or gives to an unknown op."""
    fresh = {*written(accesses), *uses_in(program.outputs)}
    for access in reversed(accesses):
        if access.base and not fresh.isdisjoint(access.defines):
            fresh.add(access.base)
        elif access.keeps and not access.base:
            fresh.update(access.reads)
    return fresh
