"""Run a kernel in Triton's interpreter, with repairs where that differs from a GPU."""

from __future__ import annotations

import ast
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from fuser.runtime.program.code import Code
from fuser.runtime.toolchain.triton import gpu_math
from fuser.runtime.toolchain.triton.adapter.language import language_lock

_builder = interpreter.interpreter_builder
_semantic = interpreter.interpreter_semantic
_Handle = interpreter.TensorHandle
_FLOAT8 = {"fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}


def interpreted_kernel(code: Code, path: Path) -> Callable[..., None]:
    """The kernel as a Python function of `scalar`s, to be called inside `interpreting`."""
    namespace: dict[str, Any] = {"__name__": "kernel", "interpreter_semantic": _semantic, "range": _range}
    with language_lock:
        module = ast.parse(code.source, path)
        for statement in module.body:
            if isinstance(statement, ast.FunctionDef):
                interpreter.ASTTransformer().visit(statement)  # an assigned number becomes a tensor, as when compiled
        exec(compile(ast.fix_missing_locations(module), path, "exec", dont_inherit=True), namespace)
    namespace["libdevice"] = SimpleNamespace(**{name: _elementwise(each) for name, each in gpu_math.LIBDEVICE.items()})
    return namespace[code.name].fn


def scalar(value: float, type_name: str) -> Any:
    """An argument with its declared type, where Triton's interpreter would guess one from the value."""
    dtype = tl.str_to_ty(type_name, None)
    return tl.tensor(_Handle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


@contextmanager
def interpreting(
    grid_x: int, grid_y: int, check: Callable[[np.ndarray, str], None] | None
) -> Iterator[Callable[[int, int, int], None]]:
    """Makes `triton.language` compute, and yields the function that sets the program's id. `check` does the asserts."""
    options = dataclasses.replace(_builder.options, debug=check is not None, sanitize_overflow=False)
    repairs = [
        (triton.JITFunction, "__call__", lambda self, *args, **kwargs: self.fn(*args, **kwargs)),
        (tl.tensor, "__index__", lambda self: self.handle.data.item()),
        (tl, "range", _range),
        (tl, "reduce", _reduce),
        (tl.core, "reduce", _reduce),
        (_builder, "options", options),
        (_builder, "create_assert", lambda holds, message: check and check(holds.data, message)),
        (_builder, "get_bf16", lambda value: _handle(np.array([value], np.float32), tl.bfloat16)),
        (_builder, "cast_impl", lambda value, type_: _handle(_numbers(value), type_.scalar)),
        (_builder, "unary_op", lambda value, function: _apply(function, value)),
        (_builder, "binary_op", lambda left, right, function: _apply(function, left, right)),
        (_builder, "create_minnumf", lambda *operands: _apply(np.fmin, *operands)),
        (_builder, "create_maxnumf", lambda *operands: _apply(np.fmax, *operands)),
        (_builder, "create_fma", lambda *operands: _apply(gpu_math.fma, *operands)),
        (_builder, "create_umulhi", lambda *operands: _apply(gpu_math.umulhi, *operands)),
        (_builder, "create_dot", _dot),
        (_builder, "create_fp_to_fp", lambda value, type_, rounding: _handle(_numbers(value), type_.scalar)),
        (_builder, "create_broadcast", _broadcast),
    ]
    with language_lock:
        # It patches the modules that it finds among a function's globals; tl.sum and its like use `core`.
        patches = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
        try:
            for repair in repairs:
                patches.set_attr(*repair)
            _builder.set_grid_dim(grid_x, grid_y, 1)
            yield _builder.set_grid_idx
        finally:
            patches.restore()


def _numbers(handle: Any) -> np.ndarray:
    """The interpreter holds bfloat16 as bits, and would do integer arithmetic on them. It misreads float8's NaN."""
    if float8 := _FLOAT8.get(handle.dtype.scalar.name):
        return torch.from_numpy(handle.data.copy()).view(float8).float().numpy()
    return gpu_math.from_bfloat16(handle.data) if handle.dtype.scalar.is_bf16() else handle.data


def _handle(numbers: np.ndarray, dtype: Any) -> Any:
    data = gpu_math.to_bfloat16(numbers) if dtype.is_bf16() else numbers.astype(interpreter._get_np_dtype(dtype))
    return _Handle(data, dtype)


def _apply(function: Callable[..., np.ndarray], *handles: Any) -> Any:
    """The result has the first operand's type, except that a test gives int1, or int32 in libdevice."""
    result, dtype = function(*map(_numbers, handles)), handles[0].dtype.scalar
    if result.dtype == np.bool_:
        dtype = tl.int1
    elif result.dtype == np.int32 and dtype.is_floating():
        dtype = tl.int32
    return _handle(result, dtype)


def _dot(left: Any, right: Any, addend: Any, *precision: Any) -> Any:
    a, b = (_numbers(each).astype(addend.data.dtype) for each in (left, right))
    return _Handle(a @ b + addend.data, addend.dtype.scalar)


def _broadcast(handle: Any, shape: list[int]) -> Any:
    """A copy, since the interpreter's store refuses NumPy's read-only view."""
    return _Handle(np.broadcast_to(handle.data, shape).copy(), handle.dtype.scalar)


def _tensor(handle: Any, shape: tuple[int, ...]) -> Any:
    handle = _Handle(handle.data.reshape(shape or (1,)), handle.dtype)
    return tl.tensor(handle, tl.block_type(handle.dtype, list(shape)) if shape else handle.dtype)


def _shape(tensor: Any) -> tuple[int, ...]:
    return tensor.handle.data.shape if tensor.type.is_block() else ()


def _elementwise(function: Callable[..., np.ndarray]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        tensors = [_semantic.to_tensor(arg) for arg in args]
        return _tensor(_apply(function, *(each.handle for each in tensors)), np.broadcast_shapes(*map(_shape, tensors)))

    return call


def _range(*bounds: Any, **hints: Any) -> Iterator[Any]:
    """A loop counter is a tensor of the bounds' type, as when compiled, and not a Python integer."""
    if "step" in hints:
        bounds = (*bounds, hints["step"])
    dtype = tl.int32
    for bound in bounds:
        dtype = _semantic.integer_promote_impl(dtype, _semantic.to_tensor(bound).dtype)
    return (_semantic.scalar_constant(index, dtype) for index in range(*bounds))


class _BranchOnBlock(Exception):
    pass


def _scalar_truth(tensor: Any) -> bool:
    if tensor.handle.data.size > 1:
        raise _BranchOnBlock
    return bool(tensor.handle.data.item())


def _reduce(input: Any, axis: int | None, combine_fn: Callable[..., Any], keep_dims: bool = False, **_: Any) -> Any:
    """Triton's interpreter calls `combine_fn` once an element, which is needed only if it uses `if`, `and` or `or`."""
    tensors = input if isinstance(input, tuple) else (input,)
    shape = _shape(tensors[0])
    axis = None if axis is None else axis % len(shape)
    axes = range(len(shape)) if axis is None else [axis]
    patches = interpreter._LangPatchScope()
    patches.set_attr(tl.tensor, "__bool__", _scalar_truth)
    try:
        for each in axes:
            tensors = _combine_neighbours(tensors, each, combine_fn)
    except _BranchOnBlock:
        return interpreter.ReduceOps(axis, combine_fn, keep_dims).apply(input)
    finally:
        patches.restore()
    kept = _shape(tensors[0]) if keep_dims else tuple(size for index, size in enumerate(shape) if index not in axes)
    results = tuple(_tensor(each.handle, kept) for each in tensors)
    return results if isinstance(input, tuple) else results[0]


def _combine_neighbours(tensors: tuple[Any, ...], axis: int, combine: Callable[..., Any]) -> tuple[Any, ...]:
    """Halves `axis`, whose size is a power of two, until it is 1."""

    def alternate(tensor: Any, first: int) -> Any:
        data = tensor.handle.data.take(np.arange(first, _shape(tensor)[axis], 2), axis)
        return _tensor(_Handle(data, tensor.dtype), data.shape)

    while _shape(tensors[0])[axis] > 1:
        combined = combine(*(alternate(tensor, first) for first in (0, 1) for tensor in tensors))
        tensors = combined if isinstance(combined, tuple) else (combined,)
    return tensors
