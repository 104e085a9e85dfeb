"""The sizes of a traced graph: PyTorch's expressions turned into ours, and what its guards have settled."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import sympy
import torch
from torch import fx

from fuser.aten.tracing.assumptions import REMEDY
from fuser.graph.emitter import Emitter, on_host
from fuser.graph.formulas import to_formula
from fuser.graph.ir import leaves
from fuser.runtime.errors import CompilerError
from fuser.runtime.program import formula
from fuser.symbolic import sizes
from fuser.symbolic.sizes import Scalar, Shape, Size
from fuser.torch_private import fakes

_INTEGER_FUNCTIONS = {
    "Add": sizes.add, "Mul": sizes.mul, "FloorDiv": sizes.floordiv, "CleanDiv": sizes.floordiv,
    "Mod": sizes.mod, "PythonMod": sizes.mod,
}  # fmt: skip
_HOST_FUNCTIONS = {
    "Add": "+", "Mul": "*", "Pow": "**", "PowByNatural": "**", "FloatPow": "**", "IntTrueDiv": "/", "FloatTrueDiv": "/",
    "Min": "min", "Max": "max", "Abs": "abs", "Mod": "mod", "PythonMod": "mod", "ToFloat": "float", "Where": "if",
    "TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "round",
    "RoundDecimal": "round_to", "floor": "floor", "ceiling": "ceil", "Equality": "==", "Unequality": "!=",
    "LessThan": "<=", "GreaterThan": ">=", "StrictLessThan": "<", "StrictGreaterThan": ">",
    "And": "and", "Or": "or", "Not": "not",
    "BitwiseFn_bitwise_and": "&", "BitwiseFn_bitwise_or": "|", "BitwiseFn_bitwise_xor": "^",
}  # fmt: skip


def _scaled_size(number: Scalar) -> tuple[Fraction, Size] | None:
    """`number` as a factor times a size, if the factor has so few bits that float arithmetic with it is exact.

    Interpolation computes its sizes so. As polynomials they can be proved equal to others, and loops over them split.
    """
    match getattr(number, "spelling", None), getattr(number, "args", ()):
        case "float", [size] if size.is_integer:
            return Fraction(1), size
        case "*", [factor, rest] if factor.is_Number and factor.is_finite and (inner := _scaled_size(rest)):
            exact = Fraction(float(factor)) * inner[0]
            return (exact, inner[1]) if 0 < exact.numerator <= 1024 and exact.denominator <= 1024 else None
    return None


def guard_ones(module: fx.GraphModule) -> None:
    """Add a guard for each symbolic size that is 1 in the example, since the importer lets such a size broadcast."""
    nodes = (node for each in module.modules() if isinstance(each, fx.GraphModule) for node in each.graph.nodes)
    examples = {id(each): each for node in nodes for each in leaves(node.meta.get("val"))}  # Layers share theirs.
    for tensor in (each for each in examples.values() if isinstance(each, torch.Tensor)):
        for size in tensor.shape:
            if isinstance(size, torch.SymInt) and fakes.example_number(size) == 1:
                bool(size == 1)


class TracedEmitter(Emitter):
    """Tracing has checked every size, and guards hold it to the outcome: which were 1, how many pieces there were.

    So the example's sizes can answer those questions. Otherwise they only choose among plans that are all right.
    What tracing took for granted of a size from data is checked when the program runs.
    """

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self.examples: dict[sympy.Symbol, Scalar] = {}
        self.some_symbol: Any = None  # any of PyTorch's own symbolic numbers
        self.may_guard = False  # The trace's guards have not been collected yet.
        self._translated: dict[sympy.Basic, Scalar] = {}
        self._evaluated: dict[sympy.Expr, int] = {}

    def example(self, size: Size) -> int | None:
        if isinstance(size, int):
            return size
        if size not in self._evaluated and size.free_symbols <= self.examples.keys():
            values = {sizes.show(each): self.examples[each] for each in size.free_symbols}
            self._evaluated[size] = formula.evaluate(to_formula(size), values)
        return self._evaluated.get(size)

    def likely(self, size: Size) -> int:
        return super().likely(size) if (example := self.example(size)) is None else example

    def holds_to(self, size: Size, limit: int) -> bool:
        """If it may, it adds a guard, and a longer size is traced again."""
        if super().holds_to(size, limit):
            return True
        theirs = next((each for each, ours in self._translated.items() if ours == size), None)
        if not self.may_guard or theirs is None or (self.example(size) or limit + 1) > limit:
            return False
        return fakes.guard_at_most(self.some_symbol, theirs, limit)

    def is_guarded(self, *given: Size) -> bool:
        """No guard covers a size that comes from data."""
        return all(isinstance(each, int) or each.free_symbols <= self.examples.keys() for each in given)

    def require_equal(self, a: Size, b: Size, message: str) -> None:
        if not self.is_guarded(a, b):
            super().require_equal(a, b, message)

    def require_at_most(self, a: Size, b: Size, message: str) -> None:
        if not self.is_guarded(a, b):
            super().require_at_most(a, b, message)

    def common_size(self, a: Size, b: Size) -> Size:
        if a == b or 1 in (a, b):
            return b if a == 1 else a
        if self._was_one(a) and self._was_one(b):
            return sizes.apply(sizes.Broadcast, a, b)
        if not (self._was_one(a) or self._was_one(b)):
            self.require_equal(a, b, "sizes {} and {} were traced as equal, and one comes from data" + f"; {REMEDY}")
        return b if self._was_one(a) or (isinstance(b, int) and not self._was_one(b)) else a

    def step(self, size: Size, target: Size) -> Size:
        if not self._was_one(size):
            return 1
        return sizes.apply(sizes.BroadcastStep, size, target) if self._was_one(target) else 0

    def is_one(self, size: Size) -> bool:
        if not self.is_guarded(size) and self.facts.equal(size, 1) is None:
            message = "a size from data is {}, and was traced as one that squeeze keeps" + f"; {REMEDY}"
            self.require(on_host("!=", True, size, 1), message, size)
        return self._was_one(size)

    def _was_one(self, size: Size) -> bool:
        return self.example(size) == 1

    def concrete(self, size: Size) -> int:
        return super().concrete(size if (example := self.example(size)) is None else example)

    def scalar(self, value: Any) -> Scalar:
        if not isinstance(value, fakes.Symbolic):
            return value
        self.some_symbol = value
        return self._translate(*fakes.expression_of(value))

    def shape(self, values: Iterable[Any]) -> Shape:
        return tuple(map(self.scalar, values))

    def _translate(self, expression: sympy.Basic, environment: Any) -> Scalar:
        if expression.is_Number:
            return int(expression) if expression.is_Integer else float(expression)
        if expression not in self._translated:
            args = [self._translate(arg, environment) for arg in expression.args]
            found = self._symbol(expression, environment) if expression.is_Symbol else self._apply(expression, args)
            self._translated[expression] = found
        return self._translated[expression]

    def _symbol(self, theirs: sympy.Symbol, environment: Any) -> sympy.Symbol:
        ours = (sizes.symbol if theirs.is_integer else sizes.float_symbol)(theirs.name)
        if theirs.is_integer:
            self.graph.facts = self.facts.with_range(ours, *fakes.range_in(environment, theirs))
        if (example := fakes.example_in(environment, theirs)) is not None:
            self.examples[ours] = int(example) if theirs.is_integer else float(example)
        return ours

    def _apply(self, expression: sympy.Basic, args: list[Scalar]) -> Scalar:
        name = type(expression).__name__
        is_truth = not isinstance(expression, sympy.Expr)
        whole = all(isinstance(arg, int) or getattr(arg, "is_integer", None) is True for arg in args)
        functions: dict[str, Any] = {**_INTEGER_FUNCTIONS, "Min": self.facts.minimum, "Max": self.facts.maximum}
        if whole and name in functions:
            return functools.reduce(functions[name], args)
        match name, args:
            case "BooleanTrue" | "BooleanFalse", _:
                return bool(expression)
            case "Identity", [only]:
                return only
            case "Pow" | "PowByNatural", [base, int(exponent)] if whole and exponent >= 0:
                return sizes.product([base] * exponent)
            case "ModularIndexing", [base, divisor, modulus]:
                return sizes.mod(sizes.floordiv(base, divisor), modulus)
            case "TruncToInt" | "FloorToInt", [only] if (scaled := _scaled_size(only)) and self.facts.at_most(
                0, scaled[1]
            ):
                return sizes.floordiv(sizes.mul(scaled[1], scaled[0].numerator), scaled[0].denominator)
            case "FloatTrueDiv", [top, bottom] if (
                (above := _scaled_size(top)) and (below := _scaled_size(bottom)) and above[1] == below[1]
            ):
                return float(above[0] / below[0])
            case "TruncToFloat", [only]:
                return on_host("float", False, on_host("trunc", True, only))
            case "ExprCondPair", _:
                return tuple(args)
            case "Piecewise", [*cases, (otherwise, True)]:
                for value, condition in reversed(cases):
                    otherwise = on_host("if", bool(expression.is_integer), condition, value, otherwise)
                return otherwise
        spelling = _HOST_FUNCTIONS.get(name) or (name.startswith("OpaqueUnaryFn_") and name.partition("_")[2])
        if not spelling:
            raise CompilerError(
                f"cannot compute the size expression {expression}, at {self.origin.line or 'an unknown line'}"
            )
        apply = functools.partial(on_host, spelling, is_truth or "Bitwise" in name or bool(expression.is_integer))
        return functools.reduce(apply, args) if spelling in ("min", "max", "&") else apply(*args)
