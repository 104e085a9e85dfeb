"""When a traced tensor gets memory, and which.

Each traced tensor is a pure value. It also becomes a buffer, with eager's very strides and aliasing, but only if an
unfused op or the caller asks for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fuser.aten.importer.traced_sizes import TracedEmitter
from fuser.graph.calls import add_call
from fuser.graph.ir import Origin, Value, map_leaves
from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.symbolic.sizes import Shape, Size


@dataclass(eq=False)
class Traced:
    """A tensor of the ATen graph: its fake example, its value in our graph, and its buffer once it has one."""

    example: torch.Tensor
    pure: Value
    buffer: Value | None = None
    view_of: Traced | None = None  # never itself a view
    escapes: bool = False  # The caller will hold its memory, which must then be its own.
    origin: Origin = field(default_factory=Origin)


def is_dense(example: torch.Tensor) -> bool:
    return example.layout == torch.strided and not example.is_nested


class _Layout(NamedTuple):
    example: torch.Tensor  # Held, so that no other gets its `id`.
    dtype: torch.dtype
    device: torch.device
    sizes: ShapeOrData
    strides: Shape | None
    offset: Size
    can_fuse: bool


class Buffers:
    def __init__(self, b: TracedEmitter, devices: Sequence[str]) -> None:
        self.b, self.devices = b, devices
        self._layouts: dict[int, _Layout] = {}
        self._shared: dict[tuple[Value, Any], Value] = {}

    def _layout(self, example: torch.Tensor) -> _Layout:
        """A fake tensor is slow to ask, and repeated layers share their examples."""
        if (found := self._layouts.get(id(example))) is None:
            b, dtype, device, dense = self.b, example.dtype, example.device, is_dense(example)
            # A tensor with the negative bit set has the opposite of its values in memory.
            can_fuse = dense and not example.is_neg() and dtype in SPELLINGS and device.type in self.devices
            strides, offset = (b.shape(example.stride()), b.scalar(example.storage_offset())) if dense else (None, 0)
            found = _Layout(example, dtype, device, ShapeOrData(b.shape(example.shape)), strides, offset, can_fuse)
            self._layouts[id(example)] = found
        return found

    def can_fuse(self, example: torch.Tensor) -> bool:
        return self._layout(example).can_fuse

    def like(self, example: torch.Tensor) -> Value:
        layout = self._layout(example)
        return Value(layout.dtype, layout.sizes, layout.device, layout.strides)

    def offset(self, example: torch.Tensor) -> Size:
        return self._layout(example).offset

    def in_memory(self, tree: Any, contiguous: bool = False) -> Any:
        """`tree` with a buffer in place of each traced tensor."""
        stored = self._contiguous if contiguous else self._as_in_eager
        return map_leaves(lambda leaf: stored(leaf) if isinstance(leaf, Traced) else leaf, tree)

    def with_plain_rows(self, tree: Any) -> Any:
        """`tree` with strides (n, 1) for each buffer of shape [1, n].

        The first stride of such a matrix leads to no element, so the tracer may give it any value. But some libraries,
        such as that of `_int_mm`, need it to be at least n.
        """

        def plain(x: Any) -> Any:
            if not (isinstance(x, Value) and x.strides and x.shape[:-1] == (1,) and x.strides[1] == 1):
                return x
            if self.b.facts.at_most(x.shape[1], x.strides[0]):
                return x
            row = Value(x.dtype, x.sizes, x.device, (x.shape[1], 1), x.memory)
            return self.b.append("view", [x], [row], offset=0).output

        return map_leaves(plain, tree)

    def assign(self, target: Traced, source: Value) -> Traced:
        old = self._as_in_eager(target)
        new = Value(old.dtype, old.sizes, old.device, old.strides, old.memory)
        self.b.append("assign", [old, source], [new])
        return Traced(target.example, new, new)

    def _contiguous(self, item: Traced) -> Value:
        pure, strides = item.pure, sizes.contiguous_strides(item.pure.shape)
        if self.like(item.example).strides == strides:
            return self._as_in_eager(item)
        if self.can_fuse(item.example):
            return self.b.store(pure)
        result, layout = Value(pure.dtype, pure.sizes, pure.device, strides), {"memory_format": torch.contiguous_format}
        clone, source = torch.ops.aten.clone.default, self._as_in_eager(item)
        add_call(self.b, clone, [source], layout, [((), result)], "it is a copy for a custom op")
        return result

    def _as_in_eager(self, item: Traced) -> Value:
        if item.buffer is None:
            wanted, origin, self.b.origin = self.like(item.example), self.b.origin, item.origin
            if item.view_of:
                base = self._as_in_eager(item.view_of)
                wanted.base = base.memory
                offset = sizes.sub(self.offset(item.example), self.offset(item.view_of.example))
                item.buffer = self.b.append("view", [base], [wanted], offset=offset).output
                self.b.graph.viewed[item.buffer] = item.pure
            elif item.escapes:
                item.buffer = self.b.store(item.pure, wanted.strides)
            else:
                key = item.pure, wanted.strides
                item.buffer = self._shared[key] = self._shared.get(key) or self.b.store(*key)
            self.b.origin = origin
        return item.buffer
