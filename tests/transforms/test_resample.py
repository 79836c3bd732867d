import ctypes
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from ocldata.core.columns import RaggedColumn
from ocldata.transforms.resample import resize_array, warp_images

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
sides = st.integers(1, 9) | st.integers(1, 200)
sizes = st.tuples(sides, sides)
filters = st.sampled_from(["bilinear", "bicubic"])


def create_noise(*shape, dtype=np.uint8):
    array = np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)
    array.flags.writeable = False
    return array


def resize_with_torchvision(pixels, size, interpolation):
    tensor = torch.from_numpy(pixels.copy()).movedim(-1, -3)
    return functional.resize(tensor, list(size), InterpolationMode(interpolation)).movedim(-3, -1).numpy()


def assert_within_one_level(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert np.abs(actual.astype(int) - expected).max() <= 1


@settings(max_examples=300)
@given(sizes, sizes, st.sampled_from([1, 2, 3, 3, 4, 7]), filters, st.sampled_from([(), (2,), (2, 1)]))
def test_uint8_matches_torchvision(old, new, channels, interpolation, leading):
    pixels = create_noise(*leading, *old, channels)
    assert_within_one_level(
        resize_array(pixels, new, interpolation), resize_with_torchvision(pixels, new, interpolation)
    )


@given(sizes, sizes)
def test_bicubic_has_torchs_rounding(old, new):
    # Bicubic is the filter that torchvision runs in fixed point on every processor.
    pixels = create_noise(*old, 3)
    np.testing.assert_array_equal(resize_array(pixels, new, "bicubic"), resize_with_torchvision(pixels, new, "bicubic"))


@pytest.mark.parametrize(("old", "new"), [((3000, 5), (2, 7)), ((2, 9000), (3, 1)), ((1, 2), (700, 900))])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_extreme_factors(old, new, interpolation):
    pixels = create_noise(*old, 3)
    assert_within_one_level(
        resize_array(pixels, new, interpolation), resize_with_torchvision(pixels, new, interpolation)
    )


def test_photographs_match_pillow(shared_data):
    for path in sorted(shared_data.glob("coco/train2017/*.jpg"))[:4]:
        photo = Image.open(path).convert("RGB")
        expected = np.asarray(photo.resize((224, 160), Image.BILINEAR))
        assert_within_one_level(resize_array(np.asarray(photo), (160, 224), "bilinear"), expected)


@pytest.mark.parametrize("interpolation", ["nearest", "nearest-exact"])
def test_nearest_picks_torchs_pixel_at_every_size(interpolation):
    for old in [*range(1, 50), 192, 240, 333, 427, 480, 640]:
        positions = np.arange(old, dtype=np.float32).reshape(1, old, 1)
        for new in [*range(1, 50), 128, 141, 224, 298, 335]:
            expected = resize_with_torchvision(positions, (1, new), interpolation)
            assert np.array_equal(resize_array(positions, (1, new), interpolation), expected), (old, new)


@given(sizes, sizes, st.sampled_from([1, 2]), st.sampled_from(["?", "u1", "u2", ">i4", "i8", "f2", "f8"]))
def test_nearest_keeps_any_dtype(old, new, channels, dtype):
    pixels = create_noise(2, *old, channels, dtype=dtype)[..., ::-1]
    result = resize_array(pixels, new, "nearest-exact")
    assert result.dtype == pixels.dtype
    np.testing.assert_array_equal(result, resize_with_torchvision(pixels.astype(np.float32), new, "nearest-exact"))


@given(sizes, sizes, filters, st.sampled_from([np.float32, np.float64]))
def test_floats_match_torchvision(old, new, interpolation, dtype):
    pixels = create_noise(*old, 3, dtype=dtype)
    result = resize_array(pixels, new, interpolation)
    assert result.dtype == dtype
    np.testing.assert_allclose(result, resize_with_torchvision(pixels, new, interpolation), atol=1e-3)


def test_uint16_is_rounded_and_does_not_wrap():
    pixels = (create_noise(20, 20, 1) > 127).astype(np.uint16) * 65535
    exact = resize_with_torchvision(pixels.astype(np.float32), (33, 33), "bicubic")
    assert exact.min() < 0 < 65535 < exact.max()
    assert_within_one_level(resize_array(pixels, (33, 33), "bicubic"), exact.round().clip(0, 65535).astype(np.uint16))


@settings(max_examples=150)
@given(sizes, sizes, filters | st.just("nearest-exact"), st.sampled_from([np.uint8, np.float32]), st.data())
def test_output_window_equals_crop_of_full_resize(old, new, interpolation, dtype, data):
    top, left = (data.draw(st.integers(0, side - 1)) for side in new)
    height, width = data.draw(st.integers(1, new[0] - top)), data.draw(st.integers(1, new[1] - left))
    pixels = create_noise(*old, 3, dtype=dtype)
    expected = resize_array(pixels, new, interpolation)[top : top + height, left : left + width]
    plans = np.array([[0, 0, *pixels.shape[:2], *new, top, left, height, width, 0]])
    buffer, shapes = warp_images(RaggedColumn.from_arrays([pixels]), plans, interpolation)
    np.testing.assert_array_equal(buffer.reshape(shapes[0]), expected)


@pytest.mark.parametrize("interpolation", ["bicubic", "nearest-exact"])
@pytest.mark.parametrize("channels", [1, 3])
def test_views_give_what_copies_give(interpolation, channels):
    pixels = create_noise(2, 40, 50, channels)
    views = [pixels[:, 3:30, 5:41], pixels[::-1, ::-1], pixels[:, :, ::-1], pixels[..., ::-1], pixels[:, ::2, ::3]]
    for view in [*views, np.asfortranarray(pixels), np.broadcast_to(pixels[0, 0], pixels.shape)]:
        expected = resize_array(view.copy(), (17, 23), interpolation)
        np.testing.assert_array_equal(resize_array(view, (17, 23), interpolation), expected)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest-exact"])
def test_an_image_may_fill_its_mapping_to_the_last_byte(interpolation):
    page = mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, 5 * page), np.uint8)
    for guard_offset in (0, 4 * page):
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard_offset), ctypes.c_size_t(page), 0)
            == 0
        )
    pixels = memory[page : 4 * page].reshape(-1, 64, 3)
    pixels[:] = create_noise(*pixels.shape)
    for size in [(5, 7), (63, 65), (130, 200)]:
        assert_within_one_level(
            resize_array(pixels, size, interpolation), resize_with_torchvision(pixels, size, interpolation)
        )


def test_concurrent_calls_are_independent():
    images = [create_noise(100 + number, 150, 3) for number in range(32)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda image: resize_array(image, (64, 64), "bicubic"), images))
    np.testing.assert_array_equal(results, [resize_with_torchvision(image, (64, 64), "bicubic") for image in images])
