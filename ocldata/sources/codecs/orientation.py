"""The EXIF orientation of an image."""

import numpy as np
from PIL import Image

ORIENTATION_TAG = 0x0112


def parse_orientation(metadata: dict) -> object:
    """Return the orientation in the EXIF or XMP entries of a Pillow `info`. Invalid entries count as absent."""
    if not metadata:
        return 1
    image = Image.Image()
    image.info = metadata
    try:
        return image.getexif().get(ORIENTATION_TAG, 1)
    except Exception:  # Pillow's EXIF parser raises many exception types.
        return 1


def apply_orientation(pixels: np.ndarray, orientation: object) -> np.ndarray:
    """Rotate and flip `[H,W,C]` pixels according to `orientation`. The result is contiguous."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    # Not ascontiguousarray: it keeps the negative stride of an axis of length 1, which torch refuses.
    return pixels if pixels.flags.c_contiguous and min(pixels.strides) > 0 else pixels.copy()
