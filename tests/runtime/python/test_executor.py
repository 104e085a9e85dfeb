"""Programs, run and saved with no front end around them."""

import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.runtime.errors import UnsupportedError, UsageError
from fuser.runtime.program.records import Call, Input, Program, Result, Use
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.saving import from_json, to_json


def block(x, weight):
    y = (x.softmax(-1) + torch.tensor([1.0, 2.0, 3.0, 4.0])) @ weight
    return y.clamp(-math.inf, 5).sum(0), y.logcumsumexp(-1)[1:]


def arguments(rows):
    """Dynamo passes a dynamic size ahead of the tensor that has it."""
    return rows, torch.randn(rows, 4), torch.randn(4, 3)


def eager(rows, x, weight):
    return list(block(x, weight))


@pytest.fixture(scope="module")
def program():
    _, x, weight = arguments(5)
    torch._dynamo.mark_dynamic(x, 0)
    torch._dynamo.mark_static(weight)
    (compilation,) = fuser.explain(block, (x, weight)).compilations
    return compilation.program


def calls(*instructions, outputs):
    """A program of unfused ops, each given as (result, op, arguments), over one input "t0"."""
    listed = tuple(Call(op, args, {}, (Result((), name),), "model.py:7") for name, op, args in instructions)
    return Program((Input("t0", "x", None),), (), (), {}, {}, listed, tuple(map(Use, outputs)))


def test_a_program_goes_to_json_and_runs_in_a_process_that_has_no_sympy(program, run_script, tmp_path):
    (tmp_path / "program.json").write_text(text := to_json(program))
    assert to_json(from_json(text, Program)) == text
    args = arguments(9)
    torch.save((args, eager(*args)), tmp_path / "data.pt")
    script = f"""
        import pathlib, sys, torch
        from fuser.runtime.python.executor import Executor
        from fuser.runtime.program.records import Program
        from fuser.runtime.python.saving import from_json

        folder = pathlib.Path({str(tmp_path)!r})
        args, want = torch.load(folder / "data.pt")
        got = Executor(from_json((folder / "program.json").read_text(), Program))(*args)
        print({{"sympy", "fuser.graph", "fuser.symbolic", "triton", "torch._dynamo"}} & sys.modules.keys())
        torch.save(got, folder / "got.pt")
    """
    assert run_script(script) == "set()\n"
    assert_close(torch.load(tmp_path / "got.pt"), eager(*args))


@pytest.mark.parametrize(
    "value",
    [-0.0, math.nan, 1 - 2j, [1, (2, None)], {"a": True}, torch.bfloat16, torch.channels_last, torch.device("cuda:1")],
    ids=repr,
)
def test_constants_come_back_from_json_as_they_were(value):
    program = from_json(to_json(Program((), (), (), {}, {}, (), (value,))), Program)
    assert repr(Executor(program)()[0]) == repr(value)


@pytest.mark.parametrize(
    "tensor",
    [torch.randn(2, 3).T, torch.tensor(True), torch.empty(0, 2), torch.randn(6).bfloat16()[1::2]],
    ids=["transposed", "0-d", "empty", "sliced"],
)
def test_tensors_come_back_from_json_with_their_strides(tensor):
    restored = from_json(to_json(Program((), (), (), {"t0": tensor}, {}, (), ())), Program).constants["t0"]
    assert_close(restored, tensor, rtol=0, atol=0, check_stride=True)


def test_what_json_cannot_hold_is_refused():
    with pytest.raises(UnsupportedError, match="holds a Generator"):
        to_json(Program((), (), (), {"t0": torch.Generator()}, {}, (), ()))


def test_each_value_is_freed_after_its_last_use(monkeypatch):
    made, alive = [], []

    def op(*tensors):
        alive.append([number for number, each in enumerate(made) if each() is not None])
        made.append(weakref.ref(result := sum(tensors)))
        return result

    monkeypatch.setattr("fuser.runtime.python.printing.instructions.find_op", lambda name: op)
    t0, t1, t3 = Use("t0"), Use("t1"), Use("t3")
    steps = ("t1", "op", (t0,)), ("t2", "op", (t1,)), ("t3", "op", (t1,)), ("t4", "op", (t3,))
    args = [torch.ones(2)]
    made.append(weakref.ref(args[0]))
    Executor(calls(*steps, outputs=["t4"])).consume(args)
    assert alive == [[0], [1], [1], [3]]


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (torch.zeros(4, 3, dtype=torch.float16), "has dtype torch.float16; expected torch.float32"),
        (torch.zeros(4, 3, device="meta"), "is on meta; expected cpu"),
        (torch.zeros(4, 2), r"has shape \[4, 2\]; expected \[4, 3\]"),
        (torch.zeros(12), r"has shape \[12\]; expected 2 dimensions"),
        (torch.zeros(4, 3).to_sparse(), "has layout torch.sparse_coo"),
        (1.5, "is a float; expected a tensor"),
    ],
    ids=["dtype", "device", "shape", "rank", "layout", "type"],
)
def test_a_wrong_input_is_named(program, weight, message):
    with pytest.raises(UsageError, match=f"argument 'weight' {message}"):
        Executor(program)(*arguments(5)[:2], weight)


def test_a_wrong_number_of_inputs_lists_them(program):
    with pytest.raises(UsageError, match=r"takes 3 arguments \(.*x, weight\), but was given 1"):
        Executor(program)(5)


def test_an_input_with_other_strides_is_copied(program):
    args = 6, torch.randn(4, 6).T, torch.randn(4, 6)[:, ::2]
    assert_close(Executor(program)(*args), eager(*args))


def test_an_ops_error_gains_the_users_line_and_a_missing_op_is_named():
    with pytest.raises(RuntimeError, match=r"while fuser ran aten.mm.default, from model.py:7"):
        Executor(calls(("t1", "aten.mm.default", (Use("t0"), Use("t0"))), outputs=["t1"]))(torch.ones(2, 3))
    with pytest.raises(UnsupportedError, match=r"torch.ops.absent.op.default; import the library"):
        Executor(calls(("t1", "absent.op.default", ()), outputs=[]))


def test_many_threads_call_one_program(program):
    run, batches = Executor(program), [arguments(rows) for rows in range(2, 600, 7)]
    with ThreadPoolExecutor(8) as pool:
        got = list(pool.map(lambda args: run(*args), batches))
    assert all(all(map(torch.equal, each, run(*args))) for each, args in zip(got, batches))
    assert_close(got[0], eager(*batches[0]))


def test_a_feed_passes_a_fitting_input_as_it_is_and_writes_a_copy_back():
    def fn(total, x):
        return total.add_(x).T

    (compilation,) = fuser.explain(fn, (torch.zeros(2, 3), torch.ones(2, 3)), dynamic=False).compilations
    for total in (torch.zeros(2, 3), torch.zeros(3, 2).T):
        Executor(compilation.program)(total, torch.ones(2, 3))
        assert total.tolist() == [[1] * 3] * 2
    x = torch.ones(2, 3)
    assert fuser.build("graph(x: f32[m, n]):\n return x")(x) is x


@pytest.mark.cuda
def test_a_feed_moves_an_input_to_the_programs_device():
    program = fuser.build("graph(x: f32[n], y: f32[n]):\n z = add(x, y)\n return z")
    assert_close(program(torch.ones(3, device="cuda"), torch.ones(3)), torch.full((3,), 2.0, device="cuda"))


def test_an_embedding_has_a_sparse_gradient(fresh_dynamo):
    table, tokens = torch.randn(10, 4, requires_grad=True), torch.tensor([1, 2, 2])

    def fn(tokens):
        return torch.nn.functional.embedding(tokens, table, sparse=True).tanh().sum()

    (got,), (want,) = (torch.autograd.grad(each(tokens), table) for each in (fuser.compile(fn, dynamic=False), fn))
    assert_close(got, want)
