"""The source of the functions that include/dot.h declares. A kernel that calls them lists it in `Code.links`."""

from __future__ import annotations

import functools
from importlib import resources

import torch

# How the functions' names end, as in `fz_dot_bf16`.
SUFFIXES = {torch.float32: "f32", torch.float64: "f64", torch.bfloat16: "bf16", torch.float16: "f16", torch.int8: "i8"}
# Microkernels that are not linked, with the headers that define them.
INLINE = dict.fromkeys(["highest", "philox", "flush_subnormals", "stop_flushing"], ("vectors.h", "attention.h"))
_FILES = ("math.h", "dot.h", "dot_words.h", "dot_pack.c")


@functools.cache
def microkernels(dtype: torch.dtype, name: str = "dot") -> str:
    """Each type has a source of its own, and so has `fz_dot_few`, so that a model builds only those that it uses."""
    folder = resources.files(__package__).joinpath("include")
    files = (*_FILES, "dot_few.c" if name == "dot_few" else "dot.c")
    macros = [f"#define FZ_{SUFFIXES[dtype].upper()}", *(["#define FZ_FEW_ROWS"] if name == "dot_few" else [])]
    return "\n".join([*macros, *(folder.joinpath(file).read_text() for file in files)])
