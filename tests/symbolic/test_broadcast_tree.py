import itertools

import pytest

from fuser.symbolic import sizes
from fuser.symbolic.broadcast_tree import MOST_LEAVES, BroadcastBranch, broadcast_tree, division_tree, leaves_of
from fuser.symbolic.facts import Facts

A, B, C = map(sizes.symbol, "abc")


def steps(*operands):
    """Those of `(x + y) + z + ...`, in one dimension."""
    result, found = operands[0], []
    for operand in operands[1:]:
        both = sizes.apply(sizes.Broadcast, result, operand)
        found += [sizes.apply(sizes.BroadcastStep, size, both) for size in (result, operand)]
        result = both
    return (*found, result)


def in_leaf(tree, expressions, point):
    while isinstance(tree, BroadcastBranch):
        tree = tree.then if all(a == b for a, b in sizes.substitute(tree.equations, point)) else tree.otherwise
    for substitution in tree.substitutions:
        expressions = sizes.substitute(expressions, substitution)
    return sizes.substitute(expressions, tree.new_symbols)


@pytest.mark.parametrize("operands", [(A, B), (A, B, C), (A, 3), (A + 1, B), (2 * A, B + 1, C)], ids=str)
def test_each_leaf_resolves_every_broadcast_rightly(operands):
    expressions = steps(*operands)
    tree = broadcast_tree(expressions, Facts())
    for values in itertools.product((0, 1, 2, 3), repeat=3):
        point = dict(zip((A, B, C), values))
        if len(set(sizes.substitute(operands, point)) - {1}) > 1:
            continue
        resolved = in_leaf(tree, expressions, point)
        assert not sizes.functions_in(resolved, sizes.Broadcast, sizes.BroadcastStep)
        (*ours, size), (*theirs, expected) = sizes.substitute((resolved, expressions), point)
        assert size == expected
        for position, (a, b) in enumerate(zip(ours, theirs)):  # Along a result of size 1, any step is right.
            assert a == b or sizes.substitute(steps(*operands[: position // 2 + 2])[-1], point) == 1


def test_facts_prune_leaves():
    assert len(list(leaves_of(broadcast_tree(steps(A, B), Facts())))) == 3
    assert len(list(leaves_of(broadcast_tree(steps(A, B), Facts().with_range(A, 2))))) == 2


def test_ten_pairs_make_two_leaves():
    pairs = tuple(steps(sizes.symbol(f"a{i}"), sizes.symbol(f"b{i}")) for i in range(10))
    assert MOST_LEAVES < 3**10
    usual, general = leaves_of(broadcast_tree(pairs, Facts()))
    assert usual.substitutions
    assert not general.substitutions


def test_halves_are_equal_in_the_leaf_for_even_sizes():
    halves = sizes.floordiv(A, 2), sizes.sub(A, sizes.floordiv(A, 2))
    tree = division_tree(halves)
    assert len(set(sizes.substitute(halves, tree.then.substitutions[0]))) == 1
    for n in (6, 7):
        assert sizes.substitute(in_leaf(tree, halves, {A: n}), {A: n}) == (n // 2, n - n // 2)
