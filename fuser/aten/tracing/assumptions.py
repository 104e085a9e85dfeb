"""What the user is told when something that the tracer assumed of a number from data turns out false."""

from __future__ import annotations

REMEDY = "compile with fuser.compile and without fullgraph=True, so that the graph can break there"


def explained(message: str) -> str | None:
    """What to tell the user if an assertion with this message fails. None if it is about no assumption."""
    if message.startswith("Runtime assertion failed for expression Eq("):
        return f"sizes from data were traced as equal, and are not ({message}). If one of them is 1, {REMEDY}"
    return message if message.endswith(REMEDY) else None
