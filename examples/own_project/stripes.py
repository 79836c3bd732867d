"""A project's own data, transform and model. In this directory, run:

python stripes.py data
python -m ocldata.train --config-dir conf +dataset=stripes
"""

import sys
from pathlib import Path

import numpy as np
import pytorch_lightning as pl
import torch
from torch import nn

from ocldata import ShardWriter
from ocldata.transforms import Step


class AddNoise(Step):
    """Drawing from `seed` makes the noise the same for any number of workers, and after a resume."""

    fields = ("image",)
    random = True

    def __init__(self, amount: int) -> None:
        self.amount = amount

    def apply(self, sample: dict, seed: int) -> dict:
        image = sample["image"]
        noise = np.random.default_rng(seed).integers(-self.amount, self.amount + 1, image.shape)
        return sample | {"image": (image + noise).clip(0, 255).astype(np.uint8)}


class Classifier(pl.LightningModule):
    def __init__(self, width: int = 8, learning_rate: float = 0.01) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.layers = nn.Sequential(
            nn.Conv2d(3, width, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 2)
        )

    def training_step(self, batch: dict, batch_idx: int) -> torch.Tensor:
        loss = nn.functional.cross_entropy(self.layers(batch["image"]), batch["label"])
        self.log("train/loss", loss, batch_size=batch["batch_size"], prog_bar=True)
        return loss

    def validation_step(self, batch: dict, batch_idx: int) -> None:
        is_correct = self.layers(batch["image"]).argmax(dim=1) == batch["label"]
        self.log("val/accuracy", is_correct.float().mean(), batch_size=batch["batch_size"], sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


def write_data(output_directory: Path) -> None:
    """Images of horizontal (label 0) and vertical (label 1) stripes."""
    rng = np.random.default_rng(0)
    for split, count in (("train", 128), ("val", 32)):
        with ShardWriter(output_directory / split) as writer:
            for index in range(count):
                image = np.repeat(rng.integers(0, 256, (20, 1, 3), np.uint8), 20, axis=1)
                label = index % 2
                image = image.swapaxes(0, 1).copy() if label else image
                writer.write({"__key__": f"{split}{index}", "image.png": image, "label.cls": label})


if __name__ == "__main__":
    write_data(Path(sys.argv[1]))
