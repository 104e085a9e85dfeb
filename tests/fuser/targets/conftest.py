"""The `target` fixture: run a function on fuser's kernels, and compare what it does with eager.

    def test_softmax(target):
        report = target.check(lambda x: x.softmax(-1), torch.randn(3, 5))
        assert len(report.groups) == 1

A test runs natively, as compiled PTX under ptxsim, and on CUDA where there is a GPU. To choose otherwise:

    @pytest.mark.parametrize("target", ["interpreter"], indirect=True)
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cudahost
import pytest
import torch
from torch import Tensor
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map_only

from fuser.frontend.dynamo.aot.stages import compile_traced
from fuser.frontend.dynamo.compile import compile_with
from fuser.options import Options
from fuser.runtime.python.executor import Executor
from fuser.tools.explaining.report import Report

TOLERANCES = {  # (relative, absolute), as in torch.testing but tighter for float64
    torch.float64: (1e-12, 1e-12),
    torch.float32: (1.3e-6, 1e-5),
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
}
OPTION_OF = {"native": "cpu", "ptxsim": "triton", "cuda": "auto", "interpreter": "interpreter"}


@dataclass
class Compiled:
    target: "Target"
    original: Callable[..., Any]
    run: Callable[..., Any]
    report: Report  # of every graph compiled so far

    def __call__(self, *args: Any) -> Any:
        with torch.no_grad():
            return self.run(*self.target.place(args))

    def check(self, *args: Any, exact: bool = False, unfused: Sequence[str] | None = ()) -> Report:
        """Compare values, dtypes, strides, aliasing and what became of the inputs.

        A float may agree with eager, or with eager in float64: a kernel rounds less often and sums in another order.
        With `exact` it must be eager's very number. `unfused` names the calls expected, or is None to allow any.
        """
        ours, theirs, wide = self.target.place(args), self.target.place(args), self.target.place(args, widen=True)
        with torch.no_grad():
            want = {"input": theirs, "output": self.original(*theirs)}
            got = {"input": ours, "output": self.run(*ours)}
            problems = list(_differences(got, want, None if exact else want))
            if problems and not exact:
                with contextlib.suppress(RuntimeError):  # Not every function runs in float64.
                    problems = list(_differences(got, want, {"input": wide, "output": self.original(*wide)}))
        assert not problems, "\n".join(problems)
        assert self.report.compilations, "nothing was compiled"
        if unfused is not None:
            assert {node.attrs["op"] for node in self.report.unfused} == set(unfused), str(self.report)
        return self.report


@dataclass
class Target:
    name: str
    gpu: Any = None  # ptxsim's, with its `launches`

    @property
    def device(self) -> str:
        return "cuda" if self.name == "cuda" else "cpu"

    def place(self, tree: Any, widen: bool = False) -> Any:
        """Copies on the device that keep strides, offsets and the sharing of storage."""
        storages: dict[Any, Tensor] = {}

        def copy(t: Tensor) -> Tensor:
            if (source := t.untyped_storage()) not in storages:
                dtype = torch.float64 if widen and t.is_floating_point() else t.dtype
                storages[source] = t.new_empty(0).set_(source).to(self.device, dtype, copy=True)
            whole = storages[source]
            return whole.new_empty(0).set_(whole.untyped_storage(), t.storage_offset(), t.shape, t.stride())

        return tree_map_only(Tensor, copy, tree)

    def compile(
        self, fn: Callable[..., Any], dynamic: bool | None = False, fullgraph: bool = True, **options: Any
    ) -> Compiled:
        """`dynamic` is as for `fuser.compile`: None makes the inputs' sizes symbolic."""
        report, settings = Report(), Options.read({"target": OPTION_OF[self.name], **options})

        def runner(compilation: Any, is_backward: bool) -> Any:
            report.compilations.append(compilation)
            return Executor(compilation.program, trust_inputs=not is_backward).consume

        def backend(module: Any, inputs: Any) -> Any:
            return compile_traced(module, inputs, settings, runner)

        torch.compiler.reset()
        return Compiled(self, fn, compile_with(backend, fn, dynamic, fullgraph, {}), report)

    def check(self, fn: Callable[..., Any], *args: Any, dynamic: bool | None = False, **how: Any) -> Report:
        """Compile, and `Compiled.check` one call."""
        return self.compile(fn, dynamic).check(*args, **how)


def _differences(got: Mapping[str, Any], want: Mapping[str, Any], reference: Any) -> Iterator[str]:
    (found, structure), (wanted, expected) = tree_flatten_with_path(got), tree_flatten_with_path(want)
    assert structure == expected
    references = tree_leaves(reference) if reference else [None] * len(found)
    ours, theirs = _aliases(tree_leaves(got)), _aliases(tree_leaves(want))
    for i, ((path, g), (_, w)) in enumerate(zip(found, wanted)):
        if not isinstance(w, Tensor):
            problem = repr(g) != repr(w) and f"{g!r}, eager {w!r}"
        elif (_layout(g), ours[i]) != (_layout(w), theirs[i]):
            problem = f"{_layout(g)} aliasing {ours[i]}, eager {_layout(w)} aliasing {theirs[i]}"
        else:
            problem = _wrong_values(g, w, references[i])
        if problem:
            yield f"{keystr(path)}: {problem}"


def _layout(t: Tensor) -> tuple[Any, ...]:
    """With None for the strides that no element's address depends on."""
    strides = [stride if size > 1 and t.numel() else None for size, stride in zip(t.shape, t.stride())]
    return t.dtype, t.device.type, list(t.shape), strides


def _aliases(leaves: Sequence[Any]) -> list[tuple[int, int] | None]:
    """For each tensor, the first that shares its storage, and its offset from that one."""
    first: dict[Any, tuple[int, int]] = {}

    def alias(position: int, t: Tensor) -> tuple[int, int]:
        owner, offset = first.setdefault(t.untyped_storage(), (position, t.storage_offset()))
        return owner, t.storage_offset() - offset

    return [alias(i, t) if isinstance(t, Tensor) and t.numel() else None for i, t in enumerate(leaves)]


def _wrong_values(got: Tensor, want: Tensor, reference: Tensor | None) -> str | None:
    if got.is_cuda and cudahost.is_loaded():
        return None
    same = got == want
    if want.dtype in TOLERANCES and reference is not None:
        for each in (want, reference.to(want.dtype)):
            same |= torch.isclose(got.double(), each.double(), *TOLERANCES[want.dtype], equal_nan=True)
    elif want.dtype in TOLERANCES:
        same = same & (got.signbit() == want.signbit()) | got.isnan() & want.isnan()
    if same.all():
        return None
    at = tuple((~same).nonzero()[0].tolist())
    return f"{(~same).sum()} of {same.numel()} differ, first at {list(at)}: {got[at].item()}, eager {want[at].item()}"


@pytest.fixture(params=["native", "ptxsim", pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request: pytest.FixtureRequest) -> Iterator[Target]:
    name = request.param
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if name != "native":
        pytest.importorskip("triton")
    torch.manual_seed(0)
    if name == "ptxsim":
        import ptxsim

        with ptxsim.device(arch=90, races=True) as gpu:
            yield Target(name, gpu)
    else:
        yield Target(name)
