"""Eager's other ops that are plainly products, and the choice between a kernel and a library."""

import math

import pytest
import torch
from torch import randn
from torch.testing import assert_close

import fuser
from fuser.tools.explaining.findings import products_in

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def check(fn, *args, tolerance=1e-4, dynamic=False):
    """Returns the unfused ops."""
    options = {"products": "generated", "dynamic": dynamic}
    assert_close(fuser.compile(fn, **options)(*args), fn(*args), rtol=tolerance, atol=tolerance)
    return [node.attrs["op"] for node in fuser.explain(fn, args, **options).unfused]


def test_a_sum_over_a_batch_and_products_with_activations():
    def fn(bias, x, w):
        activated = [torch._addmm_activation(bias, x[0], w[0], beta=2, use_gelu=each) for each in (False, True)]
        return torch.addbmm(bias, x, w, alpha=0.5), *activated

    assert not check(fn, randn(9), randn(3, 7, 6), randn(3, 6, 9), dynamic=None)


@pytest.mark.parametrize("beta", [0, 2])
def test_baddbmm_ignores_its_input_only_if_beta_is_zero(beta):
    def fn(bias, x, w):
        return torch.baddbmm(bias, x, w, beta=beta, alpha=0.5).nan_to_num(7.0), torch.vdot(x[0, 0], w[1, :, 2])

    bias = randn(7, 1).index_fill(0, torch.tensor(3), math.nan)
    assert not check(fn, bias, randn(3, 7, 6), randn(3, 6, 9))


def test_an_infinite_alpha_does_not_touch_an_empty_sum():
    check(lambda *args: torch.addmm(*args, alpha=math.inf), randn(9), randn(7, 0), randn(0, 9))


def test_addmv_with_a_matrix_to_add_raises_eagers_error():
    with pytest.raises(RuntimeError, match="vector"):
        fuser.compile(torch.addmv, products="generated")(randn(30, 1), randn(30, 20), randn(20))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
def test_int8_weights(dtype, tolerance):
    codes, scales = torch.randint(-128, 128, (24, 64), dtype=torch.int8), randn(24, dtype=dtype) / 1000
    assert not check(torch._weight_int8pack_mm, randn(5, 64, dtype=dtype), codes, scales, tolerance=tolerance)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("depth", "scales"), [(48, 24), (64, 20)])
def test_int8_weights_of_the_wrong_size_raise(depth, scales, dynamic):
    args = randn(5, 64), torch.ones(24, depth, dtype=torch.int8), randn(scales)
    with pytest.raises((RuntimeError, fuser.UsageError), match="size"):
        fuser.compile(torch._weight_int8pack_mm, products="generated", dynamic=dynamic)(*args)


@pytest.mark.parametrize(("columns", "dtype"), [(128, torch.float32), (64, torch.bfloat16), (48, torch.float32)])
def test_int4_weights_in_pytorchs_own_packing(columns, dtype):
    def fn(x, packed, scales_and_zeros):
        return torch._weight_int4pack_mm_for_cpu(x, packed, 32, scales_and_zeros)

    packed = torch._convert_weight_to_int4pack_for_cpu(torch.randint(16, (columns, 96), dtype=torch.int32), 1)
    args = randn(5, 96, dtype=dtype), packed, randn(3, columns, 2, dtype=dtype) / 50
    is_known = columns % 64 == 0 and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    assert (not check(fn, *args, tolerance=1e-4 if dtype == torch.float32 else 1e-2)) == is_known


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "int4", "packed int4"])
def test_torchaos_weights_are_decoded_inside_the_product(scheme):
    ao = pytest.importorskip("torchao.quantization")
    from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

    configs = {
        "int8": ao.Int8WeightOnlyConfig,
        "int4": lambda: ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)),
        "packed int4": lambda: PrototypeInt4WeightOnlyConfig(32),
    }
    model, x = torch.nn.Sequential(torch.nn.Linear(256, 512)).bfloat16(), randn(2, 4, 256).bfloat16()
    ao.quantize_(model, configs[scheme]())
    with torch.no_grad():
        assert_close(fuser.compile(model)(x), model(x), rtol=2e-2, atol=2e-2)
        report = fuser.explain(model, (x,))
    assert not report.unfused
    assert [len(products_in(each)) for each in report.compilations] == [len(report.groups)] == [1]


@pytest.mark.parametrize("dtype", [torch.int8, pytest.param(torch.int64, marks=pytest.mark.slow)])
def test_products_of_integers_wrap_and_truncate_their_factors(dtype):
    def fn(x, w):
        return x @ w, torch.addmm(w[0], x, w, alpha=2.5, beta=-3), torch.addmv(x[:, 0], x, w[:, 0], alpha=0)

    assert not check(fn, *(torch.randint(-99, 99, shape, dtype=dtype) for shape in ((5, 7), (7, 6))), tolerance=0)
