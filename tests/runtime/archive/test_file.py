"""The file, and its weights."""

import os
import resource
import signal
import sys
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import fuser
from fuser.runtime.archive import files
from fuser.runtime.python import libraries
from fuser.runtime.toolchain.c import processors

IDS = torch.tensor([4, 0, 49, 7, 7])


def test_it_is_a_zip_whose_weights_the_safetensors_library_reads_with_tied_ones_once(saved, tied):
    with zipfile.ZipFile(saved) as container:
        assert container.testzip() is None
        assert {Path(name).suffix for name in container.namelist()} == {".json", ".c", ".so", ".safetensors"}
        stored = safetensors.torch.load(container.read("weights.safetensors"))
    assert sorted(stored) == ["embed.weight", "head.bias", "norm.bias", "norm.weight", "offset"]
    assert torch.equal(stored["embed.weight"], tied.head.weight)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_weights_are_the_files_own_pages(saved):
    program = fuser.load(saved)
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if line.endswith(str(saved))]
    spans = [range(*(int(each, 16) for each in line.split()[0].split("-"))) for line in lines]
    (executor,) = program._executors()["forward"].executors
    addresses = [each.data_ptr() for each in executor.program.constants.values()]
    assert len(set(addresses)) == 5
    assert all(address % 64 == 0 and any(address in span for span in spans) for address in addresses)


def test_the_same_input_gives_the_same_bytes_whatever_the_cache_and_the_workers(
    saved, export_tied, tmp_path, monkeypatch
):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path / "another cache"))
    export_tied(workers=3).save(tmp_path / "again")
    fuser.load(saved).save(tmp_path / "loaded")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "loaded").read_bytes() == saved.read_bytes()


def test_weights_can_be_left_out_and_replaced_by_name(saved, tied, tmp_path):
    fuser.load(saved).save(bare := tmp_path / "bare.fuser", weights=False)
    with pytest.raises(fuser.UsageError, match=r"bare\.fuser: the weight '.*' and 3 more was left out"):
        fuser.load(bare)
    before = fuser.stats().kernels_compiled
    assert_close(fuser.load(bare, weights=tied.state_dict())(IDS), tied(IDS))
    new = {"head.weight": torch.randn(16, 50).T.contiguous()}
    safetensors.torch.save_file(new, tmp_path / "new.safetensors")
    want = torch.func.functional_call(tied, new, IDS)
    for given in (new, tmp_path / "new.safetensors"):
        assert_close(fuser.load(saved, weights=given)(IDS), want)
    assert fuser.stats().kernels_compiled == before


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"norm.wieght": torch.ones(16)}, "no weight called 'norm.wieght'; did you mean 'norm.weight'"),
        ({"norm.weight": torch.ones(17)}, r"'norm.weight' is torch.float32 \[17\]; expected torch.float32 \[16\]"),
        ({"norm.weight": torch.ones(16).half()}, "'norm.weight' is torch.float16"),
        ({"embed.weight": torch.ones(50, 16), "head.weight": torch.zeros(50, 16)}, "are tied"),
    ],
)
def test_a_wrong_weight_is_refused(saved, weights, message):
    with pytest.raises(fuser.UsageError, match=message):
        fuser.load(saved, weights=weights)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_save_that_fails_leaves_the_earlier_file_and_nothing_else(saved, tmp_path, monkeypatch, error):
    def fail(descriptor):
        raise error

    program = fuser.load(saved)
    (path := tmp_path / "model.fuser").write_bytes(b"earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(fuser.UsageError if isinstance(error, OSError) else KeyboardInterrupt):
        program.save(path)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: b"earlier"}


def test_a_loaded_program_outlives_a_save_over_its_file(saved, tied, tmp_path):
    fuser.load(saved).save(path := tmp_path / "model.fuser")
    program = fuser.load(path)
    program.save(path, weights=False)
    assert_close(program(IDS), tied(IDS))


@pytest.mark.parametrize("widest", processors.supported())
def test_the_widest_instruction_set_that_runs_here_is_chosen(saved, tied, monkeypatch, widest):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: widest.upper().replace("BASELINE", "DEFAULT"))
    program = fuser.load(saved)
    assert program._placement().instruction_set == widest
    assert_close(program(IDS), tied(IDS))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="PyTorch has no oneDNN")
def test_only_large_linear_layers_go_to_onednn(monkeypatch):
    monkeypatch.setattr(libraries, "prefers_onednn", lambda: True)
    a, b, small = torch.nn.Linear(512, 512), torch.randn(512, 512) / 20, torch.nn.Linear(512, 8)

    def model(x):
        return small(torch.addmm(a.bias, torch.addmm(x, a(x).relu() @ b, b), b, alpha=0.5)), x @ (x.T / 512)

    with torch.no_grad():
        program = fuser.export(model, (torch.randn(3, 512),), None, [{0: torch.export.Dim("n", min=1)}], "cpu")
        for x in (torch.randn(1, 512), torch.randn(512, 7).T):
            assert_close(program(x), model(x))
    calls = [getattr(each, "op", "") for each in program._executors()["forward"].executors[0].program.instructions]
    assert sum("mkldnn" in each for each in calls) == 2


def test_the_executors_options_can_be_set_when_loading(saved, monkeypatch, logged):
    monkeypatch.setenv("FUSER_LOG", "1")
    fuser.load(saved)(IDS)
    assert "aten.addmm" in "".join(logged)


def test_a_fresh_process_needs_no_compiler_and_imports_none(saved, tied, run_script):
    script = f"""
        import sys, torch
        import fuser

        print(fuser.load({str(saved)!r})(torch.tensor({IDS.tolist()}))["logits"].tolist())
        print({{"sympy", "fuser.symbolic", "triton", "networkx", "torch._dynamo", "fuser.graph"}} & sys.modules.keys())
    """
    logits, imported = run_script(script, PATH="", CC="").splitlines()
    assert_close(torch.tensor(eval(logits)), tied(IDS)["logits"])
    assert imported == "set()"


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o444])
def test_a_save_keeps_the_permissions_of_the_file_that_it_replaces(saved, tmp_path, mode):
    (path := tmp_path / "model.fuser").write_bytes(b"earlier")
    path.chmod(mode)
    fuser.load(saved).save(path)
    assert (path.stat().st_mode & 0o777, path.read_bytes()) == (mode, saved.read_bytes())


def test_running_out_of_room_anywhere_in_a_save_is_a_plain_error(saved, tmp_path):
    program, limits, size = fuser.load(saved), resource.getrlimit(resource.RLIMIT_FSIZE), saved.stat().st_size
    for room in [*range(0, size, size // 40), size - 1]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(fuser.UsageError, match=r"model\.fuser: cannot write it: File too large$"):
                program.save(tmp_path / "model.fuser")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("written", [b"", b"half"])
def test_the_next_save_removes_what_a_killed_one_left_but_not_a_live_ones_draft(saved, tmp_path, written):
    if not (child := os.fork()):
        with files.replacing(tmp_path / "killed") as file:
            os.write(file.fileno(), written)
            os.kill(os.getpid(), signal.SIGKILL)
    os.waitpid(child, 0)
    (litter,) = tmp_path.iterdir()
    if not written:
        os.utime(litter, (0, 0))
    with files.replacing(tmp_path / "live") as file:
        os.write(file.fileno(), b"whole")
        fuser.load(saved).save(tmp_path / "model.fuser")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["live", "model.fuser"]


def test_weights_that_are_given_at_load_are_copied(saved, tied):
    given = {name: each.clone() for name, each in tied.state_dict().items()}
    program = fuser.load(saved, weights=given)
    for each in given.values():
        each.add_(1)
    assert_close(program(IDS), tied(IDS))
