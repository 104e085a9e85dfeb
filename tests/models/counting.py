"""How many of the ATen calls that eager makes are limited by memory, and how many such calls a compiled model keeps.

Both counts come from watching the dispatcher, so neither relies on what the compiler says of itself.
"""

import re
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_LIBRARY = re.compile(r"^(mm|addmm|bmm|baddbmm|convolution(_backward)?|_grouped_mm|_int_mm)$|attention")
_NO_TRAFFIC = re.compile(r"^(_unsafe_view|_local_scalar_dense|(new_)?empty.*|sym_.*|_assert.*)$")


def is_memory_bound(op):
    name = op.overloadpacket.__name__
    return op.namespace == "aten" and not (op.is_view or _LIBRARY.search(name) or _NO_TRAFFIC.match(name))


class MemoryBoundCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    @classmethod
    def ignore_compile_internals(cls):
        """Dynamo would otherwise leave a model uncompiled under this mode."""
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if is_memory_bound(op):
            self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


def memory_bound_calls(model, inputs):
    with torch.no_grad(), MemoryBoundCalls() as mode:
        model(**inputs)
    return mode.counts
