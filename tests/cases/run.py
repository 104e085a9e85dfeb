"""Compile each case with a torch.compile backend and compare what it does with eager PyTorch.

Compared: values, dtype, shape and significant strides of the outputs; the whole storage of every
input; which outputs share memory with an input or with each other; gradients, where asked for.
Nothing is compared until the last call and backward pass, so a result overwritten later is caught.
"""

import argparse
import contextlib
import faulthandler
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from casedef import Calls, Case
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

HERE = Path(__file__).resolve().parent
FILES = sorted(path for path in HERE.glob("*_cases.py") if not path.name.startswith("test_"))
TOLERANCE = {  # (relative, absolute); any other dtype must match exactly
    torch.float64: (1e-9, 1e-10),
    torch.float32: (1e-4, 1e-5),
    torch.float16: (4e-3, 1e-3),
    torch.bfloat16: (3e-2, 1e-2),
}


@dataclass
class Result:
    inputs: list[Tensor]
    outputs: list[Any]
    cotangents: list[Tensor]
    grads: list[Tensor | None]


def tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def whole_storage(t: Tensor) -> Tensor:
    return torch.empty(0, dtype=t.dtype, device=t.device).set_(t.untyped_storage())


def copy_calls(calls: Calls, device: str, grad: bool) -> Calls:
    """Independent copies on `device` that keep strides, offsets and the sharing of storage."""
    storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    copies: dict[int, Tensor] = {}
    marked = any(t.requires_grad for t in tensors(calls))

    def copy(t: Tensor) -> Tensor:
        source = t.untyped_storage()
        if source not in storages:
            storages[source] = whole_storage(t).to(device, copy=True).untyped_storage()
        new = torch.empty(0, dtype=t.dtype, device=device)
        new.set_(storages[source], t.storage_offset(), t.shape, t.stride())
        new.requires_grad_(grad and (t.requires_grad if marked else t.is_floating_point()))
        return copies.setdefault(id(t), new)

    return tree_map_only(Tensor, copy, calls)


def observe(fn: Callable[..., Any], args: tuple[Any, ...], grad: bool) -> Result:
    with torch.set_grad_enabled(grad):
        result = Result(tensors(args), tree_leaves(fn(*args)), [], [])
    if grad:
        roots = [t for t in tensors(result.outputs) if t.requires_grad]
        leaves = [t for t in result.inputs if t.requires_grad]
        rng = torch.Generator().manual_seed(1)
        result.cotangents = [torch.randn(t.shape, generator=rng).to(t) for t in roots]
        result.grads = list(torch.autograd.grad(roots, leaves, result.cotangents, allow_unused=True))
    return result


def difference(got: Any, want: Any, exact: bool) -> str | None:
    """How two values differ in type, shape or contents; None if they agree."""
    if not (isinstance(got, Tensor) and isinstance(want, Tensor)):
        if type(got) is not type(want):
            return f"type {type(got).__name__}, eager {type(want).__name__}"
        return None if repr(got) == repr(want) else f"{got!r}, eager {want!r}"
    for field in ("dtype", "shape", "device"):
        if getattr(got, field) != getattr(want, field):
            return f"{field} {getattr(got, field)}, eager {getattr(want, field)}"
    got, want = got.detach().cpu(), want.detach().cpu()
    if not want.is_floating_point():
        same = got == want
    elif exact or want.dtype not in TOLERANCE:
        got, want = got.double(), want.double()
        same = (got == want) & (got.signbit() == want.signbit()) | got.isnan() & want.isnan()
    else:
        same = torch.isclose(got.double(), want.double(), *TOLERANCE[want.dtype], equal_nan=True)
    wrong = (~same).nonzero()
    if len(wrong) == 0:
        return None
    at = tuple(wrong[0].tolist())
    count = f"{len(wrong)} of {want.numel()} values differ"
    return f"{count}, first at {list(at)}: {got[at].item()}, eager {want[at].item()}"


def layout(t: Tensor) -> list[int | None]:
    """The strides, with None for those that no element's address depends on."""
    return [stride if size > 1 and t.numel() else None for size, stride in zip(t.shape, t.stride())]


def aliases(t: Tensor, result: Result) -> list[str]:
    """The inputs and outputs (itself included) that share t's storage, each with t's offset from it."""
    return [
        f"{group} {i} at {t.storage_offset() - other.storage_offset():+d}"
        for group, values in (("input", result.inputs), ("output", result.outputs))
        for i, other in enumerate(values)
        if isinstance(other, Tensor) and t.numel() * other.numel() and other.untyped_storage() is t.untyped_storage()
    ]


def mismatches(got: Result, want: Result, exact: bool) -> Iterator[str]:
    groups = (
        ("output", got.outputs, want.outputs),
        ("input", got.inputs, want.inputs),
        ("storage of input", [*map(whole_storage, got.inputs)], [*map(whole_storage, want.inputs)]),
        ("cotangent", got.cotangents, want.cotangents),
        ("gradient", got.grads, want.grads),
    )
    for label, ours, theirs in groups:
        if len(ours) != len(theirs):
            yield f"{len(ours)} {label}s, eager {len(theirs)}"
        for i, (g, w) in enumerate(zip(ours, theirs)):
            if problem := difference(g, w, exact):
                yield f"{label} {i}: {problem}"
            elif label in ("output", "input") and isinstance(w, Tensor):
                if layout(g) != layout(w):
                    yield f"{label} {i}: strides {g.stride()}, eager {w.stride()}"
                if aliases(g, got) != aliases(w, want):
                    yield f"{label} {i}: aliases {aliases(g, got)}, eager {aliases(w, want)}"


def check(case: Case, backend: str, target: str | None, device: str) -> str | None:
    """The first thing wrong with one case, or None."""
    stage = "eager"
    try:
        with torch._dynamo.config.patch(dict(case.config)):
            torch.manual_seed(0)
            fn, calls = case.build()
            torch._dynamo.reset()
            wanted = [observe(fn, args, case.grad) for args in copy_calls(calls, device, case.grad)]
            stage = "compile"
            torch._dynamo.reset()
            options = {"target": target} if target else None
            compiled = torch.compile(fn, backend=backend, fullgraph=True, dynamic=case.dynamic, options=options)
            results = []
            for n, args in enumerate(copy_calls(calls, device, case.grad)):
                stage = f"call {n}"
                results.append(observe(compiled, args, case.grad))
        for n, (got, want) in enumerate(zip(results, wanted)):
            stage = f"call {n}"
            for problem in mismatches(got, want, case.exact):
                return f"{stage}: {problem}"
    except Exception as error:
        return f"{stage}: {type(error).__name__}: {' '.join(str(error).split())[:300]}"
    return None


def load(path: Path) -> list[Case]:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None or not path.is_file():
        raise SystemExit(f"not a Python file: {path}")
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return [value for value in vars(module).values() if isinstance(value, Case)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="FILE.py", help="default: *_cases.py beside this script")
    parser.add_argument("--backend", default="fuser")
    parser.add_argument("--target", metavar="NAME", help='passed to the backend as options={"target": NAME}')
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sim", action="store_true", help="run inside the ptxsim GPU simulator")
    parser.add_argument("-k", default="", metavar="SUBSTR", help="only cases with this in their kind/name")
    args = parser.parse_intermixed_args()
    sys.path.append(str(HERE.parent))
    from performance.checkout import use_checkout

    use_checkout()
    faulthandler.enable()  # a kernel that kills the process still leaves a traceback naming the case
    warnings.filterwarnings("ignore", message=".*degrees of freedom is <= 0")  # expected of empty inputs

    with contextlib.ExitStack() as stack:
        if args.sim:
            import ptxsim

            stack.enter_context(ptxsim.device(arch=90))
        files = args.files or FILES
        cases = [case for path in files for case in load(path) if args.k in case.name]
        if not cases:
            parser.error("no cases selected")
        failed = 0
        for case in cases:
            if problem := check(case, args.backend, args.target, args.device):
                failed += 1
                print(f"FAIL {case.name}: {problem}", flush=True)
    print(f"{len(cases) - failed} passed, {failed} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
