"""Visualization on numpy arrays. Rendered images are uint8 [H,W,3]."""

import colorsys
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

_GOLDEN_RATIO = 0.6180339887
_CAPTION_HEIGHT = 14
_MASK_OPACITY = 0.5


def create_palette(count: int) -> np.ndarray:
    """`count` distinct colors, uint8 [count,3]. The color at an index does not depend on `count`."""
    colors = [colorsys.hsv_to_rgb((0.58 + i * _GOLDEN_RATIO) % 1, (0.8, 0.55)[i // 8 % 2], 0.95) for i in range(count)]
    return np.rint(np.array(colors).reshape(count, 3) * 255).astype(np.uint8)


def get_display_range(values: np.ndarray) -> tuple[float, float]:
    """The values that map to black and white: 0..1 or -1..1 if that contains `values`, else their extremes."""
    finite = values[np.isfinite(values)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    if low >= -1 and high <= 1:
        return (-1.0 if low < 0 else 0.0), 1.0
    return low, high


def convert_to_rgb(image: np.ndarray, display_range: tuple[float, float] | None = None) -> np.ndarray:
    """Render the first three channels of [C,H,W], or the first as gray if there are fewer."""
    low, high = display_range or get_display_range(image)
    channels = image[[0, 1, 2] if len(image) >= 3 else [0, 0, 0]].astype(np.float32)
    scaled = np.nan_to_num((channels - low) / (high - low)).clip(0, 1)
    return np.rint(scaled * 255).astype(np.uint8).transpose(1, 2, 0)


def overlay_masks(image: np.ndarray, masks: np.ndarray) -> np.ndarray:
    """Tint a copy of `image` wherever one of the [K,H,W] masks is nonzero, and outline each mask."""
    result = image.copy()
    for mask, color in zip(masks != 0, create_palette(len(masks)), strict=True):
        padded = np.pad(mask, 1, mode="edge")
        interior = padded[:-2, 1:-1] & padded[2:, 1:-1] & padded[1:-1, :-2] & padded[1:-1, 2:]
        result[mask] = np.rint(image[mask] * (1 - _MASK_OPACITY) + color * _MASK_OPACITY)
        result[mask & ~interior] = color
    return result


def overlay_boxes(image: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Outline [K,4] boxes (x1, y1, x2, y2) on a copy, in the colors of K masks. Empty boxes are skipped."""
    result = Image.fromarray(image)
    for (x1, y1, x2, y2), color in zip(boxes.tolist(), create_palette(len(boxes)).tolist(), strict=True):
        if x1 < x2 and y1 < y2 and math.isfinite(x1 + y1 + x2 + y2):
            corners = math.floor(x1), math.floor(y1), math.ceil(x2) - 1, math.ceil(y2) - 1
            ImageDraw.Draw(result).rectangle(corners, outline=tuple(color))
    return np.asarray(result)


def get_label_colors(labels: np.ndarray) -> np.ndarray:
    """A color for each of [N] labels. Negative labels, which training ignores, are gray."""
    labels = labels.astype(np.int64)
    return np.where(labels[:, None] < 0, np.uint8(110), create_palette(256)[labels % 256])


def get_height_colors(heights: np.ndarray) -> np.ndarray:
    """From blue for the lowest to yellow for the highest, by rank so that outliers do not compress the scale."""
    ranks = np.searchsorted(np.sort(heights), heights)[:, None] / max(len(heights) - 1, 1)
    return np.rint((1 - ranks) * (50, 90, 230) + ranks * (255, 230, 60)).astype(np.uint8)


def render_top_view(points: np.ndarray, colors: np.ndarray, size: int) -> np.ndarray:
    """Render [N,3] points on a black square, x to the right and y up. Each pixel shows its highest point."""
    image = np.zeros((size, size, 3), np.uint8)
    if len(points):
        height_order = np.argsort(points[:, 2], kind="stable")
        xy = points[height_order, :2].astype(np.float64)
        low, high = xy.min(axis=0), xy.max(axis=0)
        scale = size / ((high - low).max() + 1)
        x, y = ((xy - (low + high + 1) / 2) * scale + size / 2).astype(np.int64).clip(0, size - 1).T
        for dy, dx in np.ndindex(*[min(math.ceil(scale), 8)] * 2):  # A voxel may be wider than a pixel.
            image[(size - 1 - y - dy).clip(0), (x + dx).clip(max=size - 1)] = colors[height_order]
    return image


def add_caption(image: np.ndarray, text: str) -> np.ndarray:
    """Append a line of text. Long text is truncated at the start, because keys share prefixes."""
    line, font = Image.new("RGB", (image.shape[1], _CAPTION_HEIGHT), "white"), ImageFont.load_default()
    text = " ".join(text.encode(errors="replace").decode().split())
    ImageDraw.Draw(line).text((min(2, line.width - 2 - font.getlength(text)), 0), text, "black", font)
    return np.concatenate([image, np.asarray(line)])


def create_image_grid(rows: Sequence[Sequence[np.ndarray]], gap: int = 2) -> np.ndarray:
    """Arrange images on white, in cells of the maximum height and width. Rows may differ in length."""
    height, width = (max(tile.shape[axis] for row in rows for tile in row) + gap for axis in (0, 1))
    grid = np.full((len(rows) * height + gap, max(map(len, rows)) * width + gap, 3), 255, np.uint8)
    for y, row in enumerate(rows):
        for x, tile in enumerate(row):
            top, left = y * height + gap, x * width + gap
            grid[top : top + tile.shape[0], left : left + tile.shape[1]] = tile
    return grid
