"""The source of the functions that dot.h, strips.h, coded.h and sort.h declare. Kernels list it in `Code.links`."""

from __future__ import annotations

import functools
from importlib import resources

import torch

from fuser.graph.primitives.dtypes import short_name

# Microkernels that are not linked, with the headers that define them.
INLINE = dict.fromkeys(["highest", "philox", "flush_subnormals", "stop_flushing"], ("vectors.h", "attention.h"))
_OF_CODES = ("start_coded", "dot_coded", "decode")
_OF_STRIPS = ("dot_strip", "dot_depthwise", "winograd_pixels", "winograd_sums", "winograd_mend")


def headers_of(name: str) -> tuple[str, ...]:
    """Those that define a microkernel, or declare it."""
    if name == "sort":
        return ("sort.h",)
    return INLINE.get(name) or ("strips.h" if name in _OF_STRIPS else "coded.h" if name in _OF_CODES else "dot.h",)


@functools.cache
def microkernels(dtype: torch.dtype, name: str = "dot") -> str:
    """Each type has a source of its own, and so has each schedule, so that a model builds only those that it uses."""
    folder = resources.files(__package__).joinpath("include")
    if name == "sort":
        own = ["sort_keys.h", "sort_ties.c", "sort.c"]
    elif name in _OF_CODES:
        own = ["vectors.h", "coded.c"]
    elif name in _OF_STRIPS:
        own = ["dot_words.h", "strips_shared.h", "strips_sparse.c", "strips.c", "depthwise.c", "winograd.c"]
    else:
        own = ["dot_words.h", "dot_pack.c", "dot_few.c" if name == "dot_few" else "dot.c"]
    files = ("math.h", *headers_of(name), *own)
    macros = [f"#define FZ_{short_name(dtype).upper()}", *(["#define FZ_FEW_ROWS"] if name == "dot_few" else [])]
    return "\n".join([*macros, *(folder.joinpath(file).read_text() for file in files)])
