"""Keep annotations on their objects when an image has an EXIF orientation, which decoding applies."""

import logging

import numpy as np

from ocldata.errors import SampleError
from ocldata.sources.codecs import decoder
from ocldata.sources.codecs.images import read_stored_geometry
from ocldata.sources.codecs.orientation import apply_orientation

log = logging.getLogger(__name__)
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


def get_annotation_orientation(
    image: bytes, location: str, size: tuple[int, ...], *, drawn_upright: bool = False
) -> int:
    """The EXIF orientation to apply to annotations of `size` (height, width), so that they fit the decoded image.

    Their size tells whether they were drawn on the stored or the upright pixels. Where it fits both,
    `drawn_upright` decides.
    """
    try:
        stored, orientation = read_stored_geometry(image)
    except (OSError, ValueError) as error:
        raise SampleError(f"{location} is not a readable image: {error}") from error
    displayed = stored[::-1] if orientation in _TRANSPOSING_ORIENTATIONS else stored
    if size not in (stored, displayed):
        raise SampleError(
            f"{location} is {displayed[1]} x {displayed[0]} pixels, but its annotation is for {size[1]} x {size[0]}. "
            "Was one of them resized?"
        )
    if orientation not in range(2, 9):
        return 1
    if stored != displayed:
        return orientation if size == stored else 1
    pixels = "upright" if drawn_upright else "stored"
    log.warning(
        f"{location} has EXIF orientation {orientation}. Its annotation is assumed to be on the {pixels} pixels."
    )
    return 1 if drawn_upright else orientation


def orient_boxes(boxes: np.ndarray, height: int, width: int, orientation: int) -> np.ndarray:
    """Move (x, y, w, h) boxes as `apply_orientation` moves the pixels of an image stored as `height` x `width`."""
    x, y, w, h = boxes.T
    if orientation in _TRANSPOSING_ORIENTATIONS:
        x, y, w, h, height, width = y, x, h, w, width, height
    x = width - x - w if orientation in (2, 3, 6, 7) else x
    y = height - y - h if orientation in (3, 4, 7, 8) else y
    return np.stack([x, y, w, h], axis=1)


def read_mask_ids(data: bytes, suffix: str, location: str) -> np.ndarray:
    """The ids in a mask file, with a last axis of one."""
    try:
        return decoder(suffix, "labels")(data)
    except (ValueError, OSError) as error:
        raise SampleError(f"Cannot read the mask {location}: {error}") from error


def align_mask_ids(ids: np.ndarray, image: bytes, location: str, *, drawn_upright: bool = False) -> np.ndarray:
    if ids.shape[2:] != (1,):
        raise SampleError(f"The mask of {location} has shape {list(ids.shape)}, and not one id for each pixel.")
    orientation = get_annotation_orientation(image, location, ids.shape[:2], drawn_upright=drawn_upright)
    return apply_orientation(ids, orientation)


def decode_mask(extension: str, location: str, image: bytes | None, image_location: str, data: bytes) -> np.ndarray:
    """The field `mask` of a directory's sample. `image` is None for a video or an array."""
    ids = read_mask_ids(data, extension, location)
    return ids if image is None else align_mask_ids(ids, image, image_location, drawn_upright=True)
