"""Visualization of a slot model's reconstructions and masks."""

import math
from collections.abc import Mapping
from typing import Any

import fsspec
import numpy as np
import pytorch_lightning as pl
import torch
from PIL import Image
from torch import Tensor

from ocldata.drawing import convert_to_rgb, create_image_grid, get_display_range, overlay_masks
from ocldata.models.batches import get_images

_MAX_ROW_COUNT = 8
_MIN_TILE_SIZE = 96


class SlotVisualizer(pl.Callback):
    """Writes `slots-SPLIT.png` into the run directory at each evaluation, and at the end of training."""

    fields: tuple[str, ...] = ("image",)

    def __init__(self) -> None:
        self._train_rows: dict[str, Tensor] | None = None

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if self._train_rows is None and len(batch["image"]):
            self._train_rows = self._select_rows(batch)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._train_rows is not None:
            self._save_grid(trainer, pl_module.eval(), self._train_rows, "train")
            pl_module.train()

    def on_validation_batch_end(
        self, trainer: pl.Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == 0 and not trainer.sanity_checking and len(batch["image"]):
            self._save_grid(trainer, pl_module, self._select_rows(batch), "test" if trainer.testing else "val")

    on_test_batch_end = on_validation_batch_end

    def decompose_batch(self, model: Any, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the reconstructions [N,C,H,W] and the soft masks [N,K,H,W], at the size of `batch["image"]`."""
        return model(get_images(batch))[:2]

    def _select_rows(self, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        """The first images of a batch, or the first frame of each clip."""
        index = (slice(_MAX_ROW_COUNT), 0) if batch["image"].ndim == 5 else slice(_MAX_ROW_COUNT)
        return {field: batch[field][index].clone() for field in self.fields}

    @torch.no_grad()
    def _save_grid(self, trainer: pl.Trainer, model: Any, batch: Mapping[str, Tensor], split: str) -> None:
        if not trainer.is_global_zero:
            return
        tensors = get_images(batch), *self.decompose_batch(model, batch)
        scale = math.ceil(_MIN_TILE_SIZE / max(batch["image"].shape[-2:]))
        grid = render_slots(*(tensor.cpu().numpy().repeat(scale, 2).repeat(scale, 3) for tensor in tensors))
        filesystem, directory = fsspec.url_to_fs(trainer.default_root_dir)
        filesystem.makedirs(directory, exist_ok=True)
        with filesystem.open(f"{directory}/slots-{split}.png", "wb") as file:
            Image.fromarray(grid).save(file, "PNG")


def render_slots(images: np.ndarray, reconstructions: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """One row for each image: the input, its reconstruction, the segments, and the input under each slot's mask."""
    display_range = get_display_range(images)
    rows = []
    for image, reconstruction, slots in zip(images, reconstructions, np.nan_to_num(masks), strict=True):
        pixels = convert_to_rgb(image, display_range)
        segments = slots.argmax(axis=0) == np.arange(len(slots))[:, None, None]
        masked_inputs = [np.rint(pixels * mask).astype(np.uint8) for mask in slots[..., None]]
        rows.append(
            [pixels, convert_to_rgb(reconstruction, display_range), overlay_masks(pixels, segments), *masked_inputs]
        )
    return create_image_grid(rows)
