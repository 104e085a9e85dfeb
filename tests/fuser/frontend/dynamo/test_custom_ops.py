"""A user's own ops, which run unfused between kernels."""

import pytest
import torch
from torch.testing import assert_close

import fuser

library = torch.library.Library("fuser_tests", "FRAGMENT")
strides_seen = []


def define(schema, run, fake, tags=()):
    name = schema.partition("(")[0]
    library.define(schema, tags=tags)
    library.impl(name, run, "CPU")
    torch.library.register_fake(f"fuser_tests::{name}", fake, lib=library)
    return getattr(torch.ops.fuser_tests, name)


def spy(x):
    strides_seen.append(x.stride())
    return x.clone(memory_format=torch.contiguous_format)


def new_like(x):
    return x.new_empty(x.shape)


def accumulate(total, x):
    total.add_(x)


TAGS = ("needs_exact_strides", "needs_fixed_stride_order", "needs_contiguous_strides", "flexible_layout")
SPIES = {tag: define(f"{tag}(Tensor x) -> Tensor", spy, new_like, [getattr(torch.Tag, tag)]) for tag in TAGS}
SPIES["untagged"] = define("untagged(Tensor x) -> Tensor", spy, new_like)
TRANSPOSES = define("transposes(Tensor x) -> Tensor", lambda x: x.T.clone().contiguous().T, new_like)
SHRINKS = define("shrinks(Tensor x) -> Tensor", lambda x: x[1:].clone(), new_like)
TWICE = define("twice(Tensor x) -> Tensor", lambda x: x * 2, lambda x: x)
PAIR = define("pair(Tensor x) -> (Tensor, Tensor)", lambda x: (x * 3, x * 5), lambda x: (new_like(x),) * 2)
ACCUMULATE = define("accumulate(Tensor(a!) total, Tensor x) -> ()", accumulate, lambda total, x: None)
SPREAD = define(
    "spread(Tensor[] xs, Tensor? bias, int n, float by, str how) -> (Tensor, Tensor[])",
    lambda xs, bias, n, by, how: (xs[0] * n, [getattr(torch, how)(x, by) for x in xs]),
    lambda xs, bias, n, by, how: (torch.empty_like(xs[0]), [torch.empty_like(x) for x in xs]),
)


@pytest.mark.parametrize("tag", SPIES)
def test_an_op_gets_the_strides_that_its_tag_asks_for(tag):
    def fn(x):
        return SPIES[tag]((x * 2).T) + 1

    got = fuser.compile(fn)(x := torch.randn(3, 5))
    allowed = {"needs_contiguous_strides": [(3, 1)], "flexible_layout": [(3, 1), (1, 5)]}.get(tag, [(1, 5)])
    assert strides_seen[-1] in allowed
    assert_close(got, fn(x))


def test_a_result_with_other_strides_than_its_fake_is_still_read_rightly():
    def fn(x):
        return TRANSPOSES(x * 2) + x

    assert_close(fuser.compile(fn)(x := torch.randn(3, 5)), fn(x))


def test_a_result_with_another_shape_than_its_fake_is_refused():
    with pytest.raises(fuser.UsageError, match=r"fuser_tests.shrinks.* has shape \[2, 5\]; expected \[3, 5\]"):
        fuser.compile(lambda x: SHRINKS(x * 2) + x)(torch.randn(3, 5))


@pytest.mark.parametrize(
    "prepare",
    [
        lambda fn, x: fuser.compile(fn, dynamic=False),
        lambda fn, x: torch.compile(fn, backend="fuser"),
        lambda fn, x: fuser.export(fn, (x,), targets="cpu"),
    ],
    ids=["fuser.compile", "torch.compile", "export"],
)
def test_results_are_new_tensors_though_a_fake_returns_its_argument_or_one_tensor_twice(prepare):
    def fn(x):
        return TWICE(x).add_(1) * x + torch.sub(*PAIR(x))

    x = torch.randn(3, 5)
    assert_close(prepare(fn, x)(x), fn(x))


def test_a_result_is_not_taken_for_the_argument_that_its_fake_returns():
    assert fuser.compile(lambda x: (TWICE(x) is x, x + 1), dynamic=False)(torch.randn(3))[0] is False


@pytest.mark.parametrize("part", [slice(None), slice(1, None)], ids=["whole", "view"])
def test_an_op_that_mutates_its_argument(part):
    def fn(total, x):
        before = total * 2
        ACCUMULATE(total[part], x[part].sin())
        return before + total

    ours, x = torch.randn(4, 3), torch.randn(4, 3)
    theirs = ours.clone()
    assert_close(fuser.compile(fn)(ours, x), fn(theirs, x))
    assert_close(ours, theirs)


def test_inputs_that_are_assigned_after_an_op_has_written_in_place_get_the_old_values():
    def fn(total, a, b):
        ACCUMULATE(total, a)
        old = a + total
        a.copy_(b * total)
        b.copy_(old)

    ours = [torch.randn(4, 3) for _ in range(3)]
    fn(*(theirs := [each.clone() for each in ours]))
    fuser.compile(fn)(*ours)
    assert_close(ours, theirs)


def test_lists_optionals_and_sizes_as_arguments():
    def fn(x):
        first, (second, third) = SPREAD([x + 1, x * 2], None, x.shape[0], 0.5, "mul")
        return first + second * third

    assert_close(fuser.compile(fn)(x := torch.randn(3, 5)), fn(x))


def noted(total, x):
    addresses.append(total.data_ptr())
    total.add_(x)
    return total.sum()


addresses = []
NOTED = define("noted(Tensor(a!) total, Tensor x) -> Tensor", noted, lambda total, x: total.new_empty(()))


@pytest.mark.parametrize(
    ("fn", "in_place"),
    [
        (lambda cache, x: (NOTED(cache, x.exp()), cache * 2), [True]),
        (lambda cache, x: (NOTED(cache[0], x[0]), NOTED(cache, x), cache.sum(0)), [True, True]),
        (lambda cache, x: (cache.sin(), NOTED(cache, x), cache * 2), [False]),
        (lambda cache, x: (NOTED(cache, x), cache.sin(), NOTED(cache, x)), [False, False]),
        (lambda cache, x: (NOTED(cache, x), cache.mul_(2) + 1), [False]),
    ],
    ids=["once", "twice", "read before", "read between", "changed again"],
)
def test_an_op_writes_an_input_in_place_unless_its_old_values_are_read(fn, in_place):
    ours, x = torch.randn(3, 4), torch.randn(3, 4)
    want = fn(theirs := ours.clone(), x)
    addresses.clear()
    assert_close((fuser.compile(fn, dynamic=False)(ours, x), ours), (want, theirs))
    assert [each == ours.data_ptr() for each in addresses] == in_place


def test_an_op_that_takes_no_symbolic_size_is_traced_for_each_size():
    of_listed_size = define(
        "of_listed_size(Tensor x) -> Tensor", lambda x: x * 2, lambda x: {3: x, 4: x}[x.shape[0]] * 2
    )
    fast, before = fuser.compile(lambda x: of_listed_size(x).sin(), fullgraph=True), fuser.stats().graphs
    for x in (torch.randn(3), torch.randn(4), torch.randn(3)):
        torch.testing.assert_close(fast(x), (x * 2).sin())
    assert fuser.stats().graphs == before + 2
