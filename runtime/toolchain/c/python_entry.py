"""C that makes a kernel a built-in function of Python. Calling it takes a fraction of the time that ctypes takes.

It declares the little of Python's stable ABI that it needs, so a machine without Python's headers can build it.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from fuser.runtime.program.code import Code

_SOURCE = """
extern void *PyExc_TypeError;
unsigned long long PyLong_AsUnsignedLongLongMask(void *);
double PyFloat_AsDouble(void *);
void *PyLong_FromLong(long), *PyErr_Occurred(void), *PyErr_Format(void *, const char *, ...);
void *PyEval_SaveThread(void), PyEval_RestoreThread(void *), *PyCFunction_NewEx(void *, void *, void *);

static void *{name}_call(void *self, void *const *args, long count) {{
    if (count != {count}) return PyErr_Format(PyExc_TypeError, "a kernel takes {count} arguments, not %ld", count);
    {conversions}
    if (PyErr_Occurred()) return 0;
    void *thread = PyEval_SaveThread();
    int status = {name}({arguments});
    PyEval_RestoreThread(thread);
    return PyLong_FromLong(status);
}}

void *{name}_function(void) {{
    enum {{ METH_FASTCALL = 0x80 }};
    static struct {{ const char *name; void *call; int flags; const char *doc; }} method = {{
        "{name}", {name}_call, METH_FASTCALL, 0,
    }};
    return PyCFunction_NewEx(&method, 0, 0);
}}
"""


def source_for(code: Code) -> str:
    """It follows the kernel's own source."""
    types = ["i32", *(each.type for each in code.parameters)]
    conversions = (
        f"double a{i} = PyFloat_AsDouble(args[{i}]);"
        if kind.startswith("fp")
        else f"unsigned long long a{i} = PyLong_AsUnsignedLongLongMask(args[{i}]);"
        for i, kind in enumerate(types)
    )
    arguments = ", ".join(f"(void *)a{i}" if kind.startswith("*") else f"a{i}" for i, kind in enumerate(types))
    return _SOURCE.format(name=code.name, count=len(types), conversions="\n    ".join(conversions), arguments=arguments)


def function_in(library: ctypes.CDLL, code: Code) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(ctypes.py_object)((f"{code.name}_function", library))()
