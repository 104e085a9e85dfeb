"""`fuserc library`, and the programs in C that call what it writes."""

import runpy
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import fuser
from fuser.tools.cli.main import execute

STRICT = "-std=c99 -pedantic -Wall -Wextra -Werror"


def run(*command):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


def test_the_example_builds_and_calls_each_entry_point_wherever_it_is_moved(numpy_alone, service, tmp_path):
    fuser.load(service).save(bare := tmp_path / "bare.fuser", weights=False)
    save_file({"table": torch.arange(24.0).view(6, 4) * 16, "total": torch.zeros(4)}, tmp_path / "new.safetensors")
    status, shown = numpy_alone("-m", "fuser", "library", bare, "-o", "a b/c")
    assert (status, "give it in --weights" in shown) == (2, True)
    assert numpy_alone("-m", "fuser", "library", bare, "-o", "a b/c", "--weights", "new.safetensors")[0] == 0
    folder = tmp_path / "a b/c"
    assert {each.name for each in folder.iterdir()} == {
        "libmodel.so",
        "fuser.h",
        "model.weights",
        "example.c",
        "Makefile",
    }
    status, shown = run("make", "-C", folder, f"CFLAGS={STRICT}")
    assert status == 0, shown
    folder = folder.rename(tmp_path / "moved")
    status, shown = run(folder / "example")
    assert status == 0, shown
    assert {
        "  rows: float32[3, 4], least 8, mean 22, most 42",
        "  output: float32[4], least 0.0625, mean 0.15625, most 0.25",
        "  output.0: bfloat16[4], least -0.25, mean -0.15625, most -0.0625",
        "  output.1: int64[], least 8, mean 8, most 8",
    } <= set(shown.splitlines())
    status, shown = run(folder / "example", tmp_path / "new.safetensors")
    assert (status, shown.count("\n")) == (1, 1)


def test_no_file_of_the_users_is_replaced(service, tmp_path, capsys):
    words = ["library", str(service), "-o", str(tmp_path)]
    assert execute(words) == execute(words) == 0
    (tmp_path / "Makefile").write_text("mine:\n")
    assert execute(words) == execute([*words[:-1], str(tmp_path / "Makefile")]) == 2
    assert (tmp_path / "Makefile").read_text() == "mine:\n"
    first, second = capsys.readouterr().err.splitlines()
    assert "fuserc did not write it" in first and "it is not a folder" in second


@pytest.mark.parametrize("size", ["small", pytest.param("published", marks=pytest.mark.slow)])
def test_the_c_program_classifies_an_image_as_eager_does(size, checkout, tmp_path):
    transformers = pytest.importorskip("transformers")
    example = runpy.run_path(str(checkout / "examples/export_resnet.py"))
    torch.manual_seed(0)
    if size == "published":
        network = transformers.ResNetForImageClassification.from_pretrained(example["CHECKPOINT"])
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[32], depths=[1], num_labels=10)
        network = transformers.ResNetForImageClassification(config)
    example["export"](network, tmp_path)
    assert execute(["library", str(tmp_path / "resnet50.fuser"), "-o", str(tmp_path)]) == 0
    linking = "-I", tmp_path, "-L", tmp_path, "-lmodel", "-Wl,-rpath,$ORIGIN", "-o", tmp_path / "classify"
    assert run("cc", *STRICT.split(), checkout / "examples/classify.c", *linking) == (0, "")

    pixels = np.random.default_rng(0).integers(256, size=(256, 300, 3), dtype=np.uint8)
    (tmp_path / "image.ppm").write_bytes(b"P6\n# a comment\n300 256\n255\n" + pixels.tobytes())
    status, shown = run(*(tmp_path / name for name in ("classify", "model.weights", "labels.txt", "image.ppm")))
    assert status == 0, shown
    with torch.no_grad():
        want = example["Classifier"](network).eval()(torch.from_numpy(pixels[16:240, 38:262])).topk(5)
    probabilities, labels = zip(*(line.split("  ") for line in shown.splitlines()))
    assert list(labels) == [network.config.id2label[each] for each in want.indices.tolist()]
    assert list(map(float, probabilities)) == pytest.approx(want.values.tolist(), abs=1e-4)  # It prints four places.
