"""Which schedule attention gets on a GPU, and what ptxsim counts when it runs."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from attention_text import CAUSAL, WINDOW, attention
from kernel_text import Aligned, kernel, scheduled

import fuser
from fuser.loops import ir
from fuser.loops.verify import verify_nest
from fuser.options import GPUS
from fuser.runtime.program.records import variants_of
from fuser.runtime.python.gpu import tuning
from fuser.targets.choice import CodeTarget, generator_for
from fuser.targets.triton.attention import schedule as choosing
from fuser.targets.triton.chips import CHIPS

slow = pytest.mark.slow
on_ptxsim = pytest.mark.parametrize("target", ["ptxsim"], indirect=True)


def chosen(*text, **how):
    (schedule,), nests = scheduled("sm_90", *attention(*text, **how), products="generated")
    for nest in nests:
        verify_nest(nest)
    return schedule, nests


def generator(gpu, *text, **how):
    lowered = kernel(*attention(*text, **how), products="generated")
    return generator_for(CodeTarget(gpu, torch.device("cpu"), CHIPS[gpu], autotune=True), lowered, "")


def pipelined_loops(nest):
    return [each for each in ir.walk(nest.body) if isinstance(each, ir.For) and each.stages > 1]


@pytest.mark.parametrize(
    ("text", "how", "label"),
    [
        ((4096, 4096, CAUSAL), {}, "attention128x64"),
        ((4096, 4096, *WINDOW), {}, "attention64x64"),
        ((256, 256), {"heads": 2}, "attention64x64"),
        ((4096, 20), {}, "attention128x32"),
        ((4, 16384), {}, "split_attention16x64"),
        ((4, 16384), {"heads": 2000}, "attention16x64"),
        ((4, 300), {}, "attention16x64"),
    ],
)
def test_tiles_and_splits(text, how, label):
    assert chosen(*text, **how)[0].label == label


@pytest.mark.parametrize(("width", "pieces"), [(8, (16,)), (64, (64,)), (72, (64, 16)), (96, (64, 32)), (112, (128,))])
def test_a_width_takes_at_most_two_pieces(width, pieces):
    schedule, _ = chosen(1024, 1024, width=width)
    assert {schedule.tiling.columns(axes) for axes in schedule.form.widths} == {(pieces, False)}


def test_programs_share_columns_that_are_too_many_for_a_tile():
    assert chosen(1024, 1024, width=512)[0].column_tiles > 1


def test_only_offsets_and_not_the_number_of_scores_need_64_bits():
    assert not chosen(65536, 65536, CAUSAL)[0].wide
    assert chosen(4, 1 << 20)[0].wide


@pytest.mark.parametrize(
    ("masking", "more", "loops"),
    [([CAUSAL], "", 2), (WINDOW, "", 1), (["hidden = logical_not(mask)"], "mask: bool[4096, 4096]", 1)],
)
def test_steps_inside_the_bounds_have_their_own_loop_and_no_loop_has_a_branch(masking, more, loops):
    _, (nest,) = chosen(4096, 4096, *masking, more=more)
    assert len(pipelined_loops(nest)) == loops
    assert not any(isinstance(each, ir.When) for loop in pipelined_loops(nest) for each in ir.walk(loop.body))


def test_a_check_is_made_after_the_walk():
    _, (nest,) = chosen(4096, 4096, more="table: bf16[64]", biasing=["bias = take(table, behind)"])
    assert nest.failures
    assert not any(isinstance(each, ir.Ensure) for loop in pipelined_loops(nest) for each in ir.walk(loop.body))


def test_dynamic_sizes_have_few_variants():
    made = generator("sm_90", "m", "n", CAUSAL, heads="h")
    made.autotune = False
    assert len({step.code for variant in variants_of(made.buckets()) for step in variant.steps}) <= 8


@pytest.mark.parametrize("gpu", GPUS)
def test_rivals_differ_and_fit_the_chip(gpu):
    made = generator(gpu, 4096, 4096, CAUSAL, width=128)
    (schedule,) = made.choose(Aligned(made.kernel.facts, {}))
    tilings = {each.tiling for each in (schedule, *made.rivals(schedule))}
    assert len(tilings) > 2
    assert all(map(schedule.room.holds, tilings))


# Counts


def distances(q):
    positions = torch.arange(q.shape[-2])
    return positions[:, None] - positions


def masked(q, k, v, hidden):
    return (q @ k.mT * 0.25).masked_fill(hidden, -math.inf).softmax(-1) @ v


def heads(length, count=1, **how):
    return [torch.randn(count, length, 16, dtype=torch.bfloat16, **how) for _ in range(3)]


def launches(target, fn, *args):
    start, compiled = len(target.gpu.launches), target.compile(fn, products="generated")
    result = compiled.run(*args)
    if result.requires_grad:
        result.backward(torch.ones_like(result))
    return target.gpu.launches[start:]


def instructions(target, fn, *args):
    return sum(launch.warp_instructions for launch in launches(target, fn, *args))


@on_ptxsim
@pytest.mark.parametrize("gradients", [False, pytest.param(True, marks=slow)])
def test_a_window_costs_instructions_in_proportion_to_the_length(target, gradients):
    def window(q, k, v):
        return masked(q, k, v, (distances(q) < 0) | (distances(q) >= 128))

    short, long = (instructions(target, window, *heads(n, requires_grad=gradients)) for n in (1024, 4096))
    # The first rows see less than a window. In backward, each tile of keys also looks for a NaN among all the queries.
    assert long < (4.5 if gradients else 4.25) * short


@slow
@on_ptxsim
def test_steps_that_a_mask_in_memory_hides_cost_little_even_in_a_hole(target):
    q, k, v = heads(2048)
    keys, compiled = torch.arange(2048).expand(64, -1), target.compile(masked, products="generated")

    def count(hidden):
        compiled(q[:, :64], k, v, hidden.contiguous())
        return target.gpu.launches[-1].warp_instructions

    every = count(keys < 0)
    assert count((keys < 900) | (keys > 1100)) < 0.6 * every
    assert count((keys > 100) & (keys < 1950)) < 0.6 * every


@on_ptxsim
def test_a_split_reads_only_the_filled_part_of_a_cache(target):
    q, k, v = heads(4096, 2)
    (launch,) = launches(
        target,
        lambda q, k, v, n: masked(q, k, v, torch.arange(4096) >= n),
        q[:, :4].clone(),
        k,
        v,
        torch.tensor([1024]),
    )
    assert launch.grid[1] > 1
    assert launch.bytes_read < 0.3 * (k.nbytes + v.nbytes)


@slow
@on_ptxsim
def test_a_relative_bias_and_its_gradient_cost_little_and_take_four_launches(target):
    def plain(q, k, v):
        return (q @ k.mT).softmax(-1) @ v

    def biased(q, k, v, table):
        return (q @ k.mT + F.embedding(distances(q).clamp(-8, 7) + 8, table).permute(2, 0, 1)).softmax(-1) @ v

    args, table = heads(1536, requires_grad=True), torch.randn(16, 1, dtype=torch.bfloat16, requires_grad=True)
    with_bias = launches(target, biased, *args, table)
    assert len(with_bias) == 4
    assert sum(each.warp_instructions for each in with_bias) < 2 * instructions(target, plain, *args)


@slow
@on_ptxsim
def test_autotuning_times_rivals_of_forward_and_of_backwards_shared_launch(target, monkeypatch, tmp_path):
    timed = []

    class Clock(tuning.Clock):
        def card(self):
            return str(tmp_path)

        def is_capturing(self):
            return False

        def milliseconds(self, work):
            work()
            timed.append(target.gpu.launches[-1].name)
            return -len(timed)

    def causal(q, k, v):
        return masked(q, k, v, distances(q) < 0)

    monkeypatch.setattr(tuning, "Clock", Clock)
    monkeypatch.setattr(tuning, "REPEATS", 1)
    args = heads(150, requires_grad=True)
    ours, theirs = (fn(*args) for fn in (target.compile(causal, products="generated", autotune=True).run, causal))
    got, want = ([each, *torch.autograd.grad(each, args, torch.ones_like(each))] for each in (ours, theirs))
    torch.testing.assert_close(got, want, rtol=0.05, atol=0.05)
    assert len({name for name in timed if "attention" in name}) >= 8


# Variants that only large sizes choose


@slow
@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("wide", [False, True])
@torch.compiler.config.patch(force_disable_caches=True)
def test_tall_tiles_in_sections_are_right(arch, wide, monkeypatch):
    """On a chip so small that five heads fill it, and that L2 holds the keys of two."""
    ptxsim, gpu = pytest.importorskip("ptxsim"), f"sm_{arch}"
    monkeypatch.setitem(CHIPS, gpu, dataclasses.replace(CHIPS[gpu], multiprocessors=2, l2_bytes=100_000))
    monkeypatch.setattr(choosing, "NARROW", 0 if wide else choosing.NARROW)
    monkeypatch.setattr("fuser.assembly.reuse.reused", lambda group, earlier: None)

    def causal(q, k, v, table):
        bias = table[distances(q).clamp(0, 15)]
        return (q @ k.mT * 0.25 + bias).masked_fill(distances(q) < 0, -math.inf).softmax(-1) @ v

    def results(fn, args):
        result = fn(*(args := [each.requires_grad_() for each in args]))
        return [each.double() for each in (result, *torch.autograd.grad(result, args, torch.ones_like(result)))]

    torch.manual_seed(0)
    torch.compiler.reset()
    args = [*heads(330, 5), torch.randn(16, dtype=torch.bfloat16)]
    with ptxsim.device(arch=arch, races=True) as device:
        got = results(fuser.compile(causal, dynamic=False, target=gpu), args)
    assert sum("attention128" in launch.name for launch in device.launches) == 2
    for ours, theirs in zip(got, results(causal, [each.detach().double() for each in args])):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.03 * theirs.abs().max().item())


@slow
@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("width", [64, 128])
def test_training_builds_within_each_chips_memory_and_with_no_spills(gpu, width):
    pytest.importorskip("triton")
    from torch._subclasses import FakeTensorMode

    from fuser.assembly.launches import costs_of
    from fuser.runtime.toolchain import Toolchain, resources
    from fuser.runtime.toolchain.triton.adapter.compiling import assembler_report

    torch.compiler.reset()
    with FakeTensorMode():
        args = [torch.empty(64, 3000, width, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
        report = fuser.explain(
            lambda q, k, v: masked(q, k, v, distances(q) < 0),
            tuple(args),
            dynamic=False,
            target=gpu,
            products="generated",
        )
    costs = [
        cost for each in report.compilations for launch in each.launches for cost in costs_of(launch, each.examples)
    ]
    binaries = [Toolchain().build(cost.code) for cost in costs if "tl.dot(" in cost.code.source]
    assert len(binaries) >= 2
    for binary in binaries:
        assert binary.metadata["shared"] <= CHIPS[gpu].shared_bytes
        assert resources(binary)[1] == 0
        assert gpu != "sm_90" or "serialized" not in assembler_report(binary)
