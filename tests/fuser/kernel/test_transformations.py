"""The kernel's transformations, each beside the nearest kernel that it must leave alone."""

from dataclasses import replace

from kernel_text import kernel

from fuser.kernel import ir, regrouping, sweeps, tiling
from fuser.kernel.online import fold_dependent_reductions
from fuser.kernel.stretches import cuts_along, stretches_of


def extents(lowered):
    return [("r" if axis in lowered.reduced else "") + str(axis.extent) for axis in lowered.axes]


def test_a_softmax_takes_three_sweeps_and_two_once_it_is_online():
    softmax = kernel("x: f32[4, 500]", "y = softmax(x)", "return y")
    assert [len(sweeps.sweeps_of(each)) for each in (softmax, fold_dependent_reductions(softmax))] == [3, 2]


def test_exponentials_around_another_centre_are_not_an_online_softmax():
    text = "m = amin(x, axes=[1], keepdim=True)", "d = sub(x, m)", "e = exp(d)", "y = sum(e, axes=[1])", "return y"
    assert len(sweeps.sweeps_of(fold_dependent_reductions(kernel("x: f32[4, 500]", *text)))) == 2


def test_a_split_needs_a_closing_launch_only_if_its_last_sweep_reduces():
    total, softmax = (kernel("x: f32[4, 500]", f"y = {op}", "return y") for op in ("sum(x, axes=[1])", "softmax(x)"))
    assert [(bool(phase.running), phase.closes) for phase in sweeps.phases_of(total)] == [(True, False), (False, True)]
    assert [phase.closes for phase in sweeps.phases_of(softmax)] == [False, False, True]


def centred(shape):
    return kernel(f"x: f32[{shape}]", "m = mean(x, axes=[0, 2], keepdim=True)", "y = sub(x, m)", "return y")


def test_interleaved_rows_become_columns_then_a_small_sum_then_columns():
    groups = centred("900, 32, 10")
    parts = regrouping.sweep_by_sweep(groups, regrouping.interleaved_axes(groups))
    assert list(map(extents, parts)) == [["r900", "320"], ["32", "r10"], ["r900", "32", "10"]]
    assert extents(tiling.join_for_vectors(parts[-1], 8)) == ["r900", "320"]
    assert tiling.join_for_vectors(parts[-1], 2) is parts[-1]


def test_rows_in_long_runs_are_not_interleaved():
    assert not regrouping.interleaved_axes(centred("900, 32, 100"))


def test_samples_are_summed_last_only_if_something_is_read_for_each():
    def scaled(scale):
        return kernel(f"x: f32[4, 900, 64], s: f32[{scale}]", "p = mul(x, s)", "y = sum(p, axes=[0, 1])", "return y")

    assert [axis.extent for axis in regrouping.batch_axes(scaled("4, 1, 64"))] == [4]
    assert not regrouping.batch_axes(scaled("1, 900, 64"))


def test_each_stretch_of_a_concatenation_reads_one_piece_with_no_mask():
    joined = kernel("x: f32[4, 37], y: f32[4, 11]", "z = cat([x, y], axis=1)", "w = exp(z)", "return w")
    assert [cuts_along(joined, axis) for axis in joined.axes] == [[], [37]]
    stretches = stretches_of(joined, joined.axes[-1], [37])
    loads = [[(op.buffer.name, op.args) for op in each.body if isinstance(op, ir.Load)] for each in stretches]
    assert loads == [[("in0", ())], [("in1", ())]]


def test_the_parts_of_a_crossing_kernel_are_regrouped_through_workspaces_of_their_own():
    def workspaces(derivation):
        groups = replace(centred("900, 32, 10"), derivation=derivation)
        parts = regrouping.sweep_by_sweep(groups, regrouping.interleaved_axes(groups))
        assert not any(map(regrouping.can_regroup, parts))
        return {buffer.name for buffer in parts[-1].elements if buffer.workspace}

    along, across = workspaces(ir.Derivation.ALONG_ROWS), workspaces(ir.Derivation.ACROSS_ROWS)
    assert along and along.isdisjoint(across)
