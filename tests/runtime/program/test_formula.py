import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuser.runtime.errors import FuserError
from fuser.runtime.program import formula


@pytest.mark.parametrize("width", [32, 64])
@settings(derandomize=True, deadline=None, database=None)
@given(st.data())
def test_a_multiplier_and_a_shift_divide(width, data):
    n, divisor = (data.draw(st.integers(low, 2 ** (width - 1) - 1)) for low in (0, 1))
    multiplier, shift = formula.evaluate(("multiplier", divisor, width), {}), formula.evaluate(("shift", divisor), {})
    assert -(2 ** (width - 1)) <= multiplier < 2 ** (width - 1)
    assert ((n * (multiplier % 2**width) >> width) + n) % 2**width >> shift == n // divisor


@pytest.mark.parametrize("text", ["__import__('os')", ("+", 1, "n0; n1"), ("getattr", "n0", 1)])
def test_only_checked_names_and_known_operators_are_printed(text):
    with pytest.raises(FuserError):
        formula.to_python(text)
