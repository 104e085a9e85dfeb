"""C kernels build for this processor, and run on PyTorch's threads outside the GIL."""

import dataclasses
import shutil
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fuser.runtime.errors import UnsupportedError
from fuser.runtime.program.code import Code
from fuser.runtime.toolchain import BuildError, batches, c_compiler, c_flags
from fuser.runtime.toolchain.binaries.cache import DiskCache
from fuser.runtime.toolchain.c import native


def test_arguments_keep_their_types_and_the_status_comes_back(toolchain, codes):
    body = "out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e, out[5] = tgamma(threads); return -7;"
    launch = toolchain.load(codes.c(body, out="*fp64", a="i32", b="u32", c="i64", d="fp32", e="fp64"))
    out = torch.zeros(6, dtype=torch.float64)
    assert launch(4, out.data_ptr(), -1, 2**32 - 1, 2**40, 0.1, 0.1) == -7
    assert out.tolist() == [-1, 2**32 - 1, 2**40, torch.tensor(0.1).item(), 0.1, 6]
    for wrong in [(4, out.data_ptr()), (4, out.data_ptr(), 0.5, 0, 0, 0, 0)]:
        with pytest.raises(TypeError):
            launch(*wrong)


def test_floats_round_twice_and_integers_wrap(toolchain, codes):
    body = "for (int j = 0; j < 1000; j++) x[j] = x[j] * x[j] - 0.7f; return n + 1 > n;"
    x = torch.randn(1000)
    expected = x * x - 0.7
    assert toolchain.load(codes.c(body, x="*fp32", n="i32"))(1, x.data_ptr(), 2**31 - 1) == 0
    assert torch.equal(x, expected)


def test_the_flags_vectorise_a_loop_of_unknown_length(toolchain, codes):
    code = codes.c("for (int64_t j = 0; j < n; j++) x[j] = sqrtf(x[j]); return 0;", x="*fp32", n="i64")
    assembly = subprocess.check_output([*c_compiler(), *c_flags(), "-S", "-o-", toolchain.source_path(code)], text=True)
    assert any(packed in assembly for packed in ("sqrtps", "fsqrt\tv", "fsqrt\tz", "fsqrt.4s"))


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="PyTorch has no OpenMP runtime")
def test_threads_come_from_pytorchs_runtime(toolchain, codes):
    code = codes.c("parallel(sign_in, slots, threads, 0); return 0;", slots="*i32")
    slots, previous = torch.zeros(4, dtype=torch.int32), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        toolchain.load(code)(0, slots.data_ptr())  # 0 asks for the runtime's own count
    finally:
        torch.set_num_threads(previous)
    assert slots.tolist() == [3, 3, 3, 0]
    assert b"libgomp" not in toolchain.build(code).image


def test_a_call_releases_the_gil(toolchain, codes):
    body = "volatile int32_t *f = flag; *f = 1; for (int64_t j = 0; *f == 1 && j < 1e10; j++); f[1] = *f; return 0;"
    flag = torch.zeros(2, dtype=torch.int32)
    thread = threading.Thread(target=toolchain.load(codes.c(body, flag="*i32")), args=(1, flag.data_ptr()))
    thread.start()
    while not flag[0]:
        time.sleep(0.001)
    flag[0] = 2
    thread.join()
    assert flag[1] == 2


def test_a_failure_gives_the_source_and_the_reason(toolchain, codes):
    code = codes.c("return no_such_function();")
    with pytest.raises(BuildError, match="no_such_function") as failure:
        toolchain.load(code)
    assert failure.value.path.read_text() == code.source


@pytest.mark.parametrize(
    ("chosen", "reason"), [("", "none of cc, gcc and clang"), ("no-cc -m64", "CC is 'no-cc -m64'")]
)
def test_with_no_compiler_the_error_names_the_interpreter(toolchain, codes, monkeypatch, tmp_path, chosen, reason):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", chosen)
    with pytest.raises(UnsupportedError, match=f'need a C compiler, but {reason}.*target="interpreter"'):
        toolchain.build(codes.c())


def test_works_with_triton_absent(codes, python):
    script = f"""
        import dataclasses, sys
        sys.modules["triton"] = None
        from fuser.runtime.errors import UnsupportedError
        from fuser.runtime.toolchain import Toolchain, active_gpu

        code = {codes.c()!r}
        print(Toolchain().load(code)(2), active_gpu())
        for target in ("sm_90", "interpreter"):
            try:
                Toolchain().build(dataclasses.replace(code, target=target))
            except UnsupportedError as error:
                print(error)
    """
    answer, *errors = python(script).splitlines()
    assert answer == "3 None"
    assert ["needs Triton, which is not installed" in error for error in errors] == [True, True]


def test_stores_to_an_array_on_the_stack_are_kept(toolchain, codes):
    """As in the gradient of a table whose rows are scaled. With its usual flags, gcc 12 drops them."""
    body = """
        int status = 0;
        float *restrict into = table, *restrict terms = rows, kept[256];
        for (int64_t task = 0; task < tasks; task++) {
            #pragma omp simd reduction(|:status)
            for (int64_t lane = 0; lane < 64; lane++) kept[lane] = scales[lane];
            for (int64_t step = 0; step < 26; step++) {
                const int32_t ok = (at[step] >= 0) & (at[step] < 211);
                const int64_t row = ok ? at[step] : 0;
                #pragma omp simd reduction(|:status)
                for (int64_t lane = 0; lane < 64; lane++) {
                    const float term = terms[step * 64 + lane] * kept[lane];
                    status |= ok ? 0 : 1;
                    if (ok) into[lane + row * 64] = into[lane + row * 64] + term;
                }
            }
        }
        return status;"""
    code = codes.c(body, at="*i64", scales="*fp32", rows="*fp32", table="*fp32", tasks="i64")
    tensors = at, scales, rows, table = torch.arange(26), torch.randn(64), torch.randn(26, 64), torch.zeros(211, 64)
    assert toolchain.load(code)(1, *(each.data_ptr() for each in tensors), 1) == 0
    assert torch.equal(table[at], rows * scales)


def test_a_batch_takes_one_run_of_the_compiler_and_a_failure_names_its_kernel(toolchain, counts, restart, monkeypatch):
    def code(name, body):
        shared = "#ifndef SHARED\n#define SHARED\nvoid fuser_use_openmp(void *a, void *b, void *c) {}\n#endif\n"
        return Code(name, "cpu", f"{shared}int {name}(int threads) {{ {body} }}", ())

    runs, build = [], native.build
    monkeypatch.setattr(native, "build", lambda *args: runs.append(args) or build(*args))
    every = [code(f"kernel{n}", f"return {n};") for n in range(3)]
    assert [len(each) for each in batches(every, workers=2)] == [2, 1]
    toolchain.build_batch(every)
    restart()
    assert [toolchain.load(each)(1) for each in every] == [0, 1, 2]
    assert (len(runs), counts()) == (1, (3, 3))
    with pytest.raises(BuildError, match="kernel broken failed"):
        toolchain.build_batch([code("whole", "return 0;"), code("broken", "return nothing;")])


def linking(name, *links):
    """A kernel that returns the sum of what the functions called `links` return, which is the length of each name."""
    source = f"""
        #ifndef SHARED
        #define SHARED
        void fuser_use_openmp(void *a, void *b, void *c) {{}}
        #endif
        {" ".join(f"int {link}(void);" for link in links)}
        int {name}(int threads) {{ return {" + ".join(f"{link}()" for link in links)}; }}"""
    return Code(name, "cpu", source, (), links=tuple(f"int {link}(void) {{ return {len(link)}; }}" for link in links))


@pytest.fixture
def objects_built(monkeypatch):
    built, build = [], native.build_object
    monkeypatch.setattr(native, "build_object", lambda link, *rest: built.append(link.target) or build(link, *rest))
    return built


def test_a_link_is_compiled_once_for_each_target(toolchain, restart, objects_built, counts):
    with ThreadPoolExecutor(3) as threads:
        launchers = list(threads.map(toolchain.load, [linking(f"kernel{n}", "one") for n in range(3)]))
    assert [launch(1) for launch in launchers] == [3, 3, 3]
    restart()
    batch = [linking("first", "one"), linking("second", "one", "three")]
    toolchain.build_batch(batch)
    assert [toolchain.load(each)(1) for each in batch] == [3, 8]
    toolchain.build(dataclasses.replace(batch[0], target="cpu-baseline"))
    assert (objects_built, counts()) == (["cpu", "cpu", "cpu-baseline"], (6, 0))


def test_a_link_is_hidden_and_outlives_the_cache(toolchain, objects_built, tmp_path):
    binary = toolchain.build(linking("first", "one"))
    library = native.open_library(binary, DiskCache(tmp_path / "cache"))
    assert (hasattr(library, "first"), hasattr(library, "one")) == (True, False)
    shutil.rmtree(tmp_path / "cache")
    assert toolchain.load(linking("second", "one"))(1) == 3
    assert objects_built == ["cpu"]


def test_a_changed_link_changes_the_kernel_and_a_broken_one_shows_its_source(toolchain):
    code = linking("kernel", "one")
    assert toolchain.load(code)(1) == 3
    assert toolchain.load(dataclasses.replace(code, links=("int one(void) { return 1; }",)))(1) == 1
    with pytest.raises(BuildError, match="nothing") as failure:
        toolchain.build(dataclasses.replace(code, links=(broken := "int one(void) { return nothing; }",)))
    assert failure.value.path.read_text() == broken
