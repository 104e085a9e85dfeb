import platform
import random
from unittest import mock

import pytest
import torch
from comparison import fresh_memory_is_nan, on_target
from differential import attention, convolutions, research, sequences
from differential.verdict import check, shrink
from differential.writer import generate
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from fuser.aten.rules.registry import RULES

programs = st.randoms(use_true_random=False).map(generate)
# Each step of shrinking is a compilation, and `shrink` needs far fewer than Hypothesis's own.
quick = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
)
pytestmark = pytest.mark.filterwarnings("ignore")


def assert_matches_eager(program, target):
    if (verdict := check(program, target)).outcome not in ("ok", "tracer", "refused"):
        pytest.fail("{1.why}\n{0}".format(*shrink(program, target, verdict)))


@settings(quick, max_examples=12)
@given(programs)
def test_native_kernels_match_eager(program):
    assert_matches_eager(program, "cpu")


@settings(quick, max_examples=5)
@given(programs)
def test_compiled_ptx_matches_eager(program):
    pytest.importorskip("triton")
    with on_target(simulated=True):
        assert_matches_eager(program, "triton")


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 30))])
def test_attention_matches_eager(seed):
    program = attention.generate(random.Random(seed))
    assert attention.check(program, "cpu").outcome in ("ok", "tracer"), program


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 30))])
def test_convolutions_match_eager(seed):
    program = convolutions.generate(random.Random(seed))
    assert check(program, "cpu").outcome in ("ok", "tracer"), program


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_sorts_scans_and_recurrences_match_eager(seed):
    program = sequences.generate(random.Random(seed), for_a_gpu=False)
    assert check(program, "cpu").outcome in ("ok", "tracer"), program


@pytest.mark.slow
@pytest.mark.parametrize("seed", [40, 41, 42])
def test_second_derivatives_and_complex_arithmetic_match_eager(seed):
    for generate_one, order in (research.differentiable, 2), (research.of_complex_numbers, 1):
        program = generate_one(random.Random(seed))
        assert research.check(program, "cpu", order).outcome == "ok", program


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is a setting of glibc's allocator")
def test_fresh_memory_is_nan_while_programs_run():
    with fresh_memory_is_nan():
        assert all(torch.empty(size).isnan().all() for size in (3, 1000, 1 << 20))


@pytest.mark.slow
def test_a_wrong_gradient_is_found_and_shrunk_to_its_line():
    def will_do(program):
        last = program.lines[-1].expression if len(program.lines) > 5 else ""
        return last.endswith(".tanh()") and program.way == "static" and program.function()(*inputs(program))[-1].grad_fn

    def inputs(program):
        return program.arguments()[0].values()

    program = next(filter(will_do, map(generate, map(random.Random, range(100_000)))))
    no_cache = torch.compiler.config.patch(force_disable_caches=True)
    with mock.patch.dict(RULES, tanh_backward=RULES["sigmoid_backward"]), no_cache:
        small, verdict = shrink(program, "cpu", check(program, "cpu"))
    assert verdict.why.startswith("grads")
    assert [line.expression.partition(".")[2] for line in small.lines] == ["tanh()"]
