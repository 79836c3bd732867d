"""DP-SGD: ocldata draws the batches and counts them, and Opacus clips, adds noise and accounts."""

import secrets
import warnings

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional

from ocldata.errors import ConfigError, import_extra

opacus = import_extra("opacus", "privacy")
warnings.filterwarnings("ignore", "Full backward hook is firing")  # Opacus needs only the gradients of outputs.


class PrivateClassifier(pl.LightningModule):
    def __init__(
        self, inputs: int, noise_multiplier: float, max_grad_norm: float, delta: float, learning_rate: float
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.network = opacus.GradSampleModule(nn.Sequential(nn.Linear(inputs, 32), nn.Tanh(), nn.Linear(32, 2)))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.trainer.world_size > 1 or self.trainer.accumulate_grad_batches > 1:
            raise ConfigError("This example accounts for one device and one batch per step.")
        datamodule = self.trainer.datamodule
        if datamodule.sampling != "poisson":
            raise ConfigError("The privacy accounting holds only with dataset.sampling=poisson.")
        return opacus.optimizers.DPOptimizer(
            torch.optim.SGD(self.parameters(), self.hparams.learning_rate),
            noise_multiplier=self.hparams.noise_multiplier,
            max_grad_norm=self.hparams.max_grad_norm,
            expected_batch_size=datamodule.global_batch_size or datamodule.batch_size,
            # The global generator has the run's public seed, from which anyone could subtract the noise.
            generator=torch.Generator(self.device).manual_seed(secrets.randbits(64)),
        )

    def training_step(self, batch: dict) -> torch.Tensor:
        # An empty draw still takes its step, of noise alone: skipping it would show that it was empty.
        loss_sum = functional.cross_entropy(self.network(batch["measurements"]), batch["diagnosis"], reduction="sum")
        return loss_sum / max(batch["batch_size"], 1)

    def validation_step(self, batch: dict) -> None:
        is_correct = self.network(batch["measurements"]).argmax(dim=1) == batch["diagnosis"]
        self.log("val/accuracy", is_correct.float().mean(), batch_size=batch["batch_size"])

    def on_train_end(self) -> None:
        loader = self.trainer.datamodule.loaders["train"]
        accountant = opacus.accountants.RDPAccountant()
        accountant.history = [(self.hparams.noise_multiplier, loader.sample_rate, loader.steps_taken)]
        print(
            f"\nepsilon = {accountant.get_epsilon(self.hparams.delta):.3f} at delta = {self.hparams.delta:g},"
            f" after {loader.steps_taken} steps at a sample rate of {loader.sample_rate:g}"
        )
