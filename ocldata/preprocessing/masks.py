"""Convert one stored mask, [...,K,H,W,1] or ids [...,H,W,1]."""

from typing import Any

import numpy as np
import torch

from ocldata.errors import SampleError
from ocldata.options import check_count
from ocldata.transforms.masks import encode_one_hot_argmax, encode_one_hot_ids, find_maximum_id
from ocldata.transforms.purity import pure

VOID = 255
"""The id that Pascal VOC and COCO-Stuff give to pixels without a label."""


def _squeeze_last_axis(mask: np.ndarray) -> np.ndarray:
    if mask.shape[-1:] != (1,):
        raise SampleError(f"expected a stored mask, [...,H,W,1], but its shape is {list(mask.shape)}")
    return mask[..., 0]


@pure(thread_safe=True)
class MaskToTensor:
    """Convert a mask to a float32 tensor of `mask > 0`.

    Args:
        singleton_dim_last: Whether the mask has a last axis of size 1, which is removed.
    """

    def __init__(self, singleton_dim_last: bool = True) -> None:
        self.singleton_dim_last = singleton_dim_last

    def __call__(self, mask: Any) -> torch.Tensor:
        mask = _squeeze_last_axis(np.asarray(mask)) if self.singleton_dim_last else np.asarray(mask)
        return torch.from_numpy((mask > 0).astype(np.float32))


@pure(thread_safe=True)
class DenseMaskToTensor:
    """Convert class ids [...,H,W,1] to a uint8 tensor [...,H,W]."""

    def __call__(self, mask: Any) -> torch.Tensor:
        mask = _squeeze_last_axis(np.asarray(mask))
        if mask.dtype != np.uint8:
            find_maximum_id("a dense mask", mask, limit=255)
        return torch.from_numpy(mask.astype(np.uint8, order="C"))


@pure(thread_safe=True)
class MultiMaskToTensor:
    """Convert a stack of masks to the float32 one-hot of its argmax, without the last axis.

    Args:
        axis: The axis of the argmax.
    """

    def __init__(self, axis: int = -4) -> None:
        self.axis = axis

    def __call__(self, mask: Any) -> torch.Tensor:
        mask = np.asarray(mask)
        if not -mask.ndim <= self.axis < mask.ndim or not mask.shape[self.axis]:
            raise SampleError(f"expected masks along axis {self.axis}, but the shape is {list(mask.shape)}")
        return torch.from_numpy(_squeeze_last_axis(encode_one_hot_argmax(mask, self.axis)).astype(np.float32))


@pure(thread_safe=True)
class IntegerToOneHotMask:
    """Convert ids to a one-hot uint8 array.

    Args:
        ignore_typical_background: Whether ids 0 and 255 get no channel.
        output_axis: The position of the new axis.
        max_instances: The largest id with a channel. Default: the largest id in the input.
    """

    def __init__(
        self, ignore_typical_background: bool = True, output_axis: int = -4, max_instances: int | None = None
    ) -> None:
        self.ignore_typical_background, self.output_axis = ignore_typical_background, output_axis
        self.max_instances = None if max_instances is None else check_count("max_instances", max_instances)

    def __call__(self, ids: Any) -> np.ndarray:
        ids = np.asarray(ids)
        if not -ids.ndim - 1 <= self.output_axis <= ids.ndim:
            raise SampleError(f"output_axis {self.output_axis} is out of range for ids of shape {list(ids.shape)}")
        first_id, void = (1, VOID) if self.ignore_typical_background else (0, None)
        maximum_id = find_maximum_id(f"a mask with max_instances={self.max_instances}", ids, self.max_instances, void)
        return encode_one_hot_ids(ids, range(first_id, (self.max_instances or maximum_id) + 1), self.output_axis, void)
