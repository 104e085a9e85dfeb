"""What a traced graph's nodes are in the user's own code."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

import torch
from torch import fx

from fuser.torch_private import dynamo


def users_line(node: fx.Node) -> str:
    """The innermost frame that is not PyTorch's own."""
    return _line_in(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=1024)
def _line_in(stack_trace: str) -> str:
    frames = re.findall(r'File "([^"]*)", line (\d+), in [^\n]*(?:\n    (.*))?', stack_trace)
    return innermost_line(frames)


def innermost_line(frames: Sequence[tuple[str, object, object]]) -> str:
    """Each frame is a file, a line's number and its text."""
    theirs = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + "/")] or frames
    return "{}:{}: {}".format(*theirs[-1]).rstrip(": ") if theirs else ""


def users_name(placeholder: fx.Node) -> str | None:
    name = dynamo.source_name(placeholder)
    return name and as_written(name)


def as_written(source: str) -> str:
    """`L['self']._modules['fc']._parameters['weight']` is `self.fc.weight` to its author."""
    return re.sub(r"\b[LG]\['([^']*)'\]", r"\1", dynamo.without_tables(source))


def is_weight(placeholder: fx.Node, given: object) -> bool:
    """A module's parameter or buffer. One made in inference mode cannot tell when it changes, and so is not."""
    if not isinstance(given, torch.Tensor) or given.is_inference():
        return False
    return isinstance(given, torch.nn.Parameter) or dynamo.is_a_buffer(placeholder)
