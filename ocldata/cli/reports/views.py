"""Render one sample as rows of images."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from ocldata import drawing
from ocldata.cli.reports.roles import FieldStyle, FieldStyles

TileRow = list[np.ndarray]

_MIN_TILE_SIZE, _MAX_TILE_SIZE = 128, 384
_MIN_SPATIAL_SIZE = 5  # A shorter axis is taken for channels.
_MAX_FRAME_COUNT, _MAX_ID_COUNT = 8, 256


def render_image_rows(sample: Mapping[str, np.ndarray], styles: FieldStyles) -> tuple[list[TileRow], list[str]]:
    """A row per image field, then the first row overlaid with each mask field. Also returns the rendered fields."""
    fields = {role: [name for name in sample if styles[name].role == role] for role in ("image", "mask", "boxes")}
    candidates = {name: _convert_to_clip(sample[name], styles[name]) for name in fields["image"]}
    clips = {name: clip for name, clip in candidates.items() if clip is not None}
    if not clips:
        return [], []
    names = sorted(
        clips, key=lambda name: (styles[name].has_views, name not in ("image", "video"), clips[name].shape[1] < 3)
    )
    rows = [_render_frames(clips[name], styles[name]) for name in names]
    if styles[names[0]].has_views:
        return rows, names
    frame_count, _, height, width = clips[names[0]].shape
    is_clip, tiles = sample[names[0]].ndim == 4, rows[0]

    def select_frames(name: str) -> np.ndarray | None:
        if not is_clip:
            return sample[name][None]
        return sample[name][_select_frame_indices(frame_count)] if sample[name].shape[:1] == (frame_count,) else None

    overlays = []
    for name in fields["mask"]:
        masks = select_frames(name)
        if masks is not None and (stacks := _convert_to_mask_stacks(masks, styles[name], tiles[0])) is not None:
            overlays.append(list(map(drawing.overlay_masks, tiles, stacks, strict=True)))
            names.append(name)
    for name in fields["boxes"]:
        if (boxes := select_frames(name)) is not None and boxes.ndim > 1 and boxes.shape[-1] == 4:
            scaled = boxes.reshape(len(tiles), -1, 4) * np.tile(np.divide(tiles[0].shape[1::-1], (width, height)), 2)
            overlays = [
                list(map(drawing.overlay_boxes, overlay, scaled, strict=True)) for overlay in overlays or [tiles]
            ]
            names.append(name)
    return rows + overlays, names


def render_cloud_rows(clouds: Mapping[str, Any]) -> tuple[list[TileRow], list[str]]:
    """Top views of the first (coords, feats) pair, colored by each label field at its voxels, or else by height."""
    spatial_clouds = {name: cloud for name, cloud in clouds.items() if cloud[0].shape[1] == 3}
    if not spatial_clouds:
        return [], []
    first_name = next(iter(spatial_clouds))
    coords = spatial_clouds[first_name][0]
    labels = {
        name: feats.reshape(-1)
        for name, (field_coords, feats) in spatial_clouds.items()
        if feats.dtype.kind in "biu" and feats.size == len(coords) and np.array_equal(field_coords, coords)
    }
    colorings = list(map(drawing.get_label_colors, labels.values())) or [drawing.get_height_colors(coords[:, 2])]
    rows = [[drawing.render_top_view(coords, colors, _MAX_TILE_SIZE)] for colors in colorings]
    return rows, list(dict.fromkeys([first_name, *labels]))


def _select_frame_indices(frame_count: int) -> np.ndarray:
    return np.linspace(0, frame_count - 1, min(frame_count, _MAX_FRAME_COUNT)).round().astype(np.int64)


def _convert_to_clip(value: np.ndarray, style: FieldStyle) -> np.ndarray | None:
    """[T,C,H,W], if the value has the shape of an image or a clip with its channels first or last."""
    if style.has_views and value.ndim == 5:  # Each view is a clip: its first frame stands for it.
        value = value[:, 0]
    if value.ndim not in (3, 4) or not value.size:
        return None
    clip = value if value.ndim == 4 else value[None]
    clip = np.moveaxis(clip, -1, 1) if clip.shape[-1] < _MIN_SPATIAL_SIZE else clip
    return clip if clip.shape[1] in (1, 3, 4) and min(clip.shape[2:]) >= _MIN_SPATIAL_SIZE else None


def _render_frames(clip: np.ndarray, style: FieldStyle) -> TileRow:
    clip = clip if style.has_views else clip[_select_frame_indices(len(clip))]
    has_matching_channels = all(
        np.size(values) in (1, clip.shape[1]) for statistics in style.normalizations for values in statistics
    )
    if style.normalizations and has_matching_channels and clip.dtype.kind == "f":
        clip, display_range = style.denormalize_image(clip), (0.0, 1.0)
    else:
        display_range = (0.0, 255.0) if clip.dtype == np.uint8 else drawing.get_display_range(clip)
    height, width = clip.shape[2:]
    side = max(height, width)
    scale = -(-_MIN_TILE_SIZE // side) if side <= _MAX_TILE_SIZE else _MAX_TILE_SIZE / side
    size = max(round(width * scale), 1), max(round(height * scale), 1)
    method = Image.Resampling.NEAREST if scale >= 1 else Image.Resampling.BILINEAR
    return [
        np.asarray(Image.fromarray(drawing.convert_to_rgb(frame, display_range)).resize(size, method)) for frame in clip
    ]


def _convert_to_mask_stacks(masks: np.ndarray, style: FieldStyle, tile: np.ndarray) -> np.ndarray | None:
    """[T,K,H,W] at the tile's size and without the background, from mask stacks or id maps."""
    masks = masks[..., 0] if masks.ndim > 3 and masks.shape[-1] == 1 else masks
    masks = masks[:, None] if masks.ndim == 3 else masks
    if masks.ndim != 4 or min(masks.shape[2:]) < _MIN_SPATIAL_SIZE:
        return None
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(masks.shape[2:], tile.shape[:2], strict=True)
    )
    masks = masks[:, :, rows[:, None], columns]
    if masks.shape[1] == 1 and not style.has_background_channel:
        ids = np.unique(masks)
        return masks == ids[ids != 0][:_MAX_ID_COUNT, None, None]
    stacks = masks != 0
    if style.has_background_channel or (stacks.sum(axis=1) == 1).all():
        stacks[:, 0] = False  # Zeroed, not removed, so that mask k and box k have the same color.
    return stacks
