"""Find the conditions under which a score adds nothing to any result of its kernel.

A condition is a truth value of the kernel, or its opposite. It may not depend on a product, since the point is to know
it without one. A score is hidden by `-inf`, by an added `finfo.min`, or by a fill so low that its weight is exactly 0.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple, TypeAlias

import torch

from fuser.kernel.attention.walk import Walk
from fuser.kernel.body import Body
from fuser.kernel.ir import Apply, Cast, Constant, Load, Ref, Scatter
from fuser.symbolic import sizes

HIGHEST_FILL = -1e4  # Above half of this, `exp(fill - top)` is 0 in float64 too.
_LEAST_FLOATS = {torch.finfo(dtype).min for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)}


class Condition(NamedTuple):
    ref: Ref
    truth: bool


class Proviso(NamedTuple):
    """The weight is `exp(fill - shift)`, which is 0 only if `shift` is well above the fill.

    With a fill of 0, the weight is `0 / shift`, and so `shift` must be positive.
    """

    shift: Ref
    fill: float


Low: TypeAlias = dict[Condition, float]  # Under each condition, a value is at most this.
Zero: TypeAlias = "dict[Condition, frozenset[Proviso]] | None"  # None means always.


class Hiding:
    """`body` starts as a copy of the kernel's, and gets the comparisons that masks in memory need."""

    def __init__(self, walk: Walk, body: Body) -> None:
        self.walk, self.body = walk, body
        self.from_products = set(walk.kernel.contracts)
        for ref, op in enumerate(walk.kernel.body):
            self.from_products.update([ref] if not self.from_products.isdisjoint(op.uses) else [])
        self.low, self.zero = functools.cache(self._low), functools.cache(self._zero)

    def conditions(self) -> dict[Condition, frozenset[Proviso]]:
        """Each of them is enough, given its provisos. A check or a plain store inside the walk leaves none."""
        walk, ops = self.walk, self.body.ops
        if not all(isinstance(op := ops[ref], Scatter) and op.kind == "sum" for ref in walk.inner_effects):
            return {}
        terms = [
            *(each.weight for each in walk.outer),
            *(ops[ref].args[0] for ref in (*walk.sums, *walk.inner_effects)),
        ]
        every = list(map(self.zero, terms))
        if (top := walk.top) is not None:
            every.append({key: frozenset([Proviso(top, fill)]) for key, fill in self.low(ops[top].args[0]).items()})
        return functools.reduce(_in_both, every) or {}

    def number(self, ref: Ref) -> float | None:
        op = self.body.ops[ref]
        return op.value if isinstance(op, Constant) and not sizes.is_symbolic(op.value) else None

    def enough_for(self, ref: Ref, truth: bool) -> list[Condition]:
        """Simple conditions, each of which gives `ref` that truth."""
        match self.body.ops[ref]:
            case Apply(name="not", args=(operand,)):
                return self.enough_for(operand, not truth)
            case Apply(name="or" | "and" as name, args=operands) if truth == (name == "or"):
                return [each for operand in operands for each in self.enough_for(operand, truth)]
        return [] if ref in self.from_products else [Condition(ref, truth)]

    def _low(self, ref: Ref) -> Low:
        match self.body.ops[ref]:
            case Cast(args=(operand,)) if self.body.dtype(operand).is_floating_point:
                return self.low(operand)
            case Apply(name="select", args=(condition, a, b)):
                for truth, chosen, other in ((True, a, b), (False, b, a)):
                    if (fill := self.number(chosen)) is not None and fill <= HIGHEST_FILL:
                        kept = {key: max(level, fill) for key, level in self.low(other).items()}
                        return kept | dict.fromkeys(self.enough_for(condition, truth), fill)
            case Apply(name="add", args=(a, b)):
                return self.as_an_addend(a) | self.as_an_addend(b)
            case Apply(name="sub", args=(a, b)):  # A wholly hidden row's maximum cancels a finite fill.
                is_a_bias = self.varies_along_both_sides(b)
                return {key: level for key, level in self.as_an_addend(a).items() if is_a_bias or level == -math.inf}
            case Apply(name="mul" | "div", args=(a, b)) if 0 < (self.number(b) or 0) < math.inf:
                return {key: level for key, level in self.low(a).items() if level == -math.inf}
        return {}

    def varies_along_both_sides(self, ref: Ref) -> bool:
        varies = self.walk.kernel.varies[ref]
        return not varies.isdisjoint(self.walk.rows) and not varies.isdisjoint(self.walk.walked)

    def as_an_addend(self, ref: Ref) -> Low:
        """A mask that is added hides where it is `-inf` or the least float. One in memory is compared with that."""
        source = ref
        while isinstance(op := self.body.ops[source], Cast) and self.body.dtype(op.args[0]).is_floating_point:
            source = op.args[0]
        factors = (
            set(map(self.number, op.args)) & _LEAST_FLOATS if isinstance(op, Apply) and op.name == "mul" else set()
        )
        if source not in self.from_products and (factors or (isinstance(op, Load) and op.index.is_affine)):
            least = factors.pop() if factors else torch.finfo(op.dtype).min
            assert least is not None
            wide = self.body.widen(source)
            return {
                Condition(self.body.compute("le", wide, self.body.constant(least, self.body.dtype(wide))), True): least
            }
        return {key: level for key, level in self.low(ref).items() if level == -math.inf or level in _LEAST_FLOATS}

    def _zero(self, ref: Ref) -> Zero:
        match op := self.body.ops[ref]:
            case Constant():
                return None if self.number(ref) == 0 else {}
            case Cast(args=(operand,)) if self.body.dtype(operand) == torch.bool:
                return dict.fromkeys(self.enough_for(operand, False), frozenset())
            case Apply(name="div", args=(a, divisor)) if not self.number(divisor):  # A wholly hidden row has 0 / 0.
                is_positive = frozenset([Proviso(divisor, 0.0)])
                return {key: provisos or is_positive for key, provisos in (self.zero(a) or {}).items()}
            case Cast(args=(operand,)) | Apply(name="neg" | "div", args=(operand, *_)):
                return self.zero(operand)
            case Apply(name="mul", args=(a, b)):
                return (self.zero(a) or {}) | (self.zero(b) or {})
            case Apply(name="add" | "sub", args=(a, b)):
                return _in_both(self.zero(a), self.zero(b))
            case Apply(name="select", args=(condition, a, b)):
                always = [truth for truth, chosen in ((True, a), (False, b)) if self.zero(chosen) is None]
                own = {key: frozenset[Proviso]() for truth in always for key in self.enough_for(condition, truth)}
                return (_in_both(self.zero(a), self.zero(b)) or {}) | own
            case Apply(name="exp" | "exp_nonpositive" | "sigmoid"):
                return self.underflows(op.args[0])
        return {}

    def underflows(self, exponent: Ref) -> Zero:
        """In `exp(scores - a - b)`, each of the two shifts may cancel only its share of the fill."""
        found, shifts = dict.fromkeys(self.low(exponent), frozenset[Proviso]()), list[Ref]()
        while True:
            match self.body.ops[exponent]:
                case Cast(args=(operand,)) if self.body.dtype(operand).is_floating_point:
                    exponent = operand
                case Apply(name="sub", args=(scores, shift)) if not (shifts and self.varies_along_both_sides(shift)):
                    exponent, shifts = scores, [*shifts, shift]
                    for key, fill in self.low(scores).items():
                        found[key] = frozenset(Proviso(each, fill / len(shifts)) for each in shifts)
                case _:
                    return found


def _in_both(a: Zero, b: Zero) -> Zero:
    if a is None or b is None:
        return b if a is None else a
    return {key: provisos | b[key] for key, provisos in a.items() if key in b}
