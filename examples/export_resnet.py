"""Export ResNet-50 for examples/classify.c, which has the commands. It writes resnet50.fuser and labels.txt."""

from pathlib import Path

import torch
import transformers

import fuser

CHECKPOINT = "microsoft/resnet-50"
SIDE = 224


class Classifier(torch.nn.Module):
    """From an image's bytes to each class's probability, so that the caller has no arithmetic to do."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]))
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]))

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        image = (pixels / 255 - self.mean) / self.deviation
        return self.network(image.permute(2, 0, 1)[None]).logits[0].softmax(0)


def export(network: transformers.PreTrainedModel, folder: Path) -> None:
    pixels = torch.zeros(SIDE, SIDE, 3, dtype=torch.uint8)
    program = fuser.export(Classifier(network).eval(), (pixels,), targets=["cpu"], standalone=True)
    program.save(folder / "resnet50.fuser")
    labels = network.config.id2label
    (folder / "labels.txt").write_text("".join(f"{labels[number]}\n" for number in range(len(labels))))


if __name__ == "__main__":
    export(transformers.ResNetForImageClassification.from_pretrained(CHECKPOINT), Path())
