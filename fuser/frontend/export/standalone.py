"""Which targets have every op generated that can be, and the refusal of a file that would still need PyTorch."""

from __future__ import annotations

from dataclasses import replace

from fuser.options import Options


def options_for(target: str, given: Options, standalone: bool) -> Options:
    """On a GPU the libraries are often the faster, so there it takes `standalone` to do without them."""
    options = replace(given, target=target, autotune=False)
    wants_libraries = given.products == "library" or given.eager_rounding
    if wants_libraries or not (standalone or target == "cpu"):
        return options
    return replace(options, products="generated", standalone=True)
