"""Loading a file: its weights, the choice of its code, and its options."""

import pytest
import safetensors.torch
import torch
from torch.testing import assert_close

import fuser
from fuser.runtime.toolchain.c import processors

IDS = torch.tensor([4, 0, 49, 7, 7])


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


@pytest.mark.parametrize("widest", processors.supported())
def test_the_widest_instruction_set_that_runs_here_is_chosen(saved, tied, monkeypatch, widest):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: widest.upper().replace("BASELINE", "DEFAULT"))
    program = fuser.load(saved)
    assert program._dispatcher.placed().placement.instruction_set == widest
    assert_close(program(IDS), tied(IDS))


@pytest.mark.parametrize("products", ["auto", "library"])
def test_large_linear_layers_are_generated_and_load_with_their_microkernels(products, tmp_path):
    a, b, small = torch.nn.Linear(512, 512), torch.randn(512, 512) / 20, torch.nn.Linear(512, 8)

    def model(x):
        return small(torch.addmm(a.bias, torch.addmm(x, a(x).relu() @ b, b), b, alpha=0.5))

    with torch.no_grad():
        rows = [{0: torch.export.Dim("n", min=2)}]
        fuser.export(model, (torch.randn(3, 512),), None, rows, "cpu", products=products).save(tmp_path / "m.fuser")
        program = fuser.load(tmp_path / "m.fuser")
        for x in (torch.randn(2, 512), torch.randn(512, 70).T):
            assert_close(program(x), model(x))
    calls = [
        getattr(each, "op", "")
        for each in program._dispatcher.placed().bound()["forward"].executors[0].program.instructions
    ]
    assert sum("mm" in each for each in calls) == (0 if products == "auto" else 5)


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


def test_weights_that_are_given_at_load_are_copied(saved, tied):
    given = {name: each.clone() for name, each in tied.state_dict().items()}
    program = fuser.load(saved, weights=given)
    for each in given.values():
        each.add_(1)
    assert_close(program(IDS), tied(IDS))
