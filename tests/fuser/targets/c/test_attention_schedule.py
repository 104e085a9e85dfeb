"""Which schedule an attention kernel gets on a CPU, and that each way through it gives eager's values."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from comparison import fresh_memory_is_nan

from fuser.frontend.dynamo.aot.stages import compile_traced
from fuser.frontend.dynamo.compile import compile_with
from fuser.loops import ir
from fuser.loops.verify import verify_nest
from fuser.options import Options
from fuser.runtime.python.executor import Executor
from fuser.runtime.toolchain.c import native, processors
from fuser.targets.c import generator

slow = pytest.mark.slow
LEAST = torch.finfo(torch.float32).min
TOLERANCES = {torch.float64: 1e-9, torch.float32: 3e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Compiled:
    """A function, with the schedules and nests of the attention kernels that its calls have made."""

    def __init__(self, function, dynamic=False):
        def runner(compilation, is_backward):
            return Executor(compilation.program, trust_inputs=not is_backward).consume

        torch.compiler.reset()
        self.function, self.schedules, self.nests = function, [], []
        self.compiled = compile_with(
            lambda module, given: compile_traced(module, given, Options.read({}), runner), function, dynamic, True, {}
        )

    def run(self, *args):
        def recorded(schedule, write=generator.nests_of_walk):
            self.schedules.append(schedule)
            self.nests += (nests := write(schedule))
            return nests

        with mock.patch.object(generator, "nests_of_walk", recorded), fresh_memory_is_nan():
            return with_gradients(self.compiled, args)

    def check(self, *args):
        got = self.run(*args)
        wide = [
            each.detach().double().requires_grad_(each.requires_grad) if each.is_floating_point() else each
            for each in args
        ]
        tolerance = TOLERANCES[got[0].dtype]
        want = with_gradients(self.function, wide)
        torch.testing.assert_close(
            [each.double() for each in got], want, rtol=tolerance, atol=tolerance, equal_nan=True
        )
        for nest in self.nests:
            verify_nest(nest)
        return self

    @property
    def labels(self):
        return sorted(schedule.label for schedule in self.schedules)

    def scratch(self):
        found = (each for nest in self.nests for each in ir.walk(nest.body) if isinstance(each, ir.Scratch))
        return {each.buffer.name.rstrip("_0123456789") for each in found}


def with_gradients(function, args):
    result, wanted = function(*args), [each for each in args if each.requires_grad]
    seed = (torch.arange(result.numel()) % 7 - 3).view(result.shape).to(result.dtype) / 4
    return [result, *(torch.autograd.grad(result, wanted, seed) if wanted else ())]


def heads(rows, positions, width=16, columns=None, batch=(2,), dtype=torch.float32, trained=False):
    torch.manual_seed(0)
    shapes = (rows, width), (positions, width), (positions, width if columns is None else columns)
    return [torch.randn(*batch, *shape, dtype=dtype, requires_grad=trained) for shape in shapes]


def behind(q, k):
    return torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])


def plain(q, k, v):
    return (q @ k.mT * 0.25).softmax(-1) @ v


def masked(q, k, v, hidden, fill=-math.inf):
    return (q @ k.mT * 0.25).masked_fill(hidden, fill).softmax(-1) @ v


def windowed(q, k, v):
    return masked(q, k, v, (behind(q, k) < 0) | (behind(q, k) >= 200))


def with_a_table(q, k, v, table):
    bias = F.embedding(behind(q, k).clamp(-8, 7) + 8, table).permute(2, 0, 1)
    return (q @ k.mT * 0.25 + bias).softmax(-1) @ v


@pytest.mark.parametrize(
    ("rows", "positions", "label"),
    [
        (70, 300, "attention"),
        (5, 300, "attention_few_rows"),
        (20, 2100, "split_attention"),
        (1, 2100, "split_attention_few_rows"),
    ],
)
def test_the_schedule(rows, positions, label):
    assert Compiled(plain).check(*heads(rows, positions, width=20, columns=37)).labels == [label]


@slow
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("trained", [False, True])
def test_one_compilation_serves_every_size(dtype, trained):
    compiled = Compiled(plain, dynamic=True)
    for shape in [(70, 130, 24, 40), (3, 2100, 9, 70), (65, 2049, 17, 3), (130, 7, 400, 390), (8, 257, 530, 2)]:
        scaled = [
            (each * 16 / max(shape[2], 16)).detach().requires_grad_(trained) for each in heads(*shape, dtype=dtype)
        ]
        compiled.check(*scaled)


def test_a_window_bounds_the_walk_and_is_computed_by_diagonals():
    compiled = Compiled(windowed).check(*heads(330, 330, trained=True))
    assert "diagonals" in compiled.scratch() and "staged" not in compiled.scratch()
    q, k, v = heads(330, 330, trained=True)
    v.data[:, 0] = math.nan
    assert compiled.run(q, k, v)[0][:, 264:].isfinite().all()


@pytest.mark.parametrize(("rows", "positions"), [(70, 400), pytest.param(4, 2400, marks=slow)])
def test_a_row_that_a_finite_fill_hides_wholly_is_walked_again(rows, positions):
    compiled = Compiled(lambda q, k, v, hidden: masked(q, k, v, hidden, -1e9))
    (q, k, v), hidden = heads(rows, positions, trained=True), torch.zeros(2, rows, positions, dtype=torch.bool)
    hidden[..., 100:] = hidden[0, 2] = True
    compiled.check(q, k, v, hidden)
    v.data[:, -1] = math.nan
    assert compiled.run(q, k, v, hidden)[0][1].isfinite().all()


def test_huge_values_behind_a_finite_fill_do_not_overflow():
    q, k, v = heads(20, 300)
    hidden = torch.arange(300) < 200
    hidden = hidden & (torch.arange(20)[:, None] > 0)  # The first row sees them, so they are not skipped.
    v[:, :200], k[:, :200], q[:, 0] = 3e38, 5.0, -20.0
    got = Compiled(lambda *args: masked(*args, LEAST)).run(q, k, v, hidden)[0]
    torch.testing.assert_close(got[:, 1:], masked(q, k, v, hidden, LEAST)[:, 1:])


def test_backward_finds_the_very_scores_that_a_few_rows_had_in_forward():
    q, k, v = heads(4, 100, width=64, trained=True)
    q.data *= 1e12
    _, _, _, of_values = Compiled(plain).run(q, k, v)
    torch.testing.assert_close(of_values, with_gradients(plain, [q, k, v])[3])


def test_a_later_walk_finds_the_very_score_that_was_the_top_of_a_few_rows():
    def without_the_best_key(q, k, v):
        scores = q @ k.mT / 8
        return scores.masked_fill(scores - scores.amax(-1, keepdim=True) == 0, -math.inf).softmax(-1) @ v

    Compiled(without_the_best_key).check(*heads(4, 100, width=64))


def test_a_tables_gradient_repeats_with_any_number_of_threads():
    args = *heads(150, 140, batch=(3, 2), trained=True), torch.randn(16, 2, requires_grad=True)
    compiled, before = Compiled(with_a_table).check(*args), torch.get_num_threads()
    assert "diagonal_sums" in compiled.scratch()
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(compiled.run(*args))
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [pytest.param(3, marks=slow), 49])
def test_a_table_with_indices_in_memory_is_checked(rows):
    def looked_up(q, k, v, table, places):
        return (q @ k.mT + table[places]).softmax(-1) @ v

    args = *heads(rows, 50, trained=True), torch.randn(30, requires_grad=True), torch.randint(30, (rows, 50))
    compiled = Compiled(looked_up).check(*args)
    args[-1][-1, -1] = 30
    with pytest.raises(IndexError):
        compiled.run(*args)


def test_scores_may_pick_the_places_that_are_read():
    def looked_up(q, k, v, table):
        return table[(q @ k.mT).clamp(0, 9).long()].softmax(-1) @ v

    args = *heads(20, 100, dtype=torch.float64), torch.randn(10, dtype=torch.float64)
    assert set(Compiled(looked_up).check(*args).labels) <= {"attention_few_rows"}


@pytest.mark.parametrize("queries", [5, pytest.param(70, marks=slow)])
def test_heads_that_share_their_keys_share_a_tile_if_their_queries_are_few(queries):
    def grouped(q, k, v):
        k, v = (each.repeat_interleave(4, 1) for each in (k, v))
        return masked(q, k, v, behind(q, k) < -20).transpose(1, 2).flatten(2)

    (q, _, _), (_, k, v) = (heads(queries, 150, batch=(2, count), trained=True) for count in (8, 2))
    assert len(Compiled(grouped).check(q, k, v).schedules[0].rows) == (2 if queries == 5 else 1)


@pytest.mark.parametrize("rows", [pytest.param(2, marks=slow), 40])
def test_operands_may_be_computed_and_lie_any_way(rows):
    def scaled(q, k, v, scales):
        return plain(q * 0.5, k.mT.to(q.dtype) * scales, v.mT.to(q.dtype))

    q, _, _ = heads(rows, 150, width=24)
    k, v = (torch.randint(-9, 9, (2, 24, 150), dtype=torch.int8) for _ in range(2))
    assert {"staged"} <= Compiled(scaled).check(q, k, v, torch.rand(2, 150, 1)).scratch()


@slow
@pytest.mark.parametrize(
    "shape",
    [(70, 0, 8, 8), (0, 70, 8, 8), (70, 1, 8, 8), (70, 90, 0, 8), (70, 90, 8, 0), (70, 90, 8, 1), (70, 90, 1, 8)],
)
def test_lengths_and_widths_of_0_and_1(shape):
    Compiled(plain).check(*heads(*shape, trained=True))


def test_a_dropout_keeps_the_weights_that_it_keeps_outside_attention():
    def dropped(q, k, v):
        return F.dropout((q @ k.mT * 0.25).softmax(-1), 0.3) @ v

    args, compiled = heads(70, 135, trained=True), Compiled(dropped)
    torch.manual_seed(1)
    got = compiled.run(*args)
    assert "random" in compiled.scratch()
    torch.manual_seed(1)
    want = with_gradients(torch.compile(dropped, backend="fuser", options={"products": "library"}), args)
    torch.testing.assert_close(got, want)


def test_subnormal_results_are_back_after_a_walk():
    Compiled(plain).run(*heads(70, 135))
    assert torch.tensor(1e-30) * 1e-10 > 0


@pytest.mark.parametrize("rows", [3, pytest.param(40, marks=slow)])
def test_the_shares_of_a_plain_sum_are_merged(rows):
    def watched(q, k, v):
        scores = q @ k.mT * 0.25
        return scores.softmax(-1) @ v + scores.tanh().mean(-1, keepdim=True)

    schedules = Compiled(watched).check(*heads(rows, 2100)).schedules
    assert any(each.shares > 1 and each.walk.top is None for each in schedules)


@slow
@pytest.mark.parametrize("instructions", processors.supported())
@pytest.mark.parametrize("rows", [4, 49])
def test_each_instruction_set_keeps_a_nan_in_its_row(instructions, rows):
    def with_top(q, k, v):
        scores = q @ k.mT * 0.25
        return torch.cat([scores.softmax(-1) @ v, scores.amax(-1, keepdim=True)], -1)

    q, k, v = heads(rows, 300)
    q[0, 1, 0] = k[1, 7, 0] = math.nan
    with mock.patch.object(native, "_isa_flags", lambda target: list(processors.instruction_sets()[instructions])):
        assert Compiled(with_top).check(q, k, v).labels


def test_a_mask_may_be_joined_from_parts_and_chosen_for_each_sequence():
    def chosen(q, k, v, is_first, first, second):
        joined = torch.cat([first[:, :30], second[:, 30:]], 1)
        return masked(q, k, v, torch.where(is_first, first, joined))

    masks = [(torch.rand(70, 200) < 0.5) | (torch.arange(200) >= 90) for _ in range(2)]
    assert Compiled(chosen).check(*heads(70, 200), torch.tensor([True, False]).view(2, 1, 1), *masks).labels
