"""Every use of Triton's private names, for versions 3.6 to 3.8: its compiler, its driver and its interpreter."""

from __future__ import annotations

import ast
import dataclasses
import linecache
import os
import re
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import triton
import triton.language as tl
from triton import knobs
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend
from triton.runtime import interpreter
from triton.runtime.driver import driver as _drivers

from fuser.runtime.program.code import Code
from fuser.runtime.toolchain.binaries.binary import Binary
from fuser.runtime.toolchain.binaries.cache import program_identity
from fuser.runtime.toolchain.triton import gpu_math

# Held by whoever runs `triton.language`, which the interpreter patches for the whole process. Compiling needs it only
# for the front end, which is Python and so would not run in parallel anyway. It also keeps threads out of `ast.parse`,
# which is not thread-safe in Python 3.11.
_language_lock = threading.RLock()


# The compiler

_OPTIONS = {
    "num_stages": 1,
    "enable_fp_fusion": False,  # a multiply and an add round twice, as in eager
    "enable_reflect_ftz": False,  # libdevice keeps subnormals
    "sanitize_overflow": False,  # `debug` is wanted for our own asserts only
}
_LAUNCH_FIELDS = (
    "num_warps",
    "num_ctas",
    "shared",
    "global_scratch_size",
    "global_scratch_align",
    "profile_scratch_size",
    "profile_scratch_align",
    "launch_cooperative_grid",
    "launch_pdl",
)
# Read from the environment, because Triton's knob for a tool runs the tool.
_REPLACEABLE_TOOLS = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_PTXAS-BLACKWELL_PATH")


def always_interprets() -> bool:
    return knobs.runtime.interpret


def fingerprint(code: Code) -> object:
    """Triton's own key hashes its whole library. The size tells two builds of one version apart at no cost."""
    replaced = [*map(os.environ.get, _REPLACEABLE_TOOLS), knobs.nvidia.libdevice_path]
    return (
        triton.__version__,
        os.path.getsize(libtriton.__file__),
        [path and program_identity(path) for path in replaced],
        sorted(libtriton.get_cache_invalidating_env_vars().items()),
        knobs.compilation.disable_line_info,
        knobs.nvidia.disable_ptxas_opt,
        _options(code),
    )


def compile_kernel(code: Code) -> Binary:
    """Runs the backend's stages as `triton.compile` would, less its hash of the library and its own disk cache."""
    target = GPUTarget("cuda", _capability(code.target), 32)
    backend = make_backend(target)
    options = backend.parse_options(_options(code))
    context = libtriton.ir.context()
    libtriton.ir.load_dialects(context)
    backend.load_dialects(context)
    aligned = {(index,): [["tt.divisibility", 16]] for index, each in enumerate(code.parameters) if each.aligned}
    with _language_lock:
        source = ASTSource(_jit_function(code), _signature(code), attrs=aligned)
        generators = backend.get_codegen_implementation(options)
        module = source.make_ir(target, options, generators, backend.get_module_map(), context)

    stages: dict[str, Callable[[Any, dict[str, Any]], Any]] = {}
    backend.add_stages(stages, options, source.language)
    metadata, texts = {"target": target, **vars(options)}, {}
    for name, stage in stages.items():
        module = stage(module, metadata)
        if name in ("ttgir", "ptx"):
            # Printed now, since the next stage changes the module in place. Locations name Triton's own files.
            texts[name] = str(module).replace(f'"{Path(triton.__file__).parent}', '"triton')
    fields = {name: metadata[name] for name in _LAUNCH_FIELDS}
    return Binary(metadata["name"], code.target, module, texts["ptx"], texts["ttgir"], fields)


def assembler_report(binary: Binary) -> str:
    """What `ptxas -v` says, given the options that shaped the cubin. Triton throws its own copy away."""
    capability = _capability(binary.target)
    options = ["-v", "--fmad=false", f"--gpu-name=sm_{capability}{'a' if capability >= 90 else ''}"]
    if tuple(map(int, re.findall(r"\d+", triton.__version__)[:2])) >= (3, 8):
        options.append("--regAllocOptLevel=2")
    with tempfile.TemporaryDirectory(prefix="fuser-") as folder:
        Path(folder, "kernel.ptx").write_text(binary.ptx)
        command = [get_ptxas(capability).path, *options, "kernel.ptx"]
        return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr


def _capability(target: str) -> int:
    return int(target.removeprefix("sm_"))


def _signature(code: Code) -> dict[str, str]:
    return {each.name: each.type for each in code.parameters}


def _options(code: Code) -> dict[str, Any]:
    # With line information, a cubin would carry a copy of the PTX and the name of a temporary file.
    assembler = ["-suppress-debug-info", *(knobs.nvidia.ptxas_options or "").split()]
    return _OPTIONS | {"num_warps": code.warps, "debug": code.asserts, "ptx_options": " ".join(assembler)}


def _jit_function(code: Code) -> Any:
    """Triton reads the source back through `linecache`. A bare file name keeps paths out of the TTGIR and PTX."""
    file_name, namespace = f"{code.name}.py", {"__name__": "kernel"}
    linecache.cache[file_name] = (len(code.source), None, code.source.splitlines(keepends=True), file_name)
    try:
        exec(compile(code.source, file_name, "exec", dont_inherit=True), namespace)
    finally:
        linecache.cache.pop(file_name, None)
    return namespace[code.name]


# The driver


def replaced_driver() -> Any:
    """The active driver if it is not Triton's own, as a simulator's is not. Otherwise None."""
    driver = _drivers._active
    return None if driver is None or type(driver).__module__.startswith("triton.") else driver


def load_kernel(driver: Any, code: Code, binary: Binary) -> Callable[..., None]:
    """`launch(grid_x, grid_y, *args)` through a Triton driver, on the device that is its current one now."""
    device = driver.get_current_device()
    metadata = SimpleNamespace(**binary.metadata, asm={"ptx": binary.ptx, "ttgir": binary.ttgir})
    run = driver.launcher_cls(SimpleNamespace(signature=_signature(code), constants={}), metadata)
    _, function, *_ = driver.utils.load_binary(binary.name, binary.image, metadata.shared, device)
    packed, current_stream = (metadata.num_warps, metadata.num_ctas, metadata.shared), driver.get_current_stream

    def launch(grid_x: int, grid_y: int, *args: Any) -> None:
        run(grid_x, grid_y, 1, current_stream(device), function, packed, None, None, None, *args)

    return launch


# The interpreter

_builder = interpreter.interpreter_builder
_semantic = interpreter.interpreter_semantic
_Handle = interpreter.TensorHandle


def interpreted_kernel(code: Code, path: Path) -> Callable[..., None]:
    """The kernel as a Python function of `scalar`s, to be called inside `interpreting`."""
    namespace: dict[str, Any] = {"__name__": "kernel", "interpreter_semantic": _semantic, "range": _range}
    with _language_lock:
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
        (_builder, "create_broadcast", _broadcast),
    ]
    with _language_lock:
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
    """The interpreter holds bfloat16 as bits, and would do integer arithmetic on them."""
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
