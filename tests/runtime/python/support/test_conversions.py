"""Each of PyTorch's objects that a program can hold has a plain stand-in, and comes back from JSON as it was."""

import pytest
import torch

from fuser import UnsupportedError
from fuser.runtime.program import serial
from fuser.runtime.program.records import Use
from fuser.runtime.program.values import DType, PlainValue
from fuser.runtime.python import saving
from fuser.runtime.python.support.conversions import to_plain, to_torch

DTYPES = {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
LAYOUTS = {each for each in vars(torch).values() if isinstance(each, torch.layout | torch.memory_format)}


def test_every_constant_survives_json():
    devices = map(torch.device, ["cpu", "cuda", "cuda:0", "cuda:11", "meta"])
    for value in (*DTYPES, *LAYOUTS, *devices, torch.ops.aten.mm.default):
        assert isinstance(plain := to_plain(value), PlainValue)
        assert serial.from_json(serial.to_json(plain), PlainValue) == plain
        assert to_torch(plain) == value


def test_every_element_type_has_its_size():
    assert {to_plain(each): to_plain(each).itemsize for each in DTYPES} == {
        to_plain(each): each.itemsize for each in DTYPES
    }


@pytest.mark.parametrize("name", ["float128", "nn"])
def test_an_element_type_that_is_unknown_here_is_refused_by_name(name):
    with pytest.raises(UnsupportedError, match=f"torch.{name}, which this version of PyTorch lacks"):
        to_torch(DType(name))
    with pytest.raises(UnsupportedError, match=f"'{name}', which this version does not know"):
        _ = DType(name).itemsize


def test_a_constant_tensor_keeps_its_strides():
    whole = torch.arange(24.0).reshape(4, 6)
    for tensor in (whole[1:, ::2].T, whole[0].expand(3, 6), whole[:0], whole.bfloat16()[2, 3], whole > 5):
        (back,) = saving.from_json(saving.to_json(Use((tensor,))), Use).formula
        assert (back.dtype, back.stride()) == (tensor.dtype, tensor.stride())
        assert torch.equal(back, tensor)


def test_a_constant_tensor_is_read_onto_the_given_device():
    assert saving.from_json(saving.to_json(Use((torch.ones(3),))), Use, torch.device("meta")).formula[0].is_meta
