"""A group's leaves: clones of it with simpler sizes, one of which is chosen at each launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fuser.formulas import to_formula
from fuser.fusion.group import OpLoweringGroup
from runtime import formula
from runtime.formula import Formula
from runtime.program import Choice, Variant
from symbolic import sizes
from symbolic.broadcast_tree import Branch, Leaf, broadcast_tree, division_tree

Tree = Choice | Variant


def _tree_of(group: OpLoweringGroup) -> Branch | Leaf:
    steps = tuple(op.attrs["steps"] for op in group.ops if op.op == "broadcast")
    if sizes.functions_in(steps, sizes.Step):
        return broadcast_tree(steps, group.facts)

    def hinders(op: str, result: int, operand: int) -> bool:
        """Pieces that may be unequal need masks, and a reshape that may not divide needs divisions."""
        counts = {sizes.product(group.shape(value)) for value in (result, operand)}
        return op == "concat" or (op == "reshape" and len(counts) > 1)

    pairs = ((op.op, op.result, operand) for op in group.ops for operand in op.inputs)
    return division_tree(tuple((group.shape(each[1]), group.shape(each[2])) for each in pairs if hinders(*each)))


def over_leaves(group: OpLoweringGroup, buckets_of: Callable[[OpLoweringGroup], Tree]) -> Tree:
    """One decision tree for a canonical group. Leaves that come to the same thing share their kernels."""
    done: dict[str, Tree] = {}

    def visit(tree: Branch | Leaf) -> Tree:
        if isinstance(tree, Branch):
            equations = [("==", to_formula(a), to_formula(b)) for a, b in tree.equations]
            condition = equations[0] if len(equations) == 1 else ("and", *equations)
            return Choice(condition, visit(tree.then), visit(tree.otherwise))
        if not tree.substitutions:
            return buckets_of(group)
        clone, facts = group, group.facts
        for symbol, value in tree.new_symbols.items():
            facts = facts.with_range(symbol, *facts.interval(value))
        for substitution in tree.substitutions:
            clone = clone.clone(substitution, facts)
        leaf = clone.canonical()
        if leaf.text not in done:
            done[leaf.text] = buckets_of(leaf)
        supplied = (to_formula(tree.new_symbols.get(symbol, symbol)) for symbol in clone.symbol_sources)
        return with_scalars(done[leaf.text], dict(zip(map(sizes.show, leaf.symbol_sources), supplied)))

    return visit(_tree_of(group))


def with_scalars(tree: Tree, values: dict[str, Formula]) -> Tree:
    """The same kernels, for a caller that has other names or values for their scalars."""

    def moved(formulas: tuple[Formula, ...]) -> tuple[Formula, ...]:
        return tuple(formula.substitute(each, values) for each in formulas)

    if isinstance(tree, Choice):
        branches = (with_scalars(each, values) for each in (tree.then, tree.otherwise))
        return Choice(formula.substitute(tree.condition, values), *branches)
    steps = (replace(step, grid=moved(step.grid), arguments=moved(step.arguments)) for step in tree.steps)
    return Variant(tuple(steps), tuple(replace(each, shape=moved(each.shape)) for each in tree.workspaces))
