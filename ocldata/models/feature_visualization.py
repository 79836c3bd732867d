"""Visualization of a slot model that reconstructs patch features."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ocldata.models.batches import get_images
from ocldata.models.visualization import SlotVisualizer


class FeatureSlotVisualizer(SlotVisualizer):
    """Shows a reconstruction as its first three principal components."""

    fields = ("image", "features")

    def decompose_batch(self, model: Any, batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        images, result = get_images(batch).cpu(), model(model.get_inputs(batch))
        colors = images.min().lerp(images.max(), _compute_principal_components(result.reconstruction.cpu()))
        return (
            functional.interpolate(colors, images.shape[-2:], mode="nearest-exact"),
            functional.interpolate(result.masks, images.shape[-2:], mode="bilinear"),
        )


def _compute_principal_components(features: Tensor) -> Tensor:
    """Features [N,h,w,D] to each image's first three components [N,3,h,w], scaled to the range from 0 to 1."""
    tokens = features.flatten(1, 2).nan_to_num(0, 0, 0)
    components = torch.linalg.svd(tokens - tokens.mean(dim=1, keepdim=True), full_matrices=False).U[..., :3]
    low, high = components.aminmax(dim=1, keepdim=True)
    return ((components - low) / (high - low)).mT.unflatten(2, features.shape[1:3])
