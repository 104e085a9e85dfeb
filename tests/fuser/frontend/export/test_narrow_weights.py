"""An exported model's narrow weights are laid out in coded strips, whatever their format, and mean what they did."""

import zipfile

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import fuser
from fuser.runtime.toolchain.c import processors

ROWS = 1, 2, 3, 7, 16, 17, 70


def integers(low, high, *shape, dtype=torch.uint8):
    return torch.randint(low, high, shape, dtype=torch.int64).to(dtype)


def scales(*shape, dtype=torch.float16):
    return (torch.randn(shape) / 30).to(dtype)


def halves_of_bytes(columns, depth):
    def weight(codes, scale):
        return ((torch.cat((codes & 15, codes >> 4), -1).float() - 8) * scale).flatten(1)

    return weight, integers(0, 256, columns, depth // 32, 16), scales(columns, depth // 32, 1)


def words_with_zeros(columns, depth):
    """As GPTQ keeps them: [term, column], with eight terms to a word."""

    def weight(words, zeros, scale):
        codes = (words[:, None] >> torch.arange(0, 32, 4, dtype=torch.int32)[:, None] & 15).view(-1, 16, columns)
        return (scale.float() * (codes - (zeros & 15))).flatten(0, 1).T

    groups = depth // 16, 1, columns
    words = integers(-(2**31), 2**31, depth // 8, columns, dtype=torch.int32)
    return weight, words, integers(0, 256, *groups), scales(*groups, dtype=torch.bfloat16)


def bytes_by_column(columns, depth):
    codes = integers(-128, 128, columns, depth, dtype=torch.int8)
    return lambda codes, scale: codes * scale, codes, scales(columns, 1, dtype=torch.float32) / 16


def unsigned_bytes_with_zeros(columns, depth):
    def weight(codes, zeros, scale):
        zeros, scale = (each.repeat_interleave(8, 1) for each in (zeros, scale))
        return (codes.float() - zeros.float()) * scale

    groups = columns, depth // 8
    return weight, integers(0, 256, columns, depth), integers(0, 256, *groups), scales(*groups) / 16


def bare_bytes(columns, depth):
    return torch.Tensor.float, integers(-3, 4, columns, depth, dtype=torch.int8)


def whole_scales(columns, depth):
    codes, scale = integers(-128, 128, columns, depth, dtype=torch.int8), integers(-3, 4, columns, 1, dtype=torch.int8)
    return lambda codes, scale: (codes.int() * scale.int()).float(), codes, scale


def from_a_long_formula(columns, depth):
    def weight(w):
        for _ in range(20):
            w = 1.5 * w - 0.5 * w * w * w
        return w

    return weight, torch.rand(columns, depth) - 0.5


def from_products(columns, depth):
    def weight(w):
        for _ in range(4):
            w = 1.5 * w - w @ (w.T @ w) / 100
        return w

    return weight, torch.randn(columns, depth) / 5


def bytes_times_halves(columns, depth):
    codes, scale = integers(-128, 128, columns, depth, dtype=torch.int8), scales(columns, 1, dtype=torch.bfloat16)
    return lambda codes, scale: codes.to(scale.dtype) * scale, codes, scale


def float16(columns, depth):
    return torch.Tensor.float, scales(columns, depth)


def bfloat16(columns, depth):
    return torch.Tensor.float, scales(columns, depth, dtype=torch.bfloat16)


def from_a_table(columns, depth):
    return lambda codes, table: table[(codes & 15).long()], integers(0, 256, columns, depth), torch.randn(16) / 8


def codes_that_wrap(columns, depth):
    """Below 8, a byte less 8 is over 127."""
    return (
        lambda codes, scale: ((codes & 15) - 8) * scale,
        integers(0, 256, columns, depth),
        torch.rand(columns, 1) / 99,
    )


def scales_by_term(columns, depth):
    codes = integers(-8, 8, columns, depth, dtype=torch.int8)
    return lambda codes, scale: codes * scale, codes, scales(depth, dtype=torch.float32)


def rounded_to_half(columns, depth):
    codes = integers(-128, 128, columns, depth, dtype=torch.int8)
    return lambda codes, scale: (codes * scale).to(torch.float16).float(), codes, torch.rand(columns, 1) / 99


class Layer(torch.nn.Module):
    def __init__(self, make, columns, depth, after=lambda y: y):
        super().__init__()
        self.weight, *parts = make(columns, depth)
        self.after = after
        for number, part in enumerate(parts):
            self.register_buffer(f"part{number}", part)

    def forward(self, x):
        return self.after(F.linear(x, self.weight(*self.buffers())))


def exported(layer, example, path):
    """Also gives the names of its kernels."""
    fuser.export(layer, (example,), dynamic_shapes=[{0: torch.export.Dim("rows", max=99)}], targets="cpu").save(path)
    return " ".join(zipfile.ZipFile(path).namelist())


def on_each_processor(path, monkeypatch):
    for name in processors.supported():
        monkeypatch.setenv("FUSER_INSTRUCTION_SET", name)
        yield fuser.load(path)


def rotated(half):
    def after(y):
        heads = y.unflatten(1, (-1, 2 * half))
        return heads + 2 * torch.cat((-heads[..., half:], heads[..., :half]), -1)

    return after


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("make", "columns", "depth", "after"),
    [
        (words_with_zeros, 150, 416, torch.relu),
        slow(halves_of_bytes, 128, 576, rotated(32)),
        slow(halves_of_bytes, 160, 96, rotated(40)),
        slow(halves_of_bytes, 96, 800, lambda y: y.unflatten(1, (4, 24)).transpose(0, 1).contiguous()),
        slow(bytes_by_column, 100, 1000, lambda y: y.T.contiguous()),
        slow(unsigned_bytes_with_zeros, 80, 120, torch.relu),
        slow(whole_scales, 128, 256, lambda y: y / 256),
        slow(bare_bytes, 130, 72, torch.relu),
        slow(float16, 70, 520, torch.relu),
        slow(bfloat16, 128, 128, rotated(16)),
    ],
)
def test_each_format_is_decoded_from_strips(make, columns, depth, after, tmp_path, monkeypatch):
    layer, path = Layer(make, columns, depth, after), tmp_path / "layer.fuser"
    kernels = exported(layer, torch.randn(50, depth), path)
    assert "product_of_codes" in kernels and "product_of_decoded_strips" in kernels
    for program in on_each_processor(path, monkeypatch):
        for rows in ROWS:
            x = torch.randn(rows, depth)
            assert_close(program(x), layer(x), rtol=1e-4, atol=1e-4)
        for rows in (3, 20):
            x = torch.randn(rows, depth)
            x[0, 5], x[1, -1], x[2, :] = torch.inf, torch.nan, 0
            x[2, 9] = (
                1e38 if make not in (bare_bytes, whole_scales) else 1
            )  # It overflows unless the weight is scaled first.
            assert_close(program(x), layer(x), rtol=1e-4, atol=1e-4, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [from_a_table, codes_that_wrap, scales_by_term, rounded_to_half, from_a_long_formula, from_products]
)
def test_what_has_no_such_parts_stays_as_it_is(make, tmp_path):
    layer, x = Layer(make, 64, 128), torch.randn(50, 128)
    assert "product_of_codes" not in exported(layer, x, tmp_path / "layer.fuser")
    assert_close(fuser.load(tmp_path / "layer.fuser")(x[:2]), layer(x[:2]), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_layer_in_half_precision(dtype, tmp_path, monkeypatch):
    layer, path = torch.nn.Linear(136, 100, dtype=dtype), tmp_path / "layer.fuser"
    assert "product_of_codes" in exported(layer, torch.randn(50, 136, dtype=dtype), path)
    for program in on_each_processor(path, monkeypatch):
        for x in (torch.randn(rows, 136, dtype=dtype) for rows in ROWS):
            assert_close(program(x), layer(x), rtol=torch.finfo(dtype).eps, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("make", [halves_of_bytes, words_with_zeros, bare_bytes, bytes_times_halves, bytes_by_column])
def test_a_weight_that_is_rounded_has_eagers_very_elements(make, dtype, tmp_path, monkeypatch):
    layer, path, picks = Layer(make, 80, 96), tmp_path / "layer.fuser", torch.eye(96, dtype=dtype)
    layer.weight = lambda *parts, unrounded=layer.weight: unrounded(*parts).to(dtype)
    rounds_twice = make is bytes_by_column or (make is bytes_times_halves and dtype != torch.bfloat16)
    assert ("product_of_codes" in exported(layer, picks, path)) != rounds_twice
    for program in on_each_processor(path, monkeypatch):
        for x in (picks, *picks.split(7)):
            assert torch.equal(program(x), layer(x))


@pytest.mark.slow
def test_rows_that_are_a_power_of_two_apart_are_laid_out(tmp_path):
    """GCC would take minutes over the kernel that gathers their codes."""
    layer, path = Layer(halves_of_bytes, 32, 2048), tmp_path / "layer.fuser"
    exported(layer, x := torch.randn(2, 2048), path)
    with zipfile.ZipFile(path) as file:
        assert any(b"unseen_zero + 1024" in file.read(name) for name in file.namelist() if name.endswith(".c"))
    assert_close(fuser.load(path)(x), layer(x), rtol=1e-4, atol=1e-4)
