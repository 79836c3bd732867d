"""The Trainer's loggers, and both Lightning namespaces."""

from pathlib import Path

import lightning
import pytest
import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from ocldata.train.seeds import SeedEachBatch
from tests.support.training import MeanSteps, train_mean_model

TENSORBOARD = "pytorch_lightning.loggers.TensorBoardLogger"


class UnifiedNamespaceModel(MeanSteps, lightning.LightningModule):
    pass


@pytest.mark.parametrize(
    ("override", "log_directory"),
    [
        (f"trainer.logger._target_={TENSORBOARD}", "run/logs/version_0"),
        (f"trainer.logger=[{{_target_:{TENSORBOARD},name:mine}}]", "run/mine/version_0"),
        (f"trainer.logger.board={{_target_:{TENSORBOARD},save_dir:other}}", "other/lightning_logs/version_0"),
    ],
)
def test_logger_writes_to_the_run_directory_by_default(override, log_directory):
    _, weight = train_mean_model("run", override, "trainer.max_steps=2")
    assert EventAccumulator(log_directory).Reload().Scalars("weight")[-1].value == pytest.approx(weight)


def test_trainer_callbacks_and_logger_follow_the_namespace_of_the_model():
    overrides = [
        f"model._target_={__name__}.UnifiedNamespaceModel",
        "trainer.callbacks.best={_target_:pytorch_lightning.callbacks.ModelCheckpoint,monitor:weight}",
        "trainer.logger._target_=pytorch_lightning.loggers.CSVLogger",
    ]
    train_mean_model("run", *overrides, "trainer.max_steps=3")
    resumed = train_mean_model("run", *overrides, "trainer.max_steps=6")
    assert resumed == train_mean_model("expected", "trainer.max_steps=6", "trainer._target_=lightning.Trainer")
    assert list(Path("run/logs/version_0/checkpoints").glob("*.ckpt"))


def test_seed_each_batch_gives_the_same_draws_in_both_namespaces():
    def record_draws(namespace):
        draws = []

        class Model(MeanSteps, namespace.LightningModule):
            def training_step(self, batch, batch_idx):
                draws.append(torch.rand(()).item())

        options = {"accelerator": "cpu", "max_epochs": 1, "limit_val_batches": 0, "barebones": True}
        namespace.Trainer(callbacks=[SeedEachBatch(3)], **options).fit(Model(), [0, 1])
        return draws

    draws = record_draws(pl)
    assert draws == record_draws(lightning) and len(set(draws)) == 2
