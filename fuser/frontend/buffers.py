"""When a traced tensor gets memory, and which.

Each traced tensor is a pure value. It also becomes a buffer, with eager's very strides and aliasing, but only if an
unfused op or the caller asks for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from fuser.frontend.traced_sizes import TracedEmitter
from fuser.graph.calls import add_call
from fuser.graph.ir import Origin, Value, map_leaves
from fuser.ops.dtypes import SPELLINGS
from symbolic import sizes
from symbolic.shape_or_data import ShapeOrData
from symbolic.sizes import Shape, Size


@dataclass(eq=False)
class Traced:
    example: torch.Tensor
    pure: Value
    buffer: Value | None = None
    view_of: Traced | None = None  # never itself a view
    escapes: bool = False  # The caller will hold its memory, which must then be its own.
    origin: Origin = field(default_factory=Origin)


def is_dense(example: torch.Tensor) -> bool:
    return example.layout == torch.strided and not example.is_nested


class Buffers:
    def __init__(self, b: TracedEmitter, devices: Sequence[str]) -> None:
        self.b, self.devices = b, devices
        self._shared: dict[tuple[Value, Any], Value] = {}

    def can_fuse(self, example: torch.Tensor) -> bool:
        """A tensor with the negative bit set has the opposite of its values in memory."""
        is_plain = is_dense(example) and not example.is_neg()
        return is_plain and example.dtype in SPELLINGS and example.device.type in self.devices

    def like(self, example: torch.Tensor) -> Value:
        strides = self.b.shape(example.stride()) if is_dense(example) else None
        return Value(example.dtype, ShapeOrData(self.b.shape(example.shape)), example.device, strides)

    def offset(self, example: torch.Tensor) -> Size:
        return self.b.scalar(example.storage_offset()) if is_dense(example) else 0

    def in_memory(self, tree: Any, contiguous: bool = False) -> Any:
        """`tree` with a buffer in place of each traced tensor."""
        stored = self._contiguous if contiguous else self._as_in_eager
        return map_leaves(lambda leaf: stored(leaf) if isinstance(leaf, Traced) else leaf, tree)

    def laid_out(self, pure: Value, strides: Shape) -> Value:
        """A buffer for a library to read."""
        if pure.is_buffer and pure.strides == strides:
            return pure
        self._shared[pure, strides] = self._shared.get((pure, strides)) or self.b.store(pure, strides)
        return self._shared[pure, strides]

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
            elif item.escapes:
                item.buffer = self.b.store(item.pure, wanted.strides)
            else:
                key = item.pure, wanted.strides
                item.buffer = self._shared[key] = self._shared.get(key) or self.b.store(*key)
            self.b.origin = origin
        return item.buffer
