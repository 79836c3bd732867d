"""Padding."""

import importlib
from collections.abc import Sequence

import numpy as np

from ocldata.core.columns import RaggedColumn
from ocldata.errors import ConfigError, SampleError, format_suggestion
from ocldata.kernels import warp
from ocldata.kernels.random_windows import draw_uniforms
from ocldata.transforms.arguments import Fill, parse_numbers, parse_probability, split_fill
from ocldata.transforms.geometric_operator import GeometricOperator, Names
from ocldata.transforms.resample import Packed, check_output_size, encode_fill, run_warp_kernel
from ocldata.transforms.sizes import Size
lazy from ocldata.kernels.pad import pad_arrays

_MODES = ("constant", "edge", "reflect", "symmetric")
_MAX_PADDING = 2**31


class Pad(GeometricOperator):
    """Add a border. A negative width crops.

    Args:
        padding: The width on all sides, [left and right, top and bottom], or [left, top, right, bottom].
        fill: The value of a constant border in images: one number, or one per channel.
        padding_mode: `constant`, `edge`, `reflect` or `symmetric`. Boxes and flows need `constant`.
        mask_fill: The value of a constant border in masks.
        p: The probability that a sample is padded.
        images, masks, boxes, flows, flow_order: The fields to transform; see `GeometricOperator`.
    """

    def __init__(
        self,
        padding: int | Sequence[int],
        fill: Fill = 0,
        padding_mode: str = "constant",
        *,
        mask_fill: float = 0,
        p: float = 1.0,
        images: Names = ("image",),
        masks: Names = (),
        boxes: Names = (),
        flows: Names = (),
        flow_order: str = "yx",
    ) -> None:
        super().__init__(images, masks, boxes, flows, flow_order)
        widths = parse_numbers("padding", padding, (1, 2, 4))
        if not all(width.is_integer() and abs(width) < _MAX_PADDING for width in widths):
            raise ConfigError(f"'padding' must be integers below {_MAX_PADDING:,}, not {padding!r}.")
        if padding_mode not in _MODES:
            raise ConfigError(f"Unknown padding_mode {padding_mode!r}. {format_suggestion(padding_mode, _MODES)}")
        if padding_mode != "constant" and (self.boxes or self.flows):
            raise ConfigError(f"'boxes' and 'flows' need padding_mode 'constant', not '{padding_mode}'.")
        self.padding, self.padding_mode = tuple(map(int, widths * 4))[:4], padding_mode
        fill, mask_fill = split_fill(fill, mask_fill)
        self.fill = parse_numbers("fill", 0 if fill is None else fill)
        self.mask_fill, self.p = parse_numbers("mask_fill", mask_fill, (1,)), parse_probability(p)
        self.random = 0 < self.p < 1
        importlib.import_module("ocldata.kernels.pad")  # Compile now, so that no epoch or forked worker waits.

    def compute_plans(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        left, top, right, bottom = self.padding
        windows = (draw_uniforms(seeds, 1) < self.p) * np.array([-top, -left, top + bottom, left + right])
        windows[:, 2:] += sizes
        if (windows[:, 2:] < 1).any():
            raise SampleError(f"'padding' {list(self.padding)} leaves no pixel of {sizes[0, 0]}x{sizes[0, 1]}")
        return warp.create_plans(windows)

    def infer_size(self, size: Size | None) -> Size | None:
        left, top, right, bottom = self.padding
        return (size[0] + top + bottom, size[1] + left + right) if size and self.p == 1 else None

    def warp_images(self, images: RaggedColumn, plans: np.ndarray) -> Packed:
        return self._pad_arrays(images, plans, encode_fill("fill", self.fill, images))

    def warp_masks(self, masks: RaggedColumn, plans: np.ndarray) -> Packed:
        return self._pad_arrays(masks, plans, encode_fill("mask_fill", self.mask_fill, masks))

    def _pad_arrays(self, arrays: RaggedColumn, plans: np.ndarray, fill: np.ndarray) -> Packed:
        check_output_size(warp.compute_max_element_count(arrays.shapes, plans) * arrays.dtype.itemsize, arrays, plans)
        mode = _MODES.index(self.padding_mode)
        return run_warp_kernel(pad_arrays, arrays, plans, plans[:, warp.OUTPUT_SIZE], mode, fill)
