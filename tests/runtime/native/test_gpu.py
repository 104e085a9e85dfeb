"""A GPU's library. Under cudahost, ptxsim runs its launches, so the values are checked there too."""

import contextlib
import gc
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import cudahost
import pytest
import torch
from gpu_library import CUDA, GpuLibrary, described, this_target
from models.popular import POPULAR
from numpy.testing import assert_allclose
from torch import nn
from torch.export import Dim

import fuser
from fuser.tools.cli.main import main

pytestmark = pytest.mark.cuda
on_the_mock = pytest.mark.skipif(not cudahost.is_loaded(), reason="only the mock can be another machine")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.project, self.norm = nn.Embedding(20, 32), nn.Linear(32, 96), nn.LayerNorm(32)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        heads = self.project(x := self.embed(ids)).view(2, 6, 3, 2, 16).permute(2, 0, 3, 1, 4)
        return self.norm(x + nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))

    def add_to(self, x, y):
        self.calls += 1
        return x.add_(y) * self.calls


@pytest.fixture(autouse=True)
def inference():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False)


@pytest.fixture(scope="module")
def program(model):
    entries = {"forward": (model, (ids(),)), "add_to": (model.add_to, (torch.ones(2, 3, 4), torch.ones(2, 3, 4)))}
    return fuser.export(entries, targets=this_target(), standalone=True)


@contextlib.contextmanager
def opened(program):
    if not cudahost.is_loaded():
        yield GpuLibrary(program)
        return
    from cudahost.simulation import simulating

    with simulating(program._archive), cudahost.counting() as seen:
        yield GpuLibrary(program)
    assert seen.driver_launches and not seen.early_frees and not cudahost.mock("unfinished").value


@pytest.fixture
def library(program):
    with opened(program) as library:
        yield library


@pytest.fixture
def no_garbage():
    """A caught error keeps an earlier test's library in a cycle. Freeing that later would spoil the counts."""
    gc.collect()


def ids():
    return torch.randint(20, (2, 6))


def on_the_host(tensor):
    """By one copy of its memory, since PyTorch's own kernels do nothing on the mock."""
    whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().cpu())
    return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def assert_near(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    assert_allclose(on_the_host(found), expected, rtol=1.3e-6, atol=1e-5, equal_nan=False)


def test_a_transformer_gives_eagers_values_where_its_operands_are(library, model):
    for device in ("cpu", "cuda"):
        (result,) = library.run("forward", (tokens := ids()).to(device))
        assert result.device.type == device
        assert_near(result, model(tokens))


def test_a_bad_index_is_an_error_after_which_it_still_works(library, model, capfd):
    with pytest.raises(IndexError, match="index out of range in self") as caught:
        library.run("forward", torch.full((2, 6), 20))
    assert "while fuser ran" in caught.value.__notes__[0]
    assert_near(library.run("forward", tokens := ids())[0], model(tokens))
    assert capfd.readouterr() == ("", "")


def test_operands_with_any_strides_are_read_and_written_wherever_they_are(library):
    for calls, (x_device, y_device) in enumerate([("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")], 1):
        whole, y = torch.randn(4, 6, 3), torch.randn(3, 9)
        given, other = whole.to(x_device, copy=True), y.to(y_device)
        (result,) = library.run("add_to", given[:, 1::2, 1:].permute(2, 1, 0), other[:, 1::2].expand(2, 3, 4))
        assert_near(result, whole[:, 1::2, 1:].permute(2, 1, 0).add_(y[:, 1::2]) * calls)
        assert_near(given, whole)


def test_an_operand_must_be_where_it_is_said_to_be(program):
    library, on_host, on_gpu = GpuLibrary(program), ids(), ids().cuda()
    for tensor, device, message in [
        (on_host, (CUDA, on_gpu.device.index), r"is said to be on cuda:\d, but is not all in its memory"),
        (on_gpu, (1, 0), "is said to be on cpu, but is in a GPU's memory"),
        (on_gpu, (CUDA, 99), r"is on cuda:99; expected cuda:\d"),
    ]:
        operand = described(tensor)
        operand.device_type, operand.device_index = device
        with pytest.raises(fuser.UsageError, match=f"argument 'ids' {message}"):
            library.run("forward", operand)


@on_the_mock
@pytest.mark.parametrize("has_pools", [0, 1])
def test_it_works_on_the_callers_stream_and_keeps_no_memory(program, has_pools, no_garbage):
    with cudahost.setting(has_pools=has_pools), cudahost.counting() as in_all:
        library, tokens = GpuLibrary(program), ids().cuda()
        library.run("forward", tokens, stream=(stream := torch.cuda.Stream()))
        with cudahost.counting() as warm:
            kept = library.run("forward", tokens, stream=stream)
        assert (warm.allocations, warm.synchronisations) == (1, 1)
        assert cudahost.mock("last_stream").value == stream.cuda_stream
        with ThreadPoolExecutor(4) as pool:  # Such threads have no context yet.
            list(pool.map(library.run, ["forward"] * 200, [tokens] * 200))
        del library
        del kept  # A result outlives its model.
    assert (in_all.blocks, in_all.modules, in_all.early_frees) == (0, 0, 0)


@on_the_mock
def test_a_machine_that_cannot_run_it_is_named(program, no_garbage):
    for machine, error, message in [
        ({"devices": 0}, fuser.UnsupportedError, "for an sm_90 GPU, but there is no NVIDIA GPU here"),
        ({"capability": 89}, fuser.UnsupportedError, r"for an sm_90 GPU, but cuda:0 is sm_89 \(mock H100\)"),
        ({"capability": 100}, fuser.UnsupportedError, "cuda:0 is sm_100"),
        ({"shared_bytes": 16}, fuser.UnsupportedError, r"needs \d+ bytes of shared memory, but cuda:0 .* has 16"),
        ({"largest_allocation": 16}, MemoryError, "cannot put the weights on the GPU: out of memory"),
    ]:
        with cudahost.counting() as seen, cudahost.setting(**machine), pytest.raises(error, match=message):
            GpuLibrary(program, "sm_90")
        assert (seen.blocks, seen.modules) == (0, 0)


@on_the_mock
def test_no_memory_a_capture_and_a_fork_are_errors_after_which_it_still_works(library, model):
    with cudahost.setting(largest_allocation=200), pytest.raises(MemoryError, match="no memory on cuda:0 for"):
        library.run("forward", ids())
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(fuser.UsageError, match="is being captured"):
        library.run("forward", ids(), stream=torch.cuda.current_stream())
    if not (child := os.fork()):
        try:
            library.run("forward", ids())
        finally:
            os._exit("forked child" not in str(sys.exception()))
    assert os.waitpid(child, 0)[1] == 0
    assert_near(library.run("forward", tokens := ids())[0], model(tokens))


def test_the_example_needs_only_the_c_library(program, tmp_path):
    program.save(tmp_path / "model.fuser")
    assert not main(["library", str(tmp_path / "model.fuser"), "-o", str(tmp_path)])
    subprocess.run(["make", "-s", "-C", tmp_path], check=True)
    assert "output: float32[2, 6, 32]" in subprocess.check_output(tmp_path / "example", text=True)
    dynamic = subprocess.check_output(["readelf", "-d", tmp_path / "libmodel.so"], text=True)
    assert {*re.findall(r"NEEDED.*\[(\w+)", dynamic)} <= {"libc", "libm", "libdl", "libpthread", "ld"}


WITHOUT_PYTORCH = """
import sys

sys.modules["torch"] = None  # Importing it now fails.
import numpy as np

import fuser

program = fuser.load({path!r})
print(program.target, program.device, type(result := program(np.ones((2, 6), np.int64))).__name__, result.shape)
try:
    fuser.load({path!r}, device="cuda:99")
except fuser.UsageError as error:
    print(error)
"""


def test_it_runs_on_arrays_where_there_is_no_pytorch(program, tmp_path, run_script):
    program.save(path := str(tmp_path / "model.fuser"))
    printed = run_script(WITHOUT_PYTORCH.format(path=path))
    assert f"{this_target()} cuda:0 ndarray (2, 6, 32)" in printed and "there is no device cuda:99" in printed


@on_the_mock
@pytest.mark.slow
def test_an_earlier_target_runs_on_later_gpus():
    program = fuser.export(torch.sin, (torch.ones(4),), targets="sm_80")
    for capability, from_ptx in [(80, False), (89, False), (90, True), (120, True)]:
        with cudahost.setting(capability=capability), cudahost.counting() as seen:
            GpuLibrary(program, "sm_80").run("forward", torch.ones(4))
        assert (seen.driver_launches, bool(seen.modules_from_ptx)) == (1, from_ptx)


@pytest.mark.slow
def test_loops_branches_and_sums_that_are_split():
    def halve(rounds, x, order):
        def step(i, x):
            return i - 1, torch.cond(x.sum() > 0, lambda: x[order] / 2 - 1, lambda: -x)

        return torch.while_loop(lambda i, x: i > 0, step, (rounds, x))[1]

    def total(x):
        return x.sum(0)

    x, order, long = torch.arange(4.0), torch.tensor([1, 2, 3, 0]), torch.randint(9, (1 << 18,)).float()
    entries = {"halve": (halve, (torch.tensor(2), x, order)), "total": (total, (long,), None, [{0: Dim("n", min=2)}])}
    with opened(fuser.export(entries, targets=this_target(), standalone=True)) as library:
        with pytest.raises(IndexError):
            library.run("halve", torch.tensor(1 << 40), x, order + 1)
        for rounds in map(torch.tensor, (0, 5)):
            assert_near(library.run("halve", rounds, x, order)[0], halve(rounds, x, order))
        for each in (long[:9], long, long[1:]):
            assert_near(library.run("total", each)[0], total(each))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "resnet"])
def test_an_architecture_matches_eager_at_every_size(name):
    architecture = POPULAR[name]
    model = architecture.model()
    with opened(fuser.export(model, *architecture.example(), this_target(), standalone=True)) as library:
        for inputs in architecture.calls():
            results = library(**{key: each.cuda() for key, each in inputs.items()})
            for key, expected in model(**inputs).items():
                assert_near(results[key], expected)


def test_launches_that_come_again_are_replayed_as_a_graph(model, no_garbage):
    program = fuser.export(model, (ids(),), targets=this_target(), standalone=True, cuda_graphs=True)
    with opened(program) as library:
        for _ in range(2):
            assert_near(library.run("forward", tokens := ids())[0], model(tokens))
        with pytest.raises(IndexError, match="index out of range in self"):
            library.run("forward", torch.full((2, 6), 20))
        with cudahost.counting() if cudahost.is_loaded() else contextlib.nullcontext() as seen:
            assert_near(library.run("forward", tokens := ids())[0], model(tokens))
    if cudahost.is_loaded():
        assert seen.replays == 1 and cudahost.mock("graphs").value == 1
        del library
        gc.collect()
        assert cudahost.mock("graphs").value == 0


@on_the_mock
def test_arrays_from_the_host_do_not_stop_a_cuda_graph():
    x = torch.ones(4, 8)
    program = fuser.export(torch.tanh, (x,), targets=this_target(), cuda_graphs=True)
    for _ in range(4):
        with cudahost.counting() as seen:
            program(x.numpy())
    assert (seen.replays, seen.synchronisations) == (1, 1)  # It waits only for the result.
