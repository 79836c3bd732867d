"""Rotations, shears and vertical flips: transforms that are one affine matrix per row."""

import importlib
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ocldata.core.columns import RaggedColumn
from ocldata.errors import ConfigError
from ocldata.kernels.random_windows import draw_uniforms
from ocldata.transforms.affine_resample import warp_boxes, warp_flows, warp_images
from ocldata.transforms.arguments import Fill, parse_bounds, parse_numbers, parse_probability, split_fill
from ocldata.transforms.geometric_operator import GeometricOperator, Names
from ocldata.transforms.resample import Packed, parse_interpolation
from ocldata.transforms.sizes import Size
lazy from ocldata.kernels.affine import compute_inverse_matrices

_IDENTITY = (1, 0, 0, 0, 1, 0)
_UNIFORM_COUNT = 7


class _AffineOperator(GeometricOperator):
    random = True

    def _set_options(self, p: float, interpolation: Any, fill: Fill, mask_fill: float, center: Any) -> None:
        self.p, self.interpolation = parse_probability(p), parse_interpolation(interpolation, ("nearest", "bilinear"))
        fill, mask_fill = split_fill(fill, mask_fill)
        self.fill = None if fill is None else parse_numbers("fill", fill)
        self.mask_fill = parse_numbers("mask_fill", mask_fill, (1,))
        self.center = None if center is None else parse_numbers("center", center, (2,))
        importlib.import_module("ocldata.kernels.affine")  # Compile now, so that no epoch or forked worker waits.

    def draw_parameters(self, sizes: np.ndarray, seeds: np.ndarray) -> dict[str, Any]:
        """Return `is_applied` and the arguments of torchvision's functional, with the rows on the last axis."""
        first, *others = draw_uniforms(seeds, _UNIFORM_COUNT).T
        return {"is_applied": first < self.p} | self._scale_uniforms(sizes, others)

    @abstractmethod
    def _scale_uniforms(self, sizes: np.ndarray, uniforms: list[np.ndarray]) -> dict[str, Any]: ...

    @abstractmethod
    def _compute_warps(self, sizes: np.ndarray, **parameters: Any) -> tuple[Any, np.ndarray]:
        """Return the matrices of `kernels.affine` and the output sizes."""

    def _get_center(self, sizes: np.ndarray) -> Any:
        return (0, 0) if self.center is None else (self.center - sizes[:, ::-1] / 2).T

    def compute_plans(self, sizes: np.ndarray, seeds: np.ndarray) -> np.ndarray:
        parameters = self.draw_parameters(sizes, seeds)
        is_applied = parameters.pop("is_applied")[:, None]
        matrices, out_sizes = self._compute_warps(sizes, **parameters)
        matrices, out_sizes = np.where(is_applied, matrices, _IDENTITY), np.where(is_applied, out_sizes, sizes)
        return np.column_stack([matrices, sizes, out_sizes]).astype(np.float64)

    def infer_size(self, size: Size | None) -> Size | None:
        return size

    def warp_images(self, images: RaggedColumn, plans: np.ndarray) -> Packed:
        return warp_images(images, plans, self.fill, is_bilinear=self.interpolation == "bilinear")

    def warp_masks(self, masks: RaggedColumn, plans: np.ndarray) -> Packed:
        return warp_images(masks, plans, self.mask_fill, "mask_fill")

    def warp_boxes(self, boxes: RaggedColumn, plans: np.ndarray) -> Packed:
        return warp_boxes(boxes, plans)

    def warp_flows(self, flows: RaggedColumn, plans: np.ndarray) -> Packed:
        return warp_flows(flows, plans, self.flow_order)


class RandomVerticalFlip(_AffineOperator):
    """Flip top and bottom.

    Args:
        p: The probability of a flip.
        images, masks, boxes, flows, flow_order: The fields to transform; see `GeometricOperator`.
    """

    def __init__(
        self,
        p: float = 0.5,
        *,
        images: Names = ("image",),
        masks: Names = (),
        boxes: Names = (),
        flows: Names = (),
        flow_order: str = "yx",
    ) -> None:
        super().__init__(images, masks, boxes, flows, flow_order)
        self._set_options(p, "nearest", None, 0, None)

    def draw_flips(self, seeds: np.ndarray) -> np.ndarray:
        return self.draw_parameters(np.empty((len(seeds), 2)), seeds)["is_applied"]

    def _scale_uniforms(self, sizes: np.ndarray, uniforms: list[np.ndarray]) -> dict[str, Any]:
        return {}

    def _compute_warps(self, sizes: np.ndarray, **parameters: Any) -> tuple[Any, np.ndarray]:
        return (1, 0, 0, 0, -1, 0), sizes


class RandomAffine(_AffineOperator):
    """Shear, scale, rotate and translate by uniform amounts. The size stays.

    Args:
        degrees: The range of the clockwise angle: [low, high], or `x` for [-x, x].
        translate: The maximum shifts, as fractions of [width, height].
        scale: The range of the scale factor.
        shear: The range of the angle along x, as `degrees`, or [x low, x high, y low, y high].
        interpolation: `nearest` or `bilinear`.
        fill: The value outside the source image: one number, or one per channel.
        center: The fixed point [x, y] in pixels. Defaults to the center of the image.
        mask_fill: The value outside the source mask.
        p: The probability that a sample is transformed.
        images, masks, boxes, flows, flow_order: The fields to transform; see `GeometricOperator`.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Any = "nearest",
        fill: Fill = 0,
        center: Sequence[float] | None = None,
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
        self._set_options(p, interpolation, fill, mask_fill, center)
        self.degrees = _parse_angles("degrees", degrees, (1, 2))
        self.shear = (*_parse_angles("shear", 0 if shear is None else shear, (1, 2, 4)), 0.0, 0.0)[:4]
        self.scale = parse_bounds("scale", (1, 1) if scale is None else scale, allows_zero=False)
        self.translate = parse_numbers("translate", (0, 0) if translate is None else translate, (2,))
        if not all(0 <= fraction <= 1 for fraction in self.translate):
            raise ConfigError(f"'translate' must be two fractions from 0 to 1, not {translate!r}.")

    def _scale_uniforms(self, sizes: np.ndarray, uniforms: list[np.ndarray]) -> dict[str, Any]:
        ranges = (self.degrees, self.scale, self.shear[:2], self.shear[2:], (-1, 1), (-1, 1))
        angle, scale, *pairs = (low + (high - low) * one for (low, high), one in zip(ranges, uniforms, strict=True))
        translate = np.round((sizes[:, ::-1] * self.translate).T * pairs[2:])
        return {"angle": angle, "translate": translate, "scale": scale, "shear": np.array(pairs[:2])}

    def _compute_warps(self, sizes: np.ndarray, **parameters: Any) -> tuple[Any, np.ndarray]:
        return compute_inverse_matrices(**parameters, center=self._get_center(sizes)), sizes


class RandomRotation(_AffineOperator):
    """Rotate by a uniform angle.

    Args:
        degrees: The range of the counterclockwise angle: [low, high], or `x` for [-x, x].
        expand: Enlarge the output to hold the whole image, if it is rotated about its center.
        interpolation, center, fill, mask_fill, p: See `RandomAffine`.
        images, masks, boxes, flows, flow_order: The fields to transform; see `GeometricOperator`.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Any = "nearest",
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Fill = 0,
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
        self._set_options(p, interpolation, fill, mask_fill, center)
        self.degrees, self.expand = _parse_angles("degrees", degrees, (1, 2)), expand

    def infer_size(self, size: Size | None) -> Size | None:
        return None if self.expand else size

    def _scale_uniforms(self, sizes: np.ndarray, uniforms: list[np.ndarray]) -> dict[str, Any]:
        return {"angle": self.degrees[0] + (self.degrees[1] - self.degrees[0]) * uniforms[0]}

    def _compute_warps(self, sizes: np.ndarray, **parameters: Any) -> tuple[Any, np.ndarray]:
        matrices = compute_inverse_matrices(-parameters["angle"], center=self._get_center(sizes))
        if not self.expand:
            return matrices, sizes
        rows, halves = matrices.reshape(-1, 2, 3), sizes[:, ::-1] / 2
        radii, centers = (np.abs(rows[..., :2]) * halves[:, None]).sum(axis=2), rows[..., 2] + halves
        # As torchvision: whole pixels that cover the corners, but no extra pixel for a quarter turn.
        low, high = (np.trunc(bound * 1e4) / 1e4 for bound in (centers - radii, centers + radii))
        is_exact = (parameters["angle"] % 90 == 0) & (self.center is None)
        return matrices, np.where(is_exact[:, None], np.round(2 * radii), np.ceil(high) - np.floor(low))[:, ::-1]


def _parse_angles(name: str, value: Any, lengths: Sequence[int]) -> tuple[float, ...]:
    angles = parse_numbers(name, value, lengths)
    angles = (-angles[0], angles[0]) if len(angles) == 1 else angles
    if any(low > high for low, high in zip(angles[::2], angles[1::2], strict=True)):
        raise ConfigError(f"'{name}' must be a number of at least 0, or ranges with low <= high, not {value!r}.")
    return angles
