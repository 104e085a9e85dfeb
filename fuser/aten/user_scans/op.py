"""The op `fuser::scan`, along the first dimension of some real terms of one shape, and its derivatives.

Each result is `y[t] = f(y[t - 1], x[t])`. With `J` and `R` for the derivatives of `f` by its two operands,

    forward mode    dy[t] = J[t] dy[t - 1] + R[t] dx[t]
    reverse mode    g[t] = J[t + 1]' g[t + 1] + given[t],    and x[t] gets R[t]' g[t]

Both are linear recurrences, and so are scans themselves. Their matrices have only the entries that can be nonzero.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fuser.aten.user_scans.recipes import Recipe
from fuser.torch_private import scans

Vector = Mapping[int, Tensor]  # by the position of a term. One that is missing is zero.
Matrix = Mapping[tuple[int, int], Tensor]

_library = torch.library.Library("fuser", "FRAGMENT")
_library.define("scan(Tensor[] terms, str recipe) -> Tensor[]")
SCAN = torch.ops.fuser.scan.default


@torch.library.impl(_library, "scan", "CompositeExplicitAutograd")
def _as_a_tree(terms: list[Tensor], recipe: str) -> list[Tensor]:
    return [each.clone(memory_format=torch.contiguous_format) for each in scans.tree(Recipe.read(recipe), terms)]


@torch.library.register_fake(SCAN, lib=_library)
def _shapes(terms: list[Tensor], recipe: str) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in terms]


@torch.library.register_vmap(SCAN, lib=_library)
def _batched(info: Any, dims: Any, terms: list[Tensor], recipe: str) -> tuple[list[Tensor], list[int]]:
    moved = (x.unsqueeze(1) if dim is None else x.movedim(dim, 1) for x, dim in zip(terms, dims[0]))
    return SCAN(list(torch.broadcast_tensors(*moved)), recipe), [1] * len(terms)


@torch.library.impl(_library, "scan", "Autograd")
def _with_derivatives(terms: list[Tensor], recipe: str) -> list[Tensor]:
    return list(_Scan.apply(recipe, *terms))


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recipe: str, *terms: Tensor) -> tuple[Tensor, ...]:
        with scans.below_autograd():
            results = SCAN(list(terms), recipe)
        ctx.recipe = Recipe.read(recipe)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*terms, *results)
        ctx.save_for_forward(*terms, *results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        by_earlier, by_later = map(_transposed, _derivatives(ctx.recipe, saved))
        of_next = {place: _shifted(entry, 1).flip(0) for place, entry in by_earlier.items()}
        given = {i: each.flip(0) for i, each in enumerate(gradients) if each is not None}
        totals = {i: each.flip(0) for i, each in _recurrence(of_next, given).items()}
        return None, *_like(saved[: len(gradients)], _after_the_first(by_later, totals))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        by_earlier, by_later = _derivatives(ctx.recipe, saved := ctx.saved_tensors)
        given = {i: each for i, each in enumerate(tangents) if each is not None}
        zeros = {i: torch.zeros_like(x) for i, x in enumerate(saved[: len(tangents)]) if x.is_floating_point()}
        return _like(saved[: len(tangents)], {**zeros, **_recurrence(by_earlier, _after_the_first(by_later, given))})


def _like(terms: Sequence[Tensor], found: Vector) -> tuple[Tensor | None, ...]:
    return tuple(found[i].to(x.dtype) if i in found else None for i, x in enumerate(terms))


def _transposed(matrix: Matrix) -> Matrix:
    return {(column, row): entry for (row, column), entry in matrix.items()}


def _shifted(x: Tensor, by: int) -> Tensor:
    """`x[t + by]`, or the nearest row. A slice would add a guard on the length."""
    return x.index_select(0, (torch.arange(x.shape[0], device=x.device) + by).clamp(0, x.shape[0] - 1))


def _derivatives(recipe: Recipe, saved: Sequence[Tensor]) -> tuple[Matrix, Matrix]:
    """`J` and `R`. Their first rows mean nothing."""
    count, creates_graph = len(saved) // 2, torch.is_grad_enabled()
    operands = [*(_shifted(each, -1) for each in saved[count:]), *(each.clone() for each in saved[:count])]
    varying = {i: each.requires_grad_() for i, each in enumerate(operands) if each.is_floating_point()}
    found: tuple[dict[tuple[int, int], Tensor], ...] = {}, {}
    with torch.enable_grad():
        results = recipe(*operands)
    for row, result in ((row, each) for row, each in enumerate(results) if each.requires_grad):
        entries = torch.autograd.grad(
            result, list(varying.values()), torch.ones_like(result), True, creates_graph, allow_unused=True
        )
        for number, entry in zip(varying, entries):
            if entry is not None:
                found[number // count][row, number % count] = entry
    return found[0], found[1]


def _after_the_first(matrix: Matrix, vector: Vector) -> Vector:
    """`matrix` times `vector`, but for the first row of each, where the scan combines nothing."""
    if not vector:
        return {}
    some, found = next(iter(vector.values())), {}
    is_first = (torch.arange(some.shape[0], device=some.device) == 0).view(-1, *[1] * (some.dim() - 1))
    for row in sorted({*vector, *(row for row, column in matrix if column in vector)}):
        terms = [matrix[row, column] * each for column, each in vector.items() if (row, column) in matrix]
        found[row] = torch.where(is_first, vector.get(row, 0.0), functools.reduce(torch.add, terms) if terms else 0.0)
    return found


def _closure(places: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Where a product of any number of matrices may have entries."""
    found = set(places)
    while more := {(i, j) for (i, k), (same, j) in itertools.product(found, found) if k == same} - found:
        found |= more
    return sorted(found)


def _recurrence(matrix: Matrix, given: Vector) -> Vector:
    """`h[t] = matrix[t] h[t - 1] + given[t]`. Its terms are a matrix's entries, and then a vector's."""
    rows = sorted({*given, *(row for row, column in _closure(matrix) if column in given)})
    if not (places := _closure(place for place in matrix if place[1] in rows)):
        return given
    dtype = functools.reduce(torch.promote_types, (x.dtype for x in (*matrix.values(), *given.values())), torch.float32)
    zeros = torch.zeros_like(next(iter(given.values())), dtype=dtype)
    terms = [*(matrix.get(place, zeros) for place in places), *(given.get(row, zeros) for row in rows)]
    results = SCAN([each.to(dtype) for each in terms], _composing(places, rows).text)
    return dict(zip(rows, results[len(places) :]))


def _composing(places: Sequence[tuple[int, int]], rows: Sequence[int]) -> Recipe:
    """The maps `h -> A h + b` and then `h -> B h + c` make `h -> B A h + (B b + c)`. A vector is the column None."""
    entries = [*places, *((row, None) for row in rows)]
    earlier, later = ({entry: first + i for i, entry in enumerate(entries)} for first in (0, len(entries)))
    steps: list[Any] = []

    def step(name: str, *operands: int) -> int:
        steps.append((f"aten.{name}", [("value", each) for each in operands], {}))
        return 2 * len(entries) + len(steps) - 1

    def entry(row: int, column: int | None) -> int:
        between = (k for k in rows if (row, k) in later and (k, column) in earlier)
        terms = [step("mul.Tensor", later[row, k], earlier[k, column]) for k in between]
        terms += [later[row, None]] if column is None else []
        return (
            functools.reduce(functools.partial(step, "add.Tensor"), terms) if terms else step("zeros_like.default", 0)
        )

    results = list(itertools.starmap(entry, entries))
    return Recipe(steps, results, [False] * len(entries))
