"""Large results on the CPU."""

import re
from pathlib import Path

import pytest
import torch

import fuser


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
def test_a_large_result_on_the_cpu_asks_for_huge_pages():
    result = fuser.build("graph(x: f32[1048576, 2]):\n y = exp(x)\n return y")(torch.zeros(1 << 20, 2))
    regions = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    middle = result.data_ptr() + result.nbytes // 2
    assert ["hg" in flags for start, end, flags in regions if int(start, 16) <= middle < int(end, 16)] == [True]
    assert result.eq(1).all()
