import pytest

from fuser import UsageError
from fuser.options import GPUS, Options
from fuser.targets.triton.chips import CHIPS


@pytest.mark.parametrize(
    ("given", "mode", "message"),
    [
        ({"worker": 2}, None, "unknown option 'worker'; did you mean 'workers'"),
        ({"target": "interpret"}, None, "unknown target 'interpret'; did you mean 'interpreter'"),
        ({"target": "sm_91"}, None, "unknown target 'sm_91'; did you mean 'sm_90'"),
        ({}, "max_autotune", "unknown mode 'max_autotune'; did you mean 'max-autotune'"),
        ({"products": "libary"}, None, "unknown products 'libary'; did you mean 'library'"),
        ({"workers": 0}, None, "'workers' is 0; expected a whole number"),
        ({"workers": 1.5}, None, "'workers' is 1.5; expected a whole number"),
        ({"workers": True}, None, "'workers' is True; expected a whole number"),
        ({"precompile": "maybe"}, None, "'precompile' is 'maybe'; expected true or false"),
    ],
)
def test_a_mistake_says_what_was_expected(given, mode, message):
    with pytest.raises(UsageError, match=message):
        Options.read(given, mode)


@pytest.mark.parametrize("spelling", ["sm_90", "SM90", "sm-90", "9.0", 90])
def test_a_gpu_has_several_spellings(spelling):
    assert Options.read({"target": spelling}).target == "sm_90"


def test_every_gpu_that_can_be_named_has_a_cost_model():
    assert tuple(CHIPS) == GPUS


def test_a_keyword_wins_over_a_variable_and_an_empty_variable_is_unset(monkeypatch):
    monkeypatch.setenv("FUSER_TARGET", "cpu")
    monkeypatch.setenv("FUSER_WORKERS", " 3 ")
    monkeypatch.setenv("FUSER_PRECOMPILE", "")
    assert Options.read({"target": "interpreter"}) == Options("interpreter", workers=3, precompile=False)


@pytest.mark.parametrize("spelling", ["generated", " Generated ", "GENERATED\n"])
def test_a_choice_may_have_any_case_and_spaces_around_it(spelling, monkeypatch):
    assert Options.read({"products": spelling}).products == "generated"
    monkeypatch.setenv("FUSER_PRODUCTS", spelling)
    assert Options.read().products == "generated"
