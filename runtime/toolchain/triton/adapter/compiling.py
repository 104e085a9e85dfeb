"""Run Triton's compiler for a named GPU, with no driver."""

from __future__ import annotations

import linecache
import os
import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton
from triton import knobs
from triton._C import libtriton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend

from fuser.runtime.program.code import Code
from fuser.runtime.toolchain.binaries.binary import Binary
from fuser.runtime.toolchain.binaries.cache import program_identity
from fuser.runtime.toolchain.triton.adapter.language import language_lock, signature_of

_OPTIONS = {
    "num_stages": 1,
    "enable_fp_fusion": False,  # a multiply and an add round twice, as in eager
    "enable_reflect_ftz": False,  # libdevice keeps subnormals
    "sanitize_overflow": False,  # `debug` is wanted for our own asserts only
}
_TENSOR_MEMORY_COLUMNS = 512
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
    with language_lock:
        source = ASTSource(_jit_function(code), signature_of(code), attrs=aligned)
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
    if (metadata.get("tmem_size") or 0) > _TENSOR_MEMORY_COLUMNS:  # Triton would build a kernel that only traps.
        raise ValueError(f"it needs {metadata['tmem_size']} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}")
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
