"""Watch a model's calls of PyTorch as it is traced, for what `torch.export` would lose in silence."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fuser.frontend.export.arguments.strides import MAY_COPY
from fuser.runtime.errors import UnsupportedError
from fuser.torch_private.exported_programs import depends_on_inputs, is_transformed, pytree, version_of
from fuser.torch_private.running import wraps_tensors

_DATA: Any = torch.Tensor.data
_READS_STRIDES = "is_contiguous", "stride", "as_strided"
_IN_PLACE = re.compile(r".*[^_]_|__setitem__|__i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift)__")


class RealTensorWritten(BaseException):
    """The model was about to write a tensor that has no stand-in. Its own handlers are not to catch this."""


def ask_what_is_squeezed(x: Any, dim: Any = None) -> None:
    """Guard on whether each squeezed size is 1. The result's rank depends on it, so one trace cannot serve both."""
    dims = range(x.dim()) if dim is None or not x.dim() else [dim] if isinstance(dim, int) else dim
    for each in dims:
        if -x.dim() <= each < x.dim() and depends_on_inputs(x.shape[each]):
            bool(x.shape[each] == 1)


def memory_of(tensor: torch.Tensor) -> Any:
    """A key that is the same for a tensor and all its views."""
    is_plain = tensor.layout == torch.strided and not wraps_tensors(tensor) and not is_transformed(tensor)
    return tensor.untyped_storage() if is_plain else id(tensor)


class Observer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.arguments: Sequence[Any] = ()  # the leaves of the call's arguments
        self.stand_ins: dict[int, torch.Tensor] = {}  # by the id of a real tensor
        self.rebound: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # by its id: a tensor, and its new `.data`
        self.sees_layouts: dict[int, bool] = {}  # by leaf: whether the model tells only if it is contiguous
        self.sees_offsets: set[int] = set()  # the leaves that it asks where in their storage they start
        self.guards_real_tensors = True
        self._writes = collections.Counter[Any]()
        self._maybe_copies: list[tuple[int, bool, torch.Tensor, torch.Tensor, tuple[int, int]]] = []

    def current(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = self.stand_ins.get(id(tensor), tensor)
        return self.rebound[id(tensor)][1] if id(tensor) in self.rebound else tensor

    def writes_to(self, tensor: torch.Tensor) -> int:
        """A number that grows with each write to the tensor's memory.

        Writes are counted by ops' names, since inference mode has no versions. Versions catch those that names miss.
        """
        return self._writes[memory_of(tensor)] + version_of(tensor)

    def is_traced(self, tensor: torch.Tensor) -> bool:
        """Whether a write to it would be traced, and not carried out."""
        return not (self.guards_real_tensors and _is_real(self.stand_ins.get(id(tensor), tensor)))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        name, given = getattr(func, "__name__", "").partition(".")[0], args
        if func is torch.autograd.grad and any(map(is_transformed, pytree.tree_leaves(args[0]))):
            raise UnsupportedError(
                "torch.export cannot trace torch.func.grad, vjp or jacrev; "
                "call torch.autograd.grad under torch.enable_grad() instead"
            )
        if self.stand_ins or self.rebound:
            args, kwargs = pytree.tree_map_only(torch.Tensor, self.current, (args, kwargs))
        is_data = getattr(func, "__self__", None) is _DATA
        writes = _IN_PLACE.fullmatch(name) or kwargs.get("inplace") or (is_data and name == "__set__")
        if (writes or "out" in kwargs) and name != "requires_grad_":
            for each in filter(torch.is_tensor, pytree.tree_leaves((args[:1] if writes else (), kwargs.get("out")))):
                if not self.is_traced(each):
                    raise RealTensorWritten
                self._writes[memory_of(each)] += not is_data
        if is_data:  # The tracer sees neither that `x.data` is a view of `x`, nor an assignment to it.
            if name == "__get__":
                return args[0].detach()
            target = self.stand_ins.get(id(given[0]), given[0])
            self.rebound[id(target)] = target, args[1]
            return None
        if name in ("squeeze", "squeeze_") and args:
            ask_what_is_squeezed(args[0], args[1:] if len(args) > 2 else (*args, kwargs.get("dim"))[1])
        if name == "max_pool1d" and args and any(map(depends_on_inputs, args[0].shape)):
            return F.max_pool1d_with_indices(*args, **kwargs)[0]  # `max_pool1d` would make each size a constant.
        result = func(*args, **kwargs)
        if name == "contiguous" and result is args[0] and self._leaves_holding(result):
            # PyTorch has returned its operand without recording the op, which would copy an argument of other strides.
            result = torch.ops.aten.contiguous(torch.ops.aten.alias(result), **kwargs)
        if args and (name in MAY_COPY or name in _READS_STRIDES or (name == "to" and "memory_format" in kwargs)):
            self._note_layout(name, args[0], result, is_plain=len(args) == 1 and not kwargs)
        if name == "storage_offset":
            self.sees_offsets.update(self._leaves_holding(args[0]))
        return result

    def _leaves_holding(self, x: Any) -> list[int]:
        """The arguments whose memory it lies in."""
        tensors = ((leaf, each) for leaf, each in enumerate(self.arguments) if torch.is_tensor(each))
        return [leaf for leaf, each in tensors if torch.is_tensor(x) and memory_of(x) == memory_of(each)]

    def _note_layout(self, name: str, x: Any, result: Any, is_plain: bool) -> None:
        for leaf in self._leaves_holding(x):
            only_contiguity = name.endswith("contiguous") and is_plain and x is self.arguments[leaf]
            if name in _READS_STRIDES:
                self._sees(leaf, only_contiguity, x)
            else:
                versions = self.writes_to(x), self.writes_to(result)
                self._maybe_copies.append((leaf, only_contiguity, x, result, versions))

    def finish(self) -> None:
        """Whether a result is a view or a copy shows once either it or its operand is written."""
        for leaf, only_contiguity, x, result, versions in self._maybe_copies:
            if versions != (self.writes_to(x), self.writes_to(result)):
                self._sees(leaf, only_contiguity, x)

    def _sees(self, leaf: int, only_contiguity: bool, x: torch.Tensor) -> None:
        self.sees_layouts[leaf] = self.sees_layouts.get(leaf, True) and only_contiguity
        if x is not self.arguments[leaf]:  # A transpose, for one, is contiguous where a size is 1.
            ask_what_is_squeezed(x)


def _is_real(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and not is_transformed(value)
