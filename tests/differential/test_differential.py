import pytest
from differential.programs import check, generate
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

programs = st.randoms(use_true_random=False).map(generate)
quick = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
pytestmark = pytest.mark.filterwarnings("ignore")


@settings(quick, max_examples=25)
@given(programs)
def test_native_kernels_match_eager(program):
    assert (problem := check(program, "cpu")) is None, f"{problem}\n{program}"


@settings(quick, max_examples=12)
@given(programs)
def test_compiled_ptx_matches_eager(program):
    ptxsim = pytest.importorskip("ptxsim")
    with ptxsim.device(races=True):
        assert (problem := check(program, "triton")) is None, f"{problem}\n{program}"
