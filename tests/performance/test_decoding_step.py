"""The launches and bytes of a Llama layer's step on a GPU, as ptxsim counts them."""

import sys
from pathlib import Path

import pytest
import torch

import fuser

sys.path.append(str(Path(__file__).parent))

from decoding import Llama, Sizes

ptxsim = pytest.importorskip("ptxsim")

SMALL, SMOL, FILLED = Sizes(3, 256, 512, 4, 2, 64), Sizes(layers=3, words=64), 100


@pytest.mark.parametrize(
    ("sizes", "bits"),
    [(SMALL, 16), *(pytest.param(SMOL, bits, marks=pytest.mark.slow) for bits in (16, 4))],
    ids=["small-16", "smol-16", "smol-4"],
)
@torch.no_grad()
def test_a_layer_takes_six_launches_and_little_more_than_its_weights_and_cache(sizes, bits):
    torch.manual_seed(0)
    model, tokens = Llama(sizes, bits).eval(), torch.randint(64, (1, FILLED + 1))
    model.prompt(tokens[:, :-1])
    with ptxsim.device(arch=90) as gpu:
        program = fuser.export({"step": (model.step, (tokens[:, -1:].clone(),))}, targets="sm_90", standalone=True)
        torch.testing.assert_close(
            program.step(tokens[:, -1:].clone()), model.step(tokens[:, -1:]), rtol=1e-4, atol=1e-4
        )
    _, start, end = (number for number, each in enumerate(gpu.launches) if "attention" in each.name)
    moved = sum(each.bytes_read + each.bytes_written for each in gpu.launches[start:end])
    layer = model.blk[1]
    compulsory = sum(each.nbytes for each in layer.state_dict().values()) + 2 * layer.keys[:, :, : FILLED + 1].nbytes
    print(f"{end - start} launches, {moved / compulsory:.3f} times the compulsory bytes")
    assert end - start <= 6 and moved <= 1.1 * compulsory
