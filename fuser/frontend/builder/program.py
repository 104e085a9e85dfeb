"""`fuser.build`."""

from __future__ import annotations

import os
import threading
from typing import Any

import torch

from fuser.frontend.builder.parser import parse
from fuser.frontend.builder.statements.elaborate import to_primitives
from fuser.frontend.builder.statements.source import SourceGraph
from fuser.frontend.process import set_for_compiling
from fuser.options import GPUS, Options
from fuser.pipeline import compile_graph
from fuser.runtime.errors import UsageError
from fuser.runtime.python.autograd.gradients import refuse_tangents
from fuser.runtime.python.executor import Executor
from fuser.runtime.toolchain import active_gpu


class BuiltProgram:
    """Call it with the graph's inputs, by position or by name. It runs on the device that they are on."""

    def __init__(self, graph: SourceGraph, options: Options) -> None:
        self._graph, self._options = graph, options
        self._names = [str(each.name.key) for each in graph.parameters]
        self._first_tensor = next(
            (i for i, each in enumerate(graph.parameters) if not isinstance(each.dtype, type)), None
        )
        self._executors: dict[torch.device, Executor] = {}
        self._lock = threading.Lock()
        self._usual_device = _usual_device(options.target)
        self._executor(self._usual_device)

    def _executor(self, device: torch.device) -> Executor:
        with self._lock:
            if device not in self._executors:
                with set_for_compiling():
                    compilation = compile_graph(to_primitives(self._graph, device, self._options), self._options)
                    self._executors[device] = Executor(compilation.program)
            return self._executors[device]

    def __str__(self) -> str:
        """Its instructions, with their dependencies, streams and frees."""
        return str(self._executors[self._usual_device])

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        rest = self._names[len(args) :]
        if len(args) > len(self._names) or set(rest) != set(kwargs):
            given = ", ".join([f"{len(args)} by position", *map(repr, kwargs)])
            raise UsageError(f"the program takes the arguments {self._names}, but was given {given}")
        return [*args, *(kwargs[name] for name in rest)]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._in_order(args, kwargs) if kwargs or len(args) != len(self._names) else list(args)
        refuse_tangents(inputs)
        device = self._usual_device
        if self._first_tensor is not None and isinstance(first := inputs[self._first_tensor], torch.Tensor):
            device = first.device
        if (executor := self._executors.get(device)) is None:
            # If the target cannot serve this device, the usual executor raises an error that names the argument.
            serves = device.type == self._usual_device.type or (
                self._options.target == "auto" and device.type in ("cpu", "cuda")
            )
            executor = self._executor(device if serves else self._usual_device)
        if executor.only_kernels:
            outputs = executor.consume(inputs)
        else:  # Kernels ignore autocast and autograd, so the unfused ops must too.
            with torch.no_grad(), torch.autocast(device.type if device.type == "cuda" else "cpu", enabled=False):
                outputs = executor.consume(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _usual_device(target: str) -> torch.device:
    on_gpu = target == "triton" or target in GPUS or (target == "auto" and torch.cuda.is_available())
    gpu = active_gpu() if on_gpu else None
    if gpu is not None and gpu.torch_device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def build(graph: SourceGraph | str | os.PathLike[str], **options: Any) -> BuiltProgram:
    """Compile a graph from a `Builder`, or from text, for every size that its dimensions allow."""
    settings = Options.read(options)
    return BuiltProgram(graph if isinstance(graph, SourceGraph) else parse(graph), settings)
