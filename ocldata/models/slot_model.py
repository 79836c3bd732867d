"""The training loop and the evaluation that all slot models share."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor
from torch.nn import functional
from torchmetrics import MeanSquaredError

from ocldata.errors import ConfigError
from ocldata.metrics import ARI, ForegroundARI, MatchedIoU, MeanBestOverlap, compute_segments
from ocldata.metrics.contingency import count_intersections
from ocldata.models.batches import get_class_masks, get_ignored_pixels, get_object_masks


class SlotModel(pl.LightningModule):
    """A model that reconstructs a target from slots, frame by frame. It has the hyperparameter `learning_rate`."""

    def __init__(self) -> None:
        super().__init__()
        self.loss, self.ari, self.full_ari = MeanSquaredError(), ForegroundARI(), ARI()
        self.mbo, self.class_mbo, self.matched_iou = MeanBestOverlap(), MeanBestOverlap(), MatchedIoU()
        self.video_ari, self.video_mbo = ForegroundARI(), MeanBestOverlap()

    def get_inputs(self, batch: Mapping[str, Any]) -> Tensor:
        """Return the argument of `forward`, which is also the target, with one row per image or frame.

        `forward` returns an object with `reconstruction`, soft `masks` [N,K,h,w] and `slots` [N,K,D].
        """
        raise NotImplementedError

    def compute_learning_rate_factor(self, step: int) -> float:
        raise NotImplementedError

    def compute_losses(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss to minimize, and the reconstruction's mean squared error, which is logged."""
        squared_error = functional.mse_loss(self(inputs).reconstruction, inputs)
        return squared_error, squared_error

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor:
        if len(batch.get("image", [None])) == 0:  # DDP's all-reduce needs a gradient for every parameter on every rank.
            return torch.stack([parameter.sum() for parameter in self.parameters()]).sum() * 0
        loss, squared_error = self.compute_losses(self.get_inputs(batch))
        self.log("train/loss", squared_error, prog_bar=True, batch_size=len(batch["image"]))
        return loss

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.Adam(self.parameters(), self.hparams["learning_rate"])
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, self.compute_learning_rate_factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_validation_start(self) -> None:
        """With 16-bit weights, the loss would be summed in 16 bits. A rank without samples needs the same dtype."""
        self.loss.to(torch.float32)

    on_test_start = on_validation_start

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int) -> None:
        inputs = self.get_inputs(batch)
        result = self(inputs)
        self.loss.update(result.reconstruction.flatten(), inputs.flatten())
        if (objects := get_object_masks(batch)) is None:
            return
        segments, ignore = compute_segments(result.masks, objects.shape[-2:]), get_ignored_pixels(batch)
        contingency = count_intersections(segments, objects, ignore)
        if len(clip_shape := batch["image"].shape[:-3]) == 2:
            clips = [tensor.unflatten(0, clip_shape) for tensor in (segments, objects, ignore) if tensor is not None]
            clip_contingency = count_intersections(*clips)
            self.video_ari.add_contingency(clip_contingency)
            self.video_mbo.add_contingency(clip_contingency)
            contingency = contingency[contingency.sum((1, 2)) > 0]  # The frames that `collate: pad` adds are all void.
        for metric in (self.ari, self.full_ari, self.mbo, self.matched_iou):
            metric.add_contingency(contingency)
        if (classes := get_class_masks(batch)) is not None:
            self.class_mbo.update(segments, classes, ignore)

    def test_step(self, batch: Mapping[str, Any], batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Mapping[str, Any], batch_idx: int) -> dict[str, Tensor]:
        """Return each pixel's slot index, `segments` [B,...,H,W], and the `slots` [B,...,K,D]."""
        result, shape = self(self.get_inputs(batch)), batch["image"].shape
        dtype = torch.uint8 if result.slots.shape[1] <= 256 else torch.int32
        segments = compute_segments(result.masks, shape[-2:]).to(dtype)
        return {"segments": segments.unflatten(0, shape[:-3]), "slots": result.slots.unflatten(0, shape[:-3])}

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def _log_metrics(self, split: str) -> None:
        """Every rank must compute every metric, even without masks or samples, because `compute` is a collective."""
        scores = {}
        for name in ("loss", "ari", "full_ari", "mbo", "class_mbo", "matched_iou", "video_ari", "video_mbo"):
            metric = getattr(self, name)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "The ``compute`` method")
                scores[name] = metric.compute()
            metric.reset()
        has_objects = not scores["mbo"].isnan()  # An unlabeled split would otherwise report an ARI of 1.
        for name, score in scores.items():
            if name == "loss" or (has_objects and not score.isnan()):
                self.log(f"{split}/{name}", score, prog_bar=name in ("loss", "ari", "mbo"), sync_dist=True)

    def check_hyperparameters(self, positive_integers: Iterable[str], non_negative_numbers: Iterable[str]) -> None:
        """Raise `ConfigError` unless the named entries of `hparams` have these ranges."""
        for name in positive_integers:
            if not isinstance(value := self.hparams[name], int) or value <= 0:
                raise ConfigError(f"model.{name} must be a positive integer, not {value!r}.")
        for name in non_negative_numbers:
            if not isinstance(value := self.hparams[name], int | float) or not value >= 0:
                raise ConfigError(f"model.{name} must be a non-negative number, not {value!r}.")
