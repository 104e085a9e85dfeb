"""Arenas: no two live tensors overlap at any size, and the checker rejects a layout that has been damaged."""

import itertools
import random
from dataclasses import replace

import pytest

from fuser.runtime.errors import CompilerError
from fuser.runtime.plan.arena_checker import check_arenas
from fuser.runtime.plan.arenas import Arena, Tenant, plan_arenas
from fuser.runtime.plan.planner import plan_program
from fuser.runtime.program import records as p
from fuser.runtime.program.formula import evaluate
from fuser.runtime.program.values import FLOAT32, HOST

KERNELS = {"k": p.Kernel("k", (), HOST, p.Variant(()))}


def tensor(name, size):
    return p.Tensor(name, FLOAT32, (size,), (1,), HOST, 4 * evaluate(size, {"n0": 64, "n1": 16, "n2": 64}))


def launch(name, size, *operands, over=""):
    return p.Launch("k", (*operands, name), (tensor(name, size),), "", in_place=((name, over),) if over else ())


def planned(instructions, *outputs):
    inputs = tuple(p.Input(name, name, None) for name in ("t0", "n0", "n1"))
    program = p.Program(
        inputs, (), (), {}, KERNELS, tuple(instructions), tuple(map(p.Use, outputs)), p.Settings("trace")
    )
    check_arenas(plan := plan_arenas(plan_program(program, None)))
    return plan


def ranges(arena, **sizes):
    """Of elements, as the executor would lay them out."""
    found = {}
    for each, above in arena.places:
        start = max((found[name].stop for name in above), default=0)
        found[each.name] = range(start, start + evaluate(each.shape[0], sizes))
    return found


def random_instructions(seed):
    choose, names, instructions = random.Random(seed), ["t0"], []
    for name in (f"t{number}" for number in range(1, 40)):
        operands = choose.sample(names[-6:], min(len(names), 2))
        size = choose.choice([16, 256, "n0", "n1", ("*", "n0", "n1")])
        is_a_view = choose.random() < 0.2
        instructions.append(p.View(tensor(name, 1), operands[0], 0) if is_a_view else launch(name, size, *operands))
        names.append(name)
    return instructions


@pytest.mark.parametrize("seed", range(10))
def test_live_tensors_are_apart_at_any_size_and_every_constraint_is_needed(seed):
    plan = planned(instructions := random_instructions(seed), "t39")
    ((number, arena),) = plan.arenas.items()
    roots, uses = {}, {}
    for position, each in enumerate(instructions):
        if isinstance(each, p.View):
            roots[each.result.name] = roots.get(each.base, each.base)
        for name in (each.base,) if isinstance(each, p.View) else each.arguments:
            uses.setdefault(roots.get(name, name), []).append(position)
    for n0, n1 in [(64, 16), (1, 1000), (1000, 1), (0, 3)]:
        for (a, first), (b, second) in itertools.combinations(ranges(arena, n0=n0, n1=n1).items(), 2):
            live_together = uses[a][0] <= uses[b][-1] and uses[b][0] <= uses[a][-1]
            assert not (live_together and max(first.start, second.start) < min(first.stop, second.stop))
    for position, (each, above) in enumerate(arena.places):
        for dropped in above:
            places = list(arena.places)
            places[position] = Tenant(each, tuple(name for name in above if name != dropped))
            with pytest.raises(CompilerError, match="has been given to another"):
                check_arenas(replace(plan, arenas={number: arena._replace(places=tuple(places))}))


def test_a_chain_takes_the_memory_of_two_links():
    (arena,) = planned([launch(f"t{i + 1}", "n0", f"t{i}") for i in range(20)], "t20").arenas.values()
    assert max(each.stop for each in ranges(arena, n0=1000).values()) == 2000
    assert [each.name for each in arena.leaving] == ["t20"]


def test_a_result_overwrites_only_an_operand_that_is_dead():
    start = [launch("t1", 16, "t0"), launch("t2", 16, "t1", over="t1")]
    dead, alive = (planned([*start, launch("t3", 16, "t2", *more)], "t3") for more in ([], ["t1"]))
    assert (dead.overwrites, alive.overwrites) == ({"t2": "t1"}, {})
    with pytest.raises(CompilerError, match="needs t1"):
        check_arenas(replace(alive, overwrites={"t2": "t1"}))


def test_a_size_from_data_starts_another_arena_and_an_output_is_in_none():
    item = p.Call("aten._local_scalar_dense.default", (p.Use("t1"),), {}, (p.Result((), "n2"),), "", contained=True)
    plan = planned([launch("t1", 1, "t0"), item, launch("t2", "n2", "t0"), launch("t3", "n0", "t2")], "t3")
    (early, first), (late, second) = plan.arenas.items()
    assert [[each.tensor.name for each in arena.places] for arena in (first, second)] == [["t1"], ["t2"]]
    with pytest.raises(CompilerError, match="before its size is known"):
        check_arenas(replace(plan, arenas={early: second}))
    inside = Arena((*first.places, Tenant(first.leaving[0], ("t1",))), ())
    with pytest.raises(CompilerError, match="returns t3"):
        check_arenas(replace(plan, arenas={early: inside, late: second}))
