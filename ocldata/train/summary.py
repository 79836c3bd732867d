"""Status lines, and the summary at the end of a run."""

import math
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
lazy import pytorch_lightning as pl

from ocldata.datasets.lightning.namespaces import Callback
from ocldata.io.redaction import redact_location
from ocldata.terminal import escape_control_characters
from ocldata.train.predictions import PredictionWriter

_LOSS_WINDOW_SIZE = 20


def print_status(*lines: str) -> None:
    """Print lines that contain the user's paths or metric names."""
    print(escape_control_characters("\n".join(lines)), flush=True)


class Summary(Callback):
    """Collects the losses, steps and loader statistics of a run."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.validated_step: int | None = None
        self._first_loss = math.nan
        self._last_losses: deque[torch.Tensor] = deque(maxlen=_LOSS_WINDOW_SIZE)
        self._first_step: int | None = None
        self._loaders: set[Any] = set()
        self._start_time = time.perf_counter()

    def on_train_start(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        self._first_step = trainer.global_step

    def on_train_batch_end(self, trainer: pl.Trainer, model: pl.LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            loss = loss.detach().reshape(()) * trainer.accumulate_grad_batches  # Lightning has divided it.
            if not self._last_losses:
                self._first_loss = loss.item()
            self._last_losses.append(loss)

    def on_validation_end(self, trainer: pl.Trainer, model: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            self.validated_step = trainer.global_step

    def teardown(self, trainer: pl.Trainer, model: pl.LightningModule, stage: str) -> None:
        self._loaders.update(getattr(trainer.datamodule, "loaders", {}).values())  # type: ignore[attr-defined]

    def print_report(self, trainer: pl.Trainer, mode: str, checkpoint: str | None) -> None:
        seconds = time.perf_counter() - self._start_time
        rows = {"time": f"{seconds:.1f} s"}
        if self._loaders:
            wait_seconds = sum(loader.wait_seconds for loader in self._loaders)
            rows["waiting for data"] = f"{wait_seconds / seconds:.1%} of the time"
            if skipped := sum(loader.skipped for loader in self._loaders):
                rows["bad samples skipped"] = f"{skipped:,}"
        if self._first_step is not None:
            rows["steps"] = f"{trainer.global_step:,}" + (f", from {self._first_step:,}" if self._first_step else "")
        elif mode == "fit" and trainer.global_step:
            rows["steps"] = "none: the checkpoint is at the limit. Raise trainer.max_steps or trainer.max_epochs."
        if self._last_losses:
            count = max(1, (trainer.global_step - (self._first_step or 0)) // 10)
            last = torch.stack(list(self._last_losses)[-count:]).float().mean().item()
            rows["training loss"] = f"{self._first_loss:.4g} -> {last:.4g}"
        metrics = {name: value for name, value in trainer.callback_metrics.items() if not name.startswith("train")}
        rows |= {name: f"{float(value):.4g}" for name, value in metrics.items()}
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, PredictionWriter):
                rows["predictions"] = f"{callback.sample_count:,} samples in {callback.directory}"
        if checkpoint:
            rows["checkpoint"] = checkpoint
        if images := sorted(Path(trainer.default_root_dir).glob("*.png")):
            rows["image"] = str(images[-1])
        rows["run directory"] = trainer.default_root_dir
        width = max(map(len, rows))
        lines = [f"  {name:{width}}  {redact_location(value)}" for name, value in rows.items()]
        print_status("", self.title, *lines)
