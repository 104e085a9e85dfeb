"""Find whether a change to a model's attributes can reach a later call.

Many cannot: a cache of a table, a result kept for debugging, a count that nothing reads. The model is run on fake
tensors, and each value is named by a digest of how it was computed. A call after an earlier one must give the same
digests as a call on the fresh model, and leave the same attributes. Then so does every call after that.
"""

from __future__ import annotations

import collections
import contextlib
import inspect
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import torch

from fuser.frontend.export.arguments.space import Point, SizeSpace
from fuser.frontend.export.arguments.strides import Layout
from fuser.frontend.export.state import outside
from fuser.frontend.export.state.attributes import MISSING, Attributes, Change, items_of, put
from fuser.frontend.export.state.edits import Path, containers_in
from fuser.frontend.export.state.observer import Observer
from fuser.frontend.export.state.writes import as_writes
from fuser.torch_private import operators
from fuser.torch_private.export_tracing import Tracing
from fuser.torch_private.exported_programs import TorchDispatchMode, pytree, unset_fake_temporarily
from fuser.torch_private.fakes import FakeTensor, OpOverload, Symbolic, expression_of
from fuser.torch_private.patches import failing_quietly

_COUNTING = "aten.arange", "aten.slice"


class EntryPoint(Protocol):
    """A module, a method or a function that is being exported."""

    function: Any
    owner: Any  # the object that it is a method of, or else the function itself
    space: SizeSpace

    def arguments(self, tracing: Tracing, values: Mapping[Any, Any], layouts: Mapping[int, Layout]) -> Any:
        """Fake `(args, kwargs)`, with `values` for the variables of its sizes."""


def attributes_of(entry_points: Iterable[EntryPoint]) -> Attributes:
    return Attributes(entry_point.function for entry_point in entry_points)


class _AppendOnly:
    """Stands for a list, to show that the model does not read it: any use but adding to it raises an error."""

    def __init__(self, appended: list[Any]) -> None:
        self.appended = appended
        self.append, self.extend = appended.append, appended.extend

    def __iadd__(self, items: Iterable[Any]) -> _AppendOnly:
        self.extend(items)
        return self

    def __bool__(self) -> bool:
        raise TypeError("the list is read")

    def __eq__(self, other: object) -> bool:
        raise TypeError("the list is read")


class _WriteOnly:
    """Stands for a file, to show that the model does not read it. Any other use than writing is noted."""

    def __init__(self) -> None:
        self.is_read = False
        self.write = self.writelines = self.flush = lambda *args: None

    def __getattr__(self, name: str) -> Any:
        self.is_read |= name.startswith(("read", "peek")) or name in ("buffer", "fileno")
        raise AttributeError(name)

    def __iter__(self) -> _WriteOnly:
        return self

    def __next__(self) -> Any:
        self.is_read = True
        raise StopIteration


class _Digests(TorchDispatchMode):
    """Runs ops on fake tensors only, so that no real one is written. A digest is the number of a description."""

    supports_higher_order_operators = True

    def __init__(self, tracing: Tracing) -> None:
        super().__init__()
        self.tracing, self.epoch, self.draws = tracing, "", 0
        self.from_data: dict[str, str] = {}  # A size from data is a new symbol at each call, so its op names it.
        self.writes: dict[Any, int] = {}  # by storage: all that has been written to it
        self.inputs: set[Any] = set()  # the storages that were there before the call
        self._from_sizes: set[int] = set()  # by id
        self._numbers: dict[Hashable, int] = {}
        self._tensors: dict[int, tuple[torch.Tensor, int]] = {}
        self._fakes: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def fake(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.tracing.is_own(tensor):
            return tensor
        if id(tensor) not in self._fakes:
            fake = self.tracing.fake_of(tensor)
            self._fakes[id(tensor)] = tensor, fake
            self.name(fake, id(tensor))
            self.inputs.add(fake.untyped_storage())
        return self._fakes[id(tensor)][1]

    def is_computed_from_a_size(self, tensor: torch.Tensor) -> bool:
        return id(self.fake(tensor)) in self._from_sizes

    def name(self, tensor: torch.Tensor, *description: Hashable) -> None:
        self._tensors[id(tensor)] = tensor, self._numbers.setdefault(description, len(self._numbers))

    def of(self, value: Any, depth: int = 0) -> Hashable:
        if isinstance(value, torch.Tensor):
            fake = self.fake(value)
            return self._tensors.get(id(fake), (None, object()))[1], self.writes.get(fake.untyped_storage())
        if isinstance(value, Symbolic):
            return re.sub(r"\b(u|zuf)\d+", lambda symbol: self.from_data.get(symbol[0], symbol[0]), str(value))
        if isinstance(value, _AppendOnly):
            return self.of(value.appended, depth)
        if isinstance(value, slice):
            return self.of((value.start, value.stop, value.step))
        if not callable(value) and depth < 8 and (items := items_of(value)) is not None:
            return tuple((self.of(key), self.of(item, depth + 1)) for key, item in items.items())
        return getattr(value, "__qualname__", type(value).__name__) if callable(value) else repr(value)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            with unset_fake_temporarily():
                content = repr(args[0].tolist()), args[0].dtype
            self.name(result := func(*args), content)
            return result
        args, kwargs = pytree.tree_map_only(torch.Tensor, self.fake, (args, kwargs or {}))
        if func is torch.ops.prim.device.default:
            return func(*args, **kwargs)
        description = [func, self.of((args, kwargs))]
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            self.draws += 1
            description += [self.epoch, self.draws]
        result, number = func(*args, **kwargs), self._numbers.setdefault(tuple(description), len(self._numbers))
        for position, each in enumerate(operators.schema_of(func).arguments if isinstance(func, OpOverload) else ()):
            if each.alias_info and each.alias_info.is_write:
                for tensor in pytree.tree_leaves(args[position] if position < len(args) else kwargs.get(each.name)):
                    if isinstance(tensor, torch.Tensor):
                        self.writes[tensor.untyped_storage()] = number
        # A size inside a list is only a shape. One that is passed alone may be used in arithmetic.
        has_a_size = any(isinstance(each, Symbolic) for each in args) and not str(func).startswith(_COUNTING)
        if has_a_size or any(id(each) in self._from_sizes for each in pytree.tree_leaves((args, kwargs))):
            self._from_sizes.update(id(each) for each in pytree.tree_leaves(result) if torch.is_tensor(each))
        for position, each in enumerate(pytree.tree_leaves(result)):
            if isinstance(each, torch.Tensor) and id(each) not in self._tensors:
                self.name(each, number, position)
            for dim, size in enumerate(getattr(each, "shape", [each])):
                if isinstance(size, Symbolic) and re.fullmatch(r"(u|zuf)\d+", str(size)):
                    self.from_data.setdefault(str(size), f"data{number}.{position}.{dim}")
        return result


class _Calls:
    """Calls of entry points on fake tensors, with symbols in common."""

    def __init__(self, entry_points: Sequence[EntryPoint], keeps_attributes: bool) -> None:
        self.entry_points, self.keeps_attributes = entry_points, keeps_attributes
        self.tracing = Tracing()
        self.digests = _Digests(self.tracing)

    def call(self, model: EntryPoint, values: Any, epoch: str, unreadable: Path | None = None) -> Hashable:
        """Digests of what the call returns and writes.

        `epoch` tells its arguments and random numbers from another call's. `unreadable` is the place of a list among
        the arguments, which the model then gets as an `_AppendOnly`.
        """
        digests, observer, before = self.digests, Observer(), attributes_of(self.entry_points)
        args, kwargs = model.arguments(self.tracing, values, {})
        observer.arguments, observer.guards_real_tensors = pytree.tree_leaves((args, kwargs)), False
        for position, each in enumerate(observer.arguments):
            if isinstance(each, torch.Tensor):
                digests.name(each, epoch, position)
        if unreadable:
            chosen = containers_in(args, kwargs)[unreadable]
            args, kwargs = pytree.tree_map(
                lambda x: _AppendOnly(x) if x is chosen else x, (args, kwargs), is_leaf=lambda x: x is chosen
            )
        digests.epoch, digests.draws = epoch, 0
        with failing_quietly(), self.tracing.running(), digests:
            with observer:
                result = model.function(*args, **kwargs)
            result, _ = as_writes(before, observer, result, self.keeps_attributes)
        written = frozenset((each, number) for each, number in digests.writes.items() if each in digests.inputs)
        return digests.of(result), digests.of((args, kwargs)), written

    def first_call(self, model: EntryPoint, values: Any, unreadable: Path | None = None) -> Hashable:
        """As `call`, but it leaves no mark on the model or on the digests."""
        before = attributes_of(self.entry_points)
        try:
            return self.call(model, values, "first", unreadable)
        finally:
            before.restore()
            self.digests.writes.clear()

    def set_state(self, storages: Iterable[Any], number: int | None) -> None:
        """The program keeps these tensors, so whatever they hold is the same for both calls that are compared."""
        for each in list(storages):
            self.digests.writes.pop(each, None)
            if number is not None:
                self.digests.writes[each] = number

    def left(self, fresh: Attributes) -> dict[tuple[int, Any], Hashable]:
        return {_place(each): self.digests.of(each.new) for each in fresh.changes()}


def _place(change: Change) -> tuple[int, Any]:
    """A module's hooks are known by their order, since each gets a key that was never used before."""
    is_a_hook = isinstance(change.holder, collections.OrderedDict) and "_hooks" in change.name
    return id(change.holder), list(change.holder).index(
        change.key
    ) if is_a_hook and change.key in change.holder else change.key


def outside_value(entry_points: Sequence[EntryPoint], model: EntryPoint, point: Point, keeps_attributes: bool) -> bool:
    """Whether a call depends on the clock, or on a random number from Python or NumPy.

    It does not if the model seeds the generator itself, or draws a number and ignores it, as layer dropout does in
    evaluation mode.
    """
    calls, sources = _Calls(entry_points, keeps_attributes), outside.Outside(attributes_of(entry_points))
    values = model.space.values(calls.tracing, point)
    try:
        calls.first_call(model, values)  # It finds which sizes are equal, and so settles how they are spelled.
    except Exception:  # The model cannot be run in this way. A mere mention of `time` is no reason to refuse it.
        has_drawn = bool(sources.moved_generator())
        sources.restore_generators()
        return has_drawn
    try:
        usual, states = calls.first_call(model, values), sources.generator_states()
        with outside.clock_shifted():
            if calls.first_call(model, values) != usual:
                return True
        if sources.generator_states() == states:
            return False
        # Equal results may be chance, as with `if random.random() < 0.01`. A branch on an unknown number fails.
        sources.restore_generators()
        with outside.single_draws_replaced(lambda: calls.tracing.unknown(0.0)):
            return calls.first_call(model, values) != usual or bool(sources.moved_generator())
    except Exception:
        return True
    finally:
        sources.restore_generators()


def reads_file(
    entry_points: Sequence[EntryPoint], model: EntryPoint, point: Point, file: Any, keeps_attributes: bool
) -> bool:
    """For a file whose position cannot be watched, or an iterator over one. The model is run with a stand-in for it."""
    calls, fresh, stand_in = _Calls(entry_points, keeps_attributes), attributes_of(entry_points), _WriteOnly()
    places = fresh.places_of(file)
    holds_a_method = any(inspect.isbuiltin(value) and value.__self__ is file for value, _ in fresh.objects())
    if holds_a_method or not places or any(isinstance(holder, tuple) for holder, _ in places):
        return True  # It cannot be replaced, so nothing shows that it is not read.
    try:
        for holder, key in places:
            put(holder, key, stand_in)
        with contextlib.suppress(Exception):
            calls.first_call(model, model.space.values(calls.tracing, point))
        return stand_in.is_read
    finally:
        fresh.restore()


def only_appends(
    entry_points: Sequence[EntryPoint], model: EntryPoint, point: Point, path: Path, keeps_attributes: bool
) -> bool:
    """Whether the model does nothing else with the list at that place in its arguments."""
    calls = _Calls(entry_points, keeps_attributes)
    values = model.space.values(calls.tracing, point)
    try:
        calls.first_call(model, values)
        return calls.first_call(model, values, unreadable=path) == calls.first_call(model, values)
    except Exception:
        return False


def lasting_change(
    entry_points: Sequence[EntryPoint],
    model: EntryPoint,
    point: Point,
    changes: Sequence[Change],
    keeps_attributes: bool,
) -> Change | None:
    """One of the changes that a call at `point` makes, if they may matter to a later call of any entry point."""
    found = _change_that_shows(entry_points, model, point, changes, keeps_attributes)
    grown = {id(holder): holder for holder, _, _, old, _ in changes if type(holder) is list and old is MISSING}
    if not (found and grown):
        return found
    # A log that grows at each call never settles, but does no harm if no entry point reads it.
    fresh, calls = attributes_of(entry_points), _Calls(entry_points, keeps_attributes)
    points = [(model, point), *((other, other.space.example) for other in entry_points)]
    trials = [(other, other.space.values(calls.tracing, its_point)) for other, its_point in points]
    try:
        for _ in range(2):  # The first round settles how sizes are spelled.
            usual = [calls.first_call(*trial) for trial in trials]
        for log in grown.values():
            for holder, key in fresh.places_of(log):
                put(holder, key, _AppendOnly([]))
        if [calls.first_call(*trial) for trial in trials] != usual:
            return found
        return _change_that_shows(entry_points, model, point, changes, keeps_attributes)
    except Exception:
        return found
    finally:
        fresh.restore()


def _change_that_shows(
    entry_points: Sequence[EntryPoint],
    model: EntryPoint,
    point: Point,
    changes: Sequence[Change],
    keeps_attributes: bool,
) -> Change | None:
    """Compares each entry point's call on the fresh model with its call after one at `point`."""
    fresh = attributes_of(entry_points)
    laters = [(each, each.space.example) for each in entry_points]
    if point != model.space.example:
        laters.append((model, point))
    try:
        for later, its_point in laters:
            pair = _Pair(_Calls(entry_points, keeps_attributes), fresh, (model, point), (later, its_point))
            if found := pair.difference():
                return found
            if later is model and pair.compares_sizes():  # It may do otherwise when they grow or shrink.
                other = _other_sizes(model, point)
                for first, second in ((point, other), (other, point)):
                    pair = _Pair(_Calls(entry_points, keeps_attributes), fresh, (model, first), (model, second))
                    is_shrinking = sum(first.values()) > sum(second.values())
                    if (found := pair.difference()) and not (is_shrinking and pair.holds_only_tables):
                        return found
    except Exception:  # A later call fails, or asks about a number that the calls before it decide.
        return _likeliest(changes)
    finally:
        fresh.restore()
    return None


def _likeliest(changes: Sequence[Change]) -> Change:
    """The one to name in the error: the first whose attribute is public, if there is one."""
    return min(changes, key=lambda each: isinstance(each.key, str) and each.key.startswith("_"))


def _other_sizes(model: EntryPoint, point: Point) -> Point:
    """Each size doubled, or else halved, so that it most likely still divides as the model needs."""
    found = {}
    for symbol, size in point.items():
        variable = model.space.variables[symbol]
        found[symbol] = size * 2 if size * 2 <= (variable.high or size * 2) else max(size // 2, variable.low)
    return found


def _symbols(values: Mapping[Any, Any]) -> set[Any]:
    return {expression_of(each)[0] for each in values.values() if type(each) is not int}


class _Pair:
    """An earlier call and a later one, each of an entry point at some sizes."""

    def __init__(
        self, calls: _Calls, fresh: Attributes, earlier: tuple[EntryPoint, Point], later: tuple[EntryPoint, Point]
    ) -> None:
        self.calls, self.fresh = calls, fresh
        self.earlier, self.later = (
            (model, model.space.values(calls.tracing, point)) for model, point in (earlier, later)
        )
        self.symbols = [_symbols(values) for _, values in (self.earlier, self.later)]
        self.has_one_size = earlier == later
        self.counters: list[Change] = []
        self.written: list[Any] = []
        # Whether the earlier call left only tensors that it made with no arithmetic on a size, such as a table of
        # positions. A longer table of that kind is assumed to begin as a shorter one does.
        self.holds_only_tables = False

    def difference(self) -> Change | None:
        calls, fresh, digests = self.calls, self.fresh, self.calls.digests
        fresh.restore()
        calls.call(*self.earlier, "earlier")
        if not (changes := fresh.changes()):
            return None
        tensors = [each for each in pytree.tree_leaves([each.new for each in changes]) if torch.is_tensor(each)]
        self.holds_only_tables = bool(tensors) and not any(map(digests.is_computed_from_a_size, tensors))
        once, self.written = calls.left(fresh), [each for each in digests.writes if each in digests.inputs]
        calls.set_state(self.written, None)
        calls.call(*self.earlier, "earlier")
        twice = calls.left(fresh)
        moving = [each for each in fresh.changes() if once.get(_place(each)) != twice[_place(each)]]
        if others := [each for each in moving if type(each.new) not in (int, float)]:
            return _likeliest(others)
        self.counters = moving  # Numbers that change at each call. They are harmless if no result uses them.
        self._outcome(after_another=False)  # It finds which sizes are equal, and so settles how they are spelled.
        if self._outcome(after_another=True) == self._outcome(after_another=False):
            return None
        if self.has_one_size and self.compares_sizes():  # It has found them equal, or as good as equal.
            self.earlier = self.later
            if self._outcome(after_another=True) == self._outcome(after_another=False):
                return None
        return _likeliest(moving or changes)

    def compares_sizes(self) -> bool:
        """Whether the later call compared its sizes with the earlier one's, as a cache does that is keyed by them."""
        return any(all(each.free_symbols & own for own in self.symbols) for each in self.calls.tracing.assumptions())

    def _outcome(self, after_another: bool) -> object:
        calls, digests = self.calls, self.calls.digests
        self.fresh.restore()
        digests.writes.clear()
        if after_another:
            calls.set_state(self.written, -1)
            calls.call(*self.earlier, "earlier")
            calls.set_state((each for each in digests.writes if each in digests.inputs), None)
            for each in self.counters:
                put(each.holder, each.key, calls.tracing.unknown(each.new))
        found = calls.call(*self.later, "later")
        left = calls.left(self.fresh) if self.later[0] is self.earlier[0] else {}
        return found, {key: each for key, each in left.items() if key not in map(_place, self.counters)}
