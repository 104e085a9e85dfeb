"""A formula means the same in C as in Python, wherever its integers fit in 64 bits."""

import ctypes
import itertools
import math

import pytest

from fuser.runtime.native import sources
from fuser.runtime.native.printing.formulas import literal, to_c
from fuser.runtime.native.printing.source import Number, string
from fuser.runtime.program import formula
from fuser.runtime.toolchain import Toolchain
from fuser.runtime.toolchain.c import native

INTS = [0, 1, -1, 2, -2, 3, 7, -7, 63, 64, 2**31, 2**32 + 1, -(2**31), 2**62, 2**63 - 1, -(2**63)]
FLOATS = [0.0, -0.0, 0.5, 2.5, -1.5, 1.0, 0.1, 3.0, 1e-5, 123456.789, 1e16, -1e300, math.inf, math.nan]
UNARY = "abs", "float", "int", "bool", "round", "not", "floor", "ceil", "trunc", "step", *formula._MATH[3:], "asin"
BINARY = "+", "-", "*", "/", "floordiv", "mod", "min", "max", "and", "or", "broadcast", "==", "<", ">="
CASES = [
    *((kind, (name, "a0")) for kind in ("int", "float") for name in UNARY),
    *((kind, (name, "a0", "b0")) for kind in ("int", "float") for name in BINARY),
    *(("int", (name, "a0", "b0")) for name in ("&", "|", "^")),
    *((kind, ("**", "a0", exponent)) for kind in ("int", "float") for exponent in (0, 2, 3, 63, -1)),
    ("int", ("if", ("<", "a0", 0), "b0", ("+", "a0", "b0", -(2**63)))),
    ("int", ("shift", "a0")),
    ("int", ("multiplier", "a0", 64)),
    ("int", ("multiplier", ("mod", "a0", 2**31), 32)),
]
ERRORS = {1: "domain", 2: "overflow", 7: "division"}  # by `fuser_status`
HARNESS = """
#include <stdio.h>
void fz_download(fz_run *run, void *to, const char *from, int64_t bytes) {{}}

__attribute__((visibility("default")))
int evaluate(int number, int64_t i, int64_t j, double x, double y, char *shown) {{
    static fz_run run[1];
    if (_setjmp(run->escape)) return run->status;
    switch (number) {{ {cases} }}
    return 0;
}}
"""


@pytest.fixture(scope="module")
def in_c(tmp_path_factory):
    cases = []
    for number, (kind, each) in enumerate(CASES):
        found = to_c(
            each, {name: Number(text, kind) for name, text in zip(("a0", "b0"), "ij" if kind == "int" else "xy")}
        )
        shown = (
            f'"%s", fz_show_float({found.text}).text' if found.kind == "float" else f'"%lld", (long long){found.text}'
        )
        cases.append(f"case {number}: sprintf(shown, {shown}); break;")
    runtime = "".join((sources.SOURCES / name).read_text() for name in ("errors.c", "arithmetic.c"))
    source = sources.with_headers(runtime + HARNESS.format(cases="\n".join(cases)))
    path = tmp_path_factory.mktemp("formulas") / "formulas.so"
    path.write_bytes(native.link([Toolchain().build_object(native.unit("test", "cpu-baseline", source))]))
    types = ctypes.c_int, ctypes.c_int64, ctypes.c_int64, ctypes.c_double, ctypes.c_double, ctypes.c_char_p
    return ctypes.CFUNCTYPE(ctypes.c_int, *types)(("evaluate", ctypes.CDLL(path)))


def in_python(each, a, b):
    try:
        value = formula.evaluate(each, {"a0": a, "b0": b})
    except ZeroDivisionError:
        return {"division"}
    except (ValueError, OverflowError):
        return {"domain", "overflow"}
    if isinstance(value, float):
        return {repr(value)}
    return {str(int(value))} if -(2**63) <= value < 2**63 else {"overflow"}


def test_each_operator(in_c):
    shown, wrong = ctypes.create_string_buffer(64), []
    for number, (kind, each) in enumerate(CASES):
        for a, b in itertools.product(INTS if kind == "int" else FLOATS, repeat=2):
            status = in_c(number, *((a, b, 0, 0) if kind == "int" else (0, 0, a, b)), shown)
            found = ERRORS[status] if status else shown.value.decode()
            overflows_midway = each[0] == "if" and a >= 0 and a + b >= 2**63
            if found not in ({"overflow"} if overflows_midway else in_python(each, a, b)):
                wrong.append((each, a, b, found))
    assert not wrong[:10]


def test_text_stays_text():
    assert string('a"\\n??/*/\né1') == r'"a\042\134n\077\077/*/\012\303\2511"'
    assert [literal(each).text for each in (-3, -math.inf)] == ["(-3)", "(-INFINITY)"]
