"""Image files read with Pillow, without the metadata that it would reject and at their stored bit depth."""

import io
import re
import sys
from functools import cache
from typing import Any

import numpy as np
from PIL import BmpImagePlugin, Image, JpegImagePlugin, PngImagePlugin, PpmImagePlugin, TiffImagePlugin
from PIL.ImageFile import ImageFile

from ocldata.sources.codecs import jpeg, png
from ocldata.sources.codecs.orientation import ORIENTATION_TAG, parse_orientation

# EPS starts Ghostscript, IPTC wraps another file, and the others have no decoder.
_EXCLUDED_FORMATS = {"EPS", "IPTC", "BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
_PNM_HEADER = re.compile(rb"P[2356](?:(?:\s|#[^\r\n]*+)++(\d++)){3}\s")
_AVIF_EXIF_ITEM = re.compile(rb"(?<=infe\x02.{7})Exif", re.DOTALL)
_HIGH_DEPTH_MODES = ("I", "F")


class _TiffFile(TiffImagePlugin.TiffImageFile):
    """A TIFF whose EXIF and XMP are not parsed and whose pixels are not rotated, like the other formats."""

    def getexif(self) -> Image.Exif:
        return Image.Exif()

    def load_end(self) -> None:
        pass


# These bypass Image.open, which hides the cause of a failure and applies Pillow's pixel limit instead of ours.
_READERS: dict[bytes, type[ImageFile]] = {
    jpeg.SIGNATURE: JpegImagePlugin.JpegImageFile,
    png.SIGNATURE[:2]: PngImagePlugin.PngImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    **dict.fromkeys([b"II", b"MM"], _TiffFile),
    **{b"P%d" % number: PpmImagePlugin.PpmImageFile for number in range(1, 7)},
}


class StoredImage:
    """The first frame of an image file. Only its header is read on construction.

    Attributes:
        orientation: The EXIF orientation, which the pixels do not have applied.
        max_value: The stored value of full intensity, or None for floats and signed or 32-bit integers.
    """

    def __init__(self, data: bytes) -> None:
        self.orientation: object = None
        if data.startswith(jpeg.SIGNATURE):
            self.orientation, data = jpeg.read_orientation(data), jpeg.strip_metadata(data)
        elif data.startswith(png.SIGNATURE):
            chunks, self.orientation = png.parse_chunks(data)
            data = b"".join([png.SIGNATURE, *chunks])
        elif data.startswith(b"ftyp", 4):  # AVIF stores its orientation outside EXIF.
            data = _AVIF_EXIF_ITEM.sub(b"skip", data, count=1)
        self._data, self.image = data, _open_image(data)
        self._tags = self.image.tag_v2 if isinstance(self.image, _TiffFile) else {}
        if self.orientation is None:
            self.orientation = self._tags.get(ORIENTATION_TAG) or parse_orientation(self.image.info)
        self.max_value = self._get_max_value()
        self.itemsize = 4 if self.max_value is None else 2 if self.max_value > 255 else 1

    def read_rgb(self) -> np.ndarray:
        if self.itemsize > 1:
            pixels = self.read_values()
            return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels
        self._check_complete()
        image = self.image
        image.load()
        image.info.pop("transparency", None)
        if image.mode in ("RGB", "RGBA"):
            return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(image.height, image.width, 3)
        return np.asarray(image.convert("RGB"))

    def read_values(self) -> np.ndarray:
        """Return the stored values or palette indices as `[H,W,1]` or `[H,W,3]`, without Pillow's rescaling."""
        self._check_complete()
        image = self.image
        if self.itemsize == 1:
            values = np.asarray(image.convert("L") if image.mode == "1" else image)
            if self.max_value and self.max_value < 255:  # Pillow scales these to 0..255.
                values = np.rint(np.arange(256) * self.max_value / 255).astype(np.uint8)[values]
        elif image.format == "PPM" and self.itemsize == 2:
            values = self._read_16_bit_pnm()
        elif image.mode.startswith(_HIGH_DEPTH_MODES):
            values = np.asarray(image).astype(self._get_gray_dtype(), copy=False)
        elif image.format == "PNG" and self._data[png.COLOR_TYPE_OFFSET] == 4:
            # 16-bit gray with alpha has four bytes per pixel, like 8-bit RGBA.
            values = self._unpack_with(r"LA;16B", "RGBA").view(">u2").astype(np.uint16)
        else:
            values = self._read_16_bit_color()
        values = np.atleast_3d(values)
        return values[..., : 1 if values.shape[2] < 3 else 3]

    def _check_complete(self) -> None:
        """Pillow pads compressed data that ends early, if the file itself ends properly."""
        if self.image.format == "PNG":
            png.check_complete(png.parse_chunks(self._data))
        elif self.image.format == "JPEG":
            jpeg.check_complete(self._data)

    def _get_max_value(self) -> int | None:
        image = self.image
        if image.mode == "1":
            return 1
        if image.format == "PPM" and (header := _PNM_HEADER.match(self._data)):
            return int(header[1])
        if image.mode in _HIGH_DEPTH_MODES:
            return None
        if image.format == "PNG" and image.mode != "P":
            return 2 ** self._data[png.BIT_DEPTH_OFFSET] - 1
        if self._tags and image.mode not in ("P", "CMYK"):
            return 2 ** self._tags.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0] - 1
        return 65535 if image.mode.startswith("I;16") else 255

    def _get_gray_dtype(self) -> str:
        if self.image.mode != "I":
            return "float32" if self.image.mode == "F" else "uint16"
        if not self._tags:
            return "int32"
        prefix = "int" if 2 in self._tags.get(TiffImagePlugin.SAMPLEFORMAT, ()) else "uint"
        return f"{prefix}{self._tags[TiffImagePlugin.BITSPERSAMPLE][0]}"

    def _read_16_bit_pnm(self) -> np.ndarray:
        image, data = self.image, self._data
        shape, start = (image.height, image.width, len(image.getbands())), image.tile[0].offset
        count = shape[0] * shape[1] * shape[2]
        if data[:2] in (b"P2", b"P3"):
            values = np.fromstring(re.sub(rb"#[^\r\n]*", b"", data[start:]), np.uint16, sep=" ")[:count]
        else:
            values = np.frombuffer(data, ">u2", min(count, (len(data) - start) // 2), start)
        if len(values) < count:
            raise ValueError("the image is truncated")
        return values.astype(np.uint16).reshape(shape)

    def _read_16_bit_color(self) -> np.ndarray:
        """Pillow keeps the high byte of each value. With the opposite byte order, it keeps the low byte."""
        tile: Any = self.image.tile[0]
        if tile.codec_name == "libtiff" and self._tags.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
            raise ValueError("a compressed 16-bit TIFF with separate color planes is not supported")
        byte_order = (tile.args if isinstance(tile.args, str) else tile.args[0])[-1]
        is_little_endian = byte_order == "L" or (byte_order == "N" and sys.byteorder == "little")
        high, low = (self._unpack_with(r";16.", f";16{order}") for order in ("LB" if is_little_endian else "BL"))
        return high.astype(np.uint16) << 8 | low

    def _unpack_with(self, pattern: str, replacement: str) -> np.ndarray:
        """Decode with a substitution in the raw mode. Premultiplied alpha ("a") is read as stored."""
        image = _open_image(self._data)
        for index, tile in enumerate(image.tile):
            raw_mode, *options = (tile.args,) if isinstance(tile.args, str) else tile.args or ()
            raw_mode = re.sub(pattern, replacement, raw_mode.replace("a", "A"))
            image.tile[index] = tile._replace(args=(raw_mode, *options))
        return np.asarray(image)


@cache
def _list_formats() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in _EXCLUDED_FORMATS]


def _open_image(data: bytes) -> ImageFile:
    try:
        reader = _READERS.get(data[:2])
        return reader(io.BytesIO(data)) if reader else Image.open(io.BytesIO(data), formats=_list_formats())
    except Image.UnidentifiedImageError as error:
        raise ValueError(f"not an image in a supported format: it starts with {data[:16]!r}") from error
    except SyntaxError as error:
        raise ValueError(f"the image's header is damaged or unsupported ({error})") from error
    except Image.DecompressionBombError as error:
        raise ValueError(f"Pillow refuses it, unless PIL.Image.MAX_IMAGE_PIXELS is raised: {error}") from error
