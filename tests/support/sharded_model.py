"""A model for `ModelParallelStrategy`."""

import pytorch_lightning as pl
import torch
from torch.distributed.fsdp import FSDPModule, fully_shard


class ShardedModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def configure_model(self):
        if not isinstance(self.layer, FSDPModule):
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, batch_idx):
        return self.layer(batch["image"][:, 0, 0, :4]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("weight", self.layer(torch.ones(1, 4)).sum(), batch_size=batch["batch_size"], sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.5)
