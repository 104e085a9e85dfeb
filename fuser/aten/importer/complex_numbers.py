"""Import an op on complex numbers as ops on pairs of reals.

A complex tensor is always a buffer too, so that the rest of the importer need not know of pairs. That buffer is a view
of a real one with a last axis of 2. Like any other, it is never written unless an unfused op or the caller needs it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import fx

from fuser.aten.importer.buffers import Traced, is_dense
from fuser.aten.importer.fused import check_layouts
from fuser.aten.importer.state import ImportState
from fuser.aten.importer.unfused import FOR_A_LIBRARY, LIBRARY_OPS, unfused
from fuser.aten.rules import Unfusible
from fuser.aten.rules.complex_numbers import PART_TYPES, Complex, ComplexEmitter, complex_rule_for, join, split
from fuser.graph.calls import add_call, returns_a_view
from fuser.graph.ir import Value, leaves, map_leaves
from fuser.graph.primitives.dtypes import QUARTERS
from fuser.symbolic import sizes
from fuser.symbolic.shape_or_data import ShapeOrData
from fuser.torch_private import operators
from fuser.torch_private.fakes import OpOverload

aten = torch.ops.aten


def _tensors(node: fx.Node) -> list[torch.Tensor]:
    """Its results, and then its operands."""
    examples = leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    return [each for each in examples if isinstance(each, torch.Tensor)]


class ComplexNumbers:
    def __init__(self, state: ImportState) -> None:
        self.state, self.b = state, state.b
        self.pairs: dict[Value, Complex] = {}  # by the complex buffer
        self.reals: dict[Value, tuple[Value, Value]] = {}  # for one that a kernel computes: both parts, and their store

    @staticmethod
    def takes(node: fx.Node) -> bool:
        return any(each.dtype.is_complex for each in _tensors(node))

    def results_of(self, node: fx.Node, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises `Unfusible` as `fused` does."""
        state, (name, overload), tensors = self.state, operators.names_of(op), _tensors(node)
        is_pytorchs = op.namespace == "aten" or op is torch.ops.prims.convert_element_type.default
        if not (is_pytorchs and (rule := complex_rule_for(name, overload))):
            is_librarys = LIBRARY_OPS.search(name) or "fft" in name
            raise Unfusible(FOR_A_LIBRARY if is_librarys else "fuser has no rule for it on complex numbers")
        examples, is_view = list(leaves(node.meta["val"])), returns_a_view(op)
        if not all(map(self._can_fuse, tensors)) or kwargs.get("pin_memory") or (examples[0].is_conj() and not is_view):
            raise Unfusible("kernels handle only dense tensors of complex64 and complex128")
        check_layouts(state, node, examples, None)

        state.work_on(examples[0].device)
        self.b.writes_input, first = False, len(state.graph.nodes)
        pure_args, pure_kwargs = map_leaves(self._operand, (args, kwargs))
        found = rule(ComplexEmitter(self.b, _part_type(node, name)), *pure_args, **pure_kwargs)
        state.check_early(node, first)
        if is_view and isinstance(args[0], Traced):  # The gradient of `z * 1j` takes the conjugate of a number.
            return self._viewed(node, op, args, kwargs, found)
        (example,), escapes = examples, node in state.escaping
        if isinstance(found, Complex):
            return self._stored(found, example)
        return Traced(example, self._shaped(found, example), escapes=escapes, origin=self.b.origin)

    def _can_fuse(self, example: torch.Tensor) -> bool:
        if not example.dtype.is_complex:
            return self.state.buffers.can_fuse(example) and example.dtype not in QUARTERS
        is_plain = is_dense(example) and not example.is_neg()
        return is_plain and example.dtype in PART_TYPES and example.device.type in self.state.buffers.devices

    def _operand(self, given: Any) -> Any:
        if not isinstance(given, Traced):
            return given
        if not given.example.dtype.is_complex:
            return given.pure
        if given.pure not in self.pairs:
            self.pairs[given.pure] = self._read(given)
        return self.pairs[given.pure]

    def _read(self, given: Traced) -> Complex:
        """A tensor may be lazily conjugated. A gradient or a library's result may be so though its example is not."""
        z, is_conjugated = self.state.buffers.in_memory(given), given.example.is_conj()
        for op in (*[aten._conj.default] * is_conjugated, aten.resolve_conj.default):
            z = self._view(op, z, Value(z.dtype, z.sizes, z.device, z.strides))
        pair = split(self.b, self._view(aten.view_as_real.default, z, _as_reals(z)))
        return Complex(pair.real, self.b.neg(pair.imag)) if is_conjugated else pair

    def _view(self, op: OpOverload, source: Value, result: Value) -> Value:
        add_call(self.b, op, [source], {}, [((), result)], "")
        return result

    def _shaped(self, value: Value, example: torch.Tensor) -> Value:
        shape = self.b.common_shape(value.shape, self.state.buffers.like(example).shape)
        return self.state.as_traced(self.b.broadcast(value, shape), example)

    def _shaped_pair(self, pair: Complex, example: torch.Tensor) -> Complex:
        b, like = self.b, self.state.buffers.like(example)
        if pair.real.shape != like.shape or pair.imag.shape != like.shape:
            pair = pair.map(lambda x: b.relabel(b.broadcast(x, b.common_shape(x.shape, like.shape)), like.shape))
        for part in (pair.real, pair.imag):
            part.eager_strides = part.eager_strides or like.strides
        return pair

    def _stored(self, pair: Complex, example: torch.Tensor) -> Traced:
        z, pair = self.state.buffers.like(example), self._shaped_pair(pair, example)
        joined = join(self.b, pair)
        joined.eager_strides = joined.eager_strides or _as_reals(z).strides
        self.pairs[z], self.reals[z] = pair, (joined, store := self.b.store(joined, _as_reals(z).strides))
        return Traced(example, z, self._view(aten.view_as_complex.default, store, z))

    def _viewed(self, node: fx.Node, op: OpOverload, args: Any, kwargs: Any, found: Any) -> Any:
        """The view in memory is the op's own, but kernels read `found`."""
        if op is aten.view_as_real.default and (reals := self.reals.get(args[0].pure)):
            return Traced(node.meta["val"], *reals)
        views = unfused(self.state, node, op, args, kwargs, "")
        for view, pure in zip(leaves(views), leaves(found), strict=True):
            if isinstance(pure, Complex):
                self.pairs[view.pure] = self._shaped_pair(pure, view.example)
            else:
                view.pure = self._shaped(pure, view.example)
        return views


def _as_reals(z: Value) -> Value:
    strides = (*(sizes.mul(each, 2) for each in z.strides or ()), 1)
    return Value(PART_TYPES[z.dtype], ShapeOrData((*z.shape, 2)), z.device, strides)


def _part_type(node: fx.Node, name: str) -> torch.dtype:
    """An op computes in its result's type, or else in that of its operands."""
    result, *_ = tensors = _tensors(node)
    if name in ("eq", "ne"):
        operands: Any = fx.node.map_arg(node.args, lambda each: each.meta["val"])
        return PART_TYPES[torch.result_type(*operands)]
    if name == "linalg_vector_norm":
        return result.dtype
    return next(PART_TYPES[each.dtype] for each in tensors if each.dtype.is_complex)
