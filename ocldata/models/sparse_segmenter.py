"""Semantic segmentation of point clouds with a small sparse U-Net."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.nn import functional

from ocldata.errors import ConfigError, DataError
from ocldata.sparse import Conv3d, SparseTensor, upsample

IGNORE_INDEX = -1


class Block(nn.Module):
    """Convolution, batch normalization and ReLU."""

    def __init__(self, in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> None:
        super().__init__()
        self.conv = Conv3d(in_channels, out_channels, kernel_size, stride)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, voxels: SparseTensor) -> SparseTensor:
        voxels, norm = self.conv(voxels), self.norm
        if len(voxels.feats) == 1 and type(norm) is nn.BatchNorm1d:  # Batch statistics need two voxels.
            feats = functional.batch_norm(voxels.feats, norm.running_mean, norm.running_var, norm.weight, norm.bias)
        else:
            feats = norm(voxels.feats)
        return voxels.with_feats(feats.relu_())


class SparseSegmenter(pl.LightningModule):
    """A sparse U-Net that trains on the voxels' `labels` and is evaluated on every point.

    Args:
        in_channels: The number of input features per voxel.
        num_classes: Labels are 0 to `num_classes - 1`, or -1 for ignored.
        widths: The number of channels at each resolution, finest first.
        learning_rate: For Adam.
    """

    def __init__(
        self,
        in_channels: int = 4,
        num_classes: int = 19,
        widths: Sequence[int] = (16, 32, 48, 64),
        learning_rate: float = 1e-2,
    ) -> None:
        super().__init__()
        widths = list(widths)  # A checkpoint that holds a `ListConfig` cannot be loaded with `weights_only`.
        self.save_hyperparameters()
        if not widths or not all(isinstance(size, int) and size > 0 for size in (in_channels, num_classes, *widths)):
            raise ConfigError("model.in_channels, model.num_classes and model.widths must be positive integers.")
        self.num_classes, self.learning_rate = num_classes, learning_rate
        levels = list(itertools.pairwise(widths))
        self.stem = Block(in_channels, widths[0])
        self.down = nn.ModuleList(nn.Sequential(Block(a, b, kernel_size=2, stride=2), Block(b, b)) for a, b in levels)
        self.up = nn.ModuleList(Block(a + b, a) for a, b in reversed(levels))
        self.head = nn.Linear(widths[0], num_classes)
        # Not a buffer, which DDP would overwrite with rank 0's.
        self.confusion = torch.zeros(num_classes, num_classes, dtype=torch.int64)

    def forward(self, voxels: SparseTensor) -> Tensor:
        """Logits [voxels, classes]."""
        voxels = self.stem(voxels.with_feats(voxels.feats.to(self.dtype)))
        skip_connections = []
        for layer in self.down:
            skip_connections.append(voxels)
            voxels = layer(voxels)
        for layer, fine in zip(self.up, reversed(skip_connections), strict=True):
            voxels = layer(fine.with_feats(torch.cat([fine.feats, upsample(voxels, fine).feats], dim=1)))
        return self.head(voxels.feats)

    def training_step(self, batch: Mapping[str, Any], batch_idx: int) -> Tensor:
        labels = self._get_labels(batch, "labels")
        loss_sum = functional.cross_entropy(
            self(_get_sparse_field(batch, "input")), labels, ignore_index=IGNORE_INDEX, reduction="sum"
        )
        loss = loss_sum / (labels != IGNORE_INDEX).sum().clamp(min=1)
        if len(labels):
            self.log("train/loss", loss, prog_bar=True, batch_size=len(labels))
        return loss

    def validation_step(self, batch: Mapping[str, Any], batch_idx: int) -> None:
        predicted = self(_get_sparse_field(batch, "input")).argmax(dim=1)[_get_sparse_field(batch, "inverse").feats]
        labels = self._get_labels(batch, "point_labels")
        bins = (labels * self.num_classes + predicted)[labels != IGNORE_INDEX]
        self.confusion += bins.bincount(minlength=self.num_classes**2).view_as(self.confusion).cpu()

    def test_step(self, batch: Mapping[str, Any], batch_idx: int) -> None:
        self.validation_step(batch, batch_idx)

    def on_validation_epoch_end(self) -> None:
        self._log_metrics("val")

    def on_test_epoch_end(self) -> None:
        self._log_metrics("test")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)

    def _log_metrics(self, split: str) -> None:
        """Reduce over all ranks. As in SemanticKITTI's benchmark, a class that never occurs has an IoU of 0."""
        confusion = self.trainer.strategy.reduce(self.confusion.to(self.device), reduce_op="sum")
        self.confusion = torch.zeros_like(self.confusion)
        correct = confusion.diagonal()
        union = confusion.sum(0) + confusion.sum(1) - correct
        scores = {"accuracy": correct.sum() / confusion.sum(), "miou": (correct / union.clamp(min=1)).mean()}
        self.log_dict({f"{split}/{name}": score for name, score in scores.items()}, prog_bar=True, sync_dist=True)

    def _get_labels(self, batch: Mapping[str, Any], field: str) -> Tensor:
        labels = _get_sparse_field(batch, field).feats.long()
        if (is_invalid := (labels < IGNORE_INDEX) | (labels >= self.num_classes)).any():
            raise DataError(
                f"Field '{field}' holds {int(labels[is_invalid][0])}, but classes go from 0 to {self.num_classes - 1}, "
                f"and {IGNORE_INDEX} is ignored. Use RemapLabels, or set model.num_classes."
            )
        return labels


def _get_sparse_field(batch: Mapping[str, Any], name: str) -> SparseTensor:
    if not isinstance(value := batch.get(name), SparseTensor):
        raise ConfigError(
            f"SparseSegmenter needs the sparse field '{name}', from Voxelize and `collate: sparse`. "
            f"The batch has: {', '.join(batch)}."
        )
    return value
