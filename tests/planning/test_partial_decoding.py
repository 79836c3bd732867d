import io

import cv2
import numpy as np
import pytest
from PIL import Image

from ocldata import WebdatasetDataModule
from ocldata import transforms as T
from ocldata.errors import SampleError
from ocldata.sources.codecs import images, jpeg_window
from tests.support.tars import write_shards

ROTATED = Image.Exif()
ROTATED[0x0112] = 6
SEQUENTIAL = [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"mode": "L"}, {"optimize": True}]
OTHERS = [{"progressive": True}, {"exif": ROTATED}, {"mode": "CMYK"}, {"restart_marker_rows": 1}, {"format": "PNG"}]


def encode_image(seed, **options):
    return encode_pixels(np.random.default_rng(seed).integers(0, 256, (50 + seed % 23, 61, 3), np.uint8), **options)


def encode_pixels(pixels, mode="RGB", format="JPEG", **options):
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def decode_with_pillow(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))


def assert_random_windows_equal_pillows(data, rng, count):
    expected, frame = decode_with_pillow(data), jpeg_window.find_sequential_frame(data, 2**30)
    for _ in range(count):
        (top, bottom), (left, right) = (sorted(rng.choice(size + 1, 2, False).tolist()) for size in expected.shape[:2])
        pixels = jpeg_window.decode_window(data, frame, [top, left, bottom - top, right - left])
        np.testing.assert_array_equal(pixels[top:bottom, left:right], expected[top:bottom, left:right])


@pytest.mark.parametrize("options", SEQUENTIAL, ids=str)
def test_windows_equal_pillows(options):
    rng = np.random.default_rng(0)
    for height, width in [(1, 1), (2, 35), (33, 3), (16, 16), *rng.integers(5, 90, (12, 2))]:
        # Noise fills blocks to their last coefficient; flat areas leave an optimized table few DC categories.
        cells = rng.integers(0, 256, (-(-height // (scale := rng.choice([1, 5, 40]))), -(-width // scale), 3), np.uint8)
        pixels = cells.repeat(scale, 0).repeat(scale, 1)[:height, :width]
        quality, is_optimized = int(rng.choice([5, 75, 100])), bool(rng.integers(2))
        data = encode_pixels(pixels, **{"quality": quality, "optimize": is_optimized} | options)
        assert_random_windows_equal_pillows(data, rng, 12)


@pytest.mark.parametrize("sampling", ["411", "440"])
def test_windows_equal_pillows_with_rare_subsampling(sampling):
    rng, factor = np.random.default_rng(1), getattr(cv2, f"IMWRITE_JPEG_SAMPLING_FACTOR_{sampling}")
    pixels = rng.integers(0, 256, (70, 101, 3), np.uint8)
    data = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_SAMPLING_FACTOR, factor])[1].tobytes()
    assert_random_windows_equal_pillows(data, rng, 100)


def test_windows_of_real_photos_equal_pillows(shared_data):
    for index, path in enumerate(sorted((shared_data / "coco").rglob("*.jpg"))[:20]):
        assert_random_windows_equal_pillows(path.read_bytes(), np.random.default_rng(index), 3)


def test_window_of_a_damaged_file_is_refused_or_equals_the_whole_decoders():
    rng, original, decoded_count = np.random.default_rng(2), encode_image(3, optimize=True), 0
    for _ in range(1500):
        data = bytearray(original)
        data[rng.integers(150, len(data))] = rng.integers(256)
        frame = jpeg_window.find_sequential_frame(data := bytes(data), 2**30)
        pixels = frame and jpeg_window.decode_window(data, frame, [20, 20, 25, 30])
        if pixels is not None:
            expected = images.decode_image(2**30, False, data)
            np.testing.assert_array_equal(pixels[20:45, 20:50], expected[20:45, 20:50])
            decoded_count += 1
    assert decoded_count > 300


@pytest.mark.parametrize("crop", [T.RandomResizedCrop(16), T.RandomCrop(20), T.RandomCrop(64, pad_if_needed=True)])
def test_batches_equal_those_from_whole_images(tmp_path, monkeypatch, crop):
    shards = write_shards(tmp_path, [40], lambda n: {"image.jpg": encode_image(n, **(SEQUENTIAL + OTHERS)[n % 10])})
    windows = []
    monkeypatch.setattr(jpeg_window, "is_faster_than_whole", lambda *values: not windows.append(values[1]))
    loaders = (WebdatasetDataModule(shards, None, None, 8, None, {"a": crop}, cache=one) for one in ("off", "auto"))
    for partial, whole in zip(*(datamodule.train_dataloader() for datamodule in loaders), strict=True):
        np.testing.assert_array_equal(partial["image"], whole["image"])
    assert len(windows) == 20


@pytest.mark.parametrize("end_marker", [b"", b"\xff\xd9"])
def test_truncated_file_is_an_error_although_the_crop_ends_above_the_cut(tmp_path, monkeypatch, end_marker):
    monkeypatch.setattr(jpeg_window, "is_faster_than_whole", lambda *values: True)
    shards = write_shards(tmp_path, [8], lambda n: {"image.jpg": encode_image(n)[:-200] + end_marker})
    datamodule = WebdatasetDataModule(shards, None, None, 8, None, {"a": T.RandomCrop(2)}, cache="off")
    for key in range(8):
        with pytest.raises(SampleError, match=r"field 'image' cannot be decoded.*truncated"):
            datamodule.get_sample("train", key)
