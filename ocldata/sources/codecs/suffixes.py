"""Codec selection by suffix, which is a member's name after the key: "image.npy.gz" in "17.image.npy.gz"."""

import gzip
import io
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from ocldata.errors import ConfigError, format_suggestion
from ocldata.sources.codecs import arrays, gzipped, images, objects, text
from ocldata.sources.codecs.limit import check_size, get_size_limit

Decoder = Callable[[bytes], Any]
DECODE_MODES = ("bytes", "labels", "uint8", "uint16", "gpu")
_MAX_PROBED_MEMBERS = 100


class Codec(NamedTuple):
    decode: Callable[[int, bool, bytes], Any]
    """Takes the size limit, `allow_pickle` and the member's bytes."""
    encode: Callable[[Any], bytes] | None


def _create_image_codec(image_format: str, **options: Any) -> Codec:
    return Codec(images.decode_image, partial(images.encode_image, image_format, options))


_CODECS = dict.fromkeys(images.IMAGE_EXTENSIONS, Codec(images.decode_image, None)) | {
    extension: codec
    for extensions, codec in {
        "jpg jpeg jpe jfif": _create_image_codec("JPEG", quality=95),
        "png": _create_image_codec("PNG"),
        "webp": _create_image_codec("WEBP", lossless=True, exact=True),
        "ppm pgm pbm pnm": _create_image_codec("PPM"),
        "tif tiff": _create_image_codec("TIFF"),
        "bmp": _create_image_codec("BMP"),
        "npy": Codec(arrays.decode_npy, arrays.encode_npy),
        "npz": Codec(arrays.decode_npz, arrays.encode_npz),
        "json jsn": Codec(text.decode_json, text.encode_json),
        "txt text transcript": Codec(text.decode_text, text.encode_text),
        "cls cls2 class count index inx id": Codec(text.decode_integer, text.encode_integer),
        "mp msgpack": Codec(objects.decode_msgpack, objects.encode_msgpack),
        "ten": Codec(objects.decode_tenbin, objects.encode_tenbin),
        "pt pth": Codec(objects.decode_torch, objects.encode_torch),
        "pkl pickle pyd": Codec(objects.decode_pickle, objects.encode_pickle),
    }.items()
    for extension in extensions.split()
}


class Suffix(NamedTuple):
    field: str
    codec: Codec | None
    gzip_layers: int


@lru_cache(maxsize=4096)
def _parse_suffix(suffix: str) -> Suffix:
    parts, layers = suffix.split("."), 0
    first = parts[0].lower()
    while parts and parts[-1].lower() in ("gz", "gzip"):
        parts.pop()
        layers += 1
    if codec := _CODECS.get(parts[-1].lower()) if parts else None:
        parts.pop()
    return Suffix(".".join(parts) if parts else first, codec, layers)


def field_name(suffix: str) -> str:
    """Return the suffix without the extensions that are decoded. If that leaves nothing, the first of them."""
    return _parse_suffix(suffix).field


def decoder(
    suffix: str,
    mode: str | None = None,
    allow_pickle: bool = False,
    *,
    field_members: Iterable[tuple[str, bytes]] | None = None,
) -> Decoder:
    """Return the function from a member's bytes to its value. It is picklable and thread-safe.

    Args:
        suffix: The member's name after its key.
        mode: One of `DECODE_MODES`, or None for the extension's default decoding.
        allow_pickle: Whether pickles and object arrays are loaded.
        field_members: The suffix and bytes of the field's members, in stored order. The first decodable image fixes
            the dtype that the decoder accepts (uint8 without one). Consumed only for an image without a `mode`.
    """
    field, codec, layers = _parse_suffix(suffix)
    if mode is not None and mode not in DECODE_MODES:
        raise ConfigError(
            f"decode.{field}: there is no decoding named {mode!r}. {format_suggestion(mode, DECODE_MODES)}"
        )
    is_npy, is_image, limit = codec is _CODECS["npy"], _is_image(suffix), get_size_limit()
    if mode not in (None, "bytes") and not (is_image or (is_npy and mode == "labels")):
        supported = "images and npy arrays" if mode == "labels" else "images"
        raise ConfigError(f"decode.{field}: {mode!r} is for {supported}, but the member is '{suffix}'.")
    decode: Decoder = partial(_decode_raw, limit)
    if mode == "bytes":
        return decode
    if is_image and mode == "labels":
        decode = partial(images.decode_labels, limit)
    elif mode in ("uint8", "uint16"):
        decode = partial(images.decode_scaled_image, limit, mode)
    elif is_npy and layers:
        decode, layers = partial(arrays.decode_gzipped_npy, limit, allow_pickle), layers - 1
    elif codec and mode != "gpu":  # With "gpu", the source decodes the files in batches.
        decode = partial(codec.decode, limit, allow_pickle)
    if is_npy and mode == "labels":
        decode = partial(_decode_array_labels, decode)
    if is_image and mode is None and field_members is not None:
        decode = images.ImageDecoder(limit, _detect_image_dtype(field_members), field)
    for _ in range(layers):
        decode = partial(_decode_gzipped, decode, limit)
    return decode


def _is_image(suffix: str) -> bool:
    codec = _parse_suffix(suffix).codec
    return codec is not None and codec.decode is images.decode_image


def _detect_image_dtype(members: Iterable[tuple[str, bytes]]) -> np.dtype:
    for suffix, data in islice(members, _MAX_PROBED_MEMBERS):
        if _is_image(suffix):
            with suppress(Exception):  # Reported when its sample is read.
                return decoder(suffix)(data).dtype
    return np.dtype(np.uint8)


def _decode_raw(limit: int, data: bytes) -> bytes:
    check_size("the member", len(data), limit)
    return bytes(data)


def _decode_gzipped(decode: Decoder, limit: int, data: bytes) -> Any:
    return decode(gzipped.inflate(data, limit))


def _decode_array_labels(decode: Decoder, data: bytes) -> Any:
    ids = decode(data)
    return ids[..., None] if ids.ndim == 2 else ids


def read_stored_shape(suffix: str, read_head: Callable[[int], bytes]) -> tuple[int, ...] | None:
    """Return the shape of an npy or npy.gz member, or None. `read_head(n)` returns the member's first n bytes."""
    _, codec, layers = _parse_suffix(suffix)
    if codec is not _CODECS["npy"] or layers > 1:
        return None

    def read_inflated(size: int) -> bytes:
        # The margin is for gzip's own header and the first block's code tables.
        return gzip.GzipFile(fileobj=io.BytesIO(read_head(size + 896))).read(size)

    try:
        return arrays.peek_shape(read_inflated if layers else read_head)
    except ValueError, EOFError, gzip.BadGzipFile, zlib.error:
        return None


def encode(suffix: str, value: Any) -> bytes:
    """Encode `value` deterministically. Bytes count as encoded, and are only gzipped if `suffix` requires it."""
    _, codec, layers = _parse_suffix(suffix)
    if isinstance(value, bytes | bytearray | memoryview):
        data = bytes(value)
        if data.startswith(gzipped.MAGIC):
            return data
    elif codec is None or codec.encode is None:
        raise ConfigError(
            f"'{suffix}' has no extension that says how to store a {type(value).__name__}. "
            "End it with one such as .npy, .png, .json, .txt or .cls, or pass bytes."
        )
    else:
        data = codec.encode(value)
    for _ in range(layers):
        data = gzipped.compress(data)
    return data
