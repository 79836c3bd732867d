import numpy as np
import pytest

from ocldata.drawing import convert_to_rgb, create_image_grid, create_palette, overlay_masks, render_top_view


def test_palette_colors_are_distinct_and_stable():
    assert len(np.unique(create_palette(100), axis=0)) == 100
    assert np.array_equal(create_palette(100)[:5], create_palette(5))
    assert create_palette(0).shape == (0, 3)


@pytest.mark.parametrize(("mean", "std"), [(0, 1), (0.5, 0.5), (0.45, 0.22), (0, 1 / 255)])
def test_normalized_images_are_restored_exactly(mean, std):
    pixels = np.arange(768).astype(np.uint8).reshape(16, 16, 3)
    image = ((pixels / 255 - mean) / std).transpose(2, 0, 1)
    assert np.array_equal(convert_to_rgb(image), pixels)


def test_gray_and_non_finite_values_are_rendered():
    pixels = convert_to_rgb(np.array([[[0.2, np.nan, np.inf, -np.inf]]]))
    assert pixels.tolist() == [[[51] * 3, [0] * 3, [255] * 3, [0] * 3]]


def test_overlay_tints_and_outlines_only_the_mask():
    pixels = np.zeros((5, 5, 3), np.uint8)
    masks = np.zeros((2, 5, 5), np.uint8)
    masks[1, 1:4, 1:4] = 9
    result = overlay_masks(pixels, masks)
    assert np.array_equal(result.any(axis=2), masks[1] > 0)
    assert np.array_equal(result[1, 1], create_palette(2)[1])
    assert np.array_equal(result[2, 2], np.rint(create_palette(2)[1] / 2))
    assert not pixels.any()


def test_image_grid_accepts_ragged_rows_and_sizes():
    wide, tall = np.full((1, 3, 3), 1, np.uint8), np.full((2, 1, 3), 2, np.uint8)
    assert create_image_grid([[wide, tall], [wide]], gap=0)[..., 0].tolist() == [
        [1, 1, 1, 2, 255, 255],
        [255, 255, 255, 2, 255, 255],
        [1, 1, 1, 255, 255, 255],
        [255] * 6,
    ]


def test_top_view_has_x_to_the_right_and_y_up():
    colors = create_palette(3)
    pixels = render_top_view(np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0]]), colors, 2)
    assert pixels.tolist() == [[colors[2].tolist(), [0, 0, 0]], colors[:2].tolist()]
    assert not render_top_view(np.empty((0, 3)), colors[:0], 2).any()
