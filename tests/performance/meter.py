"""Launches and bytes of one step: Triton kernels under ptxsim, and any ATen op outside them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from spec import Workload, nbytes, tensors
from torch.utils._python_dispatch import TorchDispatchMode
from trial import Trial, detach, step

Launch = dict[str, Any]
DTYPE = torch.bfloat16
FIELDS = (
    "name grid num_warps registers spills bytes_read bytes_written bytes_requested "
    "max_access_bytes mean_access_bytes warp_instructions"
)
NO_KERNEL = (
    "empty",
    "new_empty",
    "_unsafe_view",
    "_reinterpret",
    "_local_scalar",
    "resize_",
    "set_",
)
WRITE_ONLY = ("copy_", "fill_", "zero_", "zeros_like", "ones_like", "full_like", "new_")


class AtenMeter(TorchDispatchMode):
    """Counts each ATen op that moves data as one launch over the whole of its operands."""

    def __init__(self, launches: list[Launch]) -> None:
        super().__init__()
        self.launches = launches

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        if not (func.is_view or torch.Tag.inplace_view in func.tags or name.startswith(NO_KERNEL)):
            sources = args[1:] if name.startswith(WRITE_ONLY) else args
            written = result if tensors(result) else args[:1]
            self.launches.append(
                {"name": str(func), "aten": True} | {"bytes_read": nbytes(sources), "bytes_written": nbytes(written)}
            )
        return result


def summary(launches: list[Launch], compulsory: int) -> dict[str, Any]:
    return {
        "launches": len(launches),
        "aten_launches": sum(k.get("aten", False) for k in launches),
        "bytes": sum(k["bytes_read"] + k["bytes_written"] for k in launches),
        "compulsory_bytes": compulsory,
        "kernels": launches,
    }


def simulate(w: Workload, backward: bool, dynamic: bool, static_size: str = "sim", **how: Any) -> dict[str, Any]:
    """Compile with `how`, run under ptxsim, check against eager, and meter a second run.

    If dynamic: compile at `sim`, check at `sim` and `sim2`, meter `sim2`.
    """
    import ptxsim  # Importable only once the script has called `use_checkout`.

    torch.compiler.reset()
    fn: Callable[..., Any] = torch.compile(w.fn, fullgraph=True, dynamic=dynamic, **how)
    size = "sim2" if dynamic else static_size
    with ptxsim.device(arch=90) as gpu:
        first = Trial(w, "sim" if dynamic else size, "cpu", DTYPE, backward)
        first.check(first.results(fn))
        trial = Trial(w, size, "cpu", DTYPE, backward) if dynamic else first
        if dynamic:
            trial.check(trial.results(fn))
        args, start, aten = trial.fresh_args(), len(gpu.launches), []
        with AtenMeter(aten):
            results = step(fn, args, trial.seeds)
        trial.check(detach(results + tensors(args)))
        kernels = [{f: getattr(k, f) for f in FIELDS.split()} for k in gpu.launches[start:]]
    return summary(kernels + aten, w.compulsory_bytes(size, DTYPE, backward))
