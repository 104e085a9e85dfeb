"""Which schedule a product gets on a GPU, at sizes too large to run, and what Triton builds from that."""

import re

import pytest
import torch
import torch.nn.functional as F
from kernel_text import kernel, scheduled
from torch._subclasses import FakeTensorMode

import fuser
from fuser.assembly.launches import costs_of
from fuser.options import GPUS
from fuser.runtime.program.records import variants_of
from fuser.runtime.toolchain import Toolchain, resources
from fuser.targets.choice import CodeTarget, generator_for
from fuser.targets.triton.chips import CHIPS

slow = pytest.mark.slow
bf16, f32, f8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


def schedule_of(signature, *statements):
    (schedule,), _ = scheduled("sm_90", signature, *statements, "return y", products="generated")
    return schedule


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "label"),
    [
        (8192, 4096, 4096, "product128x256"),
        (8192, 512, 4096, "product128x128"),  # Its stores take long, so another program should hide them.
        (512, 512, 1024, "product64x64"),
        (8, 4096, 14336, "product64x8"),
        (14336, 4096, 8, "product64x8"),
        (8, 14336, 4096, "split_product64x8"),
        (64, 1000000, 64, "split_product64x32"),
        (512, 2048, 512, "product64x32"),  # Partial sums would have as many bytes as the operands.
    ],
)
def test_the_tile(rows, depth, columns, label):
    assert schedule_of(f"a: bf16[{rows}, {depth}], b: bf16[{depth}, {columns}]", "y = mm(a, b)").label == label


@pytest.mark.parametrize(
    ("statements", "sums", "loops"),
    [
        (["y = add(p, q)"], 1, 2),
        (["r = mul(q, 2.0)", "y = add(p, r)"], 1, 2),
        (["r = add(p, 1.0)", "y = add(r, q)"], 1, 2),
        (["y = mul(p, q)"], 2, 2),
        (["r = add(p, q)", "y = mul(r, q)"], 2, 2),
        (["r = mm(a, e)", "y = mul(p, r)"], 2, 1),
    ],
)
def test_products_share_an_accumulator_if_only_added_and_a_loop_if_they_share_a_load(statements, sums, loops):
    signature = "a: bf16[512, 256], b: bf16[256, 512], c: bf16[512, 16], d: bf16[16, 512], e: bf16[256, 512]"
    form = schedule_of(signature, "p = mm(a, b)", "q = mm(c, d)", *statements).form
    assert (len(form.sums), len(form.loops)) == (sums, loops)


@pytest.mark.parametrize(("shapes", "most"), [(("m, 4096", "4096, 4096"), 9), (("m, k", "k, n"), 16)])
def test_dynamic_sizes_make_few_variants(shapes, most):
    text = "a: bf16[{}], b: bf16[{}]".format(*shapes), "y = mm(a, b)", "return y"
    generator = generator_for(CodeTarget("sm_90", torch.device("cpu")), kernel(*text, products="generated"), "")
    assert len({code for variant in variants_of(generator.buckets()) for code in variant.codes}) <= most


def launches(fn, operands, gpu="sm_90"):
    """Each operand is a shape, and may end in a type."""
    torch.compiler.reset()
    with FakeTensorMode():
        args = [torch.empty(each[:2], dtype=each[2] if len(each) > 2 else bf16) for each in operands]
        (compilation,) = fuser.explain(fn, args, dynamic=False, target=gpu, products="generated").compilations
    return [cost for launch in compilation.launches for cost in costs_of(launch, compilation.examples)]


def int4_linear(x, codes, scales):
    codes = codes.unflatten(1, (-1, 16))
    return F.linear(x, ((torch.cat((codes & 15, codes >> 4), -1).to(x.dtype) - 8) * scales[..., None]).flatten(1))


def three_gradients(grad, hidden, other, x, weight):
    """The first and the last have the same code after their loops, which Triton would merge."""
    return grad.t() @ hidden, other @ weight, other.t() @ x


SQUARE, TOKENS = (4096, 4096), 16384
CASES = {
    "dense": (F.linear, [SQUARE, SQUARE]),
    "int4": (int4_linear, [(8, 4096), (14336, 2048, torch.uint8), (14336, 128)]),
    "int4_of_many_rows": (int4_linear, [(512, 4096), (14336, 2048, torch.uint8), (14336, 128)]),
    "int8": (lambda a, b: torch._int_mm(a, b.t()), [(*SQUARE, torch.int8)] * 2),
    "float8": (lambda a, b, s: torch._scaled_mm(a, b.t(), s, s, out_dtype=bf16), [(*SQUARE, f8)] * 2 + [(1, 1, f32)]),
    "gated": (lambda x, g, u: F.silu(F.linear(x, g)) * F.linear(x, u), [SQUARE] * 3),
    "lora": (lambda x, w, h, up: x @ w + 2 * (h @ up), [SQUARE, SQUARE, (4096, 16), (16, 4096)]),
    "pack": (three_gradients, [(TOKENS, 768), (TOKENS, 3072), (TOKENS, 3072), (TOKENS, 768), (3072, 768)]),
    "split": (F.linear, [(8, 14336), (4096, 14336)]),
}
QUICK = {("dense", "sm_90"), ("int4", "sm_90")}


@pytest.mark.parametrize(
    ("case", "gpu"),
    [pytest.param(case, gpu, marks=[slow] * ((case, gpu) not in QUICK)) for case in CASES for gpu in GPUS],
)
def test_it_builds_to_tensor_cores_with_wide_pipelined_loads_and_fits_the_chip(case, gpu):
    pytest.importorskip("triton")
    for cost in launches(*CASES[case], gpu):
        binary = Toolchain().build(cost.code)
        assert binary.metadata["shared"] <= CHIPS[gpu].shared_bytes
        assert resources(binary)[1] == 0
        assert re.search(r"\b(wgmma\.mma_async|mma\.sync|tcgen05\.mma)", binary.ptx)
        assert "cp.async.cg" in binary.ptx  # which copies 16 bytes
        assert not re.search(r"cvt\.rn\.b?f(16|32)\.[su](8|16)", binary.ptx)


def test_a_factor_that_the_host_passes_keeps_lora_to_one_accumulator():
    (cost,) = launches(*CASES["lora"])
    assert set(re.findall(r"(\w+) = tl\.dot", cost.code.source)) == {"sum"}


def test_a_pack_starts_its_longest_programs_first():
    (cost,) = launches(*CASES["pack"])
    depths = re.findall(r"tl\.range\(0, (\d+)", cost.code.source)
    assert depths == [str(TOKENS), str(TOKENS), "3072"]


@pytest.mark.parametrize(("side", "is_read_again"), [(4096, False), (16384, True)])
def test_operands_that_do_not_fit_l2_count_more_than_once(side, is_read_again):
    (cost,) = launches(F.linear, [(side, side)] * 2)
    assert (cost.bytes > 3 * 2 * side * side) == is_read_again


@pytest.mark.parametrize("target", ["ptxsim"], indirect=True)
def test_a_long_sum_in_float32_is_cut_into_blocks(target):
    """Added one by one, each of the small terms would be lost."""
    x, w = torch.full((8, 256), 2.0**-25), torch.ones(256, 32)
    x[:, 0] = 1
    assert (target.compile(torch.mm, products="generated")(x, w) > 1 + 160 * 2.0**-25).all()
