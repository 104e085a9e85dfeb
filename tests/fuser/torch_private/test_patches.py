"""While fuser compiles or exports, another thread sees PyTorch as it was."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.aot_autograd import aot_function
from torch._subclasses import FakeTensorMode
from torch.fx.experimental import _config as sizes_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import fuser
from fuser.aten.tracing import whole_interpolation
from fuser.frontend.dynamo.aot import stages
from fuser.torch_private import export_tracing, patches, per_thread

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


@pytest.fixture(autouse=True)
def uncached(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))


def ops_in(module):
    return [str(node.target) for node in module.graph.nodes if node.op == "call_function"]


def seen_of_pytorch():
    """Things that fuser's patches change."""
    graphs = []

    def fn(x, rows):
        x[rows]
        torch.rand(2)
        return F.interpolate(x, scale_factor=2.0), F.linear(x, x[0, 0])

    def note(module, inputs):
        graphs.append(ops_in(module))
        return module

    aot_function(fn, note)(torch.ones(1, 1, 2, 2), torch.tensor([0]))
    image = (mode := FakeTensorMode(shape_env=ShapeEnv())).from_tensor(torch.ones(1, 3, 9, 9), static_shapes=False)
    with mode, enable_python_dispatcher():
        F.conv2d(image, torch.ones(2, 3, 3, 3))
    settings = (
        torch._dynamo.config.capture_scalar_outputs,
        torch._functorch.config.backward_pass_autocast,
        sizes_config.backed_size_oblivious,
    )
    return graphs, len(mode.shape_env.guards), settings, dict(torch.ops.aten.lstm.input.py_kernels)


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def during(monkeypatch, owner, name, action):
    """Returns a list, which gets the result of `action` whenever `owner.name` is called."""
    original, results = getattr(owner, name), []

    def paused(*args, **kwargs):
        results.append(action())
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, paused)
    return results


@pytest.mark.parametrize(
    "patch",
    [
        whole_interpolation.kept_whole,
        patches.convolutions_unguarded,
        patches.backward_without_autocast,
        patches.capturing_sizes_from_data,
        patches.sizes_may_be_one,
        lambda: patches.unused_checks_kept(lambda node: True),
        lambda: patches.composites_kept_whole([torch.ops.aten.lstm.input]),
    ],
)
def test_a_patch_is_seen_by_its_own_thread_alone(patch):
    expected = seen_of_pytorch()
    with patch():
        assert seen_of_pytorch() != expected
        assert in_another_thread(seen_of_pytorch) == expected
    assert seen_of_pytorch() == expected


def test_another_thread_traces_and_exports_as_ever_during_a_compilation(monkeypatch):
    def seen():
        exported = torch.export.export(torch.nn.Upsample(scale_factor=2.0), (torch.ones(1, 1, 2, 2),))
        return seen_of_pytorch(), ops_in(exported)

    expected, x = in_another_thread(seen), torch.randn(3, requires_grad=True)
    found = during(monkeypatch, stages, "import_joint", lambda: (in_another_thread(seen), len(per_thread._installed)))
    assert_close(fuser.compile(torch.sin, eager_random=True)(x), x.sin())
    ((meanwhile, installed),) = found
    assert installed and meanwhile == expected
    assert not per_thread._installed


def test_another_thread_traces_as_ever_during_an_export(monkeypatch):
    def seen():
        graphs, _, *rest = seen_of_pytorch()  # As in `torch.export`, the libraries for convolutions are switched off.
        return graphs, rest

    expected = in_another_thread(seen)
    found = during(monkeypatch, export_tracing, "make_fx", lambda: in_another_thread(seen))
    fuser.export(lambda x: x.sin(), (torch.ones(3),), targets=["cpu"])
    assert found == [expected]
    assert not per_thread._installed


def test_another_threads_compilation_waits_for_the_switches_that_an_export_sets(monkeypatch):
    seen = []

    def backend(module, inputs):
        seen.append((torch.backends.mkldnn.enabled, torch.compiler.is_exporting(), sizes_config.backed_size_oblivious))
        return module

    def can_start():
        if is_free := torch._dynamo.convert_frame.compile_lock.acquire(blocking=False):
            torch._dynamo.convert_frame.compile_lock.release()
        return is_free

    other = threading.Thread(target=torch.compile(lambda x: x + 1, backend=backend), args=(torch.ones(2),))
    found = during(monkeypatch, export_tracing, "make_fx", lambda: (in_another_thread(can_start), other.start())[0])
    fuser.export(lambda x: x.sin(), (torch.ones(3),), targets=["cpu"])
    other.join()
    assert found == [False]
    assert seen == [(True, False, False)]


def test_another_threads_choice_of_attention_outlasts_a_compilation(monkeypatch):
    choice = sdpa_kernel(SDPBackend.MATH)
    during(monkeypatch, stages, "guard_ones", lambda: in_another_thread(choice.__enter__))
    try:
        torch.compile(torch.sin, backend="fuser")(torch.ones(3))
        assert not torch.backends.cuda.flash_sdp_enabled()
    finally:
        choice.__exit__(None, None, None)


@pytest.mark.parametrize("fails_in", ["dynamo", "aot_autograd"])
def test_a_failure_inside_a_choice_of_attention_leaves_the_choice_as_it_was(fails_in):
    @torch.compiler.allow_in_graph
    def failing(x):
        if fails_in == "dynamo" or not isinstance(x, torch._subclasses.FakeTensor):
            raise ValueError("on purpose")
        return x + 1

    def fn(x):
        with sdpa_kernel(SDPBackend.MATH):
            return failing(x)

    with pytest.raises(Exception, match="on purpose"):
        fuser.compile(fn, fullgraph=True)(torch.ones(3))
    assert torch.backends.cuda.flash_sdp_enabled()
