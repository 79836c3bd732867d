"""Image decoding and encoding. The format is detected from the content."""

import io
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from ocldata.sources.codecs import jpeg, png
from ocldata.sources.codecs.limit import check_image_size
from ocldata.sources.codecs.orientation import apply_orientation
from ocldata.sources.codecs.pillow import StoredImage

# Pillow also claims extensions that usually hold other data (h5, mpg, pcd, fits, rgb, im, ...). Those stay raw.
IMAGE_EXTENSIONS = (
    *("jpg", "jpeg", "jpe", "jfif", "mpo", "png", "apng", "webp", "ppm", "pgm", "pbm", "pnm", "pfm", "tif", "tiff"),
    *("avif", "avifs", "bmp", "dib", "gif", "jp2", "j2k", "j2c", "jpc", "jpf", "jpx", "tga", "ico", "cur", "icns"),
    *("qoi", "pcx", "dcx", "dds", "blp", "psd", "sgi", "ras", "msp", "xbm", "xpm"),
)
_COLOR_PFM_HEADER = re.compile(rb"PF\s+(\d+)")


def decode_image(limit: int, _allow_pickle: bool, data: bytes) -> np.ndarray:
    """Return upright RGB `[H,W,3]`: uint8, or the stored dtype above 8 bits. Alpha is dropped."""
    return _decode_rgb(limit, data)[0]


def decode_scaled_image(limit: int, dtype: str, data: bytes) -> np.ndarray:
    """Return upright RGB `[H,W,3]`, scaled so that full intensity is the maximum of `dtype`."""
    pixels, max_value = _decode_rgb(limit, data)
    if max_value is None:
        raise ValueError(f"an image of {pixels.dtype} has no fixed range, so it cannot be scaled to {dtype}")
    if max_value == (target := np.iinfo(dtype).max):
        return pixels
    check_image_size(pixels.shape[0], pixels.shape[1], 3 * np.dtype(dtype).itemsize, limit)
    return _create_scale_table(max_value, target, dtype)[pixels]


@lru_cache(maxsize=16)
def _create_scale_table(max_value: int, target: int, dtype: str) -> np.ndarray:
    return np.rint(np.minimum(np.arange(2**16) / max_value, 1) * target).astype(dtype)


def _decode_rgb(limit: int, data: bytes) -> tuple[np.ndarray, int | None]:
    """Return the pixels and their value of full intensity."""
    if data.startswith(jpeg.SIGNATURE) and (pixels := jpeg.decode_rgb(data, limit)) is not None:
        return apply_orientation(pixels, jpeg.read_orientation(data)), 255
    if data.startswith(png.SIGNATURE):
        chunks = png.parse_chunks(data)
        if (pixels := png.decode_rgb(chunks, limit)) is not None:
            return apply_orientation(pixels, chunks.orientation), 255
    if header := _COLOR_PFM_HEADER.match(data):  # Pillow reads only gray PFM, so read one of three times the width.
        values = decode_labels(limit, b"Pf\n%d" % (3 * int(header[1])) + data[header.end() :])
        return values.reshape(len(values), -1, 3), None
    stored = StoredImage(data)
    check_image_size(stored.image.height, stored.image.width, 3 * stored.itemsize, limit)
    return apply_orientation(stored.read_rgb(), stored.orientation), 255 if stored.itemsize == 1 else stored.max_value


def decode_labels(limit: int, data: bytes) -> np.ndarray:
    """Return the ids that a palette or gray image stores, as upright `[H,W,1]`."""
    stored = StoredImage(data)
    check_image_size(stored.image.height, stored.image.width, len(stored.image.getbands()) * stored.itemsize, limit)
    ids = stored.read_values()
    if ids.shape[2] > 1 and (ids != ids[..., :1]).any():
        raise ValueError("'labels' needs a palette or gray image, but this one holds colours")
    return apply_orientation(ids[..., :1], stored.orientation)


@dataclass(frozen=True)
class ImageDecoder:
    """The default decoding of the images of `field`, which must all have its `dtype`."""

    limit: int
    dtype: np.dtype
    field: str

    def __call__(self, data: bytes) -> np.ndarray:
        if (pixels := _decode_rgb(self.limit, data)[0]).dtype != self.dtype:
            raise ValueError(
                f"the image is {pixels.dtype}, but the field is {self.dtype}, so their scales differ. To convert all "
                f"images to one scale, set `decode: {{{self.field}: uint8}}` or `uint16`; for masks, set `labels`."
            )
        return pixels


def read_stored_geometry(data: bytes) -> tuple[tuple[int, int], Any]:
    """Return the height and width before rotation, and the EXIF orientation."""
    stored = StoredImage(data)
    return (stored.image.height, stored.image.width), stored.orientation


def encode_image(image_format: str, options: dict[str, Any], value: Any) -> bytes:
    if not isinstance(value, Image.Image):
        pixels = np.asarray(value)
        pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
        is_16_bit_gray = pixels.dtype == np.uint16 and pixels.ndim == 2 and image_format in ("PNG", "PPM", "TIFF")
        is_8_bit = pixels.dtype == np.uint8 and pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,), (4,))
        if not (is_8_bit or is_16_bit_gray):
            raise ValueError(f"{image_format} cannot hold {pixels.dtype} of shape {pixels.shape}. Store it as npy.")
        value = Image.fromarray(pixels)
    stream = io.BytesIO()
    value.save(stream, image_format, **options)
    return stream.getvalue()
