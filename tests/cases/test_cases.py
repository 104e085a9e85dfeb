"""Every case against eager: as native kernels, and as compiled PTX under ptxsim."""

import pytest
from performance.checkout import use_checkout

from cases import run

use_checkout()

BACKEND = "fuser"
CASES = [case for path in run.FILES for case in run.load(path)]

pytestmark = [
    pytest.mark.parametrize("case", CASES, ids=lambda case: case.name),
    pytest.mark.filterwarnings("ignore:.*degrees of freedom is <= 0"),  # expected of empty inputs
]


def test_native(case):
    problem = run.check(case, BACKEND, None, "cpu")
    assert problem is None, problem


def test_triton_under_ptxsim(case):
    pytest.importorskip("triton")
    import ptxsim

    with ptxsim.device(arch=90):
        problem = run.check(case, BACKEND, "triton", "cpu")
    assert problem is None, problem
