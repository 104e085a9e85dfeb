"""Spell values that have the lanes of `REGISTER` as explicit vectors, with the types of include/vectors.h.

The C compiler's own vectoriser gives all types one size of vector, so a loop over 16 bytes of codes makes only four
floats at a time. Here all types have the same number of lanes. What has no vector form is computed lane by lane, from
its scalar code, so any expression can be spelled.
"""

from __future__ import annotations

from collections.abc import Callable

import torch

from fuser.graph.primitives import dtypes
from fuser.graph.primitives.dtypes import SPELLINGS
from fuser.loops import expressions as e
from fuser.loops import ir

MOST_LANES = 16
# Its lanes are those of the processor's vector of floats: 4, 8 or 16, as the C compiler finds.
REGISTER = e.TileAxis("register", MOST_LANES)
IN_REGISTER = frozenset([REGISTER])
LANES, HALF_LANES, REGISTERS = map(e.MachineConstant, ("FZ_LANES", "FZ_HALF_LANES", "FZ_REGISTERS"))

_TYPES: dict[e.ValueType, str] = {
    torch.float32: "fz_floats", torch.float64: "fz_doubles", torch.float16: "fz_halves",
    torch.int64: "fz_longs", e.INDEX: "fz_longs",
}  # fmt: skip
_INTS = "fz_ints"  # for all the others
SMALL_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32)
_WIDENING_LOADS: dict[e.ValueType, str] = {
    torch.bool: "fz_load_u8({0}) != 0",
    torch.int8: "fz_load_i8({0})",
    torch.int16: "fz_load_i16({0})",
    torch.bfloat16: "fz_load_u16({0})",
    **dict.fromkeys((torch.uint8, *dtypes.QUARTERS), "fz_load_u8({0})"),
}
# From a lane of 32 bits to the number that a narrower type would hold.
_WRAPS: dict[e.ValueType, str] = {
    torch.uint8: "{0} & 255", torch.int8: "{0} << 24 >> 24", torch.int16: "{0} << 16 >> 16",
    **dict.fromkeys(dtypes.QUARTERS, "{0} & 255"),
}  # fmt: skip

_ARITHMETIC = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "neg": "-{0}"}
_SIGNS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_COMPARISONS = {name: f"{{0}} {sign} {{1}}" for name, sign in _SIGNS.items()}
_LOGIC = {"and": "{0} & {1}", "or": "{0} | {1}", "xor": "{0} ^ {1}", "select": "fz_select_ints({0}, {1}, {2})"}
_MAY_OVERFLOW = {**_ARITHMETIC, "shift_left": "{0} << {1}", "not": "~{0}"}
_ON_INTEGERS = {
    **_MAY_OVERFLOW, **_COMPARISONS, **_LOGIC,
    "shift_right": "{0} >> {1}",
    "minimum": "fz_select_ints({0} < {1}, {0}, {1})",
    "maximum": "fz_select_ints({0} > {1}, {0}, {1})",
}  # fmt: skip
_PRIMITIVES: dict[e.ValueType, dict[str, str]] = {
    torch.float32: {
        **_ARITHMETIC, **_COMPARISONS,
        "div": "{0} / {1}",
        "fma": "fz_fma_floats({0}, {1}, {2})",
        "abs": "(fz_floats)((fz_ints){0} & INT32_MAX)",
        "select": "fz_select_floats({0}, {1}, {2})",
    },
    torch.float16: {"select": "fz_select_halves({0}, {1}, {2})"},
    **{each: {"select": _LOGIC["select"]} for each in (torch.bfloat16, *dtypes.QUARTERS)},
    torch.bool: {**_LOGIC, "not": "~{0}"},
    **dict.fromkeys(SMALL_INTEGERS, _ON_INTEGERS),
}  # fmt: skip
_CONVERSIONS: dict[tuple[e.ValueType, e.ValueType], str] = {
    (torch.bfloat16, torch.float32): "fz_from_bf16s({0})",
    (torch.float32, torch.bfloat16): "fz_to_bf16s({0})",
    (torch.float16, torch.float32): "fz_from_f16s({0})",
    (torch.float32, torch.float16): "fz_to_f16s({0})",
    (torch.bool, torch.float32): "__builtin_convertvector(-{0}, fz_floats)",
    **{(each, torch.float32): "__builtin_convertvector({0}, fz_floats)" for each in SMALL_INTEGERS},
    **{(each, torch.bool): "{0} != 0" for each in SMALL_INTEGERS},
    **{(torch.bool, each): "-{0}" for each in SMALL_INTEGERS},
}


def type_of(dtype: e.ValueType) -> str:
    return _TYPES.get(dtype, _INTS)


def primitive_form(name: str, dtype: e.ValueType) -> str | None:
    """The template of a primitive whose last operand has this type, if it has a vector form."""
    template = _PRIMITIVES.get(dtype, {}).get(name)
    return _WRAPS[dtype].format(f"({template})") if template and name in _MAY_OVERFLOW and dtype in _WRAPS else template


def conversion_form(source: e.ValueType, target: e.ValueType, keeps_bits: bool) -> str | None:
    if source == target or (source in SMALL_INTEGERS and target == torch.int32):
        return "{0}"
    if keeps_bits and {source, target} == {torch.float32, torch.int32}:
        return f"({type_of(target)}){{0}}"
    if target in _WRAPS and (source in SMALL_INTEGERS or (keeps_bits and source in dtypes.QUARTERS)):
        return _WRAPS[target]
    return None if keeps_bits else _CONVERSIONS.get((source, target))


def lane_of(local: e.Local) -> str:
    """One lane of a vector, as scalar code expects it."""
    return f"({local.name}[lane] & 1)" if local.dtype == torch.bool else f"{local.name}[lane]"


def _first_offset(offset: e.Expr) -> e.Expr | None:
    """That of the first lane, if the lanes' offsets are consecutive."""
    match offset:
        case e.Lane():
            return e.Extent(0)
        case e.IndexOp("+", first, e.Lane()) if not first.tile:
            return first
    return None


class VectorSpeller:
    def __init__(self, scalar: Callable[[e.Expr], str]) -> None:
        """`scalar` spells an expression for the one lane whose number is `lane`."""
        self.scalar = scalar

    def statement(self, statement: ir.Let | ir.Declare | ir.Assign) -> str:
        local, value = statement.local, statement.value
        assert value is not None
        declared = {ir.Let: f"const {type_of(local.dtype)} ", ir.Declare: f"{type_of(local.dtype)} ", ir.Assign: ""}
        return f"{declared[type(statement)]}{local.name} = {self.vector(value)};"

    def write(self, write: ir.Write) -> str:
        """It has no mask, and consecutive offsets."""
        first, dtype, value = _first_offset(write.offset), write.buffer.dtype, self.vector(write.value)
        assert first is not None and write.mask is None and not write.kind
        place, stored = self.scalar(e.Address(write.buffer, first)), type_of(dtype)
        if stored == _INTS and dtype != torch.int32:
            stored = f"FZV_OF({SPELLINGS[dtype].c_memory})"
            value = f"__builtin_convertvector({f'-({value})' if dtype == torch.bool else value}, {stored})"
        return f"FZ_STORE({stored}, {place}, {value});"

    def vector(self, value: e.Expr) -> str:
        if not value.tile:
            return f"FZ_SPREAD({type_of(value.dtype)}, {self._as_lane(value)})"
        return self._whole(value) or f"FZ_EACH_LANE({type_of(value.dtype)}, {self._as_lane(value)})"

    def _as_lane(self, value: e.Expr) -> str:
        text = self.scalar(value)
        if value.dtype == torch.bool:
            return f"-({text})"
        return f"({SPELLINGS[value.dtype].c})({text})" if isinstance(value.dtype, torch.dtype) else text

    def _whole(self, value: e.Expr) -> str | None:
        match value:
            case e.Local(name):
                return name
            case e.Spread(scalar):
                return self.vector(scalar)
            case e.Convert(e.Lane(), torch.int32):
                return "FZ_LANE_NUMBERS"
            case e.Convert(source, dtype, keeps_bits):
                return self._filled(conversion_form(source.dtype, dtype, keeps_bits), value)
            case e.Primitive("select", (condition, a, b)) if not condition.tile:
                return f"{self.scalar(condition)} ? {self.vector(a)} : {self.vector(b)}"
            case e.Primitive(name, operands):
                return self._filled(primitive_form(name, operands[-1].dtype), value)
            case e.Lookup(table, code):
                return f"fz_look_up({self.scalar(table)}, {self.vector(code)})"
            case e.Read(buffer, offset, None) if first := _first_offset(offset):
                load = _WIDENING_LOADS.get(buffer.dtype, f"FZ_LOAD({type_of(buffer.dtype)}, {{0}})")
                return load.format(self.scalar(e.Address(buffer, first)))
            case e.Read(buffer, e.IndexOp("+", start, e.IndexOp("%", e.Lane(), period)), None) if period is HALF_LANES:
                assert buffer.dtype == torch.float32 and not start.tile
                return f"fz_load_twice({self.scalar(e.Address(buffer, start))})"
        return None

    def _filled(self, template: str | None, value: e.Expr) -> str | None:
        if template is None:
            return None
        operands = ((each, self.vector(each)) for each in value.operands)
        is_bare = (e.Local, e.Literal, e.Extent)
        return template.format(*(text if isinstance(each, is_bare) else f"({text})" for each, text in operands))
