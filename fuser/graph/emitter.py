"""Append primitive ops to a graph, inferring each result's type, shape and contents.

Operands are promoted and broadcast here, so that in the graph an elementwise op's operands all have its shape.
A pure op that is already in the graph is not added again.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch

from fuser.graph.contents import infer_contents
from fuser.graph.ir import Graph, Node, Origin, Value
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.elementwise import ELEMENTWISE, Typing
from fuser.graph.primitives.reductions import REDUCTIONS
from fuser.options import Options
from fuser.runtime.errors import UsageError
from fuser.runtime.program import formula
from fuser.runtime.program.records import Failure
from fuser.symbolic import sizes
from fuser.symbolic.facts import Facts
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import Scalar, Shape, Size

Term: TypeAlias = "Value | Scalar"


class Emitter:
    def __init__(self, device: torch.device) -> None:
        self.graph = Graph()
        self.device = device  # of tensors made from nothing
        self.origin = Origin()
        self.rough = False  # Inside a composite op whose result is rounded to 16 bits.
        self.eager_random = self.eager_rounding = False  # as the options
        self.products, self.autotune = "library", False  # as the options, but "library" under `eager_rounding`
        self.target, self.standalone = "auto", False  # as the options
        self.keeps_attention = False  # The user has chosen among the library's kernels, with `sdpa_kernel`.
        self.for_c = False  # The op is known to become C. A rule may then pick a form that suits a CPU.
        self.must_repeat = False  # No result may depend on the order in which a GPU's threads run.
        self.writes_input = False  # Inside an op whose result is written back over the input that it changes.
        self.seeds: dict[Any, Value] = {}
        self.draws = 0  # how many random tensors have been made
        self._existing: dict[Any, Value] = {}
        self._required: set[Scalar] = set()

    @property
    def facts(self) -> Facts:
        return self.graph.facts

    def follow(self, options: Options) -> None:
        self.eager_random, self.eager_rounding = options.eager_random, options.eager_rounding
        self.target, self.standalone = options.target, options.standalone
        self.products, self.autotune = "library" if options.eager_rounding else options.products, options.autotune

    def append(self, op: str, inputs: Sequence[Value], outputs: Sequence[Value], /, **attrs: Any) -> Node:
        node = Node(op, tuple(inputs), attrs, tuple(outputs), self.origin)
        for value in outputs:
            value.node = node
        self.graph.nodes.append(node)
        return node

    def pure(
        self, op: str, inputs: Sequence[Value], shape: Sequence[Size],
        dtype: torch.dtype | None = None, device: torch.device | None = None, **attrs: Any,
    ) -> Value:  # fmt: skip
        shape, dtype, device = tuple(shape), dtype or inputs[0].dtype, device or inputs[0].device
        known, is_empty = _sizes_for(*shape)
        if is_empty:
            op, inputs, attrs = "full", (), {"value": dtypes.convert(0, dtype)}
        # As keys, 0.0 and -0.0 would be one number and NaN would not equal itself.
        exact = tuple([repr(each) if isinstance(each, float) else each for each in attrs.values()]) if attrs else ()
        key = op, tuple(inputs), shape, dtype, device, exact
        if (value := self._existing.get(key)) is None:
            contents = infer_contents(op, inputs, attrs, shape, dtype)
            value = self._existing[key] = Value(
                dtype, known if contents is None else ShapeOrData(shape, contents), device
            )
            self.append(op, inputs, [value], **attrs)
        return value

    # Conditions on sizes. `TracedEmitter` overrides these, since tracing's guards have already settled them.

    def require(self, condition: Scalar, message: str, *shown: Size) -> None:
        """Check `condition` at run time. `message` says what went wrong, and has a `{}` for each of `shown`."""
        if condition not in self._required:
            self._required.add(condition)
            self.append("require", [], [], condition=condition, message=message, shown=shown)

    def require_as_said(self, condition: Scalar, message: str) -> None:
        """`require`, with a message that is plain text."""
        shown = sorted(sizes.symbols_of(condition), key=str)
        self.require(condition, message.replace("{", "{{").replace("}", "}}"), *shown)

    def require_equal(self, a: Size, b: Size, message: str) -> None:
        """`message` has a `{}` for each size."""
        if (equal := self.facts.equal(a, b)) is False:
            raise UsageError(message.format(sizes.show(a), sizes.show(b)))
        if equal is None:
            self.require(on_host("==", True, a, b), message, a, b)

    def require_at_most(self, a: Size, b: Size, message: str) -> None:
        if (holds := self.facts.at_most(a, b)) is False:
            raise UsageError(message.format(sizes.show(a), sizes.show(b)))
        if holds is None:
            self.require(on_host("<=", True, a, b), message, a, b)

    def check_at_most(self, a: Size, b: Size, message: str) -> None:
        """`require_at_most`, for a condition that PyTorch's tracing does not guard."""
        if not self.facts.at_most(a, b):
            self.require(on_host("<=", True, a, b), message, a, b)

    def common_size(self, a: Size, b: Size) -> Size:
        message = "sizes {} and {} do not broadcast"
        if a == 1 or b == 1 or self.facts.equal(a, b):
            return b if a == 1 else a
        if self.facts.broadcastable(a, b) is False:
            raise UsageError(message.format(sizes.show(a), sizes.show(b)))
        cases = [on_host("==", True, *pair) for pair in ((a, b), (a, 1), (b, 1)) if self.facts.equal(*pair) is None]
        self.require(functools.reduce(functools.partial(on_host, "or", True), cases), message, a, b)
        never_one = [size for size in (a, b) if self.facts.equal(size, 1) is False]
        return min(never_one, key=sizes.is_symbolic) if never_one else sizes.apply(sizes.Broadcast, a, b)

    def step(self, size: Size, target: Size) -> Size:
        """See `sizes.BroadcastStep`."""
        return 1 if self.facts.equal(size, 1) is False else sizes.apply(sizes.BroadcastStep, size, target)

    def is_one(self, size: Size) -> bool:
        """Whether `size` is 1, for an op such as `squeeze`, whose result's rank depends on that."""
        if (answer := self.facts.equal(size, 1)) is None:
            raise UsageError(f"the result's rank depends on whether {sizes.show(size)} is 1; reshape instead")
        return answer

    def concrete(self, size: Size) -> int:
        """`size` as an int, for an op such as `unbind`, whose number of results depends on it."""
        if not isinstance(size, int):
            raise UsageError(f"the number of results would be {sizes.show(size)}; give each piece's size instead")
        return size

    def holds_to(self, size: Size, limit: int) -> bool:
        """Whether `size` is at most `limit` in every call that this graph serves."""
        return self.facts.at_most(size, limit) is True

    def likely(self, size: Size) -> int:
        """A guess at `size`, to choose between two ways that are both right."""
        return sizes.typical(size)

    # Tensors from nothing

    def full(
        self, shape: Sequence[Size], value: Scalar, dtype: torch.dtype, device: torch.device | None = None
    ) -> Value:
        value = value if sizes.is_symbolic(value) else dtypes.convert(value, dtype)
        return self.pure("full", [], shape, dtype, device or self.device, value=value)

    def iota(self, length: Size, device: torch.device | None = None) -> Value:
        return self.pure("iota", [], [length], torch.int64, device or self.device)

    def positions(self, like: Value, axis: int) -> Value:
        """Each element's index along `axis`."""
        line = self.iota(like.shape[axis], like.device)
        return self.broadcast(self.reshape(line, [line.shape[0], *[1] * (like.rank - axis - 1)]), like.shape)

    # Elementwise

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        return x if x.dtype == dtype else self.pure("cast", [x], x.shape, dtype)

    def widen(self, x: Value) -> Value:
        return self.cast(x, dtypes.wide(x.dtype))

    def narrow(self, x: Value, dtype: torch.dtype) -> Value:
        """Undo `widen`."""
        lazily = x.dtype == torch.float32 and dtype in dtypes.HALVES
        return self.pure("narrow", [x], x.shape, dtype) if lazily else self.cast(x, dtype)

    def common_type(self, *operands: Term) -> torch.dtype:
        tensors = [each for each in operands if isinstance(each, Value)]
        if len({each.dtype for each in tensors}) == 1 and tensors[0].dtype.is_floating_point:
            return tensors[0].dtype
        return dtypes.promote(
            (each.dtype for each in tensors if each.rank),
            (each.dtype for each in tensors if not each.rank),
            (dtypes.of_scalar(each) for each in operands if not isinstance(each, Value)),
        )

    def float_type(self, *operands: Term) -> torch.dtype:
        dtype = self.common_type(*operands)
        return dtype if dtype.is_floating_point else torch.get_default_dtype()

    def common_shape(self, *shapes: Sequence[Size]) -> Shape:
        if len(distinct := {tuple(shape) for shape in shapes if shape}) == 1:
            return distinct.pop()
        rank = max(map(len, shapes))
        padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
        return tuple(functools.reduce(self.common_size, column) for column in zip(*padded))

    def align(self, operands: Sequence[Term], types: Sequence[torch.dtype]) -> tuple[list[Value], torch.device]:
        """The operands with one shape and the given types, and the device that their op runs on."""
        tensors = [each for each in operands if isinstance(each, Value)]
        shape = self.common_shape((), *(each.shape for each in tensors))
        placed = [each.device for each in tensors if each.rank or each.device.type != "cpu"]
        device = placed[0] if placed else tensors[0].device if tensors else self.device
        aligned = []
        for each, dtype in zip(operands, types):
            if not isinstance(each, Value):
                each = self.full(shape, each, dtype, device)
            elif each.device != device and not _from_scalars(each):
                each = self.store(each)  # A kernel takes a 0-d CPU tensor by value, but cannot index into a larger one.
            is_ready = each.dtype == dtype and each.shape == shape
            aligned.append(each if is_ready else self.broadcast(self.cast(each, dtype), shape))
        return aligned, device

    def apply(self, name: str, *operands: Term) -> Value:
        op = ELEMENTWISE[name]
        dtype = self.float_type(*operands) if op.typing is Typing.FLOAT else self.common_type(*operands)
        if dtype == torch.bool and op.on_bool:
            return self.apply(op.on_bool, *operands)

        # Eager does arithmetic with a scalar in float32. Only the CPU's add and sub round it to half precision first.
        rounds = op.jumps or (self.eager_rounding and self.device.type == "cpu" and name in ("add", "sub"))

        def operand_type(each: Term) -> torch.dtype:
            scalar = not isinstance(each, Value) or (not each.rank and each.dtype != dtype)
            return dtypes.wide(dtype) if scalar and not rounds else dtype

        inputs, device = self.align(operands, [operand_type(each) for each in operands])
        is_rough = (self.rough or dtype in dtypes.HALVES) and not self.eager_rounding
        attrs = {"rough": True} if op.rough_triton and is_rough else {}
        result = torch.bool if op.typing is Typing.COMPARE else dtype
        return self.pure(name, inputs, inputs[0].shape, result, device, **attrs)

    def __getattr__(self, name: str) -> Callable[..., Value]:
        """Each elementwise primitive is a method. Those named like a keyword end in an underscore."""
        if name.rstrip("_") not in ELEMENTWISE:
            raise AttributeError(name)
        return functools.partial(self.apply, name.rstrip("_"))

    def where(self, condition: Value, a: Term, b: Term) -> Value:
        dtype = self.common_type(a, b)
        inputs, device = self.align([condition, a, b], [torch.bool, dtype, dtype])
        return self.pure("select", inputs, inputs[0].shape, dtype, device)

    def checked(self, x: Value, ok: Value, failure: Failure) -> Value:
        return self.pure("checked", [x, self.broadcast(ok, x.shape)], x.shape, failure=failure)

    # Movement. Axes are not negative, and bounds are in range.

    def _move(self, op: str, x: Value, shape: Sequence[Size], **attrs: Any) -> Value:
        if x.node and x.op == "full":
            return self.pure("full", [], shape, x.dtype, x.device, **x.node.attrs)
        return self.pure(op, [x], shape, **attrs)

    def broadcast(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.rank < len(shape):
            x = self.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
        if x.shape == tuple(shape):
            return x
        return self._move("broadcast", x, shape, steps=tuple(map(self.step, x.shape, shape)))

    def expand(self, x: Value, shape: Sequence[Size]) -> Value:
        """`broadcast`, for a shape that is yet to be checked. A size of -1 stands for that of `x`."""
        if len(shape) < x.rank:
            raise UsageError(f"cannot expand {x.rank} dimensions to {len(shape)}")
        own = (1,) * (len(shape) - x.rank) + x.shape
        shape = [old if new == -1 else new for old, new in zip(own, shape)]
        for old, new in zip(own, shape):
            self.require_equal(self.common_size(old, new), new, "cannot expand size {} to {}")
        return self.broadcast(x, shape)

    def relabel(self, x: Value, shape: Sequence[Size]) -> Value:
        """`x` with its sizes spelled differently, such as [n] for [m] where the two are known to be equal."""
        return x if x.shape == tuple(shape) else self._move("broadcast", x, shape, steps=(1,) * x.rank)

    def reshape(self, x: Value, shape: Sequence[Size]) -> Value:
        if x.node and x.op == "reshape":
            x = x.node.inputs[0]
        return x if x.shape == tuple(shape) else self._move("reshape", x, shape)

    def permute(self, x: Value, axes: Sequence[int]) -> Value:
        if x.node and x.op == "permute":
            first, x = x.node.attrs["axes"], x.node.inputs[0]
            axes = [first[axis] for axis in axes]
        if list(axes) == sorted(axes):
            return x
        return self._move("permute", x, [x.shape[axis] for axis in axes], axes=tuple(axes))

    def slice(self, x: Value, axis: int, start: Size, length: Size, step: Size = 1) -> Value:
        if (start, length, step) == (0, x.shape[axis], 1):
            return x
        return self._move("slice", x, replaced(x.shape, axis, length), axis=axis, start=start, step=step)

    def window(self, x: Value, axis: int, count: Size, size: Size, step: Size, dilation: Size = 1) -> Value:
        return self._move("window", x, (*replaced(x.shape, axis, count), size), axis=axis, step=step, dilation=dilation)

    def concat(self, pieces: Sequence[Value], axis: int) -> Value:
        first = pieces[0]
        for piece in pieces:
            for dim, pair in enumerate(zip(first.shape, piece.shape)):
                if dim != axis:
                    self.require_equal(*pair, f"cannot join sizes {{}} and {{}} of dimension {dim} along {axis}")
        kept = [self.relabel(x, replaced(first.shape, axis, x.shape[axis])) for x in pieces if x.shape[axis] != 0]
        if len(kept) < 2:
            return kept[0] if kept else first
        return self.pure(
            "concat", kept, replaced(first.shape, axis, sizes.total(x.shape[axis] for x in kept)), axis=axis
        )

    def pad(self, x: Value, axis: int, before: Size, after: Size, value: Scalar) -> Value:
        start, end = (self.full(replaced(x.shape, axis, n), value, x.dtype, x.device) for n in (before, after))
        return self.concat([start, x, end], axis)

    def gather(self, x: Value, along: Sequence[int | Value], shape: Sequence[Size], failure: Failure | None) -> Value:
        """`along` has, for each dimension of `x`, an axis of the result or indices that broadcast to `shape`.

        For example, with `along` = [index, 1], `result[i, j] = x[index[i, j], j]`.
        An index out of range raises `failure`. None promises that there is no such index, and nothing is checked.
        """
        indices = [self.broadcast(self.cast(each, torch.int64), shape) for each in along if isinstance(each, Value)]
        axes = tuple(None if isinstance(each, Value) else each for each in along)
        return self.pure("gather", [x, *indices], shape, axes=axes, failure=failure)

    # Reductions

    def reduce(self, kind: str, x: Value, axes: Sequence[int], keepdim: bool = False) -> Value:
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        if any(x.shape[axis] == 0 for axis in axes):
            result = self.full(kept, REDUCTIONS[kind].identity(x.dtype), x.dtype, x.device)
        elif all(x.shape[axis] == 1 for axis in axes):
            is_signed = kind == "sum" and x.dtype.is_floating_point  # A sum starts from 0.0, so is never -0.0.
            result = self.reshape(self.add(x, 0.0) if is_signed else x, kept)
        else:
            working = dtypes.working(x.dtype)
            result = self.pure("reduce", [self.cast(x, working)], kept, kind=kind, axes=tuple(sorted(axes)))
            result = self.narrow(result, x.dtype)
        return self.reshape(
            result, [1 if axis in axes else size for axis, size in enumerate(x.shape)] if keepdim else kept
        )

    def scan(self, kind: str, x: Value, axis: int) -> Value:
        """Each element is the reduction of those up to it."""
        if x.shape[axis] == 1:
            return x
        operand = self.cast(x, dtypes.working(x.dtype))
        return self.narrow(self.pure("scan", [operand], x.shape, kind=kind, axes=(axis,)), x.dtype)

    def user_scan(self, combiner: Any, terms: Sequence[Value], axis: int) -> list[Value]:
        """`scan`, of several terms at once, by a `kernel.ir.Combiner`. The terms have one shape."""
        shape = terms[0].shape
        if shape[axis] == 1:
            return list(terms)
        wide = [self.cast(self.relabel(x, shape), dtypes.working(x.dtype)) for x in terms]
        return [
            self.narrow(
                self.pure("user_scan", wide, shape, each.dtype, combiner=combiner, axes=(axis,), part=i), x.dtype
            )
            for i, (x, each) in enumerate(zip(terms, wide))
        ]

    def sort(self, x: Value, axis: int, count: Size, kind: str, descending: bool, most: int) -> tuple[Value, Value]:
        """The first `count` elements of each row once it is sorted, and their places. `kernel.ir.Sort` has the rest."""
        shape, keys = replaced(x.shape, axis, count), self.cast(x, dtypes.working(x.dtype))
        if x.shape[axis] == 1:
            return self.slice(x, axis, 0, count), self.full(shape, 0, torch.int64, x.device)
        how: dict[str, Any] = {"kind": kind, "descending": descending, "most": most, "axes": (axis,)}
        values = self.pure("sort", [keys], shape, **how, part=0)
        return self.cast(values, x.dtype), self.pure("sort", [keys], shape, torch.int64, **how, part=1)

    def contract(
        self, left: Value, right: Value, dtype: torch.dtype, tf32: bool = False, rounds_late: bool = False
    ) -> Value:
        """[..., m, k] times [..., k, n]. The operands have one type, and the same sizes before their last two.

        They are rounded to their type, and the sum has at least 32 bits. With `tf32`, a GPU may round float32
        operands to 10 bits of fraction. With `rounds_late`, the user's op does more to the sum before it rounds that.
        """
        shape = *left.shape[:-1], right.shape[-1]
        if left.shape[-1] == 0:
            return self.full(shape, 0, dtype, left.device)
        right = self.relabel(right, (*left.shape[:-2], left.shape[-1], right.shape[-1]))
        late: dict[str, Any] = {"rounds_late": True} if rounds_late and dtype in dtypes.HALVES else {}
        return self.pure("contract", [left, right], shape, dtype, tf32=tf32, **late)

    # Memory

    def store(self, x: Value, strides: Shape | None = None) -> Value:
        strides = sizes.contiguous_strides(x.shape) if strides is None else strides
        return self.append("store", [x], [Value(x.dtype, ShapeOrData(x.shape), x.device, strides)]).output


@sizes.memoised
def _sizes_for(*shape: Size) -> tuple[ShapeOrData, bool]:
    """One object for all the values of a shape, which then share its count of elements; and whether that is 0."""
    return ShapeOrData(shape), 0 in shape


def on_host(spelling: str, integer: bool, *args: Scalar) -> Scalar:
    """One of a program's operations on numbers, done now if its arguments are known."""
    if not any(map(sizes.is_symbolic, args)):
        return formula.evaluate((spelling, *args), {})
    function: Any = sizes.host_function(spelling, integer)
    return sizes.apply(function, *args)


def replaced(shape: Shape, axis: int, size: Size) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _from_scalars(x: Value) -> bool:
    """Whether only 0-d tensors go into `x`."""
    pending, seen = [x], set()
    while pending:
        if (value := pending.pop()).rank:
            return False
        if value not in seen and value.node and not value.is_buffer:
            seen.add(value)
            pending += value.node.inputs
    return True
