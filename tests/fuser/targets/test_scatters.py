import pytest
import torch
import torch.nn.functional as F


def written_bytes(target):
    return sum(launch.bytes_written for launch in target.gpu.launches)


def test_a_gather_does_not_fuse_with_the_scatter_that_feeds_it(target):
    def count_and_look_up(x, i):
        return x.new_zeros(7).index_add(0, i, x)[i]

    report = target.check(count_and_look_up, torch.ones(3000), torch.randint(7, (3000,)))
    assert "one scatters to memory that the other reads or writes" in str(report)


def test_a_scatter_in_place_reads_its_target_first(target):
    def rotate(x, i):
        x[i] = x[i.flip(0)] * 2
        x[:, 1:] = x[:, :-1] + 1

    target.check(rotate, torch.randn(50, 300), torch.randperm(50)[:40])


def test_the_old_values_stay_readable_after_a_scatter(target):
    def update(x, i, v):
        old = x * 2
        x.index_copy_(0, i, v)
        return old + x.flip(0)

    target.check(update, torch.randn(6, 8), torch.tensor([4, 1]), torch.randn(2, 8))


def test_a_result_that_is_also_written_back_is_its_own_memory(target):
    def update(x, i):
        y = x.index_fill(0, i, 1)
        x.copy_(y)
        return y

    target.check(update, torch.randn(6, 8), torch.tensor([4, 1]))


UPDATES = {
    "index_copy": lambda cache, at, new: cache.index_copy_(3, at, new),
    "index_put": lambda cache, at, new: cache.__setitem__((slice(None), slice(None), slice(None), at), new),
    "slice": lambda cache, at, new: cache[..., 5:7, :].copy_(new),
    "layer by layer": lambda cache, at, new: [cache[k].index_copy_(2, at, new[k]) for k in range(2)],
}


@pytest.mark.parametrize("way", UPDATES)
def test_a_cache_update_writes_only_the_new_rows(target, way):
    def step(cache, at, new):
        UPDATES[way](cache, at, new)

    new = torch.randn(2, 1, 3, 2, 16)
    target.check(step, torch.randn(2, 1, 3, 64, 16), torch.tensor([5, 6]), new)
    assert not target.gpu or written_bytes(target) == new.nbytes


@pytest.mark.parametrize("target", ["native"], indirect=True)
@pytest.mark.parametrize(
    "write",
    [
        lambda x, i: x.index_copy_(0, i, torch.ones(2, 3)),
        lambda x, i: x.index_add_(0, i, torch.ones(2, 3)),
        lambda x, i: x.index_put_((i,), torch.ones(3)),
        lambda x, i: x.scatter_(0, i[:, None], 1.0),
    ],
)
def test_a_bad_index_raises_as_in_eager_and_writes_to_no_other_row(target, write):
    bad, x = torch.tensor([2, 4]), torch.zeros(4, 3)
    with pytest.raises((IndexError, RuntimeError)) as eager:
        write(x.clone(), bad)
    with pytest.raises(eager.type):
        target.compile(write).run(x, bad)
    assert not x[[0, 1, 3]].any()


@pytest.mark.parametrize("target", ["native"], indirect=True)
def test_on_the_cpu_the_last_write_wins_and_sums_are_in_order(target):
    def scatters(x, i, v):
        return x.index_copy(0, i, v), x.index_add(0, i, v), x.scatter(0, i[:, None].expand(-1, 600), v)

    target.check(scatters, torch.randn(5, 600), torch.randint(5, (200,)), torch.randn(200, 600), exact=True)


def test_deterministic_algorithms_leave_no_atomic_sum_of_floats(target):
    def look_up(table, i):
        return torch.ops.aten.embedding_dense_backward(F.embedding(i, table), i, 9, -1, False)

    torch.use_deterministic_algorithms(True)
    try:
        unfused = () if target.name == "native" else ["aten.embedding_dense_backward.default"]
        target.check(look_up, torch.randn(9, 8), torch.randint(9, (50,)), unfused=unfused)
    finally:
        torch.use_deterministic_algorithms(False)


def test_lanes_past_the_end_add_nothing(target):
    def histogram(i):
        return i.new_zeros(5).scatter_add(0, i, torch.ones_like(i))

    compiled = target.compile(histogram, dynamic=None)
    for length in (3, 1000, 4097):
        compiled.check(torch.randint(5, (length,)))


def test_equal_writes_are_each_made(target):
    target.check(lambda x, i: x.index_add(0, i.expand(3), x[:1].expand(3, 2)), torch.ones(4, 2), torch.tensor([1]))


def test_one_element_for_each_row_of_a_constant_is_no_scatter(target):
    def fn(x, y, values):
        hot = torch.full_like(x, 0.1).scatter(1, y[:, None], 0.9)
        added = torch.ones_like(x).scatter_add(1, y[:, None], values[:, None])
        put = torch.zeros_like(x).index_put((torch.arange(len(y), device=y.device), y - 7), values, accumulate=True)
        return (x * hot + added - put).softmax(-1)

    compiled, x, y = target.compile(fn), torch.randn(5, 7), torch.tensor([0, 6, 3, 3, 1])
    report = compiled.check(x, y, torch.randn(5))
    assert not [node for _, fused in report.groups for node in fused.nodes if node.op == "assign"]
    if target.name == "native":
        with pytest.raises((IndexError, RuntimeError), match="out of bounds"):
            compiled(x, y + 1, torch.randn(5))


def moved_bytes(target):
    return sum(launch.bytes_read + launch.bytes_written for launch in target.gpu.launches)


def add_rows(table, i, rows):
    table.index_add_(0, i, rows)


@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.bfloat16, False), (torch.float16, None)])
def test_rows_that_are_added_in_half_precision_are_rounded_once_and_no_others_are_touched(target, dtype, dynamic):
    table, i = torch.randint(-9, 9, (3000, 64)).to(dtype), torch.tensor([5, 2999, 0, 5, 0] + [7] * 95)
    rows = torch.randint(4, (100, 64)).to(dtype)
    table[7] = 4096  # Each of its terms would be lost, if they were added one by one in half precision.
    ours, *rest = target.place((table, i, rows))
    target.compile(add_rows, dynamic).run(ours, *rest)
    assert torch.equal(ours.cpu(), table.double().index_add(0, i, rows.double()).to(dtype))
    assert not target.gpu or moved_bytes(target) < 8 * rows.nbytes < table.nbytes


FEW_PLACES = {
    "embedding": lambda x, i, v: torch.ops.aten.embedding_dense_backward(v.view(2, 3, 40), i.view(2, 3), 2000, 3, True),
    "columns": lambda x, i, v: x.view(4, 2000, 10).index_add(1, i, v.view(4, 6, 10)),
    "elements": lambda x, i, v: x.scatter_add(0, i[:, None] + i % 2, v[:, :6]),
    "apart": lambda x, i, v: torch.ops.aten.index_put(x.view(2000, 10, 4), [i, None, i % 4], v[:, :10], True),
    "flat": lambda x, i, v: x.T.put(i, v[0, :6], accumulate=True),
    "integers": lambda x, i, v: x.to(torch.int8).index_reduce(0, i, v.to(torch.int8), "amax"),
}


@pytest.mark.parametrize("target", ["native"], indirect=True)
@pytest.mark.parametrize("way", FEW_PLACES)
def test_other_scatters_to_a_few_places_of_a_narrow_table(target, way):
    x, v = (torch.randint(-9, 9, (rows, 40)).bfloat16() * 6 for rows in (2000, 6))
    report = target.check(FEW_PLACES[way], x, torch.tensor([1, 1998, 1, 3, 0, 1]), v)
    stored = (value for _, fused in report.groups for value in fused.results)
    assert not [value for value in stored if value.numel == x.numel() and value.dtype.itemsize == 4]


@pytest.mark.parametrize("target", ["native"], indirect=True)
def test_a_bad_index_leaves_a_half_precision_table_as_it_was(target):
    table, rows = torch.zeros(3000, 64, dtype=torch.bfloat16), torch.ones(2, 64, dtype=torch.bfloat16)
    with pytest.raises(RuntimeError, match="out of"):
        target.compile(add_rows).run(table, torch.tensor([2, 3000]), rows)
    assert not table.any()


@pytest.mark.parametrize("target", ["native"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_the_cpu_checking_the_indices_first_does_not_cost_a_copy_of_the_table(target, dtype):
    table, rows = torch.ones(3000, 64, dtype=dtype), torch.ones(3, 64, dtype=dtype)
    report = target.check(add_rows, table, torch.tensor([7, 2999, 7]), rows)
    assert all(value.numel <= rows.numel() for _, fused in report.groups for value in fused.results)
