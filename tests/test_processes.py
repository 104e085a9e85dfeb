"""What only a new process can show. Starting one takes seconds, so each script shows several things."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
    import dataclasses, json, multiprocessing, os, sys

    if os.environ.get("BARE"):
        sys.modules.update(dict.fromkeys(["triton", "tqdm", "platformdirs"]))
    import torch

    def block(x, weight):
        for _ in range(2):
            x = (x.softmax(-1) @ weight).relu() @ weight
        return x.square().sum(0)

    def work():
        assert "fuser" not in sys.modules
        args = torch.randn(5, 8), torch.randn(8, 8) / 4
        torch.testing.assert_close(torch.compile(block, backend="fuser")(*args), block(*args))
        import fuser

        if os.environ.get("GPU"):
            fuser.explain(block, args, target="sm_90")
        has_compiler = "fuser.pipeline" in sys.modules
        print(json.dumps(dataclasses.asdict(fuser.stats()) | {"has_compiler": has_compiler}), flush=True)

    if os.environ.get("DAEMON"):
        process = multiprocessing.get_context("fork").Process(target=work, daemon=True)
        process.start()
        process.join()
        sys.exit(process.exitcode)
    work()
"""


def test_output_is_the_same_for_any_number_of_workers_and_a_second_process_compiles_nothing(run_script, tmp_path):
    """The backend is found with no import of fuser, and works in a daemon process and with no Triton."""
    pytest.importorskip("triton")

    def run(cache, **variables):
        stats = json.loads(run_script(SCRIPT, FUSER_CACHE_DIR=str(tmp_path / cache), **variables))
        kept = [*(tmp_path / cache).glob("programs/*"), *(tmp_path / cache).glob("files/*.py")]
        return stats, {path.name: path.read_bytes() for path in kept}

    first, alone = run("one", GPU="1", FUSER_WORKERS="1", PYTHONHASHSEED="1")
    _, together = run("eight", GPU="1", FUSER_WORKERS="8", PYTHONHASHSEED="2", DAEMON="1")
    assert alone == together
    assert first["kernels_compiled"] == 2 * (len(alone) - 1) >= 6

    second, _ = run("one", BARE="1", PYTHONHASHSEED="3")
    assert (second["kernels_compiled"], second["graphs_cached"], second["has_compiler"]) == (0, 1, False)
    assert second["cache_hits"] == len(alone) - 1


def test_importing_fuser_loads_neither_torch_nor_sympy(run_script):
    assert run_script("import sys, fuser; print({'torch', 'sympy'} & sys.modules.keys())") == "set()\n"


@pytest.mark.parametrize("path", ["runtime.py", "symbolic/__init__.py"])
def test_a_users_module_may_have_the_name_of_one_of_our_folders(path, tmp_path, checkout):
    (tmp_path / path).parent.mkdir(exist_ok=True)
    (tmp_path / path).write_text("raise SystemExit('the module of the user was imported')")
    script = f"import sys; sys.path.insert(1, {str(checkout)!r}); import fuser; fuser.Builder, fuser.load"
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


FILLS_THE_CACHE = """
    import os, pathlib, signal, torch, fuser

    def work():
        x = torch.linspace(0, 1, 12).reshape(3, 4)
        torch.testing.assert_close(fuser.compile(lambda x: x.exp().sum(1), dynamic=False)(x), x.exp().sum(1))

    def dying(path, content):
        write(path, content[: len(content) // (1 + (path.parent.name == "programs"))])
        if path.parent.name == "programs":
            os.kill(os.getpid(), signal.SIGKILL)

    def statuses(count):
        children = []
        for _ in range(count):
            if not (child := os.fork()):
                work()
                os._exit(10 + fuser.stats().graphs_cached)
            children.append(child)
        return [os.waitstatus_to_exitcode(os.waitpid(each, 0)[1]) for each in children]

    import fuser.frontend.dynamo.aot.stages
    write, pathlib.Path.write_bytes = pathlib.Path.write_bytes, dying
    killed = statuses(1)
    pathlib.Path.write_bytes = write
    print(killed, min(statuses(2)), statuses(1))
"""


def test_the_cache_survives_a_writer_that_is_killed_and_then_two_at_once(run_script):
    assert run_script(FILLS_THE_CACHE) == "[-9] 10 [11]\n"
