"""The elementwise primitives. Each is defined once here, with its type rule, its cost and its code on each target.

Code is a template in which `{0}`, `{1}` and `{2}` are the operands. Those are always names, so they may be repeated.
A template is a string, or a dict of strings by operand type. The most specific key is used: the type's name ("f32"),
then its category ("float", "int" or "bool"), then "". In C, `{f}` is libm's suffix for the type ("f" for float32, as
in `sqrtf`) and `{t}` is the type's name, as in `fz_fma_f32`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import torch

from fuser.graph.primitives import dtypes, triton_loops

Template = str | Mapping[str, str]


class Typing(Enum):
    SAME = "the operands' common type"
    FLOAT = "the operands' common type, or the default float type if that is not a float"
    COMPARE = "bool"


@dataclass(frozen=True)
class Elementwise:
    name: str
    arity: int
    triton: Template
    c: Template
    typing: Typing = Typing.SAME
    cost: int = 1  # roughly, instructions
    jumps: bool = False  # It is discontinuous, so its half-precision operands are first rounded, as in eager.
    rough_triton: str | None = None  # cheaper float32 code, ample for a result that is rounded to 16 bits
    # One approximate float32 instruction of a GPU, for attention's weights. It may flush a subnormal result to zero.
    rough_ptx: str | None = None
    c_carried: str | None = None  # C code with less latency, for updating an accumulator
    triton_helper: str = ""  # a function that its Triton code calls
    # The files of fuser/targets/c/include that its C code needs besides math.h, in the order to include them.
    c_headers: tuple[str, ...] = ()
    on_bool: str | None = None  # the primitive to use for bool operands, such as "or" for "add"


ELEMENTWISE: dict[str, Elementwise] = {}


def pick(template: Template, dtype: torch.dtype) -> str:
    if isinstance(template, str):
        return template
    keys = dtypes.short_name(dtype), ("bool", "int", "float")[dtypes.category(dtype)], ""
    return next(template[key] for key in keys if key in template)


def define(name: str, arity: int, triton: Template, c: Template | None = None, **traits: Any) -> None:
    ELEMENTWISE[name] = Elementwise(name, arity, triton, c or triton, **traits)


def library(name: str, arity: int = 1, *, cost: int = 20, c_headers: tuple[str, ...] = (), **traits: Any) -> None:
    """A function that libdevice and libm both have. With `c_headers`, float32 uses their `fz_NAME_f32` instead."""
    operands = ", ".join(f"{{{i}}}" for i in range(arity))
    c = {"": f"__builtin_{name}{{f}}({operands})"}
    if c_headers:
        c["f32"] = f"fz_{name}_f32({operands})"
    define(name, arity, f"libdevice.{name}({operands})", c, typing=FLOAT, cost=cost, c_headers=c_headers, **traits)


FLOAT = Typing.FLOAT
LOG2_E = "1.4426950408889634"
EXPONENTIALS, LOGARITHMS = ("exponentials.h",), ("logarithms.h",)
TRIGONOMETRY, INVERSE_TRIGONOMETRY = ("wide.h", "trigonometry.h"), ("inverse_trigonometry.h",)
POWERS, SPECIAL = ("wide.h", "powers.h"), ("wide.h", "special.h")

define("add", 2, "{0} + {1}", on_bool="or")
define("sub", 2, "{0} - {1}")
define("mul", 2, "{0} * {1}", on_bool="and")
define("fma", 3, "tl.fma({0}, {1}, {2})", "fz_fma_{t}({0}, {1}, {2})", typing=FLOAT)
define("neg", 1, {"float": "{0} * -1.0", "": "-{0}"}, "-{0}")  # Triton's minus is 0 - x, which loses a zero's sign.
define("abs", 1, "tl.abs({0})", {"float": "__builtin_fabs{f}({0})", "": "{0} < 0 ? -{0} : {0}"})
define(
    "div", 2, {"f32": "tl.div_rn({0}, {1})", "": "{0} / {1}"}, "{0} / {1}",
    typing=FLOAT, cost=4, rough_triton="{0} / {1}",
)  # fmt: skip
# Integer `quotient` and `fmod` round towards zero. C avoids x / 0 and INT_MIN / -1, on which a CPU traps.
define("quotient", 2, "{0} // {1}", "{1} == 0 ? 0 : {1} == -1 ? -{0} : {0} / {1}", cost=12)
define(
    "fmod", 2, {"float": "libdevice.fmod({0}, {1})", "": "{0} % {1}"},
    {"f32": "fz_fmod_f32({0}, {1})", "f64": "__builtin_fmod({0}, {1})", "": "{1} == 0 || {1} == -1 ? 0 : {0} % {1}"},
    cost=12, jumps=True, c_headers=POWERS,
)  # fmt: skip

for _name, _sign, _logical in (("maximum", ">=", "or"), ("minimum", "<=", "and")):
    _c = f"({{0}} {_sign} {{1}}) | ({{0}} != {{0}}) ? {{0}} : {{1}}"
    define(
        _name, 2, {"float": f"tl.{_name}({{0}}, {{1}}, tl.PropagateNan.ALL)", "": f"tl.{_name}({{0}}, {{1}})"},
        {"f32": f"fz_{_name}_f32({{0}}, {{1}})", "": _c}, c_carried=_c, on_bool=_logical,
    )  # fmt: skip
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    _c = f"{{0}} {_sign} {{1}}"
    _triton = {"bool": f"{{0}}.to(tl.uint8) {_sign} {{1}}.to(tl.uint8)", "": _c}
    define(_name, 2, _triton, _c, typing=Typing.COMPARE, jumps=True)
define("signbit", 1, "libdevice.signbit({0}) != 0", "__builtin_copysign{f}(1, {0}) < 0", typing=Typing.COMPARE)

define("and", 2, "{0} & {1}")
define("or", 2, "{0} | {1}")
define("xor", 2, "{0} ^ {1}")
define("not", 1, {"bool": "{0} == 0", "": "~{0}"})
define("shift_left", 2, "{0} << {1}", "(uint64_t){0} << ({1} & 63)")
define("shift_right", 2, "{0} >> {1}", "(int64_t){0} >> ({1} & 63)")
define(  # 64 random bits from a seed and a counter, as in index.h
    "philox", 2, "philox({0}, {1})", "fz_philox({0}, {1})", cost=24,
    triton_helper="""@triton.jit
def philox(seed, counter):
    key, low, high = seed.to(tl.uint32), counter.to(tl.uint32), ((counter >> 32) + (seed >> 32)).to(tl.uint32)
    for _ in tl.static_range(10):
        product = low.to(tl.uint64) * 0xD256D193
        low, high = (product >> 32).to(tl.uint32) ^ key ^ high, product.to(tl.uint32)
        key += 0x9E3779B9
    return (high.to(tl.int64) << 32) | low.to(tl.int64)
""",
)  # fmt: skip
define("select", 3, "tl.where({0}, {1}, {2})", "{0} ? {1} : {2}")

define(
    "sqrt", 1, {"f32": "tl.sqrt_rn({0})", "": "libdevice.sqrt({0})"}, "__builtin_sqrt{f}({0})",
    typing=FLOAT, cost=4, rough_triton="tl.sqrt({0})",
)  # fmt: skip
define("rsqrt", 1, "libdevice.rsqrt({0})", "1 / __builtin_sqrt{f}({0})", typing=FLOAT, cost=4)
define(
    "sigmoid", 1, "1 / (1 + libdevice.exp(-{0}))", {"f32": "fz_sigmoid_f32({0})", "": "1 / (1 + __builtin_exp(-{0}))"},
    typing=FLOAT, cost=12, rough_triton=f"1 / (1 + tl.exp2({{0}} * -{LOG2_E}))", c_headers=EXPONENTIALS,
)  # fmt: skip
# exp(x) for x <= 0, as in a softmax. Rounding x * log2(e) costs digits only where the result is tiny beside exp(0).
define(
    "exp_nonpositive", 1, {"f32": f"tl.exp2({{0}} * {LOG2_E})", "": "libdevice.exp({0})"},
    {"f32": "fz_exp_nonpositive_f32({0})", "": "__builtin_exp({0})"}, typing=FLOAT, cost=8, c_headers=EXPONENTIALS,
)  # fmt: skip
for _name in ("erfinv", "erfcx", "cyl_bessel_i0", "cyl_bessel_i1"):  # libm lacks these
    define(_name, 1, f"libdevice.{_name}({{0}})", f"fz_{_name}_{{t}}({{0}})", typing=FLOAT, cost=40, c_headers=SPECIAL)

library("exp", cost=8, c_headers=EXPONENTIALS, rough_triton=f"tl.exp2({{0}} * {LOG2_E})")
library("exp2", c_headers=EXPONENTIALS, rough_ptx="ex2.approx.ftz.f32")
library("tanh", c_headers=EXPONENTIALS, rough_ptx="tanh.approx.f32")
for _names, _arity, _cost, _headers in (
    ("expm1", 1, 20, EXPONENTIALS),
    ("sinh cosh", 1, 40, EXPONENTIALS),
    ("log log1p", 1, 20, LOGARITHMS),
    ("log2 log10", 1, 40, LOGARITHMS),
    ("sin cos", 1, 20, TRIGONOMETRY),
    ("tan", 1, 40, TRIGONOMETRY),
    ("asin acos atan", 1, 40, INVERSE_TRIGONOMETRY),
    ("atan2", 2, 40, INVERSE_TRIGONOMETRY),
    ("asinh acosh atanh", 1, 40, ("wide.h", "inverse_hyperbolic.h")),
    ("erf", 1, 20, ("erf.h",)),
    ("erfc lgamma", 1, 40, SPECIAL),
    ("pow hypot", 2, 40, POWERS),
):
    for _name in _names.split():
        library(_name, _arity, cost=_cost, c_headers=_headers)
library("copysign", 2, cost=1)
for _name in ("floor", "ceil", "trunc", "rint"):
    library(_name, cost=1, jumps=True)

for _name, _arity, _helper in (
    ("gcd", 2, triton_loops.GCD),  # These two take integers of 32 or 64 bits.
    ("whole_power", 2, triton_loops.WHOLE_POWER),
    ("polynomial", 7, triton_loops.POLYNOMIAL),  # as in fuser/aten/rules/polynomials.py
):
    _operands = ", ".join(f"{{{i}}}" for i in range(_arity))
    _c = f"fz_{_name}_{{t}}({_operands})"
    define(_name, _arity, f"{_name}({_operands})", _c, cost=100, triton_helper=_helper, c_headers=("iterations.h",))
