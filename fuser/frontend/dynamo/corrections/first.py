"""The corrections that come before a graph is looked up in the cache. The backend and the reports both make them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import fx

from fuser.frontend.dynamo.corrections import drawn_numbers, from_data, padded_encoders


def correct(module: fx.GraphModule, inputs: Sequence[Any]) -> list[Any]:
    """Changes the graph in place, and returns the inputs to trace it with. It may ask for a graph break instead."""
    widened = drawn_numbers.widen(module, inputs)
    from_data.settle_assumptions(module)
    padded_encoders.zero_padding(module)
    return widened
