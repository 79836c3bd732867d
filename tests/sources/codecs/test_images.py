import io
import pickle
import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from ocldata.sources.codecs import decoder, encode, field_name, png
from ocldata.sources.codecs.images import read_stored_geometry

RNG = np.random.default_rng(0)
PIXELS = RNG.integers(0, 256, (24, 40, 3), np.uint8)
PIXELS_16_BIT = RNG.integers(0, 2**16, (5, 7, 4), np.uint16)


def save_image(image, image_format, **options):
    stream = io.BytesIO()
    image.save(stream, image_format, **options)
    return stream.getvalue()


def encode_png(width, height, depth, color_type, rows, interlaced=False, filter_types=None):
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, color_type, 0, 0, interlaced),
        b"IDAT"
        + zlib.compress(
            b"".join(bytes([t]) + row for t, row in zip(filter_types or bytes(len(rows)), rows, strict=True))
        ),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks))


def encode_chunk(chunk):
    return struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))


def encode_tiff(values, byte_order, compressed=False, planar=False, extra_tags=()):
    """Write `[H,W,C]` values as one strip per plane, in layouts that Pillow cannot write."""
    height, width, channels = values.shape
    stored = values.astype(values.dtype.newbyteorder(byte_order))
    strips = [plane.tobytes() for plane in (stored.transpose(2, 0, 1) if planar else [stored])]
    strips = [zlib.compress(strip) if compressed else strip for strip in strips]
    sizes = list(map(len, strips))
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * channels, 259: [8 if compressed else 1]}
    tags |= {262: [2 if channels > 1 else 1], 273: np.cumsum([8, *sizes[:-1]]), 277: [channels], 278: [height]}
    tags |= {
        279: sizes,
        284: [1 + planar],
        339: ["uif".index(values.dtype.kind) + 1] * channels,
        **dict(extra_tags),
    }
    body, entries = b"".join(strips), []
    for tag, numbers in sorted(tags.items()):
        packed = struct.pack(f"{byte_order}{len(numbers)}H", *numbers)
        if len(packed) > 4:
            packed, body = struct.pack(f"{byte_order}I", 8 + len(body)), body + packed
        entries.append(struct.pack(f"{byte_order}HHI4s", tag, 3, len(numbers), packed))
    header = struct.pack(f"{byte_order}2sHI", b"II" if byte_order == "<" else b"MM", 42, 8 + len(body))
    return header + body + struct.pack(f"{byte_order}H", len(entries)) + b"".join(entries) + bytes(4)


def decode_with_pillow(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGBA"))[..., :3]


def assert_decodes_to(data, expected, mode=None):
    pixels = decoder("image.JPG", mode)(data)
    np.testing.assert_array_equal(pixels, expected, strict=True)
    assert pixels.flags.c_contiguous


@pytest.mark.parametrize(
    ("image_format", "mode", "options"),
    [
        *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
        ("JPEG", "RGB", {"progressive": True}),
        ("JPEG", "RGB", {"keep_rgb": True}),
        ("JPEG", "RGB", {"subsampling": "4:2:2"}),
        *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
        ("PNG", "P", {"transparency": bytes(range(200))}),
        *(("WEBP", mode, {}) for mode in ("RGB", "RGBA")),
        *(("PPM", mode, {}) for mode in ("RGB", "L", "1")),
        ("GIF", "P", {}),
        ("BMP", "RGB", {}),
    ],
)
@pytest.mark.filterwarnings("error")
def test_image_decodes_to_rgb_and_truncation_raises(image_format, mode, options):
    data = save_image(Image.fromarray(PIXELS).convert(mode), image_format, **options)
    assert_decodes_to(data, decode_with_pillow(data))
    for cut in (0, 1, 10, len(data) // 2, len(data) - 40):
        with pytest.raises((ValueError, OSError)):
            decoder("jpg")(data[:cut])


@pytest.mark.parametrize(
    ("extension", "mode"),
    [
        *((name, "RGB") for name in ("tif", "TIFF", "avif", "bmp", "dib", "gif", "jp2", "j2k", "tga", "ico", "qoi")),
        *((name, "RGB") for name in ("jfif", "jpe", "mpo", "apng", "pcx", "dds", "sgi")),
        *(("tif", mode) for mode in ("1", "L", "LA", "P", "RGBA", "CMYK", "YCbCr")),
        *[("xbm", "1"), ("msp", "1"), ("blp", "P"), ("tga", "P"), ("jp2", "LA")],
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")  # Pillow warns about the truncated TIFFs.
def test_pillow_formats_decode_by_content(extension, mode):
    data = save_image(Image.fromarray(PIXELS).convert(mode), Image.registered_extensions()[f".{extension.lower()}"])
    assert field_name(f"image.{extension}") == "image"
    for suffix in (extension, "jpg"):
        np.testing.assert_array_equal(decoder(suffix)(data), decode_with_pillow(data), strict=True)
    with pytest.raises((ValueError, OSError, RuntimeError, IndexError, SyntaxError)):
        decoder(extension)(data[: len(data) // 2])


def test_non_image_extensions_stay_raw_and_eps_is_refused():
    for suffix in ("a.h5", "a.mpg", "a.bin", "a.pcd", "a.pdf", "a.eps", "a.rgb", "a.fits"):
        assert (field_name(suffix), decoder(suffix)(b"raw")) == (suffix, b"raw")
    with pytest.raises(ValueError, match="not an image in a supported format"):
        decoder("jpg")(save_image(Image.fromarray(PIXELS), "EPS"))


@pytest.mark.parametrize("mode", ["RGB", "P", "I;16"])
@pytest.mark.parametrize(
    "chunk",
    [
        encode_chunk(b"eXIfnot TIFF"),
        encode_chunk(b"tEXtRaw profile type exif\0\nexif\n4\nnot hex"),
        encode_chunk(b"iCCPname\0\0" + zlib.compress(bytes(2**21))),
        encode_chunk(b"zTXtexif\0\0" + zlib.compress(bytes(2**21))),
        encode_chunk(b"zTXtname\0\7"),
        *map(encode_chunk, [b"pHYs", b"gAMA", b"tRNS", b"acTL", b"fcTL"]),
        encode_chunk(b"tEXta\0b")[:-4] + bytes(4),
    ],
    ids=lambda chunk: chunk[4:8].decode(),
)
def test_invalid_png_metadata_is_ignored(mode, chunk):
    data = save_image(
        Image.fromarray(PIXELS_16_BIT[..., 0]) if mode == "I;16" else Image.fromarray(PIXELS).convert(mode), "PNG"
    )
    for offset in (33, len(data) - 12):  # After IHDR, and before IEND.
        expected = PIXELS_16_BIT[..., [0, 0, 0]] if mode == "I;16" else decode_with_pillow(data)
        assert_decodes_to(data[:offset] + chunk + data[offset:], expected)


def test_invalid_metadata_of_other_formats_is_ignored():
    image, exif = Image.fromarray(PIXELS), Image.Exif()
    exif.update({0x010F: "maker", 0x0112: 6})
    for mode in ("RGB", "CMYK"):
        data = save_image(image.convert(mode), "JPEG")
        for marker, body in [(0xE0, b"JFIF"), (0xE1, b"Exif\0\0invalid"), (0xE2, b"ICC_PROFILE\0")]:
            segment = struct.pack(">BBH", 0xFF, marker, len(body) + 2) + body
            assert_decodes_to(data[:2] + segment + data[2:], decode_with_pillow(data))
    assert_decodes_to(save_image(image, "WEBP", lossless=True, exif=b"not TIFF"), PIXELS)
    data = save_image(image, "AVIF", exif=exif)
    assert decode_with_pillow(data).shape == (40, 24, 3)
    assert_decodes_to(data.replace(b"MM\0*", b"junk"), decode_with_pillow(data))
    data = encode_tiff(PIXELS, "<", extra_tags={274: [6], 700: [1], 34665: [9999], 34675: [1]})
    assert_decodes_to(data, np.rot90(PIXELS, -1))
    assert read_stored_geometry(data) == ((24, 40), 6)


def test_png_orientation_in_xmp_is_applied():
    data = save_image(Image.fromarray(PIXELS), "PNG")
    chunk = encode_chunk(b'iTXtXML:com.adobe.xmp\0\0\0\0\0<a tiff:Orientation="6"/>')
    assert_decodes_to(data[:33] + chunk + data[33:], np.rot90(PIXELS, -1))


@pytest.mark.parametrize(("color_type", "channels"), [(2, 3), (6, 4)])
@pytest.mark.parametrize("width", [1, 2, 33])
def test_compiled_png_decoder_equals_pillow(color_type, channels, width):
    rng = np.random.default_rng(width)
    for first_filter in range(5):
        rows = [rng.integers(0, maximum, width * channels, np.uint8).tobytes() for maximum in [3, 256] * 20]
        data = encode_png(width, 40, 8, color_type, rows, filter_types=[first_filter, *rng.integers(0, 5, 39)])
        np.testing.assert_array_equal(png.decode_rgb(png.parse_chunks(data), 2**20), decode_with_pillow(data))
    with pytest.raises(OSError):
        decoder("png")(encode_png(width, 1, 8, color_type, rows[:1], filter_types=[5]))
    with pytest.raises((ValueError, OSError), match="truncated"):
        decoder("png")(encode_png(width, 41, 8, color_type, rows))


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("byte_order", "<>")
def test_high_depth_tiff_keeps_its_values(byte_order, compressed):
    gray = PIXELS_16_BIT[..., :1]
    arrays = [
        gray,
        PIXELS_16_BIT[..., :3],
        PIXELS_16_BIT,
        gray.astype(np.int16),
        gray.astype(np.int32) * -999,
        gray / np.float32(-7),
    ]
    for values in arrays + [gray.astype(np.uint32) << 16] * (byte_order == "<"):
        data = encode_tiff(values, byte_order, compressed)
        assert_decodes_to(data, np.broadcast_to(values[..., :3], (5, 7, 3)))
        if values.shape[2] == 1:
            assert_decodes_to(data, values, "labels")
    planar = encode_tiff(PIXELS_16_BIT[..., :3], byte_order, compressed, planar=True)
    if compressed:
        with pytest.raises(ValueError, match="separate color planes"):
            decoder("tif")(planar)
    else:
        assert_decodes_to(planar, PIXELS_16_BIT[..., :3])


def test_high_depth_files_written_by_opencv():
    floats = PIXELS_16_BIT / np.float32(7)
    for extension, values in [
        ("tif", PIXELS_16_BIT[..., :3]),
        ("tif", floats[..., :1]),
        ("pfm", floats[..., :1]),
        ("pfm", floats[..., :3]),
    ]:
        data = cv2.imencode(f".{extension}", values[..., ::-1])[1].tobytes()
        assert_decodes_to(data, np.broadcast_to(values, (5, 7, 3)))
    assert_decodes_to(save_image(Image.fromarray(PIXELS_16_BIT[..., 0]), "JPEG2000"), PIXELS_16_BIT[..., [0, 0, 0]])


def test_dtype_modes_convert_to_one_scale():
    narrow = np.arange(256, dtype=np.uint8).reshape(16, 16, 1)
    wide = narrow.astype(np.uint16) * 257
    for data in (encode("png", narrow), encode("png", wide), encode("tif", wide), encode("png", narrow.repeat(3, 2))):
        assert_decodes_to(data, narrow.repeat(3, 2), "uint8")
        assert_decodes_to(data, wide.repeat(3, 2), "uint16")
    assert decoder("pgm", "uint8")(b"P2 3 1 1023 0 512 1023 ")[0, :, 0].tolist() == [0, 128, 255]
    with pytest.raises(ValueError, match="float32 has no fixed range"):
        decoder("tif", "uint8")(encode_tiff(wide / np.float32(1), "<"))


@pytest.mark.parametrize("dtypes", [("uint8", "uint16"), ("uint16", "uint8")])
def test_first_decodable_image_fixes_field_dtype(dtypes):
    first, second = (encode("png.gz", PIXELS[..., 0].astype(dtype)) for dtype in dtypes)
    members = [("image.npy", b""), ("image.jpg", b"invalid"), ("image.png.gz", first), ("image.png.gz", second)]
    decode = pickle.loads(pickle.dumps(decoder("image.png.gz", field_members=iter(members))))
    with pytest.raises(ValueError, match=f"is {dtypes[1]}, but the field is {dtypes[0]}.*decode: {{image: uint8}}"):
        decode(second)
    assert decode(first).dtype == dtypes[0]
    assert decoder("image.png.gz", "labels", field_members=members)(second).dtype == dtypes[1]


def test_jpeg_with_recoverable_errors_decodes():
    data = save_image(Image.fromarray(PIXELS), "JPEG")
    assert_decodes_to(data.replace(b"\xff\xda", b"stray\xff\xda"), decode_with_pillow(data))
    assert_decodes_to(data + b"trailing", decode_with_pillow(data))
    assert_decodes_to(
        save_image(Image.fromarray(PIXELS), "JPEG", exif=b"Exif\0\0II*\0\xff\xff"), decode_with_pillow(data)
    )
    with pytest.raises(ValueError, match="truncated"):
        decoder("jpg")(data[:-200] + b"\xff\xd9")


@pytest.mark.parametrize("orientation", range(10))
@pytest.mark.parametrize(
    ("image_format", "mode"),
    [("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "L"), ("PNG", "RGB"), ("WEBP", "RGB"), ("TIFF", "L")],
)
def test_images_are_upright(image_format, mode, orientation):
    exif = Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif.update({0x010F: "maker", 0x0112: orientation})
    data = save_image(Image.fromarray(PIXELS).convert(mode), image_format, exif=exif)
    assert_decodes_to(data, decode_with_pillow(data))
    if mode == "L":
        assert_decodes_to(data, decode_with_pillow(data)[..., :1], "labels")


@pytest.mark.parametrize(("color_type", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_16_bit_png_keeps_its_values(color_type, channels):
    data = encode_png(7, 5, 16, color_type, [row.astype(">u2").tobytes() for row in PIXELS_16_BIT[..., :channels]])
    assert_decodes_to(data, PIXELS_16_BIT[..., [0, 0, 0] if channels < 3 else [0, 1, 2]])
    if channels < 3:
        assert_decodes_to(data, PIXELS_16_BIT[..., :1], "labels")
    square = PIXELS_16_BIT[:2, :2, :channels].astype(">u2")
    passes = [square[0, 0].tobytes(), square[0, 1].tobytes(), square[1].tobytes()]
    interlaced = encode_png(2, 2, 16, color_type, passes, interlaced=True)
    assert_decodes_to(interlaced, PIXELS_16_BIT[:2, :2, [0, 0, 0] if channels < 3 else [0, 1, 2]])


@pytest.mark.parametrize("max_value", [1023, 65535])
@pytest.mark.parametrize(("magic_number", "channels"), [(2, 1), (3, 3), (5, 1), (6, 3)])
def test_16_bit_pnm_keeps_its_values(magic_number, channels, max_value):
    values = PIXELS_16_BIT[..., :channels] & max_value
    body = " ".join(map(str, values.flat)).encode() if magic_number < 5 else values.astype(">u2").tobytes()
    data = b"P%d\n# 1 2 3\n7 5\n%d\n" % (magic_number, max_value) + body
    assert_decodes_to(data, np.broadcast_to(values, (5, 7, 3)))
    with pytest.raises(ValueError, match="truncated"):
        decoder("pnm")(data[:-12])


def test_labels_are_the_stored_ids():
    ids = np.array([[[0], [1], [2], [3]]], np.uint8)
    palette = Image.fromarray(ids[..., 0])
    palette.putpalette([9, 9, 9, 255, 0, 0, 0, 255, 0, 0, 0, 255])
    for data in [
        save_image(palette, "PNG"),
        encode_png(4, 1, 8, 0, [ids.tobytes()]),
        encode_png(4, 1, 4, 0, [b"\x01\x23"]),
        encode_png(4, 1, 2, 0, [bytes([0b00011011])]),
        encode_png(4, 1, 8, 2, [ids.repeat(3).tobytes()]),
        b"P5 4 1 10 " + ids.tobytes(),
    ]:
        assert_decodes_to(data, ids, "labels")
    assert_decodes_to(encode_png(4, 1, 1, 0, [bytes([0b01010000])]), ids % 2, "labels")
    with pytest.raises(ValueError, match="holds colours"):
        decoder("png", "labels")(save_image(Image.fromarray(PIXELS), "PNG"))


@pytest.mark.parametrize("mode", [None, "labels"])
def test_oversized_image_is_rejected_from_header(mode):
    jpeg = save_image(Image.fromarray(PIXELS), "JPEG").replace(
        struct.pack(">HH", 24, 40), struct.pack(">HH", 60000, 60000)
    )
    for data in [encode_png(60000, 60000, 8, 0, []), jpeg, b"P6 60000 60000 65535 "]:
        cause = "MAX_IMAGE_PIXELS" if mode and data is jpeg else "60000 x 60000.*OCLDATA_MEMBER_LIMIT"
        with pytest.raises(ValueError, match=cause):
            decoder("png", mode)(data)


def test_image_encoding_round_trips():
    for suffix in ("png", "webp", "ppm.gz"):
        np.testing.assert_array_equal(decoder(suffix)(encode(suffix, PIXELS)), PIXELS)
    for ids in (PIXELS[..., :1], PIXELS_16_BIT[..., :1]):
        assert_decodes_to(encode("mask.png", ids), ids, "labels")
    assert Image.open(io.BytesIO(encode("jpg", PIXELS))).format == "JPEG"
    for unsupported in (PIXELS / 255, PIXELS_16_BIT[..., :3], PIXELS.transpose(2, 0, 1)):
        with pytest.raises(ValueError, match="Store it as npy"):
            encode("png", unsupported)


def test_real_images_equal_pillow_or_opencv(shared_data):
    paths = sorted((shared_data / "images").glob("*/*.*"))
    assert len(paths) > 100
    for path in paths:
        data = path.read_bytes()
        if path.stem.endswith("16"):
            expected = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)[..., ::-1]
        else:
            expected = decode_with_pillow(data)
        np.testing.assert_array_equal(decoder(path.suffix[1:])(data), expected, path.name, strict=True)


@pytest.mark.parametrize(("depth", "color_type", "channels"), [(1, 0, 1), (8, 0, 1), (4, 3, 1), (8, 4, 2), (16, 2, 3)])
@pytest.mark.parametrize("interlaced", [False, True])
def test_png_with_a_short_zlib_stream_raises(depth, color_type, channels, interlaced):
    widths = [1, 1, 2, 1, 1, 3, 2, 2, 2, 5, 5] if interlaced else [5] * 5  # The rows of Adam7's passes over 5 x 5.
    rows = [bytes((width * depth * channels + 7) // 8) for width in widths]
    for mode in (None, "labels"):
        assert decoder("png", mode)(encode_png(5, 5, depth, color_type, rows, interlaced)).shape[:2] == (5, 5)
        with pytest.raises(ValueError, match="truncated"):
            decoder("png", mode)(encode_png(5, 5, depth, color_type, rows[:-1], interlaced))


@pytest.mark.parametrize("mode", ["CMYK", "RGB", "L"])
@pytest.mark.parametrize("stray_bytes", [b"", b"\1\2"])
def test_jpeg_with_a_short_scan_raises(mode, stray_bytes):
    data = save_image(Image.fromarray(PIXELS).convert(mode), "JPEG").replace(b"\xff\xdb", stray_bytes + b"\xff\xdb", 1)
    assert_decodes_to(data, decode_with_pillow(data))
    with pytest.raises(ValueError, match="truncated"):
        decoder("jpg")(data[:-200] + b"\xff\xd9")
