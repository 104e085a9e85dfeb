"""Learn the sizes that come from data, by watching the one eager run that a report makes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fuser.frontend.dynamo.nodes import example_of
from fuser.graph.ir import leaves
from fuser.pipeline import Compilation
from fuser.symbolic import sizes
from fuser.torch_private import fakes


def _numbers(value: Any) -> list[Any]:
    return [size for each in leaves(value) for size in (each.shape if torch.is_tensor(each) else [each])]


class _SizeWatcher(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, compilations: Sequence[Compilation]) -> None:
        super().__init__(module)
        self.compilations, self.extra_traceback = compilations, False

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        for traced, real in zip(_numbers(example_of(node)), _numbers(result)):
            if isinstance(traced, torch.SymInt) and (symbol := fakes.expression_of(traced)[0]).is_Symbol:
                for each in self.compilations:
                    each.examples.setdefault(sizes.symbol(str(symbol)), real)  # type: ignore[attr-defined]
        return result


def noting_sizes(module: fx.GraphModule, compilations: Sequence[Compilation]) -> Callable[..., Any]:
    """What to run in place of `module`, so that those sizes join the examples of what was compiled from it."""
    has_any = any(fakes.symbols_from_data(*_numbers(example_of(node))) for node in module.graph.nodes)
    return _SizeWatcher(module, compilations).run if has_any else module.forward
