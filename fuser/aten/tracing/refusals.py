"""Ask eager whether it takes an op's types and numbers, since the tracer takes more than it does.

The op is tried on tensors of zeros, with every size cut to 3. One that is refused is left unfused, so that eager's own
error comes when the program reaches it. A mistaken refusal therefore costs time, and never a result.
"""

from __future__ import annotations

import functools
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from fuser.graph.calls import returns_a_view
from fuser.graph.emitter import Emitter, on_host
from fuser.graph.ir import leaves
from fuser.symbolic import sizes
from fuser.torch_private import fakes, operators

REASON = "eager refuses these types or numbers"
_ABOUT_TYPES = re.compile(r"type|not implemented for|overflow|bool", re.IGNORECASE)
_ONLY_ON_THE_CPU = re.compile(r"Could not run|not implemented for '(Half|BFloat16)'")
# The `pack_mm` ops would read past the end of such small tensors.
_NEVER_TRIED = re.compile(r"^_unsafe|_backward|^(_to_copy|copy_?|clone|convolution)$|attention|pack_mm")
_OF_BITS = re.compile(r"bitwise|^__")
_OF_ONE_TYPE_ON_CUDA = ("native_layer_norm", "native_group_norm")
_TOO_LARGE = 1 << 40  # for every type that is narrower than 32 bits


class _Zeros(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


def is_refused(node: fx.Node) -> bool:
    return _refuses(node.target, _operands(node), _results(node))


def unless_refused(op: Any, steps: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Around a decomposition, whose steps would take what the op does not."""
    return NotImplemented if _refuses(op, _by_name(op, args, kwargs), []) else steps(*args, **kwargs)


def _refuses(op: Any, given: dict[str, Any], results: list[torch.Tensor]) -> bool:
    if not given:
        return False
    name, flat = operators.names_of(op)[0], list(leaves(list(given.values())))
    tensors = [each for each in flat if isinstance(each, torch.Tensor)]
    types = {each.dtype for each in results + tensors}
    numbers = [each for each in flat if type(each) in (int, float) and math.isfinite(each)]
    if len(types) == 1 and not _OF_BITS.search(name) and _is_a_float_that_holds(types.pop(), numbers):
        return False
    is_cuda = any(each.is_cuda for each in tensors)
    if is_cuda and name in _OF_ONE_TYPE_ON_CUDA:
        return len({each.dtype for each in tensors}) > 1
    error = _error_of(op, _shrunk(op, given))
    return bool(_ABOUT_TYPES.search(error)) and not (is_cuda and _ONLY_ON_THE_CPU.search(error))


def require_numbers_to_fit(b: Emitter, node: fx.Node) -> None:
    """A number that changes between calls may overflow a narrow type in a later one, as a fill of -1e9 does float16."""
    results = _results(node)
    if not results or (dtype := results[0].dtype).itemsize >= 4 or dtype == torch.bool:
        return
    given = _operands(node)
    for name in _changing_numbers(node.target, given):
        if "overflow" not in _error_of(node.target, _shrunk(node.target, given | {name: _TOO_LARGE})):
            continue
        number, info = b.scalar(given[name]), (torch.finfo if dtype.is_floating_point else torch.iinfo)(dtype)
        least = info.min or -info.max  # Eager lets a negative number wrap around an unsigned type.
        overflows = on_host("or", True, on_host("<", True, number, least), on_host(">", True, number, info.max))
        if dtype.is_floating_point:
            is_finite = on_host("<=", True, on_host("abs", False, number), sys.float_info.max)
            overflows = on_host("and", True, overflows, is_finite)
        if sizes.is_symbolic(number):
            b.require(on_host("not", True, overflows), f"{{}} cannot be converted to {dtype} without overflow", number)


def _results(node: fx.Node) -> list[Any]:
    return [each for each in leaves(node.meta.get("val")) if isinstance(each, torch.Tensor)]


def _is_a_float_that_holds(dtype: torch.dtype, numbers: list[float]) -> bool:
    return dtype.is_floating_point and max(map(abs, numbers), default=0) <= torch.finfo(dtype).max


def _operands(node: fx.Node) -> dict[str, Any]:
    return _by_name(node.target, *fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val")))


def _by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The operands by their names in the schema. Empty for an op that is not to be tried."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if op.namespace != "aten" or is_random or returns_a_view(op) or _NEVER_TRIED.search(operators.names_of(op)[0]):
        return {}
    given = dict(zip((each.name for each in operators.schema_of(op).arguments), args)) | dict(kwargs)
    tensors = (each for each in leaves(list(given.values())) if isinstance(each, torch.Tensor))
    return given if all(each.layout == torch.strided and not each.is_nested for each in tensors) else {}


def _changing_numbers(op: Any, given: dict[str, Any]) -> Iterator[str]:
    for each in operators.schema_of(op).arguments:
        if isinstance(given.get(each.name), torch.SymInt | torch.SymFloat) and "number" in str(each.type):
            yield each.name


def _shrunk(op: Any, given: dict[str, Any]) -> tuple[tuple[str, str, Any], ...]:
    """The operands with small sizes, as a key for a cache. Each has its text too, since 1, 1.0 and True are equal."""

    def size(value: Any) -> int:
        return min(value, 3) if isinstance(value, int) else 3

    def shrink(value: Any, is_size: bool) -> Any:
        if isinstance(value, tuple | list):
            return tuple(shrink(each, is_size) for each in value)
        if isinstance(value, torch.Tensor):
            return _Zeros(tuple(map(size, value.shape)), value.dtype)
        if is_size and isinstance(value, int | torch.SymInt):
            return size(value)
        if isinstance(value, fakes.Symbolic):
            return {torch.SymInt: 1, torch.SymFloat: 1.0, torch.SymBool: True}[type(value)]
        return torch.device("cpu") if isinstance(value, torch.device) else value

    of_sizes = re.findall(r"SymInt\S* (\w+)", str(operators.schema_of(op)))
    small = {name: shrink(value, name in of_sizes) for name, value in given.items() if name != "pin_memory"}
    if op is torch.ops.aten.native_group_norm.default:
        small |= {"HxW": math.prod(small["input"].shape[2:]), "group": 1}
    return tuple((name, repr(value), value) for name, value in small.items())


@functools.lru_cache(maxsize=4096)
def _error_of(op: Any, operands: tuple[tuple[str, str, Any], ...]) -> str:
    def real(value: Any) -> Any:
        if isinstance(value, _Zeros):
            return torch.zeros(value.shape, dtype=value.dtype, device="cpu")
        return list(map(real, value)) if isinstance(value, tuple) else value

    with fakes.as_in_eager(), warnings.catch_warnings(action="ignore"):
        try:
            op(**{name: real(value) for name, _, value in operands})
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            return str(error).partition("\n")[0]
    return ""
