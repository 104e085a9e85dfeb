"""The executor in C gives eager's values, and fails as the executor in Python does."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fuser
from fuser.runtime.archive import container
from fuser.runtime.archive.manifest import obstacles_of
from fuser.runtime.native import sources


@pytest.fixture
def ship(tmp_path, monkeypatch):
    """Returns the program twice: for the executor in C, and for the one in Python."""

    def ship(*args, **kwargs):
        fuser.export(*args, targets="cpu", **kwargs).save(path := tmp_path / "model.fuser")
        assert obstacles_of(container.read(path).manifest.targets["cpu"]) == ()
        with monkeypatch.context() as patch:
            patch.setenv("FUSER_CHECK_VALUES", "nan")
            in_python = fuser.load(path)
        return fuser.load(path), in_python

    with torch.no_grad():
        yield ship


def failure(program, *args):
    with pytest.raises((ValueError, RuntimeError, IndexError)) as caught:
        program(*args)
    return type(caught.value), str(caught.value), getattr(caught.value, "__notes__", [])


def test_both_executors_refuse_alike(ship):
    label = "o'd\"%s{}\\??/é"

    def model(batch, ids, out):
        x = batch[label]
        out += x[ids] // ids[:, None]
        return x.sum() if x.shape[0] > 4 else x.amax()

    def arguments(x=torch.ones(6, 3, dtype=torch.int64), ids=torch.tensor([1, 1]), out=None):  # noqa: B008
        return {label: x}, ids, torch.zeros(2, 3, dtype=torch.int64) if out is None else out

    rows = 2 * Dim("half", min=1, max=8)
    in_c, in_python = ship(model, arguments(), None, [{label: {0: rows}}, None, None])
    shared = torch.ones(6, 3, dtype=torch.int64)
    wrong = [
        *(arguments(x=torch.ones(*shape, dtype=torch.int64)) for shape in [(18, 3), (0, 3), (5, 3), (6, 4), (6,)]),
        *(
            arguments(x=torch.ones(6, 3).to(each))
            for each in (torch.bfloat16, torch.bool, torch.float8_e5m2, torch.cfloat)
        ),
        *(arguments(ids=torch.tensor(each)) for each in ([1, 6], [1, 0], [1], 1)),
        arguments(x=shared, out=shared[:2]),
    ]
    found = [failure(in_c, *each) for each in wrong]
    assert found == [failure(in_python, *each) for each in wrong]
    assert len({message for _, message, _ in found}) >= len(wrong) - 1
    assert in_c(*arguments()) == 18 and in_c(*arguments(x=shared[:2])) == 1


def test_numbers_and_sizes_from_data(ship):
    def model(x, count):
        n = count.item()
        torch._check(n >= 1)
        torch._check(n <= 9)
        rows = (x.exp() + torch.arange(n)[:, None]).softmax(0)
        return rows / rows.sum(), n // 2, n / 4, n > 2, x.sum().item(), None

    in_c, in_python = ship(model, (x := torch.randn(5), torch.tensor(3)))
    for count in map(torch.tensor, (3, 9, 1)):
        found, wanted = in_c(x, count), model(x, count)
        assert_close(found, wanted, rtol=1.3e-6, atol=1e-5)
        assert list(map(type, found)) == list(map(type, wanted))
    assert failure(in_c, x, torch.tensor(10))[:2] == failure(in_python, x, torch.tensor(10))[:2]


def test_nested_loops_and_branches(ship):
    def model(rounds, a, b):
        def outer(i, a, b):
            _, c = torch.while_loop(lambda j, c: j < i, lambda j, c: (j + 1, c - c.mean(0) / 2), (torch.tensor(1), a))
            return i + 1, torch.cond(i % 2 == 0, lambda: b * 2, lambda: b - b.amax(1, keepdim=True)), c

        _, a, b = torch.while_loop(lambda i, a, b: i < rounds, outer, (torch.tensor(0), a, b))
        rows = torch._higher_order_ops.map(lambda row: row - row.amax(), a)
        return a, b, rows

    rows = {0: Dim("rows", min=2, max=50)}
    program, _ = ship(model, (torch.tensor(2), torch.randn(4, 3), torch.randn(4, 3)), None, [None, rows, rows])
    for rounds, size in [(0, 2), (1, 9), (5, 50), (4, 3)]:
        given = torch.tensor(rounds), torch.randn(3, size).T, torch.randn(size, 3)
        before = [each.clone() for each in given]
        results = program(*given)
        program(*(each + 1 for each in given))  # A later call leaves them alone.
        assert_close(results, model(*(each.contiguous() for each in given)))
        assert_close(given, tuple(before))
        assert len({each.data_ptr() for each in (*results, *given)}) == 6


def test_results_share_memory_as_in_eager_and_never_with_a_weight(ship):
    weight = torch.randn(3, 2)
    program, _ = ship(lambda x: ((y := x + 1), y.T[1:], weight.T, x[:0] * 2), (torch.ones(2, 3),))
    whole, part, held, empty = program(torch.zeros(2, 3))
    whole += 1
    held += 1
    assert (part.tolist(), part.stride(), held.stride(), empty.shape) == ([[2, 2]] * 2, (1, 3), (1, 2), (0, 3))
    assert_close(program(torch.zeros(2, 3))[2], weight.T)


@torch.enable_grad()
def test_pytorch_knows_which_results_share_memory(ship):
    def model(x):
        y = x + 1
        return y[1:], y[0, 1], x * 2, y.T, y.T

    program, _ = ship(model, (x := torch.randn(2, 3),))
    results, scale = program(x), torch.ones((), requires_grad=True)
    assert_close(results, model(x), check_stride=True)
    storages = [each.untyped_storage().data_ptr() for each in results]
    assert [storages.index(each) for each in storages] == [0, 0, 2, 0, 0]
    loss = (results[0] * scale).sum()
    results[3].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_seed_gives_the_numbers_of_the_executor_in_python(ship):
    programs = ship(lambda x: x + torch.rand_like(x), (x := torch.zeros(100),))
    drawn = []
    for program in programs:
        torch.manual_seed(3)
        drawn.append([program(x).tolist(), program(x).tolist()])
    assert drawn[0] == drawn[1] and drawn[0][0] != drawn[0][1]


def resident_megabytes(path):
    """Of this process's mappings of the file."""
    mappings = re.findall(rf"{re.escape(str(path))}\n(?:.*\n)*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())
    return sum(map(int, mappings)) / 1024


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="needs Linux")
def test_a_folded_weight_is_held_once_for_all_entry_points(tmp_path, monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randint(-1, 2, (4096, 1024)).float())

        def forward(self, x):
            return self.weight.cumsum(1) @ x

        def twice(self, x):
            return self.weight.cumsum(1) @ (2 * x) + 1

    model, x, path = Model().requires_grad_(False), torch.ones(1024, 32), tmp_path / "model.fuser"
    with mock.patch.object(sources, "with_headers", wraps=sources.with_headers) as compiled:
        entries = {"forward": (model, (x,)), "twice": (model.twice, (x,))}
        fuser.export(entries, targets="cpu").save(path)
    program = fuser.load(path)
    assert_close((program(x), program.twice(x)), (model(x), model.twice(x)))
    assert resident_megabytes(path) < 5  # of 16
    assert f".folded_bytes = {model.weight.nbytes}," in compiled.call_args.args[0]

    monkeypatch.setenv("FUSER_CHECK_VALUES", "nan")
    in_python = fuser.load(path)
    assert_close(in_python.twice(x), model.twice(x))
    executors = [each.executors[0] for each in in_python._dispatcher.placed().bound().values()]
    large = {t.data_ptr() for each in executors for t in each.program.constants.values() if t.nbytes > 1 << 20}
    assert len(large) == 2 and resident_megabytes(path) < 5  # the mapped weight, and its folded form


@pytest.mark.parametrize(
    ("model", "options", "op"),
    [
        (lambda x: torch.linalg.inv(x + 1) * 2, {}, "aten.linalg_inv_ex.default"),
        (lambda x: (x + 1, "text"), {}, "a result that is a str"),
        (lambda x: x + 1, {"check_values": "nan"}, "the option 'check_values'"),
    ],
)
def test_what_needs_pytorch_is_named_and_runs_from_the_same_library(tmp_path, model, options, op):
    fuser.export(model, (x := torch.eye(2),), targets="cpu", **options).save(path := tmp_path / "model.fuser")
    archive = container.read(path)
    assert op in [each.op for each in obstacles_of(archive.manifest.targets["cpu"])]
    assert [name for name in archive.members if name.endswith(".so")] == ["native/cpu.so"]
    assert str(fuser.load(path)(x)) == str(model(x))
