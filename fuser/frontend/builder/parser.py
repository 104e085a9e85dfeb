"""Read graph text. docs/graphs.md gives the grammar."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch

from fuser.frontend.builder.statements import control
from fuser.frontend.builder.statements.elaborate import Elaborator, checked_hints, is_op, unknown_op
from fuser.frontend.builder.statements.source import (
    COMPARISONS,
    CONSTANTS,
    DTYPES,
    RESERVED,
    VERSION,
    Arithmetic,
    Carried,
    DeclaredDimension,
    DeclaredInput,
    Name,
    SourceGraph,
    Statement,
    Type,
)
from fuser.graph.ir import Stack
from fuser.runtime.errors import UsageError
from fuser.runtime.program.records import NO_HINTS, Hints

MOST_CHARACTERS, DEEPEST = 1 << 24, 32
_PRECEDENCE = (("|",), ("&",), COMPARISONS, ("+", "-"), ("*", "//", "%"))

_STRING = r'"(?:[^"\\\n]|\\.)*"'
_TOKEN = re.compile(
    rf"""(?P<blank>[^\S\n]+|\#[^\n]*) | (?P<newline>\n) | (?P<name>%(?:{_STRING}|\d{{1,9}}(?![\d.])))
       | (?P<word>[^\W\d]\w*(?:\.\w+)*) | (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)
       | (?P<string>{_STRING}) | (?P<sign>//|[<>=!]=|.)""",
    re.VERBOSE,
)


class _Token(NamedTuple):
    kind: str
    text: str
    line: int
    column: int


class _Located(UsageError):
    """A mistake whose message already says where it is."""


def _tokens(text: str) -> Iterator[_Token]:
    """A line's end is a token only outside brackets, and only if the line is not empty."""
    line, start, open_brackets, last = 1, 0, 0, "newline"
    for match in _TOKEN.finditer(text + "\n"):
        kind = str(match.lastgroup)
        open_brackets += (match[0] in ("(", "[")) - (match[0] in (")", "]"))
        if kind != "blank" and not (kind == "newline" and (open_brackets > 0 or last == "newline")):
            yield _Token(last := kind, match[0], line, match.start() - start + 1)
        if kind == "newline":
            line, start = line + 1, match.end()
    while True:
        yield _Token("end", "", line - 1, len(text.rpartition("\n")[2]) + 1)


def parse(text: str | os.PathLike[str]) -> SourceGraph:
    """The graph that `text` describes, or that the file at a `Path` does."""
    where = ""
    if isinstance(text, os.PathLike):
        where = f"{os.fspath(text)}: "
        try:
            with Path(text).open(encoding="utf-8") as file:
                text = file.read(MOST_CHARACTERS + 1)
        except (OSError, UnicodeDecodeError) as error:
            raise UsageError(f"{where}cannot read it as UTF-8 text: {error}") from None
    if not isinstance(text, str):
        raise UsageError(f"expected a graph's text or a Path, but found a {type(text).__name__}")
    if len(text) > MOST_CHARACTERS:
        raise UsageError(f"{where}graph text may have {MOST_CHARACTERS:,} characters at most")
    return _GraphParser(re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")), where).graph()


class _GraphParser:
    def __init__(self, text: str, where: str) -> None:
        self.lines, self.where, self.stream = text.split("\n"), where, _tokens(text)
        self.token, self.following = next(self.stream), next(self.stream)
        self.elaborator = Elaborator(torch.device("cpu"))
        self.depth = 0

    def fail(self, message: str, at: _Token | None = None) -> NoReturn:
        at = at or self.token
        raise _Located(f"{self.where}line {at.line}, column {at.column}: {message}") from None

    def expected(self, what: str) -> NoReturn:
        found = {"newline": "the end of the line", "end": "the end of the text"}.get(self.token.kind)
        self.fail(f"expected {what}, but found {found or repr(self.token.text[:40])}")

    @contextmanager
    def blaming(self, at: _Token) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            if isinstance(error, _Located):
                raise
            self.fail(str(error), at)

    def line_of(self, token: _Token) -> str:
        return f"{self.where}line {token.line}: {self.lines[token.line - 1][:200].strip()}"

    def advance(self) -> _Token:
        taken, self.token, self.following = self.token, self.following, next(self.stream)
        return taken

    def take(self, *texts: str) -> str | None:
        return self.advance().text.lower() if self.token.text.lower() in texts else None

    def need(self, text: str) -> None:
        if not self.take(text):
            self.expected("the end of the line" if text == "\n" else repr(text))

    def listed(self, item: Callable[[], Any], closing: str) -> list[Any]:
        items = []
        while not self.take(closing):
            items.append(item())
            if not self.take(",") and self.token.text != closing:
                self.expected("',' or " + ("the end of the line" if closing == "\n" else repr(closing)))
        return items

    # Lines

    def graph(self) -> SourceGraph:
        if self.take("version"):
            at = self.token
            version = self.number() if at.kind == "number" else self.expected("a version number")
            if version != VERSION:
                self.fail(f"this text has version {version}, and this fuser reads version {VERSION}", at)
            self.need("\n")
        while self.take("dim"):
            self.dimension()
        if not self.take("graph"):
            self.expected("'dim' or 'graph'")
        self.need("(")
        self.listed(self.parameter, ")")
        self.need(":")
        self.need("\n")
        at = self.statements("return")
        if self.token.kind == "newline":
            self.expected("something to return")
        outputs = tuple(self.listed(self.value, "\n"))
        if self.token.kind != "end":
            self.expected("the end of the text")
        with self.blaming(at):
            return self.elaborator.finish(outputs)

    def statements(self, last: str) -> _Token:
        while self.token.text.lower() != last:
            if self.token.kind not in ("word", "name") or self.token.text.lower() in ("return", "yield", "else", "do"):
                self.expected(f"a statement or {last!r}")
            self.statement()
        return self.advance()

    def block(self, keyword: str = "") -> tuple[Any, ...]:
        if keyword:
            self.need(keyword)
        self.need(":")
        self.need("\n")
        self.statements("yield")
        return tuple(self.listed(self.value, "\n"))

    def carried(self) -> Carried:
        name = self.name()
        self.need("=")
        initial = self.value()
        if not self.take("varying"):
            return Carried(name, initial)
        self.need("[")
        return Carried(name, initial, tuple(self.listed(self.number, "]")))

    def hints(self) -> Hints:
        at, given = self.token, {}

        def hint() -> None:
            unused = [key for key in vars(NO_HINTS) if key not in given]
            key = self.take(*unused) or self.expected(" or ".join(map(repr, unused)) or "the end of the line")
            self.need("=")
            given[key] = self.value()

        if self.take("@"):
            self.listed(hint, "\n")
        else:
            self.need("\n")
        with self.blaming(at):
            return checked_hints(**given)

    def dimension(self) -> None:
        at, name = self.token, self.name()
        self.need(":")
        limits: dict[str, Any] = {}

        def limit() -> None:
            unused = [key for key in ("min", "max", "multiple_of") if key not in limits]
            key = self.take(*unused) or self.expected(" or ".join(map(repr, unused)) or "the end of the line")
            self.need("=")
            limits[key] = self.number()

        self.listed(limit, "\n")
        with self.blaming(at):
            self.elaborator.declare(DeclaredDimension(name, **limits))

    def parameter(self) -> None:
        at, name = self.token, self.name()
        self.need(":")
        if self.following.text != "[" and (kind := self.take("int", "float", "stack")):
            parameter = DeclaredInput(name, {"int": int, "float": float, "stack": Stack}[kind])
        else:
            dtype = DTYPES[self.take(*DTYPES) or self.expected("a type such as f32[m, n], int, float or stack")]
            self.need("[")
            parameter = DeclaredInput(
                name, dtype, tuple(self.listed(lambda: self.value(declares=True), "]")), self.line_of(at)
            )
        with self.blaming(at):
            self.elaborator.add_input(parameter)

    def statement(self) -> None:
        first = self.token
        is_bare = self.following.text == "(" or first.text.lower() == "if"
        names, line = () if is_bare else tuple(self.listed(self.name, "=")), self.line_of(first)
        statement: Any
        with self.blaming(self.token):
            if self.take("if"):
                blocks = self.block, functools.partial(self.block, "else")
                statement, results = control.branch(self.elaborator, self.value(), *blocks, line)
            elif self.take("while"):
                self.need("(")
                blocks = self.block, functools.partial(self.block, "do")
                statement, results = control.loop(self.elaborator, self.listed(self.carried, ")"), *blocks, line)
            else:
                statement, results = self.call(line)
        with self.blaming(first):
            self.elaborator.record(replace(statement, results=names), results)

    def call(self, line: str) -> tuple[Statement, list[Any]]:
        at = self.advance() if self.token.kind == "word" else self.expected("an op")
        op = at.text if is_op(at.text) else at.text.lower()
        if not is_op(op):
            self.fail(unknown_op(op), at)
        self.need("(")
        args: list[Any] = []
        kwargs: dict[str, Any] = {}

        def argument() -> None:
            if self.following.text == "=" and self.token.kind == "word" and self.token.text.lower() not in kwargs:
                key, _ = self.advance().text.lower(), self.advance()
                kwargs[key] = self.value()
            elif kwargs:
                self.expected("an argument with a name not yet given")
            else:
                args.append(self.value())

        self.listed(argument, ")")
        statement = Statement((), op, tuple(args), kwargs, line, hints=self.hints())
        results = self.elaborator.run(op, statement.args, kwargs, line, statement.hints)
        return statement, results if isinstance(results, list) else [results]

    # Values

    def string(self, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError:
            self.expected("a string with JSON's escapes")

    def name(self) -> Name:
        token = self.token
        if token.kind == "name":
            name = Name(self.string(token.text[1:]) if token.text[1] == '"' else int(token.text[1:]))
        elif token.kind == "word" and "." not in token.text and token.text.lower() not in RESERVED:
            name = Name(token.text)
        else:
            self.expected("a name")
        self.advance()
        return name

    def number(self) -> int | float:
        text = self.token.text
        if self.token.kind != "number" or (text.isdecimal() and (len(text) > 19 or int(text) >= 1 << 63)):
            self.expected("a number of at most 63 bits")
        self.advance()
        return int(text) if text.isdecimal() else float(text)

    def value(self, declares: bool = False) -> Any:
        """With `declares`, the value is in an input's shape, where a new name declares a dimension."""
        at, outer = self.token, self.depth
        item = self.chain(0, declares)
        self.depth = outer
        if not declares:
            with self.blaming(at):
                self.elaborator.evaluate(item)
        return item

    def deeper(self) -> None:
        self.depth += 1
        if self.depth > DEEPEST:
            self.fail(f"brackets and operators may nest {DEEPEST} deep at most")

    def chain(self, level: int, declares: bool) -> Any:
        if level == len(_PRECEDENCE):
            return self.atom(declares)
        operators, item = _PRECEDENCE[level], self.chain(level + 1, declares)
        while True:
            if "%" in operators and self.token.kind == "name" and self.token.text[1] != '"':  # `n %2` is no name.
                item = Arithmetic("%", item, int(self.advance().text[1:]))
            elif operator := self.take(*operators):
                item = Arithmetic(operator, item, self.chain(level + 1, declares))
                if operator in COMPARISONS and self.token.text in COMPARISONS:
                    self.fail("comparisons do not chain; join them with &")
            else:
                return item
            self.deeper()

    def atom(self, declares: bool) -> Any:
        token, word = self.token, self.token.text.lower()
        if token.kind == "number":
            return self.number()
        if token.kind == "string":
            text = self.string(token.text)
            self.advance()
            return text
        if self.take("int", "float"):
            return Type(int if word == "int" else float)
        if word in DTYPES and self.following.text == "[":
            self.advance()
            return Type(DTYPES[word], self.atom(declares))
        if self.take(*CONSTANTS, *DTYPES):
            return CONSTANTS[word] if word in CONSTANTS else DTYPES[word]
        if token.kind == "name" or (token.kind == "word" and self.following.text != "("):
            return self.name()
        outer = self.depth
        self.deeper()
        item = self.nested(declares)
        self.depth = outer
        return item

    def nested(self, declares: bool) -> Any:
        if self.take("-"):
            item = self.atom(declares)
            return -item if type(item) in (int, float) else Arithmetic("-", 0, item)
        if self.take("["):
            return tuple(self.listed(lambda: self.value(declares), "]"))
        function = self.take("min", "max", "size")
        if not self.take("("):
            self.expected("a value")
        item = self.value(declares)
        if function:
            self.need(",")
            item = Arithmetic(function, item, self.value(declares))
        self.need(")")
        return item
