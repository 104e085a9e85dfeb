"""A digest of all that decides what one of Dynamo's graphs compiles to. A stale hit would be a wrong answer."""

from __future__ import annotations

import functools
import hashlib
import importlib.metadata
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from fuser.aten.importer.sources import is_weight, users_name
from fuser.aten.rules.product_choice import MATRIX_UNITS, has_matrix_units
from fuser.aten.tracing.decompositions import REGISTERED
from fuser.frontend.dynamo.cache.source_digest import source_digest
from fuser.frontend.dynamo.describing.graphs import graph_parts, is_plain
from fuser.frontend.dynamo.describing.values import Unhashable, described
from fuser.options import Options
from fuser.runtime.toolchain import active_gpu
from fuser.torch_private.context import is_plain_context, known_of_sizes, settings
from fuser.torch_private.fakes import Symbolic


def key_of(module: fx.GraphModule, inputs: Sequence[Any], options: Options) -> str:
    """Users' lines are left out, so that moving a file or editing a comment costs nothing."""
    if not is_plain_context():
        raise Unhashable("a mode or a transform is active")
    if options.dump:
        raise Unhashable("its IR is to be dumped")
    # Any graph may be traced to one of PyTorch's own ops.
    decompositions = {op: steps for op, steps in REGISTERED.items() if op.namespace in ("aten", "prims")}
    parts = (
        _versions(),
        replace(options, workers=1),
        described(decompositions),
        settings(),
        [dtype for dtype in MATRIX_UNITS if has_matrix_units(dtype)],  # Machines may share a cache.
        known_of_sizes(),
        *_gpus(module, options),
        *_inputs(module, inputs),
        *graph_parts(module),
    )
    return hashlib.sha256("\n".join(map(str, parts)).encode(errors="surrogatepass")).hexdigest()


@functools.cache
def _versions() -> str:
    triton = [each.version for each in importlib.metadata.distributions(name="triton")]
    return f"{source_digest()} {torch.__version__} {torch.version.git_version} {triton} {sys.version_info[:2]}"


def _gpus(module: fx.GraphModule, options: Options) -> Iterator[object]:
    examples = (node.meta.get("example_value") for node in module.graph.nodes)
    devices = {each.device for each in examples if isinstance(each, torch.Tensor) and each.is_cuda}
    for device in sorted(devices, key=str):
        gpu = torch.cuda.get_device_properties(device)
        yield device, gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count, torch.backends.cudnn.version()
    if options.target == "triton":
        yield active_gpu()


def _inputs(module: fx.GraphModule, inputs: Sequence[Any]) -> Iterator[object]:
    first_with: dict[torch.UntypedStorage, int] = {}
    for position, (node, given) in enumerate(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True)):
        traced = node.meta.get("example_value")
        if isinstance(traced, Symbolic):
            yield users_name(node), type(traced), traced
        elif isinstance(traced, torch.Tensor) and is_plain(given):
            layout = traced.dtype, traced.device, traced.shape, traced.stride(), traced.storage_offset()
            flags = (
                is_weight(node, given),
                given.requires_grad,
                given.is_leaf,
                given.is_inference(),
                given.is_neg(),
                given.is_conj(),
            )
            yield users_name(node), layout, flags, first_with.setdefault(given.untyped_storage(), position)
        else:
            raise Unhashable(f"an input is a {type(given).__name__}")
