"""Each schedule against eager, at sizes that reach it, with ragged edges."""

import math
import subprocess

import pytest
import torch
import torch.nn.functional as F

from fuser.runtime.toolchain import Toolchain, c_compiler, c_flags


def launched(target):
    """The variants that ptxsim has run, less the kernel's own name and the digests."""
    return ["_".join(each.name.split("_")[:-1]) for each in target.gpu.launches]


def ran(target, label):
    return target.gpu is None or any(label in name for name in launched(target))


def statistics(x, dim):
    return x.softmax(dim), x.var(dim), x.amin(dim), x.argmax(dim), (x > 2).sum(dim)


@pytest.mark.parametrize(
    ("shape", "dim", "label"),
    [
        ((37, 24), 1, "rows8x4"),
        ((5, 1000), 1, "rows256x4"),
        ((3, 101), 1, "rows128x1"),
        ((5, 501), 1, "ragged128x4"),
        ((2, 20_000), 1, "long_rows4"),
        ((2, 70_001), 1, "split_ragged_rows4"),
        ((2, 21, 40), 1, "short_columns"),
        ((100, 3, 36), 0, "columns4"),
        ((2, 1500, 7), 1, "split_columns1"),
    ],
)
@pytest.mark.parametrize("dynamic", [False, None], ids=["static", "dynamic"])
def test_reductions(target, shape, dim, label, dynamic):
    target.check(lambda x: statistics(x, dim), torch.randn(shape), dynamic=dynamic)
    assert ran(target, label), launched(target)


@pytest.mark.parametrize(("length", "label"), [(768, "rows3x64x4"), (640, "rows5x32x4"), (1408, "rows512x4")])
def test_a_row_of_a_few_equal_pieces_is_not_padded(target, length, label):
    target.check(lambda x, w: F.layer_norm(x, w.shape, w), torch.randn(3, length), torch.randn(length))
    assert ran(target, label), launched(target)


@pytest.mark.parametrize("length", [40, 20_000, 40_000])
def test_special_values_survive_each_kind_of_row(target, length):
    x = torch.randn(6, length)
    x[0] = -math.inf
    x[1, :-1] = -math.inf
    x[2, -3], x[3, 5], x[4] = math.nan, math.inf, torch.finfo(torch.float32).min
    target.check(lambda x: (x.softmax(1), x.logsumexp(1), x.amax(1), x[:4].var(1), x[:4].mean(1)), x)


def test_long_rows_take_two_passes_however_softmax_and_variance_are_spelled(target):
    def spelled_out(x):
        e, centred = (x - x.amax(1, keepdim=True)).exp(), x - x.mean(1, keepdim=True)
        return e / e.sum(1, keepdim=True) + centred * centred.pow(2).mean(1, keepdim=True).rsqrt()

    x = torch.randn(2, 20_480) + 3
    target.check(spelled_out, x)
    assert target.gpu is None or target.gpu.launches[0].bytes_useful == 3 * x.nbytes


@pytest.mark.parametrize("target", ["native"], indirect=True)
def test_columns_that_take_two_passes_when_short_when_tall_and_when_tall_and_many(target):
    compiled = target.compile(lambda x: (x - x.mean(0)) * x.abs().amax(0), None)
    for shape in [(256, 1100), (257, 1100), (300, 33 * 1024 + 5)]:
        compiled.check(torch.randn(shape))


def test_reductions_over_axes_that_are_not_neighbours(target):
    def fn(x, weight):
        return F.batch_norm(x, None, None, weight, training=True), x.sum((0, 2)), F.group_norm(x, 2, weight)

    compiled = target.compile(fn, None)
    for shape in [(5, 6, 7, 3), (3, 6, 64, 180)]:
        compiled.check(torch.randn(shape), torch.randn(6))
    target.check(fn, torch.randn(9, 6, 20, 12).contiguous(memory_format=torch.channels_last), torch.randn(6))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8])
def test_transposes(target, dtype):
    compiled = target.compile(lambda x, y: x + y.transpose(1, 2), None)
    for a, b in [(80, 144), (33, 71)]:
        compiled.check(torch.randint(9, (2, a, b)).to(dtype), torch.randint(9, (2, b, a)).to(dtype))
    assert ran(target, "transposing")


def test_one_graph_takes_the_widest_access_that_sizes_and_addresses_allow(target):
    compiled = target.compile(lambda x, bias: F.gelu(x + bias), None)
    for width, offset, widest in [(64, 0, 16), (68, 0, 8), (66, 0, 4), (65, 0, 2), (64, 3, 2)]:
        x = torch.randn(9 * width + offset).bfloat16()[offset:].view(9, width)
        compiled.check(x, torch.randn(width).bfloat16())
        assert target.gpu is None or target.gpu.launches[-1].max_access_bytes == widest


def test_division_by_a_run_time_size_is_a_multiplication(target):
    compiled = target.compile(lambda x, a, b: x * a + b, None)
    for shape in [(3, 7, 12), (2, 1025, 4), (5, 2, 8)]:
        compiled.check(torch.randn(shape), torch.randn(shape[1], 1), torch.randn(shape[0], 1, shape[2]))
    assert target.gpu is None or not any(op in each.ptx for each in target.gpu.launches for op in ("div.", "rem."))


def test_halves_of_a_dynamic_width_are_read_once_when_it_is_even(target):
    def rotate(x):
        half = x.shape[1] // 2
        return x + torch.cat([-x[:, half:], x[:, :half]], 1)

    compiled = target.compile(rotate, None)
    compiled.check(torch.randn(6, 33))
    compiled.check(x := torch.randn(16, 128))
    assert target.gpu is None or target.gpu.launches[-1].bytes_useful == 2 * x.nbytes


@pytest.mark.parametrize("length", [48, 20_000, 70_000])
def test_a_row_is_overwritten_only_after_every_pass_has_read_it(target, length):
    def fn(x, running):
        before = x + 1
        x.copy_(x.softmax(1) * running)
        running.mul_(0.5).add_(before.mean(1, keepdim=True))
        return before

    target.check(fn, torch.randn(2, length), torch.randn(2, 1))


def test_inputs_that_trade_places(target):
    def fn(a, b, step):
        old = a.clone()
        step += 1
        a.copy_(b.t() * step)
        b.copy_(old.flip(0))
        return old, old.t() * 2

    target.check(fn, torch.randn(70, 70), torch.randn(70, 70), torch.tensor(2.0))


def test_masked_loads_that_interleave(target):
    target.check(lambda x: x.roll((-3, 1), (0, 1)), torch.randn(256, 2), exact=True)


def test_the_greatest_of_a_few_truth_values(target):
    target.check(lambda x: (x.any(), x.all()), torch.tensor([0.0, 2.0, 0.0, 1.0]))


@pytest.mark.needs_values
def test_sums_do_not_depend_on_the_number_of_threads(target):
    compiled, x, threads = target.compile(lambda x: (x.sum(), x.sum(0))), torch.randn(3000, 40), torch.get_num_threads()
    try:
        results = [(torch.set_num_threads(n), compiled(x))[1] for n in (1, 3)]
    finally:
        torch.set_num_threads(threads)
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize("target", ["interpreter"], indirect=True)
@pytest.mark.parametrize(("shape", "dim"), [((5, 24), 1), ((1, 40_000), 1), ((600, 8), 0)])
def test_the_interpreter_runs_the_same_schedules(target, shape, dim):
    target.check(lambda x: statistics(x, dim), torch.randn(shape), dynamic=None)


def test_inputs_that_overlap_only_in_a_later_call(target):
    def fn(a, b):
        a.add_(1)
        return b * 2

    compiled, line = target.compile(fn), torch.randn(15)
    compiled.check(torch.randn(10), torch.randn(10))
    with pytest.warns(UserWarning, match="shares memory"):
        compiled.check(line[:10], line[5:])


def test_padding_and_joining_along_the_innermost_axis(target):
    def fn(x, y):
        return F.pad(x, (3, 2, 1, 0), value=7), torch.cat([x, y, x.flip(1)], 1) * 2, x.repeat_interleave(2, 1) + 1

    compiled = target.compile(fn, None)
    for width in (2, 40, 4095, 5000):
        compiled.check(torch.randn(3, width), torch.randn(3, 9), exact=True)


def pooling_of_a_relu(x):
    return lambda x: F.max_pool2d((x * 2).relu(), 3, 2, 1), x


def gradient_of_pooling(x):
    def fn(grad, x):
        return torch.ops.aten.avg_pool2d_backward(grad, x, [3, 3], [2, 2], [1, 1], False, True, 8)

    return fn, F.max_pool2d(x, 3, 2, 1).round(), x


@pytest.mark.parametrize("target", ["native"], indirect=True)
@pytest.mark.parametrize(("case", "loops"), [(pooling_of_a_relu, 4), (gradient_of_pooling, 1)])
def test_channels_last_pooling_is_vectorised_inside_and_at_its_edges(target, monkeypatch, tmp_path, case, loops):
    if "-ftree-loop-vectorize" not in c_flags():
        pytest.skip("reads gcc's remarks")
    sources, build = [], Toolchain.build
    monkeypatch.setattr(Toolchain, "build", lambda self, code: sources.append(code.source) or build(self, code))
    target.check(*case(torch.randn(2, 64, 10, 10).to(memory_format=torch.channels_last)), exact=True)
    command = [*c_compiler(), *c_flags(), "-fopt-info-vec-optimized", "-xc", "-c", "-", "-o", tmp_path / "kernel.o"]
    remarks = subprocess.run(command, input=sources[0], capture_output=True, text=True, check=True).stderr
    assert len({line.split(":")[1] for line in remarks.splitlines()}) == sources[0].count("#pragma omp simd") == loops


@pytest.mark.parametrize("dynamic", [False, None], ids=["static", "dynamic"])
def test_long_rows_of_odd_length_move_whole_vectors(target, dynamic):
    def fn(x):
        x.mul_(2)
        return x.log_softmax(1), x.argmax(1)

    compiled = target.compile(fn, dynamic)
    for shape in [(9, 17_001), (2, 70_003)]:
        compiled.check(torch.randn(shape).bfloat16() - 5)
        assert target.gpu is None or target.gpu.launches[-1].max_access_bytes == 16
    assert ran(target, "split_ragged_rows8")


def test_a_one_hot_row_is_summed_with_no_pass(target):
    def fn(x, wanted, value):
        row = torch.where(torch.arange(x.shape[1], device=x.device) == wanted[:, None], value[:, None], 0)
        return x * row.sum(1, keepdim=True)

    wanted, value = torch.tensor([0, 39_999, -1, 40_000, 7]), torch.tensor([2, 3, math.nan, 4, -0.0])
    target.check(fn, torch.rand(5, 40_000), wanted, value, exact=True)
    assert target.gpu is None or len(target.gpu.launches) == 1


def test_a_later_launch_reads_back_what_an_earlier_one_stored(target):
    def fn(x, y, z):
        total = x + y + z
        return total, total / total.amax()

    target.check(fn, x := torch.rand(80_000), torch.rand(80_000), torch.rand(80_000))
    assert target.gpu is None or target.gpu.launches[-1].bytes_read < 1.1 * x.nbytes


def test_a_vector_times_a_dequantised_weight_is_one_kernel(target):
    def fn(x, weight, scale):
        return x @ weight.to(x.dtype).T * scale

    args = torch.randint(-8, 8, (1, 256)) / 4, torch.randint(-128, 128, (256, 256), dtype=torch.int8), torch.rand(256)
    assert len(target.check(fn, *args, exact=True).groups) == 1


@pytest.mark.parametrize("target", ["native"], indirect=True)
def test_rows_that_are_streamed_side_by_side(target):
    def fn(x, index):
        return x.amax(1), (x * x[0]).sum(1) * index, (x.T[:, index].T * 2).sum(1)

    target.check(fn, torch.randint(-8, 8, (512, 150)) / 4, torch.randperm(512), exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_ragged_rows_in_registers_start_at_every_alignment(target, dtype):
    def fn(x, weight):
        x.add_(1)
        return F.layer_norm(x, x.shape[1:]) * weight, x.softmax(1), x.argmin(1)

    compiled = target.compile(fn, None)
    for length in (257, 263, 300):
        x = torch.randn(9, length).to(dtype)
        x[0, 0], x[1, -1], x[2, 3] = 9, -9, -9  # in a head, or a tail
        compiled.check(x, torch.rand(length).to(dtype))
    assert ran(target, "ragged")


def test_long_rows_that_cannot_be_aligned_are_split_too(target):
    target.check(lambda x, y: statistics(x + y, 1), torch.randn(2, 70_001), torch.randn(2, 70_002)[:, 1:])
    assert ran(target, "split_long_rows1")


@pytest.mark.parametrize("dynamic", [False, None], ids=["static", "dynamic"])
def test_short_columns_with_special_values(target, dynamic):
    compiled = target.compile(lambda x: (x.softmax(1), x.amax(1)), dynamic)
    for height in (5, 21, 40):
        x = torch.randn(2, height, 72)
        x[0, :, 0], x[0, -1, 1], x[1, 2, -1] = -math.inf, math.nan, math.inf
        compiled.check(x)
    assert ran(target, "short_columns")


@pytest.mark.parametrize("dynamic", [False, None], ids=["static", "dynamic"])
def test_a_channels_last_group_norm_and_its_gradients_walk_columns(target, dynamic):
    def fn(x, grad, weight):
        sizes = x.shape[0], 20, x[0, 0].numel(), 2
        y, mean, rstd = torch.ops.aten.native_group_norm(x, weight, weight, *sizes, 1e-5)
        return y, torch.ops.aten.native_group_norm_backward(grad, x, mean, rstd, weight, *sizes, [True] * 3)

    x, grad = (torch.randn(2, 20, 45, 41).contiguous(memory_format=torch.channels_last) for _ in range(2))
    x[1, :10] = 3.3  # Its variance is exactly 0.
    grad[1, :10] = 0
    target.check(fn, x + 2, grad / 64, torch.randn(20), dynamic=dynamic)
    assert ran(target, "columns4") and (target.gpu is None or not ran(target, "long_rows"))


@pytest.mark.parametrize("target", ["ptxsim"], indirect=True)
@pytest.mark.parametrize("dynamic", [False, None], ids=["static", "dynamic"])
def test_narrow_columns_take_more_shares_than_one_program_can_combine(target, dynamic, monkeypatch):
    for module in ("split", "columns"):
        monkeypatch.setattr(f"fuser.targets.triton.schedules.{module}.MOST_PARTIALS", 512)

    def fn(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True), (x * 2).softmax(0)

    target.check(fn, torch.randn(2300, 64) + 5, torch.randn(64), torch.rand(64), dynamic=dynamic)
    assert target.gpu.launches[0].grid[1] > 512 // 64
    assert target.gpu.launches[1].grid[0] > 1


def test_padding_in_three_dimensions_and_joining_transposed_pieces(target):
    def fn(x, y):
        return F.pad(x, (1, 2, 2, 1, 1, 1), "reflect"), torch.cat([y.T, y[:7].T * 2], 1).flip(1) + 1

    target.check(fn, torch.randn(2, 4, 5, 37), torch.randn(40, 50), exact=True)


def test_many_copies_of_one_tensor_and_several_parts_of_one_long_sum(target):
    def fn(x):
        return [piece * 2 for piece in x.unbind()], x.sum(), x.amax()

    target.check(fn, torch.randint(-8, 8, (12, 6000)) / 4, exact=True)


def test_a_sum_with_a_scale_for_each_of_two_outer_axes(target):
    x, by_sample, by_frame = (torch.randint(-8, 8, shape) / 4 for shape in [(3, 4, 300, 8), (3, 1, 1, 8), (4, 1, 8)])
    target.check(lambda x, s, f: (x * s * f).sum((0, 1, 2)), x, by_sample, by_frame, exact=True)


def test_the_moments_of_many_samples_are_merged_in_a_loop(target):
    target.check(lambda x, scale: (x * scale).var((0, 1)), torch.randn(50, 260, 8), torch.randn(50, 1, 8))


def test_the_moments_of_interleaved_rows_may_be_found_in_short_columns(target):
    x = torch.randn(1, 254, 5, 8).bfloat16().contiguous(memory_format=torch.channels_last)
    target.check(lambda x: F.group_norm(x, 2), x)
    assert ran(target, "short_columns"), launched(target)
