"""Time single convolutions on the CPU, each with a ReLU and frozen weights: generated, and left to the library.

`products="auto"` should choose the faster. The images have no zeros, and the layout that a model would be given.
"""

from __future__ import annotations

import argparse
import functools

import torch
from checkout import use_checkout
from product_shapes import best_seconds
from speed import keep_freed_memory
from torch import nn

use_checkout()

import fuser  # noqa: E402

SHAPES = {  # the layer, and its image
    "stem": (nn.Conv2d(3, 64, 7, 2, 3), (1, 3, 224, 224)),
    "3x3": (nn.Conv2d(64, 64, 3, 1, 1), (1, 64, 56, 56)),
    "3x3 deep": (nn.Conv2d(512, 512, 3, 1, 1), (1, 512, 7, 7)),
    "3x3 strided": (nn.Conv2d(128, 128, 3, 2, 1), (4, 128, 56, 56)),
    "3x3 narrow": (nn.Conv2d(8, 8, 3, 1, 1), (1, 8, 128, 128)),
    "3x3 to colours": (nn.Conv2d(64, 3, 3, 1, 1), (1, 64, 128, 128)),
    "3x3 to a mask": (nn.Conv2d(32, 1, 3, 1, 1), (1, 32, 128, 128)),
    "5x5 from grey": (nn.Conv2d(1, 20, 5), (32, 1, 28, 28)),
    "1x1": (nn.Conv2d(256, 1024, 1), (4, 256, 14, 14)),
    "1x1 large image": (nn.Conv2d(32, 32, 1), (1, 32, 128, 128)),
    "patches": (nn.Conv2d(3, 384, 16, 16), (1, 3, 224, 224)),
    "groups of 4": (nn.Conv2d(128, 128, 3, 1, 1, groups=32), (1, 128, 56, 56)),
    "groups of 8": (nn.Conv2d(256, 256, 3, 1, 1, groups=32), (1, 256, 28, 28)),
    "groups of 32": (nn.Conv2d(1024, 1024, 3, 1, 1, groups=32), (1, 1024, 7, 7)),
    "depthwise 3x3": (nn.Conv2d(144, 144, 3, 1, 1, groups=144), (1, 144, 56, 56)),
    "depthwise 7x7": (nn.Conv2d(192, 192, 7, 1, 3, groups=192), (1, 192, 28, 28)),
    "depthwise colours": (nn.Conv2d(3, 3, 5, 1, 2, groups=3), (1, 3, 256, 256)),
    "depthwise line": (nn.Conv1d(1536, 1536, 4, padding=3, groups=1536), (1, 1536, 256)),
    "line": (nn.Conv1d(80, 384, 3, padding=1), (1, 80, 3000)),
    "line of sound": (nn.Conv1d(1, 512, 10, 5), (1, 1, 16000)),
    "volume": (nn.Conv3d(32, 32, 3, padding=1), (1, 32, 16, 16, 16)),
    "transposed 2x2": (nn.ConvTranspose2d(128, 64, 2, 2), (1, 128, 32, 32)),
    "transposed 4x4": (nn.ConvTranspose2d(128, 64, 4, 2, 1), (1, 128, 32, 32)),
    "transposed narrow": (nn.ConvTranspose2d(16, 16, 3, 1, 1), (1, 16, 128, 128)),
    "transposed line": (nn.ConvTranspose1d(256, 128, 16, 8, 4), (1, 256, 256)),
}
CHOICES = "library", "generated", "auto"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="SUBSTR")
    parser.add_argument("--channels-last", action="store_true", help="as between the convolutions of a model")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each shape")
    opts = parser.parse_args()
    keep_freed_memory()
    torch.set_grad_enabled(False)
    print(f"{'ms':20}", *(f"{name:>10}" for name in ("eager", *CHOICES)))
    for name, (layer, shape) in SHAPES.items():
        if opts.k in name:
            torch.compiler.reset()
            model, x = nn.Sequential(layer, nn.ReLU()), torch.randn(shape)
            x = x.movedim(1, -1).contiguous().movedim(-1, 1) if opts.channels_last else x
            runs = {each: fuser.compile(model, dynamic=False, freeze=True, products=each) for each in CHOICES}
            for run in runs.values():
                torch.testing.assert_close(run(x), model(x), rtol=1e-4, atol=1e-4)
            calls = {each: functools.partial(run, x) for each, run in {"eager": model, **runs}.items()}
            print(f"{name:20}", *(f"{1e3 * each:10.3f}" for each in best_seconds(calls, opts.seconds).values()))


if __name__ == "__main__":
    main()
