"""End a traced call by turning each assignment of a tensor into a write to the one that was there."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any

import torch

from fuser.frontend.export.state.attributes import Attributes, Change, items_of, put
from fuser.frontend.export.state.observer import Observer, memory_of
from fuser.runtime.errors import UnsupportedError
from fuser.torch_private.exported_programs import pytree, tables_of


def as_writes(before: Attributes, observer: Observer, result: Any, keeps_attributes: bool) -> tuple[Any, list[Change]]:
    """Returns the call's result, and the changes that could not be turned into writes.

    For example, `self.total = self.total + x` becomes `self.total.copy_(self.total + x)`. Without `keeps_attributes`,
    this is done only for buffers and parameters.
    """
    places, changes = list(before.tensors()), before.changes()
    tables = {id(table) for each in before.modules() for table in tables_of(each)}
    writes: dict[int, tuple[torch.Tensor, torch.Tensor, str]] = {}
    assigned: dict[int, list[Change]] = collections.defaultdict(list)
    left = []
    for change in changes:
        pairs = _pairs(change.old, change.new) if keeps_attributes or id(change.holder) in tables else None
        if pairs is None or not all(observer.is_traced(old) for old, _ in pairs):
            left.append(change)
            continue
        put(change.holder, change.key, change.old)
        for old, new in pairs:
            assigned[id(old)].append(change._replace(new=new))
            writes[id(old)] = observer.stand_ins.get(id(old), old), observer.current(new), change.name
    _check_unshared(places, assigned)
    names = {id(observer.stand_ins.get(id(each.old), each.old)): each.name for each in places}
    names |= {id(each): "an argument" for each in observer.arguments}
    for key, (old, new) in observer.rebound.items():
        if key in names and not any(old is each for each, _, _ in writes.values()):
            if not _is_like(old, new):
                raise UnsupportedError(
                    f"the model gives the data of {names[key]!r} another shape or type; write to it with `copy_`"
                )
            writes[key] = old, new, names[key]
    _check_left_apart(places, writes, observer)
    # A result or a new value may be a view of an old tensor, which this call or a later one will write.
    held = {memory_of(observer.stand_ins.get(id(each.old), each.old)) for each in places}
    held |= {memory_of(old) for old, _, _ in writes.values()}

    def apart(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone() if memory_of(tensor) in held else tensor

    result = pytree.tree_map_only(torch.Tensor, lambda each: apart(observer.current(each)), result)
    for old, new in [(old, apart(new)) for old, new, _ in writes.values()]:
        old.copy_(new)
    return result, left


def _check_left_apart(places: list[Change], writes: Mapping[int, tuple[Any, Any, str]], observer: Observer) -> None:
    """After `self.a = self.b`, a program has two copies where eager has one tensor. A write in place would tell."""
    kept = (each for each in places if id(each.old) not in writes)
    final = [*writes.values(), *((t, t, each.name) for each in kept for t in [observer.current(each.old)])]
    for old, new, name in writes.values():
        for other, its_new, its_name in final:
            if other is not old and memory_of(new) == memory_of(its_new) and any(map(observer.writes_to, (old, other))):
                raise UnsupportedError(
                    f"the model makes {name!r} share memory with {its_name!r}, and writes one of them in place; "
                    "assign a `clone()`"
                )


def _is_like(old: torch.Tensor, new: torch.Tensor) -> bool:
    return (old.dtype, str(tuple(old.shape))) == (new.dtype, str(tuple(new.shape)))


def _pairs(old: Any, new: Any) -> list[tuple[torch.Tensor, torch.Tensor]] | None:
    """The tensors that were replaced, if nothing else differs. A recurrent layer's `(h, c)` has two."""
    if old is new:
        return []
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        return [(old, new)] if _is_like(old, new) else None
    olds, news = items_of(old), items_of(new)
    if type(old) is not type(new) or olds is None or news is None or olds.keys() != news.keys():
        return None
    if not isinstance(old, tuple | list | dict | collections.deque):
        return None
    parts = [_pairs(olds[key], news[key]) for key in olds]
    return None if None in parts else [pair for each in parts for pair in each or ()]


def _check_unshared(places: list[Change], assigned: dict[int, list[Change]]) -> None:
    """Refuse an assignment to one of two attributes that hold one tensor, since a write would change both."""
    names = collections.defaultdict(list)
    for each in places:
        names[id(each.old)].append(each.name)
    for key, changes in assigned.items():
        if len(changes) < len(names[key]) or len({id(each.new) for each in changes}) > 1:
            raise UnsupportedError(
                f"the model assigns to {changes[0].name!r}, but {' and '.join(map(repr, names[key]))} are one tensor; "
                "give each its own with `clone()`"
            )
