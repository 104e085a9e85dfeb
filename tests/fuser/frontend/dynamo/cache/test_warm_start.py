"""Finished programs come from the cache, and only when nothing that decides them has changed."""

import contextlib
import copy
import functools
import os
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import fuser
from fuser.aten.tracing import decompositions
from fuser.frontend.dynamo.cache import key
from fuser.runtime.toolchain.binaries.cache import DiskCache


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))


def is_hit(fn, *args, dynamic=False, **options):
    """As a new process would find it. The results, the gradients and what becomes of the arguments must be eager's."""
    torch.compiler.reset()
    before, seen = fuser.stats().graphs_cached, []
    for each in (fuser.compile(fn, dynamic=dynamic, **options), fn):
        given = copy.deepcopy(args)
        if (result := each(*given)).requires_grad:
            result.sum().backward()
        seen.append((result, given, [getattr(x, "grad", None) for x in given]))
    assert_close(*seen)
    return fuser.stats().graphs_cached > before


def test_a_hit_runs_neither_aotautograd_nor_a_pass_and_trains_as_eager_does(since):
    layers = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6), torch.nn.GELU(), torch.nn.Unflatten(1, (2, 3))
    model, x = torch.nn.Sequential(*layers), torch.randn(5, 4)
    twin = copy.deepcopy(model)
    with torch.enable_grad():
        fuser.compile(copy.deepcopy(model))(x).sum().backward()
        torch.compiler.reset()
        with mock.patch("fuser.frontend.dynamo.aot.stages.compile_traced", side_effect=AssertionError):
            fast = fuser.compile(model)
            for batch in (torch.randn(7, 4), x):
                for each in (fast, twin):
                    each(batch).mul_(2).square().sum().backward()
    assert (since("graphs"), since("graphs_cached")) == (4, 2)
    assert_close(model.state_dict(), twin.state_dict())
    assert_close(*([each.grad for each in it.parameters()] for it in (model, twin)), rtol=1e-4, atol=1e-4)


@contextlib.contextmanager
def switched(setter, on, off):
    setter(on)
    try:
        yield
    finally:
        setter(off)


def test_each_part_of_the_key_decides():
    def fn(x, y):
        return torch.mm(x, y)

    x, y, whole = torch.randn(4, 4), torch.randn(4, 4), torch.randn(2, 4, 4)
    calls = {
        "as it is": lambda: is_hit(fn, x, y),
        "an op": lambda: is_hit(lambda x, y: torch.matmul(x, y), x, y),
        "an operand": lambda: is_hit(lambda x, y: torch.mm(x, torch.mm(x, y)), x, y),
        "another operand": lambda: is_hit(lambda x, y: torch.mm(y, torch.mm(x, y)), x, y),
        "a number": lambda: is_hit(lambda x, y: torch.addmm(x, x, y, beta=2), x, y),
        "another number": lambda: is_hit(lambda x, y: torch.addmm(x, x, y, beta=3), x, y),
        "dtypes": lambda: is_hit(fn, x.double(), y.double()),
        "sizes": lambda: is_hit(fn, x[:3], y),
        "symbolic sizes": lambda: is_hit(fn, x, y, dynamic=True),
        "strides": lambda: is_hit(fn, x.t(), y),
        "an offset": lambda: is_hit(fn, x, whole[1]),
        "aliasing": lambda: is_hit(fn, whole[0], whole[1]),
        "a gradient": lambda: is_hit(fn, x.clone().requires_grad_(), y),
        "an option": lambda: is_hit(fn, x, y, eager_rounding=True),
    }
    other_processor = torch.cpu.get_capabilities() | {"amx_bf16": not torch.cpu.get_capabilities().get("amx_bf16")}
    states = {
        "grad mode": torch.enable_grad,
        "inference mode": torch.inference_mode,
        "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
        "autocast's type": lambda: torch.autocast("cpu", torch.float16),
        "the default type": lambda: switched(torch.set_default_dtype, torch.float64, torch.float32),
        "determinism": lambda: switched(torch.use_deterministic_algorithms, True, False),
        "attention's kernels": lambda: sdpa_kernel(SDPBackend.MATH),
        "matrix units": lambda: mock.patch.object(torch.cpu, "get_capabilities", other_processor.copy),
        "versions": lambda: mock.patch.object(key, "_versions", lambda: "others"),
    }

    def hits():
        for name, call in calls.items():
            yield name, call()
        for name, state in states.items():
            with state():
                yield name, is_hit(fn, x, y)

    assert not [name for name, hit in hits() if hit]
    assert not [name for name, hit in hits() if not hit]
    assert is_hit(fn, x, y, workers=1)


def test_guards_that_tracing_added_are_checked_and_added_again(since):
    def fn(x):  # Its channels are a symbol to Dynamo, and are then fixed.
        return F.group_norm(x, 2)

    for every in ((4, 8), (6, 8, 4, 10)):
        torch.compiler.reset()
        fast = fuser.compile(fn)
        for channels in every:
            assert_close(fast(x := torch.randn(3, channels, 5)), fn(x))
    assert (since("graphs"), since("graphs_cached")) == (6, 2)


def test_what_cannot_be_hashed_bypasses_the_cache():
    @torch.library.custom_op("warm_start::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    def kept(x):
        return checkpoint(torch.sin, x, use_reentrant=False, context_fn=policy)

    def policy():
        return create_selective_checkpoint_contexts(lambda *_, **__: CheckpointPolicy(settings.policy))

    settings = types.SimpleNamespace(policy=CheckpointPolicy.MUST_SAVE)
    double.register_fake(torch.empty_like)
    x = torch.randn(3, requires_grad=True)
    with torch.enable_grad():
        for scale in (2, 3):
            double.register_autograd(lambda ctx, gradient, scale=scale: gradient * scale)
            assert not is_hit(lambda x: double(x), x)
            assert not is_hit(kept, x)


SAVED = [torch.ops.aten.mm.default]


def by_the_list(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op in SAVED else CheckpointPolicy.PREFER_RECOMPUTE


def test_a_checkpoints_policy_is_part_of_the_key():
    def hit(policy):
        contexts = functools.partial(create_selective_checkpoint_contexts, policy)

        def fn(x):
            return checkpoint(lambda x: (x @ x).sin(), x, use_reentrant=False, context_fn=contexts)

        return is_hit(fn, torch.randn(3, 3, requires_grad=True))

    def hits():
        yield from map(hit, (SAVED, [], by_the_list, lambda *_, **__: CheckpointPolicy.MUST_RECOMPUTE))
        with mock.patch.dict(globals(), SAVED={torch.ops.aten.sin.default}):
            yield hit(by_the_list)

    with torch.enable_grad():
        assert not any(hits())
        assert all(hits())


def test_a_decomposition_of_pytorchs_op_is_part_of_the_key_with_all_that_it_names():
    def run(steps):
        torch.compiler.reset()
        before = fuser.stats().graphs_cached
        with mock.patch.dict(decompositions.REGISTERED):
            fuser.register_decomposition(torch.ops.aten.sin.default)(steps)
            result = fuser.compile(lambda x: x.sin())(torch.ones(2))
        return result[0].item(), fuser.stats().graphs_cached > before

    def scaled(by, add=torch.add):
        return lambda x, more=by: add(x * by, more)

    def counting(x):
        calls[0] += 1
        return x * calls[0]

    def by_attribute(x):
        return x * settings.scale

    every = [scaled(2), scaled(3), scaled(3, torch.sub), scaled(3, lambda x, y: x * y), scaled(3, lambda x, y: x / y)]
    for is_cached in (False, True):
        assert list(map(run, every)) == [(value, is_cached) for value in (4, 6, 0, 9, 1)]
    for scale in (2, 3):
        settings, calls = types.SimpleNamespace(scale=scale), [0]
        assert [run(by_attribute), run(counting)] == [(scale, False), (1, False)]


def test_blocks_are_part_of_the_key():
    def with_block(inner):
        return lambda x: (
            checkpoint(lambda x: inner(x), x, use_reentrant=False) + torch.cond(x.sum() > 0, torch.sin, inner, (x,))
        )

    with torch.enable_grad():
        found = [
            is_hit(with_block(each), torch.ones(3, requires_grad=True)) for each in (torch.cos, torch.exp, torch.cos)
        ]
    assert found == [False, False, True]


def test_pytorchs_switch_turns_the_cache_off():
    assert not is_hit(torch.mm, *(args := torch.randn(2, 3, 3)))
    with torch.compiler.config.patch(force_disable_caches=True):
        assert not is_hit(torch.mm, *args)
    assert is_hit(torch.mm, *args)


def test_an_error_gives_the_line_that_the_code_is_on_now(since):
    def first(x, index):
        return x[index]

    def second(x, index):
        return x[index]  # moved

    fuser.compile(first)(torch.ones(3), torch.tensor([1, 2]))
    with pytest.raises(IndexError) as caught:
        fuser.compile(second)(torch.ones(3), torch.tensor([1, 5]))
    assert since("graphs_cached") == 1
    assert "# moved" in caught.value.__notes__[0]


def test_a_damaged_entry_is_compiled_again_and_a_copied_cache_serves(tmp_path, monkeypatch):
    def fn(x):
        return x.exp().sum(0)

    x = torch.randn(3, 5)
    assert not is_hit(fn, x)
    (entry,) = (tmp_path / "programs").iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert not is_hit(fn, x)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    entry.parent.rename(elsewhere / "programs")
    monkeypatch.setenv("FUSER_CACHE_DIR", str(elsewhere))
    assert is_hit(fn, x)


def test_the_cache_keeps_to_its_limit_by_dropping_what_was_used_longest_ago(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_MB", " 1 ")
    cache, keys = DiskCache(), [f"{number:064x}" for number in range(30)]
    for number in range(30):
        cache.write("programs", keys[number], bytes(100_000))
        os.utime(tmp_path / "programs" / keys[number], (number, number))
        assert cache.read("programs", keys[0])
        assert sum(each.stat().st_size for each in tmp_path.glob("*/*")) <= 1 << 20
    assert cache.read("programs", keys[29]) and not cache.read("programs", keys[1])
    monkeypatch.setenv("FUSER_CACHE_MB", "2 GB")
    with pytest.raises(fuser.UsageError, match="FUSER_CACHE_MB is '2 GB'"):
        cache.write("programs", "large", bytes(200_000))
