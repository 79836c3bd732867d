"""Readers of the files that release eaaf59c wrote: a Lightning checkpoint, published indexes and prepared datasets."""

import os
from unittest import mock

import pytorch_lightning as pl
import torch

import ocldata
from tests.golden.digests import summarize_epoch
from tests.golden.scenarios import RECORDED_DIRECTORY, SCENARIOS

CHECKPOINT_PATH = RECORDED_DIRECTORY / "mid_epoch.ckpt"
PUBLISHED_DIRECTORY = RECORDED_DIRECTORY / "published"
PUBLISHED_SHARDS = ("0.tar", "1.tar.gz")
PREPARED_NAMES = ("prepared_classes", "prepared_masks")


class BatchRecorder(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.batches = []

    def training_step(self, batch):
        self.batches.append(batch)
        return self.weight * batch["batch_size"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def fit_model(root, checkpoint_path=None, max_steps=-1):
    """Train for three epochs of four batches, or until `max_steps`. Returns the trainer and the batches."""
    disabled = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=3, max_steps=max_steps, limit_val_batches=0, **disabled)
    model = BatchRecorder()
    trainer.fit(model, SCENARIOS["user_step"].create_datamodule(root), ckpt_path=checkpoint_path)
    return trainer, model.batches


def create_published_datamodule(base_url):
    shards = [f"{base_url}/{name}" for name in PUBLISHED_SHARDS]
    return ocldata.WebdatasetDataModule(shards, batch_size=2, num_workers=0, seed=7)


def summarize_prepared_dataset(name):
    with mock.patch.dict(os.environ, DATASET_PREFIX=str(RECORDED_DIRECTORY / name)):
        overrides = ["dataset.batch_size=2", "dataset.num_workers=0", "dataset.seed=7"]
        datamodule = ocldata.load_datamodule("folder", overrides)
        loaders = {"train": datamodule.train_dataloader(), "val": datamodule.val_dataloader()}
        return {split: summarize_epoch(loader) for split, loader in loaders.items()}
