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
from fuser.frontend.export.state.attributes import Attributes, Change
from fuser.frontend.export.state.edits import Arguments, Path, TracedEdit, containers_in, tensors_in
from fuser.frontend.export.state.history import (
    EntryPoint,
    attributes_of,
    lasting_change,
    only_appends,
    outside_value,
    reads_file,
)
from fuser.frontend.export.state.observer import Observer, RealTensorWritten
from fuser.frontend.export.state.outside import Outside
from fuser.frontend.export.state.writes import as_writes
from fuser.runtime.errors import UnsupportedError
from fuser.torch_private.exported_programs import pytree


class AttributesAreState(Exception):
    """Tensors other than buffers and parameters have turned out to be state, so tracing must begin again."""


class State:
    """There is one for all the entry points, since one of them may read what another leaves."""

    def __init__(self, keeps_attributes: bool) -> None:
        """With `keeps_attributes`, every tensor that a model holds is traced as if it were a buffer."""
        self.keeps_attributes = keeps_attributes
        self.entry_points: list[EntryPoint] = []
        # Of the last traced call:
        self._changes: list[Change] = []  # to the model's attributes, other than writes to its state
        self._empty_lists: list[Path] = []  # among its arguments, before it ran
        self.edits: list[TracedEdit] = []  # to the containers among its arguments

    @contextlib.contextmanager
    def left_unchanged(self, model: EntryPoint, point: Point) -> Iterator[dict[str, torch.Tensor]]:
        """Wraps the tracing of a model: undoes its changes to itself, and refuses those that a program cannot make.

        It yields, by name, the tensors that need stand-ins although they are neither parameters nor buffers.
        """
        before, self._changes = attributes_of(self.entry_points), []
        outside = Outside(before)
        try:
            with outside.watching_clocks():
                yield self._others(model, before) if self.keeps_attributes else {}
        except RealTensorWritten:
            if not self.keeps_attributes:
                raise AttributesAreState from None
            raise UnsupportedError(
                "the model writes a tensor that is neither an argument nor among its attributes; keep it in a buffer"
            ) from None
        finally:
            before.restore()
            generator = outside.moved_generator()
            outside.restore_generators()
        if outside.undo_seeding():
            raise UnsupportedError(
                "the model calls torch.manual_seed, and a program cannot; seed before each call of the program, "
                "or keep the numbers that it draws in a buffer"
            )
        if iterator := outside.moved_iterator() or self._file_that_is_read(model, point, outside):
            raise UnsupportedError(
                f"the model takes an item from {iterator} or adds one to it, and a program cannot; "
                "pass the item as an argument or return it, or keep a position in a buffer"
            )
        if generator or outside.may_read_the_clock:
            self._check_repeatable(model, point, generator)
        if self._changes:
            self._judge(model, point)
            outside.restore_generators()

    def _file_that_is_read(self, model: EntryPoint, point: Point, outside: Outside) -> str | None:
        for file, name in outside.files_without_a_position:
            is_read = reads_file(self.entry_points, model, point, file, self.keeps_attributes)
            outside.restore_generators()
            if is_read:
                return name
        return None

    def _check_repeatable(self, model: EntryPoint, point: Point, generator: str | None) -> None:
        if outside_value(self.entry_points, model, point, self.keeps_attributes):
            what = f"a random number from {generator}" if generator else "the time, or an unseeded random generator"
            raise UnsupportedError(
                f"the model uses {what}, and a program would repeat the traced value at every call; "
                "pass the value in as a tensor, or draw it with PyTorch, as in `torch.rand(())`"
            )

    def open_lists(self, model: EntryPoint, point: Point) -> list[Path]:
        """The empty lists among the last traced call's arguments that it only appends to, so that any list will do."""
        grown = [path for path in self._empty_lists if any(edit.path == path for edit in self.edits)]
        return [path for path in grown if only_appends(self.entry_points, model, point, path, self.keeps_attributes)]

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
        """Returns the model's result, or, if it has edited its arguments, a pair of that and the values it stored.

        `stand_ins` has each of the further tensors, with what stands for it.
        """
        before, arguments = attributes_of(self.entry_points), Arguments(args, kwargs)
        containers = containers_in(args, kwargs).items()
        self._empty_lists = [path for path, container in containers if isinstance(container, list) and not container]
        observer.arguments = pytree.tree_leaves((args, kwargs))
        observer.stand_ins = {id(real): fake for real, fake in stand_ins}
        with observer:
            result = model.function(*args, **kwargs)
        observer.finish()
        self.edits, stored = arguments.edits(result)
        if self.edits:
            result = result, stored
        result, self._changes = as_writes(before, observer, result, self.keeps_attributes)
        before.restore()
        return result

    def _judge(self, model: EntryPoint, point: Point) -> None:
        if not (change := lasting_change(self.entry_points, model, point, self._changes, self.keeps_attributes)):
            return
        if not self.keeps_attributes and tensors_in([each.old for each in self._changes]):
            raise AttributesAreState
        if torch.is_tensor(change.old) and torch.is_tensor(change.new):
            problem = "another shape or type; make it as large as needed, and write to it"
            raise UnsupportedError(f"the model gives the tensor {change.name!r} {problem}")
        raise UnsupportedError(
            f"the model changes the attribute {change.name!r}, which a later call may depend on, and a program cannot; "
            "keep it in a buffer of a fixed shape, or pass it as an argument and return its new value"
        )
