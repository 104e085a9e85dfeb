"""What is traced in the place of PyTorch's op `associative_scan`, whose backward pass is quadratic in the length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, fx

from fuser.aten.user_scans.op import SCAN
from fuser.aten.user_scans.recipes import Recipe, as_reals, recipe_of, recipe_with_captures
from fuser.graph.ir import leaves
from fuser.torch_private import batching, fakes, patches, scans


def scans_as_one_op() -> AbstractContextManager[None]:
    return patches.associative_scans_traced(_scanned)


def generic_scans_as_one_op() -> AbstractContextManager[None]:
    """For an export, which runs the model's Python with no Dynamo."""

    def scan(tree: Callable[..., Any], batched: Any, terms: Sequence[Tensor], **others: Any) -> Any:
        is_plain = len({(each.dim(), fakes.example_size(each.shape[0])) for each in terms}) == 1
        is_one_row = isinstance(length := terms[0].shape[0], int) and length == 1  # Eager then returns the terms.
        if is_plain and not is_one_row and fakes.example_size(length) and _broadcast_together(terms):
            recipe, captured = recipe_with_captures(scans.of_single_rows(batched), _rows_like(terms))
            aligned = _aligned(terms, captured)
            if recipe and aligned[0].dim() == terms[0].dim() and _broadcast_together(aligned):
                return _as_one_op(recipe, terms, aligned)
        return tree(batched, terms, **others)

    return patches.trees_of_scans_traced(scan)


def _recipe(combine: Callable[..., Any], terms: Sequence[Tensor], captured: Sequence[Any]) -> Recipe | None:
    def with_captured_terms(*both: Tensor) -> list[Tensor]:
        """Each captured tensor is one more term, which is the same at every step."""
        later = both[len(both) // 2 :]
        others = iter(later[count:])
        given = [next(others) if torch.is_tensor(each) else each for each in captured]
        return [*leaves(combine(*both[:count], *later[:count], *given)), *later[count:]]

    count, tensors = len(terms), [each for each in captured if torch.is_tensor(each)]
    if not isinstance(combine, fx.GraphModule):  # In an export, which has no gradients
        return recipe_of(with_captured_terms, _rows_like([*terms, *(each[None] for each in tensors)]))
    like = [*terms, *tensors] * 2
    with fakes.as_in_eager():
        given = [torch.empty([2] * bool(each.dim()), dtype=each.dtype, device="meta") for each in like]
        return recipe_of(with_captured_terms, given) if _is_only_of_tensors(combine) else None


def _rows_like(terms: Sequence[Tensor]) -> list[Tensor]:
    return [each.new_empty(each.shape[1:]) for each in [*terms] * 2]


def _is_only_of_tensors(combine: fx.GraphModule) -> bool:
    """A recipe would fix a size or a number that varies, and would lose a custom gradient."""
    for node in combine.graph.nodes:
        is_a_tensor = torch.is_tensor(node.meta.get("example_value", node.meta.get("val")))
        if node.op == "get_attr" or not (
            is_a_tensor or node.op == "output" or (node.op == "placeholder" and not node.users)
        ):
            return False
    return True


def _scanned(combine: Callable[..., Any], terms: Sequence[Tensor], captured: Sequence[Any]) -> list[Tensor]:
    recipe, aligned = _recipe(combine, terms, captured), _aligned(terms, captured)
    if not (recipe and _broadcast_together(aligned)) or batching.innermost_transform():
        return scans.tree(torch.vmap(lambda *both: list(leaves(combine(*both, *captured)))), list(terms))
    return _as_one_op(recipe, terms, aligned)


def _aligned(terms: Sequence[Tensor], captured: Sequence[Any]) -> list[Tensor]:
    every = [*terms, *(each.unsqueeze(0) for each in captured if torch.is_tensor(each))]
    rank = max(each.dim() for each in every)
    return [each.reshape(each.shape[0], *[1] * (rank - each.dim()), *each.shape[1:]) for each in every]


def _as_one_op(recipe: Recipe, terms: Sequence[Tensor], aligned: Sequence[Tensor]) -> list[Tensor]:
    """`aligned` has the terms, with one rank, and then any that stand for captured tensors.

    The op saves its terms and results for backward. They are copies, so that the caller may write to its own.
    """
    parts = iter(SCAN(as_reals(torch.broadcast_tensors(*(each.clone() for each in aligned))), recipe.text))
    results = []
    for term, own in zip(terms, aligned):
        whole = torch.complex(next(parts), next(parts)) if term.is_complex() else next(parts)
        corner = tuple(slice(1) if isinstance(size, int) and size == 1 else slice(None) for size in own.shape)
        results.append(whole[corner].reshape(term.shape).clone(memory_format=torch.contiguous_format))
    return results


def _broadcast_together(terms: Sequence[Tensor]) -> bool:
    by_dimension = [set(map(fakes.example_size, sizes)) for sizes in zip(*(each.shape for each in terms))]
    is_on_one_device = len({each.device for each in terms}) == 1
    return is_on_one_device and all(len(sizes - {1}) <= 1 and 0 not in sizes for sizes in by_dimension)
