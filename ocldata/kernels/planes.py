"""Convert RGB images to planar memory order. torchvision's own conversion is far slower."""

from typing import Any

import numpy as np
from numba import uint8, uint64, void

from ocldata.core.jit import kernel, readonly


def is_rgb(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype == np.uint8 and value.shape[2:] == (3,)


def to_planar(value: Any) -> Any:
    """Return an equal value. A uint8 `[H,W,3]` array becomes a view of a `[3,H,W]` one."""
    if not is_rgb(value):
        return value
    planes = np.empty((3, *value.shape[:2]), np.uint8)
    _deinterleave(value.ravel(), planes.reshape(3, -1))
    return planes.transpose(1, 2, 0)


@kernel(void(readonly(uint8), uint8[:, ::1]))
def _deinterleave(pixels: np.ndarray, planes: np.ndarray) -> None:
    for index in range(planes.shape[1]):
        for channel in range(3):
            planes[channel, uint64(index)] = pixels[uint64(3 * index + channel)]
