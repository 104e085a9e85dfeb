"""A toolchain with an empty cache, and small kernels for it to build."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fuser.runtime.program.code import Code, Parameter
from fuser.runtime.toolchain import Toolchain, counters

ROOT = Path(__file__).parents[3]
TRITON_IMPORTS = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"


class Codes:
    @staticmethod
    def triton(target, types, source, warps=1, asserts=False):
        """`source` defines `kernel`. `types` has a word for each parameter, ending in "!" if it is aligned."""
        pytest.importorskip("triton")
        source = TRITON_IMPORTS + re.sub(r"^def ", "@triton.jit\ndef ", textwrap.dedent(source), flags=re.MULTILINE)
        names = re.search(r"def kernel\((.*)\)", source)[1].split(", ")
        parameters = [Parameter(name, word.rstrip("!"), "!" in word) for name, word in zip(names, types.split())]
        return Code("kernel", target, source, tuple(parameters), warps, asserts)

    def scale(self, target, types="*fp32! *fp32! fp32"):
        source = """
            def kernel(x, out, factor):
                i = (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * 128 + tl.arange(0, 128)
                tl.store(out + i, tl.load(x + i) * factor + 1.0)
        """
        return self.triton(target, types, source)

    @staticmethod
    def c(body="return threads + 1;", **types):
        spelling = {"i32": "int32_t", "u32": "uint32_t", "i64": "int64_t", "fp32": "float", "fp64": "double"}
        declared = [f", {spelling[type_.lstrip('*')]} {'*' * type_.count('*')}{name}" for name, type_ in types.items()]
        source = f"""
            #include <math.h>
            #include <stdint.h>
            static void (*parallel)(void (*)(void *), void *, unsigned, unsigned);
            static int (*thread_number)(void), (*thread_count)(void);
            void fuser_use_openmp(void *a, void *b, void *c) {{ parallel = a, thread_number = b, thread_count = c; }}
            static void sign_in(void *slots) {{ ((int32_t *)slots)[thread_number()] = thread_count(); }}
            int kernel(int threads{"".join(declared)}) {{ {body} }}
        """
        return Code("kernel", "cpu", textwrap.dedent(source), tuple(map(Parameter, types, types.values())))


@pytest.fixture
def codes():
    return Codes()


@pytest.fixture
def toolchain(tmp_path):
    return Toolchain(tmp_path / "cache")


@pytest.fixture
def counts():
    """Returns the (compilations, cache hits) since the test began."""
    compiled, hits = counters.kernels_compiled, counters.cache_hits
    return lambda: (counters.kernels_compiled - compiled, counters.cache_hits - hits)


@pytest.fixture
def restart(monkeypatch):
    """Forgets what is in memory, as a new process would."""
    return lambda: monkeypatch.setattr("fuser.runtime.toolchain.toolchain._kernels", {})


@pytest.fixture
def python(tmp_path):
    """Runs a script, with no `__main__` guard, in a new process that shares the `toolchain` fixture's cache."""

    def run(script, **variables):
        path = tmp_path / "script.py"
        path.write_text("from fuser.runtime.program.code import Code, Parameter\n" + textwrap.dedent(script))
        paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
        env = os.environ | {"PYTHONPATH": paths, "FUSER_CACHE_DIR": str(tmp_path / "cache")} | variables
        result = subprocess.run([sys.executable, path], env=env, capture_output=True, text=True, timeout=120)
        assert result.returncode == 0, result.stderr
        return result.stdout

    return run
