"""`nn.TransformerEncoder` in inference leaves padding out, and gives zeros there. While it is traced, it does not.

This puts the zeros into the graph. As in eager, they apply only if every sequence of the batch has its padding last.
"""

from __future__ import annotations

from typing import Any

from torch import fx

from fuser.frontend.dynamo.nodes import example_of
from fuser.torch_private import dynamo, fakes

_WEIGHT, _MASK, _MASK_TYPE = 3, 18, 19  # positions among the layer's operands
_MASKS_KEYS = 1


def zero_padding(module: fx.GraphModule) -> None:
    """In Dynamo's graph: zero the padding before an encoder's first layer, and again after its last."""
    done: set[fx.Node] = set()
    for first in module.graph.find_nodes(op="call_function", target=dynamo.ENCODER_LAYER):
        if first in done or not (layers := _layers_from(first)):
            continue
        done.update(layers)
        with module.graph.inserting_before(first):
            hidden = _call(first.args[_MASK], "ne", 0)
            is_last = _call(_call(_call(_call(hidden, "cumsum", 1), "ne", 0), "eq", hidden), "all")
            padding = _call(_call(hidden, "logical_and", is_last), "unsqueeze", 2)
            first.update_arg(0, _call(first.args[0], "masked_fill", padding, 0))  # Padding may even hold NaN.
        with module.graph.inserting_before(layers[-1].next):
            result = _call(layers[-1], "masked_fill", padding, 0)
        layers[-1].replace_all_uses_with(result, lambda user, result=result: user is not result)  # type: ignore[misc]
    if done:
        module.recompile()


def _layers_from(first: fx.Node) -> list[fx.Node]:
    """If `first` begins an encoder from which eager would leave padding out, all of that encoder's layers."""
    if first.args[_MASK_TYPE:] != (_MASKS_KEYS,):
        return []
    source = dynamo.encoder_of(dynamo.source_name(first.args[_WEIGHT]) or "")  # type: ignore[arg-type]
    if not (source and dynamo.has_read(f"{source}.use_nested_tensor")):
        return []
    encoder, layers = dynamo.value_of(source), [first]
    while len(layers) < len(encoder.layers):
        following = [each for each in layers[-1].users if each.target is first.target and each.args[0] is layers[-1]]
        if not following:
            return []
        layers.append(following[0])
    return layers if encoder.use_nested_tensor else []


def _call(x: Any, method: str, *args: Any) -> fx.Node:
    """Add the node `x.method(*args)`, with its example."""
    node = x.graph.call_method(method, (x, *args))
    node.meta["example_value"] = fakes.method_result(example_of(x), method, *map(example_of, args))
    node.stack_trace = x.stack_trace
    return node
