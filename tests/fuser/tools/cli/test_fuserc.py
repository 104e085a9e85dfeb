"""`fuserc`, mostly in this process."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import fuser
from fuser.runtime.toolchain.binaries.cache import DiskCache
from fuser.tools.cli.dynamic import parse_dynamic
from fuser.tools.cli.main import execute

GRAPH = "graph(x: f32[m, n], scale: float):\n  y = mul(x, scale)\n  z = sum(y, axes=[1])\n  return y, z\n"
MODELS = """
    import torch

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.arange(12.0).view(6, 2))

        def forward(self, input_ids, *, extra, twice=False):
            return {"rows": self.table[input_ids] * extra["mask"][..., None] * (1 + twice)}

    def build():
        return Model(), (torch.ones(1, 3).long(),), {"extra": {"mask": torch.ones(1, 3)}, "twice": True}

    def alone():
        return Model()

    def needy(size):
        return Model(), (torch.ones(size),)

    def quits():
        raise SystemExit

    def arrays():
        return Model(), (torch.ones(3).numpy(),), {"extra": None}

    def broken():
        raise KeyError("mine")
"""


@pytest.fixture
def fuserc(tmp_path, monkeypatch, capsys):
    """Returns the exit status, and what it printed: on success its output, and otherwise its one line of error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "graph.txt").write_text(GRAPH)
    (tmp_path / "my_models.py").write_text(textwrap.dedent(MODELS))

    def run(line):
        try:
            status = execute(line.split())
        except SystemExit as end:
            status = end.code
        out, err = capsys.readouterr()
        assert not status or (err.count("\n"), out) == (1, ""), err
        return status, err if status else out

    return run


def test_graph_text_is_compiled_inspected_run_and_timed(fuserc):
    assert fuserc("compile graph.txt -t CPU --jobs 1")[0] == 0
    summary = json.loads(fuserc("inspect graph.fuser --json")[1])
    assert summary["entries"]["forward"]["inputs"]["x"] == {
        "dtype": "float32",
        "shape": ["m", "n"],
        "is_written": False,
    }
    kernel = summary["targets"]["cpu"]["kernels"][0]
    assert kernel in fuserc("inspect graph.fuser")[1]
    assert f"int {kernel}(fz_threads threads" in fuserc(f"inspect graph.fuser --source {kernel[:8]}")[1]
    save_file({"x": (x := torch.randn(3, 5)), "scale": torch.tensor(0.5)}, "in.safetensors")
    assert fuserc("run graph.fuser --inputs in.safetensors -o out.safetensors")[0] == 0
    assert_close(load_file("out.safetensors"), {"output.0": x / 2, "output.1": x.sum(1) / 2})
    assert "forward(x[64, 64], scale[]): median" in fuserc("bench graph.fuser --repeats 2")[1]


def test_a_function_with_dynamic_sizes_and_weights_given_later(fuserc):
    dynamic = "--dynamic input_ids:0=1..4,1=1..8 --dynamic extra.mask:0=1..,-1=..8"
    assert fuserc(f"compile my_models.py:build {dynamic} -t cpu --no-weights -o model.fuser")[0] == 0
    save_file({"table": (table := torch.randn(6, 2))}, "weights.safetensors")

    def run(ids):
        save_file({"input_ids": ids, "extra.mask": torch.ones(ids.shape)}, "in.safetensors")
        return fuserc("run model.fuser -i in.safetensors --weights weights.safetensors -o out.safetensors")

    ids = torch.randint(6, (4, 7))
    assert run(ids) == (0, "rows: float32[4, 7, 2]\n")
    status, error = run(torch.ones(5, 1).long())
    assert (status, "size 0 of argument 'input_ids' is 5" in error) == (2, True)
    status, error = run(torch.tensor([[6]]))
    assert (status, "index" in error) == (1, True)
    assert_close(load_file("out.safetensors"), {"rows": table[ids] * 2})


def test_a_saved_exported_program(fuserc):
    model, x = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()), torch.randn(5, 3)
    torch.export.save(
        torch.export.export(model, (x[:2].clone(),), dynamic_shapes=[{0: torch.export.Dim("n", max=9)}]), "m.pt2"
    )
    assert fuserc("compile m.pt2 --target cpu")[0] == 0
    program = fuser.load("m.fuser")
    assert_close([program(x), program(x[:1])], [model(x), model(x[:1])])
    assert "make one from it with `fuserc compile`" in fuserc("inspect m.pt2")[1]
    os.truncate("m.pt2", 2000)
    assert fuserc("compile m.pt2")[1].startswith("fuserc: error: m.pt2: it is damaged")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "required: COMMAND"),
        ("compile graph.txt -t sm_91", "did you mean 'sm_90'"),
        ("compile graph.txt --jobs 0", "at least 1"),
        ("compile nothing.txt", "nothing.txt: there is no such file"),
        ("compile graph.txt -o graph.txt", "would replace the source"),
        ("compile graph.txt -o no/graph.fuser", "there is no folder"),
        ("compile graph.txt --dynamic x:0=1..4", "declare their own sizes"),
        ("compile my_models.py", "as in my_models.py:build"),
        ("compile my_models.py:biuld", "no function 'biuld'; it has Model, build"),
        ("compile my_models.py:alone", "returned a model alone"),
        ("compile my_modles:build", "no such module"),
        ("compile my_models.py:build --dynamic input_id:0=1..4", "did you mean 'input_ids'"),
        ("compile my_models.py:build --dynamic input_ids:2=1..4", "has no dimension 2"),
        ("compile my_models.py:build --dynamic input_ids:1=4..8", "is outside 4..8"),
        ("compile my_models.py:build --dynamic input_ids:1=1..8,-1=1..9", "two ranges"),
        ("compile my_models.py:build --dynamic input_ids:1=1..2,048", "cannot read '048'"),
        ("compile my_models.py:build --dynamic input_ids:1=8..1", "must end above its start"),
        ("inspect graph.txt", "graph.txt: it is not a fuser file"),
        ("run nothing.fuser", "nothing.fuser: there is no such file"),
        ("bench .", ".: it is not a file"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(fuserc, line, cause):
    status, error = fuserc(line)
    assert (status, cause in error) == (2, True), error


def test_a_failed_build_leaves_the_earlier_file(fuserc, tmp_path, monkeypatch):
    (tmp_path / "out.fuser").write_text("earlier")
    with pytest.raises(KeyError, match="mine"):
        fuserc("compile my_models.py:broken -o out.fuser")
    monkeypatch.setenv("CC", "no-such-cc")
    assert fuserc("compile graph.txt -t cpu -o out.fuser")[0] == 3
    monkeypatch.setenv("CC", "cc -Dreturn=@")
    assert execute(["compile", "graph.txt", "-t", "cpu", "-o", "out.fuser"]) == 4
    assert (tmp_path / "out.fuser").read_text() == "earlier"


@pytest.mark.parametrize(
    "text",
    ["x:0=1..64,1=1..2048", " 'x: 0 = 1 .. 64, 1 = 1 .. 2_048,'\r\n", "x:0=..64;x:1=1-2048", "x:0=1…64 1=1...2048"],
)
def test_dynamic_as_people_type_it(text):
    assert parse_dynamic(text) == [("x", 0, 1, 64), ("x", 1, 1, 2048)]


def test_help_imports_no_pytorch(checkout):
    command = [sys.executable, "-X", "importtime", "-m", "fuser", "compile", "--help"]
    result = subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True)
    assert "fuserc compile model.pt2" in result.stdout
    assert "argparse" in result.stderr and "torch" not in result.stderr.replace(sys.prefix, "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_saving_leaves_nothing_and_is_told_by_the_status(number, tmp_path, run_script):
    script = f"""
        import os, signal
        from fuser.tools.cli import main
        from fuser.runtime.archive import files

        def execute(words):
            with files.replacing({str(tmp_path / "out" / "model.fuser")!r}):
                signal.raise_signal({int(number)})

        signal.signal(signal.SIGINT, signal.default_int_handler)
        main.execute = execute
        try:
            print(main.main())
        except SystemExit as end:
            print(end.code)
    """
    (tmp_path / "out").mkdir()
    assert int(run_script(script)) == 128 + number
    assert not list((tmp_path / "out").iterdir())


def test_no_mistake_ends_in_success_or_costs_the_model(fuserc):
    assert fuserc("compile my_models.py:needy")[0] == fuserc("compile my_models.py:arrays")[0] == 2
    assert fuserc("compile my_models.py:quits") == (1, "fuserc: error: my_models.py:quits: it called sys.exit\n")
    assert "would replace the model" in fuserc("run graph.txt -o ./graph.txt")[1]


@pytest.mark.parametrize("source", ["my_models.py:build --backward", "graph.txt"])
def test_explain_prints_the_report_and_saves_the_page(fuserc, source, tmp_path, fresh_dynamo):
    status, shown = fuserc(f"explain {source} --html report.html")
    assert (status, shown[:9]) == (0, "graphs: 2" if "backward" in source else "graphs: 1")
    assert "<svg" in (tmp_path / "report.html").read_text()
    assert "would replace the source" in fuserc(f"explain {source} --html {source.partition(':')[0]}")[1]


def test_products_are_chosen_by_a_flag_or_else_by_a_variable(fuserc, tmp_path, monkeypatch):
    (tmp_path / "square.txt").write_text("graph(x: f32[8, 8]):\n  y = mm(x, x)\n  return y\n")
    assert "aten.mm.default: it is too small" in fuserc("explain square.txt")[1]
    monkeypatch.setenv("FUSER_PRODUCTS", " Generated ")
    assert "mm: the options ask for generated products" in fuserc("explain square.txt")[1]
    assert "aten.mm.default: the options ask for the library's" in fuserc("explain square.txt --products LIBRARY")[1]
    assert "did you mean 'library'" in fuserc("explain square.txt --products blas-library")[1]
    assert fuserc("compile square.txt -t cpu --products library")[0] == 0
    assert "aten.mm" in fuserc("inspect square.fuser")[1]


def test_the_cache_is_shown_pruned_and_cleared_but_for_files_that_are_not_ours(fuserc, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "cache"))
    for number in range(3):
        DiskCache().write("programs", f"{number:064}.0", bytes(600_000))
    DiskCache().file("fn_exp", ".c", b"int x;")
    (mine := tmp_path / "cache/files/notes.txt").touch()
    assert "3 programs, 1.8 MB" in fuserc("cache")[1]
    assert "1 programs" in fuserc("cache prune --megabytes 1")[1]
    assert "0 programs" in fuserc("cache clear")[1]
    assert [*tmp_path.glob("cache/*/*")] == [mine]


def test_the_doctor_runs_a_kernel_and_says_what_to_do_about_a_failure(monkeypatch, capsys):
    assert execute(["doctor"]) == 0
    assert "ok      CPU kernel" in capsys.readouterr().out
    monkeypatch.setenv("CC", "no-such-compiler")
    assert execute(["doctor"]) == 3
    out, err = capsys.readouterr()
    assert "FAILED  C compiler" in out
    assert "Install gcc or clang" in out
    assert "C compiler, CPU kernel" in err
