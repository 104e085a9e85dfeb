"""Each of the loop verifier's rules can fail, and shows the statement that breaks it."""

import pytest
import torch

from fuser.groups.buffer import Buffer
from fuser.loops.builder import NestBuilder
from fuser.loops.expressions import Dot, Extent, HalfOfTile, Lane, Literal, Matrix, Primitive, Read, TileAxis
from fuser.loops.ir import Let, LoopKind
from fuser.loops.verify import verify_nest
from fuser.runtime.errors import CompilerError

DATA, LANES = Buffer("in0", torch.float32), TileAxis("x", 8)
ZERO = Literal(0.0, torch.float32)


def a_sum(build):
    total = build.variable("total", ZERO, frozenset([LANES]))
    with build.loop("start", 0, 64, 8) as start, build.each_lane(LANES, 0, 8) as lane:
        build.assign(total, total + build.read(DATA, start + lane))
    build.write(DATA, Extent(0), build.fold("sum", total, total.tile))


def used_after_its_loop(build):
    with build.loop("i", 0, 4) as i:
        value = build.let("value", build.read(DATA, i))
    build.write(DATA, Extent(0), value)


def assigned_though_constant(build):
    build.assign(build.let("value", ZERO), ZERO)


def defined_twice(build):
    build.add(Let(build.let("value", ZERO), ZERO))


def tile_into_a_scalar(build):
    build.assign(build.variable("total", ZERO), build.read(DATA, Lane(LANES)))


def carried_across_vector_lanes(build):
    total = build.variable("total", ZERO)
    with build.each_lane(LANES, 0, 8) as lane:
        build.assign(total, total + build.read(DATA, lane))


def folded_inside_its_lanes(build):
    with build.each_lane(LANES, 0, 8) as lane:
        build.fold("sum", build.read(DATA, lane), lane.tile)


def mixed_types(build):
    build.let("value", Primitive("add", (ZERO, Literal(0.0, torch.float64))))


def stored_as_another_type(build):
    build.write(DATA, Extent(0), Literal(0.0, torch.float64))


def branch_on_a_tile(build):
    with build.when(Lane(LANES) < 3):
        build.let("value", ZERO)


def bound_from_a_tile(build):
    with build.loop("i", 0, Lane(LANES)):
        build.let("value", ZERO)


def parallel_inside_serial(build):
    with build.loop("i", 0, 2), build.loop("program", 0, 2, kind=LoopKind.PARALLEL):
        build.let("value", ZERO)


def two_axes_in_one_dimension(build):
    build.let("value", Lane(LANES) + Lane(TileAxis("y", 8)))


def read_that_is_not_listed(build):
    build.let("value", Read(DATA, Extent(0)))


def scratch_after_its_block(build):
    with build.scratch("tile", torch.float32, 8, on_stack=True) as tile:
        build.write(tile, Extent(0), ZERO)
    build.let("value", build.read(tile, Extent(0)))


def product_of_unequal_depths(build):
    down, across = TileAxis("row", 16, 0, rank=2), TileAxis("column", 32, 1, rank=2)
    matrix = Matrix(ZERO, frozenset([down]), frozenset([across]))
    build.let("value", Dot(matrix, matrix, down, across))


def half_of_another_width(build):
    build.let("value", HalfOfTile(Lane(LANES), LANES, TileAxis("x", 2), is_second=False))


def axes_of_two_ranks(build):
    build.let("value", Lane(LANES) + Lane(TileAxis("y", 8, 1, rank=3)))


def nest_of(write):
    write(build := NestBuilder({}))
    return build.finish(write.__name__)


def test_a_well_formed_nest_passes_and_knows_what_its_loop_carries():
    verify_nest(nest := nest_of(a_sum))
    assert [variable.name for variable in nest.body[1].carried] == ["total"]


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (used_after_its_loop, r"in `in0\[0\] <- value`, value is not in scope"),
        (assigned_though_constant, "value is not a variable"),
        (defined_twice, "value is defined twice"),
        (tile_into_a_scalar, "lanes that total lacks"),
        (carried_across_vector_lanes, "not independent"),
        (folded_inside_its_lanes, "only one is at hand"),
        (mixed_types, "their types differ"),
        (stored_as_another_type, "not that of in0"),
        (branch_on_a_tile, "not a single truth value"),
        (bound_from_a_tile, "not a single index"),
        (parallel_inside_serial, "parallel loop lies inside"),
        (two_axes_in_one_dimension, "dimension of their own"),
        (read_that_is_not_listed, "in0 is neither listed"),
        (scratch_after_its_block, "tile is neither listed"),
        (product_of_unequal_depths, "operands and result do not agree"),
        (half_of_another_width, "x is not half of"),
        (axes_of_two_ranks, "disagree on how many dimensions"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_named(write, message):
    with pytest.raises(CompilerError, match=message):
        verify_nest(nest_of(write))
