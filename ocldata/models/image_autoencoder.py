"""The base of the slot models that reconstruct pixels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import pytorch_lightning as pl
from torch import Tensor
from torch.nn import functional

from ocldata.errors import ConfigError
from ocldata.models.batches import get_images
from ocldata.models.slot_model import SlotModel
from ocldata.models.visualization import SlotVisualizer


class Decomposition(NamedTuple):
    reconstruction: Tensor  # [N,C,H,W]
    masks: Tensor  # [N,K,H,W], summing to one over the slots
    slots: Tensor  # [N,K,width]
    layers: Tensor  # [N,K,C,S,S]: each slot's image, at the decoder's size


class ImageAutoencoder(SlotModel):
    """Subclasses have the hyperparameters `channels`, `learning_rate`, `warmup_steps` and `half_life_steps`."""

    def get_inputs(self, batch: Mapping[str, Any]) -> Tensor:
        return get_images(batch)

    def expand_channels(self, images: Tensor) -> Tensor:
        """Return `images` [N,C,H,W] with `channels` channels. C must be that number, or 1."""
        channels = self.hparams["channels"]
        if images.shape[1] not in (1, channels):
            raise ConfigError(
                f"The model takes images [N,{channels},H,W], but these are {list(images.shape)}. "
                f"Put the channels first with Normalize, or set model.channels={images.shape[1]}."
            )
        return images.expand(-1, channels, -1, -1)

    def compute_learning_rate_factor(self, step: int) -> float:
        warmup, half_life = self.hparams["warmup_steps"], self.hparams["half_life_steps"]
        return min(1, (step + 1) / max(warmup, 1)) * 0.5 ** (step / half_life)

    def configure_callbacks(self) -> pl.Callback:
        return SlotVisualizer()


def resize_like(maps: Tensor, images: Tensor) -> Tensor:
    """Resize `maps` [N,...,h,w] bilinearly to the height and width of `images`."""
    size = images.shape[-2:]
    if maps.shape[-2:] == size:
        return maps
    return functional.interpolate(maps.flatten(1, -3), size, mode="bilinear").unflatten(1, maps.shape[1:-2])
