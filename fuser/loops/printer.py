"""What all printers of the loop IR share: indented lines, and infix expressions with few parentheses."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fuser.loops.expressions import Expr, Extent, HostValue, IndexOp, Lane, Local
from fuser.loops.ir import Stmt

# The operators that need no parentheses as an operand of each other one. C and Python agree on these.
_BIND_TIGHTER = {"+": ("*",), "-": ("*",), "<": ("*", "+", "-"), "==": ("*", "+", "-", "%")}
_ASSOCIATIVE = ("+", "*", "&", "|")
FUNCTIONS = ("min", "max")  # the `IndexOp`s that are not infix


class NestPrinter(ABC):
    def __init__(self, depth: int = 0) -> None:
        self.lines: list[str] = []
        self._depth = depth

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def indented(self, opening: str, closing: str = "") -> Iterator[None]:
        self.line(opening)
        self._depth += 1
        yield
        self._depth -= 1
        if closing:
            self.line(closing)

    def block(self, statements: Sequence[Stmt]) -> None:
        for statement in statements:
            self.statement(statement)

    def operand(self, value: Expr) -> str:
        """In a form that any operator can take."""
        text = self.expression(value)
        return text if isinstance(value, Local | Extent | HostValue | Lane) or _is_one_call(text) else f"({text})"

    def infix(self, op: IndexOp) -> str:
        bare = (*_BIND_TIGHTER.get(op.symbol, ()), *((op.symbol,) if op.symbol in _ASSOCIATIVE else ()))
        left, right = (
            self.expression(side) if isinstance(side, IndexOp) and side.symbol in bare else self.operand(side)
            for side in op.operands
        )
        return f"{left} {op.symbol} {right}"

    @abstractmethod
    def statement(self, statement: Stmt) -> None: ...

    @abstractmethod
    def expression(self, value: Expr) -> str: ...


def _is_one_call(text: str) -> bool:
    """Whether it is like `f(a, b)`, `x[i]` or `1.5`, with no operator outside its brackets."""
    depth = 0
    for character in text:
        depth += (character in "([") - (character in ")]")
        if depth == 0 and character in " -~":
            return False
    return not text.startswith("(")
