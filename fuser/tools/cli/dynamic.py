"""Read the value of `--dynamic`."""

from __future__ import annotations

import re
from typing import NamedTuple

from fuser.runtime.errors import UsageError

_NUMBER = r"\d(?:_?\d){0,17}"
_RANGE = re.compile(
    rf"""[\s,;]* (?:(?P<argument>[^\s,;:=]+) \s*:\s*)? (?P<dim>-?\d{{1,4}}) \s*=\s*
        (?P<least>{_NUMBER})? [ \t]* (?:\.\.\.?|…|[-\u2013]) (?:[ \t]* (?P<most>{_NUMBER}) (?!\d|\s*=))?
        (?:[\s,;]+|$)""",
    re.VERBOSE,
)


class DynamicDim(NamedTuple):
    argument: str
    dim: int
    least: int
    most: int | None


def parse_dynamic(text: str) -> list[DynamicDim]:
    """`input_ids:0=1..64,1=1..2048`. A range belongs to the last argument that was named. Either end may be open."""
    found: list[DynamicDim] = []
    text, position, argument = text.strip("\ufeff \t\r\n'\"\u2018\u2019\u201c\u201d"), 0, None
    while position < len(text) or not found:
        match = _RANGE.match(text, position)
        if not match or not (argument := match["argument"] or argument):
            raise UsageError(
                f"cannot read {text[position:][:60]!r}; expected a form like 'input_ids:0=1..64,1=1..2048'"
            )
        least, most = int(match["least"] or 1), int(match["most"]) if match["most"] else None
        if most is not None and least >= most:
            raise UsageError(f"the range {least}..{most} of {argument!r} must end above its start")
        found.append(DynamicDim(argument, int(match["dim"]), least, most))
        position = match.end()
    return found
