"""Compare a kernel with its group, and do so for all that the compiler makes."""

import collections
import contextlib
import itertools
import math
import threading
from unittest import mock

import numpy as np

from fuser.kernel import ir, leaves
from fuser.kernel.verify import verify_kernel
from fuser.loops.verify import verify_nest
from fuser.runtime.program import formula
from fuser.targets.c.generator import CGenerator
from fuser.targets.triton.generator import TritonGenerator
from fuser.targets.triton.products.generator import DotGenerator
from fuser.targets.triton.schedules.tileable import NARROW
from index_checker.coded import as_decoded
from index_checker.reference import Reference, unravel
from index_checker.running import Run
from index_checker.sizing import legal_sizes

counts = collections.Counter()  # of kernels that were "checked", and of those for which there were "no sizes"


class WrongIndex(AssertionError):
    pass


def _place(offset, shape, strides):
    place = [np.int64(0)] * len(shape)
    for dim in sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: -strides[dim]):
        place[dim], offset = np.divmod(offset, strides[dim])
        assert np.all((place[dim] >= 0) & (place[dim] < shape[dim])), "it writes outside its result"
    assert not np.any(offset), "it writes between its result's elements"
    return tuple(place)


def _flat(*arrays):
    return [each.ravel() for each in np.broadcast_arrays(*arrays)]


def _check_store(run, reference, anchor, target, refs):
    kernel, shape = run.kernel, reference.shape(anchor.inputs[-1])
    written = sum(math.prod(run.extents[axis] for axis in kernel.varies[ref]) for ref in refs)
    summed = kernel.reduced | kernel.crossed | kernel.contracted
    written *= all(extent for axis, extent in run.extents.items() if axis not in summed)
    is_masked = any(type(kernel.body[ref]) is ir.Store and kernel.body[ref].args[1:] for ref in refs)
    if is_masked and written:  # It writes only the top of each sorted row.
        masks = (np.broadcast_to(run.values[kernel.body[ref].args[1]], run.shape) for ref in refs)
        written = math.prod(shape) if run.sampled else sum(int(each.sum()) for each in masks)
    assert written == math.prod(shape), f"it writes {written} elements of {math.prod(shape)}"
    for ref in (ref for ref in refs if run.values[ref] is not None and written):
        op, should_write = kernel.body[ref], np.True_
        if isinstance(op, ir.Scatter):
            offset, got, is_written, number = _flat(run.index(op.index), *(run.values[each] for each in op.args))
            place = unravel(number, shape)
            wanted, should_write = reference.scattered(anchor, place)
            assert np.all(is_written == should_write), "it scatters other elements"
            assert np.all((offset == wanted) | ~should_write), "it scatters to other places"
        else:
            offset, got, *mask = _flat(run.index(op.index), *(run.values[each] for each in op.args))
            offset, got = (each[mask[0] != 0] if mask else each for each in (offset, got))
            if not len(offset):
                continue
            place = _place(offset, shape, run.at(target.strides))
        wrong = (got != reference.value(anchor.inputs[-1], place)) & should_write
        assert not wrong.any(), (
            f"what it writes to {op.buffer.name}[{offset[wrong.argmax()]}] comes from other elements"
        )


def _check_at(group, kernel, at, bits, is_whole):
    extents = at(tuple(axis.extent for axis in kernel.axes))
    assert 0 in extents or min(extents, default=1) > 0, f"its loops have the extents {extents}"
    if min(extents, default=0) < 0:  # Beside an extent of 0, so nothing runs.
        return
    if any(at(op.count) > math.prod(at(axis.extent) for axis in kernel.reduced) for op in kernel.sorts.values()):
        return  # Tracing has ruled that out.
    trusts_indices = any(op.op == "gather" and op.attrs["failure"] is None for op in group.ops)
    run, reference = Run(kernel, at, bits, trusts_indices), Reference(group, at)
    for anchor in (op for op in group.ops if op.op in ("store", "assign")):
        if target := reference.arguments.get(anchor.inputs[0] if anchor.op == "assign" else anchor.result):
            refs = [ref for ref in kernel.effects if getattr(kernel.body[ref], "buffer", None) == target.buffer]
            if refs or is_whole:
                _check_store(run, reference, anchor, target, refs)


def check(group, kernel, times=2, accepts=lambda at: True, bits=64, is_whole=True):
    """At `times` sets of sizes that `accepts` allows. A kernel that is not whole leaves some results to another."""
    if kernel.is_alone:  # Only its schedule says which group writes what, or in what order the steps come.
        return
    tried = list(itertools.islice(legal_sizes(group, accepts), times))
    counts["checked" if tried else "no sizes"] += 1
    for at in tried:
        try:
            with np.errstate(over="ignore"):
                _check_at(group, kernel, at, bits, is_whole)
        except AssertionError as error:
            raise WrongIndex(f"with the sizes {at}, {error}\n{kernel}") from error


def _assumptions(ask):
    """What a schedule has assumed of its sizes. The rest of its bucket says only which schedule is fastest."""
    held = (each for each, answer in ask._answers.items() if answer and isinstance(each, tuple))
    parts = (part for each in held for part in (each[1:] if each[0] == "and" else [each]))
    # That a size is a multiple of something, that it fits 32 bits, or that it is 0.
    tests = [part for part in parts if part[2:] == (NARROW,) or (part[0] in ("==", "<=") and part[2:] == (0,))]
    return lambda at: all(formula.evaluate(each, at.values) for each in tests)


@contextlib.contextmanager
def watching():
    """Check each kernel once its axes are tidied and as each schedule has tiled it. Run the IRs' verifiers too."""
    latest, kernel_of = threading.local(), leaves.kernel_of

    def checked_kernel(group):
        verify_kernel(kernel := kernel_of(group))
        check(group, kernel)
        latest.group, latest.seen = group, [kernel]
        return kernel

    def checking(choose):
        def checked_choice(generator, ask):
            schedules = choose(generator, ask)
            for schedule in schedules:
                # A ragged schedule's kernel lacks its rows' heads and tails, which only its nest covers.
                kernel = ragged.plain if (ragged := getattr(schedule, "ragged", None)) else schedule.kernel
                kernel = as_decoded(coded) if (coded := getattr(schedule, "coded", None)) else kernel
                if not any(kernel is other for other in getattr(latest, "seen", [kernel])):
                    latest.seen.append(kernel)
                    verify_kernel(schedule.kernel)
                    if kernel.derivation is ir.Derivation.AROUND_A_LIBRARY:  # It is only a part of its group.
                        continue
                    bits = 64 if getattr(schedule, "wide", True) else 32
                    check(latest.group, kernel, 1, _assumptions(ask), bits, is_whole=len(schedules) == 1)
            return schedules

        return checked_choice

    def verifying(nests):
        def verified_nests(generator, schedule):
            for nest in (written := nests(generator, schedule)):
                verify_nest(nest)
            return written

        return verified_nests

    with (
        mock.patch.object(leaves, "kernel_of", checked_kernel),
        mock.patch.object(CGenerator, "choose", checking(CGenerator.choose)),
        mock.patch.object(TritonGenerator, "choose", checking(TritonGenerator.choose)),
        mock.patch.object(DotGenerator, "choose", checking(DotGenerator.choose)),
        mock.patch.object(DotGenerator, "nests", verifying(DotGenerator.nests)),
        mock.patch.object(CGenerator, "nests", verifying(CGenerator.nests)),
        mock.patch.object(TritonGenerator, "nests", verifying(TritonGenerator.nests)),
    ):
        yield
