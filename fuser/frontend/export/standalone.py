"""Which targets have every op generated that can be, and the refusal of a file that would still need PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fuser.options import Options
from fuser.runtime.archive.manifest import Obstacle
from fuser.runtime.errors import UnsupportedError

MOST_SHOWN = 20


def options_for(target: str, given: Options, standalone: bool) -> Options:
    """On a GPU the libraries are often the faster, so there it takes `standalone` to do without them."""
    options = replace(given, target=target, autotune=False)
    wants_libraries = given.products == "library" or given.eager_rounding
    if wants_libraries or not (standalone or target == "cpu"):
        return options
    return replace(options, products="generated", standalone=True)


def refusal(obstacles: Sequence[Obstacle], options: Options) -> UnsupportedError:
    lines = [f"  {each.op}, at {each.line}" if each.line else f"  {each.op}" for each in obstacles]
    lines[MOST_SHOWN:] = [f"  and {len(lines) - MOST_SHOWN} more"] if len(lines) > MOST_SHOWN else []
    asking = {
        'products="library"': options.products == "library",
        "eager_rounding": options.eager_rounding,
        "eager_random": options.eager_random,
    }
    if asked := [option for option, is_set in asking.items() if is_set]:
        advice = f"With {' and '.join(asked)}, some ops are left to PyTorch that could be generated."
    else:
        advice = "Rewrite these or move them out of the model, or export it without `standalone`."
    heading = f"the model cannot be made standalone for {options.target}, since it needs PyTorch for:"
    return UnsupportedError("\n".join([heading, *lines, advice]))
