"""Keep the elements that lie between or after the windows of an `unfold` that is written to.

Functionalisation carries such a write back with the gradient of `unfold`, which puts zeros wherever no window reaches.
So the same view is made from slices, which it carries back rightly. It refuses windows that overlap by itself.
"""

from __future__ import annotations

import torch
from torch import fx

from fuser.aten.tracing.writes import writes
from fuser.runtime.errors import UnsupportedError
from fuser.torch_private.fakes import FakeTensor


def is_written_unfold(node: fx.Node) -> bool:
    return node.target in ("unfold", torch.ops.aten.unfold.default) and _is_written(node)


def _memories(node: fx.Node) -> set[torch.UntypedStorage]:
    example = node.meta.get("example_value", node.meta.get("val"))
    values = example if isinstance(example, tuple | list) else [example]
    plain = (each for each in values if type(each) is FakeTensor)  # A transform's wrapper hides its memory.
    return {each.untyped_storage() for each in plain if each.layout == torch.strided}


def _is_written(view: fx.Node) -> bool:
    """Itself, or a further view of it."""
    for user in view.users:
        targets: list[fx.Node] = []
        fx.node.map_arg(user.kwargs.get("out", user.args[:1]), targets.append)
        if (writes(user) and view in targets) or (_memories(user) & _memories(view) and _is_written(user)):
            return True
    return False


def unfolded(line: str, x: torch.Tensor, dimension: int, size: int, step: int) -> torch.Tensor:
    if not x.dim():
        return x.unfold(dimension, size, step)
    dim, length = dimension % x.dim(), x.shape[dimension]
    count = (length - size) // step + 1
    if step < size and count != 1:
        return x.unfold(dimension, size, step)
    if step >= size and count * step <= length:
        return (
            x.narrow(dim, 0, count * step).unflatten(dim, (count, step)).narrow(dim + 1, 0, size).movedim(dim + 1, -1)
        )
    if count == 1:
        return x.narrow(dim, 0, size).unsqueeze(dim).movedim(dim + 1, -1)
    raise UnsupportedError(
        f"fuser cannot write to windows of {size} at every {step} of {length} elements, "
        f"at {line or 'an unknown line'}. Make the length a multiple of {step}, or write through slices"
    )
