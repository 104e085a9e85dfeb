"""Plans: any order that one allows gives the same results, and the checker rejects one that has been damaged."""

import itertools
import random
from dataclasses import replace

import pytest
import torch
from fake_device import FakeDevice
from torch.testing import assert_close

import fuser
from fuser.runtime.errors import CompilerError
from fuser.runtime.plan.checker import check_plan
from fuser.runtime.plan.planner import plan_program
from fuser.runtime.plan.tasks import POOL, TO_DEVICE, TO_HOST, Mode
from fuser.runtime.program import records as p
from fuser.runtime.program.formula import evaluate
from fuser.runtime.program.values import FLOAT32, Device
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.printing.instructions import find_op
from fuser.runtime.python.support.conversions import to_torch
from fuser.runtime.python.support.stack import ProgramStack

CPU, CUDA = Device("cpu"), Device("cuda", 0)
KINDS = ("sin", "add", "mm", "mm", "mm", "view", "write", "write", "random", "copy", "push", "if", "while")


class RandomInstructions:
    """Over 3 x 3 tensors, with views, writes through them, random ops, a stack, nested blocks and hints."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), itertools.count(3)

    def tensor(self, strides=(3, 1)):
        return p.Tensor(f"t{next(self.numbers)}", FLOAT32, (3, 3), strides, CPU, 36)

    def call(self, op, *args, kind=p.Call, **fields):
        hints = p.Hints(self.random.choice(["", "", "compute", "left", "right"]), 0, self.random.choice([0, 0, 1, -1]))
        fields = {"results": (p.Result((), self.tensor().name, 36),), "kwargs": {}, "ordered": False} | fields
        return kind(f"aten.{op}", args, line="", hints=hints, **fields)

    def steps(self, a, b, names, depth):
        """The last of them makes a tensor."""
        match self.random.choice(KINDS[: len(KINDS) - depth]):
            case "sin":
                return [self.call("sin.default", a, contained=True)]
            case "add":
                return [self.call("add.Tensor", a, b)]
            case "mm":
                out = self.tensor()
                return [self.call("mm.out", a, b, kwargs={"out": p.Use(out.name)}, results=(), out=out, contained=True)]
            case "view":
                return [p.View(self.tensor((1, 3)), a.formula, 0)]
            case "write":
                return [self.call("tanh_.default", a, writes=(a.formula,), base=a.formula)]
            case "random":
                return [self.call("rand.default", [3, 3], ordered=True)]
            case "copy":
                return [self.call("clone.default", a, kind=p.Copy, to_host=self.random.random() < 0.5)]
            case "push":
                made, popped = [self.call("sin.default", each, contained=True) for each in (a, b)], self.results()
                pushes = [p.Push("t2", (p.Use(each.results[0].name),), "") for each in made]
                return [*made, *pushes, p.Pop("t2", (2,), popped, ""), self.call("cos.default", p.Use(popped[0].name))]
            case "if":
                total = self.call("sum.default", a)
                sign = self.call("gt.Scalar", p.Use(total.results[0].name), 0)
                blocks = self.block(names, depth), self.block(names, depth)
                return [total, sign, p.If(sign.results[0].name, *blocks, self.results(), "", CPU, True)]
        counter, carried = f"n{next(self.numbers)}", self.tensor().name
        test = p.Block((carried, counter), (), (), (p.Use(("<", counter, 2)),))
        body = self.block(names, depth, carried)
        body = replace(
            body, parameters=(carried, counter, *body.parameters), outputs=(*body.outputs, p.Use(("+", counter, 1)))
        )
        return [p.While((a, 0), test, body, self.results(), "")]

    def results(self):
        return (p.Result((0,), self.tensor().name, 36),)

    def instructions(self, names, count, depth):
        made = []
        for _ in range(count):
            a, b = (p.Use(self.random.choice(names[-6:])) for _ in range(2))
            made += self.steps(a, b, names, depth)
            last = made[-1]
            names.append((getattr(last, "out", None) or getattr(last, "result", None) or last.results[0]).name)
        return made

    def block(self, outer, depth, *carried):
        captured = ("t2", *outer[-3:])
        made = self.instructions(names := [*outer[-3:], *carried], 4, depth + 1)
        copy = self.call("tanh.default", p.Use(names[-1]))
        return p.Block(captured, tuple(map(p.Use, captured)), (*made, copy), (p.Use(copy.results[0].name),))

    def program(self):
        made = self.instructions(names := ["t0", "t1"], 16, 0)
        outputs = *map(p.Use, self.random.sample(names, 3)), p.Use("t2")
        inputs = p.Input("t0", "x", None), p.Input("t1", "y", None)
        return p.Program(inputs, (), (), {}, {}, (p.NewStack("t2"), *made), outputs)


def interpret(instructions, outputs, values):
    """One at a time, as written, with new memory for each result."""

    def read(item):
        if isinstance(item, tuple | list):
            return list(map(read, item))
        return evaluate(item.formula, values) if isinstance(item, p.Use) else item

    def enter(block, *carried):
        return interpret(
            block.instructions, block.outputs, dict(zip(block.parameters, [*carried, *read(block.captured)]))
        )

    for each in instructions:
        match each:
            case p.Call(op, args, out=out):
                values[(out or each.results[0]).name] = find_op(op)(*read(args))
            case p.View(result, base):
                values[result.name] = values[base].as_strided(result.shape, result.strides)
            case p.NewStack(name):
                values[name] = ProgramStack()
            case p.Push(stack, pushed):
                values[stack].entries.append(tuple(read(pushed)))
            case p.Pop(stack, _, (result,)):
                (values[result.name],) = values[stack].entries.pop()
            case p.If(condition, then, otherwise, (result,)):
                (values[result.name],) = enter(then if values[condition] else otherwise)
            case p.While(initial, test, body, (result,)):
                carried = read(initial)
                while enter(test, *carried)[0]:
                    carried = enter(body, *carried)
                values[result.name] = carried[0]
    return read(outputs)


def outcome(run, seed):
    """The results, the stack, and what became of the inputs, of which the second is at times the first."""
    torch.manual_seed(seed)
    x = torch.randn(3, 3)
    y = x if seed % 3 == 0 else torch.randn(3, 3)
    *results, stack = run(x, y)
    return results, stack.entries, x, y


def in_order(program, order):
    return replace(program, settings=p.Settings(order))


def agrees_everywhere(program, run_on, want, seed):
    for order in ("trace", "dependency"):
        assert_close(run_on(Executor(in_order(program, order))), want, rtol=0, atol=0, equal_nan=True)
        device = FakeDevice(seed)
        executor = device.executor(in_order(program, order))
        for _ in range(2):
            got = run_on(lambda *args: device.call(executor, *args))  # noqa: B023
            assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.slow)], ids=str)
def test_random_instructions_give_one_result_in_any_order(seeds):
    for seed in seeds:
        made = RandomInstructions(seed).program()
        want = outcome(lambda x, y: interpret(made.instructions, made.outputs, {"t0": x, "t1": y}), seed)  # noqa: B023
        agrees_everywhere(made, lambda run: outcome(run, seed), want, seed)  # noqa: B023


def random_graph(ops, seed, x, w):
    """The same calls build a graph and run in eager."""
    rng, values = random.Random(seed), [x]

    def step(a, b):
        with ops.hints(stream=rng.choice(["", "left", "right"]), priority=rng.choice([0, 1])):
            match rng.choice(["mm", "mm", "tanh", "add", "softmax", "cond"]):
                case "mm":
                    return ops.mm(a, w)
                case "tanh":
                    return ops.tanh(ops.mm(a, w))
                case "add":
                    return ops.mm(a + b, w)
                case "softmax":
                    return ops.mm(ops.softmax(a, -1), w)
        return ops.cond(a.shape[0] > 3, lambda: ops.tanh(a), lambda: ops.mm(b, w))

    for _ in range(14):
        values.append(step(rng.choice(values[-3:]), rng.choice(values)))
    return values[-1], values[-4]


class Eager:
    mm, tanh, softmax, hints = torch.mm, torch.tanh, torch.softmax, fuser.Builder().hints

    def cond(condition, then, otherwise):
        return then() if condition else otherwise()


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 40), marks=pytest.mark.slow)], ids=str)
def test_random_graphs_give_one_result_in_any_order(seeds):
    for seed in seeds:
        g = fuser.Builder()
        built = fuser.build(g.finish(random_graph(g, seed, g.input("x", ["n", 8]), g.input("w", [8, 8]))))
        x, w = torch.randn(2 + seed % 4, 8), torch.randn(8, 8) / 3
        assert_close(want := built(x, w), random_graph(Eager, seed, x, w))
        (executor,) = built._executors.values()
        agrees_everywhere(executor.program, lambda run: run(x, w), list(want), seed)  # noqa: B023


def test_the_host_may_wait_for_a_copy_on_the_callers_own_stream():
    copy = p.Copy("aten.clone.default", (p.Use("t0"),), {}, (p.Result((), "t1"),), "", hints=p.Hints("compute"))
    block = p.Block((), (), (), ())
    made = p.Program(
        (p.Input("t0", "x", None),), (), (), {}, {}, (copy, p.If("t1", block, block, (), "")), (p.Use("t1"),)
    )
    device = FakeDevice()
    executor = device.executor(made)
    assert executor.plan.tasks[2].joins == (1,)
    assert device.call(executor, torch.tensor(True)) == [True]


def damaged(field):
    """Each plan of some random programs with one item of one task's `field` left out."""
    for seed in range(25):
        plan = plan_program(RandomInstructions(seed).program(), CPU)
        for task in plan.tasks:
            for item in (whole := getattr(task, field)):
                setattr(task, field, tuple(each for each in whole if each != item))
                yield plan, item
            setattr(task, field, whole)


def is_rejected(plan):
    try:
        check_plan(plan)
    except CompilerError:
        return True
    return False


def test_every_event_is_needed():
    """But for a stream's wait for the caller's, which lets a caller capture the program."""
    verdicts = [is_rejected(plan) for plan, event in damaged("waits") if event != 0]
    assert len(verdicts) > 100
    assert all(verdicts)


@pytest.mark.parametrize("field", ["frees", "shares"])
def test_the_checker_rejects_a_leak_and_memory_that_a_stream_may_lose(field):
    verdicts = [is_rejected(plan) for plan, _ in damaged(field)]
    assert sum(verdicts) > 100
    assert all(verdicts) or field == "shares"  # Two names for one tensor are both announced.


def test_the_checker_rejects_a_lifetime_that_is_cut_short():
    early = overwritten = 0
    for seed in range(25):
        plan = plan_program(RandomInstructions(seed).program(), None)
        for before, task in itertools.pairwise(plan.tasks):
            frees = before.frees, task.frees
            for name in set(task.frees) & set(task.access.uses):
                before.frees, task.frees = (*frees[0], name), tuple(set(frees[1]) - {name})
                with pytest.raises(CompilerError, match="which is not live"):
                    check_plan(plan)
                early += 1
            before.frees, task.frees = frees
            for tensor in task.access.allocates:
                takes, task.takes = task.takes, {tensor.name: task.access.reads[0]}
                overwritten += 1
                assert is_rejected(plan)
                task.takes = takes
    assert min(early, overwritten) > 50


def test_the_fake_device_shows_a_missing_event(monkeypatch):
    monkeypatch.setattr("fake_device.Stream.wait_event", lambda self, event: None)
    with pytest.raises(AssertionError, match="not equal"):
        for seed in range(40):
            made, device = RandomInstructions(seed).program(), FakeDevice(seed)
            executor = device.executor(made)

            def run(*args):
                with device:  # noqa: B023
                    results = executor(*args)  # noqa: B023
                for stream in device.streams.values():  # noqa: B023
                    device.work_until(stream.record_event())  # noqa: B023
                return results

            assert_close(outcome(run, seed), outcome(Executor(made), seed), rtol=0, atol=0, equal_nan=True)


def chain(*steps, outputs):
    """Each step is (operands, bytes, hints), and step `i` makes "t{i + 1}"."""
    calls = (
        p.Call(
            "aten.add.Tensor",
            tuple(map(p.Use, args)),
            {},
            (p.Result((), f"t{i + 1}", size),),
            "",
            ordered=False,
            hints=hints,
        )
        for i, (args, size, hints) in enumerate(steps)
    )
    return p.Program((p.Input("t0", "x", None),), (), (), {}, {}, tuple(calls), tuple(map(p.Use, outputs)))


def order_of(program):
    return [task.number for task in plan_program(program, None).tasks[1:-1]]


def test_dependency_order_follows_priority_and_then_keeps_memory_low():
    large, small = (["t0", "t0"], 1000, p.NO_HINTS), lambda name: ([name, name], 4, p.NO_HINTS)
    program = chain(large, large, small("t1"), small("t2"), outputs=["t3", "t4"])
    assert (order_of(program), order_of(in_order(program, "trace"))) == ([1, 3, 2, 4], [1, 2, 3, 4])
    assert order_of(chain(large, (["t0", "t0"], 1000, p.Hints(priority=1)), outputs=["t1", "t2"])) == [2, 1]


def test_copies_get_streams_and_large_host_work_a_thread():
    def fn(x, table, w):
        looked_up = table.logcumsumexp(-1).to("cuda", non_blocking=True)
        y = (x @ w).relu() @ w
        return y + looked_up, y.cpu().exp()

    with torch._subclasses.FakeTensorMode():
        x, w = torch.empty(512, 512, device=to_torch(CUDA)), torch.empty(512, 512, device=to_torch(CUDA))
        (compilation,) = fuser.explain(fn, (x, torch.empty(512, 512), w), target="sm_90", dynamic=False).compilations
    check_plan(plan := plan_program(compilation.program, CUDA))
    copies = {task.lane: task.mode for task in plan.tasks if isinstance(task.instruction, p.Copy)}
    assert copies == {TO_DEVICE: Mode.ASYNC, TO_HOST: Mode.SYNC}
    first, *_, last = (task for task in plan.tasks if task.lane == POOL)
    between = plan.tasks[plan.tasks.index(first) : next(i for i, t in enumerate(plan.tasks) if first.number in t.joins)]
    assert any(task.mode is Mode.ASYNC for task in between)
    assert last.number in plan.tasks[-1].joins
