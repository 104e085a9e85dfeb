"""The reference for a value that eager never has, such as a norm's sum: a group's primitives, run one by one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fuser.graph.formulas import to_formula
from fuser.graph.primitives import dtypes
from fuser.graph.primitives.movement import MOVEMENT
from fuser.groups.group import OpLoweringGroup
from fuser.kernel.ir import Apply, Combiner, Constant
from fuser.runtime.program.formula import evaluate
from fuser.symbolic.sizes import is_symbolic
from fuser.tools.verifying.judging import Precision, widened
from fuser.torch_private import scans

_LOW = (1 << 32) - 1


def _philox(seed: Tensor, counter: Tensor) -> Tensor:
    key, low, high = seed & _LOW, counter & _LOW, ((counter >> 32) + (seed >> 32)) & _LOW
    for _ in range(10):
        product = low * 0xD256D193
        low, high, key = (product >> 32) & _LOW ^ key ^ high, product & _LOW, (key + 0x9E3779B9) & _LOW
    return high << 32 | low


def _divides(divide: Callable[..., Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """An integer divisor may be zero where the result is not selected."""
    return lambda a, b: divide(a, b) if a.is_floating_point() else divide(a, b.masked_fill(b == 0, 1)) * (b != 0)


def _polynomial(
    n: Tensor, first: Tensor, a: Tensor, a_step: Tensor, c: Tensor, c_step: Tensor, d_step: Tensor
) -> Tensor:
    before, last = torch.ones_like(first), first
    for k in range(1, int(n.nan_to_num(0, 0, 0).max()) if n.numel() else 0):
        following = ((a + a_step * k) * last - (c + c_step * k) * before) / (1 + d_step * k)
        before, last = last, following.where(k < n.trunc(), last)
    return last.where(n != 0, 1)


# The others have their name in `torch`.
_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("cast", "narrow", "checked"), lambda x, *_: x),
    "fma": lambda a, b, c: a * b + c,
    "quotient": _divides(functools.partial(torch.div, rounding_mode="trunc")),
    "fmod": _divides(torch.fmod),
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "philox": _philox,
    "select": torch.where,
    "exp_nonpositive": torch.exp,
    "erfcx": torch.special.erfcx,
    "cyl_bessel_i0": torch.special.i0,
    "cyl_bessel_i1": torch.special.i1,
    "rint": torch.round,
    "whole_power": lambda base, exponent: base.pow(exponent.clamp(min=0)),
    "polynomial": _polynomial,
}
_REDUCTIONS = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}


def elementwise(name: str) -> Callable[..., Tensor]:
    return _ELEMENTWISE.get(name) or getattr(torch, name)


def _moved(op: str, x: Tensor, indices: Sequence[Tensor], attrs: Mapping[str, Any], shape: Sequence[int]) -> Tensor:
    if op in ("broadcast", "reshape"):
        return x.expand(shape) if op == "broadcast" else x.reshape(shape)
    if op == "permute":
        return x.permute(attrs["axes"])
    lines = [torch.arange(n, device=x.device).reshape(-1, *[1] * (len(shape) - 1 - i)) for i, n in enumerate(shape)]
    if op == "gather":
        given = iter(indices)
        at = [next(given) if axis is None else lines[axis] for axis in attrs["axes"]]
    else:
        at, axis = lines[: x.dim()], attrs["axis"]
        at[axis] = at[axis] * attrs["step"] + (attrs["start"] if op == "slice" else lines[-1] * attrs["dilation"])
    if not x.numel():
        return x.new_zeros(shape)
    # An index may be out of range where the result is not selected.
    return x[tuple(each.clamp(0, size - 1) for each, size in zip(at, x.shape))].expand(shape)


def _scattered(target: Tensor, indices: list[Tensor], source: Tensor, attrs: Mapping[str, Any]) -> Tensor:
    places = torch.arange(target.numel(), device=target.device).reshape(target.shape)
    for op, shape, _, step in reversed(attrs["route"]):
        taken = [indices.pop() for axis in dict(step).get("axes", ()) if axis is None][::-1]
        skips = op == "gather" and dict(step)["failure"] is None  # A negative index then writes nothing.
        places = _moved(op, places, [index.clamp(min=0) if skips else index for index in taken], dict(step), shape)
        for index in taken if skips else ():
            places = places.masked_fill(index < 0, -1)
    is_written = places.flatten() >= 0
    arguments = target.flatten(), 0, places.flatten()[is_written], source.flatten()[is_written]
    written = (
        torch.scatter_reduce(*arguments, _REDUCTIONS[attrs["combine"]])
        if attrs["combine"]
        else torch.scatter(*arguments)
    )
    return written.reshape(target.shape)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """In the type of a kernel's sums. A GPU's library has no product of integers, and float64 holds those exactly."""
    wide = dtypes.working(left.dtype) if left.is_floating_point() else torch.float64
    return left.to(wide) @ right.to(wide)


def _grouped_product(ragged: str, left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    stretches = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])]
    if ragged == "depth":
        return torch.stack([_product(left[:, own], right[own]) for own in stretches])
    grouped = torch.cat([_product(left[own], matrix) for own, matrix in zip(stretches, right)])
    return torch.cat([grouped, grouped.new_zeros(len(left) - len(grouped), grouped.shape[1])])


def _combined(combiner: Combiner, *both: Tensor) -> list[Tensor]:
    """Floats stay in the type that they are given in, which may be wider than the kernel's."""
    found = dict(zip(combiner.parameters, both))
    floats = next((each.dtype for each in both if each.is_floating_point()), torch.float64)
    for ref in combiner.kernel.needed_for(combiner.results, found.__contains__):
        op = combiner.kernel.body[ref]
        dtype, args = floats if op.dtype.is_floating_point else op.dtype, [found[arg] for arg in op.args]
        if isinstance(op, Constant):
            found[ref] = torch.full_like(both[0], op.value, dtype=dtype)
        else:
            found[ref] = (elementwise(op.name)(*args) if isinstance(op, Apply) else args[0]).to(dtype)
    return [found[ref] for ref in combiner.results]


def _history(matrix: Tensor, others: Sequence[Tensor], attrs: Mapping[str, Any]) -> Tensor:
    states, cell, way = attrs["states"], attrs["cell"], -1 if attrs["reverse"] else 1
    made = [[*others[:states], *[torch.zeros_like(others[0])] * (len(cell.results) - states)]]
    for rows in list(zip(*others[states:]))[::way]:
        sums = torch.cat(made[-1], 1)[:, : len(matrix)] @ matrix
        made.append(_combined(cell, *sums.chunk(attrs["sums"], 1), *made[-1][:states], *rows))
    return torch.stack([torch.cat(each, 1) for each in made[::way]])


def _result(
    op: str, inputs: list[Tensor], attrs: Mapping[str, Any], shape: Sequence[int], device: torch.device
) -> Tensor:
    match op:
        case "full":
            dtype = torch.float64 if isinstance(attrs["value"], float) else torch.int64
            return torch.tensor(attrs["value"], dtype=dtype, device=device).expand(shape)
        case "iota":
            return torch.arange(shape[0], device=device)
        case "store" | "assign":
            return _scattered(inputs[0], inputs[1:-1], inputs[-1], attrs) if "route" in attrs else inputs[-1]
        case "concat":
            return torch.cat(inputs, attrs["axis"])
        case "reduce":
            axes = attrs["axes"]
            rows = inputs[0].movedim(axes, tuple(range(-len(axes), 0))).flatten(-len(axes))
            return getattr(rows, _REDUCTIONS[attrs["kind"]])(-1)
        case "contract":
            return _product(*inputs[:2])
        case "grouped_contract":
            return _grouped_product(attrs["ragged"], *inputs)
        case "recurrence":
            return _history(inputs[0], inputs[1:], attrs)
        case "user_scan":
            terms = [each.movedim(attrs["axes"][0], 0) for each in inputs]
            scanned = scans.tree(functools.partial(_combined, attrs["combiner"]), terms)[attrs["part"]]
            return scanned.movedim(0, attrs["axes"][0])
        case "reduce_scans":
            return getattr(inputs[0], _REDUCTIONS[attrs["kind"]])(-1)
        case "sort":
            (x,), (axis,), down = inputs, attrs["axes"], attrs["descending"]
            if attrs["kind"] in ("stable", "unstable"):
                return x.sort(dim=axis, descending=down, stable=attrs["kind"] == "stable")[attrs["part"]]
            return x.topk(shape[axis], axis, down, attrs["kind"] == "top")[attrs["part"]]
        case "scan":
            scanned = getattr(inputs[0], f"cum{attrs['kind']}")(attrs["axes"][0])
            return scanned if isinstance(scanned, Tensor) else scanned.values
    if op in MOVEMENT or op == "gather":
        return _moved(op, inputs[0], inputs[1:], attrs, shape)
    return elementwise(op)(*inputs)


@dataclass(frozen=True)
class Primitives:
    group: OpLoweringGroup  # a canonical one
    scalars: dict[str, Any]
    result: int

    def known(self, item: Any) -> Any:
        if type(item) is tuple:
            return tuple(map(self.known, item))
        return evaluate(to_formula(item), self.scalars) if is_symbolic(item) else item

    def __call__(self, operands: Sequence[Tensor], precision: Precision) -> Tensor:
        group, found = self.group, dict[int, Tensor]()

        def define(value: int, tensor: Tensor) -> None:
            dtype = widened(group.dtypes[value]) if precision else group.dtypes[value]
            found[value] = (precision or torch.as_tensor)(tensor.to(group.device, dtype))

        for argument, operand in zip(group.arguments, operands):
            define(argument.value, operand)
        for op in (each for each in group.ops if each.result <= self.result):
            attrs, inputs = {name: self.known(each) for name, each in op.attrs.items()}, [found[i] for i in op.inputs]
            define(op.result, _result(op.op, inputs, attrs, self.known(group.shape(op.result)), group.device))
        return found[self.result]
