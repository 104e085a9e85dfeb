"""What each kind of instruction reads, writes and defines. The rest of the planner works mostly from this."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from fuser.runtime.plan.tasks import Access, Enter, Leave
from fuser.runtime.program.formula import Formula, names_in
from fuser.runtime.program.records import (
    AfterCheck,
    Allocate,
    Call,
    Compute,
    Conform,
    Depth,
    If,
    Instruction,
    Kernel,
    Launch,
    NewStack,
    Pop,
    Print,
    Push,
    Require,
    Result,
    Tensor,
    Use,
    View,
    Wait,
    While,
    uses_in,
)


def _names(*formulas: Formula) -> tuple[str, ...]:
    return tuple(name for formula in formulas for name in names_in(formula))


def _sizes(*tensors: Tensor) -> tuple[str, ...]:
    return _names(*(size for each in tensors for size in (*each.shape, *(each.strides or ()))))


def _made(results: Iterable[Result | Tensor]) -> tuple[str, ...]:
    return tuple(each.name for each in results)


def access_of(instruction: Instruction | Enter | Leave, kernels: Mapping[str, Kernel]) -> Access:
    match instruction:
        case Compute(name, formula):
            return Access(_names(formula), (name,))
        case Require(condition, _, shown, sources):
            return Access(_names(condition, *shown, *(value for _, value in sources)), ordered=True, barrier=True)
        case View(result, base, offset):
            return Access((base, *_names(offset), *_sizes(result)), (result.name,), base=base)
        case Launch(kernel, arguments, results, _, writes):
            made = _made(results)
            reads = tuple(name for name in _names(*arguments) if name not in made)
            return Access(reads + _sizes(*results), made, reads, writes, results, device=kernels[kernel].device)
        case Allocate(result):
            return Access(_sizes(result), (result.name,), allocates=(result,), device=result.device)
        case AfterCheck(after):
            return Access((after,), ordered=True, barrier=True)
        case Conform(tensor):  # It leaves the name as it is, or binds it to a copy.
            only = (tensor.name,)
            return Access(only + _sizes(tensor), only, only, base=tensor.name, device=tensor.device)
        case Call():
            return _of_call(instruction)
        case Print(_, args, kwargs, _, device):
            reads = tuple(uses_in((args, kwargs)))
            return Access(reads, (), reads, ordered=True, device=device, synchronises=True)
        case NewStack(name):
            return Access(defines=(name,))
        case Push(stack, values, _, device):
            reads = stack, *uses_in(values)
            return Access(reads, (), reads, (stack,), keeps=True, ordered=True, device=device)
        case Pop(stack, _, results, _, device):
            return Access((stack,), _made(results), (stack,), (stack,), ordered=True, device=device)
        case Depth(stack, name):
            return Access((stack,), (name,), (stack,), ordered=True)
        case If() | While():
            return _of_blocks(instruction, kernels)
        case Enter(parameters, constants, device):
            return Access(defines=parameters + constants, barrier=True, device=device)
        case Leave(outputs, device):
            reads = tuple(uses_in(outputs))
            return Access(reads, (), reads, keeps=True, device=device)


def _of_call(call: Call) -> Access:
    allocates = (call.out,) if call.out else ()
    given = (*uses_in((call.args, call.kwargs)), *(call.holds if isinstance(call, Wait) else ()))
    reads = tuple(name for name in given if name not in _made(allocates))
    return Access(
        uses=reads + _sizes(*allocates),
        defines=_made((*call.results, *allocates)),
        reads=reads,
        # A collective's result is complete only after its `Wait`, so that counts as a write.
        writes=(*call.writes, call.base) if isinstance(call, Wait) else call.writes,
        allocates=allocates,
        base=call.base,
        keeps=not call.contained,
        ordered=call.ordered,
        barrier=call.barrier,
        device=call.device,
        synchronises=call.synchronises,
    )


def _of_blocks(instruction: If | While, kernels: Mapping[str, Kernel]) -> Access:
    """A branch or a loop does to its operands whatever its blocks do to their parameters."""
    carried: tuple[Any, ...] = instruction.initial if isinstance(instruction, While) else ()
    reads = [*(names_in(instruction.condition) if isinstance(instruction, If) else uses_in(carried))]
    writes: list[str] = []
    inside: list[Access] = []
    for block in instruction.blocks:
        accesses = [access_of(each, kernels) for each in block.instructions]
        changed = written(accesses)
        given = zip(block.parameters, (*carried, *block.captured))
        writes += uses_in([each for name, each in given if name in changed and isinstance(each, Use)])
        reads += uses_in(block.captured)
        inside += accesses
    return Access(
        uses=tuple(reads),
        defines=_made(instruction.results),
        reads=tuple(reads),
        writes=tuple(dict.fromkeys(writes)),
        keeps=True,
        ordered=any(each.ordered for each in inside),
        barrier=any(each.barrier for each in inside),
        device=instruction.device,
        synchronises=instruction.synchronises or any(each.synchronises for each in inside),
    )


def written(accesses: Iterable[Access]) -> set[str]:
    """The values that a sequence of instructions changes, directly or through a view."""
    root: dict[str, str] = {}
    found: set[str] = set()
    for access in accesses:
        found.update(root.get(name, name) for name in access.writes)
        if access.base:
            root |= dict.fromkeys(access.defines, root.get(access.base, access.base))
    return found
