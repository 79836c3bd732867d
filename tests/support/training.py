"""Models, callbacks and helpers for tests that run a Trainer. Spawned ranks import them from here."""

import os
import signal
from pathlib import Path

import pytorch_lightning as pl
import torch

from ocldata.train import main
from ocldata.transforms import Transform

REPOSITORY_ROOT = Path(__file__).parents[2]
TINY_RUN = ["+dataset=dummy", f"model._target_={__name__}.MeanModel", "trainer.accelerator=cpu"]


def make_trainer(namespace=pl, **options):
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return namespace.Trainer(**{"accelerator": "cpu", "num_sanity_val_steps": 0, **quiet, **options})


def add_jitter(number):
    return number + torch.rand((), dtype=torch.float64).item() / 2


class DropSevenths(Transform):
    """A streaming transform."""

    fields = ("number",)

    def __call__(self, samples):
        return (sample for sample in samples if int(sample["number"]) % 7)


class BatchRecorder(pl.Callback):
    """Appends each training batch's keys and pixel sum to a file, and sends its process SIGKILL at step `kill_at`."""

    def __init__(self, path: str, kill_at: int | None = None):
        self.path, self.kill_at = path, kill_at

    def on_train_batch_start(self, trainer, model, batch, index):
        if trainer.global_step == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        with Path(self.path).open("a") as file:
            print(trainer.global_step, *batch["__key__"], batch["image"].double().sum().item(), file=file)


class MeanSteps:
    """The steps of a model whose weight depends on every batch and on their order, for either Lightning namespace.

    `$FAIL_AT_STEP` raises an error in that step, and `$SIGINT_AT_STEP` interrupts the last rank in it.
    """

    def __init__(self, rate: float = 0.1, label: str = ""):
        super().__init__()
        self.rate, self.weight = rate, torch.nn.Parameter(torch.randn(()))

    def training_step(self, batch, batch_idx):
        if os.environ.get("FAIL_AT_STEP") == str(self.global_step):
            raise RuntimeError("node failure")
        is_last_rank = self.global_rank == self.trainer.world_size - 1
        if os.environ.get("SIGINT_AT_STEP") == str(self.global_step) and is_last_rank:
            signal.raise_signal(signal.SIGINT)
        return (self.weight - batch["image"][:, 0, 0, 0]).square().mean()

    def validation_step(self, batch, batch_idx):
        self.log("weight", self.weight.detach(), batch_size=batch["batch_size"], sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch, batch_idx):
        assert batch["batch_size"], "an empty batch must not reach predict_step"
        return {"scaled": self.weight * batch["image"][:, 0, 0, 0]}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


class MeanModel(MeanSteps, pl.LightningModule):
    pass


def read_last_checkpoint(run_directory):
    """Return the step and the weight of a `MeanModel` run."""
    checkpoint = torch.load(Path(run_directory, "checkpoints/last.ckpt"))
    return checkpoint["global_step"], checkpoint["state_dict"]["weight"].item()


def train_mean_model(run_directory, *overrides):
    main([*TINY_RUN, f"hydra.run.dir={run_directory}", *overrides])
    return read_last_checkpoint(run_directory)
