"""Branches, loops, stacks and effects, from the Builder and from text."""

import gc
import runpy
import signal
import weakref

import pytest
import torch
from torch.testing import assert_close

import fuser
from fuser.runtime.program.records import Call, If, Program, While, walk
from fuser.runtime.python.executor import Executor
from fuser.runtime.python.saving import from_json, to_json

NESTED = """version 1
graph(x: f32[m, n], steps: int, tape: stack):
  scale = exp(x) @ stream="side", stream_priority=-1, priority=2
  count, rows = while (i = 0, all = x varying [0]):
    yield (i < steps) & (size(all, 0) <= 20)
  do:
    piece = if (i % 2) == 0:
      doubled = mul(scale, 2)
      yield doubled
    else:
      first = slice(all, 0, 0, 1)
      yield first
    push(tape, i, [piece])
    longer = concat([all, piece], 0)
    yield i + 1, longer
  last, top = pop(tape, int, [f32[none, n]])
  return count, rows, last, top
"""


def nested(x, steps):
    rows, i = x, 0
    while i < steps and len(rows) <= 20:
        piece = x.exp() * 2 if i % 2 == 0 else rows[:1]
        rows, i = torch.cat([rows, piece]), i + 1
    return i, rows, i - 1, piece


def program_of(built):
    (executor,) = built._executors.values()
    return executor.program


def new_stack():
    g = fuser.Builder()
    return fuser.build(g.finish(g.new_stack()))()


@pytest.fixture(scope="module")
def built():
    return fuser.build(NESTED)


def test_blocks_nest_capture_and_change_sizes(built):
    for rows, steps in ((2, 4), (1, 1), (7, 100)):
        x, tape = torch.randn(rows, 3), new_stack()
        assert_close(built(x, steps, tape), want := nested(x, steps))
        assert len(tape) == want[0] - 1
    assert not any(each.synchronises for each in walk(program_of(built).instructions) if isinstance(each, If | While))


def test_text_with_blocks_prints_back_however_it_is_typed():
    graph = fuser.parse(NESTED)
    assert [line.partition("  #")[0] for line in str(graph).splitlines()] == NESTED.splitlines()
    retyped = (
        NESTED.replace("\n  ", "\r\n").replace("yield", "YIELD").replace("else:", "\nElse :").replace("do:", "Do:")
    )
    assert fuser.parse(retyped.replace("(i < steps) & (size(all, 0) <= 20)", "i<steps & size(all,0)<=20")) == graph


def test_a_program_with_blocks_goes_to_json_and_back(built):
    x = torch.randn(2, 3)
    assert_close(Executor(from_json(to_json(program_of(built)), Program))(x, 3, new_stack()), list(nested(x, 3)))


def test_a_pop_from_an_empty_stack_names_the_line_and_leaves_the_program_usable(built):
    x = torch.randn(2, 3)
    with pytest.raises(IndexError, match=r"(?s)empty stack.*line 16: last, top = pop") as error:
        built(x, 0, new_stack())
    assert isinstance(error.value, fuser.UsageError)
    with pytest.raises(fuser.UsageError, match="argument 'tape' is a list; expected a stack"):
        built(x, 1, [])
    assert_close(built(x, 1, new_stack()), nested(x, 1))


def test_a_loop_is_differentiated_through_a_stack(checkout, capsys):
    runpy.run_path(str(checkout / "examples/loop_gradient.py"))
    assert "match autograd's" in capsys.readouterr().out


def test_what_is_pushed_lives_unchanged_until_it_is_popped_and_is_checked_then():
    g = fuser.Builder()
    x, tape = g.input("x", [4, 3]), g.new_stack()
    g.push(tape, [y := x @ g.t(x), g.t(x)], 1.5)
    forward = fuser.build(g.finish(g.index_fill(y, 0, g.tensor([1]), 0.0), tape))

    def popper(*types):
        g = fuser.Builder()
        types = [g.tensor_type(*each) for each in types]
        (a, b), scale = g.pop(g.stack_input("tape"), types, float)
        return fuser.build(g.finish(a @ g.t(b) * scale))

    x = torch.randn(4, 3)
    _, tape = forward(x)
    pushed = weakref.ref(tape.entries[0][0][0])
    with pytest.raises(fuser.UsageError, match=r"top of the stack is \[\[2-d tensor, 2-d tensor\], float\]; expected"):
        popper(([4],), ([3, 4],))(tape)
    assert pushed() is not None
    assert_close(popper(([4, 4],), ([None, 4],))(tape), x @ x.T @ x * 1.5)
    assert pushed() is None
    with pytest.raises(fuser.UsageError, match=r"has dtype torch\.float32; expected torch\.float64"):
        popper(([4, 4], torch.float64), ([3, 4], torch.float64))(forward(x)[1])


@pytest.mark.parametrize("pushes", [False, True])
def test_a_loop_writes_a_carried_cache_in_place_unless_it_is_pushed(pushes):
    g = fuser.Builder()
    cache, tape = g.input("cache", [5, 2]), g.new_stack()

    def step(i, cache):
        if pushes:
            g.push(tape, cache)
        return i + 1, g.index_copy(cache, 0, g.tensor([i]), g.full([1, 2], i, dtype=torch.float32))

    program = fuser.build(g.finish(g.while_loop(lambda i, _: i < 5, step, (0, cache))[1], tape))
    filled, tape = program(given := torch.full((5, 2), -1.0))
    assert (filled[:, 0].tolist(), given.max().item()) == ([0, 1, 2, 3, 4], -1)
    assert [(entry >= 0).sum().item() for (entry,) in tape.entries] == [0, 2, 4, 6, 8] * pushes
    (loop,) = (each for each in program_of(program).instructions if isinstance(each, While))
    assert loop.owns == (() if pushes else (1,))


def test_results_of_blocks_are_new_memory_and_what_a_block_learns_stays_in_it():
    g = fuser.Builder()
    x, y, flag = g.input("x", ["n"]), g.input("y", ["m"]), g.input("flag", [], torch.bool)
    a, b = g.cond(flag, lambda: (x, x), lambda: (g.sum(g.stack([x, y]), axes=[0]), y))
    program = fuser.build(g.finish(a, b, *g.while_loop(lambda _: False, lambda h: h + 1, (x,))))
    x, y = torch.randn(3), torch.randn(5)
    assert_close(got := program(x, y, torch.tensor(True)), (x, x, x))
    assert len({each.data_ptr() for each in (x, *got)}) == 4
    assert_close(program(x, y[:3], torch.tensor(False))[:2], (x + y[:3], y[:3]))
    with pytest.raises(fuser.UsageError, match="sizes 3 and 5"):
        program(x, y, torch.tensor(False))


def test_prints_and_checks_keep_their_order_and_their_text(capsys):
    g = fuser.Builder()
    x = g.input("x", ["n"])
    g.print('{:.1f} "of" {{{}}}\n', g.sum(x), x.shape[0])
    g.check(x.shape[0] > 1, "too short")
    with g.hints(priority=9):
        g.cond(g.all(x > 0), lambda: g.print("positive"), lambda: g.check(g.any(x > 0), "{all} negative"))
    program = fuser.build(str(g.finish(x)))
    program(torch.ones(2))
    assert capsys.readouterr().out == '2.0 "of" {2}\n\npositive\n'
    for x, message in ((torch.ones(1), "too short"), (-torch.ones(2), "{all} negative")):
        with pytest.raises(RuntimeError, match=message):
            program(x)
        assert "positive" not in capsys.readouterr().out


def test_an_error_in_a_block_names_each_line_around_it_and_holds_no_value(monkeypatch):
    program = fuser.build(
        """graph(x: f32[n, n]):
          y, = while (h = x):
            yield true
          do:
            product = mm(h, h)
            root = linalg_cholesky(product)
            yield root
          return y""",
        products="library",
    )
    x = torch.zeros(37, 37)
    with pytest.raises(torch.linalg.LinAlgError) as error:
        program(x)
    inner, outer = error.value.__notes__
    assert "aten.linalg_cholesky.default, from line 6: root" in inner
    assert "'while', from line 2" in outer
    assert [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (37, 37)] == [x]
    assert any(isinstance(each, Call) and each.out for each in walk(program_of(program).instructions))


def test_an_interrupt_stops_an_endless_loop():
    g = fuser.Builder()
    limit = g.scalar("limit", int)
    program = fuser.build(
        g.finish(g.while_loop(lambda i, h: i != limit, lambda i, h: (i + 1, h + 1), (0, g.zeros([2]))))
    )
    assert program(3)[1].tolist() == [3, 3]
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05, 1)  # again, should the first fall in a finaliser
        with pytest.raises(KeyboardInterrupt):
            program(-1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert program(2)[1].tolist() == [2, 2]


def escaped(g, x):
    inside = []
    g.cond(True, lambda: inside.append(x + 1), lambda: None)
    return inside[0] * 2


def endless_nesting(g, x):
    return g.cond(True, lambda: endless_nesting(g, x), lambda: x)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g, x: g.cond(x > 0, lambda: x, lambda: x), r"one boolean, but this is bool\[n, 3\]"),
        (lambda g, x: g.cond(g.sum(x), lambda: x, lambda: x), r"one boolean, but this is f32\[\]"),
        (lambda g, x: g.cond(x.shape[0], lambda: x, lambda: x), "one boolean, but this is int"),
        (lambda g, x: g.while_loop(lambda h: (True, True), lambda h: h, (x,)), "one boolean, but this is 2 values"),
        (lambda g, x: g.cond(True, lambda: x, lambda: x > 0), r"yields f32\[n, 3\], but the other bool\[n, 3\]"),
        (lambda g, x: g.cond(True, lambda: x, lambda: (x, x)), "yields 1 values, but the other 2"),
        (lambda g, x: g.while_loop(lambda i: True, lambda i: 0.5, (0,)), "carries int, but its body yields float"),
        (lambda g, x: g.while_loop(lambda h: True, lambda h: g.concat([h, h], 1), (x,)), "declare it as varying"),
        (lambda g, x: g.while_loop(lambda h: True, lambda h: h, (x,), {0: [2]}), r"cannot vary along \[2\]"),
        (lambda g, x: g.cond(True, g.new_stack, g.new_stack), "yields tensors and numbers"),
        (lambda g, x: g.cond(True, lambda: g.input("y", [1]), lambda: x), "cannot add an input inside"),
        (lambda g, x: x if x.shape[0] == 1 else None, "use the Builder's cond"),
        (lambda g, x: g.push(x, x), "must be a stack"),
        (lambda g, x: g.pop(g.new_stack(), x), "takes the type of each value"),
        (lambda g, x: g.print("{0.data}", x), "one '{}' for each value"),
        (lambda g, x: g.hints(stream="to host").__enter__(), "must be an identifier"),
        (escaped, "belongs to a block that has ended"),
        (endless_nesting, "64 deep at most"),
    ],
)
def test_a_mistake_is_named_and_the_builder_goes_on(mistake, message):
    g = fuser.Builder()
    x = g.input("x", ["n", 3])
    with pytest.raises(fuser.UsageError, match=message):
        mistake(g, x)
    assert fuser.build(g.finish(g.t(x)))(torch.ones(2, 3)).shape == (3, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    else:\n", "", "line 10, column 7: expected 'else', but found 'first'"),
        ("      yield doubled\n", "", "line 9, column 5: expected a statement or 'yield', but found 'else'"),
        ("(i < steps)", "(0 < i < steps)", "line 5, column 18: comparisons do not chain"),
        ("(i < steps)", "i", "line 5, column 11: & takes comparisons"),
        ("priority=2", "speed=2", "line 3, column 55: expected 'priority', but found 'speed'"),
        ("count, rows = while", "rows = while", "line 4, column 3: the loop gives 2 results here, but 1 are named"),
        ("last, top\n", "longer\n", "line 17, column 23: longer belongs to a block that has ended"),
    ],
)
def test_a_mistake_in_text_is_located(old, new, message):
    with pytest.raises(fuser.UsageError, match=message):
        fuser.parse(NESTED.replace(old, new))


def test_blocks_run_at_the_deepest_nesting():
    g = fuser.Builder()
    x = g.input("x", ["n"])

    def level(depth):
        return x + 1 if depth == 64 else g.cond(x.shape[0] > depth, lambda: level(depth + 1), lambda: x)

    program = fuser.build(str(g.finish(level(0))))
    assert [program(torch.zeros(n))[0].item() for n in (64, 63)] == [1, 0]


def test_what_a_condition_pushes_and_what_an_op_returns_of_its_operand_are_not_overwritten():
    g = fuser.Builder()
    tape, first, seven = g.new_stack(), g.tensor([0]), g.full([1], 7.0)

    def goes_on(i, carried):
        g.push(tape, carried)
        return i < 1

    g.while_loop(goes_on, lambda i, carried: (i + 1, g.index_copy(carried, 0, first, seven)), (0, g.zeros([2])))
    last, earlier = (g.pop(tape, g.tensor_type([2]))[0] for _ in range(2))
    y = g.exp(g.input("x", [2]))
    results = fuser.build(g.finish(last, earlier, g.atleast_1d(y), g.index_copy(y, 0, first, seven)))(torch.zeros(2))
    assert [each.tolist() for each in results] == [[7, 0], [0, 0], [1, 1], [7, 1]]
