"""Extract the image models' inputs and targets from a batch. The frames of clips become separate images."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ocldata.errors import ConfigError
from ocldata.metrics import create_class_masks


def get_images(batch: Mapping[str, Any]) -> Tensor:
    """The field `image`, as float32 [N,C,H,W]."""
    if "image" not in batch:
        raise ConfigError(f"The model needs the field 'image', but the batch has: {', '.join(batch)}.")
    images = batch["image"]
    if not isinstance(images, Tensor) or not images.is_floating_point() or images.ndim not in (4, 5):
        raise ConfigError(
            f"The model needs 'image' as floats [B,C,H,W] or [B,T,C,H,W], not {_describe_value(images)}. "
            "Add ocldata.transforms.Normalize to the dataset's transforms."
        )
    return images.flatten(0, -4).float()


def get_features(batch: Mapping[str, Any], shape: Sequence[int]) -> Tensor:
    """The field `features` as float32 [N,h,w,D], where `shape` is [h,w,D]. Patch tokens may also come as [N,h*w,D]."""
    if "features" not in batch or "image" not in batch:
        raise ConfigError(
            f"The model needs the fields 'image' and 'features', but the batch has: {', '.join(batch)}. "
            "ocldata.transforms.ModelFeatures adds 'features', as in +experiment=dinosaur/coco."
        )
    features, (height, width, size), leading = batch["features"], shape, batch["image"].shape[:-3]
    if getattr(features, "shape", None) not in ((*leading, height, width, size), (*leading, height * width, size)):
        raise ConfigError(
            f"The model needs 'features' as {[*leading, *shape]}, not {_describe_value(features)}. "
            "Set model.feature_shape to the encoder's output for one image."
        )
    return features.reshape(-1, *shape).float()


def get_object_masks(batch: Mapping[str, Any]) -> Tensor | None:
    """Ground-truth masks [N,K,H,W] without the background, from `mask` or else `instance_mask`."""
    if "mask" in batch:
        return _get_masks(batch, "mask")[:, 1:]
    return _get_instance_masks(batch).flatten(0, -4) if "instance_mask" in batch else None


def get_class_masks(batch: Mapping[str, Any]) -> Tensor | None:
    """One mask per class [N,K,H,W] without the background, from `class_mask` or else the instances' categories."""
    if "class_mask" in batch:
        return _get_masks(batch, "class_mask")[:, 1:]
    if "instance_mask" not in batch or "instance_category" not in batch:
        return None
    return create_class_masks(_get_instance_masks(batch), batch["instance_category"]).flatten(0, -4)


def get_ignored_pixels(batch: Mapping[str, Any]) -> Tensor | None:
    """The void pixels [N,H,W]: `ignore_mask`, or else those in no channel of `mask`."""
    if "ignore_mask" in batch:
        return _get_masks(batch, "ignore_mask").any(dim=1)
    return _get_masks(batch, "mask").sum(dim=1) == 0 if "mask" in batch else None


def _get_instance_masks(batch: Mapping[str, Any]) -> Tensor:
    """`instance_mask` [B,...,K,H,W], with the masks emptied that `instance_is_crowd` flags."""
    masks = _get_masks(batch, "instance_mask").unflatten(0, batch["image"].shape[:-3])
    if (is_crowd := batch.get("instance_is_crowd")) is None:
        return masks
    return masks * (is_crowd == 0).view(len(masks), *[1] * (masks.ndim - 4), masks.shape[-3], 1, 1)


def _get_masks(batch: Mapping[str, Any], field: str) -> Tensor:
    masks, shape = batch[field], batch["image"].shape
    if isinstance(masks, Tensor) and masks.ndim == len(shape) and masks.shape[:-3] == shape[:-3]:
        # Masks may have another resolution. Another aspect ratio, beyond rounding, means that they miss a crop.
        (height, width), (mask_height, mask_width) = shape[-2:], masks.shape[-2:]
        if abs(height * mask_width - width * mask_height) < max(height, width, mask_height, mask_width):
            return masks.flatten(0, -4)
    expected = ", ".join(map(str, (*shape[:-3], "K", *shape[-2:])))
    raise ConfigError(
        f"The model needs '{field}' as [{expected}], or with that aspect ratio, not {_describe_value(masks)}. "
        "Crop it with the image, and give it one channel for each object."
    )


def _describe_value(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if hasattr(value, "shape") else f"a {type(value).__name__}"
