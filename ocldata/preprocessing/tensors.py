"""Create and transform channels-first tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ocldata.errors import ConfigError, SampleError
from ocldata.transforms.purity import pure
from ocldata.transforms.resample import resize_array
from ocldata.transforms.sizes import Size, Window, compute_resized_size, parse_resize_arguments


def _as_tensor(value: Any) -> torch.Tensor:
    # Arrays are copied: they may be read-only or have negative strides, and torch supports neither.
    return value if isinstance(value, torch.Tensor) else torch.from_numpy(np.array(value, order="C"))


def _get_spatial_size(value: Any) -> Size:
    shape = np.shape(value)
    if len(shape) < 2 or 0 in shape[-2:]:
        raise SampleError(f"expected a tensor [...,H,W], but its shape is {list(shape)}")
    if isinstance(value, np.ndarray) and len(shape) > 2 and shape[-1] <= 4 < min(shape[-3:-1]):
        raise SampleError(
            f"expected [...,H,W], but {list(shape)} is channels last: apply ToTensor or MaskToTensor first"
        )
    return shape[-2], shape[-1]


@pure(thread_safe=True)
class VideoToTensor:
    """[T,H,W,C] or gray [T,H,W] to [T,C,H,W]. uint8 becomes float32 from 0 to 1; other dtypes are kept."""

    def __call__(self, video: Any) -> torch.Tensor:
        video = np.asarray(video)
        if video.ndim not in (3, 4):
            raise SampleError(f"expected a video, [T,H,W,C] or [T,H,W], but its shape is {list(video.shape)}")
        frames = video[:, None] if video.ndim == 3 else np.moveaxis(video, -1, 1)
        if frames.dtype != np.uint8:
            return _as_tensor(frames)
        return torch.from_numpy(np.divide(frames, 255, dtype=np.float32, order="C"))


@pure(thread_safe=True)
class FlowToTensor:
    """[...,H,W,2] to float32 [...,2,H,W]."""

    def __call__(self, flow: Any) -> torch.Tensor:
        flow = np.asarray(flow)
        if flow.ndim < 3:
            raise SampleError(f"expected flow, [...,H,W,2], but its shape is {list(flow.shape)}")
        return torch.from_numpy(np.moveaxis(flow, -1, -3).astype(np.float32, order="C"))


@pure(thread_safe=True)
class ToSingleFrameVideo:
    """[C,H,W] to [1,C,H,W]."""

    def __call__(self, image: Any) -> torch.Tensor:
        return _as_tensor(image)[None]


class _ChannelStatistics:
    """A mean and a standard deviation for the channels of [...,C,H,W]."""

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        try:
            self.mean, self.std = (tuple(np.array(values, float).reshape(-1).tolist()) for values in (mean, std))
        except TypeError, ValueError:
            raise ConfigError(f"'mean' and 'std' must be numbers, not {mean!r} and {std!r}.") from None
        if not self.std or 0 in self.std:
            raise ConfigError(f"'std' must not be zero, but it is {std!r}.")

    def _create_mean_and_std(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        if tensor.ndim < 3 or not {len(self.mean), len(self.std)} <= {1, tensor.shape[-3]}:
            raise SampleError(f"mean {self.mean} and std {self.std} do not match [...,C,H,W] = {list(tensor.shape)}")
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        return [tensor.new_tensor(values, dtype=dtype).view(-1, 1, 1) for values in (self.mean, self.std)]


@pure
class NormalizeVideo(_ChannelStatistics):
    """Compute `(x - mean) / std` on [...,C,H,W].

    Args:
        mean, std: One number each, or one per channel.
    """

    def __call__(self, video: Any) -> torch.Tensor:
        video = _as_tensor(video)
        mean, std = self._create_mean_and_std(video)
        return (video - mean) / std


@pure
class Denormalize(_ChannelStatistics):
    """Compute `x * std + mean` on [...,C,H,W].

    Args:
        mean, std: One number each, or one per channel.
    """

    def __call__(self, tensor: Any) -> torch.Tensor:
        tensor = _as_tensor(tensor)
        mean, std = self._create_mean_and_std(tensor)
        return tensor * std + mean


@pure(thread_safe=True)
class ResizeNearestExact:
    """Resize [...,H,W] with nearest-exact interpolation, keeping the dtype.

    Args:
        size: The shorter side, or [height, width].
        max_size: The maximum of the longer side.
    """

    def __init__(self, size: int | Sequence[int], max_size: int | None = None) -> None:
        self.size, self.max_size = parse_resize_arguments(size, max_size)

    def __call__(self, tensor: Any) -> torch.Tensor:
        size = compute_resized_size(_get_spatial_size(tensor), self.size, self.max_size)
        tensor = _as_tensor(tensor)
        if not tensor.numel():
            return tensor.new_empty((*tensor.shape[:-2], *size))
        # Resampled as bytes, because numpy lacks some of torch's dtypes.
        pixels = tensor.detach()[..., None].view(torch.uint8).numpy()
        return torch.from_numpy(resize_array(pixels, size, "nearest-exact")).view(tensor.dtype)[..., 0]


@pure(thread_safe=True)
class OrigCenterCrop:
    """The largest centered square of [...,H,W]."""

    def __call__(self, tensor: Any) -> torch.Tensor:
        size = _get_spatial_size(tensor)
        top, left, side, _ = Window.create_centered((min(size), min(size)), size)
        return _as_tensor(tensor)[..., top : top + side, left : left + side]
