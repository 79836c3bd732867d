"""Make the model's randomness in training, such as dropout and slot noise, reproducible across a resume."""

from typing import Any

import numpy as np
import torch
lazy import pytorch_lightning as pl

from ocldata.core.seeding import compute_splitmix64, derive_stream_key, seed_global_generators
from ocldata.datasets.lightning.namespaces import Callback
from ocldata.datasets.lightning.trainer import get_distributed_context


class SeedEachBatch(Callback):
    """Seeds the global generators from seed, rank, epoch and batch, since checkpoints do not hold their state.

    Args:
        seed: The run's seed.
    """

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def on_train_batch_start(self, trainer: pl.Trainer, model: pl.LightningModule, batch: Any, index: int) -> None:
        rank = get_distributed_context(trainer).rank  # Tensor-parallel ranks must draw alike.
        key = derive_stream_key(self.seed, trainer.current_epoch, f"model on rank {rank}")
        seed_global_generators(seed := int(compute_splitmix64(key, np.uint64(index))))
        if model.device.type != "cpu":
            torch.manual_seed(seed)
