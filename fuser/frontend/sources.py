"""What a traced graph's nodes are in the user's own code."""

from __future__ import annotations

import functools
import re

import torch
from torch import fx

from fuser.frontend import torch_private


def users_line(node: fx.Node) -> str:
    """The innermost frame that is not PyTorch's own."""
    return _line_in(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=1024)
def _line_in(stack_trace: str) -> str:
    frames = re.findall(r'File "([^"]*)", line (\d+), in [^\n]*(?:\n    (.*))?', stack_trace)
    theirs = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")] or frames
    return "{}:{}: {}".format(*theirs[-1]).rstrip(": ") if theirs else ""


def users_name(placeholder: fx.Node) -> str | None:
    """`L['self']._modules['fc']._parameters['weight']` is `self.fc.weight` to its author."""
    name = torch_private.source_name(placeholder)
    return name and re.sub(r"(?:^[LG]|\._(?:modules|parameters|buffers))\['([^']*)'\]", r".\1", name).lstrip(".")


def is_weight(placeholder: fx.Node, given: object) -> bool:
    """A module's parameter or buffer. One made in inference mode cannot tell when it changes, and so is not."""
    if not isinstance(given, torch.Tensor) or given.is_inference():
        return False
    return isinstance(given, torch.nn.Parameter) or "._buffers[" in (torch_private.source_name(placeholder) or "")
