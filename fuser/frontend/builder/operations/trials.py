"""Try an op on stand-in tensors. That lets PyTorch refuse bad arguments, and tells each result's rank and type."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from fuser.frontend.builder.operations.emitter import BuiltEmitter
from fuser.graph.formulas import to_formula
from fuser.graph.ir import Value, leaves, map_leaves
from fuser.graph.primitives import dtypes
from fuser.runtime.errors import UsageError
from fuser.runtime.program import formula
from fuser.symbolic import sizes

# In a trial every symbol gets the same size, which satisfies most ops. These sizes are tried in turn.
TRIAL_SIZES = (24, 1, 2, 3)
FEW_ELEMENTS = 1 << 16  # Up to this size a trial runs on the CPU, since the meta device is slow to import.


def stand_ins(b: BuiltEmitter, arguments: Any, guess: int, device: str, fill: int = 1) -> Any:
    def number(value: Any) -> Any:
        if not sizes.is_symbolic(value):
            return value
        names = {symbol: f"s{i}" for i, symbol in enumerate(value.free_symbols)}
        values = {name: _allowed(b, symbol, guess) for symbol, name in names.items()}
        return formula.evaluate(to_formula(value, names.__getitem__), values)

    def stand_in(item: Any) -> Any:
        if isinstance(item, Value):
            shape = [number(size) for size in b.facts.simplify(item.shape)]
            return torch.full(shape, fill, dtype=item.dtype, device=device)
        return number(item)

    return map_leaves(stand_in, arguments)


def _allowed(b: BuiltEmitter, symbol: Any, guess: int) -> float:
    low, high = b.facts.interval(symbol)
    divisor = b.facts.divisor_of(symbol)
    return min(-(-max(guess, low) // divisor) * divisor, high) if symbol.is_integer else 0.5


def ask_eager(
    b: BuiltEmitter, op: Any, args: Sequence[Any], kwargs: dict[str, Any], made: list[Value], conditions: list[Any]
) -> None:
    """Raises `UsageError` if eager refuses the op at every size tried.

    Only sizes that meet the rule's `conditions` are tried, so that an unlucky guess does not refuse a valid op.
    """
    tensors = [*made, *(each for each in leaves((args, kwargs)) if isinstance(each, Value))]
    errors: list[Exception] = []
    # 0 is always an index, and 1 always a divisor.
    for guess, fill in itertools.product((4, *TRIAL_SIZES, 840), (0, 1)):
        try:
            holds, shapes = stand_ins(b, (conditions, [b.facts.simplify(each.shape) for each in tensors]), guess, "")
        except ZeroDivisionError:
            continue
        if not all(holds) or min(leaves(shapes), default=1) < 1:
            continue
        is_cheap = all(math.prod(each) <= FEW_ELEMENTS for each in shapes)
        if errors and not is_cheap:  # The meta device checks less, so it does not overrule the CPU.
            continue
        device = "cpu" if is_cheap else "meta"
        try:
            trial_args, trial_kwargs = stand_ins(b, (args, kwargs), guess, device, fill)
            with warnings.catch_warnings(action="ignore"):
                op(*trial_args, **trial_kwargs)
            return
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
            if "not implemented for" in str(error) and any(each.dtype in dtypes.HALVES for each in tensors):
                return  # The CPU lacks some half-precision kernels that we have.
            errors.append(error)
    if errors:
        raise UsageError(str(errors[0]).splitlines()[0])


def try_op(
    b: BuiltEmitter, op: Any, args: Sequence[Any], kwargs: dict[str, Any], devices: Sequence[str] = ("meta", "cpu")
) -> Any:
    """The op's result on stand-ins, and the device on which that worked.

    Meta tensors are tried first. They cost nothing, but cannot run an op whose result's size depends on data.
    """
    constants = {
        size
        for each in leaves((args, kwargs))
        if isinstance(each, Value)
        for size in each.shape
        if isinstance(size, int)
    }
    errors = []
    for device in devices:
        for guess in (*TRIAL_SIZES, *sorted(constants)):
            try:
                trial_args, trial_kwargs = stand_ins(b, (args, kwargs), guess, device)
                with warnings.catch_warnings(action="ignore"), torch.random.fork_rng(devices=[]):
                    return op(*trial_args, **trial_kwargs), device
            except (RuntimeError, IndexError, ValueError, TypeError, AssertionError) as error:
                errors.append(error)
    raise UsageError(str(errors[len(errors) // 2]).splitlines()[0])
