"""Run PyTorch's own operator samples through fuser, and compare values, dtypes, strides and aliasing with eager.

    python tests/conformance/run.py --ops fusible --target triton --sizes dynamic --log sweep.jsonl

An op's samples share one compiled graph, which is split only if it raises. Some samples are given another memory
layout, or NaNs, infinities and other extremes. A run with the same log goes on where the last one stopped.
PyTorch's sample database needs the `expecttest` package.
"""

import argparse
import contextlib
import faulthandler
import json
import logging
import math
import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

TESTS = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(TESTS.parent), str(TESTS), str(TESTS / "cases")]

from cases.run import Result, aliases, copy_calls, layout, tensors  # noqa: E402

from fuser.aten import rule_for  # noqa: E402
from fuser.frontend.backend import compile_traced  # noqa: E402
from fuser.frontend.compile import compile_with  # noqa: E402
from fuser.frontend.decompositions import DECOMPOSED  # noqa: E402
from fuser.options import Options  # noqa: E402
from fuser.report import Report  # noqa: E402
from runtime.executor import Executor  # noqa: E402

DTYPES = "float32,bfloat16,float16,int64,uint8,bool,float64"
SIZES = {"static": False, "dynamic": None, "symbolic": True}  # The last makes integer arguments symbolic too.
TOLERANCES = {  # (relative, absolute)
    torch.float64: (1e-9, 1e-10),
    torch.float32: (1e-5, 1e-5),
    torch.float16: (2e-3, 1e-4),
    torch.bfloat16: (1.6e-2, 1e-4),
}
MOST_ELEMENTS = 20_000  # The simulator is slow.
NOT_REPEATABLE = re.compile(
    "empty|rand|dropout|bernoulli|multinomial|^normal|log_normal|uniform|cauchy|^exponential|geometric|rrelu|lowrank"
    "|jiterator|resize|fractional|multi_head|sparse|scaled_dot|max_unpool"
)


@dataclass
class Sample:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    label: str

    def copy(self, device: str) -> "Sample":
        ((args, kwargs),) = copy_calls([(self.args, self.kwargs)], device, grad=False)
        return Sample(args, kwargs, self.label)

    def run(self, op: Callable[..., Any]) -> Result:
        return Result(tensors((self.args, self.kwargs)), tree_leaves(op(*self.args, **self.kwargs)), [], [])


def with_extremes(t: Tensor) -> Tensor:
    if not t.is_floating_point():
        return t
    pool = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 30.0, -30.0], dtype=t.dtype)
    return torch.where(torch.rand(t.shape) < 0.15, pool[torch.randint(len(pool), t.shape)], t)


def with_another_layout(t: Tensor) -> Tensor:
    order = torch.randperm(t.dim()).tolist()
    return t.permute(order).contiguous().permute([order.index(axis) for axis in range(t.dim())])


def describe(leaf: Any) -> Any:
    return f"{str(leaf.dtype)[6:]}{list(leaf.shape)}{leaf.stride()}"


def samples_of(info: Any, settings: argparse.Namespace) -> list[Sample]:
    """Those that eager accepts, spread over the dtypes."""
    rng, pools = random.Random(f"{settings.seed} {info.full_name}"), []
    for dtype in (getattr(torch, name) for name in settings.dtypes.split(",")):
        if info.supports_dtype(dtype, settings.device):
            pool = list(info.sample_inputs("cpu", dtype))
            pools.append(rng.sample(pool, len(pool)))
    rng.shuffle(pools)
    torch.manual_seed(rng.getrandbits(32))
    samples: list[Sample] = []
    while len(samples) < settings.samples and any(pools):
        pools = [pool for pool in pools[1:] + pools[:1] if pool]
        given = pools[0].pop()
        tree = (given.input, *given.args), given.kwargs
        if any(t.layout != torch.strided or t.numel() > MOST_ELEMENTS for t in tensors(tree)):
            continue
        # LAPACK can hang or abort on a NaN.
        extremes = [] if re.search("linalg.(?!vector)|svd|pinv|matrix|grid|hist", info.name) else [with_extremes]
        change = rng.choice([None, with_another_layout, *extremes])
        args, kwargs = tree_map_only(Tensor, change, tree) if change else tree
        label = f"{tree_map_only(Tensor, describe, (args, kwargs))} {change.__name__ if change else ''}"
        with contextlib.suppress(Exception):
            Sample(args, kwargs, label).copy(settings.device).run(info.op)
            samples.append(Sample(args, kwargs, label))
    return samples


class OpsCalled(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: set[tuple[str, str]] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.names.add((op.overloadpacket.__name__, op._overloadname))
        return op(*args, **(kwargs or {}))


def is_fusible(info: Any, samples: Sequence[Sample]) -> bool:
    """Whether fuser has a rule or a decomposition for all that some sample calls."""
    for sample in samples:
        copy = sample.copy("cpu")
        with OpsCalled() as called:
            copy.run(info.op)
        names = [(name.removesuffix("_"), overload) for name, overload in called.names if "empty" not in name]
        if all(rule_for(*each) or each[0] in DECOMPOSED for each in names):
            return True
    return False


def run_compiled(op: Any, samples: Sequence[Sample], backend: Any, settings: argparse.Namespace) -> list[Result]:
    copies = [sample.copy(settings.device) for sample in samples]
    calls = [(each.args, each.kwargs) for each in copies]

    def batch(calls: Any) -> Any:
        return [op(*args, **kwargs) for args, kwargs in calls]

    torch.compiler.reset()
    outputs = compile_with(backend, batch, SIZES[settings.sizes], True, {})(calls)
    return [Result(tensors(call), tree_leaves(output), [], []) for call, output in zip(calls, outputs)]


def in_float64(op: Any, sample: Sample, device: str) -> Result | None:
    def widened(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf.to(device, torch.float64 if leaf.is_floating_point() else leaf.dtype, copy=True)
        return leaf

    leaves, structure = tree_flatten((sample.args, sample.kwargs))
    with contextlib.suppress(Exception):
        return Sample(*tree_unflatten([*map(widened, leaves)], structure), "").run(op)
    return None


def wrong_values(got: Tensor, want: Tensor, wide: Any) -> str | None:
    """A float may be close to eager's, or at least as close to the float64 result as eager's worst is."""
    same = got == want
    if want.is_complex():
        same = torch.isclose(got.cdouble(), want.cdouble(), 1e-4, 1e-4, equal_nan=True)
    elif want.dtype in TOLERANCES and want.numel():
        relative, absolute = TOLERANCES[want.dtype]
        same = torch.isclose(got.double(), want.double(), relative, absolute, equal_nan=True)
        if isinstance(wide, Tensor) and wide.shape == want.shape and want.dtype != torch.float64:
            wide = wide.to(want.dtype).double()
            absolute += (want - wide).abs().nan_to_num(0, 0, 0).max().item()
            same |= torch.isclose(got.double(), wide, relative, absolute, equal_nan=True)
    if same.all():
        return None
    at = tuple((~same).nonzero()[0].tolist())
    return f"{(~same).sum()} of {same.numel()} differ, first at {list(at)}: {got[at].item()}, eager {want[at].item()}"


def mismatch(got: Result, op: Any, sample: Sample, device: str) -> str | None:
    want, wide = sample.copy(device).run(op), in_float64(op, sample, device)
    if len(got.outputs) != len(want.outputs):
        return f"{len(got.outputs)} outputs, eager {len(want.outputs)}"
    ours, theirs = got.outputs + got.inputs, want.outputs + want.inputs
    for i, (g, w, reference) in enumerate(zip(ours, theirs, wide.outputs + wide.inputs if wide else theirs)):
        if not isinstance(w, Tensor):
            problem = repr(g) != repr(w) and f"{g!r}, eager {w!r}"
        elif (g.dtype, g.shape) != (w.dtype, w.shape):
            problem = f"{describe(g)}, eager {describe(w)}"
        else:
            problem = wrong_values(g, w, reference)
            problem = problem or (layout(g) != layout(w) and f"strides {g.stride()}, eager {w.stride()}")
            problem = problem or (aliases(g, got) != aliases(w, want) and f"aliases {aliases(g, got)}")
        if problem:
            return f"result {i}: {problem}"
    return None


def tracer_fails(op: Any, sample: Sample, problem: str, settings: argparse.Namespace) -> bool:
    """Whether the sample also goes wrong with PyTorch's tracers alone, or they mispredict its results' strides."""
    predicted: list[Tensor] = []

    def backend(module: Any, inputs: Any) -> Any:
        predicted.extend(
            tensors([node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes])
        )
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    try:
        (result,) = run_compiled(op, [sample], backend, settings)
    except Exception:
        return True
    strides = ([layout(t) for t in each] for each in (predicted, tensors(result.outputs)))
    mispredicted = "strides" in problem and any(a != b for a, b in zip(*strides))
    return mispredicted or mismatch(result, op, sample, settings.device) is not None


def outcomes(op: Any, samples: Sequence[Sample], settings: argparse.Namespace, report: Report) -> Iterator[list[str]]:
    """For each sample: "ok", "tracer" or "failed", then the sample and what was wrong."""

    def runner(compilation: Any, module: Any, is_backward: bool) -> Any:
        report.compilations.append(compilation)
        return Executor(compilation.program, trust_inputs=True).consume

    def backend(module: Any, inputs: Any) -> Any:
        return compile_traced(module, inputs, Options.read({"target": settings.target, "workers": 1}), runner)

    try:
        results = run_compiled(op, samples, backend, settings)
        problems = [mismatch(result, op, sample, settings.device) for result, sample in zip(results, samples)]
    except Exception as error:
        if half := len(samples) // 2:
            yield from outcomes(op, samples[:half], settings, report)
            yield from outcomes(op, samples[half:], settings, report)
            return
        problems = [f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"]
    for sample, problem in zip(samples, problems):
        if problem:
            yield ["tracer" if tracer_fails(op, sample, problem, settings) else "failed", sample.label, problem]
        else:
            yield ["ok"]


def sweep(info: Any, settings: argparse.Namespace) -> dict[str, Any]:
    samples, report = samples_of(info, settings), Report()
    if not samples or (settings.ops != "all" and is_fusible(info, samples) != (settings.ops == "fusible")):
        return {"counts": {}}
    found = list(outcomes(info.op, samples, settings, report))
    return {
        "counts": Counter(each[0] for each in found),
        "problems": [each for each in found if each[0] != "ok"],
        "unfused": sorted({f"{node.attrs['op']}: {node.attrs['reason']}" for node in report.unfused}),
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", default="", metavar="REGEX", help="only ops whose name matches")
    parser.add_argument("--ops", choices=["fusible", "others", "all"], default="all")
    parser.add_argument("--target", default="auto", help='with CPU tensors, "triton" runs under ptxsim')
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sizes", choices=SIZES, default="static")
    parser.add_argument("--dtypes", default=DTYPES)
    parser.add_argument("--samples", type=int, default=14, help="for each op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--shard", default="0/1", metavar="I/N")
    parser.add_argument("--log", type=Path, help="one JSON line an op; ops already in it are not run again")
    return parser.parse_args()


def main() -> int:
    from torch.testing._internal.common_methods_invocations import op_db

    settings = parse_arguments()
    faulthandler.enable()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    shard, shards = map(int, settings.shard.split("/"))
    chosen = [op for op in op_db if re.search(settings.k, op.full_name) and not NOT_REPEATABLE.search(op.name)]
    lines = settings.log.read_text().splitlines() if settings.log and settings.log.exists() else []
    records = {record["op"]: record for record in map(json.loads, lines)}

    with contextlib.ExitStack() as stack:
        log = stack.enter_context(settings.log.open("a")) if settings.log else None

        def record(op: str, **found: Any) -> None:
            records[op] = {"op": op, **found}
            if log:
                print(json.dumps(records[op]), file=log, flush=True)

        stack.enter_context(torch.no_grad())
        if settings.target == "triton" and settings.device == "cpu":
            import ptxsim

            stack.enter_context(ptxsim.device(arch=90))
        for info in (each for each in chosen[shard::shards] if each.full_name not in records):
            record(info.full_name, counts={"crashed": 1})  # It stands only if the process dies.
            record(info.full_name, **sweep(info, settings))
            for kind, label, problem in records[info.full_name].get("problems", ()):
                if kind == "failed":
                    print(f"FAIL {info.full_name} {label}: {problem}", flush=True)

    counts = sum((Counter(each["counts"]) for each in records.values()), Counter())
    ran = [each for each in records.values() if each["counts"]]
    print(f"{len(ran)} ops, {sum(bool(each.get('unfused')) for each in ran)} not wholly fused; samples: {dict(counts)}")
    return 1 if counts["failed"] or counts["crashed"] else 0


if __name__ == "__main__":
    sys.exit(main())
