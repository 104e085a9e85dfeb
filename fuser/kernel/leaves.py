"""A group's leaves: clones of it with simpler sizes, one of which is chosen at each launch."""

from __future__ import annotations

from collections.abc import Callable

from fuser.graph.formulas import to_formula
from fuser.graph.primitives.kinds import ALONE
from fuser.groups.group import OpLoweringGroup
from fuser.kernel.attention.positions import with_plain_masks
from fuser.kernel.axes import tidy_attention, tidy_loops
from fuser.kernel.ir import KernelIR
from fuser.kernel.lower import lower
from fuser.kernel.one_hot import fold_one_hot_sums
from fuser.runtime.program import formula
from fuser.runtime.program.formula import Formula
from fuser.runtime.program.records import Choice, Variant
from fuser.symbolic import sizes
from fuser.symbolic.broadcast_tree import BroadcastBranch, Leaf, broadcast_tree, division_tree
from fuser.symbolic.facts import Facts

Tree = Choice | Variant


def kernel_of(group: OpLoweringGroup) -> KernelIR:
    if group.is_attention:
        return tidy_attention(with_plain_masks(lower(group)))
    kernel = lower(group)
    return kernel if kernel.is_alone else tidy_loops(fold_one_hot_sums(kernel))


def _tree_of(group: OpLoweringGroup) -> BroadcastBranch | Leaf:
    if group.is_attention:  # It takes too long to build for several cases, and its masks are cheap beside its products.
        return division_tree(())
    if any(op.op in ALONE for op in group.ops):  # Its schedules need all four of its axes.
        return division_tree(())
    steps = tuple(op.attrs["steps"] for op in group.ops if op.op == "broadcast")
    if sizes.functions_in(steps, sizes.BroadcastStep):
        return broadcast_tree(steps, group.facts)

    def hinders(op: str, result: int, operand: int) -> bool:
        """Pieces that may be unequal need masks, and a reshape that may not divide needs divisions."""
        counts = {sizes.product(group.shape(value)) for value in (result, operand)}
        return op == "concat" or (op == "reshape" and len(counts) > 1)

    pairs = ((op.op, op.result, operand) for op in group.ops for operand in op.inputs)
    return division_tree(tuple((group.shape(each[1]), group.shape(each[2])) for each in pairs if hinders(*each)))


def over_leaves(group: OpLoweringGroup, buckets_of: Callable[[KernelIR, str], Tree]) -> Tree:
    """One decision tree for a canonical group. Leaves that lower to the same kernel share it.

    `buckets_of` takes a kernel, and a description of it for the generated source.
    """
    done: dict[tuple[str, Facts], Tree] = {}

    def visit(tree: BroadcastBranch | Leaf) -> Tree:
        if isinstance(tree, BroadcastBranch):
            equations = [("==", to_formula(a), to_formula(b)) for a, b in tree.equations]
            condition = equations[0] if len(equations) == 1 else ("and", *equations)
            return Choice(condition, visit(tree.then), visit(tree.otherwise))
        if not tree.substitutions:
            return buckets_of(kernel_of(group), group.text)
        clone, facts = group, group.facts
        for symbol, value in tree.new_symbols.items():
            facts = facts.with_range(symbol, *facts.interval(value))
        for substitution in tree.substitutions:
            clone = clone.clone(substitution, facts)
        leaf = clone.canonical()
        kernel = kernel_of(leaf)
        if (key := (str(kernel), leaf.facts)) not in done:
            done[key] = buckets_of(kernel, leaf.text)
        supplied = (to_formula(tree.new_symbols.get(symbol, symbol)) for symbol in clone.symbol_sources)
        return with_scalars(done[key], dict(zip(map(sizes.show, leaf.symbol_sources), supplied)))

    return visit(_tree_of(group))


def with_scalars(tree: Tree, values: dict[str, Formula]) -> Tree:
    """The same kernels, for a caller that has other names or values for their scalars."""
    if isinstance(tree, Variant):
        return tree.substituted(values)
    branches = (with_scalars(each, values) for each in (tree.then, tree.otherwise))
    return Choice(formula.substitute(tree.condition, values), *branches)
