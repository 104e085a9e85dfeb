"""Make Inductor write its H100 code on a machine without a GPU (torch 2.14 internals).

The compiler is shown fake `cuda:0` tensors in place of the CPU inputs, so every decomposition,
partitioning, fusion and launch-config choice takes its CUDA branch. The wrapper that it generates
then runs on the CPU tensors. The patches last for the life of the process.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._guards import active_fake_mode
from torch._inductor import config
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._ops import OpOverload
from torch._subclasses import FakeTensor
from torch._subclasses.meta_utils import MetaConverter
from torch.autograd.graph import Node, get_gradient_edge
from triton.backends.compiler import GPUTarget

PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 * 2**20,
    total_memory=80 * 2**30,
)


def pose(on_launch: Callable[[CachingAutotuner, tuple[Any, ...]], None]) -> None:
    """From now on Inductor compiles for an H100, and calls `on_launch` in place of each launch."""
    describe_device()
    show_inputs_as_cuda()
    fold_constants_on_cpu()
    trace_backward_in_python()
    guards = torch._C._dynamo.guards
    guards._empty_strided_cuda = guards._empty_strided_cpu
    torch._C._cuda_getCurrentRawStream = lambda index: 0
    torch.cuda._DeviceGuard = lambda index: contextlib.nullcontext()
    torch.cuda.set_device = lambda index: None
    triton_helpers.set_driver_to_gpu = lambda: None
    CachingAutotuner.precompile = lambda self, *args, **kwargs: None
    CachingAutotuner.run = lambda self, *args, stream: on_launch(self, args)
    config.compile_threads = 1
    config.use_static_cuda_launcher = False
    config.fx_graph_cache = config.autotune_local_cache = False
    torch._functorch.config.enable_autograd_cache = False


def execute(kernel: CachingAutotuner, args: tuple[Any, ...]) -> None:
    """Launch on the active Triton driver. A real H100 would time every candidate config and keep
    the fastest; here the first is taken."""
    kernel._precompile_config(kernel.configs[0]).make_launcher()(*args, stream=0)


def describe_device() -> None:
    torch.cuda.get_device_properties = lambda device=None: PROPERTIES
    torch.cuda.get_device_capability = lambda device=None: (9, 0)
    CudaInterface.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.Worker.get_device_properties = staticmethod(torch.cuda.get_device_properties)
    CudaInterface.is_available = staticmethod(lambda: True)
    CudaInterface.is_bf16_supported = staticmethod(lambda including_emulation=True: True)
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))


def show_inputs_as_cuda() -> None:
    convert = MetaConverter.__call__

    def convert_to_cuda(self: MetaConverter, t: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Constants have no source, and Python floats are traced as float64 CPU scalars.
        if kwargs.get("source") is not None and t.dtype != torch.float64:
            make = kwargs["callback"]
            kwargs["callback"] = lambda meta, device: make(meta, torch.device("cuda", 0))
        return convert(self, t, *args, **kwargs)

    MetaConverter.__call__ = convert_to_cuda


def fold_constants_on_cpu() -> None:
    """Constant folding runs real ops on the graph's device. Only their values matter."""
    call = OpOverload.__call__

    def to_cpu(value: Any) -> Any:
        is_cuda = isinstance(value, torch.device) and value.type == "cuda"
        return torch.device("cpu") if is_cuda else value

    def call_on_cpu(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        if active_fake_mode() is None and not any(isinstance(a, FakeTensor) for a in args):
            args, kwargs = tuple(map(to_cpu, args)), {k: to_cpu(v) for k, v in kwargs.items()}
        return call(op, *args, **kwargs)

    OpOverload.__call__ = call_on_cpu


def trace_backward_in_python() -> None:
    """The C++ autograd engine asks the driver for streams, even for fake CUDA tensors."""
    engine = torch.autograd._engine_run_backward

    def run(outputs: Any, seeds: Any, retain: bool, create: bool, inputs: Any, *a: Any, **k: Any):
        if outputs[0].is_cuda:
            return backward(outputs, seeds, inputs)
        return engine(outputs, seeds, retain, create, inputs, *a, **k)

    torch.autograd._engine_run_backward = run


@torch.no_grad()
def backward(outputs: Sequence[Tensor], seeds: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """Call the autograd nodes newest first, which is the engine's order."""
    pending: dict[Node, dict[int, Tensor]] = {}

    def send(node: Node, slot: int, grad: Tensor) -> None:
        expected = node._input_metadata[slot]
        grad = (grad.sum_to_size(expected.shape) if grad.dim() else grad).to(expected.dtype)
        slots = pending.setdefault(node, {})
        slots[slot] = slots[slot] + grad if slot in slots else grad

    wanted = [get_gradient_edge(t) for t in inputs]
    ends = {edge.node for edge in wanted}
    for edge, seed in zip(map(get_gradient_edge, outputs), seeds):
        send(edge.node, edge.output_nr, seed)
    while ready := pending.keys() - ends:
        node = max(ready, key=lambda n: n._sequence_nr())
        slots = pending.pop(node)
        grads = node(*(slots.get(i) for i in range(len(node._input_metadata))))
        grads = grads if isinstance(grads, tuple) else (grads,)
        for (parent, slot), grad in zip(node.next_functions, grads):
            if parent is not None and grad is not None:
                send(parent, slot, grad)
    return tuple(pending.get(edge.node, {}).get(edge.output_nr) for edge in wanted)
