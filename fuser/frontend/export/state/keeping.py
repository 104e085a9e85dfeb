"""What a model keeps from one call to the next.

A tensor that it writes, or replaces by one of the same shape, is state, wherever it is kept. Any other change to its
attributes is one that a program cannot make: it is refused, unless no later call can tell.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from fuser.frontend.export.arguments.space import Point
from fuser.frontend.export.state.attributes import MISSING, Attributes, Change
from fuser.frontend.export.state.history import EntryPoint, attributes_of, lasting_change
from fuser.frontend.export.state.observer import Observer, RealTensorWritten
from fuser.frontend.export.state.writes import as_writes
from fuser.runtime.errors import UnsupportedError
from fuser.torch_private.exported_programs import pytree


class AttributesAreState(Exception):
    """Tensors other than buffers and parameters have turned out to be state, so tracing must begin again."""


class State:
    """Of all the entry points, since one may read what another leaves."""

    def __init__(self, keeps_attributes: bool) -> None:
        """With `keeps_attributes`, every tensor that a model holds is traced as if it were a buffer."""
        self.keeps_attributes = keeps_attributes
        self.entry_points: list[EntryPoint] = []
        self._changes: list[Change] = []

    @contextlib.contextmanager
    def left_unchanged(self, model: EntryPoint, point: Point) -> Iterator[dict[str, torch.Tensor]]:
        """Around the export of a model. It gives, by name, the further tensors that need stand-ins."""
        before, self._changes = attributes_of(self.entry_points), []
        try:
            yield self._others(model, before) if self.keeps_attributes else {}
        except RealTensorWritten:
            if not self.keeps_attributes:
                raise AttributesAreState from None
            raise UnsupportedError(
                "the model writes a tensor that is neither an argument nor among its attributes; keep it in a buffer"
            ) from None
        finally:
            before.restore()
        if self._changes:
            self._judge(model, point)

    def _others(self, model: EntryPoint, attributes: Attributes) -> dict[str, torch.Tensor]:
        is_module = isinstance(model.owner, torch.nn.Module)
        seen = {id(each) for each in (*model.owner.parameters(), *model.owner.buffers())} if is_module else set()
        found: dict[str, torch.Tensor] = {}
        for _, _, name, tensor, _ in attributes.tensors():
            if id(tensor) not in seen and tensor.layout == torch.strided:
                seen.add(id(tensor))
                found[f"{name}.{len(found)}" if name in found else name] = tensor
        return found

    def traced_call(
        self, model: EntryPoint, observer: Observer, args: Any, kwargs: Any, stand_ins: Sequence[tuple[Any, Any]]
    ) -> Any:
        """`stand_ins` has each of the further tensors, with what stands for it."""
        before, arguments = attributes_of(self.entry_points), Attributes([(args, kwargs)])
        observer.arguments = pytree.tree_leaves((args, kwargs))
        observer.stand_ins = {id(real): fake for real, fake in stand_ins}
        with observer:
            result = model.function(*args, **kwargs)
        observer.finish()
        _check_arguments(arguments, result)
        result, self._changes = as_writes(before, observer, result, self.keeps_attributes)
        before.restore()
        return result

    def _judge(self, model: EntryPoint, point: Point) -> None:
        if not (change := lasting_change(self.entry_points, model, point, self._changes, self.keeps_attributes)):
            return
        if not self.keeps_attributes and _tensors_in([each.old for each in self._changes]):
            raise AttributesAreState
        if torch.is_tensor(change.old) and torch.is_tensor(change.new):
            problem = "another shape or type; make it as large as needed, and write to it"
            raise UnsupportedError(f"the model gives the tensor {change.name!r} {problem}")
        raise UnsupportedError(
            f"the model changes the attribute {change.name!r}, which a later call may depend on, and a program cannot; "
            "keep it in a buffer of a fixed shape, or pass it as an argument and return its new value"
        )


def _tensors_in(value: Any) -> list[torch.Tensor]:
    return [each.old for each in Attributes([[value]]).tensors()]


def _check_arguments(arguments: Attributes, result: Any) -> None:
    """A program cannot change the caller's list or dict.

    That loses nothing if the model returns the container, only takes items out, or adds tensors that it returns too.
    """
    if not (changes := arguments.changes()):
        return
    returned = Attributes([[result]])
    tensors = {id(each.old) for each in returned.tensors()}
    shortened = {id(each.holder) for each in changes if each.new is MISSING and isinstance(each.holder, list)}
    for holder, key, _, old, new in changes:
        if new is MISSING or id(holder) in shortened or returned.reaches(holder):
            continue
        stored = _tensors_in(new)
        if old is not MISSING or not tensors.issuperset(map(id, stored)):
            raise UnsupportedError(
                f"the model stores a {'tensor' if stored else 'value'} in an argument, as its item {key!r}, and a "
                "program cannot; return that list or dict, work on a copy of it, or write to its tensors with `copy_`"
            )
