import sympy

from fuser.loops.buckets import decision_tree
from fuser.runtime.program.records import Choice, Variant
from fuser.symbolic.facts import Facts


def leaves(tree):
    return [*leaves(tree.then), *leaves(tree.otherwise)] if isinstance(tree, Choice) else [tree]


def tree_of(count):
    """Kernels in turn, each of which is vectorised if a size of its own allows it."""
    lengths = sympy.symbols(f"n:{count}", integer=True, positive=True)
    return decision_tree(Facts(), lambda ask: Variant(tuple(ask.divisible([each], 4) for each in lengths)))


def test_a_small_tree_has_a_variant_for_every_set_of_answers():
    assert len(leaves(tree_of(3))) == 8


def test_a_large_tree_keeps_its_best_variant_and_asks_no_more_after_a_no():
    found = {each.steps for each in leaves(tree_of(20))}
    assert found == {(True,) * count + (False,) * (20 - count) for count in range(21)}
