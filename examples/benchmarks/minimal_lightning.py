"""The smallest Lightning program, which prints the time of its first step. `startup` uses its model for ocldata too."""

import sys
import time

import pytorch_lightning as pl
import torch


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(224, 1)

    def training_step(self, batch: dict) -> torch.Tensor:
        print("TIME", time.time())
        return self.layer(batch["image"]).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters())


if __name__ == "__main__":
    loader = torch.utils.data.DataLoader([{"image": torch.zeros(3, 224, 224)}] * 64, batch_size=64)
    pl.Trainer(max_steps=1, devices=1, default_root_dir=sys.argv[1]).fit(Model(), loader)
